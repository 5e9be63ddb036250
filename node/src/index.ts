// Backtrail for a Node.js service. Import it before anything that keeps its own copy of `fetch`, as an SDK's client does.

import * as own from "./api.ts";
import { capture } from "./capture.ts";
import { state } from "./context.ts";
import { takeSettings } from "./links.ts";
import { Sidecar } from "./sidecar.ts";

export type { AgentOptions, ScoreOptions, ToolOptions } from "./api.ts";

// `record` and a replay load their own copy of this package first, and a process may hold several. The first one serves.
const holder = globalThis as unknown as Record<symbol, typeof own | undefined>;
const api = (holder[Symbol.for("backtrail.v1")] ??= started());

function started(): typeof own {
  if (!/^(false|0|no|off)$/i.test(process.env.BACKTRAIL_ENABLED ?? "")) {
    const sidecar = new Sidecar(process.env.BACKTRAIL_SIDECAR || "127.0.0.1:4319");
    sidecar.onWelcome = takeSettings;
    state.line = sidecar;
    capture();
  }
  return own;
}

/** Records each call of the function as one run: its arguments are the task, and its result is the outcome. */
export const agent = api.agent;
/** Makes the function a tool. Its calls are recorded, and a replay answers them from the recording. */
export const tool = api.tool;
/** Adds labels to the current run, or changes them. Outside a run it does nothing. */
export const label = api.label;
/** Judges a run, at any time and from any process. Of one name and author, the latest counts. */
export const score = api.score;
/** The id of the run that this code belongs to, for logs, tickets and `score`. */
export const currentRunId = api.currentRunId;
/** Waits until the sidecar has every run that has ended. Resolves to false if it has not, or if events were lost. */
export const flush = api.flush;
