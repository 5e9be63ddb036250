"""The gate runs a tool in the sandbox, and so sees a change that the tool's source does not lead to."""

import subprocess
import sys
from pathlib import Path

import pytest

from backtrail.forensics.gating.times import Clock
from tests.replaying import edit_app, record_app, write_app
from tests.support import cli, http_server, python, shell, sql

SHOP = """
    import datetime, decimal, os, time, types, uuid, requests
    state = types.SimpleNamespace()
    def post(**body): requests.post(os.environ["URL"], json=body, headers=vars(state).get("headers"))
    def given(name): return vars(state).get(name)
    @backtrail.tool
    def refund(): post(cents=5240 - given("fee"), key=str(uuid.uuid4()))
    @backtrail.tool
    def split(): post(cents=str((decimal.Decimal(5) / 2).quantize(1)))
    @backtrail.tool
    def ship(): given("is_dry") or post(order=1)
    @backtrail.tool
    def stamp(): post(key=str(uuid.uuid4()), at=int(time.time()), note=f"sent {datetime.datetime.now():%Y-%m-%d %H:%M:%S}")
    @backtrail.tool(effect=True)
    def pay(): given("is_live") and post(order=2)
    @backtrail.tool(effect=True)
    def credit(): requests.get(f"{os.environ['URL']}/{given('headers')['Account']}"); post(order=3)
    def with_state(tool, **values):
        vars(state).clear()
        vars(state).update(values)
        tool()
    def rounded():
        with decimal.localcontext(rounding=decimal.ROUND_UP): with_state(split)
    @backtrail.agent(session=lambda name: name)
    def main(name):
        if name == "another $.body.cents": with_state(refund, **TERMS["refund"])
        if name == "is sent another": rounded()
        if name == "left out": with_state(ship, **TERMS["ship"])
        if name == "header account": with_state(ship, **TERMS["account"])
        if name == "new side effect": with_state(pay, is_live=TERMS["ship"]["is_dry"])
        if name == "inside a tool": with_state(credit, **TERMS["account"])
        if name == "harmless": with_state(stamp)
    TERMS = {"refund": {"fee": 100}, "ship": {"is_dry": False}, "account": {"headers": {"Account": "eu"}}}
    NAMES = ["another $.body.cents", "is sent another", "left out", "header account", "new side effect", "inside a tool", "harmless"]
"""


@pytest.fixture
def received(module, monkeypatch):
    with http_server(lambda handler, _: handler.reply({})) as (url, requests):
        monkeypatch.setenv("URL", url)
        module(SHOP)
        python("-c", "import app; list(map(app.main, app.NAMES))")
        yield requests


def unknown(*words):
    names = {row["run_id"]: row["session"] for row in cli("runs", "--json").json}
    result = cli("gate", "--where", "true", "--agent", "app:main", "--json", *words).json
    assert result["changed"] == 0
    return {names[run]: why for run, why in result["unknown_runs"].items()}


def test_a_tool_that_now_makes_another_side_effect_leaves_the_run_unknown_and_nothing_is_sent(received):
    Path("app.py").write_text(Path("app.py").read_text() + "\nUNUSED = 1\n")
    assert unknown() == {}
    for old, new in (('"fee": 100', '"fee": 900'), ("ROUND_UP", "ROUND_DOWN"), ("False", "True"), ('"eu"', '"us"')):
        edit_app(old, new)
    doubts = unknown()
    assert set(doubts) == {
        "another $.body.cents",
        "is sent another",
        "left out",
        "header account",
        "new side effect",
        "inside a tool",
    }
    assert {name: why for name, why in doubts.items() if name not in why or "--rerun" not in why} == {}
    assert unknown("--trust-tools") == unknown("--no-sandbox") == {}
    assert (len(received), sql("SELECT count() AS n FROM replays")) == (7, [{"n": 28}])


PROGRAM = """
import csv, sys, time, backtrail
FEES = dict(csv.reader(open("fees.csv")))
SEEN = []
@backtrail.tool
def fee(): return FEES["post"]
@backtrail.tool
def rate(): return vars(sys.modules["__main__"])["terms"]["rate"]
@backtrail.tool
def count(): return SEEN.append(1) or [len(SEEN), time.time()]
terms = {"rate": 3}
print(fee(), rate(), count(), count())
"""


def test_a_programs_tool_that_gives_another_result_or_names_an_edited_table_leaves_the_run_unknown():
    def doubts(*words):
        return list(
            cli("gate", "--where", "true", "--json", *words, "--", sys.executable, "app.py")
            .json["unknown_runs"]
            .values()
        )

    Path("app.py").write_text(PROGRAM)
    Path("fees.csv").write_text("post,1")
    subprocess.run("git init -q && git add fees.csv", shell=True, check=True)
    shell("record", "--no-try", "--", sys.executable, "app.py")
    edit_app("print(", "print(1, ")
    assert doubts() == []
    edit_app('"rate": 3', '"rate": 4')
    assert "tool rate now gives another result" in doubts()[0]
    Path("fees.csv").write_text("post,2")
    assert "the code of fee has changed" in doubts("--trust-tools")[0]


@pytest.mark.parametrize(
    ("then", "now", "is_explained"),
    [
        ("due 2027-02-14", "due 2027-02-24", True),
        ("due 2027-02-14", "due 2027-03-26", False),
        ("born 1980-01-01, seen 2027-01-15T08:00:01.25", "born 1980-01-01, seen 2027-01-25T08:00:09.5", True),
        ("2027-01-16T09:00", "2027-01-26T09:00", True),
        ("2027-01-15T12:00", "2027-01-25T14:00", False),
        ("1800000000123", "1800864002456", True),
        ("expires 1800003600", "expires 1800950400", False),
        ("account 1000000001", "account 1000864001", False),
        ("Friday, January 15, 2027 at 8:00", "Monday, January 25, 2027 at 9:12", True),
        ("Declined", "Decided", False),
        ("Market", "Money", False),
        ("order 20271301", "order 20271302", False),
    ],
)
def test_only_a_time_that_has_moved_with_the_clock_is_no_change(then, now, is_explained):
    ten_days_later = Clock(began_s=1_800_000_000, lasted_s=5, now_s=1_800_864_000)
    assert ten_days_later.explains(then, now) is is_explained


@pytest.mark.parametrize("as_a_program", [False, True])
def test_a_tool_that_now_fails_is_doubted_unless_it_fails_in_the_recorded_release_too(as_a_program):
    source = """
    import contextlib, os, sqlite3
    def tool_on(db):
        @backtrail.tool(effect=True)
        def reserve(): db.execute("INSERT INTO holds VALUES (1)"); db.commit()
        return reserve
    @backtrail.tool(effect=True)
    def notify(): return os.environ["ONLY_IN_PRODUCTION"]
    def main():
        with contextlib.closing(sqlite3.connect("shop.db")) as db:
            db.execute("CREATE TABLE IF NOT EXISTS holds (item)")
            reserve = tool_on(db)
            reserve()
        with contextlib.suppress(KeyError): notify()
    """
    if as_a_program:
        write_app(source)
        shell("record", "--no-try", "--", sys.executable, "app.py", env={"ONLY_IN_PRODUCTION": "yes"})
    else:
        record_app(source.replace("def main", "@backtrail.agent\n    def main"), ONLY_IN_PRODUCTION="yes")
    code = ("--", sys.executable, "app.py") if as_a_program else ("--agent", "app:main")
    edit_app("import contextlib", "import json, contextlib")
    assert cli("gate", "--where", "true", "--json", *code).json["same"] == 1
    edit_app("        reserve()", "    reserve()")
    (why,) = cli("gate", "--where", "true", "--json", *code).json["unknown_runs"].values()
    assert "reserve raises, and in the recorded release it does not" in why


def test_a_package_of_another_version_has_every_tool_probed(monkeypatch, tmp_path_factory):
    site = tmp_path_factory.mktemp("env") / "site-packages"
    (info := site / "bankdays-1.dist-info").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(site))

    def install(version, closed):
        nonlocal info
        info = info.rename(site / f"bankdays-{version}.dist-info")
        (info / "METADATA").write_text(f"Name: bankdays\nVersion: {version}\n")
        (site / "bankdays.py").write_text(f"def is_closed(day): return day in {closed}")

    install(1, [4])
    record_app("""
    import bankdays
    @backtrail.tool
    def next_day(day): return day + 1 + bankdays.is_closed(day + 1)
    @backtrail.agent
    def main(): return next_day(18)
    """)
    install(2, [4, 25])
    assert unknown() == {}
    install(3, [4, 19, 25])
    assert "tool next_day now gives another result" in str(unknown())


GIFTS = """
    ADDRESS, LIMITS = {"name": "Zoe"}, {"most": 10}
    @backtrail.tool
    def customer(): return {"billing": (address := dict(ADDRESS)), "shipping": address}
    @backtrail.tool
    def limits(): return LIMITS
    @backtrail.tool
    def prices(): return [3, 1, 2]
    @backtrail.tool
    def history(): return sys.earlier
    @backtrail.agent
    def main():
        found, mine, listed = customer(), dict(limits()), sorted(prices())
        to = dict(found["shipping"])
        to["name"], mine["most"] = "Max", 5
        (said := history()).append("Sent.")
        return [to["name"], found["billing"]["name"], limits()["most"], listed, said]
"""


def test_a_new_change_to_a_tools_result_is_the_same_only_if_the_tool_shows_it_harmless():
    source = "\n    import sys" + GIFTS
    write_app(source)
    python("-c", "import app; app.sys.earlier = ['Hello.']; app.main()")

    def doubts(old, new):
        write_app(source.replace(old, new))
        return "".join(unknown().values())

    assert doubts("import sys", "import os, sys") == ""
    assert doubts("sorted(prices())", "prices(); listed.sort()") == ""
    assert "the result of customer" in doubts('dict(found["shipping"])', 'found["shipping"]')
    assert "the result of limits" in doubts("dict(limits())", "limits()")
