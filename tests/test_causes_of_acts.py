"""Faults that no wrong value stands for: a repeat, a misread date, and a choice that was made without the user's words."""

import json
import sqlite3
from contextlib import closing, suppress
from itertools import count

import httpx
import pytest

import backtrail
from backtrail.forensics.causes.instructions import Change, Sentence
from backtrail.forensics.causes.matching import tokens_in
from tests.parcel_desk import ask_the_model
from tests.refund_story import asking
from tests.support import cli, http_server
from tests.test_causes import brief, impact, suspects
from tests.test_diagnosis import chat
from tests.test_harm import act, run_of, tool

MACHINES = [{"sku": "LF-D26", "power": "diesel"}, {"sku": "LF-E19", "power": "electric"}]


def harm_by_session(rows):
    return {row["session"]: row["harmed"] for row in sorted(rows, key=lambda row: bool(row["harmed"]))}


def test_a_retry_after_a_lost_answer_is_shown_as_the_cause_of_a_second_booking():
    numbers, lost = count(7126), []
    reserve = backtrail.tool(name="reserve", effect=True)(lambda sku: f"RS-{next(numbers)}")
    depot = backtrail.agent(name="depot")(lambda sku: sku and reserve(sku))

    def serve(handler, body):
        answer = depot(**json.loads(body))
        handler.reply(b"late", 504) if lost and lost.pop() else handler.reply(answer)

    with http_server(serve) as (url, _):

        @backtrail.tool
        def ask_depot(sku):
            return next(
                each for each in (httpx.post(url, json={"sku": sku}) for _ in range(2)) if each.is_success
            ).json()

        def session(name, sku, loses):
            lost[:] = [loses]
            return run_of(lambda: ask_depot(sku), session=name)

        run = session("twice", "LF-D26", True)
        session("also", "LF-E19", True), session("once", "LF-D26", False), session("a quote", "", True)
    for complaint in ([], ["--value", "RS-7126"], ["--value", "RS-7127"]):
        first, *others = suspects(run, *complaint)
        assert (brief(first), first["run_id"]) == (("tool", "ask_depot", True), run)
        assert "It answered RS-7126 and then RS-7127" in first["reason"]
        assert not any(each["shown"] or "came up with" in each["reason"] for each in others)
    for rows in (impact(run), cli("impact", "--from", f"{run}:1", "--json").json):
        assert harm_by_session(rows) == {"twice": True, "also": True}
        assert [e["name"] for row in rows for e in row["effects"] if e["harmed"]] == ["reserve"] * 2
        assert all(
            "It answered RS-7126 and then" in row["because"]
            for row in rows
            if row["session"] == "twice" and row["harmed"]
        )


def test_a_retry_whose_first_try_is_not_known_to_have_worked_is_a_guess():
    def work():
        act("charge", TimeoutError("no answer"), cents=1250), act("charge", cents=1250)

    first = suspects(run := run_of(work, session="s"))[0]
    assert (brief(first), "may have gone through twice" in first["reason"]) == (("tool", "charge", False), True)
    assert harm_by_session(impact(run)) == {"s": None}


def test_a_date_that_was_read_in_the_wrong_order_leads_to_every_other_such_date():
    def book(written, read):
        return run_of(lambda: act(date=tool("slot", {"date": read})(start=written)["date"]), session=written)

    run = book("09/06/2027", "2027-09-06")
    book("3.4.27", "2027-03-04"), book("25/06/2027", "2027-06-25"), book("05/05/2027", "2027-05-05")
    first = suspects(run, "--value", "2027-09-06")[0]
    assert (brief(first), "in the other order it is 2027-06-09" in first["reason"]) == (("data", "slot", False), True)
    assert harm_by_session(impact(run, "--value", "2027-09-06")) == {"09/06/2027": True, "3.4.27": True}


def test_the_parts_of_a_date_or_a_time_are_no_values():
    assert tokens_in("At 14:30 on 16/02/2027, pay 45.50 for /orders/1234") == ["14:30", "16/02/2027", "45.50", "1234"]


def test_an_item_that_a_called_run_picked_is_traced_to_the_words_that_its_caller_dropped():
    @backtrail.agent(name="depot")
    def depot(request):
        sku = tool("find_machines", MACHINES)()["electric" in request]["sku"]
        ask_the_model(asking("reserve", sku=sku), [{"role": "user", "content": request}])
        return act("reserve", sku=sku)

    def talk(session, first, url):
        for text, request in ((first, None), ("Please book a lift.", "Book one lift")):
            with backtrail.run(text, name="desk", session=session) as run, suppress(KeyError):
                reply = asking("ask_depot", request=request) if request else {"role": "assistant", "content": "Noted."}
                ask_the_model(reply, [{"role": "user", "content": text}])["tool_calls"]
                tool("ask_depot", lambda request=request: httpx.post(url, json={"request": request}).text)(
                    request=request
                )
        return run.id

    with http_server(lambda handler, body: handler.reply(depot(**json.loads(body)))) as (url, _):
        run, _ = talk("indoors", "It has to be electric.", url), talk("outdoors", "Do you take cards?", url)
    first = suspects(run, "--value", "LF-D26")[0]
    assert (first["cause"], first["run_id"], first["shown"]) == ("context", run, True)
    assert 'used "diesel" at step 1, where it was not sent "electric"' in first["reason"]
    assert harm_by_session(impact(run, "--value", "LF-D26")) == {"indoors": True, "outdoors": None}


def test_a_line_of_a_prompt_that_is_filled_in_for_each_run_is_no_change():
    def told(*texts):
        return [Sentence("", text) for text in texts]

    before = [told("Be brief.", "Customer: Ann"), told("Be brief.", "Customer: Bo")]
    assert not Change.between(before, told("Be brief.", "Customer: Cy"))
    assert Change.between(before, told("Be kind.", "Customer: Cy")) == (told("Be brief."), told("Be kind."))


def test_a_rate_that_the_prompt_changed_comes_before_a_price_that_it_was_applied_to():
    def deposit(percent, total, session):
        with backtrail.run("Please book it.", name="desk", session=session, release=f"desk-{percent}") as run:
            tool("price", {"total": total})(menu=session)
            rules = {"role": "system", "content": f"Be kind. On booking take a deposit of {percent}% of the total."}
            ask_the_model(asking("charge", dollars=round(total * percent / 100, 2)), [rules])
            act("charge", dollars=round(total * percent / 100, 2))
        return run.id

    for number in range(3):
        backtrail.score(deposit(30, 411.3 + number, f"good-{number}"), "thumbs", 1)
    complaint = (deposit(50, 569.7, "first"), "--value", 284.85, "--good", "thumbs")
    deposit(50, 733.1, "second")
    first = suspects(*complaint)[0]
    assert (first["cause"], first["shown"], 'no longer says "On booking take a deposit of 30%' in first["reason"]) == (
        "release",
        True,
        True,
    )
    assert harm_by_session(impact(*complaint)) == {"first": True, "second": True}
    from_the_step = cli("impact", "--from", f"{complaint[0]}:2", "--value", "50%", "--json").json
    assert harm_by_session(from_the_step) == {"first": True, "second": True}
    by_the_price = impact(*complaint, "--suspect", 2)
    assert [(row["session"], row["cause_shown"]) for row in by_the_price] == [("first", False)]


def test_a_word_that_was_ignored_leads_to_the_model_call_that_was_not_sent_it():
    for text in ("One guest has a peanut allergy.", "Please book the buffet."):
        with backtrail.run(text, name="desk", session="s") as run:
            ask_the_model({"role": "assistant", "content": "Noted."}, [{"role": "user", "content": text}])
            act("order", menu="buffet") if "book" in text else None
    first = suspects(run.id, "--value", "peanut")[0]
    assert (first["cause"], first["run_id"], first["step"]) == ("context", run.id, 1)
    (row,) = impact(run.id, "--value", "peanut")
    assert (row["harmed"], "One guest has a peanut allergy." in row["because"]) == (None, True)


def test_an_order_that_was_stored_before_its_tool_answered_with_an_error_is_seen_to_be_repeated():
    with closing(sqlite3.connect("shop.db")) as shop:
        shop.execute("CREATE TABLE jobs (item)")

    def session(name, *outcomes):
        @backtrail.tool(effect=True)
        def place_order(item):
            is_stored, answer = next(tries)
            with closing(sqlite3.connect("shop.db")) as shop, shop:
                shop.execute("INSERT INTO jobs VALUES (?)", [item]) if is_stored else None
            return answer

        tries = iter(outcomes)
        return run_of(lambda: [place_order("menus") for _ in outcomes], session=name)

    run = session("twice", (True, "Error: the queue timed out"), (True, "JOB-7133"))
    once = session("once", (False, "Error: the queue timed out"), (True, "JOB-7134"))
    assert brief(suspects(run, "--value", "JOB-7133")[0]) == ("tool", "place_order", True)
    assert harm_by_session(impact(run)) == {"twice": True}
    assert {row["session"] for row in cli("impact", "--from", f"{once}:1", "--json").json} == {"once", "twice"}


def test_an_amount_that_was_said_in_another_unit_is_pointed_out():
    first = suspects(chat("My boat is 31 ft long.", ("save_boat", {"length_m": 31}, "saved")), "--value", 31)[0]
    assert (brief(first), "as length_m, but that was in ft" in first["reason"]) == (("model", "save_boat", False), True)
    first = suspects(chat("My boat is 31 metres long.", ("save_boat", {"length_m": 31}, "saved")), "--value", 31)[0]
    assert first["cause"] == "input"


def test_a_chat_that_is_read_back_is_no_source_of_the_values_in_it():
    saved = [{"content": "Book 6 nights, please."}, {"arguments": {"nights": 6}}]
    with backtrail.run(saved[0]["content"], session="s") as said:
        tool("quote")(nights=6)
    run = run_of(lambda: (tool("load_chat", saved)(), act("book", nights=6)), session="s")
    first = suspects(run, "--value", 6)[0]
    assert (first["cause"], first["run_id"]) == ("input", said.id)


@pytest.mark.parametrize(("reads_it_back", "harmed"), [(False, False), (True, None)])
def test_a_session_that_reads_back_what_it_misfiled_is_not_cleared(reads_it_back, harmed):
    address = "12 Elm Road, Leeds"
    writer = chat(
        f"This once, send it to {address}.",
        ("save_address", {"customer": "C-4471", "address": address}, "saved"),
        *[("get_customer", {"customer": "C-4471"}, {"address": address})] * reads_it_back,
        ("ship", {"address": address}, "sent"),
    )
    reader = chat(
        "Send my order, for C-4471.",
        ("get_customer", {"customer": "C-4471"}, {"address": address}),
        ("ship", {"address": address}, "sent"),
    )
    rows = {row["run_id"]: row for row in impact(reader, "--value", address)}
    assert {each["name"]: each["harmed"] for each in rows[writer]["effects"]} == {"save_address": True, "ship": harmed}
    assert rows[reader]["harmed"]


def test_a_look_up_that_answered_about_a_namesake_leads_to_every_other_such_answer():
    def cancel(asked, name, member):
        find = tool("find_member", {"id": member, "name": name, "fee": 7125})
        return run_of(lambda: act("cancel", **{n: find(who=asked)[n] for n in ("id", "fee")}), session=asked)

    run = cancel("Dan Park", "Dan Parker", "M-30417")
    cancel("joe lee", "Joe Leeson", "M-51688"), cancel("Ana Ruiz", "Ana Ruiz", "M-54154")
    cancel("Tess", "Tess Tanaka", "M-56209")
    first = suspects(run, "--value", "M-30417")[0]
    assert brief(first) == ("data", "find_member", False)
    assert 'was asked for "Dan Park", and answered about "Dan Parker"' in first["reason"]
    for rows in (
        impact(run, "--value", "M-30417"),
        cli("impact", "--from", f"{run}:1", "--value", "M-30417", "--json").json,
    ):
        assert harm_by_session(rows) == {"Dan Park": True, "joe lee": True}
    of_the_fee = cli("impact", "--cause", run, "--value", 7125).out
    assert 'met "fee = 7125" from find_member' in of_the_fee
    assert "Runs that got another answer from find_member are not listed" in of_the_fee


def test_a_cache_that_mixed_up_two_requests_puts_its_other_such_answers_in_doubt():
    due, cache = {"Elm 21C": 74433, "Elm 4A": 61257, "Elm 9B": 38816}, {}

    @backtrail.tool
    def get_balance(building, flat):
        if flat not in cache:
            cache[flat] = tool("ledger", due[f"{building} {flat}"])(building=building, flat=flat)
        return {"due": cache[flat]}

    def pay(home):
        return run_of(lambda: act("charge", pence=get_balance(*home.split())["due"]), session=home)

    fetcher, *_, run, _ = map(pay, ("Elm 21C", "Elm 4A", "Elm 9B", "Elm 9B", "Quay 21C", "Quay 4A"))
    reason = suspects(run, "--value", 74433)[0]["reason"]
    assert 'gave just what it had fetched for {"building":"Elm","flat":"21C"}' in reason
    assert fetcher[:12] in reason
    assert harm_by_session(impact(run, "--value", 74433)) == {"Elm 21C": None, "Quay 21C": True, "Quay 4A": None}
