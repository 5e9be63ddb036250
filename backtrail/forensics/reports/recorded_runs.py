"""Makes a `RecordedRun` of a run's events."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from backtrail.evidence.description import description_of
from backtrail.evidence.integrity import REPLAY_TIER
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.results import result_of
from backtrail.evidence.steps import Step, steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.calls import Call, calls_of
from backtrail.forensics.reports.conversation import Narrator, outline
from backtrail.providers.messages import Part
from backtrail.providers.reading import content_text, read_answer
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.bodies import Body, Gap, ModelOutput, Piece, Task
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members, parse, text_of

Fields = dict[str, Any]
_ID = "call_id"  # in a message, only until its call and its result are joined


def parsed(value: Any) -> Any:
    """Tools often give an object or a list as JSON text. Other text stays text, even if it spells a number."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        inner = parse(value.encode("utf-8", "replace"))
        return value if inner is None else inner
    return value


def _unwrapped(result: Any) -> Any:
    """A framework may give a tool's result inside the message that it becomes."""
    return result["content"] if {"tool_call_id", "content"} <= members(result).keys() else result


def _first_value(graph: Lineage, event: Event[Body] | None, *names: str) -> Any:
    return next((graph.value(event, name) for name in names if event and name in event.refs), None)


def _described(graph: Lineage, step: Step) -> dict[str, Any]:
    result = result_of(graph, step.end, or_error=False)
    if isinstance(step.start.body, ModelOutput) and (response := graph.payloads.get(step.start, "response")):
        answer = read_answer(step.start.body.api, response)
        calls = [{"name": c.name, "arguments": parse(c.arguments.encode()) or c.arguments} for c in answer.tool_calls]
        result = {"text": answer.text, "tool_calls": calls}
    return {
        "step": step.number,
        "event": step.start.id,
        "role": step.role,
        "name": step.name,
        "effect": step.effect,
        "ending": step.ending,
        "latency_ms": step.latency_s * 1000,
        "request": _first_value(graph, step.start, "arguments", "request"),
        "result": result,
        "error": _first_value(graph, step.end, "error"),
    }


def _share_repeats(steps: Sequence[Fields]) -> None:
    """Each request repeats the one before. Its messages become the same objects, so that memory grows with the run."""
    before: Fields = {}
    for request in (members(step["request"]) for step in steps if step["role"] == "model"):
        for name, items in request.items():
            if isinstance(items, list) and isinstance(old := before.get(name), list):
                items[: len(old)] = [then if then == now else now for now, then in zip(items, old, strict=False)]
        before = request


def _call_fields(graph: Lineage, call: Call) -> Fields:
    """Where one function dispatches every tool, the name and the arguments are the model's."""
    return {
        "step": call.step.number,
        "name": call.name,
        "role": call.step.role,
        "arguments": call.arguments if call.name == call.step.name else call.meant,
        "result": parsed(_unwrapped(result_of(graph, call.step.end, or_error=False))),
        "error": call.failure.text if call.failure else None,
        "ending": call.step.ending,
        "effect": call.is_effect,
        "asked_at": call.asker.number if call.asker else None,
    }


def _message(role: str, part: Part, step: int | None) -> Fields:
    if part.kind == "call":  # that no recorded call carried out
        return {
            "role": "tool",
            "step": step,
            "text": "",
            "name": part.name,
            "arguments": parsed(part.value),
            _ID: part.call_id,
        }
    text = part.value if isinstance(part.value, str) else content_text(part.value)
    if part.kind == "result":
        return {"role": "tool", "step": step, "text": text, "name": part.name, "arguments": None, _ID: part.call_id}
    return {"role": role, "step": step, "text": text}


def _messages(graph: Lineage, calls: Mapping[int, Fields]) -> Iterator[tuple[Fields, bool]]:
    """Each message, and whether it is from an earlier turn."""
    for entry in Narrator().tell(graph, outline(graph)):
        step = entry.item.step.number if entry.item.step else None
        for at, turn in enumerate(entry.heard):
            yield from ((_message(turn.role, part, step), at < entry.earlier) for part in turn.parts)
        yield from ((_message("assistant", part, step), False) for part in entry.said)
        if call := calls.get(step or 0):
            text = text_of(call["error"] if call["result"] is None else call["result"])
            yield (
                {"role": "tool", "step": step, "text": text, "name": call["name"], "arguments": call["arguments"]},
                False,
            )


def _with_their_results(messages: Sequence[Fields]) -> list[Fields]:
    """A prompt holds a call and its result as two messages."""
    joined, waiting = list[Fields](), list[tuple[str, Fields]]()
    for message in messages:
        call_id = message.pop(_ID, None)
        if call_id is not None and message["arguments"] is not None:
            waiting.append((call_id, message))
        elif asked := next((pair for pair in waiting if pair[0] == call_id), None):
            waiting.remove(asked)
            asked[1]["text"] = message["text"]
            continue
        joined.append(message)
    return joined


def _is_whole(verified: Verification) -> bool:
    graph = verified.graph
    events = (event for event in graph.events if not isinstance(event.body, Piece))
    needed = ((event, name) for event in events for name, ref in event.refs.items() if ref["tier"] <= REPLAY_TIER)
    has_lost_events = any(gap.body.reason == "lost" for gap in graph.of(Gap)) or any(
        chain[-1].seq >= len(chain) for chain in graph.chains.values()
    )
    is_readable = all(graph.payloads.get(*payload) is not None for payload in needed)
    return bool(graph.events) and verified.intact and is_readable and not has_lost_events


def recorded_run(
    verified: Verification, scores: Sequence[Fields] = (), counted_under: Fields | None = None
) -> RecordedRun:
    """`counted_under` has the session and the labels of a run that another one called."""
    graph, key = verified.graph, verified.evidence.key
    task, about, steps = graph.task.body if graph.task else Task(), description_of(graph), steps_of(graph)
    told = (call for call in calls_of(graph, steps) if call.is_effect or call.step.role not in ("file", "checkpoint"))
    calls = {call.step.number: _call_fields(graph, call) for call in told}
    messages, described = list(_messages(graph, calls)), [_described(graph, step) for step in steps]
    _share_repeats(described)
    spoken = [(message, is_earlier) for message, is_earlier in messages if message["role"] != "system"]
    return RecordedRun(
        id=key.run_id,
        run_id=key.run_id,
        tenant=key.tenant,
        agent=task.name,
        state="erased" if verified.evidence.erased else verified.state,
        release=task.release,
        session=counted_under["session"] if counted_under else about.session,
        labels=counted_under["labels"] if counted_under else dict(about.labels),
        task=_first_value(graph, graph.task, "task"),
        outcome=result_of(graph, graph.outcome),
        ending=graph.outcome.body.ending if graph.outcome else "",
        error=text_of(_first_value(graph, graph.outcome, "error")) or None,
        is_whole=_is_whole(verified),
        instructions="\n\n".join(message["text"] for message, _ in messages if message["role"] == "system"),
        history=_with_their_results([message for message, is_earlier in spoken if is_earlier]),
        conversation=_with_their_results([message for message, is_earlier in spoken if not is_earlier]),
        calls=list(calls.values()),
        steps=described,
        scores=scores,
        findings=[finding.describe(key) for finding in verified.findings],
    )
