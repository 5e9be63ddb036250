// Captures `node:http` and `node:https`. In a replay the real client runs, on a socket that leads to the recording.

import { AsyncLocalStorage } from "node:async_hooks";
import http from "node:http";
import https from "node:https";
import { Duplex } from "node:stream";
import type { Call } from "./calls.ts";
import { bindListeners, current, outside, safely, type Scope, state } from "./context.ts";
import { exchange, openHttp, realFetch, type Sent } from "./fetch.ts";
import { heardFromAModel } from "./finding.ts";
import { linkFor } from "./links.ts";
import { bytesOf, overhear, patch, type AnyFunction } from "./patching.ts";

const MAX_BODY_BYTES = 64 * 1024 * 1024;
const OF_THE_CONNECTION = ["host", "connection", "transfer-encoding", "content-length"];

function urlOf(request: http.ClientRequest): URL {
  return new URL(
    request.path.startsWith("/")
      ? `${request.protocol}//${String(request.getHeader("host") ?? request.host)}${request.path}`
      : request.path,
  );
}

/** Calls `onSent` as the request is ended, and returns a function that gives it as far as it has come. */
function watchSending(request: http.ClientRequest, onSent: () => void): () => Sent {
  const pieces: Buffer[] = [];
  let size = 0;
  for (const name of ["write", "end"]) {
    patch(request, name, (original, self, given) => {
      const piece = request.writableEnded ? undefined : bytesOf(given[0], given[1]);
      if (piece && (size += piece.length) <= MAX_BODY_BYTES) pieces.push(piece);
      if (name === "end" && !request.writableEnded) onSent();
      return outside(() => Reflect.apply(original, self, given) as unknown);
    });
  }
  return () => {
    const headers = Object.entries(request.getHeaders()).filter(([name]) => !OF_THE_CONNECTION.includes(name));
    const body = Buffer.concat(pieces);
    return {
      method: request.method,
      url: urlOf(request),
      headers: headers.map(([name, value]) => [name, String(value)]),
      body,
      isRaw: true,
    };
  };
}

function follow(call: Call, response: http.IncomingMessage): void {
  const headers = response.rawHeaders.flatMap((name, at, all) => (at % 2 ? [] : [[name.toLowerCase(), all[at + 1]]]));
  call.tell({ op: "respond", status: response.statusCode, reason: response.statusMessage, headers });
  overhear(response, (chunk) => {
    if (chunk) call.tell({ op: "chunk" }, chunk);
    else call.end("returned");
    heardFromAModel(call.reply);
  });
}

function record(
  scope: Scope,
  request: http.ClientRequest,
  context: ReturnType<typeof AsyncLocalStorage.snapshot>,
): void {
  const linked = request.headersSent
    ? undefined
    : linkFor(scope.run, urlOf(request), (name) => String(request.getHeader(name) ?? ""));
  if (linked) request.setHeader("baggage", linked.baggage);
  let call: Call | undefined;
  let isCancelled = false;
  const opened = (): Call => (call ??= openHttp(scope, { ...sentSoFar(), link: linked?.link }));
  const sentSoFar = watchSending(request, () => safely(scope.run, opened));
  patch(request, "destroy", (destroy, self, given) => {
    isCancelled = true;
    return Reflect.apply(destroy, self, given);
  });
  // No listener is added, since that would change what Node does with a response or an error that nobody takes.
  patch(request, "emit", (emit, self, given) => {
    const [event, detail] = given;
    safely(scope.run, () => {
      if (event === "response" && detail instanceof http.IncomingMessage) {
        follow(opened(), detail);
        bindListeners(detail, context);
      } else if (event === "error") opened().end(isCancelled ? "cancelled" : "raised", detail);
      else if (event === "close") call?.end("abandoned");
    });
    return Reflect.apply(emit, self, given);
  });
}

async function pour(response: Response, socket: Duplex, isServed: boolean): Promise<void> {
  const leftOut = isServed ? ["transfer-encoding", "connection"] : [...OF_THE_CONNECTION, "content-encoding"];
  const headers = [...response.headers]
    .filter(([name]) => !leftOut.includes(name))
    .map(([name, value]) => `${name}: ${value}\r\n`);
  socket.push(
    Buffer.from(`HTTP/1.1 ${String(response.status)} ${response.statusText}\r\n${headers.join("")}\r\n`, "latin1"),
  );
  for await (const chunk of response.body ?? []) socket.push(chunk);
  socket.push(null);
}

function replayed(scope: Scope, request: AnyFunction, given: unknown[], protocol: string): http.ClientRequest {
  const socket = new Duplex({
    read: () => undefined,
    write: (_chunk, _encoding, done) => {
      done();
    },
  });
  for (const name of ["setNoDelay", "setKeepAlive", "setTimeout", "ref", "unref"])
    Object.assign(socket, { [name]: () => socket });
  const agent = Object.assign(new http.Agent(), {
    protocol,
    defaultPort: protocol === "https:" ? 443 : 80,
    createConnection: () => socket,
  });
  const optionsAt = given.findIndex((each) => typeof each === "object" && each !== null && !(each instanceof URL));
  const withAgent =
    optionsAt < 0
      ? given.toSpliced(1, 0, { agent })
      : given.with(optionsAt, { ...(given[optionsAt] as object), agent });
  const made = request(...withAgent) as http.ClientRequest;
  const closing = new AbortController();
  socket.on("close", () => {
    closing.abort();
  });
  const sentSoFar = watchSending(made, () => {
    const sent = sentSoFar();
    let isServed = true;
    const live = (): Promise<Response> => {
      isServed = false;
      return realFetch(sent.url, {
        method: sent.method,
        headers: sent.headers,
        body: sent.body?.length ? sent.body : null,
        redirect: "manual",
      });
    };
    exchange(scope, sent, live, closing.signal)
      .then((response) => pour(response, socket, isServed))
      .catch((error: unknown) => socket.destroy(error as Error));
  });
  return made;
}

export function captureHttp(): void {
  for (const [module, protocol] of [
    [http, "http:"],
    [https, "https:"],
  ] as const) {
    patch(module, "request", (request, self, given) => {
      const scope = current();
      if (!scope) return Reflect.apply(request, self, given);
      if (state.isReplay) return replayed(scope, request, given, protocol);
      const context = AsyncLocalStorage.snapshot();
      const made = outside(() => Reflect.apply(request, self, given) as http.ClientRequest);
      bindListeners(made, context);
      safely(scope.run, () => {
        record(scope, made, context);
      });
      return made;
    });
    patch(module, "get", (get, self, given) =>
      current() ? (module.request as AnyFunction)(...given).end() : Reflect.apply(get, self, given),
    );
  }
}
