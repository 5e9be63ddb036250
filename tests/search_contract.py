"""Finding a run works alike on both deployments. The module that imports these tests gives the fixture `settle`."""

import json
import re
import subprocess
import sys
import threading

import pytest
from fastapi.testclient import TestClient

import backtrail
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from backtrail.queries.filters import RunFilter, Selection
from backtrail.stream_processors import word_index
from backtrail.stream_processors.policy import word_hasher_of
from tests.support import AGENTS, ROOT, cli, eventually, http_server, python, sql

COST = (1000 * 2.5 + 200 * 10) / 1e6  # of one call to gpt-4o, at its listed price


def answer(handler, body):
    model = json.loads(body)["model"]
    if model == "overloaded":
        return handler.reply({"error": {"message": "try later"}}, 503)
    frames = [
        {"model": model, "choices": [{"delta": {"content": piece}}]} for piece in ("Your vou", "cher is V-", "77")
    ]
    frames.append({"model": model, "choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 200}})
    return handler.stream([b"data: %s\n\n" % json.dumps(frame).encode() for frame in frames] + [b"data: [DONE]\n\n"])


@pytest.fixture
def desk(settle, monkeypatch):
    """The help desk's runs, by a name for each."""
    with http_server(answer) as (url, _):
        monkeypatch.setenv("MODEL_URL", url)
        runs = python(AGENTS / "help_desk.py").json
    settle(lambda: len(sql("SELECT 1 FROM runs WHERE state = 'sealed'")) == 4 and sql("SELECT 1 FROM scores"))
    return runs


def found(desk, *words):
    names = {run_id: name for name, run_id in desk.items()}
    return [names[row["run_id"]] for row in cli(*words, "--json").json]


def test_filters_and_search_find_the_runs_however_they_are_typed(desk, monkeypatch):
    everything = ["refused", "other", "refund", "hello"]
    filters = {
        ("--session", " CHAT-1 "): ["refund", "hello"],
        ("--subject", " mia.li@EXAMPLE.com"): ["refund", "hello"],
        ("--subject", "li@example.com"): [],
        ("--label", "Customer = ACME.test"): ["refused", "other"],
        ("--label", "escalated", "--label", "channel=web"): ["refund"],
        ("--label", "channel=x' OR 1=1 --"): [],
        ("--score", "Thumbs >= 1"): ["hello"],
        ("--score", "thumbs<1"): [],
        ("--agent", "TURN", "--release", "Desk-1", "--since", "yesterday", "--until", "today"): everything,
        ("--until", "3d"): [],
    }
    assert {words: found(desk, "runs", *words) for words in filters} == filters
    searches = {
        ("ord-1007",): ["refund"],
        ("MIA_LI_3668",): ["refused"],
        ("mia.li@example.com",): ["refund", "hello"],
        ("where is my", "kettle"): ["hello"],
        ("my is where",): [],
        ("voucher is V-77", "--session", "chat-1"): ["refund", "hello"],  # it came in three pieces
        ("привет",): ["other"],
        ("東京", "STRASSE"): ["other", "refund"],
        ("ledger is closed",): ["refund"],
    }
    assert {words: found(desk, "search", *words) for words in searches} == searches
    (hit,) = cli("search", "ledger is closed", "--json").json
    assert (hit["step"], hit["snippet"]) == (2, "…ermissionError: the ledger is closed")
    assert "Please refund it" in cli("runs").out
    monkeypatch.setenv("BACKTRAIL_SEARCH_INDEX", "false")
    assert {words: found(desk, "search", *words) for words in searches} == searches
    monkeypatch.setenv("BACKTRAIL_TENANT", "another")
    assert found(desk, "search", "kettle") == found(desk, "runs", "--session", "chat-1") == []


def test_a_list_knows_what_the_latest_audit_found(settle, module):
    source = """
        @backtrail.tool(effect=True, operation="refund-1")
        def refund(): pass
        for _ in range(2):
            with backtrail.run("refund") as run: refund()
            print(run.id)
    """
    first, second = python(module(source)).out.split()
    settle(lambda: len(sql("SELECT 1 FROM runs WHERE state = 'sealed'")) == 2)

    def listed(code):
        return [(run["run_id"], run["violations"]) for run in cli("runs", "--code", code, "--json").json]

    assert listed("violation") == []
    cli("audit", "--across-runs")
    settle(lambda: listed("duplicate commit") == listed("violation") == [(second, 1)])
    assert "DUPLICATE_COMMIT" in cli("runs", "--json").json[0]["codes"]
    cli("erase", first)
    cli("audit", "--across-runs")
    settle(lambda: listed("DUPLICATE_COMMIT") == [])


def test_a_session_is_shown_replayed_and_priced_and_the_recipes_answer(desk, settle):
    turns = [desk["hello"], desk["refund"]]
    assert [turn["run_id"] for turn in cli("show", "--session", "chat-1", "--json").json] == turns
    replayed = cli("replay", "--session", "Chat-1", "--agent", "help_desk:turn", "--json").json["replays"]
    assert [(each["run_id"], each["status"]) for each in replayed] == [(turn, "FULL_REPLAY") for turn in turns]
    assert sql("SELECT session, run_ids, cost_usd FROM sessions ORDER BY session") == [
        {"session": "chat-1", "run_ids": turns, "cost_usd": pytest.approx(2 * COST)},
        {"session": "chat-2", "run_ids": [desk["other"]], "cost_usd": None},
        {"session": "chat-3", "run_ids": [desk["refused"]], "cost_usd": 0},
    ]
    cli("score", desk["refund"][:10], "thumbs", "down")
    settle(lambda: len(sql("SELECT 1 FROM scores")) == 2)
    recipes = dict(re.findall(r"([^\n]+):\n\n```sql\n(.*?)```", (ROOT / "docs/sql.md").read_text(), re.DOTALL))
    assert sql(recipes["Dollars by customer and release"]) == [
        {"customer": "Example.com", "release_name": "desk-1", "runs": 2, "usd": 2 * COST, "unpriced": 0},
        {"customer": "acme.test", "release_name": "desk-1", "runs": 2, "usd": 0, "unpriced": 1},
    ]
    by_tool = {row["name"]: row for row in sql(recipes["Latency and failures by tool"])}
    assert {name: (row["calls"], row["failed"]) for name, row in by_tool.items()} == {
        "find_order": (4, 0),
        "refund": (1, 1),
    }
    assert all(row["p95_ms"] >= 0 for row in by_tool.values())
    rates = {row["model"]: row["error_rate"] for row in sql(recipes["Error rate by model"])}
    assert rates == {"gpt-4o": 0, "our-own": 0, "overloaded": 1}
    assert [row["run_id"] for row in sql(recipes["Runs with a thumbs-down"])] == [desk["refund"]]

    client = backtrail.Client(purpose="a notebook")
    assert [row["run_id"] for row in client.runs(labels={"escalated": True}, score="thumbs<1")] == [desk["refund"]]
    assert [hit["run_id"] for hit in client.search("kettle")] == [desk["hello"]]
    run = client.session("chat-1")[1]
    assert [(step["name"], step["ending"]) for step in run.steps] == [
        ("find_order", "returned"),
        ("refund", "raised"),
        ("gpt-4o", "returned"),
    ]
    assert (run.task["order"], run.steps[2]["result"]["text"]) == ("ORD-1007", "Your voucher is V-77")
    assert client.sql("SELECT count() AS n FROM model_calls") == [{"n": 4}]
    logged = "SELECT DISTINCT action FROM access_log WHERE purpose = 'a notebook' ORDER BY action"
    settle(lambda: sql(logged) == [{"action": "read"}, {"action": "search"}])


def indexed(run_id):
    deployment = open_deployment()
    if deployment.settings.kafka:
        return bool(sql(f"SELECT 1 FROM word_rows WHERE run_id = '{run_id}' AND notEmpty(words)"))
    with deployment._index() as index:
        return bool(index.execute("SELECT 1 FROM words WHERE run_id = ? AND length(hashes)", (run_id,)).fetchone())


def test_an_index_made_under_earlier_word_rules_hides_no_run_and_a_rebuild_replaces_it(desk, monkeypatch):
    def runs_read_for(word):
        deployment = open_deployment()
        words = word_hasher_of(deployment.settings).hashed("default", [word])
        return len(deployment.runs(Selection("default", RunFilter(), words=words), 9))

    with monkeypatch.context() as earlier_rules:
        earlier_rules.setattr(word_index, "RULES_VERSION", word_index.RULES_VERSION - 1)
        earlier_rules.setattr(word_index, "words_of", lambda _: {b"other"})
        assert cli("rebuild", "--from-archive").status == 0
    assert (runs_read_for(b"kettle"), found(desk, "search", "kettle")) == (4, ["hello"])
    assert cli("rebuild", "--from-archive").status == 0
    assert (runs_read_for(b"kettle"), found(desk, "search", "kettle")) == (1, ["hello"])


def test_scores_survive_a_rebuild_and_go_with_their_run(desk, settle, monkeypatch):
    run_id, seal = desk["refund"], cli("verify", desk["refund"], "--json").json["manifest"]
    cli("score", run_id, "thumbs", "1")
    cli("score", run_id, "Thumbs", "0", "--comment", "the wrong amount")
    console = TestClient(make_app(open_deployment()), base_url="http://localhost")
    route = f"/api/runs/default/{run_id}/scores"
    assert console.post(route, json={"name": "judge", "value": 0.25, "step": 2}).status_code == 201
    assert console.post(route, json={"name": "judge", "value": 1, "step": 9}).status_code == 400
    assert console.post(route, data={"name": "judge", "value": "1"}).status_code == 415
    console.app.state.intake.spool.release()
    cli("runs")  # which sends on what the console has spooled
    query = f"SELECT name, value, step FROM scores WHERE run_id = '{run_id}' ORDER BY name"
    scores = [{"name": "Thumbs", "value": 0, "step": None}, {"name": "judge", "value": 0.25, "step": 2}]
    settle(lambda: sql(query) == scores)
    assert [score["comment"] for score in console.get(route).json()] == ["the wrong amount", None]
    assert cli("verify", run_id, "--json").json["manifest"] == seal
    assert cli("rebuild", "--from-archive").status == 0
    assert (sql(query), indexed(run_id), found(desk, "search", "ORD-1007")) == (scores, True, ["refund"])

    assert cli("erase", run_id).status == 0
    for rebuilding in (["runs"], ["rebuild"], ["rebuild", "--from-archive"]):
        assert cli(*rebuilding).status == 0
        assert (sql(query), indexed(run_id), found(desk, "search", "ORD-1007")) == ([], False, [])
        assert found(desk, "runs", "--label", "escalated") == found(desk, "runs", "--score", "judge") == []
        assert not sql("SELECT 1 FROM record_rows WHERE body LIKE '%judge%' OR body LIKE '%Thumbs%'")
        assert not sql("SELECT 1 FROM event_rows WHERE body LIKE '%escalated%'")
        assert not sql("SELECT 1 FROM run_rows WHERE mapContains(labels, 'escalated')")
    assert cli("score", run_id, "thumbs", "1").status == 3

    cli("hold", desk["other"])
    monkeypatch.setenv("BACKTRAIL_RETENTION", '[{"after_days": 0, "tier": 0}]')
    assert cli("retain").status == 0
    assert (found(desk, "search", "kettle"), found(desk, "search", "привет")) == ([], ["other"])
    assert found(desk, "runs", "--score", "thumbs") == ["hello"]


def test_an_open_run_shows_its_call_in_flight_and_so_does_one_that_crashed(settle, monkeypatch):
    asked, may_answer = threading.Event(), threading.Event()
    with http_server(lambda *_: (asked.set(), may_answer.wait(60))) as (url, _):
        monkeypatch.setenv("MODEL_URL", url)
        with subprocess.Popen([sys.executable, AGENTS / "help_desk.py", "hang"], stdout=subprocess.PIPE) as agent:
            run_id = agent.stdout.readline().decode().strip()
            assert asked.wait(60)
            shown = eventually(lambda: (out := cli("show", run_id).out) and "Still there?" in out and out, 60)
            console = TestClient(make_app(open_deployment()), base_url="http://localhost")
            described = console.get(f"/api/runs/default/{run_id}").json()
            agent.kill()
        may_answer.set()
    assert "open, unsigned" in shown
    assert (described["state"], described["signed"]) == ("open", False)
    assert described["events"][-1]["kind"] == "MODEL_REQUEST"
    assert re.search(r"MODEL_REQUEST slow.*Still there\?", cli("show", run_id).out)
