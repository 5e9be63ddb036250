"""The gate compares what start-up writes, and what a run leaves for the next one in its process."""

from pathlib import Path

import pytest

from tests.support import cli, python

AGENT = """
import functools, sqlite3, backtrail

DEFAULTS, HEARD, GREETING = {"currency": "usd"}, [], "Hello"
db = sqlite3.connect("shop.db")
db.execute("CREATE TABLE IF NOT EXISTS orders (state DEFAULT 'pending')")
open("ledger.txt", "a").close()

@backtrail.tool(effect=True)
def refund(body):
    return "done"

def rate():
    return 1

def copies(to, others=None):
    others = others if others is not None else []
    others.append(to)

@backtrail.agent
def desk(order):
    HEARD.append(order), copies(order)
    body = dict(DEFAULTS)
    body["cents"] = 100 * rate()
    return refund(body)
"""
EDITS = [
    ('"Hello"', '"Good day"', ""),
    ("'pending'", "'approved'", "its start-up makes a new write"),
    ('"a").close()', '"w").close()', "its start-up makes a new write"),
    ('open("ledger.txt", "a").close()', 'db.execute("DELETE FROM orders")', "DELETE FROM orders"),
    ("dict(DEFAULTS)", "DEFAULTS", "leaves desk.DEFAULTS changed"),
    ("def rate", "@functools.cache\ndef rate", "leaves desk.rate changed"),
    ("others=None", "others=[]", "leaves desk.copies changed"),
]


@pytest.mark.parametrize(("old", "new", "said"), EDITS, ids=[new for _, new, _ in EDITS])
def test_only_what_the_recorded_release_did_not_do_is_doubted(old, new, said):
    Path("desk.py").write_text(AGENT)
    Path("ledger.txt").write_text("kept")
    python("-c", "import desk; desk.desk('A-1')", env={"PYTHONPATH": "."})
    Path("desk.py").write_text(AGENT.replace(old, new))
    gated = cli("gate", "--where", "true", "--agent", "desk:desk", "--json").json
    assert (gated["passed"], said in str(gated), Path("ledger.txt").read_text()) == (not said, True, "kept"), gated


def test_the_source_of_an_agent_that_a_program_outside_its_folder_started_can_be_run(monkeypatch):
    Path("start.py").write_text("import desk; desk.desk('A-1')")
    Path("service").mkdir()
    monkeypatch.chdir("service")
    Path("desk.py").write_text(AGENT)
    python("../start.py", env={"PYTHONPATH": "."})
    assert cli("release", "checkout", "latest", "old").status == 0
    assert Path("old/desk.py").read_text() == AGENT


def test_a_named_pipe_ends_a_replay_which_would_otherwise_wait_for_its_reader():
    Path("desk.py").write_text(
        "import os, subprocess, tempfile, backtrail\n"
        "@backtrail.agent\n"
        "def desk():\n"
        "    os.mkfifo(pipe := tempfile.mkdtemp() + '/pipe')\n"
        "    reader = subprocess.Popen(['cat', pipe], stdout=subprocess.PIPE)\n"
        "    with open(pipe, 'w') as file:\n"
        "        file.write('sent')\n"
        "    return reader.communicate()[0]\n"
    )
    assert python("-c", "import desk; print(desk.desk())", env={"PYTHONPATH": "."}).out.strip() == "b'sent'"
    (why,) = (
        cli("gate", "--where", "true", "--agent", "desk:desk", "--timeout", 30, "--json").json["unknown_runs"].values()
    )
    assert "a named pipe" in why
