// One call, from its opening to its end. In a recording it is really made, and in a replay it is usually served.

import { safely, state, within, type Scope } from "./context.ts";
import { followed, followedOnceAwaited, isPlainPromise, isThenable } from "./promises.ts";
import { clearTimeout, setImmediate, setTimeout, type Message, type Reply } from "./protocol.ts";
import { callSite } from "./stack.ts";
import { decode, encode, isPlainObject } from "./values.ts";

const POLL_MS = 2;
// How long a call that never ended in the original may stay open, before the code is taken to need its end.
const NEVER_ENDED_MS = 5000;
const FIELDS_OF_A_CONTEXT = ["toolCallId", "abortSignal", "configurable", "runId", "toolCall"];
const waitingForTurns = new Map<number, () => void>();
let lastNumber = 0;

/** Ends the served calls one at a time, in the recorded order, and lets the code act on each before the next. */
function giveTurns(): void {
  const due = state.line?.ask({ op: "due" }).call as number | undefined;
  if (due) {
    waitingForTurns.get(due)?.();
    waitingForTurns.delete(due);
  }
  isGivingTurns = waitingForTurns.size > 0;
  if (isGivingTurns && due) setImmediate(giveTurns);
  else if (isGivingTurns) setTimeout(giveTurns, POLL_MS);
}
let isGivingTurns = false;

export function restored(tree: unknown): unknown {
  return decode(tree, (type) => state.line?.tell({ op: "look-alike", type }));
}

export class Call {
  readonly number = ++lastNumber;
  readonly reply: Reply;
  readonly #scope: Scope;
  #hasEnded = false;

  constructor(scope: Scope, describe: () => Message, body?: Uint8Array) {
    this.#scope = scope;
    scope.run.openCalls++;
    const place = { run: scope.run.id, call: this.number, parent: scope.parent };
    this.reply = safely(scope.run, () => state.line?.ask({ ...describe(), ...place, site: callSite() }, body)) ?? {};
  }

  tell(message: Message, body?: Uint8Array): void {
    const { run } = this.#scope;
    if (!this.#hasEnded) safely(run, () => state.line?.tell({ ...message, run: run.id, call: this.number }, body));
  }

  /** Only the first ending counts. */
  end(ending: "returned" | "raised" | "cancelled" | "abandoned", value?: unknown, awaited = false): void {
    if (this.#hasEnded) return;
    this.tell({ op: "end", ending, value: safely(this.#scope.run, () => encode(value)), awaited });
    this.#hasEnded = true;
    waitingForTurns.delete(this.number);
    if (!--this.#scope.run.openCalls) this.#scope.run.onIdle?.();
  }

  /** Of a served call: resolves when the calls that ended before it have ended again. */
  turn(signal?: AbortSignal | null): Promise<void> {
    return new Promise((resolve, reject) => {
      const timer = this.reply.ending === "abandoned" ? setTimeout(resolve, NEVER_ENDED_MS).unref() : undefined;
      const abort = (): void => {
        clearTimeout(timer);
        this.end("cancelled");
        reject(signal?.reason);
      };
      if (signal?.aborted) abort();
      else signal?.addEventListener("abort", abort, { once: true });
      if (timer || signal?.aborted) return;
      waitingForTurns.set(this.number, () => {
        signal?.removeEventListener("abort", abort);
        resolve();
      });
      this.tell({ op: "turn" });
      if (!isGivingTurns) setImmediate(giveTurns);
      isGivingTurns = true;
    });
  }

  /** Of a served call: returns or throws what the original did. */
  result(): unknown {
    const reply = state.line?.ask({ op: "result", run: this.#scope.run.id, call: this.number }) ?? {};
    this.end("returned");
    if ("error" in reply) throw restored(reply.error);
    return restored(reply.value);
  }

  /** Gives the recorded answer, or else does the work and tells how it ended. */
  through(work: () => unknown, isAsync = false): unknown {
    if (this.reply.served)
      return (this.reply.awaited ?? isAsync) ? this.turn().then(() => this.result()) : this.result();
    const fail = (error: unknown, awaited: boolean): never => {
      this.end("raised", error, awaited);
      throw error;
    };
    const inner = { run: this.#scope.run, parent: this.number };
    let value: unknown;
    try {
      value = within(inner, work);
    } catch (error) {
      return fail(error, false);
    }
    if (!isThenable(value)) {
      this.end("returned", value);
      return value;
    }
    const succeed = (settled: unknown): unknown => {
      this.end("returned", settled, true);
      return settled;
    };
    const [promised, failLater] = [value, (error: unknown): never => fail(error, true)];
    if (isPlainPromise(promised)) return followed(promised, succeed, failLater);
    const settle = (): Promise<unknown> => new Promise((...ends) => within(inner, () => promised.then(...ends)));
    return followedOnceAwaited(promised, () => settle().then(succeed, failLater));
  }
}

/** A tool's arguments, without the context that a framework gives it after the model's. */
export function argumentsOf(given: readonly unknown[]): unknown {
  const isAContext = (value: unknown): boolean =>
    typeof value === "object" &&
    value !== null &&
    (FIELDS_OF_A_CONTEXT.some((name) => name in value) ||
      (!isPlainObject(value) && /Context$/.test(value.constructor.name)));
  const own = given.filter((value, at) => !(at && isAContext(value)));
  while (own.length && own.at(-1) === undefined) own.pop();
  return own.length === 1 && isPlainObject(own[0]) && !("$" in own[0]) ? own[0] : own.length ? { arguments: own } : {};
}
