// Says whose code made a call.

import path from "node:path";
import { fileURLToPath } from "node:url";

export interface Frame {
  file: string;
  line: number;
  name: string;
}

const OWN_FOLDER = path.dirname(import.meta.filename) + path.sep;
// A bundler puts this package into the program's own file.
const IS_BUNDLED = !/^stack\.[jt]s$/.test(path.basename(import.meta.filename));
const paths = new Map<string, string>();
const asTheyAre = (_: Error, sites: NodeJS.CallSite[]): NodeJS.CallSite[] => sites;

function pathOf(name: string): string {
  if (!name.startsWith("file:")) return name;
  if (!paths.has(name) && paths.size < 100_000) paths.set(name, fileURLToPath(name));
  return paths.get(name) ?? "";
}

/** The callers of `above`, innermost first. */
export function callers(above: (...given: never[]) => unknown, limit: number): Frame[] {
  const { prepareStackTrace, stackTraceLimit } = Error;
  const holder: { stack?: NodeJS.CallSite[] } = {};
  try {
    Object.assign(Error, { prepareStackTrace: asTheyAre, stackTraceLimit: limit });
    Error.captureStackTrace(holder, above);
    return (holder.stack ?? []).map((site) => ({
      file: pathOf(site.getFileName() ?? ""),
      line: site.getLineNumber() ?? 0,
      name: site.getFunctionName() ?? "",
    }));
  } finally {
    Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  }
}

/** The package that a file belongs to. Empty for the user's own files and for Node's. */
export function packageOf(file: string): string {
  return /.*\/node_modules\/((?:@[^/]+\/)?[^/]+)/.exec(file)?.[1] ?? "";
}

export function isUsers(file: string): boolean {
  return path.isAbsolute(file) && !file.includes("/node_modules/") && (IS_BUNDLED || !file.startsWith(OWN_FOLDER));
}

/** The innermost line of the user's code. */
export function callSite(): string {
  const frame = callers(callSite, 20).find(({ file }) => isUsers(file));
  return frame ? `${path.basename(frame.file)}:${String(frame.line)}${frame.name && ` in ${frame.name}`}` : "";
}
