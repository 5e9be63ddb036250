"""Geometry for a run's lineage and timeline, which are plain SVG."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.forensics.reports.explain import nature
from backtrail.schemas.bodies import Attempt, Body, Branch
from backtrail.schemas.events import Event

ROW_PX: Final = 32  # the stylesheet gives a lineage row this height
_MAX_ARCS_AN_EVENT: Final = 24  # its details list them all
_COLUMNS: Final = {"structure": 190, "inference": 150, "observation": 170, "effect": 190}


class Arc(NamedTuple):
    path: str
    style: str  # declared, inferred or violated
    title: str


def node_position(event: Event[Body], row: int) -> tuple[int, int]:
    return _COLUMNS[nature(event)], row * ROW_PX + ROW_PX // 2


def arcs(graph: Lineage, shown: Sequence[Event[Body]], violated: Mapping[tuple[str, str], str]) -> list[Arc]:
    """An edge to an event on another page runs off the top. Violated edges are drawn last, over the others."""
    places = {event.id: node_position(event, row) for row, event in enumerate(shown)}
    drawn = []
    for source, (x, y) in places.items():
        edges = {edge.target: (edge.kind, edge.inferred) for edge in graph.edges.get(source, ())}
        edges |= {target: edges.get(target, ("", False)) for start, target in violated if start == source}
        for target, (kind, inferred) in list(edges.items())[:_MAX_ARCS_AN_EVENT]:
            to_x, to_y = places.get(target, (60, -ROW_PX))
            bend = max(min(x, to_x) - 18 - abs(y - to_y) // 3, 0)
            code = violated.get((source, target))
            style = "violated" if code else "inferred" if inferred else "declared"
            drawn.append(Arc(f"M{x} {y}C{bend} {y} {bend} {to_y} {to_x} {to_y}", style, f"{kind} {code or ''}".strip()))
    return sorted(drawn, key=lambda arc: arc.style == "violated")


class Span(NamedTuple):
    event: Event[Body]
    label: str
    state: str
    style: str
    start_us: int
    end_us: int


class Timeline(NamedTuple):
    spans: Sequence[Span]
    first_us: int
    length_us: int

    def place(self, span: Span) -> tuple[float, float]:
        """Its start and its width, in per cent of the run."""
        scale = 99.5 / max(self.length_us, 1)
        return round((span.start_us - self.first_us) * scale, 2), round(
            max((span.end_us - span.start_us) * scale, 0.5), 2
        )


def timeline(graph: Lineage, steps: Sequence[Step]) -> Timeline:
    """Branches, attempts and steps, against the clocks of the machines that made them."""
    found: dict[str, Span] = {}
    for event in graph.events:
        body = event.body
        if isinstance(body, Attempt):
            lease = "" if body.lease_epoch is None else f" · lease {body.lease_epoch}"
            name, label = body.attempt_id, f"{body.name} · {body.worker_id}{lease}"
        elif isinstance(body, Branch):
            name, label = body.node or event.id, "· " * (body.depth - 1) + body.name
        else:
            continue
        began_us = found[name].start_us if name in found else event.time_us
        found[name] = Span(event, label, body.state, body.state, began_us, event.time_us)
    for step in steps:
        end_us, label = (step.end or step.start).time_us, f"{step.number}. {step.title}"
        began_us, style = end_us - int(step.latency_s * 1e6), "effect" if step.effect else nature(step.start)
        found[step.start.id] = Span(step.start, label, step.ending or "no ending", style, began_us, end_us)
    spans = sorted(found.values(), key=lambda span: span.start_us)
    first_us = spans[0].start_us if spans else 0
    return Timeline(spans, first_us, max((span.end_us for span in spans), default=0) - first_us)
