"""Anthropic's Messages API, at Anthropic or on Vertex AI."""

import re
from typing import Any, Final

from backtrail.providers.base import Answer, Json, Prompt, Provider, RequestedCall, Route, as_turns, json_frames, total
from backtrail.schemas.loose_json import integer, members, number, objects, text_of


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
    )


def read_answer(response: bytes) -> Answer:
    answer, usage = Answer(), dict[str, Any]()
    for frame in json_frames(response):
        message, delta = members(frame.get("message")) or frame, members(frame.get("delta"))
        answer.model = text_of(message.get("model")) or answer.model
        answer.response_id = text_of(message.get("id")) or answer.response_id
        answer.finish_reason = text_of(message.get("stop_reason") or delta.get("stop_reason")) or answer.finish_reason
        answer.reached_last_event |= frame.get("type") == "message_stop"
        usage |= {name: count for name, count in members(message.get("usage")).items() if count is not None}
        for block in [*objects(message.get("content")), members(frame.get("content_block")), delta]:
            _read_block(answer, block)
    answer.cached_tokens = integer(usage.get("cache_read_input_tokens"))
    answer.cache_write_tokens = integer(usage.get("cache_creation_input_tokens"))
    answer.input_tokens = total(usage.get("input_tokens"), answer.cached_tokens, answer.cache_write_tokens)
    answer.output_tokens = integer(usage.get("output_tokens"))
    answer.reasoning_tokens = integer(members(usage.get("output_tokens_details")).get("thinking_tokens"))
    return answer


def _read_block(answer: Answer, block: Json) -> None:
    if block.get("type") == "tool_use":
        arguments = text_of(block.get("input") or None)
        answer.tool_calls.append(RequestedCall(text_of(block.get("id")), text_of(block.get("name")), arguments))
    elif "partial_json" in block and answer.tool_calls:
        answer.tool_calls[-1].arguments += text_of(block["partial_json"])
    else:
        answer.text += text_of(block.get("text"))


PROVIDER: Final = Provider(
    name="anthropic",
    routes=(
        Route(re.compile(r"/v1/messages/?$"), "messages", body_has=["model"]),
        Route(re.compile(r"/publishers/anthropic/models/(?!count-tokens)([^/]+):(?:streamR|r)awPredict$"), "messages"),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
)
