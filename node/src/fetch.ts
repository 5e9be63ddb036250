// Captures `fetch`. A response passes on as it arrives.

import { Call } from "./calls.ts";
import { current, outside, type Scope } from "./context.ts";
import { heardFromAModel } from "./finding.ts";
import { linkFor } from "./links.ts";
import { patch } from "./patching.ts";
import { touch } from "./uncaptured.ts";

export const realFetch = globalThis.fetch;
const READ_AHEAD_BYTES = 1 << 16;
const REDIRECTED_TO = "backtrail-redirected-to"; // a header that only the recording has
const HAVE_NO_BODY = [204, 205, 304];

export interface Sent {
  method: string;
  url: URL;
  headers: [string, string][];
  body: Uint8Array | undefined;
  link?: string | undefined;
  /** The client gets the body in its Content-Encoding. */
  isRaw?: boolean;
}

export function openHttp(scope: Scope, { url, body, ...rest }: Sent): Call {
  const effect = !["GET", "HEAD", "OPTIONS"].includes(rest.method);
  const call = new Call(scope, () => ({ op: "http", url: url.href, effect, ...rest }), body);
  heardFromAModel(call.reply);
  return call;
}

/** A `Response` that was made here lacks these. */
function likeOneThatCame(response: Response, { url, redirected }: Pick<Response, "url" | "redirected">): Response {
  const clone = (): Response => likeOneThatCame(Response.prototype.clone.call(response), { url, redirected });
  const members = Object.entries({ url, redirected, type: "basic", clone });
  return Object.defineProperties(
    response,
    Object.fromEntries(members.map(([name, value]) => [name, { value, configurable: true }])),
  );
}

async function really(call: Call, send: () => Promise<Response>, signal?: AbortSignal | null): Promise<Response> {
  const fail = (error: unknown): never => {
    call.end(signal?.aborted ? "cancelled" : "raised", error);
    throw error;
  };
  const response = await outside(send).catch(fail);
  const { status, statusText, headers, body } = response;
  const told = [...headers, ...(response.redirected ? [[REDIRECTED_TO, response.url]] : [])];
  call.tell({ op: "respond", status, reason: statusText, headers: told, decoded: true });
  if (!body || status > 599) {
    call.end(body ? "abandoned" : "returned");
    return response;
  }
  const reader = (body as ReadableStream<Uint8Array>).getReader();
  const source = {
    type: "bytes" as const,
    async pull(controller: ReadableByteStreamController): Promise<void> {
      let read;
      do read = await reader.read().catch(fail);
      while (read.value?.length === 0);
      if (read.done) {
        call.end("returned");
        controller.close();
        controller.byobRequest?.respond(0);
      } else {
        call.tell({ op: "chunk" }, read.value);
        heardFromAModel(call.reply);
        controller.enqueue(new Uint8Array(read.value));
      }
    },
    cancel(reason: unknown): Promise<void> {
      call.end("abandoned");
      return reader.cancel(reason);
    },
  };
  const passed = new ReadableStream(source, { highWaterMark: READ_AHEAD_BYTES });
  return likeOneThatCame(new Response(passed, { status, statusText, headers }), response);
}

/** A stream begins at once, and ends in its turn. Any other response comes whole in its turn. */
async function served(call: Call, url: URL, signal?: AbortSignal | null): Promise<Response> {
  const { status = 0, reason: statusText, headers = [], chunks = [], body = Buffer.alloc(0), ending } = call.reply;
  const isAStream =
    status && (ending !== "returned" || headers.some(([, value]) => /event-?stream|ndjson/.test(value)));
  if (!isAStream) await call.turn(signal);
  if (!status || HAVE_NO_BODY.includes(status)) call.result();
  else if (!isAStream) call.end("returned");
  const sizes = chunks.filter(Boolean);
  let sent = 0;
  const source = {
    type: "bytes" as const,
    async pull(controller: ReadableByteStreamController): Promise<void> {
      const size = sizes.shift();
      if (size) {
        controller.enqueue(new Uint8Array(body.subarray(sent, (sent += size))));
        return;
      }
      if (isAStream) await call.turn(signal).then(() => call.result());
      controller.close();
      controller.byobRequest?.respond(0);
    },
    cancel(): void {
      call.end("abandoned");
    },
  };
  const stream = HAVE_NO_BODY.includes(status) ? null : new ReadableStream(source, { highWaterMark: 0 });
  const movedTo = headers.find(([name]) => name === REDIRECTED_TO)?.[1];
  const response = new Response(stream, {
    status,
    statusText,
    headers: headers.filter(([name]) => name !== REDIRECTED_TO),
  });
  return likeOneThatCame(response, {
    url: movedTo ?? url.href.split("#", 1).join(),
    redirected: movedTo !== undefined,
  });
}

export function exchange(
  scope: Scope,
  sent: Sent,
  send: () => Promise<Response>,
  signal?: AbortSignal | null,
): Promise<Response> {
  const call = openHttp(scope, sent);
  return call.reply.served ? served(call, sent.url, signal) : really(call, send, signal);
}

async function captured(scope: Scope, input: string | URL | Request, given: RequestInit = {}): Promise<Response> {
  let init = given;
  let body: Buffer | undefined;
  if (input instanceof Request || (init.body != null && typeof init.body !== "string")) {
    // Its headers, such as a form's boundary, are known only once it is a `Request`.
    const isAStream = typeof init.body === "object" && init.body !== null && Symbol.asyncIterator in init.body;
    const request = new Request(input, init);
    if (isAStream) touch({ what: "a request's body that is sent as a stream" });
    else if (request.body) body = Buffer.from(await request.clone().arrayBuffer());
    input = request;
    init = { method: request.method, headers: request.headers, signal: request.signal, dispatcher: init.dispatcher };
  } else if (init.body != null) body = Buffer.from(init.body);
  const url = new URL(input instanceof Request ? input.url : input);
  const headers = new Headers(init.headers);
  const linked = linkFor(scope.run, url, (name) => headers.get(name) ?? "", body);
  if (linked) headers.set("baggage", linked.baggage);
  const sent = { method: (init.method ?? "GET").toUpperCase(), url, headers: [...headers], body, link: linked?.link };
  return exchange(scope, sent, () => realFetch(input, linked ? { ...init, headers } : init), init.signal);
}

export function captureFetch(): void {
  patch(globalThis, "fetch", (fetch, self, given) => {
    const [input, init] = given as Parameters<typeof realFetch>;
    const scope = current();
    const url = scope && URL.parse(input instanceof Request ? input.url : String(input));
    const isSent = url?.protocol.startsWith("http") && !init?.signal?.aborted;
    return scope && isSent ? captured(scope, input, init ?? undefined) : Reflect.apply(fetch, self, given);
  });
}
