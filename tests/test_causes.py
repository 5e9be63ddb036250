"""`diagnose` and `impact` follow a fault into a called run, across turns and through a store, and see what is absent."""

import json
import re
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient

import backtrail
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from tests.parcel_desk import RULES, booked, database, harmed_sessions, parcel_desk
from tests.replaying import record_app
from tests.support import cli, http_server
from tests.test_diagnosis import chat
from tests.test_harm import act, run_of, tool

GOOD = ("--good", "thumbs")


@pytest.fixture
def desk():
    with parcel_desk() as desk:
        for number in range(5):
            desk.send(f"good-{number}", f"cust-{number}", 11.3 + number * 2.1 // 1, is_good=True)
        yield desk


def suspects(run, *words):
    return cli("diagnose", run, *words, "--json").json["suspects"]


def impact(run, *words):
    return cli("impact", "--cause", run, *words, "--json").json


def brief(suspect):
    return suspect["cause"], suspect["name"], suspect["shown"]


def test_a_stale_price_is_followed_through_a_called_run_and_two_sums_to_everyone_who_paid_it(desk):
    desk.per_kilo = 4.83
    run = desk.send("stale-1", "cust-5", 17.4)
    desk.send("stale-2", "cust-6", 23.9)
    desk.per_kilo = 3.17
    desk.send("later", "cust-7", 17.4)
    complaint = ("--value", booked("cust-5"), *GOOD)
    first, *others = suspects(run, *complaint)
    (called,) = cli("show", run, "--json").json["called"]
    assert (*brief(first), first["run_id"]) == ("data", "rate_card", True, called["run_id"])
    assert [link["run_id"] for link in first["chain"]] == [run, called["run_id"], called["run_id"]]
    assert "84.04 is 17.4 times 4.83" in first["reason"]
    assert "5 good runs" in first["reason"]
    assert not any(each["shown"] for each in others)
    rows = impact(run, *complaint)
    assert (harmed_sessions(rows), {row["session"] for row in rows}) == (["stale-1", "stale-2"], {"stale-1", "stale-2"})
    assert [effect["name"] for row in rows for effect in row["effects"]] == ["book", "book"]  # and not the saved chat
    assert brief(suspects(run, *GOOD)[0]) == ("data", "rate_card", False)
    assert harmed_sessions(impact(called["run_id"], "--value", "84.04", *GOOD)) == ["stale-1", "stale-2"]

    with TestClient(make_app(open_deployment()), base_url="http://localhost") as console:
        page = console.get(f"/runs/default/{run}?view=diagnosis&value={booked('cust-5')}&good=thumbs").text
        assert f"/runs/default/{called['run_id']}?step=" in page
        harmed = console.get(re.search(r'href="([^"]*)">Who else was harmed', page)[1].replace("&amp;", "&")).text
        assert "2 runs harmed" in harmed
        assert ">stale-2<" in harmed
        assert f"the tariff run <code>{called['run_id'][:12]}" in console.get(f"/runs/default/{run}").text
        assert f"run {run[:12]}, at step" in console.get(f"/runs/default/{called['run_id']}").text
    cli("export", run, "--html", *complaint, "-o", "incident.html")
    assert "84.04 is 17.4 times 4.83" in Path("incident.html").read_text()


def test_a_complaint_with_no_fault_shows_nothing(desk):
    run = desk.send("grumpy", "cust-5", 17.4)
    for words in ((), GOOD, ("--value", booked("cust-5"), *GOOD), ("--value", "DEP-105", *GOOD)):
        assert not any(each["shown"] for each in suspects(run, *words)), words


def test_a_value_that_another_session_stored_is_traced_to_that_write_and_on_to_its_readers(desk):
    moved = desk.chat("moved", "cust-5", "DEP-7731 has closed, so use DEP-8842 for me.")
    desk.chat("rightly", "cust-6", "From now on I use DEP-7731.")
    desk.send("first", "cust-5", 12.6)
    run = desk.send("second", "cust-5", 19.2)
    desk.send("neighbour", "cust-6", 19.2)
    first = suspects(run, "--value", "DEP-7731")[0]
    assert (first["run_id"], *brief(first)) == (moved, "model", "set_depot", False)
    assert "was stored earlier by set_depot" in first["reason"]
    assert "had also given DEP-8842" in first["reason"]
    assert harmed_sessions(impact(run, "--value", "DEP-7731")) == ["first", "moved", "second"]


def test_a_correction_that_the_window_dropped_is_shown_and_small_talk_that_it_dropped_is_no_harm(desk):
    desk.window = 1
    run = desk.send("dropped", "cust-5", 17.4, "Sorry, it is 27.9 kg.", "Is it raining there?")
    desk.send("chatty", "cust-6", 12.6, "Nice weather today.", "Is it raining there?")
    desk.send("kept", "cust-7", 12.6, "Sorry, it is 21.5 kg.")
    complaint = ("--value", booked("cust-5"))
    first, *others = suspects(run, *complaint)
    assert (first["run_id"], first["cause"], first["shown"]) == (run, "context", True)
    assert "not sent 27.9" in first["reason"]
    assert desk.turns["dropped"][1][:12] in first["reason"]
    assert not any(each["shown"] for each in others)
    verdicts = {row["session"]: row["harmed"] for row in impact(run, *complaint) if row["effects"]}
    assert verdicts == {"dropped": True, "chatty": None}


def test_a_call_that_a_new_prompt_dropped_is_named_with_the_words_that_went(desk):
    desk.prompt = RULES
    run = desk.send("unscreened", "cust-5", 17.4)
    desk.send("also", "cust-6", 12.6)
    for words, is_shown in ((GOOD, True), ((), False)):
        first, second = suspects(run, *words)[:2]
        assert (brief(first), second["cause"]) == (("omission", "screen_goods", is_shown), "release")
        assert 'no longer says "Call screen_goods before every booking."' in second["reason"]
    assert {row["session"]: row["harmed"] for row in impact(run, *GOOD)} == {"unscreened": None, "also": None}
    (changed,) = cli("release", "diff", desk.turns["good-0"][0], run, "--json").json["words"]
    assert changed == {
        "what": "the prompt",
        "line": None,
        "words": [["removed", "Call screen_goods before every booking."]],
    }


def test_a_release_diff_and_its_page_show_the_changed_words_of_a_file():
    source = (
        "import pathlib\nPROMPT = pathlib.Path('prompt.md').read_text()\n@backtrail.agent\ndef main(): return PROMPT"
    )
    for word in ("always", "<b>never</b>"):
        Path("prompt.md").write_text(f"Be kind.\nYou {word} check the receipt.\n")
        record_app(source)
    new, old = (row["release"] for row in cli("runs", "--json").json)
    said = cli("release", "diff", old, new).out
    assert "prompt.md, line 2\n  - You always check the receipt.\n  + You <b>never</b> check the receipt." in said
    with TestClient(make_app(open_deployment()), base_url="http://localhost") as console:
        page = console.get(f"/releases/default/{new}").text
    assert "<del>always</del>" in page
    assert "<ins>&lt;b&gt;never&lt;/b&gt;</ins>" in page


def test_a_wrong_value_is_followed_down_into_the_side_effect_of_a_called_run():
    ledger = backtrail.agent(name="ledger")(lambda dollars: act("credit", cents=round(dollars * 100)))
    with http_server(lambda handler, body: handler.reply(ledger(**json.loads(body)))) as (url, _):

        def pay(dollars):
            return lambda: httpx.post(url, json={"dollars": tool("balance", {"dollars": dollars})()["dollars"]})

        run, _ = run_of(pay(735.19), session="wrong"), run_of(pay(412.77), session="right")
    (called,) = cli("show", run, "--json").json["called"]
    assert (suspects(called["run_id"], "--value", 73519)[0]["run_id"], *brief(suspects(run, "--value", 73519)[0])) == (
        run,
        "data",
        "balance",
        True,
    )
    rows = impact(run, "--value", 73519)
    assert [(row["run_id"], row["session"], row["harmed"]) for row in rows] == [
        (run, "wrong", True),
        (called["run_id"], "wrong", True),
    ]


@pytest.mark.parametrize(
    ("given", "used", "words"),
    [
        ({"price": 41.37, "count": 7, "shipping": 12.95}, 302.54, "41.37 times 7, plus 12.95"),
        ({"price": 17.3, "guests": 25, "fee": 12.5}, 445, "17.3 times 25, plus 12.5"),
        ({"price": 17.3, "guests": 13, "fee": 12.5, "other": 21.15}, 237.4, "17.3 times 13, plus 12.5"),
        ({"copies": 950, "each": 0.219, "set_up": 26.4, "rush": 37.5}, 271.95, "0.219, plus 26.4, plus 37.5"),
        ({"metres": 11.9, "rate": 3.85, "power": 6.5, "nights": 4}, 209.26, "11.9 times 3.85, plus 6.5, times 4"),
        ({"net": 813.45, "exchange_rate": 1.0873}, 88446, "813.45 times 1.0873, in cents"),
        ({"net": 813.45, "rate": 0.0825}, 880.56, "813.45 plus 8.25%"),
        ({"iban": "DE44 5001 0517 5407 3249 31"}, "DE44500105175407324931", "first appears in the result of read"),
        (
            {"id": 98765432109876543210},
            98765432109876543210,
            "98765432109876543210 first appears in the result of read",
        ),
        ({"note": "Leave all parcels with the neighbour."}, "neighbour takes parcels", "may be a rewording of"),
    ],
)
def test_a_value_is_followed_through_sums_and_other_spellings(given, used, words):
    run = run_of(lambda: (tool("read", given)(), act(value=used)))
    first = suspects(run, "--value", used)[0]
    assert (first["step"], first["cause"], words in first["reason"]) == (1, "data", True), first


def test_a_tool_that_calculates_leads_on_to_its_amounts_and_a_common_answer_to_another_request_is_unknown():
    def order(account, percent, session):
        def work():
            discount = tool("discount", {"percent": percent})(account=account)["percent"]
            act(cents=tool("total", {"cents": 7919 * (100 - discount) // 97 + 25})(percent=discount)["cents"])

        return run_of(work, session=session)

    for number in range(2):
        backtrail.score(order("Harbour Dental", 15, f"good-{number}"), "thumbs", 1)
    order("Harbour Books", 5, "rightly")
    run, _ = order("Harbour Dental", 5, "wrong-1"), order("Harbour Dental", 5, "wrong-2")
    first, second = suspects(run, "--value", 7780, *GOOD)[:2]
    assert (brief(first), brief(second)) == (("data", "discount", True), ("data", "total", False))
    verdicts = {row["session"]: row["harmed"] for row in impact(run, "--value", 7780, *GOOD)}
    assert verdicts == {"wrong-1": True, "wrong-2": True, "rightly": None}


def test_a_word_that_an_earlier_call_used_and_the_model_was_no_longer_sent_is_shown():
    chat("Print it double-sided", ("get_price", {"sides": "double"}, "cheap"), session="s")
    run = chat("Order it now", ("order", {"sides": "single"}, "ok"), session="s")
    first = suspects(run, "--value", "single")[0]
    assert (first["cause"], first["shown"], 'not sent "double"' in first["reason"]) == ("context", True, True)


def test_a_prompt_that_changed_with_no_new_release_is_named(desk):
    desk.prompt = desk.prompt.replace("Be brief.", "Be terse.")  # the desk names its release by the prompt's length
    run = desk.send("terse", "cust-5", 17.4)
    first = suspects(run, *GOOD)[0]
    assert (first["cause"], 'no longer says "Be brief."' in first["reason"]) == ("release", True)
    assert {row["session"]: row["harmed"] for row in impact(run, *GOOD) if row["effects"]} == {"terse": None}


def test_a_cached_answer_is_stale_from_the_write_that_it_missed_and_was_right_before():
    cache = {}

    def stored_price():
        with database() as db:
            return db.execute("SELECT cents FROM prices WHERE item = 'kite'").fetchone()[0]

    def set_price():
        with database() as db:
            db.execute("UPDATE prices SET cents = 5260 WHERE item = 'kite'")

    def sell():
        price = tool("get_price", lambda: {"cents": cache.get("kite") or cache.setdefault("kite", stored_price())})
        act("charge", item="kite", cents=price(item="kite")["cents"])

    with database() as db:
        db.executescript("CREATE TABLE prices (item, cents); INSERT INTO prices VALUES ('kite', 6480)")
    run_of(sell, session="before")
    run_of(lambda: act("set_price", set_price, item="kite", cents=5260), session="staff")
    _, run = run_of(sell, session="after-1"), run_of(sell, session="after-2")
    first = suspects(run, "--value", 6480)[0]
    assert (*brief(first), "had set it to 5260" in first["reason"]) == ("data", "get_price", True, True)
    assert {row["session"]: row["harmed"] for row in impact(run, "--value", 6480)} == {"after-1": True, "after-2": True}


def test_a_default_that_hid_a_failure_is_suspected_though_it_leaves_no_trace_in_the_sum():
    def cover():
        with suppress(TimeoutError):
            tool("insurer", TimeoutError("down"))()
        return {"percent": 0}

    run = chat(
        "Refill it", ("get_price", {}, {"cents": 9341}), ("get_cover", {}, cover), ("charge", {"cents": 9341}, "ok")
    )
    first, *others = suspects(run, "--value", 9341)
    assert (brief(first), any(each["shown"] for each in others)) == (("tool", "get_cover", False), False)


def test_a_long_number_that_a_model_passes_on_is_not_taken_for_altered():
    run = chat("Pay", ("get_id", {}, {"id": 98765432109876543210}), ("pay", {"id": 98765432109876543210}, "ok"))
    assert brief(suspects(run, "--value", "98765432109876543210")[0]) == ("data", "get_id", True)


def test_data_that_a_model_chose_from_is_not_shown():
    run = chat("Cancel my newest", ("get_orders", {}, {"ids": ["AB12", "CD34"]}), ("cancel", {"id": "CD34"}, "done"))
    assert brief(suspects(run, "--value", "CD34")[0]) == ("data", "get_orders", False)
