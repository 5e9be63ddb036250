"""OpenAI's chat, Responses, completions and embeddings APIs, and the many servers that speak them."""

import re
from typing import Final

from backtrail.providers.base import Answer, Json, Prompt, Provider, RequestedCall, Route, as_turns, json_frames
from backtrail.schemas.loose_json import integer, members, number, objects, text_of

_LAST_EVENTS: Final = ("response.completed", "response.incomplete", "response.failed")


def read_prompt(request: Json) -> Prompt:
    tools = request.get("tools") or request.get("functions")
    return Prompt(
        model=text_of(request.get("model")),
        system=request.get("instructions") or request.get("system"),
        turns=as_turns(request.get("messages") or request.get("input") or request.get("prompt")),
        tools=tools,
        tool_names=[text_of((members(tool.get("function")) or tool).get("name")) for tool in objects(tools)],
        schema=request.get("response_format") or members(request.get("text")).get("format"),
        temperature=number(request.get("temperature")),
        top_p=number(request.get("top_p")),
        seed=integer(request.get("seed")),
        max_output_tokens=integer(*map(request.get, ("max_completion_tokens", "max_tokens", "max_output_tokens"))),
    )


def read_answer(response: bytes) -> Answer:
    answer = Answer(reached_last_event=response[-64:].rstrip().endswith(b"[DONE]"))
    calls_by_index: dict[int | None, RequestedCall] = {}
    for frame in json_frames(response):
        if frame.get("type") == "response.output_text.delta":
            answer.text += text_of(frame.get("delta"))
            continue
        answer.reached_last_event |= frame.get("type") in _LAST_EVENTS
        whole = members(frame.get("response")) or frame
        answer.model = text_of(whole.get("model")) or answer.model
        answer.response_id = text_of(whole.get("id")) or answer.response_id
        answer.fingerprint = text_of(whole.get("system_fingerprint")) or answer.fingerprint
        answer.finish_reason = text_of(whole.get("status")) or answer.finish_reason
        if usage := members(whole.get("usage")):
            _read_usage(answer, usage)
        if output := objects(whole.get("output")):
            _read_output(answer, output)
        for choice in objects(whole.get("choices")):
            if not choice.get("index"):
                _read_choice(answer, choice, calls_by_index)
    return answer


def _read_usage(answer: Answer, usage: Json) -> None:
    """The totals already hold their details. That is so even where LiteLLM adds Anthropic's names for them."""
    sent = members(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    made = members(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    answer.input_tokens = integer(usage.get("prompt_tokens"), usage.get("input_tokens"), answer.input_tokens)
    answer.output_tokens = integer(usage.get("completion_tokens"), usage.get("output_tokens"), answer.output_tokens)
    answer.cached_tokens = integer(
        sent.get("cached_tokens"), usage.get("cache_read_input_tokens"), usage.get("prompt_cache_hit_tokens")
    )
    answer.cache_write_tokens = integer(sent.get("cache_write_tokens"), usage.get("cache_creation_input_tokens"))
    answer.reasoning_tokens = integer(made.get("reasoning_tokens"))


def _read_output(answer: Answer, items: list[Json]) -> None:
    """The Responses API ends a stream by repeating the whole output, which replaces its pieces."""
    messages = (item for item in items if item.get("type") != "reasoning")
    answer.text = "".join(text_of(part.get("text")) for item in messages for part in objects(item.get("content")))
    answer.tool_calls = [
        RequestedCall(
            id=text_of(item.get("call_id") or item.get("id")),
            name=text_of(item.get("name")),
            arguments=text_of(item.get("arguments") or item.get("input")),
        )
        for item in items
        if item.get("type") in ("function_call", "custom_tool_call")
    ]


def _read_choice(answer: Answer, choice: Json, calls_by_index: dict[int | None, RequestedCall]) -> None:
    message = members(choice.get("message") or choice.get("delta"))
    answer.text += text_of(message.get("content") or choice.get("text"))
    answer.finish_reason = text_of(choice.get("finish_reason")) or answer.finish_reason
    for position, piece in enumerate(objects(message.get("tool_calls"))):
        index, function = integer(piece.get("index"), position), members(piece.get("function"))
        if index not in calls_by_index:
            calls_by_index[index] = RequestedCall()
            answer.tool_calls.append(calls_by_index[index])
        call = calls_by_index[index]
        call.id = call.id or text_of(piece.get("id"))
        call.name = call.name or text_of(function.get("name"))
        call.arguments += text_of(function.get("arguments"))


PROVIDER: Final = Provider(
    name="openai",
    routes=(
        Route(re.compile(r"/chat/completions/?$"), "chat"),
        Route(re.compile(r"/(?:v1|openai)/responses/?$"), "responses", body_has=["model"]),
        Route(re.compile(r"/v1/completions/?$"), "completions", body_has=["model"]),
        Route(re.compile(r"/deployments/[^/]+/completions/?$"), "completions"),
        Route(re.compile(r"(?:/v1|/openai)/embeddings/?$"), "embeddings", body_has=["model"]),
        Route(re.compile(r"/deployments/[^/]+/embeddings/?$"), "embeddings"),
        Route(re.compile(r"(?<!/api)/embeddings/?$"), "embeddings", body_has=["model", "input"]),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
    unmatched_fields=["prompt_cache_key"],  # the Agents SDK draws one at random
)
