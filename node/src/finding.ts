// Finds the tools of a program that declares none. Python adds a call of `enter` to each of the user's functions as it
// is loaded, and says which tools a model was offered and what it has asked for.

import module from "node:module";
import { fileURLToPath } from "node:url";
import { isDeepStrictEqual } from "node:util";
import { argumentsOf, Call } from "./calls.ts";
import { current, safely, state } from "./context.ts";
import type { Reply } from "./protocol.ts";
import { isUsers } from "./stack.ts";
import { watchSqliteIfLoaded } from "./uncaptured.ts";
import { encode, isPlainObject, knowClass } from "./values.ts";

interface Asked {
  id: string;
  name: string;
  arguments: Record<string, unknown>;
}

const MAX_ASKED = 100;
const ONLY_LOOKS =
  /^(log|print|debug|trace|validate|parse|check|format|is|should|needs|on|approve|confirm|render|show)/;
const namesOf = new Map<number, string[]>(); // by function, without letter case or separators
const allNames = new Set<string>();
const offered = new Map<string, string>(); // the tools' own names, by those plain names
let asked: Asked[] = [];
let mayHaveAskedMore = false;

const plainName = (name: string): string => name.toLowerCase().replace(/[^a-z0-9]/g, "");

export function offer(names: readonly string[]): void {
  for (const name of names) offered.set(plainName(name), name);
}

/** `opening` is Python's answer to the opening of an HTTP call. */
export function heardFromAModel(opening: Reply): void {
  if (!Array.isArray(opening.offered)) return;
  offer(opening.offered as string[]);
  mayHaveAskedMore = true;
}

function stillAsked(): Asked[] {
  if (mayHaveAskedMore)
    asked = [...asked, ...((state.line?.ask({ op: "asked" }).calls ?? []) as Asked[])].slice(-MAX_ASKED);
  mayHaveAskedMore = false;
  return asked;
}

function isTheArguments(value: unknown, call: Asked): boolean {
  // A parameter's pattern may name more than this call was given.
  if (isPlainObject(value))
    return isDeepStrictEqual(
      Object.fromEntries(Object.entries(value).filter(([, member]) => member !== undefined)),
      call.arguments,
    );
  if (typeof value !== "string" || !value.startsWith("{")) return false;
  try {
    return isDeepStrictEqual(JSON.parse(value), call.arguments);
  } catch {
    return false;
  }
}

function isOfTheCall(value: unknown, call: Asked): boolean {
  const isTheCall =
    isPlainObject(value) && call.id !== "" && [value.id, value.call_id, value.toolCallId].includes(call.id);
  return isTheCall || value === call.name || isTheArguments(value, call);
}

/** Whether a function of another name was given just what a model asked for, as one that dispatches every tool is. */
function isGiven(given: readonly unknown[], call: Asked): boolean {
  const values = Object.values(call.arguments);
  if (!values.length) return given.some((value) => !isTheArguments(value, call) && isOfTheCall(value, call));
  return given.some((value) => value !== call.name && isOfTheCall(value, call)) || isDeepStrictEqual(given, values);
}

function toolFor(number: number, given: readonly unknown[]): object | undefined {
  const names = namesOf.get(number) ?? [];
  const name = names.map((each) => offered.get(each)).find(Boolean);
  const mayBeAnother =
    given.length &&
    !names.some((each) => ONLY_LOOKS.test(each)) &&
    [...offered.keys()].some((each) => !allNames.has(each));
  if (!name && !mayBeAnother) return undefined;
  const fitting = stillAsked().filter((call) => (name ? call.name === name : !allNames.has(plainName(call.name))));
  const call = fitting.find((each) => isGiven(given, each)) ?? (name ? fitting[0] : undefined);
  asked = asked.filter((each) => each !== call);
  if (name) return { name, callId: call?.id, arguments: encode(argumentsOf(given)) };
  if (!call) return undefined;
  const rest = isDeepStrictEqual(given, Object.values(call.arguments))
    ? []
    : given.filter((value) => !isOfTheCall(value, call));
  const { arguments: others } = argumentsOf([null, ...rest]) as { arguments: unknown[] };
  return {
    name: call.name,
    callId: call.id,
    arguments: encode({ ...call.arguments, others: others[1] === undefined ? undefined : others.slice(1) }),
  };
}

function enter(number: number, given: unknown[], body: () => unknown): unknown {
  const scope = offered.size ? current() : undefined;
  const tool = scope && !scope.parent && safely(scope.run, () => toolFor(number, given));
  if (!tool) return body();
  const call = new Call(scope, () => ({ op: "call", role: "tool", function: number, ...tool }));
  return call.through(body, body.constructor.name === "AsyncFunction");
}

export function watchTheUsersFunctions(): void {
  Object.defineProperty(globalThis, "__backtrail", { value: Object.assign(enter, { knowClass }) });
  module.registerHooks({
    load(url, context, next) {
      if (url === "node:sqlite") watchSqliteIfLoaded(true);
      const loaded = next(url, context);
      const file = url.startsWith("file:") ? fileURLToPath(url) : "";
      if (!isUsers(file) || !loaded.source || !/\.[cm]?[jt]sx?$/.test(file)) return loaded;
      const source =
        typeof loaded.source === "string" ? Buffer.from(loaded.source) : Buffer.from(loaded.source as Uint8Array);
      const { body, functions = [] } = state.line?.ask({ op: "load", file }, source) ?? {};
      for (const [number, names] of functions as [number, string[]][]) {
        namesOf.set(number, names.map(plainName));
        for (const name of names) allNames.add(plainName(name));
      }
      return body?.length ? { ...loaded, source: body.toString() } : loaded;
    },
  });
}
