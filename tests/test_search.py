"""Sessions, labels, filters, scores, cost and search."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import backtrail
from backtrail import Client
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from backtrail.errors import InputError
from backtrail.evidence.contents import leaves, texts_in
from backtrail.queries.moments import read_period
from tests.golden.home import unpack_home
from tests.replaying import record_app, write_app
from tests.search_contract import *  # noqa: F403
from tests.support import ROOT, cli, python, shell, sql

FRIDAY = datetime(2026, 12, 25, 15, 30, tzinfo=UTC)


@pytest.fixture
def settle():
    def at_once(condition):
        assert condition()

    return at_once


def test_an_address_or_a_reservation_finds_its_conversations_among_the_airline_runs(airline, data):
    conversations = json.loads((data / "trajectories/tau-bench/gpt-4o-airline.json").read_text())
    client = Client()
    for term in ("mia.li3818@example.com", "BOH180", "mia_li_3668"):
        holders = {at for at, each in enumerate(conversations) if term in json.dumps(each["traj"][1:])}
        assert holders
        hits = cli("search", term.swapcase(), "--json").json
        assert {client.run(hit["run_id"]).task["task"]["index"] for hit in hits} == holders
        assert all(term in hit["snippet"] for hit in hits)


@pytest.mark.parametrize(
    ("typed", "first", "last"),
    [
        ("2026-12-01", "2026-12-01 00:00", "2026-12-01 23:59"),
        (" 1  DEC ", "2026-12-01 00:00", "2026-12-01 23:59"),
        ("December 1, 2026", "2026-12-01 00:00", "2026-12-01 23:59"),
        ("13/12/2026", "2026-12-13 00:00", "2026-12-13 23:59"),
        ("30 Dec", "2025-12-30 00:00", "2025-12-30 23:59"),
        ("2026-12-01T14:30+02:00", "2026-12-01 12:30", "2026-12-01 12:30"),
        ("Yesterday", "2026-12-24 00:00", "2026-12-24 23:59"),
        ("tuesday 9:15", "2026-12-22 09:15", "2026-12-22 09:15"),
        ("3d", "2026-12-22 15:30", "2026-12-22 15:30"),
        ("2 hours ago", "2026-12-25 13:30", "2026-12-25 13:30"),
    ],
)
def test_a_time_is_read_as_people_type_it(typed, first, last):
    assert [f"{moment.astimezone(UTC):%Y-%m-%d %H:%M}" for moment in read_period(typed, FRIDAY)] == [first, last]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("01/02/2026", "the day or the month may come first"),
        ("7", "no time"),
        ("soon", "no time"),
        ("2026-02-30", "no"),
    ],
)
def test_a_time_that_is_ambiguous_or_none_is_refused_with_the_cause(typed, cause):
    with pytest.raises(InputError, match=cause):
        read_period(typed, FRIDAY)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["runs", "--subject", " "], "`subject` is empty"),
        (["runs", "--score", "thumbs<bad"], "a name, a comparison and a number"),
        (["runs", "--since", "today", "--until", "3d"], "no time is both"),
        (["search", "?!"], "a letter or a digit"),
        (["show", "--session", "nobody"], "no run is in the session"),
    ],
)
def test_a_filter_that_means_nothing_is_refused(words, cause):
    done = cli(*words)
    assert (done.status, cause in done.err) == (2, True), done.err


def test_going_past_a_limit_on_labels_costs_only_labels():
    write_app("""
        @backtrail.agent(session=lambda: 1 / 0, labels={"password": "hunter22", "long": "x" * 9000, "n" * 65: 1})
        def main():
            backtrail.label(**{f"name{n}": n for n in range(100)})
            return "done"
    """)
    done = python("app.py")
    assert (done.out, "some labels are left out" in done.err) == ('"done"\n', True)
    (run,) = cli("runs", "--json").json
    assert (run["state"], run["ending"], run["session"], len(run["labels"])) == ("sealed", "returned", "", 64)
    assert (len(run["labels"]["long"]), run["labels"]["password"][:9]) == (256, "[REDACTED")


def test_a_recorded_program_and_a_langgraph_thread_give_sessions():
    shell("record", "--session", "night", "--label", "job = sync", "--", "python", "-c", "pass")
    record_app("""
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, StateGraph

        graph = StateGraph(dict).add_node("echo", lambda state: state).add_edge(START, "echo").compile(checkpointer=InMemorySaver())

        @backtrail.agent
        def main():
            return graph.invoke({"said": "hello"}, {"configurable": {"thread_id": "thread-7"}})
    """)
    listed = [(run["session"], run["labels"]) for run in cli("runs", "--json").json]
    assert listed == [("thread-7", {}), ("night", {"job": "sync"})]


def test_imports_keep_sessions_users_and_rewards(data):
    attributes = [{"key": key, "value": {"stringValue": v}} for key, v in (("session.id", "s-9"), ("user.id", "Ada"))]
    span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "name": "agent", "attributes": attributes}
    Path("trace.json").write_text(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}))
    conversations = json.loads((data / "trajectories/tau-bench/gpt-4o-airline.json").read_text())[:12]
    Path("airline.json").write_text(json.dumps(conversations))
    assert cli("import", "trace.json", "airline.json").status == 0
    assert [run["session"] for run in cli("runs", "--subject", "ada", "--json").json] == ["s-9"]
    rewards = [row["value"] for row in sql("SELECT value FROM scores WHERE name = 'reward' ORDER BY value")]
    assert rewards == sorted(each["reward"] for each in conversations)


@pytest.mark.parametrize("release", ["1.0.0", "2.0.0"])
def test_the_home_of_an_earlier_release_is_searched_as_it_is(release):
    unpack_home(ROOT / "tests/golden/homes" / release, Path.cwd())
    assert "librarian" in {hit["agent"] for hit in cli("search", "kites", "--json").json}


def test_a_rebuild_prices_stored_runs(desk, monkeypatch):
    query = f"SELECT cost_usd FROM runs WHERE run_id = '{desk['other']}'"
    assert sql(query) == [{"cost_usd": None}]
    monkeypatch.setenv("BACKTRAIL_PRICES", '[{"model": "our-*", "input": 1, "output": 5}]')
    assert cli("rebuild").status == 0
    assert sql(query) == [{"cost_usd": 0.002}]


def test_each_role_sees_only_its_own_part(desk):
    tokens = {}
    for role, tenant in (("metadata", "default"), ("payloads", "default"), ("scores", "default"), ("scores", "b")):
        made = cli("keys", "token", f"{role}-{tenant}", "--role", role, "--tenant", tenant, "--json").json
        tokens[role, tenant] = {"Authorization": f"Bearer {made['token']}"}
        with Path("backtrail.toml").open("a") as settings:
            settings.write("[[tokens]]\n" + "".join(f"{name} = {json.dumps(v)}\n" for name, v in made["entry"].items()))
    console = TestClient(make_app(open_deployment()), base_url="http://localhost")
    route, score = f"/api/runs/default/{desk['hello']}/scores", {"name": "tone", "value": 1, "comment": "warm"}
    assert [console.post(route, json=score, headers=token).status_code for token in tokens.values()] == [
        403,
        403,
        201,
        404,
    ]
    metadata, payloads = tokens["metadata", "default"], tokens["payloads", "default"]
    assert [(s["author"], s["comment"]) for s in console.get(route, headers=metadata).json()][1] == (
        "scores-default",
        None,
    )
    assert console.get(route, headers=payloads).json()[1]["comment"] == "warm"
    assert console.get("/api/search?words=kettle", headers=metadata).status_code == 403
    assert [hit["run_id"] for hit in console.get("/api/search?words=kettle", headers=payloads).json()] == [
        desk["hello"]
    ]
    assert ["kettle" in console.get("/runs", headers=token).text for token in (metadata, payloads)] == [False, True]
    logged = sql("SELECT DISTINCT action FROM access_log WHERE actor = 'payloads-default' ORDER BY action")
    assert [row["action"] for row in logged] == ["list", "read", "search"]


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner) | inner.map(json.dumps)))
def test_the_index_is_given_every_text_that_a_search_can_find(value):
    assert texts_in([value]) - {""} == {str(text) for _, text in leaves(value, with_keys=True)} - {""}


def test_a_session_function_may_name_its_parameters_otherwise_than_the_agent():
    @backtrail.agent(session=lambda first, _: first)
    def desk(thread, text):
        return text

    desk(text="Hello", thread="t-1")
    assert [run["session"] for run in cli("runs", "--json").json] == ["t-1"]


def test_a_phrase_may_keep_its_quotation_marks():
    with backtrail.run("Send it to the Harbour Expo Hall") as run:
        pass
    assert [each["run_id"] for each in cli("search", '"Expo Hall"', "--json").json] == [run.id]
