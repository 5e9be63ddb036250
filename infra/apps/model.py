"""A model that says what a driver's script tells it to, behind OpenAI's APIs and Anthropic's. It serves one page too."""

import json
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from websockets.sync.server import ServerConnection, serve

from infra.frameworks.model import as_a_response, as_openai_sends

Json = dict[str, Any]
_PAGE = "<button onclick=\"this.outerHTML = 'It has the shelfmark G-12.'\">Look it up</button>"
_USAGE = {"input_tokens": 30, "output_tokens": 5}


class Served(NamedTuple):
    url: str
    websocket_url: str
    requests: list[Json]


def next_message(script: Sequence[Mapping[str, Any]], request: Json) -> Json:
    """By the last line of the script whose `after` is in the request. It has a `text`, or a `tool` and its `arguments`."""
    heard = json.dumps([request.get(part) for part in ("system", "instructions", "input", "messages")])
    line = [line for line in script if line.get("after", "") in heard][-1]
    if "tool" not in line:
        return {"role": "assistant", "content": line["text"]}
    function = {"name": line["tool"], "arguments": json.dumps(line.get("arguments", {}))}
    call = {"index": 0, "id": f"call_{script.index(line)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def as_anthropic_streams(message: Json, model: str) -> tuple[str, str]:
    block, delta, reason = {"type": "text", "text": ""}, {"type": "text_delta", "text": message["content"]}, "end_turn"
    for call in message.get("tool_calls", ()):
        block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}
        delta, reason = {"type": "input_json_delta", "partial_json": call["function"]["arguments"]}, "tool_use"
    opening = {"id": f"msg_{block.get('id')}", "type": "message", "role": "assistant", "model": model, "content": []}
    events = {
        "message_start": {"message": {**opening, "usage": _USAGE}},
        "content_block_start": {"index": 0, "content_block": block},
        "content_block_delta": {"index": 0, "delta": delta},
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": reason}, "usage": _USAGE},
        "message_stop": {},
    }
    frames = (f"event: {kind}\ndata: {json.dumps({'type': kind, **rest})}\n\n" for kind, rest in events.items())
    return "text/event-stream", "".join(frames)


def as_an_embedding(request: Json) -> tuple[str, str]:
    vector = [byte / 255 for byte in zlib.crc32(str(request["input"]).encode()).to_bytes(4)]
    data, usage = [{"index": 0, "embedding": vector}], {"prompt_tokens": 30, "total_tokens": 30}
    return "application/json", json.dumps({"model": request["model"], "data": data, "usage": usage})


@contextmanager
def serving(script: Sequence[Mapping[str, Any]]) -> Iterator[Served]:
    requests: list[Json] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._send("text/html", _PAGE)

        def do_POST(self) -> None:
            request, path = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.path.split("?")[0]
            if path.endswith("/count_tokens"):
                return self._send("application/json", json.dumps(_USAGE))
            requests.append(request)
            if path.endswith("/embeddings"):
                return self._send(*as_an_embedding(request))
            if path.endswith("/messages"):
                return self._send(*as_anthropic_streams(next_message(script, request), request["model"]))
            return self._send(*as_openai_sends(next_message(script, request), request))

        def _send(self, content_type: str, body: str) -> None:
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body.encode())))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_: object) -> None:
            """The table is all that is printed."""

    def converse(client: ServerConnection) -> None:
        items = []
        for event in map(json.loads, client):
            if event["type"] == "conversation.item.create":
                items.append(event["item"])
            elif event["type"] == "response.create":
                requests.append({"input": list(items)})
                response = as_a_response(next_message(script, requests[-1]))
                client.send(json.dumps({"type": "response.done", "event_id": "done", "response": response}))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http, serve(converse, "127.0.0.1", 0) as realtime:
        for server in (http, realtime):
            threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            realtime_port = realtime.socket.getsockname()[1]
            yield Served(f"http://127.0.0.1:{http.server_port}", f"ws://127.0.0.1:{realtime_port}/v1", requests)
        finally:
            http.shutdown()
