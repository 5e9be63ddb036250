"""A side effect is identified, has a known outcome, and happens once, under the newest lease."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import (
    DECLARED,
    Attempt,
    Body,
    Handoff,
    SideEffect,
    ToolAction,
)
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding, Severity


def _attempts(graph: Lineage) -> Iterable[list[Event[Attempt]]]:
    by_operation = defaultdict(list)
    for event in graph.of(Attempt):
        by_operation[event.body.name].append(event)
    return by_operation.values()


def effects_name_their_operation(graph: Lineage) -> Iterator[Finding]:
    for effect in graph.of(SideEffect):
        if not effect.body.operation_id:
            yield Finding(Code.SIDE_EFFECT_PROVENANCE_MISSING, f"{effect.body.name} has no operation id", at=effect)


def effects_have_a_known_outcome(graph: Lineage) -> Iterator[Finding]:
    """A later commit of the same operation settles the question. An undeclared effect pages nobody."""
    committed = {(e.body.name, e.body.operation_id) for e in graph.of(SideEffect) if e.body.state == "committed"}
    for action in graph.of(ToolAction):
        if action.body.effect and (action.body.name, action.body.operation_id) not in committed:
            ending = graph.endings.get(action.id)
            if ending is None or getattr(ending.body, "state", "") == "unknown":
                yield Finding(
                    Code.EFFECT_OUTCOME_UNKNOWN,
                    f"{action.body.name} began, and whether it took effect is not known",
                    at=action,
                    severity=None if action.body.effect == DECLARED else Severity.NOTICE,
                    artifact="effect outcome",
                )


def operations_commit_once(graph: Lineage) -> Iterator[Finding]:
    """Repeats under one idempotency key are the target system's to collapse."""
    commits: dict[tuple[str, str], dict[str, Event[SideEffect]]] = defaultdict(dict)
    for effect in graph.of(SideEffect):
        body = effect.body
        if body.state == "committed" and body.operation_id:
            commits[body.name, body.operation_id].setdefault(
                body.idempotency_key or body.attempt_id or effect.id, effect
            )
    for (name, operation), distinct in commits.items():
        if len(distinct) > 1:
            detail = f"{name} committed operation {operation} {len(distinct)} times"
            first, *others = distinct.values()
            yield Finding(Code.DUPLICATE_COMMIT, detail, at=first, because=others, about=f"{name} {operation}")


def fenced_attempts_hold_a_lease(graph: Lineage) -> Iterator[Finding]:
    for events in _attempts(graph):
        if any(event.body.fenced or event.body.lease_epoch is not None for event in events):
            for event in events:
                if event.body.state == "started" and event.body.lease_epoch is None:
                    detail = f"an attempt at the fenced operation {event.body.name} has no lease epoch"
                    yield Finding(Code.LEASE_EPOCH_MISSING, detail, at=event)


def stale_results_are_rejected(graph: Lineage) -> Iterator[Finding]:
    """An older lease's result may stand only if it was accepted before the newer lease was taken."""
    handoffs = {handoff.body.name: handoff for handoff in graph.of(Handoff)}

    def precedes(earlier: Event[Body], later: Event[Body]) -> bool:
        for _ in range(len(handoffs) + 1):
            if later.writer == earlier.writer or later.writer not in handoffs:
                break
            later = handoffs[later.writer]
        return later.writer == earlier.writer and earlier.seq < later.seq

    for events in _attempts(graph):
        rejected = {event.body.attempt_id for event in events if event.body.state == "rejected"}
        standing = [e for e in events if e.body.attempt_id not in rejected and e.body.lease_epoch is not None]
        # A newer lease counts once it has begun, whatever became of its own attempt.
        newest = sorted((e for e in events if e.body.state == "started"), key=lambda e: -(e.body.lease_epoch or 0))
        for accepted in (event for event in standing if event.body.state == "accepted"):
            epoch = accepted.body.lease_epoch or 0
            rivals = (e for e in newest[:64] if (e.body.lease_epoch or 0) > epoch and not precedes(accepted, e))
            if rival := next(rivals, None):
                detail = f"{accepted.body.name} accepted the result of lease {epoch} after lease {rival.body.lease_epoch} began"
                yield Finding(Code.STALE_LEASE_ACCEPTED, detail, at=accepted, because=[rival])


RULES: Final = [
    effects_name_their_operation,
    effects_have_a_known_outcome,
    operations_commit_once,
    fenced_attempts_hold_a_lease,
    stale_results_are_rejected,
]
