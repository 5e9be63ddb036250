"""A run's steps: its outermost calls, numbered in the order in which they began. Replay and every report share them."""

from typing import NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import Body, ModelOutput, ToolAction
from backtrail.schemas.events import Event


class Step(NamedTuple):
    number: int
    kind: str  # model, http or tool
    start: Event[Body]
    end: Event[Body] | None  # None if the call never ended, or its ending is lost

    @property
    def name(self) -> str:
        return self.start.body.name

    @property
    def began_at(self) -> float:
        """Its place in its writer's sequence. A model call has no event of its own at its start."""
        body = self.start.body
        return body.started_seq - 0.5 if isinstance(body, ModelOutput) else self.start.seq

    @property
    def ending(self) -> str:
        return getattr(self.end.body, "ending", "") if self.end else ""

    @property
    def latency_s(self) -> float:
        return max(getattr(self.end.body, "latency_us", 0), 0) / 1e6 if self.end else 0.0

    @property
    def effect(self) -> str:
        return getattr(self.start.body, "effect", "")

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"


def steps_of(graph: Lineage) -> list[Step]:
    found = [Step(0, "model", event, event) for event in graph.of(ModelOutput) if not event.parent]
    for action in graph.of(ToolAction):
        if not action.parent:
            found.append(
                Step(0, "http" if action.body.role == "http" else "tool", action, graph.endings.get(action.id))
            )
    rank = {writer: position for position, writer in enumerate(graph.chains)}
    found.sort(key=lambda step: (rank[step.start.writer], step.began_at, step.start.time_us - step.latency_s * 1e6))
    return [step._replace(number=number) for number, step in enumerate(found, 1)]
