"""Captures urllib3, and so requests and boto3, below its retries and redirects: each attempt is one exchange."""

import io
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, Final

from backtrail.producers.capture.connections import socket_call
from backtrail.producers.capture.links import with_link
from backtrail.producers.hooking.guard import contained, for_the_agent
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross, outermost_scope
from backtrail.producers.port.gateway import (
    Headers,
    HttpReply,
    HttpRequest,
    LiveHttp,
    Served,
    as_it_came,
    copied_as_sent,
)
from backtrail.producers.port.scope import current, current_replay, entered, outside_run
from backtrail.schemas.bodies import ABANDONED, RETURNED
from backtrail.schemas.events import MAX_PAYLOAD_BYTES

_BLOCK_BYTES: Final = 16384


def _body(body: Any) -> bytes | None:
    if body is None or isinstance(body, str):
        return (body or "").encode("utf-8", "replace")
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    try:
        position = body.tell()
        body.seek(position)
        data = body.read(MAX_PAYLOAD_BYTES + 1)
        body.seek(position)
    except (AttributeError, OSError, ValueError):
        return None
    return _body(data)


def _chunks(body: Any) -> Iterator[Any]:
    """Of a body that can be read only once."""
    if not hasattr(body, "read"):
        yield from body
        return
    while chunk := body.read(_BLOCK_BYTES):
        yield chunk


def _drained(body: Any) -> bytes:
    """Reading a body can do more than give bytes: it may feed a hash, or a progress bar."""
    with entered(None):
        return b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in _chunks(body))


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _with_headers(own: Any, added: Headers) -> Any:
    """A copy, since a retry or a redirect is sent with the agent's own."""
    headers = own.copy() if hasattr(own, "copy") else dict(own)
    for name in [name for name in headers if _text(name).lower() in dict(added)]:
        del headers[name]
    headers.update(added)
    return headers


def _follow(response: Any, ticket: LiveHttp) -> None:
    """Watch the response's own reads. A wrapper around it would make chunked streams buffer."""
    raw_read, handle_chunk, read_chunked, close = (
        response._raw_read,
        response._handle_chunk,
        response.read_chunked,
        response.close,
    )

    reading: list[bool] = []

    def end(ending: str) -> None:
        """The watchers make a cycle, which would keep the pool's sockets open until the collector next runs."""
        ticket.end(ending)
        for name in ("_raw_read", "_handle_chunk", "read_chunked", "close"):
            vars(response).pop(name, None)

    def watched_read(*args: Any, **kwargs: Any) -> Any:
        try:
            data = raw_read(*args, **kwargs)
        except BaseException as error:
            ticket.fail(error)
            raise
        ticket.receive(data or b"")
        if response.isclosed():
            end(RETURNED)
        return data

    def watched_chunk(amount: Any) -> Any:
        data = handle_chunk(amount)
        ticket.receive(data)
        return data

    def watched_chunks(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        chunks = read_chunked(*args, **kwargs)
        try:
            while True:
                reading.append(True)
                chunk = next(chunks, None)
                reading.clear()
                if chunk is None:
                    break
                yield chunk
        except BaseException as error:
            ticket.fail(error)
            raise
        finally:
            chunks.close()
        end(RETURNED)

    def watched_close() -> None:
        if not reading:  # urllib3 closes a cut stream itself, just before it raises
            end(ABANDONED)
        close()

    ticket.respond(response.status, response.reason or "", list(response.headers.iteritems()))
    vars(response).update(
        _raw_read=watched_read, _handle_chunk=watched_chunk, read_chunked=watched_chunks, close=watched_close
    )
    if response.length_remaining == 0:
        end(RETURNED)


class _Recorded(io.RawIOBase):
    def __init__(self, served: Served, reply: HttpReply) -> None:
        self._served, self._chunks, self._left = served, iter(reply.chunks), memoryview(b"")
        self._ended = False
        self.msg = sys.modules["http.client"].HTTPMessage()  # where requests looks for cookies
        for name, value in reply.headers:
            self.msg[name] = value

    def isclosed(self) -> bool:
        return self._ended or self.closed

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        if self.closed:
            return b""
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(MAX_PAYLOAD_BYTES), b""))
        self._left = self._left or memoryview(next(self._chunks, b""))
        if not self._left and not self._ended:
            self._ended = True
            self._served.wait()
            self._served.result()
        data, self._left = bytes(self._left[:size]), self._left[size:]
        return data

    read1 = read

    def close(self) -> None:
        self._served.skip_turn()
        super().close()


def _replay(module: Any, served: Served, method: str, url: str, options: dict[str, Any]) -> Any:
    reply = as_it_came(served.reply())
    if not reply.status:
        served.wait()
        served.result()
    body = _Recorded(served, reply)
    response = module.HTTPResponse(
        body,
        module.HTTPHeaderDict(reply.headers),
        reply.status,
        11,
        reason=reply.reason,
        preload_content=False,
        request_method=method,
        request_url=url,
        enforce_content_length=False,
        original_response=body,
        **options,
    )

    def stream(amt: int | None = 2**16, decode_content: bool | None = None) -> Iterator[bytes]:
        while not response.closed and (chunk := body.read(amt or MAX_PAYLOAD_BYTES)):  # this keeps the response alive
            yield chunk

    if "content-encoding" not in response.headers:
        vars(response)["stream"] = stream  # chunk by chunk, so that what came before a cut is delivered
    response.release_conn()
    return response


def patch(module: Any) -> None:
    if not all(hasattr(module.HTTPResponse, name) for name in ("_raw_read", "_handle_chunk")):
        raise AttributeError("urllib3 2 is needed")

    @replace(module.HTTPConnectionPool, "_make_request")
    def _(make_request: Function) -> Function:
        def captured(self: Any, conn: Any, method: str, url: str, **options: Any) -> Any:
            if (scope := current()) is None:
                return make_request(self, conn, method, url, **options)
            port = "" if self.port in (None, {"http": 80, "https": 443}[self.scheme]) else f":{self.port}"
            host = f"[{self.host}]" if ":" in self.host else self.host
            address = f"{self.scheme}://{host}{port}{url}" if url.startswith("/") else url
            headers = [(_text(name).lower(), _text(value)) for name, value in (options.get("headers") or {}).items()]
            body = _body(options.get("body"))
            if body is None and scope.gateway.replay:
                body = options["body"] = for_the_agent(_drained, options["body"])
            described, link = with_link(scope, HttpRequest(method, address, headers, body))
            ticket = scope.gateway.http(scope, described)
            if isinstance(ticket, Served):
                kept = {"pool": self, "connection": options.get("response_conn"), "retries": options.get("retries")}
                kept["decode_content"] = options.get("decode_content", True)
                response = _replay(module, ticket, method, url, kept)
            else:
                if link:
                    options["headers"] = _with_headers(options.get("headers") or {}, link)
                if body is None:
                    options["body"] = copied_as_sent(_chunks(options["body"]), ticket)
                try:
                    with entered(None):
                        response = make_request(self, conn, method, url, **{**options, "preload_content": False})
                except BaseException as error:
                    ticket.fail(error)
                    raise
                with contained("an HTTP response"):
                    _follow(response, ticket)
            if options.get("preload_content", True):
                response._body = for_the_agent(response.read, decode_content=options.get("decode_content", True))
            return response

        return captured

    @replace(module.HTTPSConnectionPool, "_prepare_proxy")
    def _(prepare: Function) -> Function:
        def quietly(self: Any, conn: Any) -> None:
            """The tunnel is opened before the request is seen, and the proxy may refuse it."""
            if scope := outermost_scope():
                cross(scope, socket_call("tunnel", self.host), partial(outside_run, prepare, self, conn), lambda: None)
            elif not current_replay() or current():
                outside_run(prepare, self, conn)

        return quietly


INTEGRATION: Final = Integration(name="urllib3", versions="urllib3 2", is_in_version_1=True, patches={"urllib3": patch})
