// Notices a timer of the user's that is still set when its run ends. What it goes on to do is in no run.

import timers from "node:timers";
import { current, safely, state, type Run } from "./context.ts";
import { patch, type AnyFunction } from "./patching.ts";
import { callers, callSite, isUsers } from "./stack.ts";

const MAX_TIMERS = 1000;
const timersOf = new WeakMap<Run, { timer: { _destroyed?: boolean }; site: string }[]>();

/** A promise is not listened to, since that would count as handling its rejection. A timer may be a little early. */
function overAfter(delayMs: number): { _destroyed: boolean } {
  const dueMs = process.uptime() * 1000 + delayMs - 2;
  return {
    get _destroyed() {
      return process.uptime() * 1000 >= dueMs;
    },
  };
}

function note(made: object, delayMs: unknown, above: AnyFunction): void {
  const scope = current();
  if (!scope || scope.parent) return;
  safely(scope.run, () => {
    if (!isUsers(callers(above, 2).find(({ file }) => file)?.file ?? "")) return;
    const timer = made instanceof Promise ? overAfter(Number(delayMs) || 0) : made;
    const pending = (timersOf.get(scope.run) ?? []).filter((each) => !each.timer._destroyed).slice(-MAX_TIMERS);
    timersOf.set(scope.run, [...pending, { timer, site: callSite() }]);
  });
}

export function tellOfTimersLeft(run: Run): void {
  const site = timersOf.get(run)?.find(({ timer }) => !timer._destroyed)?.site;
  if (site !== undefined)
    state.line?.tell({ op: "touch", run: run.id, what: "a timer that outlives the run", isLate: true, site });
}

export function watchTimers(): void {
  for (const owner of [globalThis, timers, timers.promises]) {
    for (const name of owner === timers.promises ? ["setTimeout"] : ["setTimeout", "setInterval", "setImmediate"]) {
      patch(owner, name, function around(original, self, given): unknown {
        const made = Reflect.apply(original, self, given) as object;
        note(made, given[0], around);
        return made;
      });
    }
  }
}
