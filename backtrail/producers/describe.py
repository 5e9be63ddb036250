"""Describes a model call from its request and response, so that the facts outlive the payloads."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import orjson

from backtrail.schemas.difference import payload_digest
from backtrail.schemas.model_calls import (
    Api,
    integer,
    members,
    number,
    parse,
    read_answer,
    revision_of,
    system_of,
    text_of,
    turns_of,
)

MAX_TOOL_CALLS = 256


class _Hasher:
    """Prompts and schemas recur call after call, and comparing one with the last is cheaper than hashing it."""

    def __init__(self) -> None:
        self._last: tuple[Any, str] = (None, "")

    def __call__(self, value: Any) -> str:
        if not value:
            return ""
        content, last = value if isinstance(value, str) else orjson.dumps(value), self._last
        if type(content) is not type(last[0]) or content != last[0]:
            last = self._last = content, sha256(content.encode() if isinstance(content, str) else content).hexdigest()
        return last[1]


_system_sha256, _tools_sha256, _schema_sha256 = _Hasher(), _Hasher(), _Hasher()


def describe_model_call(
    api: Api, request: bytes, response: bytes, salt: bytes, label: Callable[[str], str]
) -> dict[str, Any]:
    """The fields of a `ModelOutput` that the two (redacted) bodies supply."""
    asked = members(parse(request))
    config = members(asked.get("generationConfig")) or asked
    turns = turns_of(asked)
    first = members(turns[0]) if turns else {}
    system = system_of(asked) or (first.get("content") if first.get("role") in ("system", "developer") else None)
    user = next((turn for turn in reversed(turns) if members(turn).get("role") == "user"), None)
    schema = asked.get("response_format") or members(asked.get("text")).get("format") or asked.get("output_config")
    limits = ("max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens")
    answer = read_answer(response)
    model = text_of(asked.get("model")) or api.model
    calls = list(answer.tool_calls.values())[:MAX_TOOL_CALLS]
    return {
        "name": label(model),
        "provider": api.provider,
        "api": api.name,
        "revision": label(revision_of(model, answer.model, answer.fingerprint)),
        "temperature": number(config.get("temperature")),
        "top_p": number(config.get("top_p"), config.get("topP")),
        "seed": integer(config.get("seed")),
        "max_output_tokens": integer(*map(config.get, limits)),
        "input_tokens": answer.input_tokens,
        "output_tokens": answer.output_tokens,
        "system_sha256": _system_sha256(system),
        "tools_sha256": _tools_sha256(asked.get("tools") or asked.get("functions")),
        "schema_sha256": _schema_sha256(schema or config.get("responseSchema") or config.get("responseJsonSchema")),
        "user_digest": payload_digest(salt, orjson.dumps(user)).hex() if user else "",
        "response_id": answer.response_id[:128],
        "finish_reason": answer.finish_reason[:64],
        "tool_calls": [name[:128] for _, name, _ in calls],
        "tool_call_ids": [call_id[:128] for call_id, _, _ in calls],
    }
