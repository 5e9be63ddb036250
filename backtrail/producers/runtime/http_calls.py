"""Records one HTTP exchange, as a model call if it is one."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Final
from urllib.parse import urlsplit

from backtrail.common.compression import decompress
from backtrail.producers.log.model_outputs import describe_model_call
from backtrail.producers.log.writer import Content, json_content
from backtrail.producers.redaction.secret_formats import is_secret_header
from backtrail.producers.runtime.calls import RecordedCall, effect_state
from backtrail.producers.runtime.gateway import Headers, HttpRequest, LiveHttp, Scope, ToolCall
from backtrail.producers.runtime.run_writer import RunWriter
from backtrail.providers.reading import recognise
from backtrail.schemas.bodies import (
    ASSUMED,
    RAISED,
    Body,
)
from backtrail.schemas.events import MAX_PAYLOAD_BYTES, EdgeKind, link

SAFE_METHODS: Final = ("GET", "HEAD", "OPTIONS")
_KEPT_HEADERS: Final = frozenset(
    ("content-type", "idempotency-key", "anthropic-version", "anthropic-beta", "openai-beta", "x-stainless-retry-count")
)

_MAX_CHUNK_SIZES: Final = 100_000


class RecordedHttp(RecordedCall, LiveHttp):
    """A model call is one event, written when it ends. Any other exchange is recorded like a tool."""

    def __init__(self, recording: RunWriter, scope: Scope, request: HttpRequest) -> None:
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
            self._finish(ending, state if status else effect_state(ending, value), contents)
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
            return dataclasses.replace(
                describe_model_call(api, request, response, recording.writer.salt, recording.redactor.label),
                ending=ending,
                latency_us=latency_us,
                started_seq=self._started_seq,
                site=self._site,
                status=status,
                attempt=int(self._retries) if self._retries.isdecimal() and len(self._retries) < 9 else 0,
            )

        self._ended_as(recording.emit(describe, contents, link(EdgeKind.CAUSED, self._scope.parent), self._place))
