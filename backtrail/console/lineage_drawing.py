"""Geometry for a run's lineage, which is plain SVG."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.forensics.reports.explain import nature
from backtrail.schemas.bodies import Body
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
