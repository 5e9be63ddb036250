"""The gate says "same", and passes, only for a replay that reached its end with every side effect compared."""

import json
import random
import sys
from pathlib import Path

import pytest

from backtrail.producers.log.spool import owners
from tests.replaying import edit_app, record_app, replay_app, write_app
from tests.support import cli, python, shell, sql

# Carries out a list of actions. The candidate release follows the second list that each task holds.
SHOP = """
    import asyncio, os, pathlib, shutil, sqlite3, subprocess, sys, json, xml.etree.ElementTree as xml

    @backtrail.tool
    async def look(number): await asyncio.sleep(0.01); return number
    @backtrail.tool(effect=True)
    async def charge(value): pass
    @backtrail.tool(effect=True)
    async def ship(value): pass

    async def act(kind, value, file):
        if kind == "look": await asyncio.gather(look(1), look(2))
        if kind == "charge": await charge(value)
        if kind == "ship": await asyncio.create_task(ship(value))
        if kind == "write": pathlib.Path(file + ".csv").write_text(f"ann,{value}")
        if kind == "append":
            with open("ledger.txt", "a") as ledger: print(value, file=ledger)
        if kind == "binary": pathlib.Path(file + ".bin").write_bytes(bytes([0, 255, value]))
        if kind == "xml": xml.ElementTree(xml.Element("pay", cents=str(value))).write(file + ".xml")
        if kind == "replace":
            pathlib.Path(file + ".new").write_text(str(value))
            os.replace(file + ".new", file + ".txt")
        if kind == "sql": sqlite3.connect("shop.db").executescript(f"BEGIN; INSERT INTO paid VALUES ({value}); COMMIT;")
        if kind == "crash": raise KeyError(value)
        if kind == "program": subprocess.run(["true"])
        if kind == "swallowed":
            try: os.system("true")
            except BaseException: pass

    @backtrail.agent(labels=lambda number, change, plans: {"change": change, "number": number})
    async def main(number, change, plans):
        for kind, value in plans[0]: await act(kind, value, f"out-{number}")
        return "done"

    if __name__ == "__main__":
        sqlite3.connect("shop.db").execute("CREATE TABLE paid (cents)")
        for number, (change, plans) in enumerate(json.load(sys.stdin)): asyncio.run(main(number, change, plans))
"""
EFFECTS = ("charge", "ship", "write", "append", "binary", "xml", "replace", "sql")
BROKEN = ("crash", "program", "swallowed")
CHANGES = ("value", "order", "dropped", "added", *BROKEN)


def changed(plan, change, chance):
    plan, effects = list(plan), [at for at, (kind, _) in enumerate(plan) if kind != "look"]
    at, other = chance.sample(effects, 2)
    if change == "value":
        plan[at] = (plan[at][0], 200)
    elif change == "order":
        plan[at], plan[other] = plan[other], plan[at]
    elif change == "dropped":
        del plan[at]
    else:
        plan.insert(chance.randint(0, len(plan)), (chance.choice(EFFECTS) if change == "added" else change, 200))
    return plan


def gate(*options):
    return cli("gate", "--where", "true", "--agent", "app:main", "--json", *options).json


def test_no_random_change_to_the_side_effects_is_the_same_or_passes(module):
    chance, tasks = random.Random(20), []
    for change in CHANGES[:4] * 9 + BROKEN * 2:
        kinds = [*chance.choices(EFFECTS, k=chance.randint(2, 4)), *["look"] * chance.randint(0, 1)]
        plan = list(zip(chance.sample(kinds, len(kinds)), chance.sample(range(100), len(kinds)), strict=True))
        tasks.append((change, [plan, changed(plan, change, chance)]))
    python(module(SHOP), input=json.dumps(tasks))
    unchanged = gate()
    assert (unchanged["same"], unchanged["passed"]) == (len(tasks), True), unchanged
    edit_app("plans[0]", "plans[1]")
    result = gate("--expect", "labels['change'] IN ('crash', 'program', 'swallowed')")
    not_the_same = {*result["unknown_runs"], *(change["run_id"] for change in result["changes"])}
    same = [row["labels"]["number"] for row in sql("SELECT * FROM runs") if row["run_id"] not in not_the_same]
    assert (result["same"], result["passed"]) == (0, False), str([tasks[int(number)] for number in same])
    assert [change for change in result["changes"] if change["expected"]] == []
    assert all("this run had not" in why for why in result["unknown_runs"].values())


PAYOUT = """
    @backtrail.agent
    def main():
        with open("payout.csv", "w") as file: file.write("ann,100")
        return "done"
"""


def test_other_contents_are_shown_by_the_gate_and_are_a_divergence_of_a_replay(monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")
    record_app(PAYOUT)
    edit_app("ann,100", "bob,999")
    said = cli("gate", "--where", "true", "--agent", "app:main").out
    assert "contents(path='payout.csv', holds='ann,100')" in said
    assert "contents(path='payout.csv', holds='bob,999')" in said
    report = replay_app()
    assert (report["divergence"]["message"], report["exit_status"]) == ("what was written to payout.csv differs", 1)
    assert Path("payout.csv").read_text() == "ann,100"


def test_what_a_library_writes_for_the_user_is_compared_and_its_log_is_not(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/tables.py").write_text(
        "import os\ndef save(path, text):\n    open(path, 'w').write(text)\n"
        "    open('tables.log', 'a').write(str(os.getpid()))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()))
    record_app("import tables\n@backtrail.agent\ndef main(): tables.save('payout.csv', 'ann,100')")
    assert gate()["same"] == 1
    edit_app("ann,100", "bob,999")
    (change,) = gate()["changes"]
    assert [effect["arguments"]["holds"] for effect in (*change["before"], *change["after"])] == ["ann,100", "bob,999"]


@pytest.mark.parametrize(
    ("action", "arguments"),
    [
        ("os.chmod('payout.csv', 0o777)", {"path": "payout.csv", "to": 0o777}),
        ("os.symlink('payout.csv', 'latest')", {"path": "latest", "source": "payout.csv"}),
        ("os.remove('payout.csv')", {"path": "payout.csv"}),
        ("shutil.rmtree('archive')", {"path": "archive"}),
    ],
)
def test_a_new_change_to_a_file_that_is_no_write_is_a_change_too(action, arguments):
    Path("archive").mkdir()
    Path("archive/old.csv").touch()
    record_app("    import os, shutil" + PAYOUT)
    edit_app('return "done"', f'{action}; return "done"')
    (change,) = gate()["changes"]
    assert change["after"][-1]["arguments"] == arguments
    assert Path("archive/old.csv").exists()


UNCOMPARED = {
    "it was opened as the program started": """
        LEDGER = open("ledger.csv", "a")
        @backtrail.agent
        def main(): LEDGER.write("ann,100")
    """,
    "its name says that it may hold a secret": """
        @backtrail.agent
        def main():
            with open("token.txt", "w") as file: file.write("hunter2")
    """,
    "give the tool an `operation`": """
        class Account:
            @backtrail.tool(effect=True)
            def pay(self): pass
        @backtrail.agent
        def main(): Account().pay()
    """,
    "a thread was still running when the run ended": """
        import threading, time
        def later(): time.sleep(30)
        @backtrail.agent
        def main(): threading.Thread(target=later, daemon=True).start()
    """,
    "the task later was still running when the run ended": """
        import asyncio
        async def later(): await asyncio.sleep(30)
        @backtrail.agent
        async def main(): asyncio.ensure_future(later())
    """,
    "native code tried to write to payout.csv": """
        import ctypes, os
        @backtrail.agent
        def main(): ctypes.CDLL(None).open(b"payout.csv", os.O_WRONLY | os.O_CREAT, 0o600)
    """,
}


@pytest.mark.parametrize("why", UNCOMPARED)
def test_a_run_with_a_side_effect_that_could_not_be_compared_is_unknown(why):
    record_app(UNCOMPARED[why])
    result = gate("--expect", "true", "--min-coverage", "0")
    assert (result["unknown"], result["passed"]) == (1, False)
    assert why in next(iter(result["unknown_runs"].values()))


def test_a_run_that_was_recorded_without_contents_is_unknown_if_it_wrote_a_file():
    record_app(PAYOUT, BACKTRAIL_DISABLED_INTEGRATIONS="writes")
    assert "recorded without files' contents" in next(iter(gate()["unknown_runs"].values()))
    assert replay_app()["status"] == "FULL_REPLAY"


def test_a_tool_that_is_run_again_and_no_longer_writes_is_a_change():
    source = """
    import pathlib
    @backtrail.tool
    def save(text): pathlib.Path("payout.csv").write_text(text)
    @backtrail.agent
    def main(): save("ann,100")
    """
    record_app(source)
    assert gate("--rerun", "save")["same"] == 1
    edit_app("write_text(text)", "write_text(text.upper())")
    assert gate("--rerun", "save")["changes"][0]["after"][-1]["arguments"]["holds"] == "ANN,100"
    edit_app('pathlib.Path("payout.csv").write_text(text.upper())', "pass")
    assert [effect["name"] for effect in gate("--rerun", "save")["changes"][0]["before"]] == ["write", "contents"]


def test_a_program_that_now_fails_by_its_exit_status_alone_is_never_expected():
    write_app("def main(): pass")
    command = ["--", sys.executable, "app.py"]
    shell("record", *command)
    edit_app("def main(): pass", "def main(): raise SystemExit(4)")
    result = shell("gate", "--where", "true", "--expect", "true", "--ignore-outcome", "--json", *command).json
    assert (result["passed"], result["changes"][0]["new_error"]) == (False, 'SystemExit: {"exit_status":4}')


def test_a_pass_says_which_runs_were_followed_only_to_their_changed_side_effect():
    record_app("@backtrail.tool(effect=True)\ndef refund(cents): pass\n@backtrail.agent\ndef main(): refund(100)")
    edit_app("refund(100)", "refund(200)")
    said = cli("gate", "--where", "true", "--agent", "app:main", "--expect", "true").out
    assert said.splitlines()[0].endswith("1 run could be followed only as far as the changed side effect.")


def test_a_thread_that_ends_just_after_the_run_is_waited_for_and_compared():
    source = """
        import threading, time
        @backtrail.tool(effect=True)
        def pay(): pass
        def later(): time.sleep(0.1)
        @backtrail.agent
        def main(): threading.Thread(target=later).start()
    """
    record_app(source)
    assert gate()["same"] == 1
    edit_app("time.sleep(0.1)", "time.sleep(0.1); pay()")
    assert (gate()["same"], gate()["passed"]) == (0, False)


PUBLISHER = """
    import os, shutil, tempfile
    @backtrail.agent
    def main():
        shutil.copy("hook.sh", "installed.sh")
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
            draft.write("{}")
        os.chmod(draft.name, 0o644)
        os.replace(draft.name, "feed.json")
"""


def test_the_mode_that_a_file_gets_from_its_draft_or_its_original_is_compared():
    Path("hook.sh").write_text("true")
    record_app(PUBLISHER)

    def modes(old, new):
        write_app(PUBLISHER.replace(old, new))
        gated = gate()
        assert not gated["unknown"]
        effects = [each for change in gated["changes"] for each in (*change["before"], *change["after"])]
        return [each["arguments"] for each in effects if each["name"] == "mode"]

    chmod = "os.chmod(draft.name, 0o644)"
    assert modes(f"        {chmod}", "            os.fchmod(draft.fileno(), 0o644)") == []
    assert modes(chmod, 'shutil.copymode("feed.json", draft.name)') == []
    assert modes("shutil.copy(", "shutil.copy2(") == []
    assert modes(chmod, "") == [{"path": "feed.json", "to": 0o600}]
    assert modes("0o644", "0o666") == [{"path": "feed.json", "to": 0o666}]
    assert modes("shutil.copy(", "shutil.copyfile(") == [{"path": "installed.sh", "to": "that of hook.sh"}]


def test_an_exception_with_the_same_message_and_other_fields_is_a_change():
    source = """
    class Refusal(Exception):
        def __init__(self, status, headers):
            super().__init__("not available")
            self.status, self.headers = status, headers
    @backtrail.agent
    def main(): raise Refusal(409, {"Retry-After": "5"})
    """
    write_app(source)
    python("-c", "import app, contextlib\nwith contextlib.suppress(app.Refusal): app.main()")

    def errors(old, new):
        write_app(source.replace(old, new))
        return [change["new_error"] for change in gate()["changes"]]

    assert errors("class Refusal", "import json\n    class Refusal") == []
    assert errors("409", "503") == ["Refusal: not available, with $.status [-409-]{+503+}"]
    assert errors('"5"', '"60"') == ["Refusal: not available, with $.headers.Retry-After [-5-]{+60+}"]


def test_a_service_that_removes_and_moves_what_it_found_replays_once_that_is_gone():
    Path("done").mkdir()
    for name in ("job", "letter", "done/old"):
        Path(name).write_text("there")
    source = """
    import os, shutil
    @backtrail.agent
    def main(): os.remove("job"); os.rename("letter", "sent"); shutil.rmtree("done")
    """
    record_app(source)
    report = replay_app()
    assert (report["status"], report["divergence"], report["ending"]) == ("FULL_REPLAY", None, "returned")


def test_a_gates_replays_share_one_spool_since_each_new_one_measures_the_whole_folder(home):
    spools = []
    for runs in (1, 3):
        record_app(PAYOUT, runs=runs)
        assert gate()["passed"]
        spools.append(len(owners(home / "spool")))
    assert spools[0] == spools[1]
    assert sql("SELECT count() AS n FROM replays") == [{"n": 1 + 4}]
