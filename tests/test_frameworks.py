"""Unmodified agents with parallel tools and streaming, on the real frameworks."""

import hashlib
import json
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from backtrail.schemas.bodies import ToolAction
from infra.native import free_port
from tests.replaying import assert_replays_in_full, record_app, replay_app
from tests.support import AGENTS, codes, eventually, http_server, python, shell, verified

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


def test_a_langchain_tool_is_overridden_with_the_value_that_it_would_return():
    source = """
    from langchain_core.messages import AIMessage
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    def stock(item: str) -> str:
        "Count an item."
        return "three"
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([stock])).set_entry_point("tools").compile()
    @backtrail.agent
    def main():
        request = AIMessage("", tool_calls=[{"id": "1", "name": "stock", "args": {"item": "kite"}}])
        return graph.invoke({"messages": [request]})["messages"][-1].content
    """
    assert record_app(source) == "three"
    assert replay_app("--override", 'stock="none"')["outcome"] == "none"


def test_what_a_tool_puts_into_its_frameworks_context_is_there_in_a_replay():
    outcome = record_app("""
    import dataclasses, os
    from pydantic_ai import Agent, RunContext
    @dataclasses.dataclass
    class Notes:
        cited: list
    bot = Agent("test", deps_type=Notes)
    @bot.tool
    def cite(context: RunContext[Notes]) -> str:
        context.deps.cited.append(os.getpid())
        return "noted"
    @backtrail.agent
    async def main():
        await bot.run("Cite.", deps=(notes := Notes([])))
        return notes.cited
    """)
    assert len(outcome) == 1
    assert_replays_in_full(outcome)


def test_a_run_replays_although_its_mcp_session_was_opened_before_it():
    source = f"""
    import asyncio, os, sys
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset
    bot = Agent("test", toolsets=[MCPToolset(StdioTransport(sys.executable, ["{PROGRAMS / "mcp_server.py"}"], dict(os.environ)))])
    @backtrail.agent
    async def main(): return (await bot.run("Forecast, please.")).output
    async def serve():
        async with bot: print(__import__("json").dumps([await main(), await main()][-1]))
    if __name__ == "__main__": sys.exit(asyncio.run(serve()))
    """
    Path("app.py").write_text("import backtrail\n" + textwrap.dedent(source))
    outcome = json.loads(python("app.py").out)
    assert "forecast" in outcome
    assert_replays_in_full(outcome)
