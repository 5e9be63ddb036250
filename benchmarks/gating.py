"""How often the gate is wrong, against a model that rewords, and that acts otherwise a tenth of the time."""

import json
import random
import re
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from typing import Any

from benchmarks.harness import BACKTRAIL, Bench, say

_GATES = 40
_NOISE = 0.1


def _reply(messages: list[dict[str, Any]]) -> dict[str, Any]:
    found = re.search(r"(M-\d+), a (\w+) member, owed (\d+)", messages[1]["content"])
    whim = random.random()
    if not found or len(messages) < 3 or whim < _NOISE / 2:
        return {"content": f"Noted, as {uuid.uuid4().hex[:6]}. Shall I pay?"}
    cents = int(found[3]) + (100 if whim < _NOISE else 0)
    cents += -cents % 1000 if found[2] == "gold" and "Round up" in messages[0]["content"] else 0
    arguments = json.dumps({"member": found[1], "cents": cents, "memo": f"as agreed {uuid.uuid4().hex[:6]}"})
    return {"tool_calls": [{"id": uuid.uuid4().hex, "function": {"name": "pay", "arguments": arguments}}]}


class _Model(BaseHTTPRequestHandler):
    asked = 0

    def do_POST(self) -> None:
        _Model.asked += 1
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        answer = json.dumps({"choices": [{"message": {"role": "assistant", **_reply(messages)}}]}).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))


def error_rates(bench: Bench) -> None:
    """Whole commands, with one sample in the first round, which is the least that measures chance."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        environment = bench.environment(MODEL_URL=f"http://127.0.0.1:{model.server_port}/v1/chat/completions")
        options: dict[str, Any] = {"cwd": bench.folder, "env": environment, "capture_output": True}
        subprocess.run(bench.command("gate_agent"), check=True, **options)
        subprocess.run(
            [*BACKTRAIL, "gate", "--where", "true", "--sessions", "--keep", "set.zip"], check=True, **options
        )
        gate = [
            *BACKTRAIL,
            "gate",
            "--set",
            "set.zip",
            "--live",
            "model",
            "--ignore-outcome",
            "--ignore",
            "pay.memo",
            "--json",
        ]
        for candidate in ("unchanged", "harmful"):
            sides = ["--agent", f"benchmarks.gate_agent:{candidate}", "--control", "benchmarks.gate_agent:unchanged"]
            statuses, calls, named = list[int](), list[int](), list[set[str]]()
            for _ in range(_GATES if bench.rounds > 1 else 2):
                _Model.asked = 0
                done = subprocess.run([*gate, *sides], **options)
                statuses.append(done.returncode)
                calls.append(_Model.asked)
                named.append({change["session"] for change in json.loads(done.stdout)["changes"]})
            harmed = {f"M-{number}" for number in range(0, 50, 5)} if candidate == "harmful" else set()
            say(
                f"{candidate}: gates that fail, and that cannot tell",
                f"{statuses.count(1)}, {statuses.count(3)} of {len(statuses)}",
            )
            say(
                "  harmed sessions named; others named",
                f"{sum(len(e & harmed) for e in named)} of {len(harmed) * len(named)}; {sum(len(e - harmed) for e in named)}",
            )
            say("  calls of the model, against one pass", f"{median(calls):,.0f}", median(calls) / 100, "of it")
        model.shutdown()
