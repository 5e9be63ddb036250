"""Reads chat messages into one shape, whichever API, framework or tracing convention spelled them. Nothing here raises."""

from collections.abc import Iterator
from typing import Any, Final, Literal, NamedTuple

from backtrail.schemas.loose_json import members, objects, text_of

_MAX_DEPTH: Final = 12
_ROLES: Final = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system", "function": "tool"}
_CALL_TYPES: Final = ("tool_use", "tool_call", "function_call", "custom_tool_call", "server_tool_use", "tool-call")
_CALL_WRAPPERS: Final = ("function", "functionCall", "function_call", "toolUse")
_RESULT_TYPES: Final = (
    "tool_result",
    "tool_call_response",
    "function_call_output",
    "custom_tool_call_output",
    "tool-result",
)
_RESULT_WRAPPERS: Final = ("functionResponse", "function_response", "toolResult")
_CALL_IDS: Final = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
# What holds the messages of a whole request or response, beside settings that nobody said.
_ENVELOPES: Final = ("messages", "contents", "choices", "candidates", "generations", "output", "input", "message")


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "call", "result", "other"]  # an image or a file is `other`
    value: Any  # the text, the call's arguments, the result, or the block as it was given
    name: str = ""  # of the tool
    call_id: str = ""


class Turn(NamedTuple):
    role: str  # system, user, assistant, tool, or whatever else the source says
    parts: list[Part]


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _call_in(block: dict[str, Any]) -> Part | None:
    if "tool.name" in block:
        return Part("call", block.get("tool.args"), text_of(block["tool.name"]))
    wrapped = members(_first(block, *_CALL_WRAPPERS))
    call = wrapped or block
    is_a_call = wrapped or block.get("type") in _CALL_TYPES or "arguments" in block or "args" in block
    if not (is_a_call and ("name" in call or "toolName" in call)):
        return None
    call_id = text_of(_first(block | call, *_CALL_IDS))
    return Part("call", _first(call, "arguments", "args", "input"), text_of(_first(call, "name", "toolName")), call_id)


def _result_in(block: dict[str, Any]) -> Part | None:
    result = members(_first(block, *_RESULT_WRAPPERS)) or (block if block.get("type") in _RESULT_TYPES else {})
    if not result:
        return None
    value = _first(result, "response", "result", "output", "content")
    if result.get("type") == "tool-result" and members(value).keys() == {"type", "value"}:  # the Vercel AI SDK's
        value = value["value"]
    return Part("result", value, text_of(_first(result, "name", "toolName")), text_of(_first(result, *_CALL_IDS)))


def _parts(content: Any, depth: int = 0) -> Iterator[Part]:
    if isinstance(content, list) and depth < _MAX_DEPTH:
        for item in content:
            yield from _parts(item, depth + 1)
    elif not isinstance(content, dict):
        yield from [Part("text", text_of(content))] if content not in (None, "") else ()
    elif tool_part := _result_in(content) or _call_in(content):
        yield tool_part
    elif content.get("thought") or content.get("type") in ("thinking", "reasoning"):
        inner = _parts(_first(content, "thinking", "text", "content", "summary"), depth + 1)
        yield from (part._replace(kind="reasoning") for part in inner if part.kind == "text")
    elif isinstance(
        text := content.get("text", content.get("content") if content.get("type") == "text" else None), str
    ):
        yield from _parts(text)
    elif content.get("type") == "refusal":
        yield from _parts(text_of(content.get("refusal")))
    elif content.keys() - {"cachePoint", "type"}:
        yield Part("other", content)


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """LangChain serialises a message as its class with that class's arguments, or as its type with its data."""
    if "lc" in fields and isinstance(fields.get("id"), list) and isinstance(fields.get("kwargs"), dict):
        kind = text_of(fields["id"][-1] if fields["id"] else "").removesuffix("Chunk").removesuffix("Message")
        return {"role": kind.lower(), **fields["kwargs"]}
    if fields.get("type") in ("human", "ai", "system", "tool"):
        return {"role": fields["type"], **(members(fields.get("data")) or fields)}
    return fields


def _turns_of_message(fields: dict[str, Any], default_role: str) -> Iterator[Turn]:
    """Some APIs send a tool's result as the user's. It becomes a turn of its own."""
    role = text_of(fields.get("role")).strip().lower().removeprefix("messagerole.") or default_role
    role, content = _ROLES.get(role, role), _first(fields, "content", "parts", "refusal")
    calls = fields.get("tool_calls") or members(fields.get("additional_kwargs")).get("tool_calls")  # as LangChain's
    parts = [*_parts(content), *_parts(objects(calls))]
    parts += _parts([{"function": call} for call in objects([fields.get("function_call")])])
    parts += (
        [Part("other", {"image": image}) for image in fields["images"]]
        if isinstance(fields.get("images"), list)
        else []
    )
    results = [part for part in parts if part.kind == "result"]
    if role == "tool" and not results:
        yield Turn(role, [Part("result", content, text_of(fields.get("name")), text_of(fields.get("tool_call_id")))])
        return
    yield from (Turn("tool", [result]) for result in results)
    # LangChain gives a call both as a block of the content and among `tool_calls`.
    rest = {part.call_id or at: part for at, part in enumerate(parts) if part.kind != "result"}
    role = "assistant" if any(part.kind == "call" for part in parts) else role
    yield from [Turn(role, list(rest.values()))] if rest else ()


def read_turns(value: Any, default_role: str = "user", depth: int = 0) -> list[Turn]:
    """`value` is a message, a list of them, or a whole request or response. Anything else is one turn of `default_role`."""
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [turn for item in value for turn in read_turns(item, default_role, depth + 1)]
    fields = _unwrapped(members(value))
    is_a_block = "type" in fields and fields["type"] != "message" and "role" not in fields
    if "role" in fields or "parts" in fields or "tool_calls" in fields:
        return list(_turns_of_message(fields, default_role))
    inner = fields["content"] if "parts" in members(fields.get("content")) else _first(fields, *_ENVELOPES)
    if isinstance(inner, list | dict) and depth < _MAX_DEPTH and not (_result_in(fields) or _call_in(fields)):
        return read_turns(inner, default_role, depth + 1)
    if "content" in fields and not is_a_block:
        return list(_turns_of_message(fields, default_role))
    roles = {"call": "assistant", "reasoning": "assistant", "result": "tool"}
    return [Turn(roles.get(part.kind, default_role), [part]) for part in _parts(value)]


def _chat_block(part: Part) -> Any:
    return part.value if part.kind == "other" else {"type": part.kind, "text": part.value}


def as_chat(turn: Turn) -> dict[str, Any]:
    """As a message of OpenAI's chat API."""
    if turn.role == "tool" and turn.parts[0].kind == "result":
        result = turn.parts[0]
        return {"role": "tool", "tool_call_id": result.call_id, "name": result.name, "content": text_of(result.value)}
    said = [part for part in turn.parts if part.kind != "call"]
    is_plain = all(part.kind == "text" for part in said)
    content = "\n".join(part.value for part in said) if is_plain else list(map(_chat_block, said))
    calls = [
        {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": text_of(part.value)}}
        for part in turn.parts
        if part.kind == "call"
    ]
    return {"role": turn.role, "content": content} | ({"tool_calls": calls} if calls else {})
