// `backtrail record` and a replay have Node import this before the program.

import fs from "node:fs";
import net from "node:net";
import * as api from "./api.ts";
import { capture } from "./capture.ts";
import { newRun, outside, state } from "./context.ts";
import { offer, watchTheUsersFunctions } from "./finding.ts";
import { takeSettings } from "./links.ts";
import { patch } from "./patching.ts";
import { Pipes } from "./pipes.ts";
import { hello } from "./protocol.ts";
import { tellSources } from "./sources.ts";

/** A module that is imported for its agent may also start its server, which in a replay nobody calls. */
function neverListen(): void {
  patch(net.Server.prototype, "listen", (_, self) => {
    state.line?.tell({ op: "touch", run: state.whole?.run.id, what: "a server", stops: true });
    return self;
  });
}

function start(folder: string): void {
  const pipes = new Pipes(folder);
  const welcome = pipes.ask(hello());
  state.line = pipes;
  state.isReplay = pipes.isVital = Boolean(welcome.isReplay);
  Object.assign(globalThis, { [Symbol.for("backtrail.v1")]: api });
  takeSettings(welcome);
  offer((welcome.tools ?? []) as string[]);
  const run = String(welcome.run);
  if (welcome.isAProgram) {
    const named = process.argv[1] ?? "";
    const entry =
      [named, `${named}.js`].filter((file) => fs.existsSync(file)).map((file) => fs.realpathSync(file))[0] ?? "";
    tellSources(entry);
    pipes.ask({ op: "begin", run, entry, isAProgram: true });
  }
  outside(capture);
  if (state.isReplay) neverListen();
  watchTheUsersFunctions();
  state.whole = { run: newRun(run) };
}

// The program's own children are no part of this run.
const folder = process.env._BACKTRAIL_PIPES;
delete process.env._BACKTRAIL_PIPES;
process.execArgv = process.execArgv.filter((word) => word !== `--import=${import.meta.url}`);
if (folder) start(folder);
