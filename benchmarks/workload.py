"""Conversations to play back. Run as a module, it is their model server, and a sink for spans."""

import json
import os
import random
from collections.abc import Callable
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Message = dict[str, Any]


def prose(chance: random.Random, length: int) -> str:
    words = [
        "the",
        "a",
        "flight",
        "seat",
        "refund",
        "booking",
        "change",
        "please",
        "cabin",
        "baggage",
        "customer",
        "policy",
        "date",
        "city",
        "gold",
        "fee",
        "and",
        "to",
        "of",
    ]
    return " ".join(
        chance.choice(words) if chance.random() < 0.9 else str(chance.randrange(10**5)) for _ in range(length // 3)
    )[:length]


def _generated(chance: random.Random, policy: str) -> list[Message]:
    messages: list[Message] = [{"role": "system", "content": policy}]
    for turn in range(chance.randint(3, 10)):
        call = {
            "id": f"call_{chance.randrange(10**12)}",
            "type": "function",
            "function": {"name": "look_up", "arguments": f'{{"n":{turn}}}'},
        }
        messages += [{"role": "user", "content": prose(chance, 120)}, {"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": prose(chance, 600)}]
        messages += [{"role": "assistant", "content": prose(chance, 300)}]
    return messages


def conversations_in(file: str | Path | None) -> list[list[Message]]:
    if file:
        return [run.get("traj") or run["messages"] for run in json.loads(Path(file).read_bytes())]
    chance = random.Random(1)
    policy = prose(chance, 6000)
    return [_generated(chance, policy) for _ in range(200)]


@cache
def conversations() -> list[list[Message]]:
    return conversations_in(os.environ.get("TRAJECTORIES"))


def completion(message: Message) -> bytes:
    choices, usage = (
        [{"index": 0, "message": message, "finish_reason": "stop"}],
        {"prompt_tokens": 900, "completion_tokens": 80, "total_tokens": 980},
    )
    return json.dumps(
        {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 1,
            "model": "gpt-4o-2024-05-13",
            "choices": choices,
            "usage": usage,
        }
    ).encode()


def answer(request: bytes) -> bytes:
    asked = json.loads(request)
    return completion(conversations()[int(asked["user"])][len(asked["messages"])])


def content_of(index: int, position: int, name: str) -> Any:
    return conversations()[index][position]["content"]


def converse(index: int, ask: Callable[[Message], object], tool: Callable[..., object]) -> None:
    """Each assistant turn is a model call with the whole conversation so far, and each other turn a tool call."""
    messages = conversations()[index]
    for position, message in list(enumerate(messages))[1:]:
        if message["role"] == "assistant":
            ask({"model": "gpt-4o", "messages": messages[:position], "user": str(index)})
        else:
            tool(index, position, message.get("name") or message["role"])


class _Server(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["Content-Length"]))
        body = answer(request) if "completions" in self.path else b""
        self.send_response(200)
        self.send_header("Content-Type", "application/json" if body else "application/x-protobuf")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Server)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
