"""`drift` finds changes, says when and in which release they began, and keeps quiet about chance."""

import itertools
import random

import pytest
from scipy import stats

from backtrail.forensics.drift.chance import false_discovery_rates, fisher
from backtrail.forensics.drift.changes import drift_in
from backtrail.queries.drift import Sample
from tests.agents.gym import BOOK, CAREFUL, CARELESS, FIND, visit
from tests.support import cli, sql

MINUTE_US = 60 * 10**6


class Traffic:
    """Rows as ClickHouse gives them, a minute apart."""

    def __init__(self, seed=0):
        self.runs, self.scores, self.random, self._sessions = [], [], random.Random(seed), itertools.count()

    def add(self, sessions, release="r1", *, turns=1, checks=0.6, fails=0.02, rating=4, version="", **fields):
        """A session's turns are all alike."""
        for session in itertools.islice(self._sessions, sessions):
            has_checked, has_failed = self.random.random() < checks, self.random.random() < fails
            for _ in range(turns):
                at = len(self.runs)
                seconds = fields.get("seconds", 2) * self.random.lognormvariate(0, 0.5)
                run = {
                    "tenant": "default", "agent": "desk", "run_id": f"run{at}", "cluster": str(session), "weight": 1,
                    "release": release, "release_name": "", "state": "sealed", "ending": "returned", "verdict": "",
                    "started_us": at * MINUTE_US, "ended_us": at * MINUTE_US + int(seconds * 1e6), "tier": 3,
                    "tools_called": ["book", *["check"] * has_checked], "tools_failed": ["book"] * has_failed,
                    "tools_refused": [], "models": ["m1"],
                    "cost_usd": fields.get("dollars", 0.01) * self.random.lognormvariate(0, 0.5),
                }  # fmt: skip
                self.runs.append(run | {name: value for name, value in fields.items() if name in run})
                mean = min(max(round(self.random.gauss(rating, 1)), 1), 5)
                score = {"score": "stars", "mean": mean, "its_version": version, "scored_us": at}
                self.scores.append({"tenant": "default", "run_id": f"run{at}", **score})
        return self

    def drift(self, since_us=0):
        return drift_in(Sample(self.runs, self.scores, since_us, 0))

    def changes(self):
        return [(each.measure, each.name, each.release, each.status) for each in self.drift().changes]


def test_the_statistics_are_scipys():
    draw = random.Random(1)
    for _ in range(200):
        totals = [draw.randint(1, 400) for _ in range(2)]
        one, other = (draw.randint(0, total) for total in totals)
        expected = stats.fisher_exact([[one, totals[0] - one], [other, totals[1] - other]]).pvalue
        assert fisher(one, totals[0], other, totals[1]) == pytest.approx(expected, rel=1e-6)
    chances = [draw.random() ** 3 for _ in range(40)]
    assert false_discovery_rates(chances) == pytest.approx(stats.false_discovery_control(chances))


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"checks": 0.2}, {("calls", "check")}),
        ({"fails": 0.25}, {("fails", "book")}),
        ({"tools_refused": ["book"]}, {("refused", "book")}),
        ({"ending": "raised"}, {("endings", "raised")}),
        ({"models": ["m2"]}, {("model", "m1"), ("model", "m2")}),
        ({"rating": 3}, {("score", "stars")}),
        ({"dollars": 0.02}, {("cost", "")}),
        ({"seconds": 5}, {("latency", "")}),
        ({"rating": 3, "version": "2"}, set()),
        ({"tools_refused": ["book"], "tier": 0}, set()),
    ],
)
def test_each_measure_is_found_in_its_release(change, found):
    changes = Traffic().add(150).add(100, "r2", **change).drift().changes
    assert {(each.measure, each.name) for each in changes} == found
    assert all((each.release, each.since_us, each.runs) == ("r2", 150 * MINUTE_US, 100) for each in changes)


@pytest.mark.parametrize("turns", [1, 8])
def test_unchanged_traffic_is_seldom_reported_even_if_the_turns_of_a_session_are_alike(turns):
    alarms = [bool(Traffic(seed).add(40, turns=turns).add(40, "r2", turns=turns).changes()) for seed in range(60)]
    assert sum(alarms) <= 3


def test_a_small_change_among_many_runs_is_not_reported():
    assert Traffic().add(4000, checks=0.5).add(4000, "r2", checks=0.56, dollars=0.011).changes() == []


def test_a_change_within_a_release_is_dated_and_not_put_down_to_the_release():
    traffic = Traffic().add(200).add(200, "r2").add(90, "r2", fails=0.7)
    (change,) = traffic.drift().changes
    assert (change.measure, change.is_by_release, change.status) == ("fails", False, "ongoing")
    assert abs(change.since_us / MINUTE_US - 400) <= 5
    assert traffic.drift(since_us=430 * MINUTE_US).changes == []
    assert {status for *_, status in traffic.add(200, "r2").changes()} <= {"over", "recovery"}


def test_a_change_goes_on_through_later_releases_until_a_fix_or_a_rollback():
    def regressed():
        return Traffic().add(100).add(100, "r2", checks=0)

    assert regressed().add(100, "r3", checks=0).changes() == [("calls", "check", "r2", "ongoing")]
    assert regressed().add(2, "r3", checks=0).changes() == [("calls", "check", "r2", "ongoing")]
    assert regressed().add(50).changes() == [("calls", "check", "r2", "over")]
    assert regressed().add(100, "r3").changes() == [
        ("calls", "check", "r3", "recovery"),
        ("calls", "check", "r2", "over"),
    ]


def test_an_outage_that_spans_releases_is_not_put_down_to_any_and_does_not_revive_an_old_change():
    traffic = Traffic().add(100).add(100, "r2", fails=0.8).add(100, "r3").add(100, "r4").add(60, "r4", fails=1)
    traffic.add(100, "r5", fails=1)
    found = [(each.release, each.is_by_release, each.status) for each in traffic.drift().changes]
    assert found == [("r4", False, "ongoing"), ("r3", True, "recovery"), ("r2", True, "over")]
    assert [(release, status) for *_, release, status in traffic.add(100, "r6").changes()[:2]] == [
        ("r6", "recovery"),
        ("r4", "over"),
    ]


def test_too_few_runs_are_not_called_unchanged():
    few, enough = Traffic().add(4).add(2, "r2", checks=0).drift(), Traffic().add(60).drift()
    assert (few.compared, few.too_few, enough.compared, enough.too_few) == ([], ["desk"], ["desk"], [])


def test_a_tool_that_each_session_called_once_is_missed_within_a_few_sessions_and_the_runs_can_be_listed():
    for number in range(20):
        release, session = ("gym-1", f"s{number}") if number < 15 else ("it's 2", f"s{number}")
        last = [visit(*calls, session=session, release=release) for calls in ([], CAREFUL if number < 15 else CARELESS)]
    visit(FIND, BOOK, tenant="other")
    (change,) = (each for each in cli("drift", "--agent", "DESK", "--json").json if each["measure"] == "calls")
    assert [change[name] for name in ("name", "before", "after", "runs")] == ["check_waiver", 0.5, 0, 10]
    assert change["release"] == cli("show", last[0], "--json").json["release"]
    assert len(sql(f"SELECT run_id FROM runs WHERE {change['where']}")) == 10
    assert "Runs that call check_waiver fell from 50% to 0%, over 10 runs." in cli("drift").out
    assert "no agent named 'nobody'" in cli("drift", "--agent", "nobody").err


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_is_found_though_every_release_that_has_it_is_small(seed):
    traffic = Traffic(seed).add(300, "good", checks=0.25).add(20, "fine", checks=0.25)
    for number in range(8):
        traffic.add(12, f"bad{number}", checks=0)
    change = traffic.drift().changes[0]
    assert (change.name, change.status, change.runs > 70) == ("check", "ongoing", True)
    assert "bad0" in change.when or change.release == "fine"
    assert ("still in bad7" in change.when, "release =" in change.describe()["where"]) == (True, False)


def test_many_small_releases_that_change_nothing_seldom_raise_anything():
    def frequent(seed):
        traffic = Traffic(seed)
        for number in range(15):
            traffic.add(20, f"r{number}")
        return traffic.changes()

    assert sum(bool(frequent(seed)) for seed in range(20)) <= 1


def test_a_release_too_brief_to_clear_is_named_beside_the_one_that_shows_the_change():
    def blamed(brief):
        (change,) = (
            Traffic()
            .add(300, "v1", checks=0.25)
            .add(brief, "brief", checks=0.25 * (brief > 10))
            .add(250, "next", checks=0)
            .drift()
            .changes
        )
        return change.when.partition("UTC, ")[2]

    assert blamed(10) == "with release next or just before it (brief had too few runs to tell)"
    assert blamed(60) == "with release next"
