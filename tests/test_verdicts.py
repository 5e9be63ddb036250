"""Every verdict starts as the weakest, and is earned."""

import dataclasses
import itertools
import random

import pytest

from backtrail.replay.matching.order import Repeated, Span, first_disorder
from backtrail.replay.plan import COUNTERFACTUAL, FULL, INCOMPLETE, LIVE, PARTIAL, Reason, Why
from backtrail.replay.verdicts import (
    GateFacts,
    ReplayFacts,
    gate_exit_status,
    judge_candidate,
    result_of,
    short_of_full,
    status_of,
)

WITNESSED = ReplayFacts(is_intact=True, release="same", witness="kernel")


def because(*kinds):
    return [Reason(why=why, text=f"because {why}") for why in kinds]


def test_facts_that_nobody_supplied_earn_nothing():
    assert status_of(ReplayFacts()) == INCOMPLETE
    assert status_of(ReplayFacts(is_intact=True)) == PARTIAL
    verdict, is_expected, why = judge_candidate(GateFacts(), may_change=True)
    assert (verdict, is_expected, why.why) == ("unknown", False, Why.DID_NOT_END)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, FULL),
        ({"witness": "python"}, FULL),
        ({"witness": None}, PARTIAL),
        ({"release": "unknown"}, PARTIAL),
        ({"release": "other"}, COUNTERFACTUAL),
        ({"release": "other", "called_live": True}, LIVE),
        ({"is_steered": True, "called_live": True}, COUNTERFACTUAL),
        ({"ran_code": False, "witness": None, "release": "unknown"}, FULL),
        ({"ran_code": False, "release": "other"}, FULL),
        ({"ran_code": False, "reasons": because(Why.NOT_CAPTURED)}, PARTIAL),
        ({"is_intact": False, "accepts_gaps": True}, INCOMPLETE),
        ({"reasons": because(Why.EVIDENCE_MISSING), "is_steered": True}, INCOMPLETE),
        ({"reasons": because(Why.EVIDENCE_MISSING), "accepts_gaps": True}, PARTIAL),
    ],
    ids=str,
)
def test_a_status_follows_from_the_facts(change, status):
    assert status_of(dataclasses.replace(WITNESSED, **change)) == status


def test_only_these_kinds_of_reason_leave_a_replay_full_or_a_run_the_same():
    full = {why for why in Why if status_of(dataclasses.replace(WITNESSED, reasons=because(why))) == FULL}
    assert full == {
        Why.ASSUMED,
        Why.FILE_MOVED_ON,
        Why.NOT_COMPARED,
        Why.EFFECT_NOT_COMPARED,
        Why.TOOL_NOT_RUN,
        Why.UNANSWERED,
    }
    assert {reason.why for reason in short_of_full(because(*Why))} == set(Why) - full
    ended = {why: judge_candidate(GateFacts(reached_its_end=True, reasons=because(why))) for why in Why}
    same = {why for why, judged in ended.items() if judged.verdict == "same"}
    assert same == {
        Why.ASSUMED,
        Why.FILE_MOVED_ON,
        Why.NOT_COMPARED,
        Why.SUBSTITUTED,
        Why.READ_TODAYS,
        Why.PRINTED_OTHERWISE,
        Why.RELEASE_UNKNOWN,
    }
    assert all(ended[why] == ("unknown", False, *because(why)) for why in set(Why) - same)


def test_the_text_of_a_reason_decides_nothing():
    reason = Reason(why=Why.ASSUMED, text="not compared, REPLAY_INCOMPLETE, write to")
    assert status_of(dataclasses.replace(WITNESSED, reasons=[reason])) == FULL


@pytest.mark.parametrize(
    ("status", "diverged", "ended", "result"),
    [
        (FULL, False, True, "same"),
        (PARTIAL, False, True, "same"),
        (FULL, False, False, "unknown"),
        (INCOMPLETE, False, True, "unknown"),
        (FULL, True, True, "diverged"),
        (INCOMPLETE, True, False, "diverged"),
    ],
)
def test_a_replay_is_the_same_only_if_it_reached_its_end_on_whole_evidence(status, diverged, ended, result):
    assert result_of(status, diverged=diverged, reached_its_end=ended) == result


ENDED = {"reached_its_end": True, "differs": True}
STOPPED = {"stopped_at_a_new_effect": True, "differs": True, "reasons": because(Why.UNANSWERED)}


@pytest.mark.parametrize(
    ("facts", "if_it_may_change"),
    [
        (ENDED, ("changed", True)),
        (STOPPED, ("changed", True)),
        (ENDED | {"new_error": "Refused"}, ("changed", True)),
        (ENDED | {"new_error": "NameError"}, ("changed", False)),
        (STOPPED | {"was_blocked": True}, ("changed", False)),
        ({"was_blocked": True}, ("changed", False)),
        (ENDED | {"reasons": because(Why.EFFECT_NOT_COMPARED)}, ("unknown", False)),
        (STOPPED | {"reasons": because(Why.UNANSWERED, Why.EVIDENCE_MISSING)}, ("unknown", False)),
        (STOPPED | {"stopped_at_a_new_effect": False}, ("unknown", False)),
    ],
    ids=str,
)
def test_a_change_is_expected_only_if_all_of_it_was_seen(facts, if_it_may_change):
    assert judge_candidate(GateFacts(**facts), may_change=True, expected_errors=["Refused"])[:2] == if_it_may_change
    assert judge_candidate(GateFacts(**facts), expected_errors=["Refused"])[:2] == ("changed", False)


def test_a_stop_at_a_side_effect_that_differs_in_nothing_is_unknown():
    assert judge_candidate(GateFacts(**STOPPED | {"differs": False}), may_change=True).verdict == "unknown"


@pytest.mark.parametrize(
    ("judged", "unknown", "unexpected", "min_coverage", "status"),
    [(9, 1, 0, 0.9, 0), (8, 2, 0, 0.9, 3), (9, 1, 1, 0.9, 1), (1, 9, 1, 0.9, 1), (1, 9, 0, 0, 0), (0, 5, 0, 0, 3)],
)
def test_a_gate_passes_only_on_enough_judged_runs(judged, unknown, unexpected, min_coverage, status):
    assert gate_exit_status(judged=judged, unknown=unknown, unexpected=unexpected, min_coverage=min_coverage) == status


def effect(title, recorded, replayed, lanes=("", ""), **options):
    return Repeated(title, Span(lanes[0], *recorded), Span(lanes[1], *replayed), **options)


@pytest.mark.parametrize(
    ("charge", "ship", "found"),
    [
        ([(1, 2), (1, 2)], [(3, 4), (3, 4)], None),
        ([(1, 2), (3, 4)], [(3, 4), (1, 2)], True),
        ([(1, 3), (3, 4), "aa"], [(2, 4), (1, 2), "bb"], None),  # they were under way together
        ([(1, 2), (3, 4), "aa"], [(3, 4), (1, 2), "bb"], True),
        ([(1, 2), (1, 3), ("", "a")], [(3, 4), (2, 4), ("", "b")], True),  # one after the other, and now together
        ([(1, 2), (1, 3), "aa"], [(3, 4), (2, 4), "bb"], None),  # the same two threads happen to overlap
        ([(1, 2), (1, 3), "ac"], [(3, 4), (2, 4), "bb"], False),
        ([(1, 3), (1, 3), "ac"], [(2, 4), (2, 4), "bd"], None),
    ],
    ids=str,
)
def test_a_side_effect_that_had_ended_before_another_began_must_still_come_first(charge, ship, found):
    effects = [effect("charge", *charge), effect("ship", *ship)]
    assert (
        first_disorder(effects)
        == first_disorder(effects[::-1])
        == ((found is not None and ("charge", "ship", found)) or None)
    )


def test_a_new_overlap_goes_by_times_and_not_by_names_and_a_certain_one_is_named_first():
    unsure = [effect("z", (1, 2), (1, 3), "ac"), effect("y", (3, 4), (2, 4), "bb")]
    certain = [effect("x", (5, 6), (5, 7), ("", "d")), effect("w", (7, 8), (6, 8), ("", "e"))]
    assert first_disorder(unsure) == ("z", "y", False)
    assert first_disorder([*unsure, *certain]) == ("x", "w", True)
    in_turn = [effect("z", (1, 2), (1, 2), "ac"), effect("y", (3, 4), (3, 4), "bb")]
    assert first_disorder(in_turn) is None


def test_what_waits_for_no_turn_is_surely_out_of_order_only_within_its_lane():
    saved = effect("save", (1, 1), (9, 9), "aa", waits_its_turn=False)
    assert first_disorder([saved, effect("ship", (3, 4), (3, 4), "bb")]) is None
    assert first_disorder([saved, effect("ship", (3, 4), (3, 4), "aa")]) == ("save", "ship", True)
    assert first_disorder([saved, effect("ship", (3, 4), (3, 4))]) == ("save", "ship", False)
    saved = effect("save", (1, 1), (9, 9), waits_its_turn=False)
    assert first_disorder([saved, effect("ship", (3, 4), (3, 4), "bb")]) == ("save", "ship", False)


def test_a_reversal_is_found_just_when_some_pair_shows_one():
    chance, seen = random.Random(20), set()
    for _ in range(300):
        times = [iter(chance.sample(range(100), 8)) for _ in range(2)]
        spans = [[sorted((next(side), next(side))) for side in times] for _ in range(4)]
        effects = [effect(str(n), *pair, lanes=(str(n),) * 2) for n, pair in enumerate(spans)]
        pairs = itertools.permutations(effects, 2)
        reversals = {
            (a.title, b.title, True)
            for a, b in pairs
            if a.recorded.ended < b.recorded.began and b.replayed.ended < a.replayed.began
        }
        assert first_disorder(effects) in (reversals or {None})
        seen.add(bool(reversals))
    assert seen == {True, False}
