"""From a wrong refund to its cause, those it harmed, a gate and a test."""

import csv
import io
import json
import re
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from backtrail.forensics.investigation.harm import CSV_COLUMNS, effects_to_undo
from backtrail.producers.recording.command import program_arguments
from tests.refund_story import AGENT, NOTE, recorded_shop
from tests.replaying import edit_app, record_app, replay_app, replay_program, write_app
from tests.support import ROOT, cli, python, shell, sql

GATE = ["gate", "--where", "true", *AGENT]
FIX = ["--rerun", "find_policy", "--live", "model"]


@pytest.fixture
def shop(monkeypatch):
    with recorded_shop(monkeypatch) as recorded:
        yield recorded


def test_why_and_diagnose_lead_from_the_refund_and_the_streamed_answer_to_the_policy(shop):
    run = shop.runs["ORD-1"]
    values = {value["path"]: value for value in cli("why", run, "--step", 6, "--json").json["values"]}
    assert (values["$.order"]["origin"], values["$.order"]["source_path"]) == ("input", "$.order")
    assert values["$.cents"]["worked_out"] == "50% of 8000"
    assert [(operand["step"], operand["origin"]) for operand in values["$.cents"]["operands"]] == [
        (4, "data"),
        (2, "data"),
    ]
    copied = cli("why", shop.runs["ORD-2"], "--step", 6, "--json").json["values"][1]
    assert (copied["origin"], copied["step"], copied["source_path"]) == ("data", 2, "$.cents")
    outcome = cli("why", run, "--json").json
    assert [value["value"] for value in outcome["values"]] == ["4000", "ORD-1"]
    assert outcome["evidence"][0]["kind"] == "MODEL_OUTPUT"
    for words in (["--step", 6, "--value", "4,000"], ["--value", "4000"]):
        first = cli("diagnose", run, *words, "--json").json["suspects"][0]
        assert (first["step"], first["cause"], first["tested"], first["effect_step"]) == (4, "data", False, 6)
    guesses = cli("diagnose", run, "--json").json["suspects"]  # nothing in the run says that the policy is stale
    assert (4, "data") in [(guess["step"], guess["cause"]) for guess in guesses[:3]]
    assert not any(guess["shown"] for guess in guesses)
    said = cli("diagnose", run, "--value", "4000").out
    assert "Observed, and not tested" in said
    assert '"Opened items are refunded at 50%."' in said
    assert f"backtrail impact --cause {run[:12]} --value 4000" in said


def test_impact_tells_the_harmed_from_the_exposed_wherever_it_starts(shop):
    run = shop.runs["ORD-1"]
    for words in (
        [f"{run}:4"],
        [f"{run}:4", "--value", "50%"],
        [f"{run}:4", "--value", "4000"],
        [f"{run}:6", "--value", "4000"],
    ):
        exposed = cli("impact", "--from", *words, "--json").json
        assert dict(zip(shop.orders(exposed), (row["harmed"] for row in exposed), strict=True)) == {
            order: order in ("ORD-1", "ORD-3") for order in shop.runs
        }, words
    assert not any(row["harmed"] for row in cli("impact", "--from", f"{run}:4", "--value", "30", "--json").json)
    undo = list(csv.DictReader(io.StringIO(cli("impact", "--from", f"{run}:4", "--csv").out)))
    assert [(row["name"], row["state"], json.loads(row["arguments"])["cents"]) for row in undo] == [
        ("refund", "committed", 4000),
        ("refund", "committed", 6170),
    ]
    assert {row["run_id"] for row in sql("SELECT run_id FROM access_log WHERE action = 'read'")} == set(
        shop.runs.values()
    )


@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-2+3", "@x", "\t=1", " =1"])
def test_no_cell_of_the_csv_begins_a_formula(text):
    effect = dict.fromkeys(CSV_COLUMNS, text) | {"harmed": True}
    assert list(csv.reader(io.StringIO(effects_to_undo([{"effects": [effect]}]))))[1] == [f"'{text}"] * len(CSV_COLUMNS)


def test_a_changed_tool_is_named_and_can_be_run_again_with_nothing_live(shop, monkeypatch):
    run = shop.runs["ORD-1"]
    same = cli(
        "replay", run, *AGENT, "--rerun", "find_policy", "--rerun", "get_order", "--rerun", "refund", "--json"
    ).json
    assert (same["divergence"], same["missing"], same["changed_tools"]) == (None, [], [])
    shop.fix()
    unrun = cli("replay", run, *AGENT)
    assert "no divergence" in unrun.out
    assert (
        "the code of find_policy has changed, but the recorded result was used; pass --rerun find_policy" in unrun.out
    )
    rerun = cli("replay", run, *AGENT, "--rerun", "find_policy", "--json").json
    assert (rerun["divergence"]["step"], rerun["changed_tools"]) == (4, [])
    assert "[-50-]{+80+}" in rerun["divergence"]["diff"]
    assert shop.seen == []
    proposed = cli("replay", run, *AGENT, *FIX, "--json").json["proposed_effects"]
    assert proposed == [{"name": "refund", "arguments": {"order": "ORD-1", "cents": 6400, "note": NOTE}, "step": None}]
    assert {path for path, *_ in shop.seen} == {"/v1/chat/completions"}
    monkeypatch.setenv("BACKTRAIL_EFFECTS", "refund")
    assert (
        "only while the kernel bars the network"
        in cli("replay", run, *AGENT, "--rerun", "refund", "--live", "model").err
    )


def test_what_a_rerun_tool_newly_reads_is_unknown_and_what_it_newly_writes_is_proposed(shop):
    run = shop.runs["ORD-1"]
    shop.edit('"cents": cents}', '"cents": cents + 1}')
    (proposed,) = cli("replay", run, *AGENT, "--rerun", "refund", "--json").json["proposed_effects"]
    assert proposed["arguments"]["body"] == {"order": "ORD-1", "cents": 4001}
    shop.edit("WHERE topic", "WHERE year > 2025 AND topic")
    report = cli("replay", run, *AGENT, "--rerun", "find_policy", "--json").json
    assert (report["calls_unknown"], report["divergence"]["step"]) == (1, 4)
    assert "{+year > 2025 AND +}" in report["divergence"]["diff"]
    assert "--live find_policy, in place of --rerun" in cli(*GATE, "--rerun", "find_policy").out
    assert shop.seen == []


def test_a_changed_tool_that_only_another_tool_calls_is_named_and_reached():
    source = """
        @backtrail.tool
        def rate(): return 50
        @backtrail.tool
        def price(): return rate() * 2
        @backtrail.agent
        def main(): return price()
    """
    record_app(source)
    edit_app("50", "80")
    assert replay_app()["changed_tools"] == ["rate"]
    report = replay_app("--rerun", "rate")
    assert (report["outcome"], report["changed_tools"]) == (160, [])


def test_the_gate_says_which_refunds_change_and_its_signed_result_promotes_only_what_passed(shop):
    assert cli(*GATE, "--json").json | {"releases": 0} == {
        "runs": 5, "same": 5, "changed": 0, "unknown": 0, "unexpected": 0, "coverage": 1, "passed": True,
        "changes": [], "unfinished_runs": [], "unknown_runs": {}, "changed_tools": [], "releases": 0,
        "may_not_fit": [], "scores": [], "called_less": [], "assumptions": [], "options": [],
        "noise": None, "usage": None, "cost_usd": None, "stopped": False, "same_without_source": [],
    }  # fmt: skip
    shop.fix()
    for words, why in (([], "pass --rerun find_policy"), (["--rerun", "find_policy"], "--live model can answer it")):
        thin = cli(*GATE, *words)
        assert (thin.status, "5 unknown" in thin.out, why in thin.out) == (3, True, True), thin.out
    failed = cli(*GATE, *FIX, "--json", "--markdown", "gate.md", "--junit", "gate.xml", "-o", "failed.json")
    assert (failed.status, failed.json["same"], shop.orders(failed.json["changes"])) == (1, 3, ["ORD-1", "ORD-3"])
    amounts = [
        [change[side][0]["arguments"]["cents"] for side in ("before", "after")] for change in failed.json["changes"]
    ]
    assert amounts == [[4000, 6400], [6170, 9872]]
    row = next(line for line in Path("gate.md").read_text().splitlines() if "cents=6400" in line)
    assert (len(re.findall(r"(?<!\\)\|", row)), "`` refund(" in row) == (5, True)
    assert [case.get("name") for case in ElementTree.parse("gate.xml").iterfind("testcase[failure]")] == [
        shop.runs["ORD-1"],
        shop.runs["ORD-3"],
    ]
    assert cli(*GATE, *FIX, "--expect", "session = 'ORD-1'").status == 1
    passed = cli(*GATE, *FIX, "--expect", "session IN ('ORD-1', 'ORD-3')", "-o", "passed.json", "--json")
    assert (passed.status, "/refunds" in [path for path, *_ in shop.seen]) == (0, False)

    def promote(release, file):
        return cli("release", "promote", release, "--to", "canary", "--reason", "fixed", "--evidence", f"gate={file}")

    (candidate,) = passed.json["releases"]
    forged = json.loads(Path("failed.json").read_text()) | {
        "payload": json.loads(Path("passed.json").read_text())["payload"]
    }
    Path("forged.json").write_text(json.dumps(forged))
    assert "failed, so it is no evidence" in promote(candidate, "failed.json").err
    assert "was altered" in promote(candidate, "forged.json").err
    assert "is for release" in promote(shop.runs["ORD-1"], "passed.json").err
    assert promote(candidate, "passed.json").status == 0


def test_the_gate_sees_a_side_effect_that_is_left_out_or_reordered_and_not_a_read_that_moved():
    record_app("""
        @backtrail.tool
        def read(name): return name
        @backtrail.tool(effect=True)
        def send(name): pass
        @backtrail.agent
        def main():
            read("a"); read("b"); send("x"); send("y")
            return "done"
    """)
    original = Path("app.py").read_text()
    for old, new, shown in (
        ('read("a"); read("b")', 'read("b")', "1 the same"),
        ('; send("y")', "", "send(name='y')  nothing"),
        ('send("x"); send("y")', 'send("y"); send("x")', "1 changed"),
        ('"done"', '"finished"', "ended with done  ends with finished"),
        ('send("y")', 'send("y"); open("new.txt", "w")', "write to new.txt"),
    ):
        Path("app.py").write_text(original.replace(old, new))
        assert shown in cli("gate", "--where", "true", "--agent", "app:main").out


_PROGRAM = """
    import sys
    @backtrail.tool(effect=True)
    def send(name): pass
    def main():
        send(sys.argv[-1])
        return "done"
"""


@pytest.mark.parametrize("is_a_program", [False, True])
def test_a_fix_that_crashes_is_no_expected_change(is_a_program):
    if is_a_program:
        write_app(_PROGRAM)
        shell("record", "--", sys.executable, "app.py")
    else:
        record_app(_PROGRAM.replace("def main", "@backtrail.agent\n    def main").replace("sys.argv[-1]", "'x'"))
    edit_app('return "done"', "return misspelt")

    def gate(*options):
        code = ["--", sys.executable, "app.py"] if is_a_program else ["--agent", "app:main"]
        return cli("gate", "--where", "true", "--expect", "true", "--ignore-outcome", *options, *code)

    crashed = gate("--expect-error", "KeyError")
    assert (crashed.status, "raises NameError: name 'misspelt'" in crashed.out) == (1, True), crashed.out
    assert gate("--expect-error", "NameError").status == 0


def test_one_command_replays_programs_that_each_had_their_own_arguments(replay_incident):
    write_app(_PROGRAM)
    for name in ("ann", "bob"):
        shell("record", "--", sys.executable, "-X", "utf8", "app.py", "--to", name)
    assert cli("gate", "--where", "true", "--json", "--", sys.executable, "app.py").json["same"] == 2
    assert replay_program()["status"] == "FULL_REPLAY"
    cli("export", "latest", "-o", "incident.btb")
    assert replay_incident.what_if("incident.btb", f"{sys.executable} app.py").effect("send").arguments == {
        "name": "bob"
    }
    (other,) = replay_incident.what_if("incident.btb", [sys.executable, "app.py", "cy"]).proposed
    assert other.arguments == {"name": "cy"}


@pytest.mark.parametrize(
    "start", ["a.py", "-u a.py", "-W ignore -Xutf8 a.py", "-m a", "-um a", "-ma", "-c pass", "-Wmodule -B a.py", "-"]
)
def test_a_programs_arguments_are_told_from_pythons_own(start):
    assert program_arguments([*start.split(), "-m", "x", "-W"]) == ["-m", "x", "-W"]


def test_expected_runs_can_be_named_by_the_ids_that_impact_prints(shop):
    shop.fix()
    first, second = shop.runs["ORD-1"][:12], shop.runs["ORD-3"][:12]
    assert cli(*GATE, *FIX, "--expect", f"{first}, {second}").status == 0
    assert "no run matches" in cli(*GATE, *FIX, "--expect", "0123456789ab").err
    missed = shell(*GATE, *FIX, "--expect", f"run_id = '{first}'")
    assert (missed.status, "covers none of these runs" in missed.err) == (1, True)
    assert "cents=6400" in missed.out


def test_harm_names_the_question_where_another_one_got_the_same_answer():
    record_app(
        """
        countries = iter(["DE", "FR"])
        @backtrail.tool
        def country(): return next(countries)
        @backtrail.tool
        def rate(country): return {"cents": 1937}
        @backtrail.tool(effect=True)
        def charge(cents): pass
        @backtrail.agent
        def main(): charge(rate(country())["cents"])
        """,
        runs=2,
    )
    rows = cli("impact", "--from", "latest:2", "--value", "1937", "--json").json
    assert sorted(effect["because"] for row in rows for effect in row["effects"]) == [
        "cents 1937 came from rate",
        'cents 1937 came from rate, though rate was asked {"country":"DE"}',
    ]


def test_an_incidents_test_fails_on_the_old_code_and_passes_on_the_fix(shop):
    cli("export", shop.runs["ORD-1"], "-o", "incident.btb")
    Path("test_refund.py").write_text("""
def test_refund(replay_incident):
    run = replay_incident.what_if("incident.btb", "desk:support", rerun="find_policy", live="model")
    assert run.effect("refund").arguments["cents"] == 6400
""")
    before = python("-m", "pytest", "-q", check=False)
    assert (before.status, "assert 4000 == 6400" in before.out) == (1, True)
    shop.fix()
    assert "1 passed" in python("-m", "pytest", "-q").out


def test_the_demo_tells_the_story_in_one_screen():
    said = shell("demo").out
    assert len(said.splitlines()) <= 36
    for part in (
        "Most likely: step 4",
        "3 acted on it",
        "3 changed (3 as expected), 9 the same",
        "it fails: 5240",
        "it passes",
    ):
        assert part in said
    gate = re.search(r"\$ backtrail (gate .*\\\n.*)", said)[1].replace("\\\n", "")
    assert cli(*shlex.split(gate)).status == 0


def test_the_example_workflows_command_runs(shop):
    steps = yaml.safe_load((ROOT / "examples/gate.yml").read_text())["jobs"]["gate"]["steps"]
    command = next(step["run"] for step in steps if "backtrail gate" in step.get("run", ""))
    assert cli(*shlex.split(command.replace("support:support", "desk:support"))[1:]).status == 0
    assert "5 the same" in Path("gate.md").read_text()
