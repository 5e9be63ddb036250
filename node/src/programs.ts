// Captures `child_process`. A program is one call: its command, what it was given, and all that it printed.

import childProcess, { ChildProcess } from "node:child_process";
import path from "node:path";
import { PassThrough, Writable } from "node:stream";
import { Call } from "./calls.ts";
import { current, outside, type Scope } from "./context.ts";
import { bytesOf, overhear, patch } from "./patching.ts";
import { setTimeout, type Reply } from "./protocol.ts";
import { touch } from "./uncaptured.ts";
import { encode, isPlainObject } from "./values.ts";

const MAX_OUTPUT_BYTES = 32 * 1024 * 1024;
const MAX_UNREAD_MS = 5000;
const STREAMS = ["stdout", "stderr"] as const;

interface Started {
  args: string[];
  cwd?: string | URL;
  envPairs?: string[];
  stdio?: unknown;
}

interface Ended {
  returncode: number | null;
  signal: string | null;
  stdout: Buffer;
  stderr: Buffer;
  input: Buffer;
}

function open(scope: Scope, command: unknown, cwd: unknown, variables: [string, unknown][], input?: unknown): Call {
  const own = variables.filter(([name, value]) => process.env[name] !== value);
  const folder = typeof cwd === "string" ? path.relative(".", cwd) || undefined : undefined;
  const given = { command, cwd: folder, env: own.length ? Object.fromEntries(own) : undefined, input };
  return new Call(scope, () => ({ op: "call", role: "program", effect: true, arguments: encode(given) }));
}

/** Gives what has been written so far. */
function watchInput(input: Writable | null | undefined): () => Buffer {
  const pieces: Buffer[] = [];
  for (const name of input ? ["write", "end"] : []) {
    patch(input ?? {}, name, (original, self, given) => {
      pieces.push(bytesOf(given[0], given[1]) ?? Buffer.alloc(0));
      return Reflect.apply(original, self, given);
    });
  }
  return () => Buffer.concat(pieces);
}

function record(call: Call, child: ChildProcess): void {
  const printed = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
  const input = watchInput(child.stdin);
  let size = 0;
  for (const name of STREAMS) {
    overhear(child[name] ?? {}, (chunk) => {
      if (chunk && (size += chunk.length) <= MAX_OUTPUT_BYTES) printed[name].push(chunk);
      else if (chunk) touch({ what: "a program's output past 32 MB" });
      if (chunk && child.stdin?.writable && input().length) touch({ what: "a conversation with a running program" });
    });
  }
  patch(child, "emit", (emit, self, given) => {
    const [event, detail, signal] = given;
    if (event === "error" && child.pid === undefined) call.end("raised", detail);
    if (event === "close") {
      const output = { stdout: Buffer.concat(printed.stdout), stderr: Buffer.concat(printed.stderr) };
      call.end("returned", { returncode: detail, signal, ...output, input: input() });
    }
    return Reflect.apply(emit, self, given);
  });
}

/** Node throws away what nobody is reading when a program exits. The program's code had until then to begin. */
function drainUnlessRead(stream: PassThrough, { lastedMs }: Reply): void {
  const drain = (): unknown => stream.resume();
  if (stream.readableFlowing !== null || !stream.readableLength) drain();
  else setTimeout(drain, Math.min(Number(lastedMs ?? 0), MAX_UNREAD_MS));
}

function play(call: Call, child: ChildProcess, { stdio }: Started): void {
  const isPiped = (at: number): boolean => ((Array.isArray(stdio) ? stdio[at] : stdio) ?? "pipe") === "pipe";
  const stdin = isPiped(0)
    ? new Writable({
        write: (_chunk, _encoding, done) => {
          done();
        },
      })
    : null;
  const [stdout, stderr] = [1, 2].map((at) => (isPiped(at) ? new PassThrough() : null));
  const input = watchInput(stdin);
  Object.assign(child, { stdin, stdout, stderr, stdio: [stdin, stdout, stderr], pid: 1, kill: () => true });
  process.nextTick(() => call.reply.ending === "raised" || child.emit("spawn"));
  const end = async (): Promise<void> => {
    const ended = call.result() as Ended;
    if (!ended.input.equals(input()))
      touch({ what: "other input to a program than the original gave it", stops: true });
    const closing = [stdout?.end(ended.stdout), stderr?.end(ended.stderr)].map(
      (stream) => stream && new Promise((resolve) => stream.on("close", resolve)),
    );
    Object.assign(child, { exitCode: ended.returncode, signalCode: ended.signal });
    child.emit("exit", ended.returncode, ended.signal);
    for (const stream of [stdout, stderr]) if (stream) drainUnlessRead(stream, call.reply);
    await Promise.all(closing);
    child.emit("close", ended.returncode, ended.signal);
  };
  void call
    .turn()
    .then(end)
    .catch((error: unknown) => {
      if (call.reply.ending !== "raised") throw error; // one of the program's own listeners threw
      child.emit("error", error);
      child.emit("close", -2, null);
    });
}

export function capturePrograms(): void {
  patch(ChildProcess.prototype, "spawn", (spawn, self, given) => {
    const [scope, child, started] = [current(), self as ChildProcess, given[0] as Started];
    if (!scope) return Reflect.apply(spawn, self, given);
    if (Array.isArray(started.stdio) && started.stdio.includes("ipc"))
      touch({ what: "messages to a forked process", stops: true });
    const variables = (started.envPairs ?? []).map((pair): [string, string] => [
      pair.split("=", 1)[0] ?? "",
      pair.slice(pair.indexOf("=") + 1),
    ]);
    const call = open(scope, started.args, started.cwd, variables);
    if (call.reply.served) {
      play(call, child, started);
      return 0;
    }
    try {
      const status: unknown = Reflect.apply(spawn, self, given);
      record(call, child);
      return status;
    } catch (error) {
      call.end("raised", error);
      throw error;
    }
  });
  for (const name of ["execSync", "execFileSync", "spawnSync"]) {
    patch(childProcess, name, (original, self, given) => {
      const scope = current();
      const run = (): unknown => Reflect.apply(original, self, given);
      if (!scope) return run();
      const [file, words] = given;
      const { cwd, env, input } = given.find(isPlainObject) ?? {};
      const command = name === "execSync" ? file : [file, ...(Array.isArray(words) ? (words as unknown[]) : [])];
      return open(scope, command, cwd, Object.entries(env ?? {}), input).through(() => outside(run));
    });
  }
}
