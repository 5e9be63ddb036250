import assert from "node:assert/strict";
import { test } from "node:test";
import { argumentsOf } from "../src/calls.ts";
import { decode, encode, knowClass } from "../src/values.ts";

function sentAndBack(value: unknown, lookAlikes: string[] = []): unknown {
  return decode(JSON.parse(JSON.stringify(encode(value).tree)), (type) => lookAlikes.push(type));
}

test("a value comes back as it was", () => {
  const value = [
    { text: "é", nested: [1, null, undefined], $: "a dollar" },
    [-Infinity, 2n ** 70n, new Date(5), new URL("https://example.com/a")],
    [new Map([[{ key: 1 }, new Set([2])]]), Buffer.from([255, 0]), new Uint8Array([104, 105])],
    Object.assign(new RangeError("too far", { cause: new Error("why") }), { code: "E_FAR" }),
  ];
  assert.deepEqual(sentAndBack(value), value);
  assert.equal(encode(value).lossy, false);
});

test("what cannot be kept says so, and none of its code is run", () => {
  const cycle: unknown[] = [];
  cycle.push(cycle);
  const lazy = Object.defineProperty({}, "rows", { enumerable: true, get: () => assert.fail("it was read") });
  for (const value of [cycle, lazy, () => 1, new ReadableStream(), Promise.resolve()]) assert.ok(encode(value).lossy);
});

test("an instance of a class that is not known is reported", () => {
  class Money {
    cents = 5;
  }
  const lookAlikes: string[] = [];
  assert.deepEqual([sentAndBack(new Money(), lookAlikes), lookAlikes], [{ cents: 5 }, ["Money"]]);
  knowClass(Money);
  assert.deepEqual(sentAndBack(new Money()), new Money());
});

test("a tool's arguments are all but its framework's context", () => {
  assert.deepEqual(argumentsOf([{ order: 1 }, { toolCallId: "c", messages: [] }]), { order: 1 });
  assert.deepEqual(argumentsOf([{ order: 1 }, { cents: 5 }, undefined]), { arguments: [{ order: 1 }, { cents: 5 }] });
});
