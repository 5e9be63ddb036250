"""What a release stored of each kind of call, and its sessions, scores, gates, words and source, all still serve."""

import json
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import backtrail
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from tests.golden.comparing import as_then, assert_views_answer_as_then, replay_as_then
from tests.golden.home import unpack_home
from tests.golden.shop_home import AGENTS, BOUNDARIES, lay_out_shop
from tests.support import cli, shell

HOMES = sorted((Path(__file__).parent / "golden" / "shop_homes").iterdir())


@pytest.fixture(params=HOMES, ids=lambda path: path.name)
def answers(request, tmp_path, monkeypatch):
    """The servers, files and databases that the runs used are gone."""
    unpacked = unpack_home(request.param, tmp_path, lay_out_shop)
    for name, value in unpacked["variables"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    if request.param.name == "2.0.0":
        forget_the_cost_of(unpacked["runs"]["lowered"], unpacked)
    return json.loads(
        json.dumps(unpacked).replace(hex(2**70), str(2**70))
    )  # 2.0.0 showed a large integer in hexadecimal


def forget_the_cost_of(run_id, answers):
    """2.0.0 priced a call from part of its usage. The rest was in the response, which a lowered run no longer has."""
    listings = [asked["json"] for asked in answers["commands"] if asked["words"][0] == "runs"]
    for rows in (*answers["views"].values(), *listings):
        for row in rows:
            if "cost_usd" in row and run_id in row.get("run_ids", [row.get("run_id")]):
                row["cost_usd"] = None


def assert_commands_answer_as_then(commands):
    for asked in commands:
        done = cli(*asked["words"], "--json")
        assert (done.status, as_then(done.json, asked["json"])) == (asked["status"], asked["json"]), asked["words"]


def searches(answers):
    return [asked for asked in answers["commands"] if asked["words"][0] == "search"]


def test_its_views_and_word_index_answer_as_they_did_before_and_after_a_rebuild(answers):
    assert_views_answer_as_then(answers["views"])
    assert cli("rebuild").status == 0
    assert_views_answer_as_then(answers["views"])
    assert_commands_answer_as_then(searches(answers))


def test_its_runs_verify_and_are_listed_shown_and_found_as_they_were(answers):
    assert_commands_answer_as_then(answers["commands"])


@pytest.mark.parametrize(
    "run", [*BOUNDARIES, "refund", "encrypted", "lowered", "script", "team:crashed", "anthropic", "atif"]
)
def test_each_kind_of_call_replays_as_it_did(answers, run):
    asked = answers["replays"][run]
    done = shell("--json", *asked["words"])
    now, then = replay_as_then(done.json, asked["json"])
    assert (done.status, now) == (asked["status"], then), done.err
    assert "ran for real" not in done.err


def test_a_gate_finds_the_change_that_it_found_then(answers):
    asked = answers["gate"]
    done = shell("--json", *asked["words"])
    then = {name: value for name, value in asked["json"].items() if name not in ("release", "releases", "gate")}
    assert (done.status, as_then(done.json, then)) == (asked["status"], then), done.err


def test_its_scores_keep_their_comments_and_steps(answers):
    question, refund = backtrail.Client().session("chat-1")
    assert [(score["name"], score["value"], score["comment"]) for score in refund.scores] == [
        ("thumbs", 0, "too generous")
    ]
    assert [(score["value"], score["step"]) for score in question.scores] == [(0.5, 2)]


def test_its_stored_gates_and_replays_open_and_its_signed_gates_still_decide_a_promotion(answers):
    console = TestClient(make_app(open_deployment()), base_url="http://localhost")
    gates = sorted(Path(".backtrail/blobs/default/gate").glob("*/*"))
    assert len(gates) == 2
    for folder in gates:
        page = console.get(f"/gates/default/gate:{folder.parent.name}:{folder.name}").raise_for_status().text
        assert {"1250", "625"} <= set(re.findall(r"\d+", page))
    stored = [console.get(f"/api/replays/default/{row['replay_id']}").json() for row in answers["views"]["replays"]]
    assert sorted(report["status"] for report in stored) == ["COUNTERFACTUAL_REPLAY"] * 5 + ["FULL_REPLAY"]
    promote = ("release", "promote", "chat-2", "--to", "canary", "--reason", "gated", "--evidence")
    assert cli(*promote, "gate=failed-gate.json").status != 0
    assert cli(*promote, "gate=passed-gate.json").status == 0


def test_its_stored_source_comes_back(answers):
    for name in ("chat.py", "system.md"):
        Path(name).unlink()
    assert cli("release", "checkout", answers["runs"]["refund"], "then").status == 0
    for name in ("chat.py", "system.md"):
        assert Path("then", name).read_bytes() == (AGENTS / name).read_bytes()


def test_its_hold_and_its_subjects_still_govern_erasure(answers):
    runs = answers["runs"]
    cli("erase", "--subject", "mia@example.com")
    erased = {row["run_id"] for row in cli("sql", "SELECT run_id FROM runs WHERE erased", "--json").json}
    assert erased == {runs["refund"]}
    assert [hit["run_id"] for hit in cli("search", "ORD-1007", "--json").json] == [runs["question"]]
