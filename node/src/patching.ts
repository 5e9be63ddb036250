// Replaces a function so that it still looks like the original.

// eslint-disable-next-line @typescript-eslint/no-explicit-any -- it stands for any function
export type AnyFunction = (...given: any[]) => any;
type Around = (original: AnyFunction, self: unknown, given: unknown[]) => unknown;

/** A proxy keeps the function's name, length and members, such as the one that `util.promisify` looks for. */
export function patch(owner: object, name: string, around: Around): void {
  const original: unknown = Reflect.get(owner, name);
  if (typeof original !== "function") return;
  const patched = new Proxy(original, { apply: around as ProxyHandler<typeof original>["apply"] });
  if (Object.hasOwn(owner, name)) Reflect.set(owner, name, patched);
  else Object.defineProperty(owner, name, { value: patched, configurable: true, writable: true });
}

export function bytesOf(chunk: unknown, encoding?: unknown): Buffer | undefined {
  if (typeof chunk === "string")
    return Buffer.from(chunk, typeof encoding === "string" ? (encoding as BufferEncoding) : "utf8");
  return chunk instanceof Uint8Array ? Buffer.from(chunk) : undefined;
}

/** Tells of what arrives in a readable stream, without reading it. The end is `undefined`. */
export function overhear(stream: object, hear: (chunk: Buffer | undefined) => void): void {
  patch(stream, "push", (push, self, given) => {
    hear(bytesOf(given[0], given[1]));
    return Reflect.apply(push, self, given);
  });
}
