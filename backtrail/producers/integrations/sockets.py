"""Captures HTTP/1.1 that `urllib`, `http.client` or a library speaks over its own sockets or asyncio streams."""

import inspect
import os
import socket
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Final

from backtrail.producers.capture import own_servers
from backtrail.producers.capture.connections import Connection, by_socket, socket_call
from backtrail.producers.capture.links import with_link
from backtrail.producers.hooking.guard import contained
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross, cross_async, outermost_scope
from backtrail.producers.port.gateway import HttpRequest, Scope
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import (
    context_scope,
    current,
    current_replay,
    named_scope,
    outside_run,
    outside_run_async,
    process,
)

_INTERNET: Final = (socket.AF_INET, socket.AF_INET6)
# They have an integration of their own, and write to their sockets while a response is being read.
_COVERED: Final = ("httpcore", "urllib3")

# TLS sockets send and receive through their own methods again.
_inside: ContextVar[bool] = ContextVar("backtrail.socket", default=False)


def _agents_scope() -> Scope | None:
    scope = current()
    return scope if scope and not origin().is_housekeeping else None


def _blocking_internet(sock: Any) -> bool:
    return sock.family in _INTERNET and sock.type == socket.SOCK_STREAM and sock.gettimeout() != 0


def _is_left_alone(scope: Scope) -> bool:
    """Inside a tool that really runs, connecting is no call of its own."""
    return bool(scope.parent) and not scope.is_rerun


def _is_replaced(scope: Scope) -> bool:
    return current_replay() is not None and not _is_left_alone(scope)


def _looking_up(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    scope, (host, port, *_) = _agents_scope(), args
    if scope is None or _is_left_alone(scope) or host is None or own_servers.is_own_address((host, port)):
        return real(*args, **kwargs)
    unresolved = [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (host, port))]
    found = cross(scope, socket_call("look up", host), partial(real, *args, **kwargs), lambda: unresolved)
    if not current_replay():
        return found
    return [
        (*kind, (address[0], port if isinstance(port, int) else address[1], *address[2:])) for *kind, address in found
    ]


def _finding_its_own_address(scope: Scope, connect: Function, sock: Any, address: Any) -> None:
    """Connecting a datagram socket sends nothing. Programs do it to learn the machine's address."""

    def real() -> list[Any]:
        outside_run(connect, sock, address)
        return list(sock.getsockname())

    own = cross(scope, socket_call("route", address), real, lambda: ["127.0.0.1", 0])
    by_socket[sock] = connection = Connection.unfollowed(address)
    connection.own_address = tuple(own)


def _naming_itself(name: Function) -> Function:
    return lambda self: getattr(by_socket.get(self), "own_address", None) or name(self)


def _connecting(connect: Function) -> Function:
    def captured(self: Any, address: Any) -> Any:
        if own_servers.is_own_address(address):
            own_servers.own_clients.add(self)
            by_socket[self] = Connection.to_itself()
            return outside_run(connect, self, address)
        scope = _agents_scope() if context_scope() else None
        if scope and not scope.parent and process.is_the_agent and self.type == socket.SOCK_DGRAM:
            return _finding_its_own_address(scope, connect, self, address)
        if scope is None or not _blocking_internet(self):
            return connect(self, address)
        real = partial(outside_run, connect, self, address)
        if _is_left_alone(scope):
            connect(self, address)
        else:
            cross(scope, socket_call("connect", address[0]), real, lambda: None)
        far_end = None
        if _is_replaced(scope):
            near_end, far_end = socket.socketpair()
            with near_end:
                os.dup2(near_end.fileno(), self.fileno(), inheritable=False)
            self.settimeout(self.gettimeout())
        by_socket[self] = Connection(address[:2], far_end)
        return None

    return captured


def _connection_of(sock: Any) -> Connection | None:
    """One that was opened before the run is followed from when the run first sends on it."""
    if (known := by_socket.get(sock)) or not _agents_scope() or not _blocking_internet(sock):
        return known
    if origin().library.startswith(_COVERED) or current_replay():
        return None
    by_socket[sock] = connection = Connection(("", 0))
    connection.tls = (None, None) if hasattr(sock, "cipher") else None
    return connection


def _unseen(transfer: Function, *args: Any) -> Any:
    token = _inside.set(True)
    try:
        return transfer(*args)
    finally:
        _inside.reset(token)


def _sending_pieces(send: Function) -> Function:
    """asyncio's servers write so."""

    def captured(self: Any, pieces: Any, *args: Any) -> Any:
        connection = by_socket.get(self) if by_socket else None
        if not (connection and connection.takes_what_was_sent):
            return send(self, pieces, *args)
        sent = send(self, pieces := list(pieces), *args)
        connection.sending(b"".join(pieces)[:sent])
        return sent

    return captured


def _sending(send: Function) -> Function:
    def captured(self: Any, data: Any, *args: Any) -> Any:
        if not (by_socket or named_scope()) or _inside.get() or (connection := _connection_of(self)) is None:
            return send(self, data, *args)
        size = memoryview(data).nbytes
        if connection.takes_what_was_sent:
            sent = _unseen(send, self, data, *args)
            connection.sending(bytes(memoryview(data).cast("B")[:sent]))
            return sent
        with contained("a request on a socket"):
            connection.sending(bytes(memoryview(data).cast("B")[connection.announced_bytes :]))
        if connection.is_replayed:
            return size if send.__name__ == "send" else None
        token, sent = _inside.set(True), 0
        try:
            sent = send(self, data, *args)
        except BaseException as error:
            if self.gettimeout() != 0:
                connection.failed(error)
            raise
        finally:
            _inside.reset(token)
            connection.announced_bytes = 0 if sent is None else max(connection.announced_bytes, size) - sent
        return sent

    return captured


def _receiving(receive: Function) -> Function:
    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        connection = by_socket.get(self) if by_socket else None
        is_a_peek = len(args) > (2 if receive.__name__ == "recv_into" else 1) and args[-1]
        if connection is None or is_a_peek or _inside.get():
            return receive(self, *args, **kwargs)
        connection.about_to_receive()
        token = _inside.set(True)
        try:
            result = receive(self, *args, **kwargs)
        except BaseException as error:
            if self.gettimeout() != 0:
                connection.failed(error)
            raise
        finally:
            _inside.reset(token)
        connection.received(result if isinstance(result, bytes) else bytes(memoryview(args[0]).cast("B")[:result]))
        return result

    return captured


def _closing(close: Function) -> Function:
    def captured(self: Any, *args: Any) -> Any:
        if by_socket and (connection := by_socket.pop(self, None)):
            connection.closed()
        return close(self, *args)

    return captured


def _unless_replayed(answer: Callable[[Connection], Any], method: Function) -> Function:
    def captured(self: Any, *args: Any) -> Any:
        connection = by_socket.get(self)
        return answer(connection) if connection and connection.is_replayed else method(self, *args)

    return captured


def _patch_transfers(cls: Any) -> None:
    for name in ("send", "sendall"):
        replace(cls, name)(_sending)
    for name in ("recv", "recv_into"):
        replace(cls, name)(_receiving)


def _patch_socket(module: Any) -> None:
    if inspect.isfunction(getattr(module, "getaddrinfo", None)):
        intercept(module.getaddrinfo, _looking_up)
    _patch_transfers(module.socket)
    replace(module.socket, "connect")(_connecting)
    if process.is_the_agent:
        replace(module.socket, "sendmsg")(_sending_pieces)
    replace(module.socket, "_real_close")(_closing)
    if current_replay():
        replace(module.socket, "getsockname")(_naming_itself)
        replace(module.socket, "setsockopt")(partial(_unless_replayed, lambda _: None))
        replace(module.socket, "getpeername")(partial(_unless_replayed, lambda connection: connection.address))


def _patch_tls(module: Any) -> None:
    _patch_transfers(module.SSLSocket)

    @replace(module.SSLContext, "wrap_socket")
    def _(wrap: Function) -> Function:
        def captured(self: Any, sock: Any, *args: Any, **options: Any) -> Any:
            connection, scope = by_socket.get(sock), outermost_scope()
            if connection is None or connection.takes_what_was_sent:
                if connection:
                    connection.received(b"\x16")  # how TLS begins, which cannot be followed
                return wrap(self, sock, *args, **options)
            connection.tls, wrapped = (self, options.get("server_hostname")), [sock]

            def handshake() -> None:
                del by_socket[sock]
                wrapped[0] = outside_run(wrap, self, sock, *args, **options)

            if scope:
                cross(scope, socket_call("start TLS", options.get("server_hostname")), handshake, lambda: None)
            elif not connection.is_replayed:
                handshake()
            by_socket[wrapped[0]] = connection
            return wrapped[0]

        return captured


async def _open_streams(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    scope, (host, port) = _agents_scope(), args
    given = by_socket.get(kwargs["sock"]) if kwargs.get("sock") else None
    if scope is None or (host is None and given is None) or own_servers.is_own_address((host, port)):
        return await real(*args, **kwargs)
    streams, far_end = [], None

    async def really() -> None:
        streams.extend(
            await (real(*args, **kwargs) if _is_left_alone(scope) else outside_run_async(real, *args, **kwargs))
        )

    if given:  # the event loop reads and writes it from here on
        by_socket.pop(kwargs["sock"])
        host, port = kwargs.get("server_hostname") or given.address[0], given.address[1]
    await (
        really() if _is_left_alone(scope) else cross_async(scope, socket_call("connect", host), really, lambda: None)
    )
    if _is_replaced(scope):
        near_end, far_end = socket.socketpair()
        streams.extend(await outside_run_async(real, None, None, limit=kwargs["limit"], sock=near_end))
    connection = by_socket[streams[0]] = by_socket[streams[1]] = Connection((host, port), far_end)
    if context := kwargs.get("ssl"):
        context = sys.modules["ssl"].create_default_context() if context is True and far_end else context
        connection.tls = (context, kwargs.get("server_hostname") or host)
    return tuple(streams)


def _following(tell: Callable[..., None], method: Function) -> Function:
    def captured(self: Any, *args: Any) -> Any:
        if by_socket and (connection := by_socket.get(self)):
            tell(connection, *args)
        return method(self, *args)

    return captured


def _patch_streams(module: Any) -> None:
    intercept(module.open_connection, _open_streams)
    reader, writer = module.StreamReader, module.StreamWriter
    replace(reader, "feed_data")(partial(_following, Connection.received))
    replace(reader, "set_exception")(partial(_following, Connection.failed))
    replace(writer, "close")(partial(_following, Connection.closed))

    @replace(reader, "feed_eof")
    def _(feed_eof: Function) -> Function:
        def captured(self: Any) -> None:
            try:
                _following(lambda connection: connection.received(b""), feed_eof)(self)
            except OSError as error:
                self.set_exception(error)

        return captured

    @replace(writer, "write")
    def _(write: Function) -> Function:
        def captured(self: Any, data: Any) -> None:
            if connection := by_socket.get(self) if by_socket else None:
                connection.sending(bytes(data))
            if not (connection and connection.is_replayed):
                write(self, data)

        return captured

    @replace(writer, "writelines")
    def _(writelines: Function) -> Function:
        return lambda self, lines: self.write(b"".join(lines)) if self in by_socket else writelines(self, lines)


def _ending_the_headers(end_headers: Function) -> Function:
    """A socket's bytes are never changed, so `http.client` is given the link before it sends its head."""

    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        lines = self._buffer
        if (scope := current()) and lines and isinstance(self.sock, socket.socket | None):
            (method, target, _), body = lines[0].decode("latin-1").split(" "), args[0] if args else None
            headers = [line.decode("latin-1").partition(": ")[::2] for line in lines[1:]]
            headers = [(name.lower(), value) for name, value in headers]
            url = f"http://{dict(headers).get('host', '')}{target}" if target.startswith("/") else target
            _, link = with_link(scope, HttpRequest(method, url, headers, body if isinstance(body, bytes) else None))
            kept = [line for line, (name, _) in zip(lines[1:], headers, strict=True) if name not in dict(link)]
            lines[1:] = [*kept, *(f"{name}: {value}".encode("latin-1") for name, value in link)]
        return end_headers(self, *args, **kwargs)

    return captured


INTEGRATION: Final = Integration(
    name="sockets",
    versions="the standard library",
    patches={
        "socket": _patch_socket,
        "ssl": _patch_tls,
        "http.client": lambda module: replace(module.HTTPConnection, "endheaders")(_ending_the_headers),
        "asyncio.streams": _patch_streams,
        "gevent.socket": _patch_socket,
        "gevent.ssl": _patch_tls,
    },
)
