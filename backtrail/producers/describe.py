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


def _sha256(value: Any) -> str:
    if not value:
        return ""
    return sha256(value.encode() if isinstance(value, str) else orjson.dumps(value)).hexdigest()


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
        "system_sha256": _sha256(system),
        "tools_sha256": _sha256(asked.get("tools") or asked.get("functions")),
        "schema_sha256": _sha256(schema or config.get("responseSchema") or config.get("responseJsonSchema")),
        "user_digest": payload_digest(salt, orjson.dumps(user)).hex() if user else "",
        "response_id": answer.response_id[:128],
        "finish_reason": answer.finish_reason[:64],
        "tool_calls": [name[:128] for _, name, _ in calls],
        "tool_call_ids": [call_id[:128] for call_id, _, _ in calls],
    }
