// Runs a function as one run, to its real end: through a promise, a generator, or a stream that is still being made.

import { safely, state, within, type Run } from "./context.ts";
import { followed, isPlainPromise } from "./promises.ts";
import { clearTimeout, setImmediate, setTimeout } from "./protocol.ts";
import { tellOfTimersLeft } from "./timers.ts";
import { encode, isPlainObject } from "./values.ts";

// A run that has handed over a stream ends once no call has been open for this long.
const QUIET_MS = 1000;
const MAX_ITEMS = 100_000;

/** One object stands for itself, and any other arguments for their list. */
export function taskOf(given: readonly unknown[]): unknown {
  return given.length === 1 && isPlainObject(given[0]) ? given[0] : given;
}

function finish(run: Run, ending: string, outcome: unknown, onEnd: () => void): void {
  const value = safely(run, () => encode(outcome));
  let timer: NodeJS.Timeout | undefined;
  const now = (): void => {
    if (run.hasEnded) return;
    run.hasEnded = !state.isReplay;
    run.onIdle = undefined;
    tellOfTimersLeft(run);
    state.line?.tell({ op: "finish", run: run.id, ending, value });
    onEnd();
  };
  run.onIdle = () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (!run.openCalls) now();
    }, QUIET_MS);
  };
  const onceIdle = (): void => {
    if (run.openCalls || value?.lossy) run.onIdle?.();
    else now();
  };
  // A replay first lets work that was not awaited begin, and a rejection that nobody handles end the process.
  if (state.isReplay) setImmediate(onceIdle);
  else onceIdle();
}

/** A generator's code runs in its consumer's context, so each step is put back into the run. */
function followSteps(run: Run, steps: AsyncGenerator, end: (ending: string, value: unknown) => void): void {
  const items: unknown[] = [];
  let isOver = false;
  const endOnce = (ending: string, value: unknown): void => {
    if (!isOver) end(ending, value);
    isOver = true;
  };
  for (const name of ["next", "return", "throw"] as const) {
    const step = steps[name].bind(steps) as (given: unknown) => Promise<IteratorResult<unknown>>;
    const value = async (given: unknown): Promise<IteratorResult<unknown>> => {
      try {
        const taken = await within({ run }, () => step(given));
        if (taken.done) endOnce(name === "return" ? "abandoned" : "returned", items);
        else if (items.length < MAX_ITEMS) items.push(taken.value);
        return taken;
      } catch (error) {
        endOnce("raised", error);
        throw error;
      }
    };
    Object.defineProperty(steps, name, { value, configurable: true, writable: true });
  }
}

export function isAGenerator(value: unknown): value is AsyncGenerator {
  return Object.prototype.toString.call(value) === "[object AsyncGenerator]";
}

export function asARun(run: Run, work: () => unknown, onEnd: () => void = () => undefined): unknown {
  const end = (ending: string, value: unknown): void => {
    finish(run, ending, value, onEnd);
  };
  const fail = (error: unknown): never => {
    end("raised", error);
    throw error;
  };
  const succeed = (value: unknown): unknown => {
    if (isAGenerator(value)) followSteps(run, value, end);
    else end("returned", value);
    return value;
  };
  let value: unknown;
  try {
    value = within({ run }, work);
  } catch (error) {
    return fail(error);
  }
  if (isPlainPromise(value)) return followed(value, succeed, fail);
  if (!(value instanceof Promise)) return succeed(value);
  value.then(succeed, fail).catch(() => undefined); // an SDK's own kind is handed on as it is
  return value;
}
