// The header that links a call to the run that it starts in another service, as in Python's `capture/links.py`.

import { AsyncLocalStorage } from "node:async_hooks";
import crypto from "node:crypto";
import http from "node:http";
import https from "node:https";
import { bindListeners, state, type Run } from "./context.ts";
import { patch } from "./patching.ts";
import type { Reply } from "./protocol.ts";

const { randomBytes } = crypto;
const MAX_CALLERS = 8;
const MEMBER = /(?:^|,) ?backtrail=([0-9a-f]{16}(?:\.[0-9a-f]{16})*)(?= ?[,;]| ?$)/;
const served = new AsyncLocalStorage<http.IncomingHttpHeaders>();
// Until Python has given the `link_hosts` setting, only loopback is taken for the user's own.
let ownHosts = /^(localhost|127\.0\.0\.1)$/;
let modelRoutes: [RegExp, string[]][] = [];

export function takeSettings(welcome: Reply): void {
  ownHosts = new RegExp(String(welcome.linkHosts), "i");
  modelRoutes = ((welcome.modelRoutes ?? []) as [string, string[]][]).map(([path, members]) => [
    new RegExp(path),
    members,
  ]);
}

export function randomId(bytes: number): string {
  return randomBytes(bytes).toString("hex");
}

/** The links in the request that is being served. A caller that is only traced has its span's id. */
export function servedLinks(): string[] {
  const { baggage, traceparent } = served.getStore() ?? {};
  const links = MEMBER.exec(String(baggage))?.[1] ?? /^\w\w-\w{32}-([0-9a-f]{16})-/.exec(String(traceparent))?.[1];
  return links?.split(".").slice(0, MAX_CALLERS) ?? [];
}

/** For a request to one of the user's own services: a new link, and the baggage that carries it. */
export function linkFor(
  run: Run,
  url: URL,
  header: (name: string) => string,
  body?: Buffer,
): { link: string; baggage: string } | undefined {
  const isSigned = ["authorization", "signature-input", "signature"].some((name) => header(name).includes("baggage"));
  if (state.isReplay || isSigned || !ownHosts.test(url.hostname)) return undefined;
  if (
    modelRoutes.some(
      ([path, members]) => path.test(url.pathname) && members.every((name) => body?.includes(`"${name}"`)),
    )
  )
    return undefined;
  const link = randomId(8);
  const others = header("baggage")
    .split(",")
    .filter((each) => each.trim() && !each.trim().startsWith("backtrail="));
  return {
    link,
    baggage: [...others, `backtrail=${[link, ...run.callers].slice(0, MAX_CALLERS).join(".")}`].join(","),
  };
}

export function followServedRequests(): void {
  for (const { prototype } of [http.Server, https.Server]) {
    patch(prototype, "emit", (emit, self, given) => {
      const [event, request] = given;
      if (event !== "request" || !(request instanceof http.IncomingMessage)) return Reflect.apply(emit, self, given);
      return served.run(request.headers, () => {
        bindListeners(request); // a handler often starts its work once the body has come
        return Reflect.apply(emit, self, given);
      });
    });
  }
}
