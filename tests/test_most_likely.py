"""`diagnose` says "Most likely" only with a chain of evidence, and `why` follows a value into a longer text."""

from contextlib import suppress

import pytest

import backtrail
from tests.support import cli
from tests.test_diagnosis import chat
from tests.test_harm import ADDRESS, act, look_up, price, run_of, tool


def lead(run, *words):
    """The first suspect, once the terminal and the JSON are seen to agree on it."""
    found, said = cli("diagnose", run, *words, "--json").json, cli("diagnose", run, *words).out
    first = found["suspects"][0]
    assert ("Most likely" in said, "Inconclusive" not in said, found["result"] == "observed") == (first["shown"],) * 3
    assert first["shown"] or "A guess:" in said
    assert first["reason"] in said
    return first["step"], first["cause"], first["shown"]


def failing(name, **arguments):
    with suppress(TimeoutError):
        tool(name, TimeoutError("too slow"))(**arguments)


@pytest.mark.parametrize("value", [ADDRESS, f"{ADDRESS}, UK"])
def test_a_value_inside_a_longer_argument_is_traced_to_its_tool(value):
    run = run_of(lambda: act(to=look_up() + ", UK"))
    assert lead(run, "--value", value) == lead(run, "--step", 2, "--value", value) == (1, "data", True)
    assert cli("diagnose", run, "--value", value, "--json").json["suspects"][0]["name"] == "look_up"
    assert f'the code built it around "{ADDRESS}" from the result of look_up' in cli("why", run, "--step", 2).out


def test_code_that_only_adds_words_to_what_the_model_asked_for_is_not_the_lead():
    run = chat("Send it", ("get_address", {}, ADDRESS), ("ship", {"to": ADDRESS}, "ok", {"to": f"{ADDRESS}, UK"}))
    assert lead(run, "--value", f"{ADDRESS}, UK") == (2, "data", True)


def test_a_text_that_two_tools_fed_leads_to_neither():
    run = run_of(lambda: act(text=f"Charge {price()} at {look_up()}"))
    assert lead(run, "--value", f"Charge 73519 at {ADDRESS}")[1:] == ("data", False)


def test_an_amount_with_no_source_is_pinned_on_its_maker_only_if_no_tool_gave_a_number():
    assert lead(run_of(lambda: act(cents=86784)), "--value", "86784") == (1, "code", True)
    assert lead(run_of(lambda: act(cents=round(price() * 1.175 + 399))), "--value", "86784") == (2, "code", False)


def test_a_common_amount_is_traced_only_if_one_source_gave_it():
    def charge(*tools):
        return run_of(lambda: act(cents=[tool(name, {"cents": 500})() for name in tools][-1]["cents"]))

    assert lead(charge("fee"), "--value", "500") == (1, "data", True)
    assert lead(charge("fee", "tax"), "--value", "500")[2] is False


def test_a_failure_leads_only_if_it_is_tied_to_the_value():
    tied = run_of(lambda: (failing("get_code"), act(code="ZX-4471")))
    untied = run_of(lambda: (failing("weather"), tool("get_name", "Mia")(), act(code="ZX-4471")))
    beside = run_of(lambda: (failing("history", order="ORD-1001"), act(order="ORD-1001", cents=price())))
    assert lead(tied, "--value", "ZX-4471") == (1, "tool", True)
    assert lead(untied, "--value", "ZX-4471") == (1, "tool", False)
    assert lead(beside, "--value", "73519") == (2, "data", True)
    assert lead(tied) == (1, "tool", False)
    unrelated = run_of(lambda: (failing("loyalty", order="ORD-1001"), act("refund", order="ORD-1001", cents=7777)))
    assert lead(unrelated, "--value", "7777") != (1, "tool", True)


def test_data_is_not_blamed_for_a_conversion_that_its_own_name_speaks_against():
    def refund(field):
        return run_of(lambda: act("refund", cents=tool("get_order", {field: 10480})()[field] * 100))

    assert lead(refund("dollars"), "--value", "1048000") == (1, "data", True)
    assert lead(refund("cents"), "--value", "1048000")[2] is False


def test_an_altered_argument_leads_only_once_its_step_is_said_to_be_wrong():
    run = chat("Cancel AB12", ("cancel", {"id": "AB12"}, "done", {"id": "CD34"}))
    assert [lead(run), lead(run, "--step", 2)] == [(2, "code", False), (2, "code", True)]


def test_a_run_that_died_of_a_calls_error_leads_to_that_call():
    def dying(work):
        with suppress(TimeoutError, KeyError), backtrail.run() as run:
            work()
        return run.id

    assert lead(dying(tool("fetch", TimeoutError("too slow")))) == (1, "tool", True)
    assert lead(dying(lambda: (failing("fetch"), {}["name"])))[2] is False


def test_nothing_is_made_up_for_sure_while_an_earlier_turn_cannot_be_read():
    run_of(tool("get_code", "ZX-4471"), session="s", tier=0)
    assert lead(run_of(lambda: act(code="ZX-4471"), session="s"), "--value", "ZX-4471") == (1, "code", False)


def test_a_suspect_outside_any_step_is_named_in_words():
    first = run_of(lambda: None, session="s")
    with backtrail.run(session="s") as second:
        act(order="ORD-1001")
    assert (
        f"Most likely: the task of the earlier turn {first[:12]},"
        in cli("diagnose", second.id, "--value", "ORD-1001").out
    )


def test_why_quotes_the_sentence_that_holds_the_value_when_folding_changes_the_texts_length():
    policy = "ﬃ… " * 12 + "Straße. Use ZX4471. Never the old form, which lapsed long ago."
    run = run_of(lambda: (tool("policy", policy)(), act(code="ZX4471")))
    assert '"Use ZX4471."' in cli("why", run, "--step", 2).out


def test_contrast_does_not_say_that_good_runs_never_called_a_tool_that_they_called():
    def run(topic):
        return chat("I am ana, cancel ana-11", ("get_fare", {"route": "X"}, 410), ("ask", {"topic": topic}, "ok"))

    for _ in range(2):
        backtrail.score(run("taxi"), "reward", 1)
    first = cli("diagnose", run("hotel"), "--good", "reward", "--json").json["suspects"][0]
    assert ("called ask too, but never with the arguments of step 4" in first["reason"], first["shown"]) == (
        True,
        False,
    )


def refund(before=lambda: None, calculate=lambda cents, percent: cents * percent // 100):
    before()
    cents = tool("get_order", {"total_cents": 10480})()["total_cents"]
    tool("find_policy", "Opened items are refunded at 50%.")()
    act("refund", cents=calculate(cents=cents, percent=50))


def test_a_tool_that_only_did_the_sum_is_not_the_lead():
    assert lead(run_of(lambda: refund(calculate=tool("calculator", 5240))), "--value", 5240) == (2, "data", True)


@pytest.mark.parametrize("earlier", ["Winter sale: 50% off all hats.", {"postcode": "5240"}])
def test_a_number_that_stands_elsewhere_too_leaves_the_diagnosis_open(earlier):
    run = run_of(lambda: refund(before=tool("page", earlier)))
    assert lead(run, "--value", 5240)[2] is False
    suspects = cli("diagnose", run, "--value", 5240, "--json").json["suspects"]
    assert {"page", "find_policy"} <= {suspect["name"] for suspect in suspects}


def test_a_right_answer_about_an_id_that_the_model_made_up_is_not_the_lead():
    calls = ("get_order", {"id": "ORD-1021"}, {"cents": 7319}), ("refund", {"cents": 7319}, "ok")
    assert lead(chat("Refund ORD-1012", *calls), "--value", 7319) == (1, "model", False)
    assert lead(chat("Refund ORD-1021", *calls), "--value", 7319) == (2, "data", True)


def test_a_made_up_id_is_not_traced_to_the_name_of_its_kind():
    run = chat("Pay", ("get_cards", {}, {"kind": "store_card"}), ("pay", {"card": "store_card_48213"}, "ok"))
    assert lead(run, "--value", "store_card_48213") == (3, "model", True)
