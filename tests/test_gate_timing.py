"""The gate doubts edits to time limits and to concurrency, which a replay runs without testing."""

import sys
from pathlib import Path

import pytest

from backtrail.forensics.gating import timing
from backtrail.forensics.gating.timed_code import Kind, Source, beyond
from tests.support import cli, python

AGENT = """
import asyncio, time, backtrail

PATIENCE = 30

@backtrail.tool
async def quote(shop):
    await asyncio.sleep(0.2 if shop == "far" else 0)
    return shop

@backtrail.tool(effect=True)
async def buy(shop):
    return "bought"

async def unused():
    return await quote("far")

async def quotes():
    return [await quote(shop) for shop in ("far", "near")]

@backtrail.agent
async def desk():
    found = await asyncio.wait_for(quotes(), PATIENCE)
    return await buy(found[0])
"""
IN_TURN = '[await quote(shop) for shop in ("far", "near")]'
RACING = '[await each for each in asyncio.as_completed([asyncio.create_task(quote(s)) for s in ("far", "near")])]'


def gated(old, new, *flags):
    assert old in AGENT
    Path("desk.py").write_text(AGENT.replace(old, new))
    return cli("gate", "--where", "true", "--agent", "desk:desk", "--json", *flags).json


def test_an_edit_that_only_real_time_could_test_is_unknown_where_the_run_meets_it():
    Path("desk.py").write_text(AGENT)
    python("-c", "import asyncio, desk; asyncio.run(desk.desk())", env={"PYTHONPATH": "."})
    deadline = "    began = time.monotonic()\n    found = await asyncio.wait_for(quotes(), PATIENCE)\n    assert time.monotonic() - began < 60\n"
    for old, new, said in (
        ("PATIENCE = 30", "PATIENCE = 0.15", "adds the limit on a wait in `asyncio.wait_for(quotes(), PATIENCE)`"),
        (IN_TURN, RACING, "adds work at once in `asyncio.as_completed("),
        (
            "    found = await asyncio.wait_for(quotes(), PATIENCE)\n",
            deadline,
            "adds the deadline in `time.monotonic()",
        ),
    ):
        (why,) = (result := gated(old, new))["unknown_runs"].values()
        assert (said in why, why.endswith("--trust-timing"), result["passed"]) == (True, True, False), why
    # The near shop really does win this race, which shows once the tools are run.
    assert "not the same when its tools are run" in str(gated(IN_TURN, RACING, "--trust-timing")["unknown_runs"])
    assert gated(IN_TURN, RACING, "--trust-timing", "--trust-tools")["passed"]
    assert gated("PATIENCE = 30", "PATIENCE = 20")["passed"]  # the run took less than either
    assert gated('await quote("far")', 'await asyncio.create_task(quote("far"))')["passed"]  # it never gets there


def test_a_limit_that_is_dropped_may_leave_a_shorter_default(monkeypatch):
    source = AGENT.replace("async def unused():", "def get(timeout=None): pass\nasync def unused():")
    source = source.replace("    found = await", "    get(timeout=30)\n    found = await")
    Path("desk.py").write_text(source)
    python("-c", "import asyncio, desk; asyncio.run(desk.desk())", env={"PYTHONPATH": "."})

    def doubts(new):
        Path("desk.py").write_text(source.replace("timeout=30", new))
        return str(cli("gate", "--where", "true", "--agent", "desk:desk", "--json").json["unknown_runs"] or "")

    assert doubts("") == ""
    monkeypatch.setattr(timing, "_SHORTEST_DEFAULT_S", 0.1)  # which the far shop outlasts
    assert ("drops the time limit" in doubts(""), doubts("timeout=60")) == (True, "")


def timed_in(body, head=""):
    return Source({"a.py": f"{head}\nasync def work(self, patience=5):\n    {body}".encode()}).timed


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("get(url, timeout=patience)", [(Kind.LIMIT_ON_A_CALL, 5)]),
        ("get(url, timeout=(3, 0.5))", [(Kind.LIMIT_ON_A_CALL, 0.5)]),
        ("get(url, timeout=settings['wait'])", [(Kind.LIMIT_ON_A_CALL, None)]),
        ("get(url, timeout=None)", []),
        ("self.limit = 2; thread.join(self.limit)", [(Kind.LIMIT_ON_WORK, 2), (Kind.WAIT, None)]),
        ("', '.join(names)", []),
        ("raise TimeoutError('late')", []),
        ("async with asyncio.timeout(2): pass", [(Kind.LIMIT_ON_WORK, 2)]),
        ("await asyncio.wait(tasks, return_when=FIRST)", [(Kind.CONCURRENCY, None), (Kind.WAIT, None)]),
        ("await task", [(Kind.WAIT, None)]),
        ("with self._locks[key]: pass", [(Kind.WAIT, None)]),
        ("with block: pass", []),
        ("end = time.time() + 3; ok = end > 5", [(Kind.DEADLINE, None)]),
        ("ok = (datetime.now() - began).total_seconds() < 3", [(Kind.DEADLINE, None)]),
        ("reply = post(at=time.time()); ok = reply > 200", []),
    ],
)
def test_timed_code_is_known_by_its_usual_names(body, found):
    assert [(each.kind, each.seconds) for each in timed_in(body)] == found


def test_a_limit_that_has_only_moved_or_got_a_name_is_no_edit():
    old = timed_in("get(url, timeout=3)")
    assert not beyond(timed_in("pass", "SLOW = 3.0\ndef fetch(): get(other, timeout=SLOW)"), old)
    assert [each.function for each in beyond(timed_in("get(url, timeout=3)", "def f(): put(timeout=3)"), old)] == ["f"]


def test_a_whole_program_that_no_longer_waits_for_its_thread_is_unknown():
    program = (
        "import threading, time\nwork = threading.Thread(target=time.sleep, args=[0.2], daemon=True)\nwork.start()\n"
    )
    Path("job.py").write_text(program + "work.join()")
    python("-m", "backtrail", "record", "--", sys.executable, "job.py")
    Path("job.py").write_text(program + "work.join(0.1)")
    (why,) = cli("gate", "--where", "true", "--json", "--", sys.executable, "job.py").json["unknown_runs"].values()
    assert "work.join(0.1)" in why
