"""The demo's scripted model. It speaks real HTTP, over a pair of connected sockets, so it needs no network."""

import json
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any, cast

import urllib3
from urllib3.connection import HTTPConnection

Message = dict[str, Any]
Script = Callable[[list[Message]], Message]


def asking_for(tool: str, **arguments: Any) -> Message:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"role": "assistant", "tool_calls": [{"id": f"call_{tool}", "function": function}]}


class _Model(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        script, dollars_a_token = cast(tuple[Script, float], self.server)
        message = script(json.loads(raw)["messages"])
        usage: dict[str, float] = {"prompt_tokens": len(raw) // 4, "completion_tokens": len(json.dumps(message)) // 4}
        usage |= {"cost": sum(usage.values()) * dollars_a_token} if dollars_a_token else {}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({"model": "scripted-2026-01-01", "choices": [{"message": message}], "usage": usage}).encode()
        )

    def log_message(self, format: str, *args: Any) -> None:
        """The demo's output is its own."""


def ask_model(script: Script, messages: list[Message], dollars_a_token: float = 0) -> Message:
    """With a price, the answer states its cost, as a gateway's does."""

    def answer(connection: socket.socket) -> None:
        with connection:
            _Model(connection, ("", 0), cast(Any, (script, dollars_a_token)))

    class Paired(HTTPConnection):
        def _new_conn(self) -> socket.socket:
            ours, theirs = socket.socketpair()
            threading.Thread(target=answer, args=(theirs,), daemon=True).start()
            return ours

    with urllib3.HTTPConnectionPool("model.invalid") as pool:
        pool.ConnectionCls = Paired
        response = pool.request("POST", "/v1/chat/completions", json={"model": "scripted", "messages": messages})
    message: Message = response.json()["choices"][0]["message"]
    return message
