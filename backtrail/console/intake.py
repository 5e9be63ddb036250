"""OTLP over HTTP. A request is acknowledged only once its events are synced to the spool."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Final

import orjson
from fastapi import HTTPException, Request, Response
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from backtrail.common.compression import inflate
from backtrail.console.protobuf_spans import as_document
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.producers.importers import otlp
from backtrail.producers.importers.conventions import write_span
from backtrail.producers.importers.reading import most_values_in, parse_documents
from backtrail.producers.importers.transcript import Target

MAX_REQUEST_BYTES: Final = 64 * 1024**2  # as sent, and again once decompressed
MAX_VALUES: Final = 1_000_000  # of one request: spans, attributes and their parts
_MAX_REPEATED_BYTES: Final = 32 * 1024**2  # 512 spans, an exporter's usual batch, under a resource of 64 KB
_MAX_HELD_BYTES: Final = 4 * MAX_REQUEST_BYTES  # of all the requests that are being received
PROTOBUF: Final = "application/x-protobuf"
_TOO_LARGE: Final = f"a request may hold at most {MAX_REQUEST_BYTES // 1024**2} MB; send smaller batches"


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_bounded(request: Request, max_bytes: int, refusal: str = "the body is too large") -> bytes:
    declared, body = request.headers.get("content-length", ""), bytearray()
    if declared.isdecimal() and int(declared[:20]) > max_bytes:
        raise HTTPException(413, refusal)
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise HTTPException(413, refusal)
    return bytes(body)


async def read_body(request: Request) -> bytes:
    if media_type(request) not in (PROTOBUF, "application/json"):
        raise HTTPException(415, f"the content type must be {PROTOBUF} or application/json")
    return await read_bounded(request, MAX_REQUEST_BYTES, _TOO_LARGE)


def status_message(text: str) -> bytes:
    """The body of a refusal, for a client that spoke protobuf."""
    return bytes(Status(message=text.encode("utf-8", "replace").decode()).SerializeToString())


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value, position = value | (data[position] & 0x7F) << shift, position + 1
        if data[position - 1] < 0x80:
            break
    return value, position


def _has_too_many_fields(body: bytes) -> bool:
    """An empty message takes two bytes to send and some hundred to hold, so they are counted before they are parsed."""
    pending: list[tuple[int, int, Any]] = [(0, len(body), ExportTraceServiceRequest.DESCRIPTOR)]
    room = MAX_VALUES
    with suppress(IndexError):  # it is cut short, as the parser will say
        while pending and room >= 0:
            position, end, message = pending.pop()
            while position < end and (room := room - 1) >= 0:
                tag, position = _varint(body, position)
                length, position = (
                    _varint(body, position) if tag & 7 in (0, 2) else (8 if tag & 7 == 1 else 4, position)
                )
                if tag & 7 == 2 and (field := message.fields_by_number.get(tag >> 3)) and field.message_type:
                    pending.append((position, position + length, field.message_type))
                position += length if tag & 7 else 0
    return room < 0


def _parse(body: bytes, media: str, encoding: str) -> list[Any]:
    try:
        body = inflate(body, encoding, MAX_REQUEST_BYTES)
    except OverflowError:
        raise HTTPException(413, _TOO_LARGE) from None
    except ValueError as error:
        raise InputError(f"the body cannot be decompressed: {error}") from None
    # Attributes hold JSON as text, which is parsed too.
    if len(body) > MAX_VALUES and (
        most_values_in(body) > 3 * MAX_VALUES or (media == PROTOBUF and _has_too_many_fields(body))
    ):
        raise HTTPException(413, f"a request may hold at most {MAX_VALUES:,} values; send smaller batches")
    if media != PROTOBUF:
        return parse_documents(body, "the body") or [None]
    try:
        return [as_document(ExportTraceServiceRequest.FromString(body))]
    except (DecodeError, json_format.Error):
        raise InputError("the body is not a protobuf ExportTraceServiceRequest") from None


class Intake:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self.spool = deployment.journal.new_spool()
        self._held_bytes = 0
        self._parsing = threading.Lock()

    @contextmanager
    def room_for(self, declared: str) -> Iterator[None]:
        """For a body of this Content-Length. Exporters retry a 429."""
        size = min(int(declared[:20]), MAX_REQUEST_BYTES) if declared.isdecimal() else MAX_REQUEST_BYTES // 8
        if self._held_bytes + size > _MAX_HELD_BYTES:
            raise HTTPException(429, "too many large requests at once", {"Retry-After": "1"})
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size

    def receive(self, tenant: str, body: bytes, media: str, encoding: str) -> Response:
        with self._parsing:  # a request can take many times its size while it is parsed
            return self._receive(tenant, body, media, encoding)

    def _receive(self, tenant: str, body: bytes, media: str, encoding: str) -> Response:
        requests = _parse(body, media, encoding)
        if (repeated := sum(map(otlp.bytes_of_resources_in, requests))) > _MAX_REPEATED_BYTES:
            what = f"a resource's attributes are stored with each of its spans, which here takes {repeated >> 20} MB"
            raise HTTPException(413, f"{what}, and the limit is {_MAX_REPEATED_BYTES >> 20}; send smaller batches")
        read = [otlp.read_request(request) for request in requests]
        rejected = [reason for _, reasons in read for reason in reasons]
        with self._deployment.journal.spooling(self.spool) as sink:
            target = Target(tenant, sink, self._deployment.journal.redactor, self._deployment.settings.tier)
            for span in (span for spans, _ in read for span in spans):
                try:
                    write_span(span, target, is_root=not span.parent_id or span.has_remote_parent)
                except (ValueError, TypeError, RecursionError):
                    rejected.append("a span's attributes could not be mapped")
        answer = ExportTraceServiceResponse()
        if rejected:
            answer.partial_success.rejected_spans, answer.partial_success.error_message = len(rejected), rejected[0]
        content = answer.SerializeToString() if media == PROTOBUF else orjson.dumps(json_format.MessageToDict(answer))
        return Response(content, media_type=media)
