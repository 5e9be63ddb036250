"""Recognises calls to model APIs, and reads what was asked and answered. Takes any bytes without raising."""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, Final, Literal, NamedTuple
from urllib.parse import unquote

from backtrail.discovery import members_named
from backtrail.providers.base import Answer, Api, Prompt, Provider, Route
from backtrail.remembering import remembered
from backtrail.schemas.loose_json import members, text_of

_Table = Literal["routes", "billed_routes"]
_DATED: Final = re.compile(r"\d{4}-?\d{2}-?\d{2}|-\d{3,4}(?:$|-)|@sha256|@\d|-v\d+:\d+$")


class Message(NamedTuple):
    role: str
    text: str


@cache
def providers() -> Sequence[Provider]:
    return members_named("backtrail.providers", "PROVIDER")


@remembered(64)
def _readers_of(api: str) -> Sequence[Provider]:
    """A producer in another language may not have said which API it called. Then every provider is a candidate."""
    return [p for p in providers() if any(route.api == api for route in p.routes)] or providers()


def recognise(method: str, url: str, body: bytes | None) -> Api | None:
    """The model API that this request calls, if any."""
    return _first_that_fits(method, url, body, "routes")


def model_routes() -> list[tuple[str, Sequence[str]]]:
    """For a client in another language: the pattern of each route's path, and the members that its body has."""
    return [(route.path.pattern, route.body_has) for provider in providers() for route in provider.routes]


def billed_as(method: str, url: str, body: bytes | None) -> str:
    """For a request that costs money and is no model call, such as speech or a batch, the name of its kind."""
    api = _first_that_fits(method, url, body, "billed_routes")
    return api.name if api else ""


def _first_that_fits(method: str, url: str, body: bytes | None, table: _Table) -> Api | None:
    for api, route in _routes_to(url.partition("?")[0], table) if method == "POST" else ():
        if not route.body_has or all(body and b'"%s"' % name.encode() in body for name in route.body_has):
            return api
    return None


@lru_cache(maxsize=512)
def _routes_to(address: str, table: _Table) -> list[tuple[Api, Route]]:
    return [
        (Api(provider.name, route.api, unquote(match[1]) if match.groups() else ""), route)
        for provider in providers()
        for route in getattr(provider, table)
        if (match := route.path.search(address))
    ]


def unmatched_fields(api: str) -> list[str]:
    return [name for provider in _readers_of(api) for name in provider.unmatched_fields]


def redact_inside(api: str, response: bytes, redact: Callable[[bytes], bytes]) -> bytes:
    for provider in _readers_of(api):
        if provider.redact_response:
            response = provider.redact_response(response, redact)
    return response


def read_prompt(api: str, request: Any) -> Prompt:
    """`request` is parsed JSON."""
    if len(readers := _readers_of(api)) == 1:
        return readers[0].read_prompt(members(request))
    return max((each.read_prompt(members(request)) for each in readers), key=lambda prompt: sum(map(bool, prompt)))


def read_answer(api: str, response: bytes) -> Answer:
    """Read a whole or cut response, plain or streamed."""
    if len(readers := _readers_of(api)) == 1:
        return readers[0].read_answer(response)
    answers = (each.read_answer(response) for each in readers)
    return max(answers, key=lambda answer: sum(map(bool, vars(answer).values())))


def read_conversation(api: str, request: Any) -> list[Message]:
    """The request as turns that a person can read."""
    prompt = read_prompt(api, request)
    system = [Message("system", content_text(prompt.system))] if prompt.system else []
    return system + [
        Message(text_of(members(turn).get("role") or members(turn).get("type")) or "user", content_text(turn))
        for turn in prompt.turns
    ]


def revision_of(asked: str, served: str, fingerprint: str = "") -> str:
    """What pins the model that answered, or nothing if all that is known is an alias that may move."""
    if fingerprint:
        return f"{served or asked}+{fingerprint}"
    if served and served != asked:
        return served
    return asked if _DATED.search(asked) else ""


def content_text(content: Any, depth: int = 0) -> str:
    if depth > 8 or not isinstance(content, list | dict):
        return text_of(content)
    if isinstance(content, list):
        return "\n".join(filter(None, (content_text(item, depth + 1) for item in content)))
    call = members(content.get("function") or content.get("functionCall") or content.get("toolUse")) or content
    if "name" in call and (arguments := [call[key] for key in ("arguments", "input", "args") if key in call]):
        return f"→ {text_of(call['name'])}({text_of(arguments[0])})"
    inner = [
        content[key] for key in ("text", "content", "parts", "output", "tool_calls", "toolResult") if content.get(key)
    ]
    if inner or "role" in content:
        return content_text(inner, depth + 1)
    return f"[{text_of(content['type'])}]" if "type" in content else text_of(content)
