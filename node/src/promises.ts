// Learns how a promise settles, while the code that is given it can still use all that it has.

type Settle = (outcome: unknown) => unknown;

export function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof value === "object" && typeof (value as Partial<PromiseLike<unknown>> | null)?.then === "function";
}

export function isPlainPromise(value: unknown): value is Promise<unknown> {
  return value instanceof Promise && value.constructor === Promise;
}

/** With the members that were put on it, such as `cancel`. */
export function followed(promise: Promise<unknown>, succeed: Settle, fail: Settle): Promise<unknown> {
  return Object.assign(promise.then(succeed, fail), Object.fromEntries(Object.entries(promise)));
}

/** An SDK's promise or a query builder does its work only when it is awaited, so `settle` is put off until then. */
export function followedOnceAwaited(thenable: PromiseLike<unknown>, settle: () => Promise<unknown>): unknown {
  let settling: Promise<unknown> | undefined;
  return new Proxy(thenable, {
    get(target, name): unknown {
      if (name === "then" || name === "catch" || name === "finally")
        return (...given: unknown[]): unknown => Reflect.apply((settling ??= settle())[name], settling, given);
      const member: unknown = Reflect.get(target, name);
      return typeof member === "function" && name !== "constructor" ? member.bind(target) : member;
    },
  });
}
