"""Describes a model call from its request and response, so that the facts outlive the payloads."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any

import orjson

from backtrail.providers.base import Answer, Api, Prompt
from backtrail.providers.reading import revision_of
from backtrail.providers.usage import billing_fields
from backtrail.schemas.bodies import ModelOutput, built
from backtrail.schemas.loose_json import members
from backtrail.schemas.wire.difference import payload_digest

MAX_TOOL_CALLS = 256


class _Hasher:
    """Prompts and schemas recur call after call, and comparing one with the last is cheaper than hashing it."""

    def __init__(self) -> None:
        self._last: tuple[Any, Any, str] = (None, None, "")  # the value, its text and its hash

    def __call__(self, value: Any) -> str:
        last = self._last
        if not value or value is last[0]:
            return last[2] if value else ""
        content = value if isinstance(value, str) else orjson.dumps(value)
        is_the_same = type(content) is type(last[1]) and content == last[1]
        digest = (
            last[2] if is_the_same else sha256(content.encode() if isinstance(content, str) else content).hexdigest()
        )
        self._last = value, content, digest
        return digest


_system_sha256, _tools_sha256, _schema_sha256 = _Hasher(), _Hasher(), _Hasher()


def _last_of_the_user(turns: Sequence[Any]) -> Any:
    for turn in reversed(turns):
        if isinstance(turn, dict) and turn.get("role") == "user":
            return turn
    return None


def describe_model_call(
    api: Api,
    prompt: Prompt,
    answer: Answer,
    salt: bytes,
    label: Callable[[str], str],
    *,
    headers: Iterable[tuple[str, str]] = (),
    error_type: str = "",
    **more: Any,
) -> ModelOutput:
    """The prompt, the answer and the response's `headers` must have been redacted. `more` has any other fields."""
    first = members(prompt.turns[0]) if prompt.turns else {}
    system = prompt.system or (first.get("content") if first.get("role") in ("system", "developer") else None)
    user = _last_of_the_user(prompt.turns)
    model, calls = prompt.model or api.model, answer.tool_calls[:MAX_TOOL_CALLS]
    return built(
        ModelOutput,
        name=label(model),
        provider=api.provider,
        api=api.name,
        revision=label(revision_of(model, answer.model, answer.fingerprint)),
        temperature=prompt.temperature,
        top_p=prompt.top_p,
        seed=prompt.seed,
        max_output_tokens=prompt.max_output_tokens,
        system_sha256=_system_sha256(system),
        tools_sha256=_tools_sha256(prompt.tools),
        schema_sha256=_schema_sha256(prompt.schema),
        user_digest=payload_digest(salt, orjson.dumps(user)).hex() if user else "",
        response_id=answer.response_id[:128],
        finish_reason=answer.finish_reason[:64],
        tool_calls=[call.name[:128] for call in calls],
        tool_call_ids=[call.id[:128] for call in calls],
        **(billing_fields(answer, prompt.terms, headers, error_type) | more),
    )
