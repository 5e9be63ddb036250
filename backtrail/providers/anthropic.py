"""Anthropic's Messages API, at Anthropic or on Vertex AI."""

import re
from typing import Any, Final

from backtrail.providers.base import (
    BATCH,
    Answer,
    Json,
    Prompt,
    Provider,
    RequestedCall,
    Route,
    as_turns,
    json_frames,
    total,
)
from backtrail.providers.usage import CODE_EXECUTIONS, COMPACTIONS, CUT_SHORT, add_count, other_counts, terms_in
from backtrail.schemas.loose_json import integer, members, number, objects, text_of

_COUNTED: Final = frozenset(
    (
        "input_tokens",
        "output_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
        "output_tokens_details.thinking_tokens",
    )
)


def read_prompt(request: Json) -> Prompt:
    return Prompt(
        model=text_of(request.get("model")),
        system=request.get("system"),
        turns=as_turns(request.get("messages")),
        tools=request.get("tools"),
        tool_names=[text_of(tool.get("name")) for tool in objects(request.get("tools"))],
        schema=request.get("output_config"),
        temperature=number(request.get("temperature")),
        top_p=number(request.get("top_p")),
        max_output_tokens=integer(request.get("max_tokens")),
        terms=terms_in(request),
    )


def read_answer(response: bytes) -> Answer:
    answer, usage, is_streamed, has_failed = Answer(), dict[str, Any](), False, False
    blocks: dict[int | None, RequestedCall] = {}  # by index, the calls whose arguments may still come in pieces
    server_tools = []
    for frame in json_frames(response):
        message, delta = members(frame.get("message")) or frame, members(frame.get("delta"))
        answer.model = text_of(message.get("model")) or answer.model
        answer.response_id = text_of(message.get("id")) or answer.response_id
        answer.finish_reason = text_of(message.get("stop_reason") or delta.get("stop_reason")) or answer.finish_reason
        answer.reached_last_event |= frame.get("type") == "message_stop"
        has_failed |= frame.get("type") == "error"
        is_streamed |= frame.get("type") == "message_start"
        usage |= {name: count for name, count in members(message.get("usage")).items() if count is not None}
        index = integer(frame.get("index"))
        for block in [*objects(message.get("content")), *objects([frame.get("content_block")])]:
            blocks.pop(index, None)
            answer.text += text_of(block.get("text"))
            if block.get("type") == "tool_use":
                arguments = text_of(block.get("input") or None)
                blocks[index] = RequestedCall(text_of(block.get("id")), text_of(block.get("name")), arguments)
                answer.tool_calls.append(blocks[index])
            elif block.get("type") == "server_tool_use":
                server_tools.append(text_of(block.get("name")))
        answer.text += text_of(delta.get("text"))
        if index in blocks:
            blocks[index].arguments += text_of(delta.get("partial_json"))
    _read_usage(answer, usage)
    for _ in (name for name in server_tools if name.endswith("code_execution")):
        add_count(answer, CODE_EXECUTIONS)  # billed by the container's time, which the usage does not report
    if is_streamed and (has_failed or not (answer.finish_reason or answer.reached_last_event)):
        answer.terms[CUT_SHORT] = "yes"
    return answer


def _read_usage(answer: Answer, usage: Json) -> None:
    """The top level already counts the iterations of type `message`, and leaves out every other type."""
    iterations = objects(usage.pop("iterations", None))
    compactions = [each for each in iterations if each.get("type") == "compaction"]

    def summed(name: str) -> int | None:
        counts = [part[name] for part in (usage, *compactions) if integer(part.get(name)) is not None]
        return total(*counts) if counts else None

    answer.cached_tokens = summed("cache_read_input_tokens")
    answer.cache_write_tokens = summed("cache_creation_input_tokens")
    answer.input_tokens = total(summed("input_tokens"), answer.cached_tokens, answer.cache_write_tokens)
    answer.output_tokens = summed("output_tokens")
    answer.reasoning_tokens = integer(members(usage.get("output_tokens_details")).get("thinking_tokens"))
    answer.terms |= terms_in(usage)
    for part in (usage, *compactions):
        for name, count in other_counts(part, _COUNTED).items():
            add_count(answer, name, count)
    for each in iterations:
        if each.get("type") != "message":  # an advisor or a fallback is another model, with prices of its own
            kind = text_of(each.get("type"))
            add_count(answer, COMPACTIONS if kind == "compaction" else f"iterations.{kind}")
    if members(members(usage.get("fallback_credit")).get("status")).get("type") == "redeemed":
        add_count(answer, "fallback_credit")


PROVIDER: Final = Provider(
    name="anthropic",
    routes=(
        Route(re.compile(r"/v1/messages/?$"), "messages", body_has=["model"]),
        Route(re.compile(r"/publishers/anthropic/models/(?!count-tokens)([^/]+):(?:streamR|r)awPredict$"), "messages"),
    ),
    billed_routes=(Route(re.compile(r"/v1/messages/batches/?$"), BATCH, body_has=["requests"]),),
    read_prompt=read_prompt,
    read_answer=read_answer,
)
