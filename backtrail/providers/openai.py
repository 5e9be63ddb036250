"""OpenAI's chat, Responses, completions, embeddings and image APIs, and the many servers that speak them."""

import re
from typing import Any, Final

from backtrail.providers import realtime
from backtrail.providers.base import BATCH, Answer, Json, Prompt, Provider, RequestedCall, Route, as_turns, json_frames
from backtrail.providers.usage import FILE_SEARCHES, WEB_SEARCHES, add_count, check_total, other_counts, terms_in
from backtrail.schemas.loose_json import integer, members, number, objects, parse, text_of

_LAST_EVENTS: Final = ("response.completed", "response.incomplete", "response.failed", "image_generation.completed")
_RESPONSES: Final = re.compile(r"/(?:v1|openai)/responses/?$")
_COUNTED: Final = frozenset(
    (
        "prompt_tokens", "input_tokens", "completion_tokens", "output_tokens", "total_tokens", "cached_tokens",
        "cache_read_input_tokens", "prompt_cache_hit_tokens", "cache_creation_input_tokens",
        "prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "input_token_details.cached_tokens",
        "prompt_tokens_details.cache_write_tokens", "input_tokens_details.cache_write_tokens",
        "prompt_tokens_details.cache_creation_tokens",
        "completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens",
    )
)  # fmt: skip
# Calls in a response's output that cost only their tokens. Any other call was run by the server, for a fee.
_FREE_CALLS: Final = frozenset(
    f"{tool}_call"
    for tool in ("function", "custom_tool", "computer", "local_shell", "apply_patch", "mcp", "tool_search", "clock")
)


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
        terms=terms_in(request),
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
        answer.terms |= terms_in(whole)
        is_compaction = whole.get("object") == "response.compaction"  # its output repeats earlier turns
        output = objects(whole["output"]) if "output" in whole and not is_compaction else []
        if usage := members(whole.get("usage") or members(whole.get("x_groq")).get("usage")):
            _read_usage(answer, usage)
            if output or "tool_usage" in whole or "svg_usage" in whole:
                _count_server_tools(answer, whole, output)
        if output:
            _read_output(answer, output)
        images = "data" in whole and any("b64_json" in item or "url" in item for item in objects(whole["data"]))
        if images or "b64_json" in whole:
            answer.text = "[image]"
        elif "data" in whole and (vectors := sum("embedding" in item for item in objects(whole["data"]))):
            answer.text = f"[{vectors} embedding{'s' * (vectors > 1)}]"
        for choice in objects(whole.get("choices")):
            if not choice.get("index"):
                _read_choice(answer, choice, calls_by_index)
    return answer


def _read_usage(answer: Answer, usage: Json) -> None:
    """The totals already hold their details. That is so even where LiteLLM adds Anthropic's names for them."""
    sent = members(
        usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage.get("input_token_details")
    )
    made = members(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    answer.input_tokens = integer(usage.get("prompt_tokens"), usage.get("input_tokens"), answer.input_tokens)
    answer.output_tokens = integer(usage.get("completion_tokens"), usage.get("output_tokens"), answer.output_tokens)
    cached = map(usage.get, ("cache_read_input_tokens", "prompt_cache_hit_tokens", "cached_tokens"))
    written = (sent.get("cache_write_tokens"), sent.get("cache_creation_tokens"))
    answer.cached_tokens = _largest(sent.get("cached_tokens"), *cached)
    answer.cache_write_tokens = _largest(*written, usage.get("cache_creation_input_tokens"))
    answer.reasoning_tokens = integer(made.get("reasoning_tokens"))
    answer.other_usage = other_counts(usage, _COUNTED)
    answer.terms |= terms_in(usage)
    check_total(answer, usage.get("total_tokens"))


def _largest(*counts: Any) -> int | None:
    """Of several names for one count, a gateway may fill one and leave another at zero."""
    known = [count for count in counts if count is not None and integer(count) is not None]
    return max(known) if known else None


def _count_server_tools(answer: Answer, whole: Json, output: list[Json]) -> None:
    """The usage leaves these out, so they are counted from the output."""
    # With GPT-4's family, the preview of web search has a dearer price than the one that is listed.
    offered = (text_of(tool.get("type")) for tool in objects(whole.get("tools")))
    is_dearer = answer.model.startswith("gpt-4") and any(kind.startswith("web_search_preview") for kind in offered)
    searches = "web_search_previews" if is_dearer else WEB_SEARCHES
    for item in output:
        kind = text_of(item.get("type"))
        if kind == "web_search_call":
            if members(item.get("action")).get("type", "search") == "search":  # opening a page is free
                add_count(answer, searches)
        elif kind == "file_search_call":
            add_count(answer, FILE_SEARCHES)
        elif kind == "shell_call" and members(item.get("environment")).get("type", "local") == "local":
            continue
        elif kind.endswith("_call") and kind not in _FREE_CALLS:
            add_count(answer, kind)
    reported = other_counts({name: whole.get(name) for name in ("tool_usage", "svg_usage")}, ())
    if requests := reported.pop("tool_usage.web_search.num_requests", None):
        answer.other_usage[searches] = requests
    answer.other_usage |= reported


def _read_output(answer: Answer, items: list[Json]) -> None:
    """The Responses API ends a stream by repeating the whole output, which replaces its pieces."""
    messages = (item for item in items if item.get("type") != "reasoning")
    answer.text = "".join(
        text_of(part.get("text") or part.get("transcript") or part.get("refusal"))
        for item in messages
        for part in objects(item.get("content"))
    )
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
    answer.text += text_of(message.get("content") or message.get("refusal") or choice.get("text"))
    answer.finish_reason = text_of(choice.get("finish_reason")) or answer.finish_reason
    for position, piece in enumerate(objects(message.get("tool_calls"))):
        index, function = integer(piece.get("index"), position), members(piece.get("function"))
        call_id, earlier = text_of(piece.get("id")), calls_by_index.get(index)
        # Some servers give every call the index 0, so a name under another id begins a new call. Others draw a new id
        # for each piece of one call, so the id alone does not.
        is_another = earlier and earlier.name and function.get("name") and _follows(earlier, call_id)
        if earlier is None or is_another:
            calls_by_index[index] = RequestedCall()
            answer.tool_calls.append(calls_by_index[index])
        call = calls_by_index[index]
        call.id = call.id or call_id
        call.name = call.name or text_of(function.get("name"))
        call.arguments += text_of(function.get("arguments"))


def _follows(earlier: RequestedCall, call_id: str) -> bool:
    """Whether a named piece with this id is a call of its own. Without ids, it is if the earlier arguments are whole."""
    if call_id and earlier.id:
        return call_id != earlier.id
    return earlier.arguments.endswith("}") and parse(earlier.arguments.encode()) is not None


PROVIDER: Final = Provider(
    name="openai",
    routes=(
        Route(re.compile(r"/chat/completions/?$"), "chat"),
        Route(_RESPONSES, "responses", body_has=["model"]),
        Route(_RESPONSES, "responses", body_has=["prompt", "id"]),  # a stored prompt names the model
        Route(_RESPONSES, "responses", body_has=["previous_response_id"]),
        Route(re.compile(r"/(?:v1|openai)/responses/compact/?$"), "responses", body_has=["model"]),
        Route(realtime.PATH, "realtime", body_has=["model", "input"]),  # a turn on its WebSocket
        Route(re.compile(r"/deployments/([^/]+)/images/generations/?$"), "images", body_has=["prompt"]),
        Route(re.compile(r"/(?:v1|openai)/images/generations/?$"), "images", body_has=["prompt"]),
        Route(re.compile(r"/v1/completions/?$"), "completions", body_has=["model"]),
        Route(re.compile(r"/deployments/[^/]+/completions/?$"), "completions"),
        Route(re.compile(r"(?:/v1|/openai)/embeddings/?$"), "embeddings", body_has=["model"]),
        Route(re.compile(r"/deployments/[^/]+/embeddings/?$"), "embeddings"),
        Route(re.compile(r"(?<!/api)/embeddings/?$"), "embeddings", body_has=["model", "input"]),
    ),
    billed_routes=(
        Route(re.compile(r"/batches/?$"), BATCH, body_has=["input_file_id"]),
        Route(re.compile(r"/audio/(?:speech|transcriptions|translations)/?$"), "audio"),
        Route(re.compile(r"/images/(?:edits|variations|generations)/?$"), "image_edit"),
        Route(re.compile(r"/v1/videos(?:/[^/]+/remix)?/?$"), "video"),
        Route(re.compile(r"/threads/(?:[^/]+/)?runs/?$"), "assistant_run", body_has=["assistant_id"]),
        Route(re.compile(r"/fine_tuning/jobs/?$"), "fine_tuning"),
        Route(re.compile(r"/v1/(?:ocr|fim/completions|agents/completions)/?$"), "mistral"),
    ),
    read_prompt=read_prompt,
    read_answer=read_answer,
    unmatched_fields=["prompt_cache_key"],  # the Agents SDK draws one at random
)
