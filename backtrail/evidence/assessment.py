"""The fold: from a set of events to a run's graph, findings, metrics and manifest."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Final

from backtrail.discovery import members_named
from backtrail.evidence import integrity
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.manifest_v1 import manifest_of
from backtrail.schemas.bodies import (
    Body,
    Memory,
    ModelOutput,
    Retrieval,
    ToolAction,
    VerifierEvidence,
)
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.manifests import ReplayManifest

MAX_FINDINGS_OF_A_CODE: Final = 200
_ORDER: Final = {severity: position for position, severity in enumerate(Severity)}

Invariant = Callable[[Lineage], Iterable[Finding] | None]


@cache
def built_in_rules() -> list[Invariant]:
    return [rule for rules in members_named("backtrail.evidence.rules", "RULES") for rule in rules]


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
        return manifest_of(self.graph.key, self.graph.chains)


def assess(
    key: StreamKey, events: Iterable[Event[Body]], invariants: Sequence[Invariant] = (), lowered_to: int | None = None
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
        *(rule(graph) or () for rule in built_in_rules()),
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
    return Assessment(
        graph=graph,
        sealed=sealed,
        findings=by_severity(findings.values()),
        counts=counts,
        missing=missing,
        facets=facets,
    )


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
