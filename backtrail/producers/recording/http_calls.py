"""Records one HTTP exchange, as a model call if it is one."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Final
from urllib.parse import urlsplit

from backtrail.common.compression import decompress
from backtrail.common.interruptions import pass_on_interruption
from backtrail.producers.capture.circumstances import of_a_request
from backtrail.producers.capture.housekeeping import is_for_credentials, is_housekeeping
from backtrail.producers.log.model_outputs import describe_model_call
from backtrail.producers.log.writer import Content, json_content
from backtrail.producers.port.gateway import Headers, HttpRequest, LiveHttp, Scope, ToolCall
from backtrail.producers.recording.calls import RecordedCall, effect_state
from backtrail.producers.recording.run_writer import RunWriter
from backtrail.producers.redaction.secret_names import is_secret_header
from backtrail.producers.tool_finding.found_tools import note_asked_calls, offer_tools
from backtrail.providers.base import Api, RequestedCall
from backtrail.providers.reading import billed_as, read_answer, read_prompt, recognise, redact_inside
from backtrail.remembering import remembered
from backtrail.schemas.bodies import (
    ABANDONED,
    ASSUMED,
    RAISED,
    RETURNED,
    Body,
    ModelRequest,
    built,
)
from backtrail.schemas.events import MAX_PAYLOAD_BYTES, EdgeKind, link
from backtrail.schemas.loose_json import parse

SAFE_METHODS: Final = ("GET", "HEAD", "OPTIONS")
_KEPT_HEADERS: Final = frozenset(
    ("content-type", "idempotency-key", "anthropic-version", "anthropic-beta", "openai-beta", "x-stainless-retry-count")
)

_MAX_CHUNK_SIZES: Final = 100_000

log = logging.getLogger("backtrail")


class _Chunks:
    """A body as it passes, up to the size of a payload."""

    __slots__ = ("_chunks", "_size")

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MAX_PAYLOAD_BYTES:
            self._chunks.clear()
        elif chunk:
            self._chunks.append(bytes(chunk))

    def joined(self) -> bytes | None:
        return None if self._size > MAX_PAYLOAD_BYTES else b"".join(self._chunks)

    def sizes(self) -> list[int]:
        return list(map(len, self._chunks[:_MAX_CHUNK_SIZES]))


@remembered(1024)
def _is_kept(header: str) -> bool:
    return header in _KEPT_HEADERS or is_secret_header(header)


@remembered(64)
def host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or "http"
    except ValueError:
        return "http"


class RecordedHttp(RecordedCall, LiveHttp):
    """A model call has a small event at its start, and a whole one at its end. Any other exchange is recorded like a tool."""

    def __init__(self, recording: RunWriter, scope: Scope, request: HttpRequest, links: Sequence[str]) -> None:
        self._api = recognise(request.method, request.url, request.body)
        hide = recording.redactor.header
        headers = {n: hide(n, v) for n, v in request.headers if _is_kept(n)}
        incidental = not self._api and is_housekeeping(request)
        self._host = host_of(request.url)
        call = ToolCall(
            name="" if self._api else self._host,
            arguments={},
            role="http",
            effect="" if self._api or incidental or request.method in SAFE_METHODS else ASSUMED,
            idempotency_key=headers.get("idempotency-key", ""),
            incidental=incidental,
            links=links,
            billed_as="" if self._api else billed_as(request.method, request.url, request.body),
        )
        if not (self._api or incidental):
            call = call._replace(circumstances=partial(of_a_request, scope.gateway, request))
        super().__init__(recording, scope, call)
        self._target = {"method": request.method, "url": request.url, "request_headers": headers}
        self._retries = headers.get("x-stainless-retry-count", "")
        self._body, self._sent, self._received = request.body, _Chunks(), _Chunks()
        self._started_seq = recording.writer.seq
        self._reply: dict[str, Any] = {}
        self._encoding = ""
        if self._api:
            self._prompt = read_prompt(self._api.name, recording.requests.parse(request.body or b""))
            offer_tools(scope, self._prompt)
            model = self._label(self._prompt.model or self._api.model)
            asking = built(ModelRequest, name=model, api=self._api.name, site=self._site)
            self._action = recording.emit(asking, [self._request()], (), self._place)
        elif incidental and request.method not in SAFE_METHODS and not is_for_credentials(request):
            self._ended = True  # another tracer's copy of this very run
        else:
            known = [] if request.body is None else [self._request()]
            self._begin([json_content("http", self._target, self._tier), *known])

    def _request(self) -> Content:
        data = self._sent.joined() if self._body is None else self._body
        return Content("request", data or b"", tier=self._tier, withheld="size" if data is None else "")

    def sent(self, chunk: bytes) -> None:
        self._sent.add(chunk)

    def respond(self, status: int, reason: str, headers: Headers, *, decoded: bool = False) -> None:
        hide = self._recording.redactor.header
        kept, encodings = [], []
        for spelled, value in headers:
            name = spelled.lower()
            kept.append((name, hide(name, value)))
            if name == "content-encoding" and not decoded:
                encodings.append(value)
        self._reply, self._encoding = {"status": status, "reason": reason, "headers": kept}, ",".join(encodings)
        self._recording.open_calls[self] = None  # the body may never be read or closed

    def receive(self, chunk: bytes) -> None:
        self._received.add(chunk)

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        if not self._claim():
            return
        contents = [self._response()] if self._reply else []
        if ending == RAISED:
            contents.append(self._value("error", value))
        if len(sizes := self._received.sizes()) > 1 and not self._encoding:
            self._reply["chunks"] = sizes
        self._received = _Chunks()
        status = self._reply.get("status", 0)
        if self._api is None:
            state = "unknown" if status >= 500 else "failed" if status >= 400 else "committed"
            contents.append(json_content("http", self._reply, self._tier))
            contents += [self._request()] if self._body is None else []
            self._finish(ending, state if status else effect_state(ending, value), contents)
        else:
            contents += (json_content("http", self._target | self._reply, self._tier), self._request())
            error_type = type(value).__name__ if ending == RAISED and not status else ""
            self._finish_model_call(self._api, ending, status, contents, error_type)

    def _withheld_response(self, why: str) -> Content:
        return Content("response", b"", tier=self._tier, withheld=why)

    def _response(self) -> Content:
        if (data := self._received.joined()) is None:
            return self._withheld_response("size")
        # Stored decoded: what cannot be read cannot be redacted.
        if self._encoding and (data := decompress(data, self._encoding, MAX_PAYLOAD_BYTES)) is None:
            log.warning(
                "a response in the encoding %r could not be decoded, so it is not recorded", self._encoding[:20]
            )
            return self._withheld_response("encoding")
        try:
            data = redact_inside(self._api.name, data, self._recording.redactor.redact) if self._api else data
        except Exception as error:
            pass_on_interruption(error)
            return self._withheld_response("redaction")
        return Content("response", data, tier=self._tier)

    def _finish_model_call(self, api: Api, ending: str, status: int, contents: list[Content], error_type: str) -> None:
        recording, latency_us = self._recording, self._latency_us()
        asked_calls: list[RequestedCall] = []

        def describe(stored: Mapping[str, bytes]) -> Body:
            was_redacted = stored["request"] is not self._body
            prompt = read_prompt(api.name, parse(stored["request"])) if was_redacted else self._prompt
            answer = read_answer(api.name, stored.get("response", b""))
            asked_calls[:] = answer.tool_calls
            return describe_model_call(
                api,
                prompt,
                answer,
                recording.writer.salt,
                self._label,
                # SDKs close a stream at its last event, without waiting for the end of the body.
                ending=RETURNED if ending == ABANDONED and answer.reached_last_event else ending,
                latency_us=latency_us,
                started_seq=self._started_seq,
                request_event=self._action,
                site=self._site,
                host=self._label(self._host),
                headers=self._reply.get("headers", ()),
                error_type=error_type,
                status=status,
                attempt=int(self._retries) if self._retries.isdecimal() and len(self._retries) < 9 else 0,
            )

        self._ended_as(recording.emit(describe, contents, link(EdgeKind.CAUSED, self._scope.parent), self._place))
        note_asked_calls(self._scope, asked_calls)
