"""Node.js programs for the tests, and a shop with a model for them to call."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

from infra import node
from tests.support import ROOT, http_server, shell

RECORD = ("record", "--json", "--")


def use_node(monkeypatch):
    """The current folder becomes a project that has the real SDK and, as `npm pack` makes it, our package."""
    monkeypatch.setenv("PATH", node.environment()["PATH"])
    Path("node_modules").mkdir()
    Path("node_modules/openai").symlink_to(node.installed(ROOT / "tests/node") / "node_modules/openai")
    subprocess.run(["tar", "xzf", node.packed()], check=True)
    os.rename("package", "node_modules/backtrail")
    Path("package.json").write_text('{"type": "module"}')


def write(**files):
    for name, text in files.items():
        Path(".".join(name.rsplit("_", 1))).write_text(text)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def recorded(*command):
    done = shell(*RECORD, "node", *command)
    assert done.json["exit_status"] == 0, done.err
    return done


def replayed(*command, options=()):
    done = shell("replay", "latest", "--json", *options, "--", "node", *command)
    assert done.out, done.err
    return done


def assert_replays_in_full(original, *command):
    done = replayed(*command)
    assert (done.json["status"], done.json["result"]) == ("FULL_REPLAY", "same"), (done.json, done.err)
    assert done.err == original.err


def _calling(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}]}


def _model_says(messages):
    order = re.search(r"A-\d+", json.dumps(messages))[0]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if len(results) < 2:
        return (
            _calling("refund", order=order, cents=int(re.findall(r"\d+", results[0])[-1]))
            if results
            else _calling("get_order", order=order)
        )
    return {"content": f"Refunded {order}."}


def _respond(handler, body):
    if handler.path.startswith("/slow/"):
        time.sleep(int(handler.path.rpartition("/")[2]) / 1000)
    if handler.path == "/moved":
        handler.send_response(302)
        handler.send_header("Location", "/new")
        handler.send_header("Content-Length", "0")
        return handler.end_headers()
    if not handler.path.endswith("/chat/completions"):
        return handler.reply(
            {"path": handler.path, "drawn": uuid.uuid4().hex}, 404 if "missing" in handler.path else 200
        )
    request = json.loads(body)
    message, usage = (
        {"role": "assistant", **_model_says(request["messages"])},
        {"prompt_tokens": 1000, "completion_tokens": 10},
    )
    head = {"id": "c", "model": "gpt-4o-mini", "created": 1, "usage": usage}
    if not request.get("stream"):
        return handler.reply(head | {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})
    frame = head | {"choices": [{"index": 0, "delta": message, "finish_reason": "stop"}]}
    return handler.stream([f"data: {json.dumps(frame)}\n\n".encode(), b"data: [DONE]\n\n"])


@contextlib.contextmanager
def shop(monkeypatch):
    """Gives the requests that it has had."""
    with http_server(_respond) as (url, seen):
        monkeypatch.setenv("URL", url)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "the-shops-own-key-123456")
        yield seen


@contextlib.contextmanager
def sidecar(monkeypatch, address="127.0.0.1:0"):
    command = [sys.executable, "-m", "backtrail", "sidecar", "--listen", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            monkeypatch.setenv("BACKTRAIL_SIDECAR", process.stdout.readline().split()[-1])
            yield process
        finally:
            process.terminate()


# A loop written by hand. `call` is left to each test, which calls its tools in a way of its own.
LOOP = """
const client = new OpenAI();
async function converse(text, call, stream = false) {
  const tools = ["get_order", "refund"].map((name) => ({ type: "function", function: { name, parameters: {} } }));
  const messages = [{ role: "system", content: "Help with refunds." }, { role: "user", content: text }];
  for (;;) {
    const asked = { model: "gpt-4o-mini", messages, tools };
    const answer = stream ? client.chat.completions.stream(asked).finalChatCompletion() : client.chat.completions.create(asked);
    const { role, content, tool_calls } = (await answer).choices[0].message;
    messages.push({ role, content, tool_calls });
    if (!tool_calls?.length) return content;
    for (const each of tool_calls) messages.push({ role: "tool", tool_call_id: each.id, content: JSON.stringify(await call(each)) });
  }
}
"""
