"""The rows that project a judged run into ClickHouse. They hold no payloads, and nothing that varies by delivery."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, NamedTuple

import orjson

from backtrail.evidence.assessment import Assessment
from backtrail.evidence.behaviour import behaviour_of
from backtrail.evidence.description import description_of
from backtrail.evidence.gathering import Evidence, Marked
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.links import called_by, steps_by_link
from backtrail.evidence.verification import TAMPERING
from backtrail.schemas import bodies
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.manifests import STATE_RANK, SignedSeal, State
from backtrail.stream_processors.pricing.cost import Cost
from backtrail.stream_processors.pricing.runs import MAX_REASONS, PriceCall, costs_in, reasons_of, total_usd
from backtrail.stream_processors.pricing.runs import Costs as Costs
from backtrail.stream_processors.word_index import HashedWords

Row = dict[str, Any]
ERASED_VERSION: Final = 2**63 - 1
_MAX_TIME_US: Final = 9_000_000_000_000_000  # DateTime64 ends in 2299
_COUNTS: Final = ("events", "model_calls", "tool_calls", "side_effects", "input_tokens", "output_tokens")
_UNDECLARED: Final = ("outcome", "verification", "memory_provenance")  # these lower completeness with no finding

_IDENTITIES: Final[dict[type, tuple[str, ...]]] = {
    bodies.Task: ("release", "environment"),
    bodies.ToolAction: ("version",),
    bodies.Observation: ("snapshot",),
    bodies.ModelOutput: ("revision", "system_sha256", "tools_sha256", "schema_sha256"),
    bodies.PolicyDecision: ("version",),
    bodies.Candidate: ("sha256",),
    bodies.VerifierEvidence: ("version", "candidate"),
    bodies.Retrieval: ("version", "index_snapshot", "documents"),
    bodies.Memory: ("name", "sha256"),
    bodies.Snapshot: ("sha256",),
    bodies.Inference: ("documents",),
}


class Judged(NamedTuple):
    """What the sinks are told about one run."""

    key: StreamKey
    run: Row
    events: Sequence[Row] = ()
    seal: SignedSeal | None = None
    release: bytes | None = None
    alerts: Sequence[dict[str, Any]] = ()
    words: HashedWords | None = None


class Extras(NamedTuple):
    """What a run's rows hold beyond what its events say."""

    price: PriceCall = lambda call, time_us: Cost(call=call)
    index_words: Callable[[Lineage], HashedWords | None] = lambda graph: None
    has_event_rows: bool = True  # of a run. The embedded index has no use for them.


NO_EXTRAS: Final = Extras()


def costs_of(graph: Lineage, extras: Extras, state: State) -> Costs:
    return costs_in(graph, extras.price, is_open=state == "open")


def version_of(events: int, evidence: Marked, state: State) -> int:
    """A fuller view always wins: more events, then a lower tier, then a later state."""
    lowered = 0 if evidence.lowered_to is None else 4 - min(max(evidence.lowered_to, 0), 3)
    return events * 32 + lowered * 4 + STATE_RANK[state]


def _time(event: Event[bodies.Body]) -> int:
    return min(max(event.time_us, 0), _MAX_TIME_US)


def bare_run_row(key: StreamKey, state: State, version: int, findings: Sequence[Finding] = ()) -> Row:
    described = [finding.describe(key) for finding in findings]
    return {"tenant": key.tenant, "run_id": key.run_id, "version": version, "state": state, "findings": described}


def erased_row(key: StreamKey) -> Row:
    return {**bare_run_row(key, "sealed", ERASED_VERSION), "erased": True}


def counts_of(graph: Lineage, costs: Costs) -> Row:
    billed = [cost.call for cost in costs.values() if cost.call]
    return {
        "events": len(graph.events),
        "ended_us": max(map(_time, graph.events), default=0),
        "cost_usd": total_usd(costs.values()),
        "cost_unknown": reasons_of(costs.values()),
        "model_calls": len(graph.of(bodies.ModelOutput)),
        "tool_calls": sum(not action.body.incidental for action in graph.of(bodies.ToolAction)),
        "side_effects": len(graph.of(bodies.SideEffect)),
        "input_tokens": _total(call.input_tokens for call in billed),
        "output_tokens": _total(call.output_tokens for call in billed),
    }


def run_row(assessment: Assessment, evidence: Evidence, state: State, findings: Sequence[Finding], costs: Costs) -> Row:
    graph, about = assessment.graph, description_of(assessment.graph)
    task, outcome = graph.task.body if graph.task else bodies.Task(source=""), graph.outcome
    return {
        **bare_run_row(graph.key, state, version_of(len(graph.events), evidence, state), findings),
        **counts_of(graph, costs),
        "agent": task.name,
        "source": task.source,
        "release": task.release,
        "release_name": task.release_name,
        "environment": task.environment,
        "task_event": graph.task.id if graph.task else "",
        "tier": max(0, min(task.tier, 3, 3 if evidence.lowered_to is None else evidence.lowered_to)),
        "subjects": about.subjects,
        "folded_subjects": about.folded_subjects,
        "session": about.session,
        "labels": about.labels,
        "called_by": called_by(graph),
        "links": steps_by_link(graph),
        **({} if state == "open" or graph.key.is_record else {"has_behaviour": True, **behaviour_of(graph)._asdict()}),
        "trace_id": graph.task.trace_id if graph.task else "",
        "started_us": (_time(graph.task) if graph.task else 0)
        or min(filter(None, map(_time, graph.events)), default=0),
        "ending": outcome.body.ending if outcome else "",
        "verdict": outcome.body.verdict if outcome else "",
        "completeness": assessment.completeness,
        "payloads": assessment.counts["payloads"],
        "payloads_available": assessment.counts["payloads_available"],
        "intact": all(f.code not in TAMPERING and f.code != Code.RUN_DELETED.name for f in findings),
        "missing": {**assessment.missing, **{name: 1 for name in _UNDECLARED if not assessment.facets.get(name, True)}},
    }


def with_new_events(row: Row, graph: Lineage, marked: Marked, extras: Extras) -> Judged:
    """An open run's row with these further events counted, and their own rows. Nothing is checked."""
    costs = costs_of(graph, extras, "open")
    new = counts_of(graph, costs)
    row = row | {name: min(row[name] + new[name], 2**62) for name in _COUNTS}
    is_priced = None not in (row["cost_usd"], new["cost_usd"])
    row["cost_usd"] = round(row["cost_usd"] + new["cost_usd"], 12) if is_priced else None
    row["cost_unknown"] = sorted({*row["cost_unknown"], *new["cost_unknown"]})[:MAX_REASONS]
    row["ended_us"] = max(row["ended_us"], new["ended_us"])
    row["version"] = version_of(row["events"], marked, "open")
    row["word_key"] = ""  # its index entry lacks the new words, so searches read it
    # These rows are one version lower, so that a whole judgement of the same events replaces them.
    return Judged(marked.key, row, list(event_rows(graph, row["version"] - 1, costs)))


def _total(counts: Iterator[int | None]) -> int:
    return min(sum(max(count or 0, 0) for count in counts), 2**62)


def event_rows(graph: Lineage, version: int, costs: Costs) -> Iterator[Row]:
    tenant, run_id = graph.key
    edges = graph.edges
    for event in graph.events:
        fields = vars(event.body)
        if isinstance(event.body, bodies.SideEffect):
            fields = fields | _fingerprints(graph, event)
        yield {
            "tenant": tenant,
            "run_id": run_id,
            "writer": event.writer,
            "seq": event.seq,
            "hash": event.hash.hex(),
            "version": version,
            "kind": event.body.KIND,
            "name": event.body.name,
            "time_us": _time(event),
            "lane": event.lane,
            "branch": event.branch,
            "parent": event.parent,
            "trace_id": event.trace_id,
            "span_id": event.span_id,
            "shadowed": event.writer in graph.shadowed,
            "body": orjson.dumps(fields).decode(),
            **(_cost_columns(event, costs[event.id]) if event.id in costs else {}),
            "identities": _identities(event.body),
            "edges": [edge[1:] for edge in edges.get(event.id, ())],
        }


def _cost_columns(event: Event[bodies.Body], cost: Cost) -> Row:
    is_corrected = isinstance(event.body, bodies.ModelOutput) and cost.call not in (None, event.body)
    return {
        "cost_usd": cost.usd,
        "cost_source": cost.source,
        "cost_unknown": cost.unknown,
        "billed": orjson.dumps(vars(cost.call)).decode() if is_corrected else "",
    }


def _identities(body: bodies.Body) -> list[str]:
    """What `backtrail impact` can start from."""
    found: list[str] = []
    for name in _IDENTITIES.get(type(body), ()):
        if value := getattr(body, name):
            found += [f"{body.name}@{value}"] if name == "version" else [value] if isinstance(value, str) else value
    return found


def _fingerprints(graph: Lineage, effect: Event[bodies.Body]) -> dict[str, str]:
    action = graph.by_id.get(effect.links[0]["target"]) if effect.links else None
    request = action and (action.refs.get("arguments") or action.refs.get("request"))
    response = effect.refs.get("result") or effect.refs.get("response") or effect.refs.get("error")
    return {
        "request_fingerprint": request["digest"].hex() if request else "",
        "response_fingerprint": response["digest"].hex() if response else "",
    }
