"""The ids that link a run to the runs that it called, and to the one that called it. They mean nothing across tenants."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.spans import ancestors, spans_of
from backtrail.evidence.steps import step_numbers
from backtrail.schemas.bodies import Task, ToolAction

MAX_LINKS: Final = 10_000  # of one run


def _is_traced(graph: Lineage) -> bool:
    return graph.task is not None and graph.task.body.source == "otlp"


def called_by(graph: Lineage) -> Sequence[str]:
    """The nearest caller's link comes first. In a trace, the link is the span in another service that the root is under."""
    if not _is_traced(graph):
        return graph.task.body.called_by if graph.task else ()
    spans = spans_of(graph.chains)
    parents = (spans[task.span_id].body.parent_span_id for task in graph.of(Task) if task.span_id in spans)
    return sorted({parent for parent in parents if parent and parent not in spans})


def _spans_that_may_call(graph: Lineage) -> Iterator[tuple[str, str]]:
    """Each with the event of the tool call that it lies in, if any."""
    spans, actions = spans_of(graph.chains), {action.span_id: action.id for action in graph.of(ToolAction)}
    for span_id, span in spans.items():
        if span.body.role != "model":
            around = (each.span_id for each in (span, *ancestors(spans, span)))
            yield span_id, next((actions[each] for each in around if each in actions), "")


def calls_by_link(graph: Lineage) -> Mapping[str, str]:
    """The event that began the call which sent each link. It is empty for a span outside any call."""
    if _is_traced(graph):
        found = list(_spans_that_may_call(graph))
    else:
        found = [(link, action.id) for action in graph.of(ToolAction) for link in action.body.links]
    return dict(found[:MAX_LINKS])


def steps_by_link(graph: Lineage) -> Mapping[str, int]:
    """0 stands for no step."""
    calls = calls_by_link(graph)
    numbers = step_numbers(graph) if calls else {}
    return {link: numbers.get(event, 0) for link, event in calls.items()}
