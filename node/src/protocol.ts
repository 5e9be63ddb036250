// What passes between this package and Backtrail's Python process. docs/formats.md describes it.

export const VERSION = 1;

export interface Message {
  op: string;
  run?: string;
  [field: string]: unknown;
}

/** What Python may answer. A sidecar is never waited for, so in a service every answer is empty. */
export interface Reply {
  stopped?: boolean;
  served?: boolean;
  ending?: string;
  awaited?: boolean;
  value?: unknown;
  error?: unknown;
  status?: number;
  reason?: string;
  headers?: [string, string][];
  chunks?: number[];
  body?: Buffer;
  [field: string]: unknown;
}

export interface Line {
  tell(message: Message, body?: Uint8Array): void;
  ask(message: Message, body?: Uint8Array): Reply;
  /** Resolves to whether all that was told has been stored. */
  flush(timeoutMs: number): Promise<boolean>;
}

// Taken now, since the global clock is about to be patched, and tests often fake the timers.
export const { setTimeout, clearTimeout, setImmediate } = globalThis;
const wallClockMs = Date.now;
const fineClockMs = performance.now.bind(performance);
let originMs = performance.timeOrigin;

function nowUs(): number {
  const wallMs = wallClockMs();
  if (Math.abs(originMs + fineClockMs() - wallMs) > 1000) originMs = wallMs - fineClockMs(); // the clock was set
  return Math.round((originMs + fineClockMs()) * 1000);
}

/** A line of JSON, and then the bytes of the body. */
export function frame(message: Message, body?: Uint8Array): Buffer {
  const head = Buffer.from(JSON.stringify({ ...message, at: nowUs(), size: body?.length }) + "\n");
  return body ? Buffer.concat([head, body]) : head;
}

export function hello(): Message {
  const zone = process.env.TZ ?? new Intl.DateTimeFormat().resolvedOptions().timeZone;
  const { node } = process.versions;
  return {
    op: "hello",
    version: VERSION,
    node,
    zone,
    folder: process.cwd(),
    program: process.execPath,
    variables: process.env,
  };
}
