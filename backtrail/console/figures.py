"""Geometry for the console's figures, which are plain SVG with no script."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.forensics.explain import nature
from backtrail.schemas.bodies import Attempt, Body, Branch
from backtrail.schemas.events import Event

ROW_PX: Final = 32  # the stylesheet gives a lineage row this height
MAX_BARS: Final = 120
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
        for target, (kind, inferred) in list(edges.items())[:24]:
            to_x, to_y = places.get(target, (60, -ROW_PX))
            bend = max(min(x, to_x) - 18 - abs(y - to_y) // 3, 0)
            code = violated.get((source, target))
            style = "violated" if code else "inferred" if inferred else "declared"
            drawn.append(Arc(f"M{x} {y}C{bend} {y} {bend} {to_y} {to_x} {to_y}", style, f"{kind} {code or ''}".strip()))
    return sorted(drawn, key=lambda arc: arc.style == "violated")


class Bar(NamedTuple):
    label: str
    state: str
    style: str
    start: float  # per cent of the run
    width: float
    duration_ms: float


def timeline(graph: Lineage, steps: Sequence[Step]) -> list[Bar]:
    """Branches and attempts, and then the given calls, against the clocks of the machines that made them."""
    spans: dict[str, tuple[str, str, str, int, int]] = {}
    for event in graph.events:
        body = event.body
        if isinstance(body, Branch | Attempt):
            name = body.attempt_id if isinstance(body, Attempt) else body.node or event.id
            label = (
                f"{body.name} · {body.worker_id} · lease {body.lease_epoch}"
                if isinstance(body, Attempt)
                else "· " * (body.depth - 1) + body.name
            )
            start = spans[name][3] if name in spans else event.time_us
            spans[name] = (label.removesuffix(" · lease None"), body.state, body.state, start, event.time_us)
    for step in steps:
        end = (step.end or step.start).time_us
        spans[step.start.id] = (
            f"{step.number}. {step.title}",
            step.ending or "no ending",
            nature(step.start),
            end - int(step.latency_s * 1e6),
            end,
        )
    chosen = list(spans.values())[:MAX_BARS]
    first, last = min((span[3] for span in chosen), default=0), max((span[4] for span in chosen), default=0)
    scale = 99.5 / max(last - first, 1)
    return (
        [
            Bar(
                label=label,
                state=state,
                style=style,
                start=round((start - first) * scale, 2),
                width=round(max((end - start) * scale, 0.5), 2),
                duration_ms=(end - start) / 1000,
            )
            for label, state, style, start, end in sorted(chosen, key=lambda span: span[3])
        ]
        if last > first
        else []
    )


def trend(days: Sequence[Mapping[str, Any]], metric: str) -> list[tuple[float, float, str, float]]:
    """Points in a 300 by 80 box. A day without data has none."""
    step = 280 / max(len(days) - 1, 1)
    across = [10 + number * step if len(days) > 1 else 150 for number in range(len(days))]
    return [
        (round(x, 1), round(72 - 64 * day[metric], 1), day["day"], day[metric])
        for x, day in zip(across, days, strict=True)
        if day[metric] is not None
    ]
