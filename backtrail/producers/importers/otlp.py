"""Reads OTLP traces in their JSON form. A trace is a run, and each span is a writer of its own.

So spans may come late, twice or children first: each maps to the same events whenever it arrives.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.producers.importers.conventions import Span, write_span
from backtrail.producers.importers.reading import storable
from backtrail.producers.importers.scores import GivenScore
from backtrail.producers.importers.transcript import Importable, Target, content_id
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import members, objects, text_of

_ROOTS: Final = ("resourceSpans", "resource_spans", "batches")
_SCOPES: Final = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans")
_KNOWS_IF_REMOTE: Final = 0x100
_IS_REMOTE: Final = 0x200


class ReadAttributes(dict[str, Any]):
    """A span's attributes that came in protobuf, by their names. Such text and numbers can always be stored."""


def is_otlp(item: Any) -> bool:
    return any(name in members(item) for name in _ROOTS)


def _first(found: dict[str, Any], *names: str) -> Any:
    return next((found[name] for name in names if found.get(name) is not None), None)


def read_request(request: Any) -> tuple[list[Span], list[str]]:
    """The spans, and why each of the others was rejected. One bad span never costs its batch."""
    resources = _first(members(request), *_ROOTS)
    if not isinstance(request, dict) or not isinstance(resources, list | None) or (request and resources is None):
        raise InputError('an OTLP trace request is an object with a list named "resourceSpans"')
    spans, rejected = [], []
    for resource, raw in _raw_spans(resources or []):
        try:
            spans.append(_span(raw, members(resource.get("resource"))))
        except (InputError, ValueError, TypeError, OverflowError, RecursionError) as error:
            rejected.append(str(error)[:200] if isinstance(error, InputError) else "a span holds a malformed value")
    return spans, rejected


def bytes_of_resources_in(request: Any) -> int:
    """Once for each span, as they are stored."""
    resources = objects(_first(members(request), *_ROOTS))
    return sum(len(str(each.get("resource"))) * sum(1 for _ in _raw_spans([each])) for each in resources)


def _raw_spans(resources: list[Any]) -> Iterator[tuple[dict[str, Any], Any]]:
    for resource in objects(resources):
        for scope in objects(_first(resource, *_SCOPES)):
            listed = scope.get("spans")
            yield from ((resource, span) for span in (listed if isinstance(listed, list) else ()))


def _span(raw: Any, resource: dict[str, Any]) -> Span:
    if not isinstance(raw, dict):
        raise InputError("a span is not an object")
    parent = _first(raw, "parentSpanId", "parent_span_id")
    status = members(raw.get("status"))
    events = [{"name": text_of(e.get("name")), "attributes": _attributes(e)} for e in objects(raw.get("events"))]
    return Span(
        trace_id=_identifier(_first(raw, "traceId", "trace_id"), 16, "traceId"),
        span_id=_identifier(_first(raw, "spanId", "span_id"), 8, "spanId"),
        parent_id=_identifier(parent, 8, "parentSpanId") if text_of(parent).strip("0A=") else "",
        name=storable(text_of(storable(raw.get("name")))),
        start_us=_micros(_first(raw, "startTimeUnixNano", "start_time_unix_nano")),
        end_us=_micros(_first(raw, "endTimeUnixNano", "end_time_unix_nano")),
        error=(storable(status.get("message")) or "error") if status.get("code") in (2, "STATUS_CODE_ERROR") else None,
        attributes=_attributes(raw),
        events=events,
        resource=_attributes(resource),
        has_remote_parent=_has_remote_parent(raw),
    )


def _has_remote_parent(raw: dict[str, Any]) -> bool:
    """Older exporters set no flags. A span that serves a request or consumes a message was then begun from elsewhere."""
    flags = int(raw.get("flags") or 0)
    if flags & _KNOWS_IF_REMOTE:
        return bool(flags & _IS_REMOTE)
    return raw.get("kind") in (2, 5, "SPAN_KIND_SERVER", "SPAN_KIND_CONSUMER")


def _identifier(value: Any, size: int, name: str) -> str:
    """The specification says hexadecimal; exports made with protobuf's own JSON mapping hold base64."""
    text = value if isinstance(value, str) else ""
    try:
        data = (
            bytes.fromhex(text)
            if re.fullmatch(f"[0-9a-fA-F]{{{2 * size}}}", text)
            else base64.b64decode(text, validate=True)
        )
    except ValueError:
        data = b""
    if len(data) != size or not any(data):
        raise InputError(f"a span's {name} is not {size} bytes, or is all zeros")
    return data.hex()


def _micros(nanos: Any) -> int:
    if not 0 <= int(nanos or 0) < 2**64:
        raise InputError("a span's time is out of range")
    return int(nanos or 0) // 1000


def _attributes(owner: dict[str, Any], name: str = "attributes") -> dict[str, Any]:
    if type(read := owner.get(name)) is ReadAttributes:
        return dict(read)
    found: dict[str, Any] = storable(
        {str(item.get("key")): attribute_value(item.get("value")) for item in objects(owner.get(name))}
    )
    return found


def attribute_value(tagged: Any) -> Any:
    for kind, value in members(tagged).items():
        if kind.startswith("array"):
            return [attribute_value(item) for item in objects(members(value).get("values"))]
        if kind.startswith("kvlist"):
            return _attributes(members(value), "values")
        return int(value) if kind.startswith("int") else value
    return None


def read_file(requests: Sequence[Any], where: str) -> list[Importable]:
    traces: dict[str, list[Span]] = defaultdict(list)
    for request in requests:
        spans, rejected = read_request(request)
        if rejected:
            raise InputError(f"{where}: {rejected[0]} ({len(rejected)} spans are unusable)")
        for span in spans:
            traces[span.trace_id].append(span)
    if not traces:
        raise InputError(f"{where} holds no spans")
    return [importable_trace(trace_id, "otlp", spans) for trace_id, spans in traces.items()]


def run_id_of_trace(trace_id: str) -> str:
    """The id that another tool gave a trace, so that people can look it up here, unless no run can have that id."""
    key = StreamKey("any", trace_id)
    return trace_id if key.is_valid and not key.is_record else content_id(trace_id)


def importable_trace(run_id: str, source: str, spans: list[Span], scores: Sequence[GivenScore] = ()) -> Importable:
    return Importable(run_id, source, partial(_write_trace, source, spans), scores, is_a_trace=True)


def _write_trace(source: str, spans: list[Span], target: Target) -> None:
    """A file is all there is, so if its root span is elsewhere the topmost one here begins the run."""
    known = {span.span_id for span in spans}
    top = sorted(spans, key=lambda span: (bool(span.parent_id), span.parent_id in known, span.start_us, span.span_id))
    for span in spans:
        if span.span_id not in target.stored_spans:
            write_span(span, target, is_root=span is top[0], source=source)
