"""Captures httpx2 and httpx by wrapping the transport that a client picks for each request.

Patching `Client.send` instead would change how the OpenAI SDK buffers. Chunks pass on as they arrive.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Final, Self

from backtrail.producers.capture.links import with_link
from backtrail.producers.hooking.guard import Hook, contained, for_the_agent, for_the_agent_async
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.port.gateway import Headers, HttpRequest, LiveHttp, Scope, Served, as_it_came, copied_as_sent
from backtrail.producers.port.scope import CURRENT, current, outside_run, outside_run_async
from backtrail.producers.values.http_messages import read_request, read_response
from backtrail.remembering import remembered
from backtrail.schemas.bodies import ABANDONED, RETURNED
from backtrail.schemas.events import MAX_PAYLOAD_BYTES


def _decoded(headers: Any) -> list[tuple[str, str]]:
    return [(_header_name(name), value.decode("latin-1")) for name, value in headers.raw]


@remembered(1024)
def _header_name(name: bytes) -> str:
    return name.decode("latin-1").lower()


def _describe(request: Any) -> HttpRequest:
    return HttpRequest(request.method, str(request.url), _decoded(request.headers), getattr(request, "_content", None))


def _needs_reading(request: Any) -> bool:
    """An upload of unknown length may never end, so it is left to flow, and is copied as it does."""
    if hasattr(request, "_content"):
        return False
    length = request.headers.get("content-length", "" if "transfer-encoding" in request.headers else "0")
    return length.isdecimal() and int(length) <= MAX_PAYLOAD_BYTES


class _also_sending:
    """The agent gets its request back as it was, and so a redirect takes no link to another host."""

    def __init__(self, request: Any, headers: Headers) -> None:
        self._request, self._added, self._own = request, headers, request.headers

    def __enter__(self) -> None:
        if self._added:
            self._request.headers = self._own.copy()
            self._request.headers.update(self._added)

    def __exit__(self, *_: object) -> None:
        if self._added:
            self._request.headers = self._own


class _Upload:
    def __init__(self, stream: Any, ticket: LiveHttp) -> None:
        self._stream, self._ticket = stream, ticket

    def __iter__(self) -> Iterator[bytes]:
        return copied_as_sent(self._stream, self._ticket)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._ticket.sent(chunk)
            yield chunk


class _AsyncChunks:
    """No generator: the loop would finalise that apart from its neighbours, and log an error if a stream is left early."""

    def __init__(self, chunks: Any, ticket: LiveHttp) -> None:
        self._chunks, self._ticket = chunks, ticket

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk: bytes = await anext(self._chunks)
        except StopAsyncIteration:
            self._ticket.end(RETURNED)
            raise
        except BaseException as error:
            self._ticket.fail(error)
            raise
        self._ticket.receive(chunk)
        return chunk

    async def aclose(self) -> None:
        self._ticket.end(ABANDONED)
        if hasattr(self._chunks, "aclose"):
            await self._chunks.aclose()


class _Tee:
    def __init__(self, stream: Any, ticket: LiveHttp) -> None:
        self._stream, self._ticket = stream, ticket

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._stream:
                self._ticket.receive(chunk)
                yield chunk
        except BaseException as error:
            self._ticket.fail(error)
            raise
        self._ticket.end(RETURNED)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _AsyncChunks(aiter(self._stream), self._ticket)

    def close(self) -> None:
        self._ticket.end(ABANDONED)
        self._stream.close()

    async def aclose(self) -> None:
        self._ticket.end(ABANDONED)
        await self._stream.aclose()


class _Replayed:
    def __init__(self, served: Served, chunks: Sequence[bytes]) -> None:
        self._served, self._chunks = served, chunks

    def __iter__(self) -> Iterator[bytes]:
        yield from self._chunks
        self._served.wait()
        self._served.result()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk
        await self._served.turn()
        self._served.result()

    def close(self) -> None:
        self._served.skip_turn()

    async def aclose(self) -> None:
        self._served.skip_turn()


class _Library:
    def __init__(self, module: Any) -> None:
        streams = (module.SyncByteStream, module.AsyncByteStream)
        self.tee: Any = type("Tee", (_Tee, *streams), {})
        self.replayed: Any = type("Replayed", (_Replayed, *streams), {})
        self.upload: Any = type("Upload", (_Upload, *streams), {})
        self.response = module.Response


class _Transport:
    def __init__(self, inner: Any, scope: Scope, library: _Library) -> None:
        self._inner, self._scope, self._library = inner, scope, library

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def handle_request(self, request: Any) -> Any:
        return _SENDING.run(self._inner.handle_request, (request,), {}, self)

    async def handle_async_request(self, request: Any) -> Any:
        return await _SENDING_ASYNC.run_async(self._inner.handle_async_request, (request,), {}, self)

    def _send(self, send: Function, args: tuple[Any, ...], _: object) -> Any:
        (request,) = args
        if _needs_reading(request) or self._scope.gateway.replay:
            outside_run(for_the_agent, request.read)
        described, link = with_link(self._scope, _describe(request))
        ticket = self._scope.gateway.http(self._scope, described)
        if isinstance(ticket, Served):
            if not ticket.reply().status:
                ticket.wait()
                ticket.result()
            return self._replay(ticket)
        try:
            CURRENT.set(None)  # the transport's own use of sockets is part of this call
            with _also_sending(request, link):
                response = send(self._copying(request, ticket))
            return self._follow(response, ticket)
        except BaseException as error:
            ticket.fail(error)
            raise
        finally:
            CURRENT.set(self._scope)

    async def _send_async(self, send: Function, args: tuple[Any, ...], _: object) -> Any:
        (request,) = args
        if _needs_reading(request) or self._scope.gateway.replay:
            await outside_run_async(for_the_agent_async, request.aread)
        described, link = with_link(self._scope, _describe(request))
        ticket = self._scope.gateway.http(self._scope, described)
        if isinstance(ticket, Served):
            if not ticket.reply().status:
                await ticket.turn()
                ticket.result()
            return self._replay(ticket)
        try:
            CURRENT.set(None)
            with _also_sending(request, link):
                response = await send(self._copying(request, ticket))
            return self._follow(response, ticket)
        except BaseException as error:
            ticket.fail(error)
            raise
        finally:
            CURRENT.set(self._scope)

    def _copying(self, request: Any, ticket: LiveHttp) -> Any:
        if not hasattr(request, "_content"):
            request.stream = self._library.upload(request.stream, ticket)
        return request

    def _follow(self, response: Any, ticket: LiveHttp) -> Any:
        with contained("an HTTP response", self._scope.gateway):
            loaded, headers = getattr(response, "_content", None), _decoded(response.headers)
            ticket.respond(response.status_code, response.reason_phrase, headers, decoded=loaded is not None)
            if loaded is None:
                response.stream = self._library.tee(response.stream, ticket)
            else:
                ticket.receive(loaded)
                ticket.end(RETURNED)
        return response

    def _replay(self, served: Served) -> Any:
        reply = as_it_came(served.reply())
        headers = [
            (name.encode("latin-1", "replace"), value.encode("latin-1", "replace")) for name, value in reply.headers
        ]
        extensions = {"reason_phrase": reply.reason.encode("latin-1", "replace")}
        return self._library.response(
            reply.status, headers=headers, stream=self._library.replayed(served, reply.chunks), extensions=extensions
        )


_SENDING: Final = Hook("an httpx request", _Transport._send)
_SENDING_ASYNC: Final = Hook("an async httpx request", _Transport._send_async)


def patch(module: Any) -> None:
    library = _Library(module)

    def wrap(pick: Function) -> Function:
        def transport_for_url(self: Any, url: Any) -> Any:
            transport, scope = pick(self, url), current()
            return _Transport(transport, scope, library) if scope else transport

        return transport_for_url

    replace(module.Client, "_transport_for_url")(wrap)
    replace(module.AsyncClient, "_transport_for_url")(wrap)


def _make_request(httpx: Any, fields: Fields) -> Any:
    return httpx.Request(fields["method"], fields["url"])


def _make_response(httpx: Any, fields: Fields) -> Any:
    request = _make_request(httpx, fields)
    return httpx.Response(fields["status_code"], headers=fields["headers"], content=fields["content"], request=request)


INTEGRATION: Final = Integration(
    name="httpx",
    versions="httpx 0.23 or later, and httpx2",
    is_in_version_1=True,
    patches={"httpx": patch, "httpx2": patch},
    forms={
        **{f"{name}:Response": Form(read_response, _make_response) for name in ("httpx2", "httpx")},
        **{f"{name}:Request": Form(read_request, _make_request) for name in ("httpx2", "httpx")},
    },
)
