"""Keeps a gate's result, so that the console can show its table.

A row quotes its run, so each run's rows are a record of their own, which is lowered and erased with that run.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.evidence.lineage import Lineage
from backtrail.forensics.gating.gate import Comparison, Gate
from backtrail.forensics.gating.reports import headline
from backtrail.producers.log.writer import Writer, value_content
from backtrail.schemas import bodies
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import members


class KeptGate(NamedTuple):
    key: StreamKey
    result: bodies.GateResult
    time_us: int
    run_ids: Sequence[str]  # of the runs that were not the same, the unexpected changes first


class KeptRows(NamedTuple):
    run_id: str
    comparison: bodies.Comparison | None  # None if the run was erased
    rows: Sequence[Sequence[str]] = ()  # before and after; none if the run's payloads are no longer kept
    why: str = ""  # it is unknown


def keep_gate(deployment: Deployment, gate: Gate) -> list[StreamKey]:
    """Each tenant gets a record of its own runs."""
    journal, by_tenant, keys = deployment.journal, defaultdict[str, list[Comparison]](list), []
    for comparison in gate.comparisons:
        by_tenant[comparison.tenant].append(comparison)
    with journal.spooling() as sink:
        for tenant, own in by_tenant.items():
            part = dataclasses.replace(gate, comparisons=own)
            listed = [*sorted(part.having("changed"), key=lambda each: each.expected), *part.having("unknown")]
            result = bodies.GateResult(
                name=gate.releases[0] if len(gate.releases) == 1 else "unknown",
                passed=part.exit_status == 0,
                headline=headline(part),
                actor=journal.redactor.label(deployment.settings.own_actor),
            )
            run_ids = value_content("runs", [each.run_id for each in listed], journal.redactor, 0)
            keys.append(journal.record(sink, tenant, StreamKind.GATE, result, [run_ids]))
            for each in listed:
                writer = Writer(_rows_key(keys[-1], each.run_id), sink, journal.redactor)
                rows = value_content("rows", {"rows": each.rows(), "why": each.why}, journal.redactor)
                writer.emit(bodies.Comparison(each.run_id, each.verdict, each.expected), [rows])
                writer.close()
    return keys


def _rows_key(gate: StreamKey, run_id: str) -> StreamKey:
    return StreamKey.of(gate.tenant, StreamKind.COMPARISON, run_id, gate.names[-1])


def kept_gate(graph: Lineage) -> KeptGate | None:
    event = next(iter(graph.of(bodies.GateResult)), None)
    return event and KeptGate(graph.key, event.body, event.time_us, graph.value(event, "runs") or [])


def kept_rows(deployment: Deployment, gate: StreamKey, run_ids: Sequence[str]) -> Iterator[KeptRows]:
    keys = [_rows_key(gate, run_id) for run_id in run_ids]
    for run_id, stored in zip(run_ids, deployment.store.load_each(keys, lambda *_: True), strict=True):
        graph = Lineage(stored.key, stored.events)
        event = next(iter(graph.of(bodies.Comparison)), None)
        kept = members(graph.value(event, "rows")) if event else {}
        yield KeptRows(run_id, event.body if event else None, kept.get("rows", ()), kept.get("why", ""))
