"""A run's steps: its outermost calls, numbered in the order in which they began. Replay and every report share them."""

from collections import defaultdict
from typing import NamedTuple, cast

from backtrail.errors import InputError
from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import BOUNDARY_ROLES, Body, ModelOutput, ToolAction
from backtrail.schemas.events import Event


def title_of(role: str, name: str) -> str:
    kind = role if role == "model" or role in BOUNDARY_ROLES else "tool"
    return name if name == kind else f"{kind} {name}"


class Step(NamedTuple):
    number: int
    kind: str  # model, http or tool
    start: Event[Body]
    end: Event[Body] | None  # None if the call never ended, or its ending is lost
    part: int | None = None  # in a replay, which of the reads that the step holds is meant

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
        """A tool that nobody declared is known to be a side effect only once it has ended."""
        return getattr(self.start.body, "effect", "") or getattr(self.end.body if self.end else None, "effect", "")

    @property
    def role(self) -> str:
        return getattr(self.start.body, "role", "model")

    @property
    def title(self) -> str:
        return title_of(self.role, self.name)


def _step_of(graph: Lineage, action: Event[ToolAction], number: int = 0) -> Step:
    return Step(number, "http" if action.body.role == "http" else "tool", action, graph.endings.get(action.id))


def incidental_calls(graph: Lineage) -> list[Step]:
    """They are no steps of the agent's, so their numbers are below zero."""
    actions = (event for event in graph.of(ToolAction) if event.body.incidental and not event.parent)
    return [_step_of(graph, action, -number) for number, action in enumerate(actions, 1)]


def calls_inside(graph: Lineage) -> dict[str, list[Step]]:
    """By the event that began a call, the calls made directly within it. They too are numbered below zero."""
    inside = defaultdict(list)
    for number, event in enumerate(graph.events, 1):
        if event.parent and isinstance(event.body, ModelOutput):
            inside[event.parent].append(Step(-number, "model", event, event))
        elif event.parent and isinstance(event.body, ToolAction):
            inside[event.parent].append(_step_of(graph, cast(Event[ToolAction], event), -number))
    return dict(inside)


def steps_of(graph: Lineage) -> list[Step]:
    found = [Step(0, "model", event, event) for event in graph.of(ModelOutput) if not event.parent]
    found += [_step_of(graph, e) for e in graph.of(ToolAction) if not (e.parent or e.body.incidental)]
    rank = {writer: position for position, writer in enumerate(graph.chains)}
    found.sort(key=lambda step: (rank[step.start.writer], step.began_at, step.start.time_us - step.latency_s * 1e6))
    return [step._replace(number=number) for number, step in enumerate(found, 1)]


def step_numbers(graph: Lineage) -> dict[str, int]:
    """By event, the step that it begins, ends or lies within."""
    numbers = {event.id: step.number for step in steps_of(graph) for event in (step.start, step.end) if event}
    for event in graph.events:
        if event.parent in numbers:
            numbers[event.id] = numbers[event.parent]
    return numbers


def step_named(graph: Lineage, reference: str) -> Step:
    """By its number, or by the id of any of its events."""
    steps, text = steps_of(graph), str(reference).strip()
    number = int(text) if text.isdecimal() and len(text) < 12 else step_numbers(graph).get(text, 0)
    if not 0 < number <= len(steps):
        raise InputError(f"the run has no step {text}; `backtrail show` numbers its {len(steps)} steps")
    return steps[number - 1]
