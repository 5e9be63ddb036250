"""200 real conversations, through the real OpenAI SDK."""

import json
import subprocess
import sys

import pytest

from backtrail.deployment import open_deployment
from tests.support import cli, shell, sql

pytestmark = pytest.mark.xdist_group("airline")
TOTALS = (
    "SELECT count() AS runs, sum(model_calls) AS models, sum(tool_calls) AS tools, sum(violations) AS bad FROM runs"
)


def test_every_conversation_is_sealed_signed_and_free_of_findings(airline):
    deployment = open_deployment()
    runs = [deployment.reader.verify(key) for key in deployment.reader.keys()]
    assert {run.evidence.key.run_id for run in runs} == set(airline.outcomes)
    assert len(runs) == 200
    assert all(run.state == "sealed" and run.intact and run.signed and run.complete for run in runs)
    assert [finding for run in runs for finding in run.findings] == []
    redacted = {
        ref["name"] for run in runs for event in run.graph.events for ref in event.refs.values() if ref["redacted"]
    }
    assert redacted == {"http"}  # the Authorization header, and nothing of any conversation


def test_the_bundles_are_small(airline):
    assert sum(path.stat().st_size for path in (airline.home / "blobs").rglob("*.bundle")) <= 3_000_000


def test_each_replays_to_the_same_outcome_with_nothing_live(airline):
    ledger = airline.ledger.read_text()
    done = cli("replay", "--where", "true", "--agent", "airline_agent:support", "--json")
    assert (done.status, done.json["same"], done.json["coverage"]) == (0, 200, 1)
    assert all(replay["outcome"] == airline.outcomes[replay["run_id"]] for replay in done.json["replays"])
    assert airline.ledger.read_text() == ledger
    assert ledger.count("\n") == 2454 + 1164 + 1490
    assert sql("SELECT status, count() AS n FROM replays GROUP BY status") == [{"status": "FULL_REPLAY", "n": 200}]


def test_one_word_changed_at_the_end_of_the_policy_is_shown(airline):
    assert cli("replay", "latest", "--agent", "airline_agent:support", "--json").json["release_changes"] == []
    done = cli("replay", "latest", "--agent", "airline_changed:last_word_changed")
    assert done.status == 1
    assert "{+zeppelin+}" in done.out
    assert "$.messages[0].content" in done.out
    assert "at step 2" in done.out
    assert "airline.py:" in done.out
    assert "COUNTERFACTUAL_OUTCOME_UNKNOWN" in done.out


def test_asking_before_each_cancellation_diverges_on_exactly_the_runs_that_cancel(airline):
    cancels = "SELECT run_id FROM model_calls WHERE has(tool_calls, 'cancel_reservation')"
    cancelling = {row["run_id"] for row in sql(cancels)}
    done = cli("replay", "--where", "true", "--agent", "airline_changed:asks_before_cancelling", "--json")
    (group,) = done.json["groups"]
    assert set(group["runs"]) == cancelling
    assert len(cancelling) > 5
    assert "ask_customer" in group["divergence"]["message"]
    assert (done.status, done.json["same"], done.json["unknown"]) == (1, 200 - len(cancelling), 0)
    (quality,) = sql("SELECT max(counterfactual_coverage) AS coverage FROM replay_quality")
    assert quality["coverage"] == done.json["coverage"] == (200 - len(cancelling)) / 200


def test_sql_gives_the_same_answers_after_a_rebuild(airline):
    assert sql(TOTALS) == [{"runs": 200, "models": 2454, "tools": 1164 + 1490, "bad": 0}]
    assert cli("replay", "latest").status == 0
    views = ("runs", "events", "edges", "findings", "replays", "replay_quality")
    before = {view: sorted(map(json.dumps, sql(f"SELECT * FROM {view}"))) for view in views}
    assert cli("rebuild", "--json").json["runs"] == 200
    assert {view: sorted(map(json.dumps, sql(f"SELECT * FROM {view}"))) for view in views} == before


def test_two_commands_at_once_both_work(airline):
    command = [sys.executable, "-m", "backtrail", "sql", TOTALS, "--json"]
    together = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert shell("rebuild").status == 0
    assert [json.loads(process.communicate()[0])[0]["runs"] for process in together] == [200, 200]


def test_each_tool_call_is_traced_to_the_output_that_asked_for_it(airline):
    joined = """SELECT s.kind AS source, e.kind AS edge, t.kind AS target, count() AS n FROM edges AS e
                JOIN events AS s ON s.run_id = e.run_id AND s.event_id = e.source
                JOIN events AS t ON t.run_id = e.run_id AND t.event_id = e.target WHERE inferred GROUP BY ALL"""
    counts = {(row["source"], row["edge"], row["target"]): row["n"] for row in sql(joined)}
    assert counts["TOOL_ACTION", "CAUSED", "MODEL_OUTPUT"] == 1164
    # Every result was sent to the model, but for the last of each conversation.
    sent = counts["MODEL_OUTPUT", "DERIVED_FROM", "OBSERVATION"] + counts["MODEL_OUTPUT", "DERIVED_FROM", "SIDE_EFFECT"]
    assert sent == 1164 + 1490 - 200
