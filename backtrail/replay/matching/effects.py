"""Side effects in the terms in which a run and its replay are compared."""

from collections.abc import Iterator, Mapping, Sequence

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, steps_of
from backtrail.producers.port.gateway import FILE_CHANGES
from backtrail.replay.matching.requests import Request, recorded_request
from backtrail.replay.plan import Effect
from backtrail.schemas.bodies import CIRCUMSTANCES
from backtrail.schemas.loose_json import members
from backtrail.schemas.values import plain


def effect_of(request: Request, step: Step | None) -> Effect:
    return Effect(name=request.name, arguments=plain(request.tree), step=step.number if step else None)


def recorded_effect(graph: Lineage, step: Step) -> Effect:
    return effect_of(recorded_request(graph, step) or Request(step.kind, step.name, None, b""), step)


def recorded_effects(graph: Lineage) -> list[Effect]:
    """Those that a replay is expected to ask for again, which leaves out other processes'."""
    own = (step for step in steps_of(graph) if graph.task and step.start.writer == graph.task.writer)
    return [recorded_effect(graph, step) for step in own if step.effect]


def is_a_librarys_write(graph: Lineage, call: Step) -> bool:
    """Such a call is not marked as a side effect, but it may be storing the agent's data, as pandas does."""
    if call.role == "database" and CIRCUMSTANCES in call.start.refs:
        return "autocommit" in members(graph.payloads.json(call.start, CIRCUMSTANCES))  # which only a write notes
    return call.role == "file" and call.name in FILE_CHANGES


def left_uncommitted_within(tool: Step, inside: Mapping[str, Sequence[Step]]) -> Iterator[str]:
    """The kinds of database to which its last write was made within a transaction that was still open."""
    calls = inside.get(tool.start.id, ())
    last_writes = {call.name: call for call in calls if call.role == "database" and call.effect and call.end}
    for name, write in last_writes.items():
        yield from [name] if write.end and getattr(write.end.body, "state", "") == "uncommitted" else []
    for call in calls:
        yield from left_uncommitted_within(call, inside)
