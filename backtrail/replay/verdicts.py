"""Decides a replay's status and result, and a gate's verdict on a run.

Every verdict starts as the weakest, and each stronger one must be earned by a fact. A fact that nobody supplied is
absent, so it earns nothing. Reasons are told apart by their kind, and never by their text.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from backtrail.replay.plan import COUNTERFACTUAL, FULL, INCOMPLETE, LIVE, PARTIAL, Reason, Result, Why, Witness

Verdict = Literal["same", "changed", "unknown"]

# Each verdict lists the kinds of reason that it can bear, so that a new kind stands in the way of all of them.
_BORNE_BY_A_FULL_REPLAY: Final = frozenset(
    (Why.ASSUMED, Why.FILE_MOVED_ON, Why.NOT_COMPARED, Why.EFFECT_NOT_COMPARED, Why.TOOL_NOT_RUN, Why.UNANSWERED)
)
# New code may read and print what it likes on its way to the same side effects.
_BORNE_BY_THE_GATE: Final = frozenset(
    (
        *(Why.ASSUMED, Why.FILE_MOVED_ON, Why.NOT_COMPARED, Why.SUBSTITUTED),
        *(Why.READ_TODAYS, Why.PRINTED_OTHERWISE, Why.RELEASE_UNKNOWN),
    )
)
_NO_END: Final = Reason(why=Why.DID_NOT_END, text="it was imported, or did not end, so the code could not be run on it")


@dataclass(frozen=True, kw_only=True)
class ReplayFacts:
    is_intact: bool = False  # no evidence was altered
    accepts_gaps: bool = False  # the operator passed --partial, or the run was imported
    ran_code: bool = True  # else only the artifacts were checked
    is_steered: bool = False  # by an override, a double, a rerun or a fork, or to run one component alone
    called_live: bool = False
    release: Literal["same", "other", "unknown"] = "unknown"
    witness: Witness | None = None
    reasons: Sequence[Reason] = ()


def short_of_full(reasons: Sequence[Reason]) -> list[Reason]:
    return [reason for reason in reasons if reason.why not in _BORNE_BY_A_FULL_REPLAY]


def status_of(facts: ReplayFacts) -> str:
    """Which experiment the replay was. `result_of` says how it came out."""
    lacks_evidence = any(reason.why is Why.EVIDENCE_MISSING for reason in facts.reasons)
    status: str = INCOMPLETE
    if facts.is_intact and (facts.accepts_gaps or not lacks_evidence):
        status = PARTIAL
        is_witnessed = facts.release == "same" and facts.witness is not None
        if facts.is_steered:
            status = COUNTERFACTUAL
        elif facts.called_live:
            status = LIVE
        elif facts.ran_code and facts.release == "other":
            status = COUNTERFACTUAL
        elif (is_witnessed or not facts.ran_code) and not short_of_full(facts.reasons):
            status = FULL
    return status


def result_of(status: str, *, diverged: bool, reached_its_end: bool) -> Result:
    if diverged:
        return "diverged"
    return "same" if reached_its_end and status != INCOMPLETE else "unknown"


@dataclass(frozen=True, kw_only=True)
class GateFacts:
    """What a candidate release did with one recorded run."""

    reached_its_end: bool = False
    stopped_at_a_new_effect: bool = False  # which is never run, so the replay could go no further
    was_blocked: bool = False  # by the sandbox
    differs: bool = False  # in a side effect, in their order, or in the outcome
    new_error: str = ""  # the class of the exception in which it ended, if the original did not end so
    reasons: Sequence[Reason] = ()


class Judgement(NamedTuple):
    verdict: Verdict
    is_expected: bool = False  # the change is one that the operator allowed
    why_unknown: Reason | None = None


def doubts_of_a_gate(reasons: Sequence[Reason]) -> list[Reason]:
    return [reason for reason in reasons if reason.why not in _BORNE_BY_THE_GATE]


def judge_candidate(facts: GateFacts, *, may_change: bool = False, expected_errors: Collection[str] = ()) -> Judgement:
    """`may_change` says that the operator expects this run to change."""
    doubts = doubts_of_a_gate(facts.reasons)
    # A fix that crashes, or that the sandbox stops, changes the very runs that were meant to change.
    is_broken = facts.was_blocked or bool(facts.new_error and facts.new_error not in expected_errors)
    if is_broken or (facts.differs and not may_change):
        return Judgement("changed")
    if facts.reached_its_end and not doubts:
        return Judgement("changed", is_expected=True) if facts.differs else Judgement("same")
    doubts_before_the_stop = [doubt for doubt in doubts if doubt.why is not Why.UNANSWERED]
    if facts.differs and facts.stopped_at_a_new_effect and not doubts_before_the_stop:
        return Judgement("changed", is_expected=True)
    return Judgement("unknown", why_unknown=next(iter(doubts), _NO_END))


def gate_exit_status(*, judged: int, unknown: int, unexpected: int, min_coverage: float) -> int:
    """0 is a pass. `judged` counts the runs that are the same or changed."""
    if unexpected:
        return 1
    return 0 if judged and judged / (judged + unknown) >= min_coverage else 3
