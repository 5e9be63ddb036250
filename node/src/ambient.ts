// Captures the clock and random sources, so that a replay's prompts hold the same dates and ids.

import crypto from "node:crypto";
import { count, current, safely, state } from "./context.ts";
import { patch, type AnyFunction } from "./patching.ts";
import { callers, isUsers, packageOf } from "./stack.ts";
import { touch } from "./uncaptured.ts";

const MAX_USERS_READS = 10_000; // a loop that polls the clock must not fill the disk
const MAX_LIBRARY_READS = 100; // of each function
const MAX_BYTES = 8192;
// What these read is what their caller asked for.
const HELPERS = /^(uuid|nanoid|ulidx?|@paralleldrive\/cuid2|dayjs|moment|luxon|date-fns|lodash(-es)?)$/;

/** `value` is today's. Gives the original's in a replay. A library's random bytes may be a key, and are not kept. */
function read<T>(name: string, value: T, above: AnyFunction, mayBeAKey = false): T {
  const scope = current();
  if (!scope || scope.parent) return value;
  const told = safely(scope.run, () => {
    const caller = callers(above, 2).find(({ file }) => file);
    const [file, library] = [caller?.file ?? "", packageOf(caller?.file ?? "")];
    const reader = isUsers(file) ? "" : `${library}.${caller?.name ?? ""}`;
    // In a service, most of what SDKs read only times their own requests.
    if (reader && !(HELPERS.test(library) || (library && state.whole && !mayBeAKey))) return undefined;
    if (count(scope.run, `read ${reader}`) <= (reader ? MAX_LIBRARY_READS : MAX_USERS_READS)) {
      const message = { op: "read", run: scope.run.id, name, reader, value };
      if (state.isReplay) return state.line?.ask(message).value as T;
      state.line?.tell(message);
    } else if (!reader) touch({ what: "clock and random reads past 10,000" });
    return undefined;
  });
  return told ?? value;
}

function captureValues(owner: object, name: string, title: string): void {
  patch(owner, name, function around(original, self, given): unknown {
    const value: unknown = Reflect.apply(original, self, given);
    return value === undefined ? value : read(title, value, around); // undefined: it was given a callback
  });
}

function captureBytes(owner: object, name: string): void {
  patch(owner, name, function around(original, self, given): unknown {
    const filled: unknown = Reflect.apply(original, self, given);
    if (ArrayBuffer.isView(filled) && filled.byteLength <= MAX_BYTES && current()) {
      const bytes = Buffer.from(filled.buffer, filled.byteOffset, filled.byteLength);
      Buffer.from(read(`crypto.${name}`, bytes.toString("hex"), around, true), "hex").copy(bytes);
    }
    return filled;
  });
}

function captureDates(): void {
  const [RealDate, now] = [Date, Date.now];
  captureValues(RealDate, "now", "Date.now");
  function construct(target: DateConstructor, given: unknown[], made: object): object {
    return Reflect.construct(
      target,
      given.length ? given : [read("Date.now", now(), construct)],
      made as AnyFunction,
    ) as object;
  }
  function apply(): string {
    return new RealDate(read("Date.now", now(), apply)).toString();
  }
  globalThis.Date = RealDate.prototype.constructor = new Proxy(RealDate, { construct, apply });
}

export function captureClocksAndChance(): void {
  captureDates();
  captureValues(performance, "now", "performance.now");
  captureValues(Math, "random", "Math.random");
  captureValues(crypto, "randomInt", "crypto.randomInt");
  for (const owner of [crypto, globalThis.crypto]) captureValues(owner, "randomUUID", "crypto.randomUUID");
  captureBytes(globalThis.crypto, "getRandomValues");
  for (const name of ["randomBytes", "randomFillSync"]) captureBytes(crypto, name);
}
