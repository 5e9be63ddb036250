"""The demo's issue tracker and its scripted model. The model speaks real HTTP, over a pair of connected sockets."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

import urllib3
from urllib3.connection import HTTPConnection

TICKETS = {
    f"BUG-{number}": {"title": title, "broken": broken, "fixed": fixed}
    for number, (title, broken, fixed) in enumerate(
        [
            ("Tax is added twice", "total = net + tax + tax", "total = net + tax"),
            ("The last page is skipped", "pages = count // size", "pages = -(-count // size)"),
            ("Discounts can exceed the price", "due = price - discount", "due = max(price - discount, 0)"),
            ("Names keep their spaces", "name = raw", "name = raw.strip()"),
            ("Refunds round down", "cents = int(amount * 100)  # exact", "cents = round(amount * 100)  # exact"),
            ("An empty cart divides by zero", "mean = total / n", "mean = total / n if n else 0"),
            ("Retries never stop", "while True:", "for _ in range(5):"),
            ("Dates ignore the zone", "day = now()", "day = now(UTC)"),
        ],
        101,
    )
}


class _Model(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        messages = json.loads(raw)["messages"]
        ticket = messages[1]["content"].split()[-1]
        message: dict[str, Any] = {"role": "assistant", "content": TICKETS[ticket]["fixed"]}
        if messages[-1]["role"] == "user":
            function = {"name": "read_ticket", "arguments": json.dumps({"ticket": ticket})}
            message = {"role": "assistant", "tool_calls": [{"id": f"call_{ticket}", "function": function}]}
        usage = {"prompt_tokens": len(raw) // 4, "completion_tokens": len(json.dumps(message)) // 4}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({"model": "scripted-2026-01-01", "choices": [{"message": message}], "usage": usage}).encode()
        )

    def log_message(self, format: str, *args: Any) -> None:
        """The demo's output is its own."""


def _answer(connection: socket.socket) -> None:
    with connection:
        server: Any = None
        _Model(connection, ("", 0), server)


class _Paired(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        threading.Thread(target=_answer, args=(theirs,), daemon=True).start()
        return ours


def ask_model(messages: list[dict[str, Any]]) -> dict[str, Any]:
    with urllib3.HTTPConnectionPool("model.invalid") as pool:
        pool.ConnectionCls = _Paired
        response = pool.request("POST", "/v1/chat/completions", json={"model": "scripted", "messages": messages})
    message: dict[str, Any] = response.json()["choices"][0]["message"]
    return message
