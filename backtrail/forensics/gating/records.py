"""Keeps a gate's result, so that the console can show its table.

A row quotes its run, so each run's rows are a record of their own, which is lowered and erased with that run.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.evidence.lineage import Lineage
from backtrail.forensics.gating.gate import Comparison, Gate
from backtrail.forensics.gating.reports import headline, misfits, to_settle
from backtrail.forensics.gating.study import Study
from backtrail.producers.log.writer import Writer, value_content
from backtrail.schemas import bodies
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import members

_TOLD: Final = ("how_often", "conversations", "may_not_fit")


class KeptGate(NamedTuple):
    key: StreamKey
    result: bodies.GateResult
    time_us: int
    run_ids: Sequence[str]  # of the runs that were not the same, the unexpected changes first
    sessions: Sequence[Sequence[str]] = ()  # the turns of each that has two conversations to show
    table: Sequence[Sequence[str]] = ()  # this and the next as `Study` gives them
    notes: Sequence[Sequence[str]] = ()
    picked_by: str = ""  # the condition that its runs met


class KeptRows(NamedTuple):
    run_id: str
    comparison: bodies.Comparison | None  # None if the run was erased
    rows: Sequence[Sequence[str]] = ()  # before and after; none if the run's payloads are no longer kept
    why: str = ""  # it is unknown
    how_often: str = ""
    conversations: Sequence[Sequence[Sequence[str]]] = ()
    may_not_fit: bool = False


def _study_of(gate: Gate, study: Study, tenants: int) -> dict[str, Any]:
    """It holds no payload. Figures that cover several tenants are left out, and so is an evaluator's error."""
    notes = [note for note in (*misfits(gate), *study.notes()) if note[0] != "unscored"]
    notes += [("to settle it, try", options)] if (options := to_settle(gate)) else []
    sessions = [[each.run_id for each in turns] for turns in gate.sessions_to_read]
    return {"sessions": sessions, **({"table": study.table(), "notes": notes} if tenants == 1 else {})}


def keep_gate(deployment: Deployment, gate: Gate, where: str = "") -> list[StreamKey]:
    """Each tenant gets a record of its own runs. A condition that picked runs of several is not kept: it may name them."""
    journal, by_tenant, keys = deployment.journal, defaultdict[str, list[Comparison]](list), []
    for comparison in gate.comparisons:
        by_tenant[comparison.tenant].append(comparison)
    with journal.spooling() as sink:
        for tenant, own in by_tenant.items():
            part = dataclasses.replace(gate, comparisons=own)
            if gate.study and gate.study.sessions and len(by_tenant) > 1:
                sessions = len({each.session or each.run_id for each in own})
                part = dataclasses.replace(part, study=dataclasses.replace(gate.study, sessions=sessions))
            listed = [*sorted(part.having("changed"), key=lambda each: each.expected), *part.having("unknown")]
            result = bodies.GateResult(
                name=gate.releases[0] if len(gate.releases) == 1 else "unknown",
                passed=part.exit_status == 0,
                headline=headline(part),
                actor=journal.redactor.label(deployment.settings.own_actor),
            )
            contents = [value_content("runs", [each.run_id for each in listed], journal.redactor, 0)]
            contents += [value_content("where", where, journal.redactor, 0)] if where and len(by_tenant) == 1 else []
            if part.study:
                contents.append(
                    value_content("study", _study_of(part, part.study, len(by_tenant)), journal.redactor, 0)
                )
            keys.append(journal.record(sink, tenant, StreamKind.GATE, result, contents))
            for each in (each for each in own if each.verdict != "same" or each.conversations):
                writer = Writer(_rows_key(keys[-1], each.run_id), sink, journal.redactor)
                told = {name: getattr(each, name) for name in _TOLD if getattr(each, name)}
                rows = value_content("rows", {"rows": each.rows(), "why": each.why, **told}, journal.redactor)
                writer.emit(bodies.Comparison(each.run_id, each.verdict, each.expected), [rows])
                writer.close()
    return keys


def _rows_key(gate: StreamKey, run_id: str) -> StreamKey:
    return StreamKey.of(gate.tenant, StreamKind.COMPARISON, run_id, gate.names[-1])


def kept_gate(graph: Lineage) -> KeptGate | None:
    event = next(iter(graph.of(bodies.GateResult)), None)
    study = members(graph.value(event, "study")) if event and "study" in event.refs else {}
    parts: dict[str, Any] = {name: study[name] for name in ("sessions", "table", "notes") if name in study}
    parts |= {"picked_by": graph.value(event, "where") or ""} if event and "where" in event.refs else {}
    return event and KeptGate(graph.key, event.body, event.time_us, graph.value(event, "runs") or [], **parts)


def kept_rows(deployment: Deployment, gate: StreamKey, run_ids: Sequence[str]) -> Iterator[KeptRows]:
    keys = [_rows_key(gate, run_id) for run_id in run_ids]
    for run_id, stored in zip(run_ids, deployment.store.load_each(keys, lambda *_: True), strict=True):
        graph = Lineage(stored.key, stored.events)
        event = next(iter(graph.of(bodies.Comparison)), None)
        kept = members(graph.value(event, "rows")) if event else {}
        yield KeptRows(
            run_id, event.body if event else None, **{n: kept[n] for n in ("rows", "why", *_TOLD) if n in kept}
        )
