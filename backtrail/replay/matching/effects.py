"""Side effects in the terms in which a run and its replay are compared."""

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, steps_of
from backtrail.replay.matching.requests import Request, recorded_request
from backtrail.replay.plan import Effect
from backtrail.schemas.values import plain


def effect_of(request: Request, step: Step | None) -> Effect:
    return Effect(name=request.name, arguments=plain(request.tree), step=step.number if step else None)


def recorded_effect(graph: Lineage, step: Step) -> Effect:
    return effect_of(recorded_request(graph, step) or Request(step.kind, step.name, None, b""), step)


def recorded_effects(graph: Lineage) -> list[Effect]:
    """Those that a replay is expected to ask for again, which leaves out other processes'."""
    own = (step for step in steps_of(graph) if graph.task and step.start.writer == graph.task.writer)
    return [recorded_effect(graph, step) for step in own if step.effect]
