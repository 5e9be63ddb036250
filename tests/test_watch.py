"""`watch` with no server, and the console's pages of what it found."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import backtrail
from infra.native import free_port
from tests.agents.gym import CAREFUL, CARELESS, visit
from tests.browser import browsing, faults_of, serving
from tests.judging import write_checks
from tests.support import cli, eventually, http_server, shell, sql

MONITOR = """
[[monitors]]
name = "Unchecked <bookings>"
every = "1s"
sql = "SELECT session, count() AS runs FROM runs JOIN scores USING (tenant, run_id) WHERE flagged GROUP BY session;"
"""


@pytest.fixture(autouse=True)
def checks(home):
    write_checks()


def configure(*evaluators, more=""):
    names = json.dumps([f"checks:{name}" for name in evaluators])
    Path("backtrail.toml").write_text(f'evaluators = {names}\nconsole_url = "http://console"\n{more}')


def once():
    return shell("watch", "--once", "--json")


def scores(name):
    return {row["run_id"]: row["value"] for row in sql(f"SELECT run_id, value FROM scores WHERE name = '{name}'")}


@contextmanager
def watching(*words):
    with subprocess.Popen([sys.executable, "-m", "backtrail", "watch", *words]) as process:
        try:
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0


def test_live_runs_and_growing_sessions_are_scored_while_another_evaluator_hangs():
    configure("waiver_first", "turns", "stuck")
    first, port = visit(*CARELESS, session="s"), free_port()
    with watching("--listen", str(port)):
        eventually(lambda: scores("turns") == {first: 1})
        assert "another `backtrail watch` is running" in once().err
        second = visit(*CAREFUL, session="s")
        eventually(lambda: (scores("turns"), scores("waiver_first")) == ({second: 2}, {first: 0, second: 1}))
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics").text
    assert 'backtrail_watch_flagged_total{evaluator="waiver_first"} 1.0' in metrics
    assert 'backtrail_watch_lag_runs{evaluator="stuck"} 2.0' in metrics
    assert sql("SELECT name FROM unscored") == []


def test_a_bad_release_a_monitor_and_a_failing_evaluator_each_alert_once_and_resolve():
    for number in range(40):
        last = visit(
            *(CAREFUL if number < 25 else CARELESS), release=f"gym-{1 + number // 25}", session="s" * (number > 38)
        )
    visit(said="raise"), visit(said="raise"), visit(said="raise")
    configure("waiver_first", "unruly", more=MONITOR)
    done = once()
    assert (done.status, sorted((each["code"], each["subject"]) for each in done.json["firing"])) == (
        1,
        [
            ("DRIFT", "desk"),
            ("EVALUATOR_FAILING", "unruly"),
            ("Unchecked <bookings>", ""),
            ("Unchecked <bookings>", "s"),
        ],
    )
    with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
        route = f'[[alerts]]\nkind = "slack"\nurl = "{url}"\n'
        configure("waiver_first", "unruly", more=MONITOR + route)
        assert [each["scored"] for each in once().json["evaluators"]] == [0] * 5
        assert len(seen) == 4  # a new route hears of what is firing
        told = next(text for _, _, body in seen if "DRIFT" in (text := json.loads(body)["text"]))
        release = cli("show", last, "--json").json["release"]
        assert "Runs that call check_waiver fell from 89% to 0%, since 20" in told  # 25 of gym-1's 28 runs
        assert f"with release gym-2 {release[:12]}." in told
        assert "http://console/runs?agent=desk" in told

        assert cli("rebuild").status == 0
        assert (once().status, len(seen), len(scores("waiver_first"))) == (1, 4, 40)

        for _ in range(20):
            visit(*CAREFUL, release="gym-3")
        Path("checks.py").write_text(Path("checks.py").read_text().replace('!= "raise"', '!= "never"'))
        cli("evaluate", "checks:unruly", "--save")
        configure("waiver_first", "unruly", more=route)
        assert (once().status, [b": resolved" in body for _, _, body in seen[4:]]) == (0, [True] * 4)
    assert {row["status"] for row in sql("SELECT status FROM alerts")} == {"resolved"}


def test_a_monitor_that_breaks_resolves_nothing_and_says_so():
    broken = "SELECT run_id FROM runs WHERE NOT throwIf(session = 'poison') AND session = 'bad'"
    configure(more=f'built_in_evaluators = false\n[[monitors]]\nname = "bad"\nevery = 1\nsql = "{broken}"')
    run = visit(session="bad")

    def firing():
        return {row["code"]: row["link"] for row in sql("SELECT * FROM alerts WHERE status = 'firing'")}

    with watching():
        eventually(lambda: firing() == {"bad": f"/runs/default/{run}"})
        poison = visit(session="poison")
        eventually(lambda: firing().keys() == {"bad", "MONITOR_FAILING"})
        assert cli("erase", poison).status == 0
        eventually(lambda: firing().keys() == {"bad"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('evaluators = ["checks:turns", "./checks:turns"]', "cannot load"),
        ('evaluators = ["checks:turns", "checks.py:turns"]', "two evaluators are named turns"),
        ('[[monitors]]\nname = "m"\nsql = "SELECT nothing FROM runs"', "the monitor m: ClickHouse refused"),
        ('[[monitors]]\nname = "m"\nsql = "SELECT 1"\nevery = "5 fortnights"', "monitors.0.every"),
    ],
)
def test_a_mistake_in_the_settings_is_found_at_the_start(settings, message):
    Path("backtrail.toml").write_text(settings)
    done = cli("watch", "--once")
    assert (done.status, message in done.err) == (2, True), done.err


def test_the_console_opens_with_the_change_and_flagged_runs_are_reviewed_by_keyboard():
    ids = [visit(*(CAREFUL if number < 25 else CARELESS), release=f"gym-{1 + number // 25}") for number in range(37)]
    with pytest.raises(KeyError), backtrail.run(name="other"):
        raise KeyError("<b>")
    configure("waiver_first", more=MONITOR)
    assert once().status == 1
    with serving() as client, browsing() as page:
        page.goto(str(client.base_url))
        expect(page.locator("#firing .tag")).to_have_text(["Unchecked <bookings>", "DRIFT"])
        assert faults_of(page) == []
        page.get_by_role("link", name="Runs that call check_waiver fell from 100% to 0%").click()
        expect(page.locator("#count")).to_have_text("12 runs")
        page.get_by_role("link", name="Flagged").click()
        expect(page.locator("tr", has_text="waiver_first")).to_contain_text("12 of 37 scored")
        expect(page.locator("tr", has_text="KeyError")).to_contain_text("other")
        assert faults_of(page) == []
        page.get_by_role("link", name="Review waiver_first").click()
        for key, place in (("j", "2 of 12 · 12"), ("b", "3 of 12 · 11"), ("k", "2 of 12 · 11"), ("k", "1 of 12 · 11")):
            page.wait_for_load_state()
            page.keyboard.press(key)
            expect(page.locator(".review")).to_contain_text(f"{place} not reviewed")
        expect(page.locator("#scores")).to_contain_text("find_member then book_class")
        assert faults_of(page) == []
        page.get_by_role("link", name="Lineage").click()
        page.wait_for_url("**view=lineage**")
        page.keyboard.press("g")
        expect(page.locator(".review")).to_contain_text("2 of 12 · 10 not reviewed")
    assert scores("review") == {ids[-1]: 1, ids[-2]: 0}
