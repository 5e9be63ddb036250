"""The fold: from a set of events to a run's graph, findings, metrics and manifest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import Final

from backtrail.schemas.bodies import (
    Body,
    Memory,
    ModelOutput,
    Observation,
    PolicyDecision,
    Retrieval,
    SideEffect,
    ToolAction,
    VerifierEvidence,
)
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import RunKey
from backtrail.schemas.manifests import MAX_LISTED, ReplayManifest, WriterHead
from backtrail.stream_processors import integrity
from backtrail.stream_processors.lineage import Lineage
from backtrail.stream_processors.rules import BUILT_IN, Invariant

MAX_FINDINGS_OF_A_CODE: Final = 200
_ORDER: Final = {severity: position for position, severity in enumerate(Severity)}


@dataclass(frozen=True)
class Assessment:
    graph: Lineage
    sealed: bool
    findings: Sequence[Finding]
    counts: Mapping[str, int]  # payloads, payloads_available, payloads_altered
    missing: Mapping[str, int]  # by class of artifact
    facets: Mapping[str, bool]  # each part of the manifest that applies to this run, and whether it is there

    @property
    def completeness(self) -> float:
        return sum(self.facets.values()) / len(self.facets)

    @cached_property
    def manifest(self) -> ReplayManifest:
        return manifest_of(self.graph)


def assess(
    key: RunKey, events: Iterable[Event[Body]], invariants: Sequence[Invariant] = (), lowered_to: int | None = None
) -> Assessment:
    graph = Lineage(key, events)
    counts: Counter[str] = Counter()
    checks = [
        integrity.chains_hold(graph),
        integrity.writers_close(graph),
        integrity.gaps_are_explicit(graph),
        integrity.payloads_hold(graph, lowered_to, counts),
        integrity.edges_resolve(graph),
        integrity.graph_is_acyclic(graph),
        *(rule(graph) or () for rule in BUILT_IN),
        *(_guarded(rule, graph) for rule in invariants if not key.is_record),
    ]
    missing: Counter[str] = Counter()
    seen: Counter[tuple[str, Severity]] = Counter()
    findings: dict[str, Finding] = {}
    for finding in (finding for check in checks for finding in check):
        seen[finding.code, finding.severity] += 1
        if finding.artifact:
            missing[finding.artifact] += 1
        if seen[finding.code, finding.severity] <= MAX_FINDINGS_OF_A_CODE:
            findings.setdefault(finding.id(key), finding)
    sealed = integrity.is_sealed(graph)
    facets = _facets(graph, sealed, {code for code, _ in seen})
    return Assessment(graph, sealed, by_severity(findings.values()), counts, missing, facets)


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _ORDER[finding.severity])


def _guarded(rule: Invariant, graph: Lineage) -> Iterator[Finding]:
    name = getattr(rule, "__name__", "an invariant")
    try:
        for finding in rule(graph) or ():
            if not isinstance(finding, Finding):
                raise TypeError
            yield finding
    except Exception as error:
        yield Finding(Code.INVARIANT_FAILED, f"{name} raised {type(error).__name__}", about=name)


def _facets(graph: Lineage, sealed: bool, codes: set[str]) -> dict[str, bool]:
    def lacks(*wanted: Code) -> bool:
        return any(code.name in codes for code in wanted)

    facets = {
        "task": graph.task is not None,
        "release": graph.task is not None and not lacks(Code.MISSING_RELEASE_ARTIFACT),
        "environment": graph.task is not None and not lacks(Code.MISSING_ENVIRONMENT_SNAPSHOT),
        "events": sealed and not lacks(Code.EVENTS_LOST, Code.SOURCE_INCOMPLETE, Code.UNCAPTURED_INPUT),
        "payloads": not lacks(Code.MISSING_OBSERVATION, Code.VALUE_NOT_RESTORABLE, Code.SOURCE_INCOMPLETE),
        "outcome": graph.outcome is not None,
        "verification": bool(graph.of(VerifierEvidence)),
    }
    if graph.of(ModelOutput):
        facets["model_revision"] = not lacks(Code.MODEL_REVISION_UNAVAILABLE)
    if graph.of(ToolAction):
        facets["tool_version"] = not lacks(Code.TOOL_VERSION_UNAVAILABLE)
    if graph.of(Retrieval):
        facets["retrieval_snapshot"] = not lacks(Code.RETRIEVAL_SNAPSHOT_UNAVAILABLE)
    if reads := [event.body for event in graph.of(Memory) if event.body.access == "read"]:
        facets["memory_provenance"] = all(body.written_us is not None and body.source_run for body in reads)
    return facets


def events_sha256(events: Iterable[Event[Body]]) -> str:
    return sha256(b"".join(sorted(event.hash for event in events))).hexdigest()


def manifest_of(graph: Lineage) -> ReplayManifest:
    def listed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(names))[:MAX_LISTED])

    task = graph.task
    heads = [
        WriterHead(writer=w, events=len(c), last_seq=c[-1].seq, head=c[-1].hash.hex(), closed=integrity.is_closed(c))
        for w, c in sorted(graph.chains.items())[:MAX_LISTED]
    ]
    return ReplayManifest(
        tenant=graph.key.tenant,
        run_id=graph.key.run_id,
        events=len(graph.events),
        events_sha256=events_sha256(graph.events),
        writers=tuple(heads),
        release_id=task.body.release if task else "",
        environment_id=task.body.environment if task else "",
        task_digest=task.refs["task"]["digest"].hex() if task and "task" in task.refs else "",
        tool_versions=listed(f"{e.body.name}@{e.body.version}" for e in graph.of(ToolAction)),
        retrieval_snapshots=listed(e.body.index_snapshot for e in graph.of(Retrieval)),
        memory_items=listed(e.body.sha256 for e in graph.of(Memory)),
        policy_versions=listed(f"{e.body.name}@{e.body.version}" for e in graph.of(PolicyDecision)),
        verifier_versions=listed(f"{e.body.name}@{e.body.version}" for e in graph.of(VerifierEvidence)),
        observations=len(graph.of(Observation)),
        side_effect_ids=listed(e.id for e in graph.of(SideEffect)),
    )
