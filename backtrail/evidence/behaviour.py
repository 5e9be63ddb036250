"""What a run did, in names alone: its tools, its models and the class of its error. `drift` compares these."""

import re
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from backtrail.evidence.call_failures import failure_of
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.schemas.bodies import BOUNDARY_ROLES, RAISED, RETURNED, ModelOutput, ToolAction
from backtrail.schemas.loose_json import text_of

_MAX_NAMES: Final = 100  # of each kind
# An imported error is free text, which must not reach ClickHouse. So only what is plainly a class's name is taken.
_CLASS: Final = re.compile(r"[\w.]{0,80}(?:Error|Exception|Exit|Timeout|Interrupt|Exceeded)\b")
_RECORDED_CLASS: Final = re.compile(r"[A-Za-z_][\w.]{0,80}(?=: )")


class Behaviour(NamedTuple):
    tools_called: list[str]
    tools_failed: list[str]  # one of its calls raised, or had an HTTP status of 400 or more
    tools_refused: list[str]  # one of its calls returned something that reads like an error
    models: list[str]  # as they were served
    error: str


def _tool_steps(graph: Lineage) -> Iterator[Step]:
    """Tools at any depth, and the hosts and programs that the agent's own code called."""
    for action in graph.of(ToolAction):
        role = action.body.role
        is_a_tool = role not in BOUNDARY_ROLES or (role in ("http", "program") and not action.parent)
        if is_a_tool and not action.body.incidental:
            yield Step(0, "http" if role == "http" else "tool", action, graph.endings.get(action.id))


def _may_have_failed(graph: Lineage, step: Step) -> bool:
    """Workers ask this of every call, and most results need not be parsed."""
    if step.end is None or step.ending != RETURNED or step.kind == "http":
        return True
    result = (graph.payloads.get(step.end, "result") or b"").lower()
    return any(sign in result for sign in (b"error", b"fail", b"exception", b"traceback"))


def _error_class(graph: Lineage) -> str:
    if graph.outcome is None or graph.outcome.body.ending != RAISED:
        return ""
    is_recorded = graph.task is not None and graph.task.body.source == "native"
    found = (_RECORDED_CLASS if is_recorded else _CLASS).match(text_of(graph.value(graph.outcome, "error")))
    return found[0] if found else ""


def _names(names: Iterable[str]) -> list[str]:
    return sorted(set(filter(None, names)))[:_MAX_NAMES]


def behaviour_of(graph: Lineage) -> Behaviour:
    steps, answers = list(_tool_steps(graph)), [event.body for event in graph.of(ModelOutput)]
    failures = [
        (step.name, found) for step in steps if _may_have_failed(graph, step) and (found := failure_of(graph, step))
    ]
    called, asked_for = {step.name for step in steps}, {name for answer in answers for name in answer.tool_calls}
    # Where one function dispatches every tool, only the model's answer has the tools' own names.
    has_a_dispatcher = bool(called) and called.isdisjoint(asked_for)
    return Behaviour(
        tools_called=_names(called | asked_for if has_a_dispatcher else called),
        tools_failed=_names(name for name, failure in failures if failure.was_raised),
        tools_refused=_names(name for name, failure in failures if not failure.was_raised),
        models=_names(
            answer.revision.partition("+")[0] or answer.name
            for answer in answers
            if answer.ending == RETURNED and answer.status < 400
        ),
        error=_error_class(graph),
    )
