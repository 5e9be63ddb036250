"""What a candidate release would have done otherwise, over many recorded runs.

It compares side effects and outcomes, and not requests: code may read other things, in another order, and still be the same.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from backtrail.deployment.base import Deployment
from backtrail.producers.log.documents import write_document
from backtrail.queries.impact import tools_with_side_effects
from backtrail.replay.host.cohorts import Replayed, Unreplayed, replay_each
from backtrail.replay.host.runner import outcome_divergence, recorded_outcome
from backtrail.replay.matching.effects import recorded_effects
from backtrail.replay.plan import INCOMPLETE, Effect, Plan
from backtrail.replay.wording import how_to_answer, not_run
from backtrail.schemas.bodies import RAISED
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import text_of
from backtrail.schemas.values import plain

Verdict = Literal["same", "changed", "unknown"]


@dataclass(frozen=True)
class Comparison:
    run_id: str
    verdict: Verdict
    why: str = ""  # it is unknown
    before: Sequence[Effect] = ()
    after: Sequence[Effect] = ()
    outcomes: tuple[Any, Any] | None = None  # before and after, if they differ
    new_error: str = ""  # "Class: message", if the code now ends in an exception and the original did not end so
    is_whole: bool = True  # else the replay stopped, and `after` holds only what came until then
    expected: bool = False
    tenant: str = ""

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
        if (
            not rows
            and [effect.step for effect in self.before] != [effect.step for effect in self.after]
            and self.is_whole
        ):
            rows.append((", then ".join(e.name for e in self.before), ", then ".join(e.name for e in self.after)))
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
            "before": before,
            "after": after,
            "outcome": outcome,
            "new_error": self.new_error or None,
            "whole": self.is_whole,
            "expected": self.expected,
        }


def compare(replayed: Replayed, *, ignores_outcome: bool) -> Comparison:
    graph, report, observed = replayed.verified.graph, replayed.experiment.report, replayed.experiment.observed
    before = [*recorded_effects(graph), *observed.effects_left_out]
    after = [*observed.effects, *(Effect(name="blocked", arguments=attempt) for attempt in observed.blocked[:1])]
    is_whole = bool(observed.ending) and not (observed.stopped or observed.missing or observed.blocked)
    ends_otherwise = is_whole and outcome_divergence(graph, observed) is not None
    new_error = observed.uncaught if ends_otherwise and observed.ending == RAISED else ""
    ends_otherwise = ends_otherwise and (bool(new_error) or not ignores_outcome)
    outcomes = (plain(recorded_outcome(graph)[1]), report.outcome) if ends_otherwise else None
    found = Comparison(
        report.run_id, "changed", before=before, after=after, outcomes=outcomes, new_error=new_error, is_whole=is_whole
    )
    is_reordered = [e.step for e in before] != [e.step for e in after] and is_whole and not observed.overlapping
    if found.differing() or ends_otherwise or is_reordered:
        return found
    if report.status == INCOMPLETE:
        return Comparison(report.run_id, "unknown", (report.missing or ["the evidence was altered"])[0])
    if observed.stopped:
        return Comparison(report.run_id, "unknown", f"{observed.stopped.message}; {how_to_answer(observed)}")
    if not is_whole:
        return Comparison(
            report.run_id, "unknown", "it was imported, or did not end, so the code could not be run on it"
        )
    if observed.changed_tools:
        return Comparison(report.run_id, "unknown", not_run(observed.changed_tools))
    return Comparison(report.run_id, "same")


@dataclass(frozen=True)
class Gate:
    comparisons: Sequence[Comparison]
    min_coverage: float
    releases: Sequence[str]  # of the candidate: one, unless the code chooses among several
    changed_tools: Sequence[str]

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
        return 1 if self.unexpected else 3 if self.coverage < self.min_coverage else 0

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
            "changes": [comparison.describe() for comparison in self.having("changed")],
            "unknown_runs": {comparison.run_id: comparison.why for comparison in self.having("unknown")},
            "changed_tools": self.changed_tools,
            "releases": self.releases,
        }


class Terms(NamedTuple):
    expected: Collection[StreamKey] = ()  # the runs that may change
    min_coverage: float = 0.9
    ignores_outcome: bool = False
    expected_errors: Collection[str] = ()  # the classes of exception in which those runs may now end

    def allow(self, key: StreamKey, comparison: Comparison) -> bool:
        """A fix that crashes changes the very runs that were meant to change, so that alone is no pass."""
        error_class = comparison.new_error.partition(":")[0]
        return key in self.expected and (not error_class or error_class in self.expected_errors)


def run_gate(deployment: Deployment, keys: Sequence[StreamKey], plan: Plan, terms: Terms, *, jobs: int) -> Gate:
    """The candidate's release is stored, so that it can be promoted before it has ever run."""
    with deployment.warehouse() as warehouse:
        plan = plan.model_copy(
            update={"known_effects": tools_with_side_effects(warehouse, {key.tenant for key in keys})}
        )
    comparisons, documents, changed_tools = [], set[tuple[str, str]](), set[str]()
    for result in replay_each(deployment, keys, lambda _: plan, jobs=jobs):
        if isinstance(result, Unreplayed):
            comparisons.append(Comparison(result.key.run_id, "unknown", result.why, tenant=result.key.tenant))
            continue
        key, observed = result.verified.graph.key, result.experiment.observed
        comparison = compare(result, ignores_outcome=terms.ignores_outcome)
        comparisons.append(dataclasses.replace(comparison, expected=terms.allow(key, comparison), tenant=key.tenant))
        changed_tools.update(observed.changed_tools)
        documents.update([(key.tenant, observed.release_document)] if observed.release_document else [])
    with deployment.journal.spooling() as sink:
        releases = {
            write_document(tenant, StreamKind.RELEASE, document.encode(), sink) for tenant, document in documents
        }
    return Gate(comparisons, terms.min_coverage, sorted(releases), sorted(changed_tools))
