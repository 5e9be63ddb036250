// The line to `backtrail record` or to a replay: two named pipes, used synchronously, so that nothing is ever in flight.

import fs from "node:fs";
import { frame, type Line, type Message, type Reply } from "./protocol.ts";

const { openSync, readSync, writeSync } = fs;
const BLOCK_BYTES = 1 << 16;

export class Pipes implements Line {
  /** In a replay, the program must not go on without its answers. */
  isVital = false;
  readonly #asks: number;
  readonly #answers: number;
  readonly #block = Buffer.allocUnsafe(BLOCK_BYTES);
  #isBroken = false;

  constructor(folder: string) {
    this.#asks = openSync(`${folder}/node-asks`, fs.constants.O_WRONLY);
    this.#answers = openSync(`${folder}/node-answers`, fs.constants.O_RDONLY);
  }

  tell(message: Message, body?: Uint8Array): void {
    if (this.isVital) this.ask(message, body);
    else this.#exchange(frame(message, body), false);
  }

  ask(message: Message, body?: Uint8Array): Reply {
    const reply = this.#exchange(frame({ ...message, waits: true }, body), true);
    // No exception would do: the program could catch it, and its exit handlers could touch something.
    if (reply.stopped || (this.#isBroken && this.isVital)) process.kill(process.pid, "SIGKILL");
    return reply;
  }

  flush(): Promise<boolean> {
    return Promise.resolve(!this.#isBroken);
  }

  #exchange(data: Buffer, waits: boolean): Reply {
    try {
      for (let sent = 0; sent < data.length && !this.#isBroken;) sent += writeSync(this.#asks, data, sent);
      return waits && !this.#isBroken ? this.#reply() : {};
    } catch (error) {
      // A stack that has overflowed is the program's own doing, and leaves the pipes as they were.
      if (error instanceof RangeError) throw error;
      this.#isBroken = true;
      return {};
    }
  }

  #more(): Buffer {
    const count = readSync(this.#answers, this.#block);
    if (!count) throw new Error("Backtrail has gone");
    return Buffer.from(this.#block.subarray(0, count));
  }

  #reply(): Reply {
    const pieces = [this.#more()];
    while (!pieces.at(-1)?.includes(10)) pieces.push(this.#more());
    const start = Buffer.concat(pieces);
    const headEnd = start.indexOf(10) + 1;
    const reply = JSON.parse(start.toString("utf8", 0, headEnd)) as Reply & { size?: number };
    const body: Buffer[] = [start.subarray(headEnd)];
    for (let size = start.length - headEnd; size < (reply.size ?? 0); size += body.at(-1)?.length ?? 0)
      body.push(this.#more());
    return { ...reply, body: Buffer.concat(body) };
  }
}
