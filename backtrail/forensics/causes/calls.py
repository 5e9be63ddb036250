"""What a step was meant to do, whether it changed anything, and whether it failed."""

import re
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from backtrail.evidence.call_failures import Failure, failure_of
from backtrail.evidence.contents import leaves
from backtrail.evidence.effect_names import sounds_like_an_effect
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.results import result_of, stored_result
from backtrail.evidence.steps import Step
from backtrail.providers.base import RequestedCall
from backtrail.providers.reading import read_answer
from backtrail.replay.matching.requests import normalised, recorded_request
from backtrail.schemas.bodies import BOUNDARY_ROLES, PAUSED, ModelOutput
from backtrail.schemas.events import EdgeKind
from backtrail.schemas.loose_json import parse, text_of
from backtrail.schemas.values import plain
from backtrail.schemas.wire.payloads import Absent

_LONG_ENCODED_TEXT: Final = re.compile(r"(?<![\w+/-])[\w+/-]{1000}", re.ASCII)  # `leaves` leaves it out


class Call(NamedTuple):
    """A step that is no model call."""

    step: Step
    arguments: Any  # as the code gave them
    result: Any
    asker: Step | None  # the model call that asked for it
    name: str  # as the model named it, which differs where one function dispatches every tool
    asked_arguments: Any  # as the model gave them; None if no model did
    is_effect: bool
    failure: Failure | None

    @property
    def meant(self) -> Any:
        return self.arguments if self.asked_arguments is None else self.asked_arguments

    @property
    def is_paused(self) -> bool:
        """It waits for a person's approval, and is made again in a later turn."""
        return self.step.ending == PAUSED

    @property
    def intent(self) -> tuple[str, bytes]:
        """Equal for calls that ask the same thing."""
        return self.name, normalised(self.meant)

    @property
    def title(self) -> str:
        return self.step.title if self.step.role in BOUNDARY_ROLES else self.name


def is_kept(graph: Lineage, call: Call) -> bool:
    """Whether the call's arguments and its result can both be read."""
    end = call.step.end
    return end is not None and call.arguments is not None and not isinstance(stored_result(graph, end), Absent)


def has_unreadable_arguments(graph: Lineage, call: Call) -> bool:
    """Whether an argument is binary data, a long encoded text, or an object that was not recorded."""
    request = recorded_request(graph, call.step)
    if request is None:
        return True
    encoded = dict(leaves(request.tree))
    for path, form in encoded.items():
        is_binary = form in ("bytes", "bytearray") and (*path[:-1], "text") not in encoded
        if path[-1:] == ("$",) and (is_binary or form == "opaque"):
            return True
    return bool(_LONG_ENCODED_TEXT.search(text_of(request.tree)))


def _request_behind(graph: Lineage, step: Step, asker: Step | None, arguments: Any) -> tuple[str, Any]:
    """Of several calls that one answer asks for, the one that this step is most like."""
    if asker is None or not isinstance(body := asker.start.body, ModelOutput):
        return step.name, None
    given = {str(value) for _, value in leaves(arguments)}
    call_id = getattr(step.start.body, "call_id", "")

    def likeness(request: RequestedCall) -> tuple[bool, bool, int]:
        shared = sum(str(value) in given for _, value in leaves(request.arguments))
        return bool(call_id) and request.id == call_id, request.name in (step.name, *given), shared

    requests = read_answer(body.api, graph.payloads.get(asker.start, "response") or b"").tool_calls
    if best := max(requests, key=likeness, default=None):
        return best.name or step.name, parse(best.arguments.encode("utf-8", "replace"))
    return step.name, None


def calls_of(graph: Lineage, steps: Sequence[Step]) -> list[Call]:
    """An imported run does not say which calls had side effects, so there a tool's name is taken as the sign."""
    is_imported = graph.task is not None and graph.task.body.source != "native"
    models = {step.start.id: step for step in steps if step.kind == "model"}
    calls = []
    for step in (step for step in steps if step.kind != "model"):
        request = recorded_request(graph, step)
        arguments = plain(request.tree) if request else None
        asker = next((models[e.id] for e in graph.targets(step.start, EdgeKind.CAUSED) if e.id in models), None)
        name, asked = _request_behind(graph, step, asker, arguments)
        is_effect = (bool(step.effect) and step.role != "checkpoint") or (is_imported and sounds_like_an_effect(name))
        call = Call(
            step=step,
            arguments=arguments,
            result=result_of(graph, step.end),
            asker=asker,
            name=name,
            asked_arguments=asked,
            is_effect=is_effect,
            failure=failure_of(graph, step),
        )
        calls.append(call)
    return calls
