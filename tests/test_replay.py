"""The modes and statuses of replay."""

import json

import pytest

from tests.replaying import assert_replays_in_full, record_app
from tests.support import cli, http_server, python, shell, sql

AGENT = """
    import dataclasses, os, itertools, httpx2
    counter = itertools.count()

    @dataclasses.dataclass
    class Order:
        cents: int

    class Declined(Exception):
        pass

    @backtrail.tool
    def next_number(): return next(counter)
    @backtrail.tool
    def nothing(): open("touched", "w")
    @backtrail.tool
    def decline(): raise Declined("no funds")
    @backtrail.tool
    def pages(): yield from "ab"
    @backtrail.tool
    def get_order(order_id): return Order(int(httpx2.get(os.environ["URL"] + "/price").text))
    @backtrail.tool(effect=True)
    def refund(cents): return httpx2.post(os.environ["URL"] + "/refund").status_code
    @backtrail.tool
    def sneaky(): return refund(1)

    def fake_refund(cents): return f"pretended {cents}"

    @backtrail.policy(alternatives=["refund", "escalate"])
    def route(cents): return "refund" if cents < int(os.environ.get("LIMIT", 1000)) else "escalate"

    def ask(text):
        body = {"model": "m-2026-01-01", "messages": [{"role": "user", "content": text}]}
        return httpx2.post(os.environ["URL"] + "/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    @backtrail.agent
    def basics():
        try:
            decline()
        except Declined as error:
            return [next_number(), next_number(), next_number(), nothing(), str(error), list(pages())]

    @backtrail.agent
    def support(order_id):
        order = get_order(order_id)
        assert isinstance(order, Order)
        plan = ask(os.environ.get("PROMPT", "Plan it."))
        done = refund(order.cents) if route(order.cents) == "refund" else None
        return [plan, done, ask("Sum it up.")]

    @backtrail.agent
    def lazy(order_id): return get_order(order_id).cents
    @backtrail.agent
    def hasty(order_id): return [refund(500), get_order(order_id)]
    @backtrail.agent
    def swallowing(order_id):
        try:
            get_order("another")
        except BaseException:
            return ["answer 1", 200, "answer 2"]
    @backtrail.agent
    def indirect(): return sneaky()
"""


@pytest.fixture
def shop(module, monkeypatch):
    """One recorded run of `support`, with its server still up. Yields what it has served since, and its price."""
    state = {"price": 500, "answers": 0}

    def respond(handler, _):
        state["answers"] += "chat" in handler.path
        chat = {
            "choices": [{"message": {"content": f"answer {state['answers']}"}}],
            "usage": {"prompt_tokens": 10, "completion_tokens": 5},
        }
        handler.reply(chat if "chat" in handler.path else state["price"])

    with http_server(respond) as (url, seen):
        monkeypatch.setenv("URL", url)
        module(AGENT)
        python("-c", "import app; app.support('o1')")
        seen.clear()
        yield seen, state


def replayed(*words, agent="support"):
    return cli("replay", "latest", "--json", "--agent", f"app:{agent}", *words)


def paths(seen):
    return [path.rpartition("/")[2] for path, _, _ in seen]


def test_transactions_that_the_agent_begins_itself_and_a_decision_of_half_an_emoji_replay():
    outcome = record_app(r"""
    import sqlite3
    @backtrail.agent
    def main():
        backtrail.decide("route", "cut \ud83e", alternatives=["other"])
        database = sqlite3.connect("shop.db", isolation_level=None)
        database.execute("CREATE TABLE refunds (cents)")
        for end in (lambda: database.execute("COMMIT"), database.commit, database.rollback, database.commit):
            database.execute("BEGIN")
            database.execute("INSERT INTO refunds VALUES (5)")
            end()
        return database.execute("SELECT sum(cents) FROM refunds").fetchone()[0], database.in_transaction
    """)
    assert outcome == [15, False]
    assert_replays_in_full(outcome)


def test_repeats_none_errors_and_generators_replay_as_they_happened(module, tmp_path):
    python(module(AGENT + "    if __name__ == '__main__': basics()"))
    (tmp_path / "touched").unlink()
    done = replayed(agent="basics")
    assert (done.status, done.json["status"], done.json["outcome"]) == (
        0,
        "FULL_REPLAY",
        [0, 1, 2, None, "no funds", ["a", "b"]],
    )
    assert not (tmp_path / "touched").exists()


def test_only_the_outermost_call_is_replayed_and_nested_ones_are_still_recorded(shop):
    done = replayed()
    assert (done.status, done.json["outcome"], done.json["calls_served"], shop[0]) == (
        0,
        ["answer 1", 200, "answer 2"],
        4,
        [],
    )
    assert sql("SELECT effect FROM side_effects ORDER BY effect") == [{"effect": "assumed"}, {"effect": "declared"}]


@pytest.mark.parametrize(
    ("agent", "kind", "step"), [("lazy", "never_made", 2), ("hasty", "skipped", 1), ("swallowing", "changed", 1)]
)
def test_a_call_never_made_out_of_order_or_swallowed_is_a_divergence(shop, agent, kind, step):
    done = replayed(agent=agent)
    found = done.json["divergence"]
    assert (done.status, done.json["diverged"], shop[0]) == (1, True, [])
    assert (found["kind"], found["step"]) == (kind, step)
    assert found["call_site"].startswith("app.py:")


def test_a_changed_policy_is_named(shop, monkeypatch):
    assert (done := cli("replay", "latest", "--policy", "app:route", "--json")).status == 0
    assert done.json["calls_served"] == 1
    monkeypatch.setenv("LIMIT", "100")
    for done in (replayed(), cli("replay", "latest", "--policy", "app:route", "--json")):
        assert done.status == 1
        assert "REPLAY_POLICY_MISMATCH" in done.codes
        assert done.json["divergence"]["diff"] == "[-refund-]{+escalate+}"


def test_live_revalidation_is_by_name_and_keeps_both_old_and_new_evidence(shop):
    seen, state = shop
    manifest = cli("verify", "latest", "--json").json["manifest"]
    done = replayed("--live", "get_order")
    assert (done.status, done.json["status"], paths(seen)) == (
        0,
        "LIVE_REVALIDATION",
        ["price"],
    )
    assert "did not bar network" in done.json["sandbox"]
    state["price"] = 700
    done = replayed("--live", "get_order")
    assert (done.status, done.json["divergence"]["diff"], paths(seen)) == (1, "[-500-]{+700+}", ["price"] * 2)
    assert "700" in cli("show", done.json["replay_id"]).out
    assert cli("verify", "latest", "--json").json["manifest"] == manifest


def test_a_side_effect_runs_only_as_a_double(shop):
    assert (done := replayed("--live", "refund")).status == 2
    assert "never runs live" in done.err
    done = replayed("--double", "refund=app:fake_refund")
    assert (done.json["status"], done.json["outcome"][1]) == ("COUNTERFACTUAL_REPLAY", "pretended 500")
    assert shop[0] == []
    python("-c", "import app; app.indirect()")
    shop[0].clear()
    done = replayed("--live", "sneaky", agent="indirect")
    assert (done.status, shop[0]) == (1, [])
    assert "LIVE_CALL_IN_REPLAY" in done.codes


def test_an_overridden_observation_leads_to_an_unknown_outcome_not_an_invented_one(shop):
    done = replayed("--override", "2=" + json.dumps({"choices": [{"message": {"content": "other"}}]}))
    assert (done.json["status"], done.json["outcome"][0]) == ("COUNTERFACTUAL_REPLAY", "other")
    done = replayed("--override", "refund=null", "--accept", "tools")
    assert (done.status, done.json["outcome"][1]) == (0, None)
    done = replayed("--override", "9=1")
    assert done.status == 2
    assert "no step 9" in done.err
    assert shop[0] == []


def test_a_fork_goes_on_with_a_live_model_and_is_judged_by_contract(shop, monkeypatch):
    done = replayed("--fork-at", "3", "--live", "model")
    assert (done.json["status"], done.json["outcome"], paths(shop[0])) == (
        "COUNTERFACTUAL_REPLAY",
        ["answer 1", 200, "answer 3"],
        ["completions"],
    )
    monkeypatch.setenv("PROMPT", "Plan it well.")
    done = replayed("--accept", "route")
    assert (done.status, done.json["outcome"]) == (1, None)
    assert "COUNTERFACTUAL_OUTCOME_UNKNOWN" in done.codes
    assert replayed("--live", "model", "--accept", "route,tools,verdict,cost=1").status == 0
    assert "tokens is over" in replayed("--live", "model", "--accept", "cost=0.5").json["divergence"]["message"]
    monkeypatch.setenv("LIMIT", "100")
    assert "same route" in replayed("--live", "model", "--accept", "route").json["divergence"]["message"]
    assert "refund" not in paths(shop[0])
    assert sql("SELECT max(live_tokens) AS n FROM replays") == [{"n": 30}]


def test_edited_code_is_another_release(shop, module):
    module(AGENT + "    # edited")
    done = replayed()
    assert (done.status, done.json["status"], done.json["release_changes"]) == (
        0,
        "COUNTERFACTUAL_REPLAY",
        ["code/app.py"],
    )


def test_diff_says_what_changed_first(shop, module, monkeypatch):
    def first_change(**state):
        shop[1].update({"price": 500, "answers": 0} | state)
        python("-c", "import app; app.support('o1')")
        return cli("diff", original, "latest", "--json").json["first"]

    original = cli("runs", "--json").json[0]["run_id"]
    assert [first_change(), first_change(price=600), first_change(answers=5)] == [None, "source", "reasoning"]
    module(AGENT.replace("Plan it.", "Plan this."))
    assert first_change() == "release"
    assert "[-it-]{+this+}" in cli("diff", original, "latest").out


KNOWLEDGE = """
    import os, datetime
    @backtrail.retriever(index="index-1", version="bm25")
    def search(query): return [backtrail.Document(text, score=1.0) for text in os.environ.get("DOCS", "a b").split()]
    @backtrail.memory()
    def recall(): return backtrail.MemoryItem("tone", os.environ.get("TONE", "formal"), datetime.datetime(2026, 1, 1))
    @backtrail.verifier(version="1")
    def check(candidate): return "STRICT" not in os.environ
    @backtrail.agent
    def agent():
        answer = recall().content + " " + search("q")[0].content
        backtrail.conclude(answer, passed=check(answer))
        return answer
"""


def test_verifiers_and_retrievers_rerun_on_their_own_and_memory_is_as_it_was(module, monkeypatch):
    def rerun(flag, name):
        return cli("replay", original, flag, f"app:{name}", "--json")

    module(KNOWLEDGE)
    python("-c", "import app; app.agent()")
    original = cli("runs", "--json").json[0]["run_id"]
    assert rerun("--verifier", "check").status == rerun("--retriever", "search").status == 0
    for name, value, cause in (("STRICT", "1", "verifier"), ("DOCS", "a c", "retrieval"), ("TONE", "casual", "source")):
        monkeypatch.setenv(name, value)
        python("-c", "import app; app.agent()")
        assert cli("diff", original, "latest", "--json").json["first"] == cause
    assert rerun("--agent", "agent").json["outcome"] == "formal a"
    assert rerun("--verifier", "check").json["divergence"]["diff"] == "[-PASS-]{+FAIL+}"
    assert "1 of the original 2" in rerun("--retriever", "search").json["assumptions"][0]
    assert sql("SELECT max(verifier_replay_agreement) AS rate FROM replay_quality") == [{"rate": 0.5}]
    assert rerun("--policy", "check").status == 3


SCRIPT = """
import dataclasses, datetime, random, sys, time, uuid, os, httpx2, pydantic
from time import time_ns

class Stamped(pydantic.BaseModel):
    at: datetime.datetime

class Made(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)

@dataclasses.dataclass
class Job:
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

deck = [object, int, str, dict]
random.shuffle(deck)
seen = [time.time(), time_ns(), Stamped(at=datetime.datetime.now(datetime.UTC)), datetime.date.today(), Job(), deck, input(),
        random.random(), random.choice(deck), random.sample(range(999), 3), time.strftime("%S"), time.monotonic(),
        Made(), list(set("a set of words in no fixed order".split()))]
print(httpx2.post(os.environ["URL"], content=repr(seen)).text)
sys.exit(int(sys.argv[1]))
"""


def test_an_unmodified_program_replays_with_its_clock_random_and_uuid_reads(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    with http_server(lambda handler, body: handler.reply(b"thanks")) as (url, seen):
        monkeypatch.setenv("URL", url)
        recorded = shell("record", "--", "python", "script.py", "5", input="typed\n")
        assert (recorded.status, recorded.out) == (5, "thanks\n")
        assert "recorded run" in recorded.err
        assert shell("runs", "--json").json[0]["ending"] == "raised"
        done = shell("replay", "latest", "--json", "--", "python", "script.py", "5")
        assert (done.status, done.json["status"], done.json["outcome"], len(seen)) == (
            0,
            "FULL_REPLAY",
            {"exit_status": 5},
            1,
        )
    changed = shell("replay", "latest", "--json", "--", "python", "script.py", "6")
    assert changed.json["divergence"]["diff"] == "[-5-]{+6+}"
    assert "start-up hook" in cli("replay", "latest", "--", "python", "-I", "script.py").err


def test_seeded_randomness_is_unchanged_by_recording(module):
    source = "import random\ndef draw():\n    random.seed(1); deck = list('abcdef'); random.shuffle(deck)\n"
    source += (
        "    return deck, random.choice(deck), random.sample(deck, 2), random.choices(deck, k=2), random.random()\n"
    )
    assert python(module(source + "print(draw() == backtrail.agent(draw)())")).out == "True\n"


def test_a_script_that_begins_its_own_run_replays_as_a_command(module):
    python(
        module(
            "lookup = backtrail.tool(lambda: 7, name='lookup')\nwith backtrail.run(task='t') as run:\n    run.outcome = lookup()"
        )
    )
    done = cli("replay", "latest", "--json", "--", "python", "app.py")
    assert (done.status, done.json["status"], done.json["outcome"]) == (0, "FULL_REPLAY", 7)


def test_an_exported_incident_is_a_regression_test(shop, tmp_path, monkeypatch):
    assert cli("export", "latest", "-o", "incident.btb").status == 0
    (tmp_path / "test_incident.py").write_text(
        'def test_it(replay_incident):\n    assert replay_incident("incident.btb", "app:support")[1] == 200\n'
    )
    monkeypatch.setenv("BACKTRAIL_HOME", str(tmp_path / "elsewhere"))
    assert "1 passed" in python("-m", "pytest", "-q", "test_incident.py").out
    done = python("-m", "pytest", "-q", "test_incident.py", env={"PROMPT": "Plan that."}, check=False)
    assert done.status == 1
    assert "[-it-]{+that+}" in done.out
    assert not (tmp_path / "elsewhere").exists()


SUBTLE = """
    import asyncio, functools, os, random, httpx2, requests
    URL, CHANGED = os.environ["URL"], "CHANGED" in os.environ

    def logged(function):
        return functools.wraps(function)(lambda *args: function(*args))

    @backtrail.verifier()
    @logged
    async def check(candidate): return False
    @backtrail.agent
    @logged
    async def wrapped(): return await check("a")

    @backtrail.tool
    def fetch(library): globals()[library].get(URL).raise_for_status()
    @backtrail.agent
    def handles_errors():
        for library in ("httpx2", "requests"):
            try:
                fetch(library)
            except Exception as error:
                yield error.response.status_code, error.response.json()

    @backtrail.tool
    def counts():
        state = {}
        for state["n"] in range(3):
            yield state
    @backtrail.agent
    def mutating(): return [state["n"] for state in counts()]

    class Opaque: __slots__ = ()
    @backtrail.agent
    def opaque(): return backtrail.tool(lambda value: 1, name="pay")(Opaque())
    @backtrail.agent
    def draws(): return random.randint(0, 9 + CHANGED) * 0
    @backtrail.agent
    def deletes(): return httpx2.delete(f"{URL}?issue_key=BUG-{CHANGED + 1}").status_code
    @backtrail.agent
    def texts(): return httpx2.post(f"{URL}/v1/messages", json={"to": "a phone"}).status_code
"""


@pytest.mark.parametrize(
    ("agent", "words", "status", "outcome"),
    [
        ("wrapped", [], "FULL_REPLAY", False),
        ("handles_errors", [], "FULL_REPLAY", [[404, "gone"]] * 2),
        ("mutating", [], "FULL_REPLAY", [0, 1, 2]),
        ("opaque", [], "PARTIAL_REPLAY", 1),
        ("draws", [], "PARTIAL_REPLAY", 0),
        ("deletes", [], "FULL_REPLAY", None),
        ("texts", ["--live", "model"], "FULL_REPLAY", 404),
    ],
)
def test_a_replay_is_neither_falsely_full_nor_falsely_divergent(module, monkeypatch, agent, words, status, outcome):
    with http_server(lambda handler, _: handler.reply("gone", 404)) as (url, seen):
        monkeypatch.setenv("URL", url)
        module(SUBTLE)
        python("-c", f"import app; from backtrail.replay.child.session import complete; complete(app.{agent}())")
        seen.clear()
        monkeypatch.setenv("CHANGED", "1")
        done = replayed(*words, agent=agent).json
    assert (done["status"], done["outcome"], done["diverged"], seen) == (status, outcome, outcome is None, [])
