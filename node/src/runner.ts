// The program of a replay that was given FILE:FUNCTION. It calls that function on each task that Python has for it.

import path from "node:path";
import { pathToFileURL } from "node:url";
import { restored } from "./calls.ts";
import { state } from "./context.ts";
import { asARun, isAGenerator } from "./runs.ts";

type Agent = (...given: unknown[]) => unknown;

async function loaded(named: string): Promise<Agent> {
  const colon = named.lastIndexOf(":");
  const module = (await import(pathToFileURL(path.resolve(named.slice(0, colon))).href)) as Record<string, unknown>;
  const name = named.slice(colon + 1);
  const found = module[name] ?? (module.default as Record<string, unknown> | undefined)?.[name];
  if (typeof found !== "function") throw new TypeError(`it exports no function named ${name}`);
  return found as Agent;
}

async function drain(outcome: unknown): Promise<void> {
  const value = await outcome;
  if (isAGenerator(value)) await Array.fromAsync(value);
  else if (value instanceof Response) await value.arrayBuffer();
}

const { line, whole } = state;
while (line && whole) {
  const named = String(line.ask({ op: "next" }).function);
  const agent = await loaded(named).catch((error: unknown) => {
    line.ask({ op: "unloadable", why: String(error) });
    throw error;
  });
  const task = restored(line.ask({ op: "task" }).value);
  await new Promise<void>((ended) => {
    const work = (): unknown => agent(...(Array.isArray(task) ? (task as unknown[]) : [task]));
    // Whatever it throws is its outcome.
    Promise.resolve()
      .then(() => drain(asARun(whole.run, work, ended)))
      .catch(() => undefined);
  });
}
