"""`impact --from` on recorded runs: who was harmed, who is cleared, and of whom it is not known."""

import base64
import csv
import functools
import gzip
import io
import json
import os
import shelve
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from contextvars import Context
from pathlib import Path
from urllib.parse import quote

import httpx
import pandas
import pytest
from fastapi.testclient import TestClient
from starlette.background import BackgroundTask

import backtrail
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
from tests.refund_story import asking
from tests.support import cli, http_server

ADDRESS = "12 Elm Road, Leeds"


def tool(name, answer="ok", effect=False):
    def call(**_):
        if isinstance(answer, Exception):
            raise answer
        return answer() if callable(answer) else answer

    return backtrail.tool(name=name, effect=effect)(call)


def act(name="ship", answer="ok", **arguments):
    with suppress(ValueError, TimeoutError):
        tool(name, answer, effect=True)(**arguments)


def look_up(address=ADDRESS):
    return tool("look_up", {"address": address, "card": "CARD-7781"})(order="ORD-1001")["address"]


def price():
    return tool("price", 73519)()


def run_of(work, **options):
    with backtrail.run("Send ORD-1001", **options) as run:
        work()
    return run.id


def verdicts(runs, start, *words):
    """By each run's name, `harmed` and the reason. A run that is not listed is left out."""
    rows = {row["run_id"]: row for row in cli("impact", "--from", start, *words, "--json").json}
    return {name: (rows[run]["harmed"], rows[run]["reason"]) for name, run in runs.items() if run in rows}


HARMED, LOST = (True, "rests_on_fault"), (None, "value_not_followed")


def test_a_wrong_text_is_followed_into_longer_arguments_and_through_other_calls():
    def within_a_read():
        address = look_up()
        tool("plan", lambda: act(to=address))()

    def from_a_closure():
        address = look_up()
        act(answer=lambda: tool("post")(body=f"to {address}"), order="ORD-1001")

    def said_by_the_user_too():
        tool("profile", {"home": ADDRESS})()
        act(to=look_up())

    cases = {
        "suffix": (lambda: act(to=look_up() + ", UK"), HARMED),
        "message": (lambda: act("tell", text=f"Courier: take ORD-1001 to {look_up().upper()} today."), HARMED),
        "in JSON": (lambda: act(body=json.dumps({"label": [f"To: {look_up()}"]})), HARMED),
        "a part": (lambda: act(street=look_up().partition(",")[0]), HARMED),
        "another call": (lambda: act(depot=tool("route", {"depot": "DEPOT-55"})(to=look_up())["depot"]), HARMED),
        "within a read": (within_a_read, HARMED),
        "closure": (from_a_closure, HARMED),
        "read within a tool": (lambda: act(to=tool("helper", look_up)() + ", UK"), HARMED),
        "asked by the side effect": (lambda: act(answer=lambda: act("post", to=look_up()), order="ORD-1001"), HARMED),
        "asked, and used unseen": (lambda: act(answer=lambda: look_up() and "ok", order="ORD-1001"), LOST),
        "in a program's variable": (
            lambda: subprocess.run(["touch", "sent"], env=os.environ | {"TO": look_up()}),
            LOST,
        ),
        "left for later": (lambda: BackgroundTask(act, to=look_up()), (None, "run_incomplete")),
        "in a URL": (lambda: act(url=f"https://courier.example/?to={quote(look_up()[3:])}"), LOST),
        "abbreviated": (lambda: act(to=look_up().replace("Road", "Rd")), LOST),
        "cut short": (lambda: act(depot=look_up()[-5:-2].upper()), LOST),
        "run together": (lambda: act(depot=look_up()[-5:] + "hub"), LOST),
        "encoded": (lambda: act(label=base64.b64encode(look_up().encode()).decode()), LOST),
        "binary": (lambda: act(label=b"\xff" + look_up().encode()), LOST),
        "no arguments": (lambda: look_up() and act(), LOST),
        "two sources": (said_by_the_user_too, (None, "value_ambiguous")),
        "undeclared": (lambda: tool("send_parcel")(to=look_up()), (None, "effect_not_declared")),
        "no telling name": (lambda: tool("courier")(to=look_up()), (None, "effect_not_declared")),
        "only read with it": (lambda: tool("find_depot")(near=look_up()), (False, "no_side_effect")),
        "unrelated": (lambda: look_up() and act("note", order="ORD-1001", text="looked up"), (False, "other_sources")),
        "another field": (lambda: look_up() and act("pay", card="CARD-7781"), (False, "other_sources")),
        "beforehand": (lambda: (act(to="9 Elm Way"), look_up()), (False, "no_side_effect")),
        "right address": (lambda: act(to=look_up("3 Oak Lane, York") + ", UK"), None),
    }
    runs = {name: run_of(work) for name, (work, _) in cases.items()}
    expected = {name: verdict for name, (_, verdict) in cases.items() if verdict}
    first = runs["suffix"]
    for start, value in ((1, ADDRESS), (2, ADDRESS), (1, f"{ADDRESS}, UK"), (2, f"{ADDRESS}, UK")):
        assert verdicts(runs, f"{first}:{start}", "--value", value) == expected, (start, value)
    assert verdicts(runs, f"{first}:1") == expected | {"another field": (None, "value_ambiguous")}


def test_a_side_effect_that_failed_is_no_harm_and_one_of_unknown_outcome_is_unknown():
    def half_done():
        act("debit", cents=1)
        raise ValueError

    def failing_program(cents):
        with suppress(subprocess.CalledProcessError):
            subprocess.run(["sh", "-c", f"echo {cents} > charged; exit 1"], check=True)

    def in_a_transaction(ending):
        with closing(sqlite3.connect("shop.db")) as database:
            database.execute("INSERT INTO charges VALUES (?)", (price(),))
            ending(database)

    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("CREATE TABLE charges (cents)")
    not_made, unknown = (False, "effect_not_made"), (None, "effect_outcome_unknown")
    cases = {
        "made": (lambda: act(cents=price()), HARMED),
        "raised": (lambda: act(answer=ValueError("declined"), cents=price()), not_made),
        "refused": (lambda: act(answer={"error": "declined"}, cents=price()), not_made),
        "timed out": (lambda: act(answer=TimeoutError(), cents=price()), unknown),
        "a program failed": (lambda: failing_program(price()), unknown),
        "half done": (lambda: act(answer=half_done, cents=price()), unknown),
        "committed": (lambda: in_a_transaction(lambda database: database.commit()), HARMED),
        "rolled back": (lambda: in_a_transaction(lambda database: database.rollback()), not_made),
        "left open": (lambda: in_a_transaction(lambda database: None), unknown),
        "several sums": (lambda: act(cents=round(price() * 1.175 + 399)), LOST),
    }
    runs = {name: run_of(work) for name, (work, _) in cases.items()}
    asked = (f"{runs['made']}:1", "--value", "73519")
    assert verdicts(runs, *asked) == {name: verdict for name, (_, verdict) in cases.items()}
    undo = csv.DictReader(io.StringIO(cli("impact", "--from", *asked, "--csv").out))
    assert {row["run_id"]: row["state"] for row in undo} == {
        runs["made"]: "committed",
        runs["committed"]: "committed",
        runs["timed out"]: "unknown",
        runs["half done"]: "unknown",
        runs["a program failed"]: "unknown",
        runs["left open"]: "uncommitted",
    }


def test_a_run_that_cannot_be_read_is_listed_as_unknown_everywhere(home):
    runs = {name: run_of(lambda: act(cents=price())) for name in ("full", "lost", "damaged")}
    runs["bare"] = run_of(lambda: act(cents=price()), tier=0)
    runs["idle"] = run_of(price)
    runs["read first"] = run_of(price, session="a")
    runs["bare later turn"] = run_of(lambda: act(cents=73519), session="a", tier=0)
    runs["bare first turn"] = run_of(price, session="b", tier=0)
    runs["paid later"] = run_of(lambda: act(cents=73519), session="b")
    runs["stranger"] = run_of(lambda: act(cents=73519), tier=0)
    with backtrail.run() as still_open:
        price()
        assert Context().run(cli, "runs").status == 0  # a new context, or the open run would record the command
        shutil.rmtree(home / "blobs/default/run" / runs["lost"])
        for path in (home / "blobs/default/run" / runs["damaged"]).glob("*.bundle"):
            path.write_bytes(path.read_bytes()[:40])
        runs["open"] = still_open.id
        found = Context().run(verdicts, runs, f"{runs['full']}:1", "--value", "73519")
    not_kept = (None, "payload_not_kept")
    assert found == {
        "full": HARMED,
        "lost": (None, "run_not_stored"),
        "damaged": (None, "run_altered"),
        "open": (None, "run_incomplete"),
        "idle": (False, "no_side_effect"),
        "read first": (False, "no_side_effect"),
        **dict.fromkeys(("bare", "bare later turn", "bare first turn", "paid later"), not_kept),
    }
    said = cli("impact", "--from", f"{runs['full']}:1", "--value", "73519").out
    assert said.startswith("10 runs met, or may have met, ")
    for words in ("At least 1 acted on it", "For 6 runs it is not known", "cleared: 3 runs"):
        assert words in said, said
    assert f"{runs['lost'][:12]} run_not_stored" in " ".join(said.split())
    with TestClient(make_app(open_deployment()), base_url="http://localhost") as console:
        page = console.get(f"/runs/default/{runs['full']}/harmed?step=1&value=73519").text
    assert "1 run harmed and 6 not known, of 10 exposed" in page
    assert (page.count(">not known<"), page.count(">exposed only<")) == (6, 3)
    assert "The run is not in the store." in page


def test_a_value_that_only_decides_what_a_run_does_clears_nobody_who_acted():
    def decide(acts):
        if tool("screen", {"verdict": "trusted"})()["verdict"] == "trusted" and acts:
            act(order="ORD-1001")

    runs = {"acted": run_of(lambda: decide(True)), "idle": run_of(lambda: decide(False))}
    assert verdicts(runs, f"{runs['acted']}:1", "--value", "trusted") == {
        "acted": (None, "may_have_decided"),
        "idle": (False, "no_side_effect"),
    }


def test_a_value_that_the_code_supplied_is_looked_for_in_every_run_of_the_release():
    runs = {
        "same": run_of(lambda: act(text="Pay to account GB-4471")),
        "reworded": run_of(lambda: act(text="GB-4471 is the account")),
        "another": run_of(lambda: act(text="Pay to account GB-9999")),
        "given": run_of(lambda: act(text=tool("account", "GB-1234")())),
        "bare": run_of(lambda: act(text="Pay to account GB-4471"), tier=0),
    }
    assert verdicts(runs, f"{runs['same']}:1", "--value", "GB-4471") == {
        "same": HARMED,
        "reworded": HARMED,
        "another": LOST,
        "given": (False, "other_sources"),
        "bare": (None, "payload_not_kept"),
    }


def test_an_imported_run_is_never_cleared():
    def imported(name, arguments):
        messages = [{"role": "user", "content": "Send it"}, asking("get_address")]
        messages += [{"role": "tool", "content": ADDRESS}, asking(name, **arguments), {"role": "tool", "content": "ok"}]
        Path("chat.json").write_text(json.dumps(messages))
        cli("import", "chat.json")
        return next(row["run_id"] for row in cli("runs", "--json").json if row["run_id"] not in runs.values())

    runs = {}
    runs["sent"] = imported("send_parcel", {"to": ADDRESS})
    runs["dispatched"] = imported("dispatch", {"to": ADDRESS})
    assert verdicts(runs, f"{runs['sent']}:2", "--value", ADDRESS) == {
        "sent": HARMED,
        "dispatched": (None, "effect_not_declared"),
    }


def test_a_run_is_not_cleared_when_the_value_went_where_no_argument_shows_it():
    def in_a_batch():
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as database, suppress(sqlite3.IntegrityError):
            database.execute("CREATE TABLE t (cents NOT NULL)")
            database.executemany("INSERT INTO t VALUES (?)", [[price()], [None]])

    runs = {
        "charged": run_of(lambda: act("charge", cents=price())),
        "written": run_of(lambda: Path("invoice.txt").write_text(f"Due: {price()}")),
        "written in dollars": run_of(lambda: Path("dollars.txt").write_text(f"Due: {price() // 100}")),
        "compared": run_of(lambda: price() > 500 and act("cancel", order="ORD-1001")),
        "half stored": run_of(in_a_batch),
        "only read": run_of(price),
    }
    assert verdicts(runs, f"{runs['charged']}:1", "--value", "73519") == {
        "charged": HARMED,
        "written": HARMED,
        "written in dollars": LOST,
        "compared": (None, "may_have_decided"),
        "half stored": (None, "effect_outcome_unknown"),
        "only read": (False, "no_side_effect"),
    }


def test_a_value_is_followed_into_a_key_a_header_and_the_rows_that_a_library_writes():
    def account():
        return tool("rates", {"account": "DE4450010517", "bank": "Nord"})()["account"]

    def shelve_it(value):
        with shelve.open("payouts") as shelf:
            shelf["to"] = value

    def store(value):
        with closing(sqlite3.connect("payouts.db")) as database:
            pandas.DataFrame({"to": [value]}).to_sql("payouts", database, if_exists="append")

    with http_server(lambda handler, _: handler.reply({})) as (url, _):
        runs = {
            "key": run_of(lambda: act("pay", split={account(): "all"})),
            "header": run_of(lambda: httpx.post(url, json={"order": "ORD-1001"}, headers={"Account": account()})),
            "part": run_of(lambda: httpx.post(url, json={"order": "ORD-1001"}, headers={"Account": account()[2:]})),
            "gzip": run_of(lambda: httpx.post(url, content=gzip.compress(account().encode(), mtime=0))),
            "rows": run_of(lambda: store(account())),
            "table": run_of(lambda: pandas.DataFrame({"to": [account()]}).to_csv("payouts.csv")),
            "parquet": run_of(lambda: pandas.DataFrame({"to": [account()]}).to_parquet("payouts.parquet")),
            "shelf": run_of(lambda: shelve_it(account())),
            "rows before": run_of(lambda: (store("none"), account())),
        }
    assert verdicts(runs, f"{runs['key']}:1", "--value", "DE4450010517") == {
        "key": HARMED,
        "header": HARMED,
        "part": LOST,
        "gzip": LOST,
        "rows": (None, "effect_not_declared"),
        "table": (None, "effect_not_declared"),
        "parquet": LOST,
        "shelf": (None, "run_incomplete"),
        "rows before": (False, "no_side_effect"),
    }


def test_an_amount_that_stands_in_the_data_and_can_also_be_worked_out_from_the_fault_is_ambiguous():
    def refund(**order):
        tool("get_order", order)()
        act("refund", cents=order["cents"] * tool("policy", {"percent": 50, "days": 30})()["percent"] // 100)

    runs = {"plain": run_of(lambda: refund(cents=7420)), "twice": run_of(lambda: refund(cents=4998, unit_cents=2499))}
    assert verdicts(runs, f"{runs['plain']}:2", "--value", "50") == {
        "plain": HARMED,
        "twice": (None, "value_ambiguous"),
    }


def test_a_run_that_got_the_value_from_a_cache_is_unknown_and_one_that_was_given_it_is_not_listed():
    cached, ids = functools.cache(look_up), []
    for name in ("first", "cached"):
        with backtrail.run(session=name) as run:
            act(to=cached())
        ids.append(run.id)
    with backtrail.run(session="given", task=ADDRESS):
        act(to=ADDRESS)
    runs = cli("impact", "--from", f"{ids[0]}:1", "--value", ADDRESS, "--json").json
    assert [(run["session"], run["harmed"]) for run in runs] == [("first", True), ("cached", None)]
    assert "a cache may have" in runs[1]["because"]


def test_a_cell_that_begins_like_a_formula_stays_text():
    run = run_of(lambda: act("=cmd", cents=price()))
    (row,) = csv.DictReader(io.StringIO(cli("impact", "--from", f"{run}:1", "--value", 73519, "--csv", "-").out))
    assert row["name"] == "'=cmd"


def lines_run_by(*command):
    """In the code that follows values. Unlike a time, it is the same on every machine."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if "/forensics/" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        done = cli(*command)
    finally:
        sys.settrace(before)
    assert done.status == 0, done.err
    return count


def test_the_work_of_following_a_value_that_stands_in_every_step_grows_as_the_run_does():
    amounts = {30: "1234.56", 60: "2345.67", 120: "3456.78"}

    @backtrail.agent
    def desk(length):
        for order in (f"order {'x' * each}" for each in range(length)):
            tool("find_order", {"amount": amounts[length], "note": f"{order} is owed {amounts[length]}"})(order=order)
            act("refund", amount=amounts[length])

    for length in amounts:
        desk(length)
    runs = zip(reversed(cli("runs", "--json").json), amounts.values(), strict=True)
    short, middle, long = (lines_run_by("impact", "--from", f"{run['run_id']}:1", "--value", n) for run, n in runs)
    assert (long - middle) / (middle - short) == pytest.approx(2, abs=0.1)


def test_two_results_that_share_only_the_moment_of_their_making_are_not_the_same():
    now = round(time.time(), 3)
    runs = [run_of(tool("fx", {"rate": rate, "served_at": now})) for rate in (0.9612, 0.9612, 1.0873)]
    listed = cli("impact", "--from", f"{runs[0]}:1", "--json").json
    assert {row["run_id"] for row in listed} == set(runs[:2])
