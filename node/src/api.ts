// What a service calls. `index.ts` documents each function.

import path from "node:path";
import { argumentsOf, Call } from "./calls.ts";
import { current, newRun, safely, state } from "./context.ts";
import { randomId, servedLinks } from "./links.ts";
import type { AnyFunction } from "./patching.ts";
import { asARun, taskOf } from "./runs.ts";
import { tellSources } from "./sources.ts";
import { callers, isUsers, type Frame } from "./stack.ts";
import { watchSqliteIfLoaded } from "./uncaptured.ts";
import { encode } from "./values.ts";

/** A constant, or a function of the call's own arguments. */
export type Derived<T, Given extends unknown[]> = T | ((...given: Given) => T);

export interface AgentOptions<Given extends unknown[]> {
  name?: string;
  /** A name for the release. Its id comes from the code. */
  release?: string;
  /** Runs with the same session are the turns of one conversation. */
  session?: Derived<string | undefined, Given>;
  labels?: Derived<Record<string, unknown>, Given>;
  /** The people whose data the run holds, so that it can be found and erased for them. */
  subjects?: Derived<string[], Given>;
  tenant?: Derived<string, Given>;
  tier?: Derived<0 | 1 | 2 | 3, Given>;
}

export interface ToolOptions {
  name?: string;
  /** It changes something, so a replay never runs it. */
  effect?: boolean;
}

export interface ScoreOptions {
  comment?: string;
  step?: number;
  author?: string;
  /** The run's. It is needed only for a run of another tenant than the sidecar's own. */
  tenant?: string;
}

function declarer(above: AnyFunction): Frame {
  return callers(above, 6).find(({ file }) => isUsers(file)) ?? { file: process.argv[1] ?? "", line: 0, name: "" };
}

function lookingLike<F extends AnyFunction>(
  original: F,
  around: (work: () => unknown, given: Parameters<F>) => unknown,
): F {
  if (typeof original !== "function") throw new TypeError("expected a function first, and then the options");
  return new Proxy(original, {
    apply: (target, self, given: Parameters<F>) => around(() => Reflect.apply(target, self, given), given),
  });
}

function aboutTheRun<Given extends unknown[]>(
  options: AgentOptions<Given>,
  given: Given,
): Record<string, unknown> | undefined {
  const about: Record<string, unknown> = {};
  for (const name of ["tenant", "tier", "subjects", "session", "labels"] as const) {
    try {
      const option: unknown = options[name];
      about[name] = JSON.parse(JSON.stringify((typeof option === "function" ? option(...given) : option) ?? null));
    } catch {
      process.emitWarning(`the ${name} function of an agent threw`);
      // A run under a guessed tenant, tier or subject would be worse than none.
      if (name !== "session" && name !== "labels") return undefined;
    }
  }
  return about;
}

export function agent<F extends AnyFunction>(original: F, options: AgentOptions<Parameters<F>> = {}): F {
  const { file } = declarer(agent);
  const name = options.name ?? (original.name || path.parse(file).name);
  safely(newRun(""), () => {
    tellSources(file);
  });
  return lookingLike(original, (work, given) => {
    const about = state.line && aboutTheRun(options, given);
    const outer = current();
    const described = { ...about, name, release: options.release, entry: file };
    if (outer && (state.whole || (about?.tenant ?? outer.run.tenant) === outer.run.tenant)) {
      state.line?.tell({ op: "inner", run: outer.run.id, ...described });
      return work();
    }
    if (!about) return work();
    const run = { ...newRun(randomId(16), servedLinks()), tenant: (about.tenant ?? undefined) as string | undefined };
    safely(run, () => {
      watchSqliteIfLoaded();
      state.line?.tell({ op: "begin", run: run.id, ...described, task: encode(taskOf(given)), callers: run.callers });
    });
    return asARun(run, work);
  });
}

export function tool<F extends AnyFunction>(original: F, options: ToolOptions = {}): F {
  const { file, line } = declarer(tool);
  const name = options.name ?? original.name;
  if (!name) throw new TypeError("a tool needs a name: give it a named function, or the option `name`");
  if (/Generator/.test(original.constructor.name))
    throw new TypeError(`${name} is a generator, which cannot be a tool`);
  return lookingLike(original, (work, given) => {
    const scope = current();
    if (!scope) return work();
    const described = { op: "call", role: "tool", name, effect: options.effect, declaredAt: [file, line] };
    const call = new Call(scope, () => ({ ...described, arguments: encode(argumentsOf(given)) }));
    return call.through(work, original.constructor.name === "AsyncFunction");
  });
}

export function label(labels: Record<string, unknown>): void {
  const scope = current();
  if (scope) safely(scope.run, () => state.line?.tell({ op: "inner", run: scope.run.id, labels }));
}

export function score(
  runId: string | undefined,
  name: string,
  value: number | boolean,
  options: ScoreOptions = {},
): void {
  if (!Number.isFinite(Number(value))) throw new TypeError("a score's value is a finite number, or true or false");
  if (runId && !state.isReplay) state.line?.tell({ ...options, op: "score", of: runId, name, value: Number(value) });
}

export function currentRunId(): string | undefined {
  return current()?.run.id;
}

export function flush(timeoutMs = 3000): Promise<boolean> {
  return state.line?.flush(timeoutMs) ?? Promise.resolve(true);
}
