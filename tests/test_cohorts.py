"""A cohort imports its agent once, and each run is still as confined and as fresh as in a process of its own."""

from pathlib import Path

import pytest

from tests.replaying import edit_app, record_app
from tests.support import cli, python, shell

COUNTING = """
    import logging, os, random, tempfile
    logging.basicConfig(filename="agent.log", level="INFO")
    logging.info("started")
    source, calls = open(__file__), []
    if "IMPORTS" in os.environ: print(file=open(os.environ["IMPORTS"], "a"), flush=True)
    @backtrail.tool
    def nothing(): pass
    @backtrail.agent
    def main():
        calls.append(nothing())
        logging.info("ran")
        if not backtrail.is_replaying(): return [1, "import", 2, []]
        found = [len(calls), source.read(6), len(open("agent.log").readlines()), os.listdir(tempfile.gettempdir())]
        tempfile.mkstemp()
        return found
"""


def replay_all(*words):
    Path("imports").write_text("")
    Path("agent.log").unlink(missing_ok=True)
    words = ["--where", "true", "--agent", "app:main", "--allow-write", "imports", "--json", *words]
    done = shell("replay", *words, env={"IMPORTS": "imports"})
    return done, len(Path("imports").read_text())


def test_it_is_imported_once_and_no_variable_file_or_position_is_carried_over():
    record_app(COUNTING, runs=4)
    done, imports = replay_all()
    assert ([each["outcome"] for each in done.json["replays"]], imports) == ([[1, "import", 2, []]] * 4, 1)
    assert not Path("agent.log").exists()


@pytest.mark.parametrize(
    ("start_up", "cause"),
    [
        (
            "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
            "starts a thread",
        ),
        ("import socket; pair = socket.socketpair()", "opens a connection"),
    ],
)
def test_an_agent_that_forks_would_share_something_with_gets_a_process_for_each_run(start_up, cause):
    record_app(COUNTING + f"    {start_up}\n", runs=2)
    done, imports = replay_all()
    assert (done.json["same"], imports, cause in done.err) == (2, 3, True)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        ("os.fork()", "start a program"),
        ("__import__('ctypes').CDLL(None).fork()", "from native code"),
        ("open('precious', 'w')", "write to precious"),
        ("os._exit(7)", "ended with status 7"),
        ("__import__('time').sleep(99)", "did not end within 4 s"),
    ],
)
def test_a_fork_is_confined_and_one_that_dies_or_hangs_costs_only_its_own_run(attempt, message):
    record_app(
        "import os\ncount = iter(range(9))\nnumber = backtrail.tool(lambda: next(count))\n@backtrail.agent\ndef main(): number()",
        runs=3,
    )
    edit_app("main(): number()", f"main(): number() == 1 and {attempt} and None; return None")
    done, _ = replay_all("--timeout", "4")
    assert (done.json["same"], message in done.out, Path("precious").exists()) == (2, True, False)


def test_a_fork_cannot_write_where_the_others_do():
    record_app("import ctypes, os, tempfile\n@backtrail.agent\ndef main(): return -1", runs=2)
    edit_app("return -1", "return ctypes.CDLL(None).creat(os.fsencode(tempfile.gettempdir() + '/../../../x'), 0o600)")
    assert cli("replay", "--where", "true", "--agent", "app:main", "--json").json["same"] == 2


def test_a_sessions_replay_leaves_out_the_runs_of_other_agents(module, replay_incident):
    source = """
    @backtrail.tool
    def look(): return "old"
    def stand_in(): return "doubled"
    @backtrail.agent(session="s")
    def chat(text): return look()
    @backtrail.agent(session="s")
    def policy(question): return "ALLOW"
    """
    module(source)
    python("-c", "import app; app.policy('hotel?'); app.chat('hi')")
    replays = cli("replay", "--session", "s", "--agent", "app:chat", "--json").json["replays"]
    assert [(each["status"], each["outcome"]) for each in replays] == [("FULL_REPLAY", "old")]
    cli("export", "latest", "-o", "run.btb")
    assert replay_incident.what_if("run.btb", "app:chat", double="look=app:stand_in").outcome == "doubled"
    assert replay_incident.what_if("run.btb", "app:chat", override=['look="other"']).outcome == "other"
