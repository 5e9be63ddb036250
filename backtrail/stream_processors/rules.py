"""The invariants.

Each is one function that reads like its rule. What was never declared is a notice, not a violation.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from backtrail.schemas.bodies import (
    DECLARED,
    PASS,
    RETURNED,
    Attempt,
    Body,
    Handoff,
    Memory,
    ModelOutput,
    Observation,
    Outcome,
    Replay,
    Retrieval,
    SideEffect,
    ToolAction,
    VerifierEvidence,
)
from backtrail.schemas.events import EdgeKind, Event
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import is_sha256
from backtrail.schemas.manifests import ALIAS
from backtrail.stream_processors.integrity import is_sealed
from backtrail.stream_processors.lineage import Lineage

Invariant = Callable[[Lineage], Iterable[Finding] | None]
CLOCK_SKEW_US: Final = 5_000_000  # between the agent's host and the memory store


def is_pinned(identity: str) -> bool:
    return bool(identity) and not identity.startswith(ALIAS)


def selection_has_a_hash(graph: Lineage) -> Iterator[Finding]:
    for outcome in graph.of(Outcome):
        body = outcome.body
        if (body.name or body.candidate) and not is_sha256(body.candidate):
            detail = f"the selected candidate is known only as {body.name or body.candidate}"
            yield Finding(Code.CANDIDATE_HASH_MISSING, detail, at=outcome)


def pass_rests_on_the_selected_candidate(graph: Lineage) -> Iterator[Finding]:
    """A PASS needs evidence, the evidence must have passed, and it counts only for the very candidate tested."""
    for outcome in graph.of(Outcome):
        if outcome.body.verdict != PASS:
            continue
        selected, targets = outcome.body.candidate, graph.targets(outcome, EdgeKind.VERIFIED_BY)
        evidence = [(event, event.body) for event in targets if isinstance(event.body, VerifierEvidence)]
        # While part of the run is lost, the evidence may be in that part; the chain checks say so.
        whole = is_sealed(graph)
        if not evidence and whole:
            yield Finding(
                Code.VERIFICATION_EVIDENCE_MISSING, "the run claims PASS, and no verifier said so", at=outcome
            )
        declared = any(link["kind"] == EdgeKind.VERIFIED_BY for link in outcome.links)
        for event, verdict in evidence:
            if verdict.candidate != selected and (whole or declared):
                detail = (
                    f"the run selected candidate {selected[:12] or '(none)'}, but the {verdict.verdict} from "
                    f"{verdict.name} is for candidate {verdict.candidate[:12] or '(none)'}"
                )
                yield Finding(Code.VERIFICATION_EVIDENCE_DETACHED, detail, at=outcome, because=[event], about=event.id)
            elif verdict.candidate == selected and verdict.verdict != PASS:
                detail = f"the run claims PASS, but {verdict.name} failed candidate {selected[:12]}"
                yield Finding(Code.VERDICT_CONTRADICTED, detail, at=outcome, because=[event], about=event.id)


def evidence_names_its_candidate(graph: Lineage) -> Iterator[Finding]:
    for evidence in graph.of(VerifierEvidence):
        if not is_sha256(evidence.body.candidate):
            detail = f"the verdict from {evidence.body.name} names no exact candidate"
            yield Finding(Code.CANDIDATE_HASH_MISSING, detail, at=evidence)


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


def _attempts(graph: Lineage) -> Iterable[list[Event[Attempt]]]:
    by_operation = defaultdict(list)
    for event in graph.of(Attempt):
        by_operation[event.body.name].append(event)
    return by_operation.values()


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
        newest = sorted((e for e in standing if e.body.state == "started"), key=lambda e: -(e.body.lease_epoch or 0))
        for accepted in (event for event in standing if event.body.state == "accepted"):
            epoch = accepted.body.lease_epoch or 0
            rivals = (e for e in newest[:64] if (e.body.lease_epoch or 0) > epoch and not precedes(accepted, e))
            if rival := next(rivals, None):
                detail = f"{accepted.body.name} accepted the result of lease {epoch} after lease {rival.body.lease_epoch} began"
                yield Finding(Code.STALE_LEASE_ACCEPTED, detail, at=accepted, because=[rival])


def observations_name_their_source(graph: Lineage) -> Iterator[Finding]:
    """The snapshot of a live reading is the reading itself, at its time. Anything older must name one."""
    for event in graph.of(Observation):
        body = event.body
        if not body.source:
            yield Finding(Code.OBSERVATION_UNSOURCED, f"observation {event.id} names no source", at=event)
        elif body.freshness in ("cached", "snapshot") and not body.snapshot:
            yield Finding(
                Code.OBSERVATION_UNSOURCED, f"{body.source} was not read live, and names no snapshot", at=event
            )


def memory_is_of_its_time(graph: Lineage) -> Iterator[Finding]:
    for event in graph.of(Memory):
        body = event.body
        now, skew = (event.time_us, CLOCK_SKEW_US) if body.as_of_us is None else (body.as_of_us, 0)
        if body.access == "read" and body.written_us is not None and body.written_us > now + skew:
            yield Finding(Code.MEMORY_TEMPORAL_LEAKAGE, f"memory {body.name} was written after the time read", at=event)
        elif body.access == "read" and body.superseded_us is not None and body.superseded_us <= now - skew:
            yield Finding(Code.MEMORY_TEMPORAL_LEAKAGE, f"memory {body.name} had already been superseded", at=event)


def replays_are_honest(graph: Lineage) -> Iterator[Finding]:
    for event in graph.of(Replay):
        body = event.body
        if body.blocked or set(body.live_called) - set(body.live_allowed):
            detail = f"a replay of {body.name} reached for something live that it was not allowed"
            yield Finding(Code.LIVE_CALL_IN_REPLAY, detail, at=event)
        if body.missing and body.status == "FULL_REPLAY":
            detail = f"a replay of {body.name} is marked full with {body.missing} artifacts missing"
            yield Finding(Code.MISSING_ARTIFACT_CONCEALED, detail, at=event)


def _once_each(code: Code, events: Iterable[Event[Body]], what: str, artifact: str) -> Iterator[Finding]:
    first: dict[str, Event[Body]] = {}
    for event in events:
        first.setdefault(event.body.name, event)
    return (Finding(code, f"{name} {what}", at=event, about=name, artifact=artifact) for name, event in first.items())


def identities_are_immutable(graph: Lineage) -> Iterator[Finding]:
    if (task := graph.task) and not is_sha256(task.body.release):
        detail = f"the release is known only as {task.body.release}" if task.body.release else "no release is named"
        yield Finding(
            Code.MISSING_RELEASE_ARTIFACT,
            detail,
            at=task,
            severity=Severity.NOTICE,
            artifact="release",
            remedy="Let Backtrail derive the release, or declare one with `Release`.",
        )
    if task and not task.body.environment:
        yield Finding(Code.MISSING_ENVIRONMENT_SNAPSHOT, "no environment was captured", at=task, artifact="environment")
    answered = (e for e in graph.of(ModelOutput) if e.body.ending == RETURNED and e.body.status < 400)
    models = (event for event in answered if not event.body.revision)
    yield from _once_each(Code.MODEL_REVISION_UNAVAILABLE, models, "is only an alias", "model revision")
    tools = (e for e in graph.of(ToolAction) if e.body.role != "http" and not is_pinned(e.body.version))
    yield from _once_each(Code.TOOL_VERSION_UNAVAILABLE, tools, "has no fixed version", "tool version")
    searches = (event for event in graph.of(Retrieval) if not is_pinned(event.body.index_snapshot))
    yield from _once_each(Code.RETRIEVAL_SNAPSHOT_UNAVAILABLE, searches, "names no fixed index", "retrieval snapshot")


BUILT_IN: Final[Sequence[Invariant]] = (
    selection_has_a_hash,
    pass_rests_on_the_selected_candidate,
    evidence_names_its_candidate,
    effects_name_their_operation,
    effects_have_a_known_outcome,
    operations_commit_once,
    fenced_attempts_hold_a_lease,
    stale_results_are_rejected,
    observations_name_their_source,
    memory_is_of_its_time,
    replays_are_honest,
    identities_are_immutable,
)
