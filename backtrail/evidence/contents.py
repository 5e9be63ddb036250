"""All that a run saw and said, as plain values and in order. Search and forensics both read a run through this.

Each thing appears once: a conversation is resent on every model call, and only its new turns are given. A stream is
given joined, and JSON inside a string is opened.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, Literal, NamedTuple
from urllib.parse import parse_qsl, unquote_plus

import orjson

from backtrail.evidence.event_set import answer_of
from backtrail.evidence.lineage import Lineage
from backtrail.providers.base import json_frames
from backtrail.providers.reading import content_text, read_prompt
from backtrail.schemas import bodies as b
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members, objects, parse, text_of
from backtrail.schemas.wire.growing_json import GrowingJson

Path = tuple[str | int, ...]
Scalar = str | int | float | bool
Source = Literal["task", "instructions", "message", "answer", "arguments", "result", "error", "outcome", "note"]

_MAX_DEPTH: Final = 60
_MIN_BLOB_CHARS: Final = 1000
_BLOB: Final = re.compile(r"(?:data:[\w/+.-]+;base64,)?[A-Za-z0-9+/_-]+=*")
_FORM: Final = re.compile(r"[\w%.\[\]-]+=[^\s&]*(?:&[\w%.\[\]-]+=[^\s&]*)*")
_SOURCES: Final[dict[str, Source]] = {
    "task": "task",
    "arguments": "arguments",
    "request": "arguments",
    "http": "arguments",
    "result": "result",
    "response": "result",
    "items": "result",
    "changes": "result",
    "error": "error",
}
_BOOKKEEPING: Final = (b.Piece, b.Ambient, b.Span)
_TURN_LISTS: Final = ("messages", "input", "contents")


class Passage(NamedTuple):
    event: Event[b.Body]
    source: Source
    value: Any
    path: Path = ()  # where `value` lies within its payload
    role: str = ""  # of a message


def spelled(path: Path) -> str:
    """As a JSON path, such as `$.orders[0].id`."""

    def step(part: str | int) -> str:
        return f".{part}" if isinstance(part, str) and part.isidentifier() else f"[{orjson.dumps(part).decode()}]"

    return "$" + "".join(map(step, path))


def leaves(value: Any, path: Path = (), *, with_keys: bool = False) -> Iterator[tuple[Path, Scalar]]:
    """Every text and number in a value, but not encoded images and the like. Ids are often keys."""
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, str) and value.startswith(("{", "[")):
            value = parse(value.encode("utf-8", "replace")) or value
        if isinstance(value, dict) and len(path) < _MAX_DEPTH:
            pending += [((*path, name), item) for name, item in reversed(value.items())]
            if with_keys:
                yield from (((*path, name), name) for name in value)
        elif isinstance(value, list) and len(path) < _MAX_DEPTH:
            pending += [((*path, at), value[at]) for at in reversed(range(len(value)))]
        elif isinstance(value, str):
            if value and not (len(value) > _MIN_BLOB_CHARS and _BLOB.fullmatch(value)):
                yield path, value
        elif isinstance(value, int | float):
            yield path, value


def texts_in(values: Iterable[Any]) -> set[str]:
    """What `leaves` gives with keys, as text. It is several times as fast, since it keeps no path and no repeat."""
    texts, opened = set[str](), set[str]()
    for outermost in values:
        pending = [outermost]
        for value in pending:
            kind = type(value)
            if kind is dict:
                texts.update(value)
                pending += value.values()
            elif kind is list:
                pending += value
            elif kind is not str:
                if isinstance(value, int | float):
                    texts.add(str(value))
            elif not value.startswith(("{", "[")):
                if len(value) <= _MIN_BLOB_CHARS or not _BLOB.fullmatch(value):
                    texts.add(value)
            elif value not in opened:
                opened.add(value)
                if inner := parse(value.encode("utf-8", "replace")):
                    pending.append(inner)
                else:
                    texts.add(value)
    return texts


def _joined(pieces: Sequence[Any]) -> dict[str, str]:
    """The texts of a stream, each made of what stands at one place in every piece."""
    texts = defaultdict(list)
    for piece in pieces:
        is_framed = isinstance(piece, str) and piece.startswith(("data:", "event:"))
        frames = (list(json_frames(piece.encode("utf-8", "replace"))) if is_framed else None) or [piece]
        for path, value in (leaf for frame in frames for leaf in leaves(frame)):
            if isinstance(value, str):
                texts[path].append(value[6:].removesuffix("\n\n") if value is piece and is_framed else value)
    return {spelled(path): "".join(parts) for path, parts in texts.items() if len(parts) > 1}


def _payloads_of(graph: Lineage, event: Event[b.Body]) -> Iterator[Passage]:
    for name in (name for name in event.refs if name not in (b.CIRCUMSTANCES, b.CHANGED_A_STORE)):
        value, source = graph.value(event, name), _SOURCES.get(name, "note")
        if name == "http":
            value = {"url": unquote_plus(text_of(url))} if (url := members(value).get("url")) else None
        elif name == "request" and isinstance(value, str) and _FORM.fullmatch(value):
            value = dict(parse_qsl(value))
        elif name == "response" and isinstance(value, str):
            value = list(json_frames(value.encode())) or value
        elif isinstance(event.body, b.Outcome):
            source = "outcome"
        if value is not None:
            yield Passage(event, source, value)
        may_be_a_stream = name in ("items", "response") or source == "outcome"
        if may_be_a_stream and isinstance(value, list) and (joined := _joined(value)):
            yield Passage(event, source, list(joined.values()), ("joined",))


class _Conversations:
    def __init__(self, graph: Lineage) -> None:
        self._graph = graph
        self._previous: Sequence[Any] = ()
        self._seen: set[bytes] = set()
        self._requests = GrowingJson()

    def _is_new(self, value: Any) -> bool:
        known = len(self._seen)
        self._seen.add(orjson.dumps(value))
        return bool(value) and len(self._seen) > known

    def asked(self, event: Event[b.Body], api: str) -> Iterator[Passage]:
        request = members(self._requests.parse(self._graph.payloads.get(event, "request") or b""))
        prompt = read_prompt(api, request)
        for name, value in (("system", prompt.system), ("tools", prompt.tools)):
            if value and self._is_new(value):
                yield Passage(event, "instructions", value, (name,))
        known = len(self._previous) if prompt.turns[: len(self._previous)] == self._previous else 0
        self._previous = prompt.turns
        listed = next((name for name in _TURN_LISTS if name in request), "turns")
        for at, turn in enumerate(prompt.turns[known:], known):
            if self._is_new(turn):
                role = role_of(turn)
                source: Source = "instructions" if role in ("system", "developer") else "message"
                yield Passage(event, source, turn, (listed, at), role)

    def answered(self, event: Event[b.Body], call: b.ModelOutput) -> Iterator[Passage]:
        if call.status >= 400 or "error" in event.refs:
            yield Passage(event, "error", self._graph.value(event, "error" if "error" in event.refs else "response"))
        answer = answer_of(self._graph, event)
        calls = [{"name": each.name, "arguments": each.arguments} for each in answer.tool_calls]
        yield Passage(event, "answer", {"text": answer.text, "tool_calls": calls})


def role_of(turn: Any) -> str:
    """`user`, `assistant`, `tool` or `system`, whatever the provider calls it. Some send a tool's result as the user's."""
    fields = members(turn)
    kind, blocks = text_of(fields.get("type")), objects(fields.get("content") or fields.get("parts"))
    holds_a_result = bool(blocks) and any(
        "toolResult" in block
        or "functionResponse" in block
        or block.get("type") in ("tool_result", "tool_call_response")
        for block in blocks
    )
    role = text_of(fields.get("role")).lower()
    if holds_a_result or kind.endswith("_output") or role == "function":
        return "tool"
    return "assistant" if role == "model" or kind.endswith(("_call", "reasoning")) else role or "user"


def unanswered_requests(graph: Lineage) -> list[Event[b.ModelRequest]]:
    """The model calls that are in flight, or were when the process died."""
    answered = {call.body.request_event for call in graph.of(b.ModelOutput)}
    return [request for request in graph.of(b.ModelRequest) if request.id not in answered]


def passages(graph: Lineage) -> Iterator[Passage]:
    conversations, in_flight = _Conversations(graph), {request.id for request in unanswered_requests(graph)}
    for event in graph.events:
        body = event.body
        if not event.refs or isinstance(body, _BOOKKEEPING) or event.writer in graph.shadowed:
            continue
        if isinstance(body, b.ModelOutput):
            yield from conversations.asked(event, body.api)
            yield from conversations.answered(event, body)
        elif isinstance(body, b.ModelRequest):
            yield from conversations.asked(event, body.api) if event.id in in_flight else ()
        else:
            yield from _payloads_of(graph, event)


def _task_text(graph: Lineage) -> str:
    return " ".join(str(value) for _, value in leaves(graph.value(graph.task, "task") if graph.task else None))


def task_words(graph: Lineage) -> str:
    """What a function or a block was given. A program's task is only its command line, so it has none."""
    return _task_text(graph) if graph.task and graph.task.body.entry in ("function", "block") else ""


def opening_words(graph: Lineage) -> str:
    """What the run was asked to do: its task, or else the user's first words."""
    said = (content_text(passage.value) for passage in passages(graph) if passage.role == "user")
    return task_words(graph) or next(said, _task_text(graph))
