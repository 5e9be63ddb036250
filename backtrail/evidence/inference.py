"""Edges that nobody declared but the evidence shows. Each is marked as inferred, and none is made up from timing."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import orjson

from backtrail.evidence.event_set import EventSet, answer_of
from backtrail.evidence.spans import ancestors, spans_of
from backtrail.schemas.bodies import (
    Attempt,
    Body,
    Candidate,
    Inference,
    ModelOutput,
    Observation,
    Outcome,
    Retrieval,
    SideEffect,
    Task,
    ToolAction,
    VerifierEvidence,
)
from backtrail.schemas.events import EdgeKind, Event

Inferred = tuple[str, EdgeKind, str]

_WINDOW: Final = 64  # how many unused observations and unanswered requests are kept in view
_MIN_NEEDLE: Final = 12  # shorter text counts only as a whole JSON string
_MAX_NEEDLE: Final = 400
_MAX_SEARCHED: Final = 256 * 1024  # of a request, from its end
# A string that was cut matches too. Otherwise the search would begin again at each quotation mark within it.
_STRING_VALUE: Final = re.compile(rb'"((?:[^"\\]++|\\.)*+)(?:"(\s*+:)?|\\?\Z)', re.DOTALL)


class _Ask(NamedTuple):
    model: str
    name: str
    call_id: str


def infer_edges(graph: EventSet) -> Iterator[Inferred]:
    for chain in graph.chains.values():
        if len(chain) > 3:
            yield from _conversation(graph, chain)
    yield from _verification(graph)
    yield from _citations(graph)
    yield from _retries(graph)
    yield from _span_structure(graph)


def _conversation(graph: EventSet, chain: Sequence[Event[Body]]) -> Iterator[Inferred]:
    """A tool call comes from the output that asked for it; anything else from the text that it repeats."""
    asks: deque[_Ask] = deque(maxlen=_WINDOW)
    unsent: deque[tuple[str, list[bytes]]] = deque(maxlen=_WINDOW)
    said: deque[tuple[str, list[bytes]]] = deque(maxlen=_WINDOW)
    call_ids: dict[str, str] = {}
    for event in chain:
        body = event.body
        if isinstance(body, ModelOutput):
            request = graph.payloads.get(event, "request") or b""
            for found in _repeated(unsent, request[-_MAX_SEARCHED:]):
                unsent.remove(found)
                yield event.id, EdgeKind.DERIVED_FROM, found[0]
            asks.extend(_Ask(event.id, *call) for call in zip(body.tool_calls, body.tool_call_ids, strict=False))
            needles = [call_id.encode() for call_id in body.tool_call_ids[:1] if call_id]
            needles = needles or _needles(orjson.dumps(answer_of(graph, event).text))
            unsent.append((event.id, needles))
            said.append((event.id, needles))
        elif isinstance(body, ToolAction):
            if asks and (ask := _asked_for(asks, body, graph.payloads.get(event, "arguments") or b"")):
                asks.remove(ask)
                call_ids[event.id] = ask.call_id
                yield event.id, EdgeKind.CAUSED, ask.model
        elif isinstance(body, Observation | SideEffect | Task) and not event.parent:
            name = next((name for name in ("result", "response", "task", "error") if name in event.refs), "")
            call_id = call_ids.pop(event.links[0]["target"], "") if event.links else ""
            needles = [call_id.encode()] if call_id else _needles(graph.payloads.get(event, name) or b"")
            unsent.append((event.id, needles))
            said.append((event.id, needles))
        elif isinstance(body, Outcome | Candidate):
            content = graph.payloads.get(event, "result" if isinstance(body, Outcome) else "content") or b""
            for source, _ in _repeated(said, content[:_MAX_SEARCHED])[-3:]:
                yield event.id, EdgeKind.DERIVED_FROM, source


def _repeated(sources: deque[tuple[str, list[bytes]]], text: bytes) -> list[tuple[str, list[bytes]]]:
    return [source for source in sources if any(text.rfind(needle) >= 0 for needle in source[1])]


def _asked_for(asks: deque[_Ask], action: ToolAction, arguments: bytes) -> _Ask | None:
    """By call id, by name, or by the name that a dispatching tool was given. The latest output's requests go first."""
    matching = [ask for ask in asks if ask.call_id == action.call_id] if action.call_id else []
    matching = matching or [ask for ask in asks if ask.name == action.name]
    matching = matching or [ask for ask in asks if ask.name and b'"%s"' % ask.name.encode() in arguments[:4096]]
    return next((ask for ask in matching if ask.model == matching[-1].model), None)


def _needles(payload: bytes) -> list[bytes]:
    """Bytes that a JSON request must hold if it repeats this payload's longest text."""
    if payload.startswith(b'"'):
        text = payload[1:-1]
    elif payload.startswith((b"{", b"[")):
        values = (match[1] for match in _STRING_VALUE.finditer(payload[:65536]) if not match[2])
        text = max(values, key=len, default=b"")
    else:
        text = orjson.dumps(payload[:_MAX_NEEDLE].decode("utf-8", "ignore"))[1:-1]
    if len(text) < _MIN_NEEDLE:
        return [b'"%s"' % text] if text else []
    text = text[:_MAX_NEEDLE]
    return [text] if text.isascii() else [text, _ascii(text)]


def _ascii(text: bytes) -> bytes:
    return "".join(c if c.isascii() else json.dumps(c)[1:-1] for c in text.decode("utf-8", "ignore")).encode()


def _verification(graph: EventSet) -> Iterator[Inferred]:
    """A verdict that names no evidence rests on that for its candidate or, failing that, on the last that passed."""
    evidence = graph.of(VerifierEvidence)
    for outcome in graph.of(Outcome) if evidence else ():
        if outcome.body.verdict and all(link["kind"] != EdgeKind.VERIFIED_BY for link in outcome.links):
            own = [e for e in evidence if e.body.candidate == outcome.body.candidate]
            passed = [e for e in evidence if e.body.verdict == outcome.body.verdict]
            latest = {e.body.name: e for e in own}  # a verifier's later verdict replaces its earlier one
            for event in list(latest.values())[:_WINDOW] or passed[-1:] or evidence[-1:]:
                yield outcome.id, EdgeKind.VERIFIED_BY, event.id


def _retries(graph: EventSet) -> Iterator[Inferred]:
    """An attempt replaces the one at the same operation with the lease before, or else before it in its writer."""
    latest: dict[tuple[str, str], str] = {}
    started = (event for event in graph.of(Attempt) if event.body.state == "started")
    for event in sorted(started, key=lambda event: event.body.lease_epoch or 0):
        operation = (event.body.name, event.writer if event.body.lease_epoch is None else "")
        if operation in latest:
            yield event.id, EdgeKind.REPLACED, latest[operation]
        latest[operation] = event.id


def _citations(graph: EventSet) -> Iterator[Inferred]:
    claims = graph.of(Inference)
    first: dict[str, Any] = {}
    for retrieval in graph.of(Retrieval) if claims else ():
        for document in retrieval.body.documents:
            first.setdefault(document, retrieval.id)
    for claim in claims:
        for source in dict.fromkeys(first[document] for document in claim.body.documents if document in first):
            yield claim.id, EdgeKind.DERIVED_FROM, source


def _span_structure(graph: EventSet) -> Iterator[Inferred]:
    spans = spans_of(graph.chains)
    if not spans:
        return
    asked = {call_id: model.id for model in graph.of(ModelOutput) for call_id in model.body.tool_call_ids if call_id}
    for span in spans.values():
        first = graph.chains[span.writer][0]
        if span.writer in graph.shadowed or first is span:
            continue
        if isinstance(first.body, ToolAction) and first.body.call_id in asked:
            yield first.id, EdgeKind.CAUSED, asked[first.body.call_id]
            continue
        starts = (graph.chains[above.writer][0] for above in ancestors(spans, span))
        if enclosing := next((event for event in starts if isinstance(event.body, ToolAction)), graph.task):
            yield first.id, EdgeKind.CAUSED, enclosing.id
