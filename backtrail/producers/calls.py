"""Records one tool call or HTTP exchange, from its intent to its ending."""

import os
import socket
from collections.abc import Mapping, Sequence
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import urlsplit

from backtrail.errors import RecordingError
from backtrail.producers.compression import decompress
from backtrail.producers.describe import describe_model_call
from backtrail.producers.frames import call_site
from backtrail.producers.gateway import Headers, HttpRequest, Live, LiveHttp, ToolCall
from backtrail.producers.scope import Scope, current_lane
from backtrail.producers.secret_formats import is_secret_header
from backtrail.producers.writer import Content, json_content, value_content
from backtrail.schemas.bodies import (
    ASSUMED,
    DECLARED,
    RAISED,
    RETURNED,
    Body,
    ModelOutput,
    Observation,
    SideEffect,
    ToolAction,
)
from backtrail.schemas.events import MAX_PAYLOAD_BYTES, EdgeKind, link
from backtrail.schemas.model_calls import recognise

if TYPE_CHECKING:
    from backtrail.producers.recording import Recording

SAFE_METHODS: Final = ("GET", "HEAD", "OPTIONS")
_KEPT_HEADERS: Final = frozenset(
    ("content-type", "idempotency-key", "anthropic-version", "anthropic-beta", "openai-beta", "x-stainless-retry-count")
)
_MAX_CHUNK_SIZES: Final = 100_000


def worker_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class _Call(Live):
    def __init__(self, recording: "Recording", scope: Scope, call: ToolCall, effect: str) -> None:
        self._recording, self._scope, self._call, self._effect = recording, scope, call, effect
        self._lane = current_lane(scope)
        self._place = recording.place(scope, self._lane)
        self._site = recording.redactor.label(call_site())
        self._tier = 3 if scope.parent else 1
        self._action = self._operation = self._attempt = ""
        self._ended = False
        self._started_ns = monotonic_ns()

    def _begin(self, contents: Sequence[Content]) -> None:
        call, label, lease = self._call, self._recording.redactor.label, self._scope.lease
        if self._effect:
            self._attempt = os.urandom(8).hex()
            if call.operation_id is not None:
                self._operation = label(call.operation_id)
            elif lease and self._effect == DECLARED:
                self._operation, self._attempt = lease.operation_id, lease.attempt_id
            else:
                self._operation = f"op-{self._attempt}"
        action = ToolAction(
            label(call.name), call.role, label(call.version), self._effect, label(call.call_id), self._site,
            self._operation,
        )  # fmt: skip
        links = link(EdgeKind.CAUSED, self._scope.parent, lease.event if lease else "")
        self._action = self._recording.emit(action, contents, links, self._place, sync=bool(self._effect))
        if self._effect and not self._action and self._recording.strict:
            raise RecordingError(
                f"{call.name} was not run: its intent could not be recorded. Free space for the spool."
            )
        self._started_ns = monotonic_ns()

    def _latency_us(self) -> int:
        return (monotonic_ns() - self._started_ns) // 1000

    def _finish(self, ending: str, state: str, contents: Sequence[Content]) -> None:
        call, label, lease = self._call, self._recording.redactor.label, self._scope.lease
        body: Body
        if self._effect:
            body = SideEffect(
                label(call.name), ending, self._latency_us(), self._effect, state, self._operation, self._attempt,
                lease.worker_id if lease else worker_id(), lease.epoch if lease else None,
                label(call.idempotency_key or (lease.idempotency_key if lease else "")),
                self.precondition, self.postcondition,
            )  # fmt: skip
        else:
            described = (call.source or call.name, call.snapshot, call.freshness, call.authority, call.scope)
            body = Observation(label(call.name), ending, self._latency_us(), *map(label, described))
        links = link(EdgeKind.CAUSED if self._effect else EdgeKind.OBSERVED_BY, self._action)
        self._ended_as(self._recording.emit(body, contents, links, self._place))

    def _ended_as(self, event: str) -> None:
        self.event = event
        if not self._scope.parent:
            self._lane.last_call = event

    def _value(self, name: str, value: Any) -> Content:
        return value_content(name, value, self._recording.redactor, self._tier)

    def _claim(self) -> bool:
        first, self._ended = not self._ended, True
        self._recording.open_calls.pop(self, None)
        return first


class RecordedTool(_Call):
    def __init__(self, recording: "Recording", scope: Scope, call: ToolCall) -> None:
        super().__init__(recording, scope, call, DECLARED if call.effect else "")
        self._begin([self._value("arguments", call.arguments)])
        self.inner = scope._replace(parent=self._action or "lost")

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        if self._claim():
            contents = [] if items is None else [self._value("items", list(items))]
            if self.awaited:
                contents.append(self._value("awaited", True))
            if ending in (RETURNED, RAISED):
                contents.append(self._value("result" if ending == RETURNED else "error", value))
            self._finish(ending, _state(ending, value), contents)


def _state(ending: str, error: Any) -> str:
    """A timeout or a broken connection leaves it open whether the change was made."""
    if ending == RETURNED:
        return "committed"
    if ending != RAISED or not isinstance(error, Exception):
        return "unknown"
    names = " ".join(cls.__name__ for cls in type(error).__mro__)
    if any(word in names for word in ("Refused", "ConnectError", "ConnectTimeout", "NewConnection")):
        return "failed"
    return "unknown" if any(word in names for word in ("Timeout", "Connection", "Transport", "Protocol")) else "failed"


class RecordedHttp(_Call, LiveHttp):
    """A model call is one event, written when it ends. Any other exchange is recorded like a tool."""

    def __init__(self, recording: "Recording", scope: Scope, request: HttpRequest) -> None:
        self._api = recognise(request.method, request.url, request.body)
        hide = recording.redactor.header
        headers = {n: hide(n, v) for n, v in request.headers if n in _KEPT_HEADERS or is_secret_header(n)}
        host = "" if self._api else urlsplit(request.url).hostname or "http"
        call = ToolCall(host, {}, "http", idempotency_key=headers.get("idempotency-key", ""))
        super().__init__(recording, scope, call, "" if self._api or request.method in SAFE_METHODS else ASSUMED)
        self._target = {"method": request.method, "url": request.url, "request_headers": headers}
        self._retries = headers.get("x-stainless-retry-count", "")
        self._request = Content("request", request.body or b"", "bytes", self._tier)
        if request.body is None:
            self._request = self._request._replace(withheld="encoding")
        self._started_seq = recording.writer.seq
        self._reply: dict[str, Any] = {}
        self._encoding = ""
        self._chunks: list[bytes] = []
        self._size = 0
        if not self._api:
            self._begin([json_content("http", self._target, self._tier), self._request])

    def respond(self, status: int, reason: str, headers: Headers, *, decoded: bool = False) -> None:
        hide = self._recording.redactor.header
        headers = [(name.lower(), value) for name, value in headers]
        self._reply = {"status": status, "reason": reason, "headers": [(n, hide(n, v)) for n, v in headers]}
        if not decoded:
            self._encoding = ",".join(value for name, value in headers if name == "content-encoding")
        self._recording.open_calls[self] = None  # the body may never be read or closed

    def receive(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MAX_PAYLOAD_BYTES:
            self._chunks.clear()
        elif chunk:
            self._chunks.append(bytes(chunk))

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        if not self._claim():
            return
        contents = [self._response()] if self._reply else []
        if ending == RAISED:
            contents.append(self._value("error", value))
        if len(self._chunks) > 1 and not self._encoding:
            self._reply["chunks"] = [len(chunk) for chunk in self._chunks[:_MAX_CHUNK_SIZES]]
        self._chunks = []
        status = self._reply.get("status", 0)
        if self._api is None:
            state = "unknown" if status >= 500 else "failed" if status >= 400 else "committed"
            contents.append(json_content("http", self._reply, self._tier))
            self._finish(ending, state if status else _state(ending, value), contents)
        else:
            contents += (json_content("http", self._target | self._reply, self._tier), self._request)
            self._finish_model_call(ending, status, contents)

    def _response(self) -> Content:
        if self._size > MAX_PAYLOAD_BYTES:
            return Content("response", b"", "bytes", self._tier, withheld="size")
        # Stored decoded: what cannot be read cannot be redacted.
        data = decompress(b"".join(self._chunks), self._encoding, MAX_PAYLOAD_BYTES)
        return Content("response", data or b"", "bytes", self._tier, withheld="encoding" if data is None else "")

    def _finish_model_call(self, ending: str, status: int, contents: list[Content]) -> None:
        api, recording, latency_us = self._api, self._recording, self._latency_us()
        assert api is not None

        def describe(stored: Mapping[str, bytes]) -> Body:
            request, response = stored["request"], stored.get("response", b"")
            return ModelOutput(
                ending=ending,
                latency_us=latency_us,
                started_seq=self._started_seq,
                site=self._site,
                status=status,
                attempt=int(self._retries) if self._retries.isdecimal() and len(self._retries) < 9 else 0,
                **describe_model_call(api, request, response, recording.writer.salt, recording.redactor.label),
            )

        self._ended_as(recording.emit(describe, contents, link(EdgeKind.CAUSED, self._scope.parent), self._place))
