"""Where values come from, and which step is blamed: by values, by contrast and by experiment."""

import json
import operator
import os
import random
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import httpx2
import pytest

import backtrail
from backtrail.forensics.causes.bisection import Bisection
from backtrail.forensics.causes.matching import Needle
from benchmarks import diagnosis as benchmark
from tests.refund_story import asking
from tests.replaying import record_app
from tests.support import cli, http_server


def chat(*turns, session=None, task=None):
    """Each turn is the user's text, or the model's call with the tool's result and any change that the code makes."""
    messages, replies = [{"role": "system", "content": "Vouchers are worth 275."}], []
    model = httpx2.Client(
        transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json={"choices": [{"message": replies[-1]}]}))
    )

    def answer(result, /, **_):
        if isinstance(result, Exception):
            raise result
        return result() if callable(result) else result

    with backtrail.run(task, name="chat", session=session) as run:
        for turn in turns:
            if isinstance(turn, str):
                messages.append({"role": "user", "content": turn})
                continue
            name, arguments, result, *changes = turn
            replies.append(asking(name, **arguments))
            model.post("http://model.invalid/v1/chat/completions", json={"model": "m", "messages": messages})
            tool = backtrail.tool(name=name, effect=not name.startswith("get"))(partial(answer, result))
            try:
                result = tool(**arguments | dict(*changes))
            except TimeoutError:
                result = {}
            messages += [replies[-1], {"role": "tool", "content": json.dumps(result)}]
    return run.id


def blamed(run, *words):
    first = cli("diagnose", run, *words, "--json").json["suspects"][0]
    return first["step"], first["cause"]


@pytest.mark.parametrize(
    ("value", "text", "stands_in_it"),
    [
        (1250, "That is $1,250.00 in all", True),
        (125, "1250 or 0.125 or A-125 or 125-7", False),
        ("2024-05-20", "on May 20th", True),
        ("2024-05-20", "at 2024-05-20T10:00:00", True),
        ("2024-05-02", "on May 20", False),
        ("basic_economy", "Basic Economy, please", True),
        ("ORD-100", "ORD-1007", False),
        ("007", "7", False),
        ("Straße", "an die STRASSE", True),
    ],
)
def test_a_value_is_found_however_it_is_spelled_and_never_inside_another(value, text, stands_in_it):
    assert Needle(value).is_in(text) == stands_in_it


def test_each_value_is_traced_through_json_in_strings_streams_and_earlier_turns():
    chat("I am mia_li_3668", ("get_user", {"id": "mia_li_3668"}, '{"cards": {"gift_7712": {"left": 3}}}'), session="s")
    with backtrail.run(session="s") as middle:
        list(backtrail.tool(name="get_code")(lambda: (yield from ("Code: QX", "41-", "ZZ")))())
    given = {"user": "mia_li_3668", "card": "gift_7712", "code": "QX41-ZZ", "worth": 275, "count": 3, "new": "AB-991"}
    run = chat("Go on", ("pay", {**given, "to": "first@example.com"}, "ok", {"to": "other@example.com"}), session="s")
    values = {value["path"]: value for value in cli("why", run, "--step", 2, "--json").json["values"]}
    assert {path[2:]: value["origin"] for path, value in values.items()} == {
        "user": "input", "card": "data", "code": "data", "worth": "release", "count": "unsure", "new": "model", "to": "code",
    }  # fmt: skip
    assert (values["$.card"]["source_path"], values["$.code"]["run_id"]) == ("$.cards.gift_7712", middle.id)
    assert values["$.to"]["instead_of"] == "first@example.com"
    assert "of an earlier turn" in cli("why", run, "--step", 2).out


def test_each_cause_is_told_from_the_others():
    listed, cancel = ("get_orders", {}, {"ids": ["AB12", "CD34"]}), ("cancel", {"id": "CD34"}, "done")
    down = backtrail.tool(name="stock")(lambda: 1 / 0)

    def stale():
        with suppress(ZeroDivisionError):
            down()
        return ["CD34"]

    runs = {
        (2, "data"): chat("Cancel my newest", listed, cancel),
        (3, "model"): chat("Cancel AB12", listed, cancel),
        (1, "input"): chat("Cancel CD34", listed, cancel),
        (1, "model"): chat("Cancel my newest", cancel),
        (4, "code"): chat("Cancel AB12", listed, ("cancel", {"id": "AB12"}, "done", {"id": "CD34"})),
        (2, "tool"): chat("Cancel my newest", ("get_orders", {}, TimeoutError("too slow")), cancel),
        (4, "tool"): chat("Cancel my newest", ("get_user", {}, "Mia"), ("get_orders", {}, stale), cancel),
    }
    assert [blamed(run, "--value", "cd34") for run in runs.values()] == list(runs)
    assert [blamed(runs[cause]) for cause in ((4, "code"), (2, "tool"))] == [(4, "code"), (2, "tool")]
    assert cli("diagnose", runs[2, "data"], "--json").json["result"] == "inconclusive"
    exposed = cli("impact", "--from", f"{runs[2, 'tool']}:2", "--json").json
    assert [(row["run_id"], row["harmed"]) for row in exposed] == [(runs[2, "tool"], True), (runs[4, "tool"], True)]
    exposed = cli("impact", "--from", f"{runs[4, 'code']}:4", "--value", "CD34", "--json").json
    assert [row["run_id"] for row in exposed if row["harmed"]] == [runs[4, "code"]]


def test_contrast_clears_what_good_runs_did_too_and_points_at_what_they_saw_otherwise():
    def run(who, cabin="economy", fare=410):
        change = ("change", {"id": f"{who}-22", "cabin": cabin}, "ok")
        return chat(
            f"I am {who}, cancel {who}-11 and change {who}-22",
            ("get_fare", {"route": "X"}, fare),
            ("cancel", {"id": f"{who}-11"}, "ok"),
            change,
        )

    for who in ("ana", "bo", "cy", "di"):
        backtrail.score(run(who), "reward", 1)
    assert blamed(wrong := run("ana", cabin="business")) == (3, "model")
    assert blamed(wrong, "--good", "Reward") == (5, "model")
    assert "[-economy-]{+business+}" in cli("diagnose", wrong, "--good", "reward>=1").out
    assert blamed(run("ana", fare=140), "--good", "reward") == (2, "data")
    assert "no other run of this agent has the score thumbs>0" in cli("diagnose", wrong, "--good", "thumbs").err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["why", "latest", "--step", "9"], "the run has no step 9"),
        (["diagnose", "latest", "--step", "2", "--value", "ZZ99"], "step 2 does not hold 'ZZ99'"),
        (["diagnose", "latest", "--value", "ZZ99"], "the run does not hold"),
        (["diagnose", "latest", "--check", "a:b"], "an experiment needs all of"),
        (["impact", "--from", "latest"], "--from takes RUN:STEP"),
        (["impact", "--from", "latest:2"], "say which value"),
        (["gate", "--where", "true"], "name the candidate"),
        (["gate", "--where", "true", "--agent", "a:b", "--min-coverage", "90"], "is no share"),
        (["gate", "--where", "true", "--agent", "absent:b"], "cannot load absent:b"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused_with_the_cause(words, cause):
    chat("Hello", ("cancel", {"id": "AB12"}, "done"))
    done = cli(*words)
    assert (done.status, cause in done.err) == (2, True), done.err


def test_an_imported_run_is_diagnosed_without_the_files_own_notes():
    messages = [
        {"role": "user", "content": "Cancel it"},
        asking("cancelOrder", id="AB12"),
        {"role": "tool", "content": "ok"},
    ]
    Path("chat.json").write_text(json.dumps({"messages": messages, "expected": "AB12"}))
    cli("import", "chat.json")
    first = cli("diagnose", "latest", "--json").json["suspects"][0]
    assert (first["step"], first["cause"], first["effect_step"], "came up with AB12" in first["reason"]) == (
        1,
        "model",
        2,
        True,
    )


def test_planted_faults_are_named_and_real_failures_better_than_by_listing_side_effects(data):
    conversations = json.loads((data / "trajectories/tau-bench/gpt-4o-airline.json").read_text())
    for cause, ranks in benchmark.planted_faults(conversations, seed=1).items():
        assert benchmark.within(ranks, 1) >= 0.9 * len(ranks) > 30, cause
    first = {method: benchmark.within(ranks, 1) for method, ranks in benchmark.real_failures(conversations).items()}
    assert first["diagnose"] > first["side effects in order"]
    assert first["diagnose --good"] > first["the same, less those refused"]


# Experiments


def searched(calls, passes):
    search, fork, samples = Bisection(calls), calls, 0
    while fork is not None and samples < 300:
        search.add(fork, passes(fork))
        fork, samples = search.next_fork(), samples + 1
    return search.leader()[0] if fork is None else None


@pytest.mark.parametrize("errs", [0.2, 0.5, 0.8])
def test_bisection_finds_the_call_through_noise_and_none_where_there_is_none(errs):
    chance = random.Random(0)
    calls = [chance.randrange(12) for _ in range(20)]
    found = [searched(12, lambda fork, call=call: fork <= call and chance.random() > errs) for call in calls]
    assert sum(map(operator.eq, found, calls)) >= 19
    assert [searched(12, lambda fork: chance.random() > errs) for _ in range(10)].count(None) >= 9


COUNTER = """
    import json, os, urllib.request
    @backtrail.agent
    def main():
        messages = [{"role": "user", "content": "count"}]
        for _ in range(6):
            body = json.dumps({"model": "m", "messages": messages}).encode()
            reply = urllib.request.urlopen(os.environ["URL"] + "/v1/chat/completions", body)
            messages.append(json.load(reply)["choices"][0]["message"])
        return [message["content"] for message in messages]
    def check(outcome): return "oops" not in outcome
    def anything(outcome, task): return task == {}
"""


def test_an_experiment_finds_the_step_at_which_a_model_errs_within_its_budget():
    chance, errs = random.Random(1), [1.0]

    def respond(handler, body):
        is_wrong = len(json.loads(body)["messages"]) == 4 and chance.random() < errs[0]
        handler.reply({"choices": [{"message": {"role": "assistant", "content": "oops" if is_wrong else "fine"}}]})

    def tested(budget, check="app:check"):
        seen.clear()
        words = ["--agent", "app:main", "--check", check, "--live", "model", "--budget", budget]
        found = cli("diagnose", "latest", *words, "--json").json
        assert found["experiment"]["live_calls"] == len(seen) <= budget
        return found

    with http_server(respond) as (url, seen), patch.dict(os.environ, URL=url):
        record_app(COUNTER)
        always = tested(500)
        assert (always["result"], "makes no difference" in always["experiment"]["summary"]) == ("inconclusive", True)
        assert not any(suspect["tested"] for suspect in always["suspects"])
        errs[0] = 0.5
        found = tested(200)
        assert [found["suspects"][0][name] for name in ("step", "cause", "tested")] == [4, "model", True]
        assert all(fork["passed"] == 0 for fork in found["experiment"]["forks"] if fork["step"] > 4)
        assert "Raise --budget" in tested(7)["experiment"]["summary"]
        assert "itself passes the check" in tested(7, "app:anything")["experiment"]["summary"]
