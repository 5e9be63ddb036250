"""A fault in any hook leaves the agent's behaviour as it was, and leaves a gap in the run."""

import json
import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from backtrail.producers.log.spool import scan_frames
from backtrail.schemas.bodies import Gap
from backtrail.schemas.wire import codec
from infra import databases
from infra.native import free_port
from tests.replaying import spooled
from tests.support import AGENTS, eventually, http_server, python, unavailable, websocket_server

# A label that fails is warned of, and what is opaque within an exception is left out anyway.
LOSES_NO_EVIDENCE = re.compile(r"\.labels\.|\.opaque$")


def echo(handler, body):
    with open("requests", "a") as log:
        log.write(f"{handler.command} {handler.path} {body}\n")
    handler.reply(body, 403 if handler.command == "CONNECT" else 200)


@contextmanager
def mcp_server(transport, path):
    port = free_port()
    with subprocess.Popen([sys.executable, AGENTS / "unmodified/mcp_server.py", transport, str(port)]) as server:
        try:
            yield f"http://127.0.0.1:{port}/{path}", port
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def servers(tls):
    """Yields their URLs, in the order in which `hooked_work.py` takes them."""
    with ExitStack() as stack:
        mcp = [stack.enter_context(mcp_server(*each)) for each in (("streamable-http", "mcp"), ("sse", "sse"))]
        urls = [stack.enter_context(http_server(echo, context))[0] for context in (None, tls)]
        try:
            urls += [stack.enter_context(server()).url for server in (databases.postgresql, databases.redis)]
        except RuntimeError as error:
            unavailable(str(error))
        eventually(lambda: all(is_listening(port) for _, port in mcp))
        websocket = stack.enter_context(websocket_server(lambda client: [client.send(each) for each in client]))
        yield [*urls, *(url for url, _ in mcp), websocket]


def test_each_hook_and_each_function_of_the_recorder_fails_in_turn_and_the_agent_never_knows(tls):
    Path("requests").touch()
    with servers(tls) as urls:
        done = python(AGENTS / "failing_hooks.py", *urls)
    report = json.loads(Path("trials.json").read_text())
    events = [codec.decode(frame.value) for frame in scan_frames(spooled()).frames]
    with_a_gap = {event.key.run_id for event in events if isinstance(event.body, Gap) and event.body.reason == "lost"}
    # A value that cannot be encoded or redacted is left out, and its event says so.
    lacking = {event.key.run_id for event in events for ref in event.refs.values() if ref["withheld"] or ref["lossy"]}
    problems = [f"{name}: add work that reaches it to hooked_work.py" for name in report["untried"]]
    for trial in report["trials"]:
        what = f"{trial['name']} (fails {trial['when']})"
        if trial["change"]:
            problems.append(f"{what}: {trial['change']}")
        if trial["when"] == "never" and trial["run"] in with_a_gap:
            problems.append(f"{what}: the run has a gap")
        shows_it = trial["run"] in (with_a_gap | lacking if trial["when"] == "inside" else with_a_gap)
        if trial["has_failed"] and not shows_it and not LOSES_NO_EVIDENCE.search(trial["name"]):
            problems.append(f"{what}: the run does not show it")
    assert not problems, "\n".join([*problems, done.err])
    assert "Traceback" not in done.err
    failures = Counter(trial["when"] for trial in report["trials"] if trial["has_failed"])
    assert min(failures[when] for when in ("at its start", "at its end", "inside")) > 100, failures
