"""What the gate makes of a replay's findings. The replays here are made up, so that each rule is tried alone."""

from types import SimpleNamespace

import pytest

import backtrail
from backtrail.forensics.gating.gate import Comparison, Gate, Terms, compare
from backtrail.replay.plan import Blocked, Divergence, Effect, Observed, Reason, Why
from tests.support import verified

CHARGE = Effect(name="charge", arguments={"cents": 5}, step=1)
SHIP = Effect(name="ship", arguments={"cents": 5}, step=2)
OTHER_CHARGE = Effect(name="charge", arguments={"cents": 6})
STOP = Divergence(kind="unrecorded", message="a new request")
CRASH = {"ending": "raised", "uncaught": "KeyError: 'id': gone", "outcome": "gone"}
CHARGED_OTHERWISE = ("charge(cents=5)", "charge(cents=6)")


@pytest.fixture
def judge():
    """Compares a run that charged and shipped with a replay that differs from it in the fields given."""
    with backtrail.run("an order", tenant="acme") as run:
        for name in ("charge", "ship"):
            backtrail.tool(lambda cents: None, name=name, effect=True)(5)
        run.outcome = "done"
    recorded = verified()

    def compared(reasons=(), may_change=False, terms=None, **changes):
        same = {"ending": "returned", "outcome": "done", "has_outcome": True, "effects": [CHARGE, SHIP]}
        observed = Observed(**same | changes)
        report = SimpleNamespace(run_id=run.id, outcome=observed.outcome, reasons=list(reasons))
        replayed = SimpleNamespace(verified=recorded, experiment=SimpleNamespace(report=report, observed=observed))
        comparison = compare(replayed, Terms(expected=[recorded.graph.key] * may_change, **terms or {}))
        assert (comparison.run_id, comparison.tenant) == (run.id, "acme")
        return comparison

    return compared


def test_each_difference_is_a_change_and_is_shown(judge):
    written = Effect(name="write", arguments="a.csv", step=3)
    for changes, rows in [
        ({"effects": [CHARGE]}, [("ship(cents=5)", "nothing")]),
        ({"effects": [CHARGE, SHIP, OTHER_CHARGE]}, [("nothing", "charge(cents=6)")]),
        ({"effects": [OTHER_CHARGE, SHIP]}, [CHARGED_OTHERWISE]),
        ({"effects": [OTHER_CHARGE, OTHER_CHARGE, SHIP]}, [CHARGED_OTHERWISE, ("nothing", "charge(cents=6)")]),
        ({"effects": [OTHER_CHARGE], "stopped": STOP, "ending": ""}, [CHARGED_OTHERWISE]),
        ({"effects": [OTHER_CHARGE, SHIP], "outcome": "other"}, [CHARGED_OTHERWISE]),
        ({"effects_left_out": [written]}, [("write('a.csv')", "nothing")]),
        ({"reordered": ("charge", "ship")}, [("charge, then ship", "ship does not wait for charge")]),
        ({"outcome": "other"}, [("ended with done", "ends with other")]),
        ({"ending": "raised", "outcome": 2}, [("ended with done", "raises SystemExit: 2")]),
        ({"blocked": [Blocked(kind="program", attempt=name) for name in "ab"]}, [("nothing", "blocked('a')")]),
        (
            CRASH | {"effects": [CHARGE]},
            [("ended with done", "raises KeyError: 'id': gone"), ("ship(cents=5)", "nothing")],
        ),
    ]:
        comparison = judge(**changes)
        assert (comparison.verdict, comparison.expected, comparison.rows()) == ("changed", False, rows)


def test_a_replay_that_did_not_reach_its_end_is_unknown(judge):
    assert judge().verdict == "same"
    for changes in ({"ending": ""}, {"stopped": STOP}, {"missing": ["step 1"]}):
        assert judge(**changes).verdict == "unknown"
        assert judge(**changes, effects=[CHARGE], outcome="other").verdict == "unknown"
    assert judge([Reason(why=Why.EFFECT_NOT_COMPARED, text="a file was too large")]).why == "a file was too large"


def test_a_run_that_is_the_same_says_what_it_read_from_today(judge):
    reasons = [Reason(why=Why.ASSUMED, text="a variable"), Reason(why=Why.READ_TODAYS, text="rates.csv")]
    assert [(each.verdict, each.why, each.read_from_today) for each in (judge(reasons), judge())] == [
        ("same", "", "rates.csv"),
        ("same", "", ""),
    ]


def test_ignoring_the_outcome_ignores_no_crash(judge):
    terms = {"ignores_outcome": True}
    assert [judge(terms=terms, **each).verdict for each in ({"outcome": "other"}, CRASH)] == ["same", "changed"]
    assert judge(terms=terms, **CRASH).outcomes == ("done", "gone")
    assert judge(effects=[CHARGE]).outcomes is None


def test_only_a_change_that_was_seen_and_is_no_breakage_is_expected(judge):
    def outcome(**changes):
        comparison = judge(may_change=True, **changes)
        return "expected" if comparison.expected else comparison.verdict

    stopped = {"effects": [OTHER_CHARGE], "stopped": STOP, "ending": ""}
    assert outcome(effects=[CHARGE]) == "expected"
    assert outcome(**stopped, stopped_at_effect=True) == "expected"
    assert outcome(**stopped) == "unknown"
    assert outcome(**CRASH) == "changed"
    assert outcome(**CRASH, terms={"expected_errors": ["KeyError"]}) == "expected"
    assert outcome(blocked=[Blocked(kind="write", attempt="write a.db")]) == "changed"


def test_the_json_counts_and_lists_each_kind_of_run():
    fix = Comparison("fix", "changed", before=[CHARGE], after=[OTHER_CHARGE], is_whole=False, expected=True)
    crash = Comparison("crash", "changed", outcomes=("done", "gone"), new_error="KeyError", reordered=("a", "b"))
    runs = [Comparison("same", "same"), Comparison("lost", "unknown", "no payload"), fix, crash]
    assert Gate(runs, 0.5, ["release"], ["charge"]).describe() == {
        "runs": 4,
        "same": 1,
        "changed": 2,
        "unknown": 1,
        "unexpected": 1,
        "coverage": 0.75,
        "passed": False,
        "unfinished_runs": ["fix"],
        "unknown_runs": {"lost": "no payload"},
        "changed_tools": ["charge"],
        "releases": ["release"],
        **{name: [] for name in ("may_not_fit", "scores", "called_less", "same_without_source")},
        "noise": None,
        "usage": None,
        "cost_usd": None,
        "stopped": False,
        "assumptions": (),
        "options": (),
        "changes": [
            {"run_id": "fix", "before": [CHARGE.model_dump()], "after": [OTHER_CHARGE.model_dump()], "outcome": None}
            | {"session": "", "new_error": None, "reordered": None, "whole": False, "expected": True},
            {"run_id": "crash", "before": [], "after": [], "outcome": {"before": "done", "after": "gone"}}
            | {"session": "", "new_error": "KeyError", "reordered": ("a", "b"), "whole": True, "expected": False},
        ],
    }
    assert [Gate(runs[:3], least, [], []).counts()["passed"] for least in (0.66, 0.67)] == [True, False]
