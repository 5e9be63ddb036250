"""A run's branches, attempts and steps as spans of time."""

from collections.abc import Sequence
from typing import NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.forensics.reports.explain import nature
from backtrail.schemas.bodies import Attempt, Body, Branch
from backtrail.schemas.events import Event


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
