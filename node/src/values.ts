// JavaScript's values in the encoding `value.v1`. JSON's own types stand for themselves, and any other has a `$` member.
//
// No getter or method of the value is called, since that could run the agent's code.

import { isUtf8 } from "node:buffer";
import { types } from "node:util";

export interface Encoded {
  tree: unknown;
  /** Some part is kept only as its type. */
  lossy: boolean;
}

type Fields = Record<string, unknown>;
const MAX_DEPTH = 60;
const MAX_NODES = 2_000_000;
const classes = new Map<string, object>();

/** In a replay, instances of this class can be made again. */
export function knowClass(known: { name: string; prototype: object }): void {
  classes.set(known.name, known.prototype);
}

export function isPlainObject(value: unknown): value is Fields {
  const prototype: unknown = typeof value === "object" && value !== null ? Object.getPrototypeOf(value) : undefined;
  return prototype === Object.prototype || prototype === null;
}

function typeOf(value: object): string {
  const maker: unknown = Object.getOwnPropertyDescriptor(Object.getPrototypeOf(value) ?? {}, "constructor")?.value;
  return typeof maker === "function" ? maker.name || "Object" : "Object";
}

class Encoder {
  lossy = false;
  #nodesLeft = MAX_NODES;
  readonly #open = new Set<object>();

  tree(value: unknown): unknown {
    if (typeof value === "string" || typeof value === "boolean" || value === null) return value;
    if (typeof value === "number") return Number.isFinite(value) ? value : { $: "js.number", v: String(value) };
    if (typeof value === "bigint") return { $: "js.bigint", v: String(value) };
    if (value === undefined) return { $: "js.undefined" };
    if (typeof value !== "object") return this.#opaque(typeof value, "no encoding");
    if (this.#open.has(value)) return this.#opaque(typeOf(value), "a cycle");
    if (this.#open.size > MAX_DEPTH || this.#nodesLeft-- < 0) return this.#opaque(typeOf(value), "too large");
    this.#open.add(value);
    const tree = this.#ofAnObject(value);
    this.#open.delete(value);
    return tree;
  }

  #opaque(type: string, why: string): Fields {
    this.lossy = true;
    return { $: "opaque", type, why };
  }

  #fields(value: object): unknown {
    const fields: [string, unknown][] = [];
    for (const name of Object.keys(value)) {
      const member = Object.getOwnPropertyDescriptor(value, name);
      if (member?.get) fields.push([name, this.#opaque("getter", "no encoding")]);
      else if (member?.value !== undefined) fields.push([name, this.tree(member.value)]);
    }
    return Object.hasOwn(value, "$") ? { $: "js.fields", v: fields } : Object.fromEntries(fields);
  }

  #ofAnObject(value: object): unknown {
    if (Array.isArray(value)) return Array.from(value, (item) => this.tree(item));
    if (isPlainObject(value)) return this.#fields(value);
    if (types.isDate(value)) return { $: "js.date", v: Number.isNaN(value.getTime()) ? "" : value.toISOString() };
    if (types.isMap(value)) return { $: "js.map", v: this.tree([...value]) };
    if (types.isSet(value)) return { $: "js.set", v: this.tree([...value]) };
    if (value instanceof URL) return { $: "js.url", v: value.href };
    if (types.isUint8Array(value)) {
      const data = Buffer.from(value.buffer, value.byteOffset, value.length);
      const content = isUtf8(data) ? { text: data.toString() } : { v: data.toString("base64") };
      return { $: "bytes", ...content, isBuffer: Buffer.isBuffer(value) };
    }
    if (value instanceof Error) return this.#ofAnError(value);
    // Its state is out of reach, or is still to come.
    const isHidden = Symbol.asyncIterator in value || Symbol.toStringTag in value || !Object.keys(value).length;
    return isHidden
      ? this.#opaque(typeOf(value), "no encoding")
      : { $: "js.object", type: typeOf(value), v: this.#fields(value) };
  }

  /** An error often holds a request or a client, which its handler seldom needs. */
  #ofAnError(error: Error): Fields {
    const wasLossy = this.lossy;
    const cause = error.cause === undefined ? {} : { cause: this.tree(error.cause) };
    const fields = this.#fields(error);
    this.lossy = wasLossy;
    return { $: "js.error", type: typeOf(error), name: error.name, v: error.message, fields, ...cause };
  }
}

export function encode(value: unknown): Encoded {
  const encoder = new Encoder();
  return { tree: encoder.tree(value), lossy: encoder.lossy };
}

type OnLookAlike = (type: string) => void;

function errorOf(tree: Fields, onLookAlike: OnLookAlike): Error {
  const [type, name, message] = [String(tree.type), String(tree.name), String(tree.v)];
  if (type === "DOMException") return new DOMException(message, name);
  const builtIn = (globalThis as Fields)[type];
  const prototype = classes.get(type) ?? (typeof builtIn === "function" ? (builtIn.prototype as object) : undefined);
  if (!prototype) onLookAlike(type);
  const error = new Error(message, "cause" in tree ? { cause: decode(tree.cause, () => undefined) } : {});
  Object.setPrototypeOf(error, prototype ?? Error.prototype);
  if (error.name !== name) error.name = name;
  return Object.assign(
    error,
    decode(tree.fields, () => undefined),
  );
}

/** `onLookAlike` is told of each class that is not known, for which a plain object or error stands in. */
export function decode(tree: unknown, onLookAlike: OnLookAlike): unknown {
  const inner = (item: unknown): unknown => decode(item, onLookAlike);
  if (Array.isArray(tree)) return tree.map(inner);
  if (!isPlainObject(tree)) return tree;
  switch (tree.$) {
    case undefined:
      return Object.fromEntries(Object.entries(tree).map(([name, item]) => [name, inner(item)]));
    case "js.fields":
      return Object.fromEntries(inner(tree.v) as [string, unknown][]);
    case "js.number":
      return Number(tree.v);
    case "js.bigint":
      return BigInt(String(tree.v));
    case "js.date":
      return new Date(String(tree.v));
    case "js.url":
      return new URL(String(tree.v));
    case "js.map":
      return new Map(inner(tree.v) as [unknown, unknown][]);
    case "js.set":
      return new Set(inner(tree.v) as unknown[]);
    case "bytes": {
      const data = typeof tree.text === "string" ? Buffer.from(tree.text) : Buffer.from(String(tree.v), "base64");
      return tree.isBuffer ? data : new Uint8Array(data);
    }
    case "js.error":
      return errorOf(tree, onLookAlike);
    case "js.object": {
      const prototype = classes.get(String(tree.type));
      if (!prototype) onLookAlike(String(tree.type));
      return Object.setPrototypeOf(inner(tree.v), prototype ?? Object.prototype);
    }
    default:
      return undefined; // it was undefined, or is opaque, which Python reports
  }
}
