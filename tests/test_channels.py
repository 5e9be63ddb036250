"""Programs that the agent talks to: over pipes, on a terminal, and through a relay to their model."""

import json
import os
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.evidence.steps import steps_of
from backtrail.producers.capture.commands import line_only_reads
from backtrail.producers.capture.framing import Framer, with_its_length
from backtrail.schemas.bodies import ModelOutput
from tests.replaying import (
    assert_program_replays,
    assert_replays_in_full,
    edit_app,
    reasons,
    record_app,
    record_program,
    replay_app,
    replay_program,
    spooled,
)
from tests.support import cli, http_server, python, verified

KEY = "sk-proj-" + "Ab3dEf6hIj9kLm2n" * 4

EVERY_WAY_OF_READING = """
import asyncio, io, os, pty, select, subprocess, sys
import anyio, pexpect, trio, uvloop

CAT = ["sh", "-c", "cat status.txt; exit 3"]
def start(**options):
    return subprocess.Popen(CAT, stdout=subprocess.PIPE, **options)

print("wrapped", list(io.TextIOWrapper(start().stdout)))
print("by the byte", b"".join(iter(lambda child=start(bufsize=0): child.stdout.read(1), b"")))
child = start()
print("polled", select.select([child.stdout], [], [], 30)[0] and os.read(child.stdout.fileno(), 3), child.wait())
first = start()
print("in a pipeline", subprocess.Popen(["tr", "a-z", "A-Z"], stdin=first.stdout, stdout=subprocess.PIPE).communicate())
print("anyio", anyio.run(lambda: anyio.run_process(CAT, check=False)).stdout)
print("trio", trio.run(lambda: trio.run_process(CAT, capture_stdout=True, check=False)).returncode)

async def on_a_loop():
    child = await asyncio.create_subprocess_exec("sh", "-c", "cat - status.txt", stdin=-1, stdout=-1)
    return await child.communicate(b"hello\\n"), child.returncode
print("asyncio", asyncio.run(on_a_loop()), uvloop.run(on_a_loop()))

ours, theirs = pty.openpty()
child = subprocess.Popen(CAT, stdin=theirs, stdout=theirs)
print("terminal", child.wait(), os.read(ours, 100))
shell = pexpect.spawn("sh", ["-c", "printf 'Name? '; read name; echo $name $(cat status.txt)"])
shell.expect("Name. ")
shell.sendline("Tests:")
print("pexpect", shell.read(), shell.wait())
sleeper = subprocess.Popen(["sleep", "100"])
print("killed", sleeper.poll(), sleeper.kill(), sleeper.wait())
"""


def test_a_program_is_one_step_and_replays_however_it_is_read():
    Path("status.txt").write_text("3 passed\n")
    printed = record_program(EVERY_WAY_OF_READING)
    assert printed == python("app.py").out
    assert "pexpect b'Tests:\\r\\nTests: 3 passed\\r\\n' 0" in printed
    started = [step.name for step in steps_of(verified().graph) if step.role == "program"]
    assert started == ["sh"] * 4 + ["tr"] + ["sh"] * 4 + ["sh communicate", "sh", "sh", "sleep"]
    Path("status.txt").write_text("1 failed\n")
    assert_program_replays(printed)


SHELL = """
import subprocess

@backtrail.agent
def main():
    with subprocess.Popen(["sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as shell:
        shell.stdin.write("echo ready\\n")
        ready = shell.stdout.readline()
        shell.stdin.write("echo refunded 12 >> ledger\\n")
        return ready
"""


@pytest.mark.parametrize(
    ("old", "new", "diff"),
    [
        ("refunded 12", "refunded 99", "[-12-]{+99+}"),
        ('shell.stdin.write("echo refunded 12 >> ledger\\n")', "pass", "[-echo refunded 12 >> ledger\n-]"),
        ("return ready", 'shell.stdin.write("rm ledger"); return ready', "{+rm ledger+}"),
    ],
    ids=["changed", "left out", "added without an end of line"],
)
def test_another_line_to_a_shell_is_a_divergence_and_fails_the_gate(old, new, diff):
    record_app(SHELL)
    edit_app(old, new)
    assert diff in replay_app()["divergence"]["diff"]
    assert cli("gate", "--where", "true", "--agent", "app:main").status == (3 if new == "pass" else 1)
    assert Path("ledger").read_text() == "refunded 12\n"


def test_a_replay_stops_at_once_if_it_reads_what_the_original_never_did():
    assert_replays_in_full(record_app(SHELL))
    edit_app("return ready", "return shell.stdout.readline()")
    assert replay_app("--timeout", "60")["divergence"]["message"] == "the original read no more from program sh"


def test_what_is_written_past_the_hooks_keeps_a_replay_from_being_full():
    record_app(SHELL.replace("return ready", 'import os; os.writev(shell.stdin.fileno(), [b"true\\n"])'))
    report = replay_app()
    assert report["status"] == "PARTIAL_REPLAY"
    assert reasons(report, "not_captured") == ["something was written to program sh in a way that is not captured"]


def test_a_replay_of_many_programs_keeps_few_descriptors_open():
    source = """
    import resource, subprocess
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    print(sum(len(subprocess.Popen(["cat"], stdin=-1, stdout=-1).communicate(b"ab")[0]) for _ in range(150)))
    """
    assert_program_replays(record_program(source))


DRIVER = """
import json, os, struct, sys
while head := sys.stdin.buffer.read(4):
    call = json.loads(sys.stdin.buffer.read(*struct.unpack("<I", head)))
    answer = json.dumps({"id": call["id"], "at": os.getcwd(), "seen": open("page.txt").read()}).encode()
    sys.stdout.buffer.write(struct.pack("<I", len(answer)) + answer)
    sys.stdout.flush()
"""
DRIVING = """
import itertools, json, os, struct, subprocess, sys, time, urllib.request
driver, ids = subprocess.Popen([sys.executable, "driver.py"], stdin=-1, stdout=-1), itertools.count()

def call(method):
    sent = json.dumps({"id": next(ids), "method": method, "in": os.getcwd(), "metadata": os.getpid()}).encode()
    driver.stdin.write(struct.pack("<I", len(sent)) + sent)
    driver.stdin.flush()
    return json.loads(driver.stdout.read(*struct.unpack("<I", driver.stdout.read(4))))

def click():
    return call("click")["seen"][:8]

offer = {"model": "m", "messages": [], "tools": [{"type": "function", "function": {"name": "click"}}]}
urllib.request.urlopen(os.environ["URL"] + "/v1/chat/completions", json.dumps(offer).encode()).read()
print(call("open")["at"] == os.getcwd(), click(), call("close")["id"])
"""


def test_a_driver_that_a_tool_shares_replays_from_another_folder_without_the_secret_that_it_saw(tmp_path):
    (tmp_path / "one").mkdir()
    os.chdir("one")
    Path("driver.py").write_text(DRIVER)
    Path("page.txt").write_text(f"Teapots. {KEY}")
    with http_server(lambda handler, _: handler.reply({"choices": []})) as (url, _):
        printed = record_program(DRIVING, env={"URL": url})
    assert printed == "True Teapots. 2\n"
    assert KEY.encode() not in spooled()
    assert "3. TOOL_ACTION click {}\n│  │  > click\n│  └─ SIDE_EFFECT click" in cli("show", "latest").out
    os.chdir((tmp_path / "one").rename(tmp_path / "a-longer-name"))
    Path("page.txt").unlink()
    assert_program_replays(printed, env={"URL": url})


def test_a_secret_that_a_program_prints_in_pieces_is_not_stored():
    source = """
    import os, subprocess
    child = subprocess.Popen(["sh", "-c", "cat key.txt"], stdout=subprocess.PIPE, bufsize=0)
    while child.stdout.read(20):
        os.path.exists("app.py")
    print("read")
    """
    Path("key.txt").write_text(f"the key is {KEY}\nand that is all")
    record_program(source)
    assert KEY[12:28].encode() not in spooled()
    assert b"and that is all" in spooled()


CHILD = """
import json, os, sys, urllib.request
body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
headers = {"authorization": "Bearer " + os.environ["CREDENTIAL"]}
response = urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
print(response.read() and response.status)
"""
PARENT = """
import subprocess, sys
print(subprocess.run([sys.executable, "child.py", "plain"], capture_output=True).stdout)
print(subprocess.run([sys.executable, "-c", "import backtrail, child", "own recorder"], capture_output=True).stdout)
print(subprocess.run("python child.py shell", shell=True, capture_output=True).stdout)
"""


@pytest.mark.parametrize("disabled", ["", "program_models"])
def test_a_childs_model_calls_join_the_run_through_the_relay_which_keeps_no_key(disabled):
    Path("child.py").write_text(CHILD)
    answer = {"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}
    with http_server(lambda handler, _: handler.reply(answer)) as (url, seen):
        env = {"OPENAI_BASE_URL": f"{url}/v1", "CREDENTIAL": "plain-words-as-a-key"}
        printed = record_program(PARENT, env=env | {"BACKTRAIL_DISABLED_INTEGRATIONS": disabled})
    assert printed == "b'200\\n'\n" * 3
    sent = {(path, headers["Host"], headers["Authorization"]) for path, headers, _ in seen}
    assert sent == {("/v1/chat/completions", url.removeprefix("http://"), "Bearer plain-words-as-a-key")}
    assert b"plain-words-as-a-key" not in spooled()
    graph = verified().graph
    calls = [(graph.value(e, "request")["messages"][0]["content"], e.body.input_tokens) for e in graph.of(ModelOutput)]
    assert calls == ([] if disabled else [("plain", 9)])
    assert_program_replays(printed, env=env)


def test_a_command_that_only_reads_is_no_side_effect():
    record_program("import subprocess as s; s.run(['ls'], stdout=s.PIPE); s.run(['touch', 'x']); print(1)")
    assert [(step.name, step.effect) for step in steps_of(verified().graph)] == [("ls", ""), ("touch", "assumed")]
    edit_app("'ls'", "'ls', '-l'")
    assert replay_program()["result"] == "diverged"


@pytest.mark.parametrize(
    "line",
    [
        *("git diff HEAD -- a.py", "git -C x -c color.ui=never status", "git branch -r"),
        *("grep -rn x . | head -5", "node --version"),
    ],
)
def test_these_only_read(line):
    assert line_only_reads(line)


@pytest.mark.parametrize(
    "line",
    [
        *("git commit", "git config user.name Ann", "git branch -D x", "git diff --output=x", "git -c a=b status"),
        *("cat a > b", "ls; rm a", "ls && rm a", "echo $(rm a)", "ls | xargs rm", "find . -delete", "find . -exec rm"),
        *("./ls", "env rm a", "sh -c 'rm a'", "rg --pre rm x", "sed -i s/a/b/ x", "cat 'unclosed", ""),
    ],
)
def test_these_may_change_something(line):
    assert not line_only_reads(line)


def pieces_of(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges) if end > start]


@given(st.lists(st.text(max_size=20), max_size=5), st.sampled_from(["little", "big"]), st.lists(st.integers(0, 999)))
def test_messages_with_a_length_are_found_however_they_are_read(texts, order, cuts):
    messages, framer = [json.dumps({"text": text}).encode() for text in texts], Framer()
    stream = b"".join(with_its_length(message, order) for message in messages)
    assert [each.data for piece in pieces_of(stream, cuts) for each in framer.feed(piece) if each.data] == messages


@given(st.binary(max_size=60).filter(lambda data: b"{" not in data), st.lists(st.integers(0, 999)))
def test_no_plain_byte_is_lost_or_stored_before_its_line_is_whole(stream, cuts):
    framer, lines, rest = Framer(), [], b""
    for piece in pieces_of(stream, cuts):
        (message,) = framer.feed(piece)
        lines, rest = [*lines, message.data], bytes(message.unfinished)
    assert b"".join(lines) + rest == stream
    assert all(each.endswith(b"\n") for each in lines if each)
