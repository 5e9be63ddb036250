"""What a provider's module supplies, and the terms in which every model call is described."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from backtrail.schemas.loose_json import integer, objects, parse

Json = dict[str, Any]
BATCH: Final = "batch"  # the `api` of a billed route that submits a batch of model calls


class Route(NamedTuple):
    """A POST to a matching path is a model call. If the path names the model, that is the pattern's first group."""

    path: re.Pattern[str]
    api: str  # stored with the call, so it is permanent, and no two providers share one
    # Members that the body must have. A path such as /v1/messages may as well send a text message.
    body_has: Sequence[str] = ()


class Api(NamedTuple):
    provider: str  # whose protocol it is; a compatible server counts as that provider
    name: str
    model: str  # empty unless the URL names it


class Prompt(NamedTuple):
    """A request. `system`, `turns`, `tools` and `schema` are as the provider's API spells them."""

    model: str = ""
    system: Any = None  # a system prompt that is not among the turns
    turns: Sequence[Any] = ()
    tools: Any = None
    tool_names: Sequence[str] = ()
    schema: Any = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    max_output_tokens: int | None = None
    terms: Mapping[str, str] | None = None  # those that it asks for, such as a service tier


@dataclass
class RequestedCall:
    """A tool call that the model asked for. `arguments` is JSON text, which a cut stream leaves unfinished."""

    id: str = ""
    name: str = ""
    arguments: str = ""

    def __str__(self) -> str:
        return f"→ {self.name}({self.arguments})"


@dataclass
class Answer:
    """A response, built up frame by frame. Tokens are counted as they are billed."""

    text: str = ""
    model: str = ""
    fingerprint: str = ""
    response_id: str = ""
    finish_reason: str = ""
    input_tokens: int | None = None  # including those read from a cache, and those written to one
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    output_tokens: int | None = None  # including those spent on reasoning
    reasoning_tokens: int | None = None
    other_usage: dict[str, float] = field(default_factory=dict)  # see `usage.other_counts`
    terms: dict[str, str] = field(default_factory=dict)  # see `usage.terms_in`
    tool_calls: list[RequestedCall] = field(default_factory=list)
    reached_last_event: bool = False  # of a stream


def json_frames(response: bytes) -> Iterator[Json]:
    """The objects of a JSON body, of server-sent events, or of JSON Lines."""
    whole = parse(response)
    if whole is not None:
        yield from [whole] if isinstance(whole, dict) else objects(whole)
        return
    for line in response.splitlines():
        if line.startswith((b"data:", b"{")) and isinstance(frame := parse(line.removeprefix(b"data:")), dict):
            yield frame


def as_turns(value: Any) -> list[Any]:
    """Where an API takes a list of turns, it often takes bare text too."""
    if isinstance(value, list):
        return value
    return [{"role": "user", "content": value}] if value else []


def total(first: Any, *more: Any) -> int | None:
    """The sum of some counts, or None if the first is not known."""
    known = integer(first)
    return None if known is None else integer(known + sum(integer(count) or 0 for count in more))


@dataclass(frozen=True)
class Provider:
    """Neither reader may raise, whatever it is given: a response may be cut short, or be an error page."""

    name: str
    routes: Sequence[Route]
    read_prompt: Callable[[Json], Prompt]
    read_answer: Callable[[bytes], Answer]
    billed_routes: Sequence[Route] = ()  # requests that cost money, and that are recorded as plain HTTP
    unmatched_fields: Sequence[str] = ()  # members of a request that differ by chance, and that a replay ignores
    # For a response whose framing hides text from redaction, or would be broken by it: applies the given function inside.
    redact_response: Callable[[bytes, Callable[[bytes], bytes]], bytes] | None = None
