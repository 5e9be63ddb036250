"""Golden homes: the whole data folder as a release left it, beside what that release answered about it.

Make one with the release that it pins, once: `python -m tests.golden.home tests/golden/homes/VERSION`.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

AGENTS = Path(__file__).parent / "home_agents"
VIEWS = (
    "runs events edges findings replays model_calls side_effects decisions access_log missing_artifacts replay_quality"
)
# How the code of each run is run again.
CODE = {
    "librarian": ["--agent", "library:librarian"],
    "careless": ["--agent", "library:careless"],
    "framework": ["--agent", "framework:tracker"],
    "program": ["--", "python", "program.py"],
    "program with a database": ["--", "python", "program.py", "database"],
    "undrained": ["--agent", "library:librarian"],
}
_NO_HOST_NAME = "import socket; socket.gethostname = lambda: 'host'\n"


def lay_out_agents(folder):
    shutil.copytree(AGENTS, folder, dirs_exist_ok=True)
    (folder / "note.txt").write_text("Double it")
    (folder / "shop.db").touch()


def unpack_home(golden, folder, lay_out=lay_out_agents):
    """Returns what the release answered."""
    with tarfile.open(golden / "home.tar.gz") as archive:
        archive.extractall(folder, filter="tar")
    lay_out(folder)
    return json.loads(gzip.decompress((golden / "answers.json.gz").read_bytes()))


def _span(number, parent, name, **attributes):
    return {
        "traceId": "ab" * 16,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(1_780_000_000 * 10**9 + number * 10**6),
        "endTimeUnixNano": str(1_780_000_001 * 10**9 - number * 10**6),
        "attributes": [
            {"key": f"gen_ai.{key.replace('__', '.')}", "value": {"stringValue": value}}
            for key, value in attributes.items()
        ],
    }


def write_sources():
    """Two layers trace each call, so what is made of the trace depends on the import's heuristics."""
    chat = {"operation__name": "chat", "request__model": "m", "input__messages": '[{"role": "user", "content": "Hi"}]'}
    tool = {"operation__name": "execute_tool", "tool__name": "look", "tool__call__arguments": "{}"}
    spans = [
        _span(1, 0, "helper", operation__name="invoke_agent"),
        _span(2, 1, "outer chat", **chat),
        _span(3, 2, "inner chat", **chat),
        _span(4, 1, "outer tool", **tool, tool__call__result="a kite"),
        _span(5, 4, "inner tool", **tool, tool__call__result="a kite"),
    ]
    Path("trace.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}))
    Path("chat.json").write_text('[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]')
    Path("canary.txt").write_text("0 violations")


def ask(*words):
    own = [*words[: words.index("--")], "--json", *words[words.index("--") :]] if "--" in words else [*words, "--json"]
    done = subprocess.run(["backtrail", *own], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=200)
    assert done.stdout, done.stderr
    return {"words": list(words), "status": done.returncode, "json": json.loads(done.stdout)}


def call(module, expression):
    """Runs an agent in a process of its own."""
    source = (
        f"{_NO_HOST_NAME}import asyncio, contextlib, {module}\n"
        f"with contextlib.suppress(KeyError): asyncio.iscoroutine(result := {module}.{expression}) and asyncio.run(result)"
    )
    subprocess.run(["python", "-c", source], check=True)


def _record():
    runs = {}
    for name, module, expression in (
        ("librarian", "library", "librarian('ann@example.com', 'kites')"),
        ("careless", "library", "careless('teapots')"),
        ("erased", "library", "librarian('bo@example.com', 'secrets')"),
        ("framework", "framework", "tracker(17)"),
    ):
        call(module, expression)
        runs[name] = ask("runs")["json"][0]["run_id"]
    for name in ("program", "program with a database"):
        runs[name] = ask("record", *CODE[name])["json"]["run_id"]
    for name in ("trace", "chat"):
        runs[name] = ask("import", f"{name}.json")["json"][0]["run_id"]
    ask("replay", runs["librarian"])
    ask("release", "promote", "library-1", "--to", "production", "--reason", "clean", "--evidence", "canary.txt")
    ask("hold", runs["careless"], "--purpose", "an incident")
    ask("export", runs["librarian"], "-o", "export.btb")
    ask("checkpoint", "-o", "checkpoint.json")
    ask("erase", runs["erased"], "--purpose", "a request")
    ask("audit")
    ask("sql", "SELECT 1")
    call("library", "librarian('cy@example.com', 'maps')")
    return runs


def _answers(runs):
    """SQL goes first, since reading and replaying add rows."""
    runs["undrained"] = ask("runs")["json"][0]["run_id"]
    views = {view: ask("sql", f"SELECT * FROM {view}")["json"] for view in VIEWS.split()}
    asked = [["runs"], ["report"], ["impact", "search"], ["release", "list"], ["release", "show", "library-1"]]
    asked += [[command, run_id] for run_id in runs.values() for command in ("verify", "show")]
    asked += [["verify", "export.btb"], ["why", runs["careless"]], ["diff", runs["librarian"], runs["undrained"]]]
    asked += [["audit", "--checkpoint", "checkpoint.json"], ["erase", "--subject", "ann@example.com", "--dry-run"]]
    replays = [["replay", runs[name], *words] for name, words in CODE.items()]
    replays += [["replay", "export.btb", *CODE["librarian"]], ["replay", runs["trace"]], ["replay", runs["chat"]]]
    return {
        "runs": runs,
        "views": views,
        "commands": [ask(*words) for words in asked],
        "replays": [ask(*words) for words in replays],
    }


def anonymous(member):
    """The private signing key stays out. Its public half is among the trusted keys."""
    if member.name.endswith("signing.pem"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def make(out, folder):
    os.environ.clear()
    os.environ.update(PATH=os.path.dirname(sys.executable), BACKTRAIL_ACTOR="operator", PYTHONDONTWRITEBYTECODE="1")
    os.chdir(folder)
    lay_out_agents(folder)
    write_sources()
    runs = _record()
    with tarfile.open(out / "home.tar.gz", "w:gz") as archive:
        for name in (".backtrail", "export.btb", "checkpoint.json"):
            archive.add(name, filter=anonymous)
    (out / "answers.json.gz").write_bytes(gzip.compress(json.dumps(_answers(runs)).encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (target := Path(sys.argv[1]).absolute()).mkdir(parents=True)
        make(target, Path(scratch))
