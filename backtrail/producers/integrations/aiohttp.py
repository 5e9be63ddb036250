"""Captures aiohttp with a client middleware, innermost, so that each redirect and retry is one exchange.

A replayed response is a real `ClientResponse`: aiohttp parses its head from a connection that exists only in memory.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Final, NamedTuple

from backtrail.producers.capture.links import with_link
from backtrail.producers.hooking.guard import Hook, for_the_agent_async
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.gateway import HttpReply, HttpRequest, LiveHttp, Scope, Served, as_it_came
from backtrail.producers.port.scope import current, current_replay, entered, outside_run_async, process
from backtrail.schemas.bodies import ABANDONED, RETURNED
from backtrail.schemas.events import MAX_PAYLOAD_BYTES

_reply: ContextVar[HttpReply | None] = ContextVar("backtrail.aiohttp", default=None)


class _Nowhere(asyncio.Transport):
    def write(self, data: Any) -> None:
        """A replayed request goes nowhere."""

    def is_closing(self) -> bool:
        return False

    def close(self) -> None:
        """There is nothing to close."""

    abort = pause_reading = resume_reading = close


async def _body(request: Any) -> bytes | None:
    body = request.body
    if isinstance(body, bytes):
        return body
    try:
        is_bounded = body.size is not None and body.size <= MAX_PAYLOAD_BYTES
        return (
            bytes(await outside_run_async(for_the_agent_async, body.as_bytes))
            if is_bounded or current_replay()
            else None
        )
    except (AttributeError, TypeError):
        return None


def _copy_upload(payload: Any, ticket: LiveHttp) -> None:
    write = payload.write_with_length

    class Copying:
        def __init__(self, writer: Any) -> None:
            self._writer = writer

        def __getattr__(self, name: str) -> Any:
            return getattr(self._writer, name)

        async def write(self, chunk: bytes, **options: Any) -> None:
            ticket.sent(chunk)
            await self._writer.write(chunk, **options)

    payload.write_with_length = lambda writer, length: write(Copying(writer), length)


class _Source(NamedTuple):
    read: Callable[[], Awaitable[bytes]]
    is_at_its_end: Callable[[], bool]  # so that the last chunk comes with the news that it is the last


def _pull_from(module: Any, response: Any, source: _Source, closed: Callable[[], None], limit: int) -> None:
    """Give the response a reader that takes a chunk from `source` whenever its consumer would wait."""

    async def wait(self: Any, _: str) -> None:
        if chunk := await source.read():
            self.feed_data(chunk)
        if not chunk or (source.is_at_its_end() and not await source.read()):
            self.feed_eof()

    async def wait_eof(self: Any) -> None:
        while not self.is_eof():
            await wait(self, "wait_eof")

    class Idle:
        connected = True
        _reading_paused = False

        def pause_reading(self, *args: Any, **kwargs: Any) -> None:
            """Flow control is left to the original reader."""

        resume_reading = pause_reading

    reader = type("Pulled", (module.StreamReader,), {"_wait": wait, "wait_eof": wait_eof})
    response.content = reader(Idle(), limit, loop=asyncio.get_running_loop())

    def ending(original: Callable[[], Any]) -> Any:
        closed()
        return original()

    response.close, response.release = partial(ending, response.close), partial(ending, response.release)


def _follow(module: Any, response: Any, ticket: LiveHttp, *, decoded: bool, limit: int) -> None:
    content = response.content

    async def source() -> bytes:
        try:
            chunk: bytes = await content.readany()
        except BaseException as error:
            ticket.fail(error)
            raise
        ticket.receive(chunk)
        if not chunk:
            ticket.end(RETURNED)
        return chunk

    ticket.respond(response.status, response.reason or "", list(response.headers.items()), decoded=decoded)
    _pull_from(module, response, _Source(source, content.at_eof), lambda: ticket.end(ABANDONED), limit)


async def _replay(module: Any, served: Served, request: Any, handler: Function, limit: int, *, is_decoded: bool) -> Any:
    reply = as_it_came(served.reply())
    if not reply.status:
        await served.turn()
        served.result()
    chunks = deque(served.reply().chunks if is_decoded else reply.chunks)
    # Only a body of a known length is sure to have ended with its last chunk.
    is_sized = (
        served.ending == RETURNED and "content-length" in dict(reply.headers) and not process.replays_an_older_run
    )

    async def source() -> bytes:
        if not (chunk := chunks.popleft() if chunks else b""):
            await served.turn()
            served.result()
        return chunk

    token = _reply.set(reply)
    try:
        with entered(None):
            response = await handler(request)
    finally:
        _reply.reset(token)
    response._headers = type(response.headers)(type(request.headers)(reply.headers))
    response._cache.pop("headers", None)
    _pull_from(module, response, _Source(source, lambda: is_sized and not chunks), served.skip_turn, limit)
    return response


class _Session(NamedTuple):
    """What the middleware must know of the request that it was made for."""

    module: Any
    scope: Scope
    is_decoded: bool
    buffer_bytes: int


async def _send(session: _Session, handler: Function, args: tuple[Any, ...], _: object) -> Any:
    (outgoing,), scope = args, session.scope
    if "upgrade" in outgoing.headers:
        return await handler(outgoing)  # a WebSocket, which `websockets.py` follows
    headers = [(name.lower(), value) for name, value in outgoing.headers.items()]
    described, link = with_link(scope, HttpRequest(outgoing.method, str(outgoing.url), headers, await _body(outgoing)))
    ticket = scope.gateway.http(scope, described)
    if isinstance(ticket, Served):
        return await _replay(
            session.module, ticket, outgoing, handler, session.buffer_bytes, is_decoded=session.is_decoded
        )
    if described.body is None:
        _copy_upload(outgoing.body, ticket)
    replaced = [(name, value) for name, value in outgoing.headers.items() if name.lower() in dict(link)]
    outgoing.headers.update(link)
    try:
        with entered(None):
            response = await handler(outgoing)
    except BaseException as error:
        ticket.fail(error)
        raise
    finally:
        for name, _ in link:
            outgoing.headers.popall(name, None)
        outgoing.headers.extend(replaced)
    _follow(session.module, response, ticket, decoded=session.is_decoded, limit=session.buffer_bytes)
    return response


_SENDING: Final = Hook("an aiohttp request", _send)


def patch(module: Any) -> None:
    @replace(module.ClientSession, "_request")
    def _(request: Function) -> Function:
        async def captured(self: Any, *args: Any, **options: Any) -> Any:
            if (scope := current()) is None:
                return await request(self, *args, **options)
            decoded = self.auto_decompress if options.get("auto_decompress") is None else options["auto_decompress"]

            limit = options.get("read_bufsize") or self._read_bufsize

            async def middleware(outgoing: Any, handler: Function) -> Any:
                return await _SENDING.run_async(handler, (outgoing,), {}, _Session(module, scope, decoded, limit))

            own = self._middlewares if options.get("middlewares") is None else options["middlewares"]
            return await request(self, *args, **{**options, "middlewares": (*(own or ()), middleware)})

        if not hasattr(module, "ClientMiddlewareType"):
            raise AttributeError("aiohttp 3.12 is needed")
        return captured

    @replace(module.BaseConnector, "connect")
    def _(connect: Function) -> Function:
        async def in_memory(self: Any, request: Any, *args: Any, **options: Any) -> Any:
            if (reply := _reply.get()) is None:
                return await connect(self, request, *args, **options)
            loop = asyncio.get_running_loop()
            protocol = module.client_proto.ResponseHandler(loop)
            protocol.connection_made(_Nowhere())
            cookies = "".join(f"{n}: {v}\r\n" for n, v in reply.headers if n == "set-cookie" and v.isprintable())
            head = f"HTTP/1.1 {reply.status} {reply.reason}\r\n{cookies}Content-Length: 0\r\nConnection: close\r\n\r\n"
            protocol.data_received(head.encode("latin-1", "replace"))
            return module.connector.Connection(self, request.connection_key, protocol, loop)

        return in_memory


INTEGRATION: Final = Integration(
    name="aiohttp", versions="aiohttp 3.12 or later", is_in_version_1=True, patches={"aiohttp": patch}
)
