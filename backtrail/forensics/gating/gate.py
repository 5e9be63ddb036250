"""What a candidate release would have done otherwise, over many recorded runs.

It compares side effects and outcomes, and not requests: code may read other things, in another order, and still be the same.
"""

import dataclasses
import secrets
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Final, NamedTuple, get_args

from backtrail.deployment.base import Deployment
from backtrail.evidence.description import description_of
from backtrail.forensics.gating.second_looks import SecondLooks
from backtrail.forensics.gating.study import Study
from backtrail.producers.log.documents import write_document
from backtrail.queries.impact import tools_with_side_effects
from backtrail.replay.child.library_use.known import OF_CONCURRENCY
from backtrail.replay.host.cohorts import Replayed, Unreplayed, replay_each
from backtrail.replay.host.runner import outcome_divergence, recorded_outcome
from backtrail.replay.matching.effects import recorded_effects
from backtrail.replay.plan import Divergence, Effect, Observed, Plan, Why
from backtrail.replay.verdicts import GateFacts, Verdict, gate_exit_status, judge_candidate
from backtrail.schemas.bodies import RAISED
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import text_of
from backtrail.schemas.values import plain

_DIFFERS_UNSEEN: Final = (
    "with a difference that this text does not show, as in a type or a time zone; `replay` names it"
)


@dataclass(frozen=True)
class Comparison:
    run_id: str
    verdict: Verdict
    why: str = ""  # why the verdict is unknown
    before: Sequence[Effect] = ()
    after: Sequence[Effect] = ()
    outcomes: tuple[Any, Any] | None = None  # before and after, if they differ
    new_error: str = ""  # "Class: message", if the code now ends in an exception and the original did not end so
    is_whole: bool = True  # else the replay stopped, and `after` holds only what came until then
    reordered: tuple[str, str] | None = None  # two side effects in their recorded order, which the code did not keep
    read_from_today: str = ""  # says what a run that is the same read outside the recording, if it did
    served_as_it_was: str = ""  # names a file that such a run got from the recording, and that has changed since
    lacks_its_source: bool = False  # such a run was not also compared with a replay on its stored source
    expected: bool = False
    tenant: str = ""
    session: str = ""
    # The rest is for a gate that rehearses.
    how_often: str = ""
    conversations: tuple[Sequence[tuple[str, str]], Sequence[tuple[str, str]]] | None = None  # roles and words
    may_not_fit: bool = False  # the user's recorded message, after the candidate's last reply

    def differing(self) -> list[tuple[Effect | None, Effect | None]]:
        """The side effects that are not on both sides, paired by name."""
        repeated = {effect.step for effect in self.after}
        gone, pairs = (
            [effect for effect in self.before if effect.step not in repeated],
            list[tuple[Effect | None, Effect | None]](),
        )
        for new in (effect for effect in self.after if effect.proposed):
            if old := next((effect for effect in gone if effect.name == new.name), None):
                gone.remove(old)
            pairs.append((old, new))
        return pairs + [(old, None) for old in gone if self.is_whole]

    def rows(self) -> list[tuple[str, str]]:
        """Before and after, as text."""
        rows = [(str(old or "nothing"), str(new or "nothing")) for old, new in self.differing()]
        rows = [(old, new if new != old else f"{new}, {_DIFFERS_UNSEEN}") for old, new in rows]
        if self.reordered:
            earlier, later = self.reordered
            rows.append((f"{earlier}, then {later}", f"{later} does not wait for {earlier}"))
        if self.outcomes and self.new_error:
            rows.insert(0, (f"ended with {text_of(self.outcomes[0])}", f"raises {self.new_error}"))
        elif self.outcomes and not rows:
            rows.append((f"ended with {text_of(self.outcomes[0])}", f"ends with {text_of(self.outcomes[1])}"))
        return rows

    def describe(self) -> dict[str, Any]:
        before, after = ([effect.model_dump(mode="json") for effect in side] for side in (self.before, self.after))
        outcome = self.outcomes and {"before": self.outcomes[0], "after": self.outcomes[1]}
        return {
            "run_id": self.run_id,
            "session": self.session,
            "before": before,
            "after": after,
            "outcome": outcome,
            "new_error": self.new_error or None,
            "reordered": self.reordered,
            "whole": self.is_whole,
            "expected": self.expected,
        }


class Terms(NamedTuple):
    expected: Collection[StreamKey] = ()  # the runs that may change
    min_coverage: float = 0.9
    ignores_outcome: bool = False
    expected_errors: Collection[str] = ()  # the classes of exception in which those runs may now end
    trusts_tools: bool = False  # so none is probed
    trusts_timing: bool = False  # so edits to time limits and to concurrency raise no doubt
    trusted_libraries: Collection[str] = ()  # whose use may change


def _error_of(observed: Observed, other_end: Divergence) -> str:
    """As "Class: message". A program can fail by its exit status alone."""
    if observed.uncaught and other_end.path.startswith("$."):  # the message is the same
        return f"{observed.uncaught}, with {other_end.path} {other_end.diff}"
    return observed.uncaught or f"SystemExit: {text_of(plain(observed.outcome))}"


def compare(replayed: Replayed, terms: Terms) -> Comparison:
    graph, report, observed = replayed.verified.graph, replayed.experiment.report, replayed.experiment.observed
    is_whole = bool(observed.ending) and not (observed.stopped or observed.missing or observed.blocked)
    other_end = outcome_divergence(graph, observed) if is_whole else None
    new_error = _error_of(observed, other_end) if other_end and observed.ending == RAISED else ""
    ends_otherwise = other_end is not None and (bool(new_error) or not terms.ignores_outcome)
    outcomes = (plain(recorded_outcome(graph)[1]), report.outcome) if ends_otherwise else None
    if is_whole and observed.answer_not_printed and not (outcomes or terms.ignores_outcome):
        outcomes = (f"printing {observed.answer_not_printed!r}", "that not printed whole")
    seen = Comparison(
        report.run_id,
        "unknown",
        before=[*recorded_effects(graph), *observed.effects_left_out],
        after=[*observed.effects, *(Effect(name="blocked", arguments=each.attempt) for each in observed.blocked[:1])],
        outcomes=outcomes,
        new_error=new_error,
        reordered=observed.reordered,
        is_whole=is_whole,
        tenant=graph.key.tenant,
        session=description_of(graph).session,
    )
    facts = GateFacts(
        reached_its_end=is_whole,
        stopped_at_a_new_effect=bool(observed.stopped and observed.stopped_at_effect),
        was_blocked=bool(observed.blocked),
        differs=bool(seen.differing() or outcomes or observed.reordered),
        new_error=new_error.partition(":")[0],
        reasons=report.reasons,
    )
    judged = judge_candidate(facts, may_change=graph.key in terms.expected, expected_errors=terms.expected_errors)
    if judged.verdict == "changed":
        return dataclasses.replace(seen, verdict="changed", expected=judged.is_expected)
    why = judged.why_unknown.text if judged.why_unknown else ""
    first_of = {reason.why: reason.text for reason in reversed(report.reasons)}
    return Comparison(
        report.run_id,
        judged.verdict,
        why,
        tenant=graph.key.tenant,
        read_from_today=first_of.get(Why.READ_TODAYS, ""),
        served_as_it_was=first_of.get(Why.FILE_MOVED_ON, ""),
    )


@dataclass(frozen=True)
class Gate:
    comparisons: Sequence[Comparison]
    min_coverage: float
    releases: Sequence[str]  # of the candidate: one, unless the code chooses among several
    changed_tools: Sequence[str]
    study: Study | None = None  # if it rehearsed

    @property
    def sessions_to_read(self) -> list[list[Comparison]]:
        """The turns of each session that has two conversations to show. Those with an unexpected change come first."""
        is_by_session = self.study is not None and self.study.sessions is not None
        told = (each for each in self.comparisons if each.conversations)
        sessions = [
            list(turns) for _, turns in groupby(told, lambda c: (c.tenant, (is_by_session and c.session) or c.run_id))
        ]
        return sorted(sessions, key=lambda turns: all(each.verdict != "changed" or each.expected for each in turns))

    def having(self, verdict: Verdict) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.verdict == verdict]

    @property
    def unexpected(self) -> list[Comparison]:
        return [comparison for comparison in self.having("changed") if not comparison.expected]

    @property
    def coverage(self) -> float:
        return (len(self.comparisons) - len(self.having("unknown"))) / len(self.comparisons)

    @property
    def exit_status(self) -> int:
        unknown = len(self.having("unknown"))
        status = gate_exit_status(
            judged=len(self.comparisons) - unknown,
            unknown=unknown,
            unexpected=len(self.unexpected) + len(self.study.worse if self.study else ()),
            min_coverage=self.min_coverage,
        )
        return status or (3 if self.study and self.study.is_unsettled else 0)

    @property
    def unfinished(self) -> list[Comparison]:
        """The expected changes whose replays stopped at a new side effect."""
        return [each for each in self.having("changed") if each.expected and not each.is_whole]

    @property
    def same_without_source(self) -> list[str]:
        return [each.run_id for each in self.having("same") if each.lacks_its_source]

    def counts(self) -> dict[str, Any]:
        return {
            "runs": len(self.comparisons),
            **{verdict: len(self.having(verdict)) for verdict in get_args(Verdict)},
            "unexpected": len(self.unexpected),
            "coverage": self.coverage,
            "passed": self.exit_status == 0,
        }

    def describe(self) -> dict[str, Any]:
        return {
            **self.counts(),
            "unfinished_runs": [comparison.run_id for comparison in self.unfinished],
            "changes": [comparison.describe() for comparison in self.having("changed")],
            "unknown_runs": {comparison.run_id: comparison.why for comparison in self.having("unknown")},
            "same_without_source": self.same_without_source,
            "changed_tools": self.changed_tools,
            "releases": self.releases,
            "may_not_fit": [comparison.run_id for comparison in self.comparisons if comparison.may_not_fit],
            **(self.study or Study(cost_usd=None)).describe(),
        }


def stored_releases(deployment: Deployment, documents: Collection[tuple[str, str]]) -> list[str]:
    """The candidate's release is stored for each tenant, so that it can be promoted before it has ever run."""
    with deployment.journal.spooling() as sink:
        return sorted(
            {write_document(tenant, StreamKind.RELEASE, document.encode(), sink) for tenant, document in documents}
        )


def run_gate(deployment: Deployment, keys: Sequence[StreamKey], plan: Plan, terms: Terms, *, jobs: int) -> Gate:
    with deployment.warehouse() as warehouse:
        known_effects = tools_with_side_effects(warehouse, {key.tenant for key in keys})
    plan = plan.model_copy(
        update={
            "known_effects": known_effects,
            "fingerprint_key": secrets.token_hex(32),
            "traces_libraries": not terms.trusts_tools,
            "trusted_libraries": [*terms.trusted_libraries, *(OF_CONCURRENCY if terms.trusts_timing else ())],
        }
    )
    with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        second_looks = SecondLooks(
            deployment,
            plan,
            lambda each: compare(each, terms).verdict,
            Path(scratch),
            at_tools=not terms.trusts_tools,
            at_timing=not terms.trusts_timing,
        )
        return _judge_all(deployment, keys, plan, terms, second_looks, jobs)


def _judge_all(
    deployment: Deployment, keys: Sequence[StreamKey], plan: Plan, terms: Terms, second_looks: SecondLooks, jobs: int
) -> Gate:
    comparisons: dict[StreamKey, Comparison] = {}
    documents, changed_tools = set[tuple[str, str]](), set[str]()
    for result in replay_each(deployment, keys, lambda _: plan, jobs=jobs):
        if isinstance(result, Unreplayed):
            comparisons[result.key] = Comparison(result.key.run_id, "unknown", result.why, tenant=result.key.tenant)
            continue
        key, observed = result.verified.graph.key, result.experiment.observed
        comparisons[key] = compare(result, terms)
        if comparisons[key].verdict == "same":
            second_looks.add(result)
        changed_tools.update(observed.changed_tools)
        documents.update([(key.tenant, observed.candidate_document)] if observed.candidate_document else [])
    for key, why in second_looks.doubts(jobs).items():
        comparisons[key] = Comparison(key.run_id, "unknown", why, tenant=key.tenant)
    for key in second_looks.without_their_source:
        comparisons[key] = dataclasses.replace(comparisons[key], lacks_its_source=True)
    return Gate(
        list(comparisons.values()), terms.min_coverage, stored_releases(deployment, documents), sorted(changed_tools)
    )
