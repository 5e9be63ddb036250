"""The shop's golden homes: a run for each kind of call that a release records, with sessions, scores, gates and source.

Make one with the release that it pins, once: `python -m tests.golden.shop_home tests/golden/shop_homes/VERSION`.
The agents in `shop/` are part of the runs' releases, so they never change.
"""

import gzip
import json
import os
import re
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg
import redis

from infra import databases
from tests.golden import home
from tests.golden.home import VIEWS, anonymous, call
from tests.support import cli, http_server

AGENTS = Path(__file__).parent / "shop"
TURNS = {
    "question": ("chat-1", "mia@example.com", "Where is ORD-1007?"),
    "refund": ("chat-1", "mia@example.com", "Please refund ORD-1007."),
    "lowered": ("chat-2", "bo@thrift.example", "Where is ORD-10070?"),
    "encrypted": ("chat-3", "cy@acme.example", "Where is ORD-2001?"),
}
# Agents that take no arguments. Each makes the run that has its name.
BOUNDARIES = [
    "web:clients",
    "web:secrets",
    "web:uncaptured",
    "machine:files",
    "machine:programs",
    "machine:ambient",
    "stores:databases",
    "team:concurrent",
    "team:handoff",
    "team:evidence",
    "frameworks:all_of_them",
]
SCRIPT = ["--", "python", "script.py", "-c", "model.api_key=made1up1for1the1shop"]
GATE = ["gate", "--where", "session = 'chat-1'", "--agent", "stingy:turn"]
SEARCHES = (["ORD-1007"], ["ORD-10070"], ["ORD-2001"], ["box kite", "refund"], ["windy"], ["aloft"], ["nowhere"])
ORDERS = "CREATE TABLE orders (id text PRIMARY KEY, cents integer); INSERT INTO orders VALUES ('A', 1250)"
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
ANSWERS = {
    "/v1/messages": {
        "type": "message",
        "model": "claude-sonnet-4-5-20250929",
        "content": [{"type": "text", "text": "Hi"}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 8, "cache_read_input_tokens": 40, "output_tokens": 2},
    },
    "/v1/responses": {
        "object": "response",
        "model": "gpt-4o-2024-08-06",
        "status": "completed",
        "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi"}]}],
        "usage": {"input_tokens": 8, "output_tokens": 2},
    },
    "/v1/embeddings": {
        "model": "text-embedding-3-small",
        "data": [{"embedding": [0.5]}],
        "usage": {"prompt_tokens": 1},
    },
    "/v1beta/models/gemini-2.5-flash:generateContent": {
        "candidates": [{"content": {"role": "model", "parts": [{"text": "Hi"}]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 8, "candidatesTokenCount": 2},
    },
    "/model/amazon.nova-lite-v1:0/converse": {
        "output": {"message": {"role": "assistant", "content": [{"text": "Hi"}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 8, "outputTokens": 2},
    },
    "/api/chat": {"model": "llama3", "message": {"role": "assistant", "content": "Hi"}, "done": True, "eval_count": 2},
}


def lay_out_shop(folder):
    shutil.copytree(AGENTS, folder, dirs_exist_ok=True)


def _chat(handler, request):
    """Asks for the order that the user named, and then answers. A streamed answer splits the word "aloft"."""
    head = {"id": "c1", "object": "chat.completion", "created": 1_780_000_000, "model": "gpt-4o-2024-08-06"}
    if request.get("stream"):
        events = [head | {"choices": [{"index": 0, "delta": {"content": text}}]} for text in ("It is al", "oft.")]
        events.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": USAGE})
        return handler.stream([f"data: {text}\n\n".encode() for text in (*map(json.dumps, events), "[DONE]")])
    last, message = request["messages"][-1], {"role": "assistant", "content": "It has shipped."}
    if last["role"] == "user":
        function = {"name": "find_order", "arguments": json.dumps({"order": re.search(r"ORD-\d+", last["content"])[0]})}
        message = {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
    return handler.reply(
        head | {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": USAGE}
    )


def _respond(handler, body):
    if handler.path == "/v1/chat/completions":
        _chat(handler, json.loads(body))
    else:
        handler.reply(ANSWERS.get(handler.path, {"kites": 7}), 503 if handler.path == "/broken" else 200)


def _lay_out_the_world(postgresql, cache):
    """None of this is in the golden home, so a replay can only have it from the recording."""
    Path("inbox").mkdir()
    Path("inbox/order.txt").write_text("One box kite")
    Path("inbox/photo.bin").write_bytes(bytes(range(250, 256)))
    with closing(sqlite3.connect("shop.db")) as file, psycopg.connect(postgresql.url) as server:
        file.executescript(ORDERS)
        server.execute(ORDERS)
    with redis.from_url(cache.url) as client:
        client.set("stock", 7)


def _write_imports():
    used = {"type": "tool_use", "id": "t1", "name": "look", "input": {"at": "sky"}}
    messages = [
        {"role": "user", "content": "Look up"},
        {"role": "assistant", "content": [used]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "a kite"}]},
    ]
    step = {
        "step_id": 2,
        "source": "agent",
        "message": "Looking",
        "tool_calls": [{"tool_call_id": "t1", "function_name": "look", "arguments": {"at": "sea"}}],
        "observation": {"results": [{"source_call_id": "t1", "content": "a sail"}]},
    }
    files = {
        "anthropic": {"messages": messages, "reward": 1},
        "atif": {
            "schema_version": "ATIF-v1.4",
            "session_id": "trial-1",
            "agent": {"name": "lookout", "version": "1", "model_name": "gpt-4o"},
            "steps": [{"step_id": 1, "source": "user", "message": "Look out"}, step],
        },
    }
    for name, content in files.items():
        Path(f"{name}.json").write_text(json.dumps(content))
    return list(files)


def ask(*words):
    """Commands that run an agent's code get a process of their own."""
    if words[0] in ("record", "replay", "gate"):
        return home.ask(*words)
    done = cli(*words, "--json")
    return {"words": list(words), "status": done.status, "json": done.json}


def _latest():
    return ask("runs")["json"][0]["run_id"]


def _record():
    runs = {}
    for name, arguments in TURNS.items():
        if name == "lowered":
            ask("keys", "rotate")
        if name == "encrypted":
            ask("keys", "encrypt")
        call("chat", f"turn(*{arguments})")
        runs[name] = _latest()
    for agent in (*BOUNDARIES, "team:crashed"):
        call(agent.partition(":")[0], f"{agent.partition(':')[2]}()")
        runs[agent] = _latest()
    ask("seal", runs["team:crashed"])
    runs["script"] = ask("record", "--session", "batch-1", "--label", "shift=night", *SCRIPT)["json"]["run_id"]
    for name in _write_imports():
        runs[name] = ask("import", f"{name}.json")["json"][0]["run_id"]
    return runs


def _work_with(runs):
    """What people add to the runs."""
    ask("score", runs["refund"], "thumbs", "1")
    ask("score", runs["refund"], "thumbs", "0", "--comment", "too generous")
    ask("score", runs["question"], "helpful", "0.5", "--step", "2")
    ask("replay", runs["refund"], "--agent", "chat:turn")
    ask("replay", runs["refund"], "--agent", "stingy:turn")
    ask(*GATE, "-o", "failed-gate.json")
    ask(*GATE, "--expect", "labels['outcome'] = 'refunded'", "-o", "passed-gate.json")
    ask("hold", runs["question"], "--purpose", "a complaint")
    os.environ["BACKTRAIL_RETENTION"] = '[{"after_days": 0, "tier": 0, "tenant": "thrift"}]'
    ask("retain")
    del os.environ["BACKTRAIL_RETENTION"]


def _answers(runs):
    """SQL goes first, since reading and replaying add rows."""
    views = {
        view: ask("sql", f"SELECT * FROM {view}")["json"] for view in f"{VIEWS} sessions scores tool_calls".split()
    }
    asked = [
        ["runs", "--tasks"],
        ["release", "list"],
        ["release", "show", runs["refund"]],
        ["show", "--session", "chat-1"],
    ]
    asked += [[command, run_id] for run_id in runs.values() for command in ("verify", "show")]
    asked += [["search", *words] for words in SEARCHES]
    filters = {"session": "chat-1", "subject": "MIA@example.com", "label": "outcome=refunded", "score": "thumbs<1"}
    asked += [["runs", f"--{name}", value] for name, value in filters.items()]
    replays = {agent: ["replay", runs[agent], "--agent", agent] for agent in BOUNDARIES}
    replays |= {name: ["replay", runs[name], "--agent", "chat:turn"] for name in ("refund", "encrypted")}
    replays |= {name: ["replay", runs[name]] for name in ("lowered", "team:crashed", "anthropic", "atif")}
    replays["script"] = ["replay", runs["script"], *SCRIPT]
    return {
        "runs": runs,
        "views": views,
        "commands": [ask(*words) for words in asked],
        "replays": {name: ask(*words) for name, words in replays.items()},
        "gate": ask(*GATE),
    }


def _move_on():
    shutil.rmtree("inbox")
    for name in ("shop.db", "graph.db", "receipt.txt"):
        Path(name).unlink()


def make(out, folder):
    os.chdir(folder)
    lay_out_shop(folder)
    with http_server(_respond) as (url, _), databases.postgresql() as postgresql, databases.redis() as cache:
        variables = {
            "SHOP_URL": url,
            "OPENAI_BASE_URL": f"{url}/v1",
            "DATABASE_URL": postgresql.url,
            "REDIS_URL": cache.url,
            "BACKTRAIL_ACTOR": "operator",
            "PYDANTIC_AI_NO_BANNER": "1",
        }
        os.environ.clear()
        os.environ.update(variables, PATH=os.path.dirname(sys.executable), PYTHONDONTWRITEBYTECODE="1")
        os.environ.update(OPENAI_API_KEY="made-up-for-the-model", SHOP_TOKEN="made-up-for-the-shop")
        _lay_out_the_world(postgresql, cache)
        runs = _record()
    del os.environ["OPENAI_API_KEY"], os.environ["SHOP_TOKEN"]
    _move_on()
    _work_with(runs)
    with tarfile.open(out / "home.tar.gz", "w:gz") as archive:
        for name in (".backtrail", "failed-gate.json", "passed-gate.json"):
            archive.add(name, filter=anonymous)
    answers = _answers(runs) | {"variables": variables}
    (out / "answers.json.gz").write_bytes(gzip.compress(json.dumps(answers).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (target := Path(sys.argv[1]).absolute()).mkdir(parents=True)
        make(target, Path(scratch))
