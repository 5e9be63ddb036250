// Gathers a release's files by reading the source, so that a recording and a replay find the same ones.

import fs from "node:fs";
import { createRequire, isBuiltin } from "node:module";
import path from "node:path";
import { outside, state } from "./context.ts";
import { isUsers } from "./stack.ts";

const MAX_FILES = 5000;
const MAX_FILE_BYTES = 16 * 1024 * 1024;
const ENDINGS = ["", ".ts", ".js", ".mts", ".mjs", ".cts", ".cjs", ".tsx", ".jsx", ".json", "/index.ts", "/index.js"];
const IMPORTED = /\b(?:from|import|require)\s*\(?\s*["'`]([^"'`\n$]{1,300})["'`]/g;
const PROMPT = /["'`]([\w./-]{1,300}\.(?:md|txt|prompt|ya?ml|toml|hbs|njk|j2|mustache))["'`]/g;
const told = new Set<string>();

function isAFile(file: string): boolean {
  try {
    const status = fs.statSync(file);
    return status.isFile() && status.size <= MAX_FILE_BYTES;
  } catch {
    return false;
  }
}

function nearest(folder: string, name: string): string | undefined {
  const above = path.dirname(folder);
  return isAFile(path.join(folder, name))
    ? path.join(folder, name)
    : above === folder
      ? undefined
      : nearest(above, name);
}

/** The user's own file that a specifier leads to. `@/` and `~/` are the usual names of a project's source folder. */
function resolved(specifier: string, importer: string, root: string): string | undefined {
  const aliased = /^[@~]\/(.*)/.exec(specifier)?.[1];
  const stems = aliased ? [path.join(root, "src", aliased), path.join(root, aliased)] : [];
  if (/^[./]/.test(specifier)) stems.push(path.resolve(path.dirname(importer), specifier));
  const names = stems.flatMap((stem) => [...ENDINGS.map((ending) => stem + ending), stem.replace(/js(x?)$/, "ts$1")]);
  try {
    const found = stems.length ? names.find(isAFile) : createRequire(importer).resolve(specifier); // as in a workspace
    return found && isUsers(fs.realpathSync(found)) ? fs.realpathSync(found) : undefined;
  } catch {
    return undefined;
  }
}

function gathered(entry: string): object {
  const root = path.dirname(nearest(path.dirname(entry), "package.json") ?? entry);
  const files = new Map<string, { text: string; imports: Record<string, string> }>();
  const packages: Record<string, string> = {};
  const pending = [entry].filter(isAFile);
  for (let file = pending.pop(); file && files.size < MAX_FILES; file = pending.pop()) {
    if (files.has(file)) continue;
    const own = { text: fs.readFileSync(file, "utf8"), imports: {} as Record<string, string> };
    files.set(file, own);
    const code = /\.[cm]?[jt]sx?$/.test(file) || file === entry ? own.text : "";
    for (const [, specifier = ""] of code.matchAll(IMPORTED)) {
      if (isBuiltin(specifier) || specifier === "backtrail") continue;
      const found = resolved(specifier, file, root);
      const name = /^(?:@[\w.-]+\/)?\w[\w.-]*/.exec(specifier)?.[0];
      const about = !found && name && nearest(path.dirname(file), `node_modules/${name}/package.json`);
      if (found) pending.push((own.imports[specifier] = found));
      if (about) packages[name] = String((JSON.parse(fs.readFileSync(about, "utf8")) as { version: unknown }).version);
    }
    for (const [, name = ""] of code.matchAll(PROMPT)) {
      const found = [path.dirname(file), root].map((folder) => path.resolve(folder, name)).find(isAFile);
      if (found) pending.push((own.imports[name] = found));
    }
  }
  return { root, files: Object.fromEntries(files), packages };
}

/** Tells Python of the release that begins at this file, once. */
export function tellSources(entry: string): void {
  if (told.has(entry)) return;
  told.add(entry);
  state.line?.tell({ op: "sources", entry, ...outside(() => gathered(entry)) });
}
