"""A scripted stand-in for a model provider, on loopback, so that the examples run without a key."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx2


@contextmanager
def serving(respond: Callable[[str, bytes], tuple[str, str]]) -> Iterator[str]:
    """`respond(path, body)` gives a content type and a body. Yields the server's URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            kind, text = respond(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_GET

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def scripted(*replies: str) -> Iterator[str]:
    script = iter(replies)

    def respond(path: str, body: bytes) -> tuple[str, str]:
        choices = [{"message": {"role": "assistant", "content": next(script)}}]
        return "application/json", json.dumps({"model": "scripted-2026-01-01", "choices": choices})

    with serving(respond) as url:
        yield url


def ask(url: str, prompt: str) -> str:
    request = {"model": "scripted", "messages": [{"role": "user", "content": prompt}]}
    return str(httpx2.post(f"{url}/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"])
