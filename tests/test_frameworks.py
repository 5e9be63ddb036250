"""Unmodified agents with parallel tools and streaming, on the real frameworks."""

import hashlib
import json
import socket
import subprocess
import sys

import pytest

from backtrail.schemas.bodies import ToolAction
from infra.native import free_port
from tests.support import AGENTS, codes, eventually, http_server, shell, verified

PROGRAMS = AGENTS / "unmodified"


def model(handler, body):
    """Asks for three tools at once, and then streams a digest of their results."""
    results = [message["content"] for message in json.loads(body)["messages"] if message["role"] == "tool"]
    deltas = (
        [{"content": letter} for letter in hashlib.sha256(repr(results).encode()).hexdigest()[:8]]
        if results
        else [
            {
                "tool_calls": [
                    {
                        "index": n,
                        "id": f"call_{n}",
                        "type": "function",
                        "function": {"name": "forecast", "arguments": json.dumps({"city": city})},
                    }
                ]
            }
            for n, city in enumerate(("Oslo", "Lima", "Oslo"))
        ]
    )
    choices = [
        {"delta": {"role": "assistant"}},
        *({"delta": d} for d in deltas),
        {"delta": {}, "finish_reason": "stop" if results else "tool_calls"},
    ]
    frames = [
        {
            "id": "c",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": "gpt-4o-2024-08-06",
            "choices": [{"index": 0, **c}],
        }
        for c in choices
    ]
    handler.stream([*(f"data: {json.dumps(frame)}\n\n".encode() for frame in frames), b"data: [DONE]\n\n"])


def records_and_replays(tmp_path, name, *arguments):
    command = ["--", sys.executable, PROGRAMS / f"{name}.py", *arguments]
    with http_server(model) as (url, seen):
        recorded = shell(
            "record", *command, env={"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "only-while-recording"}
        )
        assert recorded.status == 0, recorded.err
        assert recorded.out.startswith("ANSWER")
        done = shell("replay", "latest", "--json", *command, env={"OPENAI_BASE_URL": f"{url}/v1"})
    assert (done.status, done.json["status"]) == (0, "FULL_REPLAY"), done
    assert recorded.out in done.err
    assert len(seen) == 2
    assert len((tmp_path / "tools.ledger").read_text().split()) == 3
    run = verified()
    calls = [event for event in run.graph.of(ToolAction) if event.body.name == "forecast"]
    assert [[target.kind for target in run.graph.targets(call)] for call in calls] == [["MODEL_OUTPUT"]] * 3
    assert codes(run, notices=True) <= {"TOOL_VERSION_UNAVAILABLE"}


@pytest.mark.parametrize("program", ["on_langgraph", "on_langgraph async", "on_agents_sdk", "on_pydantic_ai", "on_mcp"])
def test_it_replays_with_no_request_at_the_server_and_no_tool_run(program, tmp_path):
    records_and_replays(tmp_path, *program.split())


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_mcp_over_http_replays_too(transport, path, tmp_path):
    port = free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, PROGRAMS / "mcp_server.py", transport, str(port)]) as server:
        try:
            eventually(is_listening)
            records_and_replays(tmp_path, "on_mcp", f"http://127.0.0.1:{port}/{path}")
        finally:
            server.kill()
