"""What the console's pages say of costs, scores, mistakes and awkward values."""

import base64
import contextlib
import json
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

import backtrail as bt
from backtrail.console.values import show
from backtrail.providers.reading import read_answer
from backtrail.queries.moments import read_period
from tests.browser import browsing, faults_of, serving, text_of
from tests.support import cli, sql
from tests.test_import import MESSAGES, imported


def run_of(task, steps=1, **about):
    with bt.run(task, **{"name": "desk", **about}) as run:
        for number in range(steps):
            bt.tool(lambda n: {"share": 50 + n} if n else "", name="look_up")(number)
    return run.id


def test_the_search_box_takes_what_people_paste():
    cafe = run_of("A table at the Café Zoë", subjects=["mia@example.com"])
    other = run_of("A table for mail from bo@example.com", name="shop")
    cli("score", other, "thumbs", "0", "--comment", "Quite unhelpful")
    with serving() as client:
        for typed, run_id in {
            "cafe zoe": cafe, "mia@example.com table": cafe, "<mia@example.com>": cafe, "<bo@example.com>": other,
            "table SHOP": other, f"default/{other[:8]}": other, "unhelpful": other,
        }.items():  # fmt: skip
            listed = text_of(client.get("/runs", params={"q": typed}).text)
            assert [each for each in (cafe, other) if each[:12] in listed] == [run_id], typed
        assert '<details class="wide" open>' in client.get("/runs?since=some+time").text


def test_last_week_is_the_week_before_this_one():
    first, last = read_period("Last Week", datetime(2027, 1, 1, 12, tzinfo=UTC))
    assert (f"{first:%a %d %b %H}", f"{last:%a %d %b %H}") == ("Mon 21 Dec 00", "Sun 27 Dec 23")


def test_a_failure_and_what_is_not_known_are_said_wherever_the_run_is_shown(monkeypatch):
    with contextlib.suppress(KeyError), bt.run("ask", name="desk", session="chat") as failed:
        raise KeyError("order")
    run_of("of another tenant", session="chat", tenant="other")
    for actor, value in (("ann", 0), ("bob", 1234567)):
        monkeypatch.setenv("BACKTRAIL_ACTOR", actor)
        cli("score", failed.id, "thumbs", value)
    chat = imported({"messages": MESSAGES, "reward": 1}).json[0]["run_id"]
    with serving() as client:
        assert f"{failed.id} raised sealed" in text_of(client.get(f"/runs/default/{failed.id}").text)
        session = client.get("/sessions/default?name=chat").text
        assert all(words in text_of(session) for words in ("1 turn", "1 failed", "thumbs = 1234567"))
        assert "/runs?session=chat&amp;tenant=default" in session
        assert "1 run" in text_of(client.get("/runs?session=chat&tenant=default").text)
        assert all(
            words in text_of(client.get("/runs").text) for words in ("thumbs 0 to 1234567", "cost not known for 1 run")
        )
        effects = text_of(client.get(f"/runs/default/{chat}?view=effects").text)
        assert ("Not known: this run was imported" in effects, "1970" in effects) == (True, False)
        release = cli("release", "show", failed.id, "--json").json["release"]
        assert client.get(f"/releases/default/{release}?against=garbage").status_code == 404
        wrong = client.get(f"/runs/default/{failed.id}?step=9")
        assert (wrong.status_code, "it has 0 steps" in wrong.text, "Conversation" in wrong.text) == (404, True, True)


def test_one_old_run_does_not_flatten_the_charts_nor_a_period_move_a_first_run():
    def trajectory(moment):
        steps = [{"source": "user", "message": "Hi", "timestamp": moment}]
        return {"schema_version": "ATIF-v1", "agent": {"name": "desk", "version": "1"}, "steps": steps}

    now = datetime.now(UTC).replace(microsecond=0)
    imported([trajectory("2020-02-02T02:02"), *(trajectory(now.replace(microsecond=n).isoformat()) for n in range(9))])
    with serving() as client:
        assert "Each bar is one minute, in UTC. A few much older runs are not drawn" in text_of(client.get("/").text)
        assert "2020-02-02 02:02" in text_of(client.get("/?days=7").text)


def test_a_long_runs_steps_keep_their_place_and_a_note_is_saved_once_and_can_be_withdrawn():
    run_id = run_of("ask", steps=450)
    with serving() as client, browsing() as page:
        page.goto(f"{client.base_url}/runs/default/{run_id}")
        expect(page.locator(".talk li").nth(1)).to_contain_text("empty")
        page.get_by_label("Go to step").fill("410")
        page.get_by_role("button", name="Open").click()
        page.locator("#panel [rel=next]").click()
        expect(page.locator("#panel h2")).to_contain_text("Step 411")
        expect(page.get_by_role("link", name="Wrong result: share 460")).to_be_visible()
        page.get_by_role("link", name="Timeline").click()
        expect(page.locator("#panel h2")).to_contain_text("Step 411")
        page.get_by_role("link", name="Conversation").click()
        for text in ("First", "Second"):
            page.get_by_text("Add a score or a note to this step").click()
            page.locator("#panel button").click()
            page.locator("#panel textarea").fill(text)
            page.keyboard.press("Escape")
            with page.expect_navigation():
                page.locator("#panel form").evaluate("form => { form.requestSubmit(); form.requestSubmit(); }")
        expect(page.locator(".selected .score .text")).to_have_text(["First", "Second"])
        page.locator("#panel [rel=prev]").click()
        expect(page.locator("#panel h2")).to_contain_text("Step 410")
        page.get_by_role("link", name="Close").click()
        expect(page.locator("#view .pager").first).to_contain_text("401 to")
        page.get_by_role("button", name="Withdraw").first.click()
        expect(page.locator("#scores .text")).to_have_text(["Second"])


def test_a_withdrawn_score_is_gone_until_it_is_given_again(monkeypatch):
    run_id = run_of("ask")
    monkeypatch.setenv("BACKTRAIL_ACTOR", "bob")
    cli("score", run_id, "thumbs", 1)
    monkeypatch.setenv("BACKTRAIL_ACTOR", "ann")
    cli("score", run_id, "thumbs", 0)
    with serving() as client:
        path, own = f"/runs/default/{run_id}/scores", {"sec-fetch-site": "same-origin"}
        statuses = [
            client.post(f"{path}/withdraw", data=s, headers=own).status_code for s in client.get(f"/api{path}").json()
        ]
        assert statuses == [403, 303]
        assert "only a comment to leave a note" in client.post(path, data={"name": "x"}, headers=own).text
    assert (sql("SELECT author FROM scores"), bt.Client().runs(score="thumbs<1")) == ([{"author": "bob"}], [])
    cli("score", run_id, "thumbs", 0.5)
    assert sorted(score["value"] for score in bt.Client().run(run_id).scores) == [0.5, 1]


def test_an_open_runs_panel_follows_it_and_the_page_says_when_the_server_has_gone():
    with browsing(errors=["ERR_"]) as page:
        with serving() as client, bt.run("ask") as run:

            def pay():
                page.goto(f"{client.base_url}/runs/default/{run.id}?step=1")
                expect(page.locator("#panel")).to_contain_text("no ending")
                return "receipt-1"

            bt.tool(pay, name="pay", effect=True)()
            bt.tool(lambda: 1, name="mail", effect=True)()
            expect(page.locator("#panel")).to_contain_text("receipt-1")
            expect(page.locator("#tabs .tag")).to_have_text("2")
            page.route("**/progress", lambda route: route.abort())
            expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
        assert faults_of(page) == []


PNG = base64.b64encode(b"\x89PNG\r\n" + bytes(600)).decode()


@pytest.mark.parametrize(
    ("value", "shown", "hidden"),
    [
        ('{"version": 1.10}', "1.10", "1.1}"),
        (f"See ![chart](data:image/png;base64,{PNG}) here", "See ![chart](image 1, below) here</div><img", "AAAA)"),
        (
            "Totals:\n| a | b |\n| 1 | 2 |\nDone",
            '<div class="text columns" tabindex="0">| a | b |\n| 1 | 2 |\n</div>',
            "&lt;",
        ),
        ("Run:\n```sh\n<b>\n```", 'tabindex="0">```sh\n&lt;b&gt;\n```</div>', "<b>"),
    ],
    ids=["number", "image", "table", "code"],
)
def test_a_value_keeps_its_form(value, shown, hidden):
    assert (shown in show(value), hidden in show(value)) == (True, False)


def test_a_refusal_is_what_the_model_said():
    response = {"choices": [{"message": {"content": None, "refusal": "I cannot help."}}]}
    assert read_answer("chat", json.dumps(response).encode()).text == "I cannot help."
