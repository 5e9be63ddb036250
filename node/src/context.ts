// Which run the running code belongs to, and the line on which it is told.

import { AsyncLocalStorage } from "node:async_hooks";
import type { EventEmitter } from "node:events";
import type { Line } from "./protocol.ts";

export interface Run {
  id: string;
  tenant?: string | undefined;
  /** The links of the services that called it, the nearest first. */
  callers: string[];
  openCalls: number;
  hasEnded: boolean;
  /** Of whatever must be bounded, or told only once. */
  counts: Map<string, number>;
  onIdle?: () => void;
}

export interface Scope {
  run: Run;
  /** The call that this code is inside. */
  parent?: number;
}

const storage = new AsyncLocalStorage<Scope | null>();

export const state: {
  line: Line | undefined;
  isReplay: boolean;
  /** Under `record` and in a replay, the run of all code whose context names none. */
  whole: Scope | undefined;
} = { line: undefined, isReplay: false, whole: undefined };

export function newRun(id: string, callers: string[] = []): Run {
  return { id, callers, openCalls: 0, hasEnded: false, counts: new Map() };
}

export function current(): Scope | undefined {
  const named = storage.getStore();
  const scope = named === undefined ? state.whole : named;
  return scope && !scope.run.hasEnded ? scope : undefined;
}

export function within<T>(scope: Scope | null, work: () => T): T {
  return storage.run(scope, work);
}

/** For work that is part of a call which is recorded already. */
export function outside<T>(work: () => T): T {
  return storage.run(null, work);
}

/** The emitter's listeners run in the present context, whichever context emits. */
export function bindListeners(emitter: EventEmitter, context = AsyncLocalStorage.snapshot()): void {
  const emit = emitter.emit.bind(emitter);
  const value = (...event: Parameters<typeof emit>): boolean => context(emit, ...event);
  Object.defineProperty(emitter, "emit", { value, configurable: true, writable: true });
}

/** Counts one more of something in a run, and gives the count. */
export function count(run: Run, what: string): number {
  const counted = (run.counts.get(what) ?? 0) + 1;
  run.counts.set(what, counted);
  return counted;
}

/** Nothing of ours may throw into the agent. The run gets a gap instead, and a replay stops. */
export function safely<T>(run: Run, work: () => T): T | undefined {
  try {
    return work();
  } catch (error) {
    state.line?.tell({ op: "failed", run: run.id, error: error instanceof Error ? error.name : "an error" });
    return undefined;
  }
}
