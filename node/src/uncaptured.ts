// Notices what a run does that nothing here captures. Python names it in the run, and a replay of that is not full.

import dgram from "node:dgram";
import fs from "node:fs";
import net from "node:net";
import path from "node:path";
import type { DatabaseSync, StatementSync } from "node:sqlite";
import { fileURLToPath } from "node:url";
import threads from "node:worker_threads";
import { count, current, safely, state } from "./context.ts";
import { patch, type AnyFunction } from "./patching.ts";
import { callers, callSite, isUsers } from "./stack.ts";

const MAX_TOLD = 500;
const READS = ["readFile", "readdir", "createReadStream", "opendir", "glob", "open"];
const PROBES = ["exists", "stat", "lstat", "access"]; // which libraries make all the time, about the machine
const WRITES = "writeFile appendFile createWriteStream mkdir rm rmdir unlink truncate chmod".split(" ");
const WRITES_TO_A_SECOND_PATH = ["rename", "copyFile", "cp", "symlink", "link"];

interface Use {
  what: string;
  path?: string;
  statement?: string;
  writes?: boolean;
  /** A replay cannot go on past it. */
  stops?: boolean;
}

export function touch(use: Use): void {
  const scope = current();
  if (!scope) return;
  const { run, parent } = scope;
  safely(run, () => {
    const identity = `${String(parent)} ${JSON.stringify(use)}`;
    const isNew = !run.counts.has(identity) && count(run, `uses ${String(use.writes)}`) <= MAX_TOLD;
    if (isNew) run.counts.set(identity, 1);
    if (isNew || state.isReplay) state.line?.tell({ op: "touch", run: run.id, parent, ...use, site: callSite() });
  });
}

function touchAFile(name: string, given: unknown[], above: AnyFunction): void {
  const file = callers(above, 1)[0]?.file ?? "";
  if (!path.isAbsolute(file) || (PROBES.includes(name) && !isUsers(file))) return; // Node itself is loading a module
  const target = given[WRITES_TO_A_SECOND_PATH.includes(name) ? 1 : 0];
  if (target === 0 || target === "/dev/stdin") touch({ what: "standard input" });
  if (!(typeof target === "string" || (target instanceof URL && target.protocol === "file:"))) return;
  const opensToWrite =
    name === "open" &&
    (typeof given[1] === "number" ? given[1] & 3 : /[wa+]/.test(typeof given[1] === "string" ? given[1] : ""));
  const writes = Boolean(opensToWrite) || !(READS.includes(name) || PROBES.includes(name));
  const named = path.resolve(target instanceof URL ? fileURLToPath(target) : target);
  if (!named.includes("/node_modules/")) touch({ what: "file", path: named, writes });
}

function watchFiles(): void {
  for (const name of [...READS, ...PROBES, ...WRITES, ...WRITES_TO_A_SECOND_PATH]) {
    for (const [owner, member] of [
      [fs, name],
      [fs, `${name}Sync`],
      [fs.promises, name],
    ] as const) {
      patch(owner, member, function around(original, self, given): unknown {
        const scope = current();
        if (scope)
          safely(scope.run, () => {
            touchAFile(name, given, around);
          });
        return Reflect.apply(original, self, given);
      });
    }
  }
}

let watchesSqlite = false;

/** Only once the program has loaded it, since loading it prints a warning. */
export function watchSqliteIfLoaded(isBeingLoaded = false): void {
  const { moduleLoadList } = process as unknown as { moduleLoadList: string[] };
  if (watchesSqlite || !(isBeingLoaded || moduleLoadList.includes("NativeModule sqlite"))) return;
  watchesSqlite = true;
  const sqlite = process.getBuiltinModule("node:sqlite");
  const inMemory = new WeakSet<object>();
  const isInMemory = (database: unknown): boolean =>
    (database as DatabaseSync).isOpen && !(database as DatabaseSync).location();
  patch(sqlite.DatabaseSync.prototype, "prepare", (prepare, self, given) => {
    const statement = Reflect.apply(prepare, self, given) as StatementSync;
    if (isInMemory(self)) inMemory.add(statement);
    return statement;
  });
  patch(sqlite.DatabaseSync.prototype, "exec", (exec, self, given) => {
    if (current() && !isInMemory(self)) touch({ what: "node:sqlite", statement: String(given[0]) });
    return Reflect.apply(exec, self, given);
  });
  for (const name of ["run", "get", "all", "iterate"]) {
    patch(sqlite.StatementSync.prototype, name, (original, self, given) => {
      const statement = self as StatementSync;
      if (current() && !inMemory.has(statement)) touch({ what: "node:sqlite", statement: statement.sourceSQL });
      return Reflect.apply(original, self, given);
    });
  }
}

export function watchWhatIsNotCaptured(): void {
  watchFiles();
  for (const [owner, name] of [
    [net.Socket.prototype, "connect"],
    [dgram.Socket.prototype, "send"],
  ] as const) {
    patch(owner, name, (original, self, given) => {
      touch({ what: "a socket", stops: true });
      return Reflect.apply(original, self, given);
    });
  }
  const construct = (target: typeof threads.Worker, given: unknown[], made: object): object => {
    touch({ what: "a worker thread", stops: true });
    return Reflect.construct(target, given, made as AnyFunction) as object;
  };
  Object.assign(threads, { Worker: new Proxy(threads.Worker, { construct }) });
  const stdin = Object.getOwnPropertyDescriptor(process, "stdin");
  function get(): unknown {
    if (isUsers(callers(get, 1)[0]?.file ?? "")) touch({ what: "standard input" });
    return stdin?.get?.call(process);
  }
  if (stdin?.get) Object.defineProperty(process, "stdin", { ...stdin, get });
}
