"""Recognises calls to model APIs and reads what was asked and answered. Takes any bytes without raising."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final, NamedTuple

import orjson

_APIS: Final = (
    (re.compile(r"/chat/completions/?$"), "openai", "chat"),
    (re.compile(r"/(?:v1|openai)/responses/?$"), "openai", "responses"),
    (re.compile(r"/(?:v1|deployments/[^/]+)/completions/?$"), "openai", "completions"),
    (re.compile(r"/(?:v1|deployments/[^/]+)/embeddings/?$"), "openai", "embeddings"),
    (re.compile(r"/v1/messages/?$"), "anthropic", "messages"),
    (re.compile(r"/models/([^/:]+):(?:stream)?[gG]enerateContent$"), "gemini", "generate"),
)
_DATED: Final = re.compile(r"\d{4}-?\d{2}-?\d{2}|-\d{3,4}(?:$|-)|@sha256|@\d")


class Api(NamedTuple):
    provider: str  # whose protocol it is; a compatible server counts as that provider
    name: str
    model: str  # where the URL names it


class Message(NamedTuple):
    role: str
    text: str


@dataclass
class Answer:
    text: str = ""
    model: str = ""
    fingerprint: str = ""
    response_id: str = ""
    finish_reason: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    tool_calls: dict[object, list[str]] = field(default_factory=dict)  # [id, name, arguments]


def recognise(method: str, url: str, body: bytes | None) -> Api | None:
    """A path such as /v1/messages may as well send a text message, so there the body must name a model too."""
    api = _api_at(method, url)
    if api is None or api.model or api.name == "chat" or "/deployments/" in url:
        return api
    return api if body and (b'"model"' in body[:256] or body.rfind(b'"model"') >= 0) else None


@lru_cache(maxsize=512)
def _api_at(method: str, url: str) -> Api | None:
    path = url.partition("?")[0]
    for pattern, provider, name in _APIS if method == "POST" else ():
        if match := pattern.search(path):
            return Api(provider, name, match[1] if match.groups() else "")
    return None


def revision_of(asked: str, served: str, fingerprint: str = "") -> str:
    """What pins the model that answered, or nothing if all that is known is an alias that may move."""
    if fingerprint:
        return f"{served or asked}+{fingerprint}"
    return served if served and (served != asked or _DATED.search(served)) else ""


def parse(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return None


def members(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else orjson.dumps(value).decode()


def integer(*values: Any) -> int | None:
    for value in values:
        if type(value) is int and abs(value) < 2**63:
            return value
    return None


def number(*values: Any) -> float | None:
    for value in values:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    return None


def read_answer(response: bytes) -> Answer:
    """Read a whole or cut response, plain or streamed, from any of the known APIs."""
    answer = Answer()
    for frame in _frames(response):
        _read_frame(answer, frame)
    return answer


def _frames(response: bytes) -> Iterator[dict[str, Any]]:
    whole = parse(response)
    if whole is not None:
        yield from objects(whole if isinstance(whole, list) else [whole])
        return
    for line in response.splitlines():
        if line.startswith(b"data:") and isinstance(frame := parse(line[5:]), dict):
            yield frame


def _read_frame(answer: Answer, frame: dict[str, Any]) -> None:
    kind = frame.get("type")
    if kind == "response.output_text.delta":
        answer.text += text_of(frame.get("delta"))
        return
    whole = members(frame.get("response") or frame.get("message")) or frame
    answer.model = text_of(whole.get("model") or whole.get("modelVersion")) or answer.model
    answer.response_id = text_of(whole.get("id") or whole.get("responseId")) or answer.response_id
    answer.fingerprint = text_of(whole.get("system_fingerprint")) or answer.fingerprint
    if usage := members(whole.get("usage") or whole.get("usageMetadata")):
        read = usage.get
        sent = integer(read("prompt_tokens"), read("input_tokens"), read("promptTokenCount"))
        if sent is not None:  # Anthropic counts cached input apart
            for name in ("cache_read_input_tokens", "cache_creation_input_tokens"):
                sent += (integer(usage[name]) or 0) if name in usage else 0
            answer.input_tokens = integer(sent)
        made = (read("completion_tokens"), read("output_tokens"), read("candidatesTokenCount"))
        answer.output_tokens = integer(*made, answer.output_tokens)
    if "choices" in whole:
        for choice in objects(whole["choices"]):
            _read_choice(answer, choice)
        return
    delta = members(frame.get("delta"))
    reason = whole.get("stop_reason") or delta.get("stop_reason") or whole.get("status")
    blocks = objects(whole.get("content")) + objects([frame.get("content_block")])
    if output := objects(whole.get("output")):
        answer.text, answer.tool_calls = "", {}
        blocks += [block for item in output for block in objects(item.get("content")) or [item]]
    for candidate in objects(whole.get("candidates"))[:1]:
        blocks += objects(members(candidate.get("content")).get("parts"))
        reason = candidate.get("finishReason")
    answer.finish_reason = text_of(reason) or answer.finish_reason
    for block in [*blocks, delta]:
        _read_block(answer, block)


def _read_choice(answer: Answer, choice: dict[str, Any]) -> None:
    if choice.get("index"):
        return
    message = members(choice.get("message") or choice.get("delta"))
    answer.text += text_of(message.get("content") or choice.get("text"))
    answer.finish_reason = text_of(choice.get("finish_reason")) or answer.finish_reason
    for position, call in enumerate(objects(message.get("tool_calls"))):
        function = members(call.get("function"))
        known = answer.tool_calls.setdefault(integer(call.get("index"), position), ["", "", ""])
        known[0] = known[0] or text_of(call.get("id"))
        known[1] = known[1] or text_of(function.get("name"))
        known[2] += text_of(function.get("arguments"))


def _read_block(answer: Answer, block: dict[str, Any]) -> None:
    call = members(block.get("functionCall")) or (block if block.get("type") in ("tool_use", "function_call") else {})
    if call:
        arguments = call.get("input") or call.get("arguments") or call.get("args") or None
        call_id = text_of(call.get("call_id") or call.get("id"))
        answer.tool_calls[len(answer.tool_calls)] = [call_id, text_of(call.get("name")), text_of(arguments)]
    elif "partial_json" in block and answer.tool_calls:
        list(answer.tool_calls.values())[-1][2] += text_of(block["partial_json"])
    elif not block.get("thought"):
        answer.text += text_of(block.get("text"))


def turns_of(request: dict[str, Any]) -> list[Any]:
    turns = request.get("messages") or request.get("contents") or request.get("input") or request.get("prompt")
    return turns if isinstance(turns, list) else [{"role": "user", "content": turns}] if turns else []


def system_of(request: dict[str, Any]) -> Any:
    """The system prompt that the request carries outside its list of turns."""
    return request.get("system") or request.get("instructions") or request.get("systemInstruction")


def read_conversation(request: Any) -> list[Message]:
    """The request as turns that a person can read."""
    request = members(request)
    system = [Message("system", content_text(found))] if (found := system_of(request)) else []
    return system + [
        Message(text_of(members(turn).get("role") or members(turn).get("type")) or "user", content_text(turn))
        for turn in turns_of(request)
    ]


def content_text(content: Any, depth: int = 0) -> str:
    if depth > 8 or not isinstance(content, list | dict):
        return text_of(content)
    if isinstance(content, list):
        return "\n".join(filter(None, (content_text(item, depth + 1) for item in content)))
    call = members(content.get("function") or content.get("functionCall")) or content
    if "name" in call and (arguments := [call[key] for key in ("arguments", "input", "args") if key in call]):
        return f"→ {text_of(call['name'])}({text_of(arguments[0])})"
    inner = [content[key] for key in ("text", "content", "parts", "output", "tool_calls") if content.get(key)]
    if inner or "role" in content:
        return content_text(inner, depth + 1)
    return f"[{text_of(content['type'])}]" if "type" in content else text_of(content)
