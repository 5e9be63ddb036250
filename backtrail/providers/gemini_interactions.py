"""Google's Interactions API, which shares its models with `gemini`, and none of its shapes."""

import re
from typing import Any, Final

from backtrail.providers.base import Answer, Json, Prompt, Provider, RequestedCall, Route, as_turns, json_frames, total
from backtrail.providers.usage import check_total, other_counts, terms_in
from backtrail.schemas.loose_json import integer, members, number, objects, text_of

# Any application may have a /v1/interactions, so that version is taken only at Google.
_PATH: Final = re.compile(
    r"(?:/v1(?:alpha|beta)\d?|googleapis\.com/v1)(?:/projects/[^/]+/locations/[^/]+)?/interactions$"
)
_LAST_EVENTS: Final = ("interaction.completed", "interaction.complete")
_COUNTED: Final = frozenset(
    f"total_{kind}tokens" for kind in ("", "input_", "output_", "cached_", "thought_", "tool_use_")
)
_ROLES: Final = {"user_input": "user", "model_output": "assistant"}


def _as_turn(item: Any) -> Any:
    """The input is a list of steps, or of the parts of one message from the user."""
    kind = text_of(members(item).get("type"))
    if kind in ("text", "image", "audio", "video", "document"):
        return {"role": "user", "content": [item]}
    if kind == "function_result":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("result")}
    return {"role": _ROLES[kind], "content": item.get("content")} if kind in _ROLES else item


def read_prompt(request: Json) -> Prompt:
    config = members(request.get("generation_config"))
    return Prompt(
        model=text_of(request.get("model") or request.get("agent")),
        system=request.get("system_instruction"),
        turns=[_as_turn(item) for item in as_turns(request.get("input"))],
        tools=request.get("tools"),
        tool_names=[text_of(tool["name"]) for tool in objects(request.get("tools")) if "name" in tool],
        schema=request.get("response_format"),
        temperature=number(config.get("temperature")),
        top_p=number(config.get("top_p")),
        seed=integer(config.get("seed")),
        max_output_tokens=integer(config.get("max_output_tokens")),
        terms=terms_in(request),
    )


def read_answer(response: bytes) -> Answer:
    answer, step_kind = Answer(), ""
    for frame in json_frames(response):
        if step := members(frame.get("step")):
            step_kind = text_of(step.get("type"))
            _read_step(answer, step)
        elif delta := members(frame.get("delta")):
            if step_kind == "function_call":
                answer.tool_calls[-1].arguments += text_of(delta.get("arguments"))
            elif delta.get("type") == "text":
                answer.text += text_of(delta.get("text"))
        elif "interaction" in frame or "event_type" not in frame:
            answer.reached_last_event |= frame.get("event_type") in _LAST_EVENTS
            if _read_interaction(answer, members(frame.get("interaction")) or frame):
                step_kind = ""
    return answer


def _read_interaction(answer: Answer, whole: Json) -> bool:
    """Returns whether it held the steps, which replace any pieces of them that were streamed."""
    answer.model = text_of(whole.get("model")) or answer.model
    answer.response_id = text_of(whole.get("id")) or answer.response_id
    answer.finish_reason = text_of(whole.get("status")) or answer.finish_reason
    answer.terms |= terms_in(whole)
    if usage := members(whole.get("usage")):
        answer.input_tokens = total(usage.get("total_input_tokens"), usage.get("total_tool_use_tokens"))
        answer.cached_tokens = integer(usage.get("total_cached_tokens"))
        answer.reasoning_tokens = integer(usage.get("total_thought_tokens"))
        answer.output_tokens = total(usage.get("total_output_tokens") or 0, answer.reasoning_tokens)
        answer.other_usage = other_counts(usage, _COUNTED)
        check_total(answer, usage.get("total_tokens"))
    steps = objects(whole.get("steps") or whole.get("outputs"))  # earlier versions of the API said `outputs`
    if steps:
        answer.text, answer.tool_calls = "", []
    for step in steps:
        _read_step(answer, step)
    return bool(steps)


def _read_step(answer: Answer, step: Json) -> None:
    if step.get("type") == "function_call":
        arguments = text_of(step.get("arguments") or None)
        answer.tool_calls.append(RequestedCall(text_of(step.get("id")), text_of(step.get("name")), arguments))
    elif step.get("type") in ("model_output", "text"):
        answer.text += "".join(text_of(part.get("text")) for part in [step, *objects(step.get("content"))])


PROVIDER: Final = Provider(
    name="gemini",
    routes=(
        Route(_PATH, "interactions", body_has=["model", "input"]),
        Route(_PATH, "interactions", body_has=["agent", "input"]),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
)
