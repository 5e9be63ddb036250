// The line to `backtrail sidecar`. The agent never waits for it, and whatever cannot be sent is counted in its run.

import net from "node:net";
import { outside } from "./context.ts";
import {
  clearTimeout,
  frame,
  hello,
  setImmediate,
  setTimeout,
  type Line,
  type Message,
  type Reply,
} from "./protocol.ts";

const MAX_WAITING_BYTES = 32 * 1024 * 1024;
// Once that is full, there is this much more for saying that each run began, lost events and ended.
const RESERVE_BYTES = 16 * 1024 * 1024;
const RETRY_MS = 500;
const AT_EXIT_MS = 3000;

interface Unstored {
  tenant: unknown;
  tier: unknown;
  /** How many connections had been made when some of it was last sent. */
  sentOn: number;
  hasLostEvents: boolean;
  isWhollySent: boolean;
}

export class Sidecar implements Line {
  onWelcome: (welcome: Reply) => void = () => undefined;
  readonly #address: net.NetConnectOpts;
  readonly #maxBytes: number;
  readonly #runs = new Map<string, Unstored>();
  readonly #sources: Buffer[] = [];
  #waiting: { data: Buffer; run: Unstored | undefined; isLast: boolean }[] = [];
  #waitingBytes = 0;
  #socket: net.Socket | undefined;
  #isConnecting = false;
  #connections = 0;
  #isSendingSoon = false;
  #unconfirmed = 0; // runs that have ended, and scores
  #hasLost = false;
  #hasWarned = false;
  #onSettled = new Set<() => void>();

  /** `address` is HOST:PORT, or the path of a socket. */
  constructor(address: string, maxBytes = MAX_WAITING_BYTES) {
    const [, host, port] = /^\[?([^/]*?)\]?:(\d+)$/.exec(address) ?? [];
    this.#address = port ? { host: host || "127.0.0.1", port: Number(port), noDelay: true } : { path: address };
    this.#maxBytes = maxBytes;
    process.once("beforeExit", () => void this.flush(AT_EXIT_MS));
    process.once("exit", () => {
      this.#send();
    });
  }

  ask(message: Message, body?: Uint8Array): Reply {
    this.tell(message, body);
    if (message.effect) this.#send(); // so that its intent leaves this process before it is made
    return {};
  }

  tell(message: Message, body?: Uint8Array): void {
    const data = frame(message, body);
    if (message.op === "sources") {
      this.#sources.push(data);
      this.#socket?.write(data);
    } else if (message.op === "begin") this.#begin(message, data);
    else if (message.op === "score") this.#score(data);
    else this.#add(message, data);
    this.#connect();
  }

  flush(timeoutMs: number): Promise<boolean> {
    return new Promise((resolve) => {
      const settle = (): void => {
        clearTimeout(timer);
        this.#onSettled.delete(settle);
        if (this.#unconfirmed) this.#warn(`${String(this.#unconfirmed)} runs or scores have not reached it`);
        resolve(!this.#unconfirmed && !this.#hasLost);
        this.#hasLost = false;
      };
      const timer = setTimeout(settle, this.#unconfirmed ? timeoutMs : 0);
      this.#onSettled.add(settle);
    });
  }

  #hasRoom(bytes: number, reserve = 0): boolean {
    return this.#waitingBytes + (this.#socket?.writableLength ?? 0) + bytes <= this.#maxBytes + reserve;
  }

  #score(data: Buffer): void {
    if (this.#hasRoom(data.length, RESERVE_BYTES)) {
      this.#unconfirmed++;
      this.#enqueue(data);
    } else this.#lose("scores are not recorded");
  }

  #begin(message: Message, data: Buffer): void {
    if (!this.#hasRoom(0, RESERVE_BYTES)) {
      this.#lose("whole runs are not recorded");
      return;
    }
    const run = { tenant: message.tenant, tier: message.tier, sentOn: 0, hasLostEvents: false, isWhollySent: false };
    const fits = this.#hasRoom(data.length);
    this.#runs.set(message.run ?? "", run);
    this.#enqueue(fits ? data : frame({ ...message, task: undefined }), run);
    if (!fits) this.#noteTheGap(message.run, run);
  }

  /** After one message is lost, the rest of its run are too, so that no call is stored with a piece missing. */
  #add(message: Message, data: Buffer): void {
    const run = this.#runs.get(message.run ?? "");
    if (!run) return;
    const isLast = message.op === "finish";
    if (!run.hasLostEvents && !this.#hasRoom(data.length)) this.#noteTheGap(message.run, run);
    if (!run.hasLostEvents) this.#enqueue(data, run, isLast);
    else if (isLast) this.#enqueue(frame({ ...message, value: undefined }), run, true);
    if (isLast) this.#unconfirmed++;
  }

  #noteTheGap(id: string | undefined, run: Unstored): void {
    run.hasLostEvents = true;
    this.#enqueue(frame({ op: "lost", run: id, tenant: run.tenant, tier: run.tier }), run);
    this.#lose("runs are losing events");
  }

  #lose(what: string): void {
    this.#hasLost = true;
    this.#warn(`${what}, and the agent goes on`);
  }

  #warn(what: string): void {
    if (!this.#hasWarned) process.emitWarning(`Backtrail's sidecar is down or slow: ${what}`);
    this.#hasWarned = true;
  }

  #enqueue(data: Buffer, run?: Unstored, isLast = false): void {
    this.#waiting.push({ data, run, isLast });
    this.#waitingBytes += data.length;
    if (this.#isSendingSoon || !this.#socket) return;
    this.#isSendingSoon = true;
    setImmediate(() => {
      this.#send();
    });
  }

  #send(): void {
    this.#isSendingSoon = false;
    const socket = this.#socket;
    if (!socket) return;
    socket.cork();
    for (const { data, run, isLast } of this.#waiting) {
      socket.write(data);
      if (run) Object.assign(run, { sentOn: this.#connections, isWhollySent: isLast });
    }
    socket.uncork();
    this.#waiting = [];
    this.#waitingBytes = 0;
  }

  #connect(): void {
    if (this.#socket || this.#isConnecting) return;
    this.#isConnecting = true;
    const socket = outside(() => net.connect(this.#address)).unref();
    let heard = "";
    socket.on("connect", () => {
      this.#greet(socket);
    });
    socket.on("data", (data) => {
      const lines = (heard + data.toString()).split("\n");
      heard = lines.pop()?.slice(0, 1 << 16) ?? "";
      for (const line of lines) this.#hear(line, socket);
    });
    socket.on("error", () => undefined); // it then closes
    socket.on("close", () => {
      this.#hasLost ||= Boolean(this.#socket && this.#runs.size);
      this.#socket = undefined;
      this.#isConnecting = true;
      setTimeout(() => {
        this.#isConnecting = false;
        this.#connect();
      }, RETRY_MS).unref();
    });
  }

  /** An earlier sidecar may have died with anything that it had not confirmed, so each such run is given a gap. */
  #greet(socket: net.Socket): void {
    this.#socket = socket;
    this.#isConnecting = false;
    this.#connections++;
    for (const data of [frame(hello()), ...this.#sources]) socket.write(data);
    const waiting = this.#waiting.filter(({ run, isLast }) => isLast || !run);
    this.#unconfirmed = waiting.length;
    for (const [id, run] of this.#runs) {
      if (!run.sentOn) continue;
      socket.write(frame({ op: "lost", run: id, tenant: run.tenant, tier: run.tier, isOver: run.isWhollySent }));
      if (run.isWhollySent) this.#unconfirmed++;
    }
    this.#send();
  }

  #hear(line: string, socket: net.Socket): void {
    let said: Message;
    try {
      said = JSON.parse(line) as Message;
    } catch {
      socket.destroy(); // something else listens there
      return;
    }
    if (said.op === "welcome") this.onWelcome(said);
    if (said.op === "refused") this.#lose(`it says: ${String(said.why)}`);
    if (said.op !== "stored") return;
    this.#runs.delete(said.run ?? "");
    this.#unconfirmed = Math.max(this.#unconfirmed - 1, 0);
    if (!this.#unconfirmed) for (const settle of this.#onSettled) settle();
    this.#hasWarned &&= this.#unconfirmed > 0;
  }
}
