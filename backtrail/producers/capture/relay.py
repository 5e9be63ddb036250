"""Passes a child program's requests on to its model's server, and records the model calls among them.

It listens only on loopback, and passes requests only to the servers that it was given. Keys go through it, and are
stored only as the fingerprints that any recorded header gets. Bytes are passed on as they come, whether or not they
can be recorded.
"""

import os
import re
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from typing import Final, NamedTuple
from urllib.parse import SplitResult, urlsplit

from cachetools import LRUCache

from backtrail.producers.capture.wire_http import MAX_HEAD_BYTES, Exchange
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.gateway import LiveHttp, Scope
from backtrail.producers.port.scope import outside_run
from backtrail.providers.reading import billed_as, recognise
from backtrail.schemas.bodies import ABANDONED

_MAX_ROUTES: Final = 10_000
_MAX_CONNECTIONS: Final = 512
_CONNECT_TIMEOUT_S: Final = 60
_BUFFER_BYTES: Final = 65536
_REQUEST_LINE: Final = re.compile(rb"([A-Z]+) /([0-9a-f]{16})(\S*) (HTTP/1\.[01])")
_OF_THE_CONNECTION: Final = (b"host:", b"connection:", b"keep-alive:", b"accept-encoding:")


class _Route(NamedTuple):
    scope: Scope
    server: SplitResult
    trusted: tuple[str, ...]  # the files of certificates that the program trusts


def _in_the_background(work: object, *args: object) -> None:
    outside_run(threading.Thread(target=outside_run, args=(work, *args), name="backtrail-relay", daemon=True).start)


class _Call:
    """Follows one exchange, and records it if it is billed."""

    def __init__(self, route: _Route) -> None:
        self._scope, self._exchange = route.scope, Exchange(route.server.scheme)
        self._is_followed = not route.scope.gateway.closed

    def sent(self, data: bytes) -> None:
        with contained("a program's model call", self._scope.gateway):
            try:
                request = self._exchange.sent(data) if self._is_followed else None
            except ValueError:
                request, self._is_followed = None, False
            if request and "upgrade" in dict(request.headers):
                self._is_followed = False
                self._scope.gateway.unpriced(self._scope, "websocket")
            elif request and any(test(request.method, request.url, request.body) for test in (recognise, billed_as)):
                ticket = self._scope.gateway.http(self._scope, request)
                self._exchange.ticket = ticket if isinstance(ticket, LiveHttp) else None

    def received(self, data: bytes) -> None:
        with contained("a program's model call", self._scope.gateway):
            self._exchange.received(data)

    def close(self) -> None:
        with contained("a program's model call", self._scope.gateway):
            self._exchange.end(ABANDONED)


def _head_for(server: SplitResult, line: re.Match[bytes], headers: list[bytes]) -> bytes:
    """Each connection carries one exchange, since only its first head is rewritten. The answer comes uncompressed."""
    is_an_upgrade = any(header.lower().startswith(b"upgrade:") for header in headers)
    own = [b"Host: " + server.netloc.encode(), b"Connection: " + (b"upgrade" if is_an_upgrade else b"close")]
    kept = [header for header in headers if not header.lower().startswith(_OF_THE_CONNECTION)]
    return b"\r\n".join([b" ".join((line[1], line[3] or b"/", line[4])), *own, *kept, b"", b""])


def _connect(route: _Route, cleanup: ExitStack) -> socket.socket:
    server = route.server
    address = (server.hostname or "", server.port or (443 if server.scheme == "https" else 80))
    connection = cleanup.enter_context(socket.create_connection(address, _CONNECT_TIMEOUT_S))
    if server.scheme == "https":
        connection = cleanup.enter_context(_tls(route.trusted).wrap_socket(connection, server_hostname=address[0]))
    connection.settimeout(None)  # the program has its own, and closes its side when that runs out
    return connection


@lru_cache(maxsize=16)
def _tls(trusted: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for file in trusted:
        with suppress(OSError):  # the program would pass over it too
            context.load_verify_locations(file)
    return context


def _pass_requests(program: socket.socket, server: socket.socket, call: _Call) -> None:
    with suppress(OSError):
        while data := program.recv(_BUFFER_BYTES):
            call.sent(data)
            server.sendall(data)
    with suppress(OSError):
        socket.socket.shutdown(server, socket.SHUT_RDWR)  # the program has gone, so the server can stop


def _marked_as_closing(start: bytes) -> bytes:
    """A server may close without saying that it will, and the program would then send its next request into nothing."""
    line, found, rest = start.partition(b"\r\n")
    is_final = found and not line.partition(b" ")[2].startswith(b"1")
    return line + b"\r\nConnection: close\r\n" + rest if is_final else start


class _Relay:
    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._routes: LRUCache[bytes, _Route] = LRUCache(_MAX_ROUTES)
        self._mutex, self._room = threading.Lock(), threading.Semaphore(_MAX_CONNECTIONS)
        self._listener.settimeout(None)
        _in_the_background(self._accept)

    def address_for(self, scope: Scope, url: str, trusted: tuple[str, ...]) -> str:
        name, server = os.urandom(8).hex(), urlsplit(url)
        with self._mutex:
            self._routes[name.encode()] = _Route(scope, server, trusted)
        path = url.removeprefix(f"{server.scheme}://{server.netloc}")
        return f"http://127.0.0.1:{self._listener.getsockname()[1]}/{name}{path}"

    def _accept(self) -> None:
        with suppress(OSError):
            while self._room.acquire():
                _in_the_background(self._serve, self._listener.accept()[0])

    def _serve(self, program: socket.socket) -> None:
        with suppress(OSError), ExitStack() as cleanup:  # the program then finds its connection closed
            cleanup.callback(self._room.release)
            cleanup.enter_context(program)
            cleanup.callback(program.shutdown, socket.SHUT_RDWR)
            program.settimeout(None)
            start = b""
            while b"\r\n\r\n" not in start and len(start) < MAX_HEAD_BYTES and (more := program.recv(_BUFFER_BYTES)):
                start += more
            head, _, body = start.partition(b"\r\n\r\n")
            first, *headers = head.split(b"\r\n")
            with self._mutex:
                route = self._routes.get(line[2]) if (line := _REQUEST_LINE.fullmatch(first)) else None
            if route is None or line is None:
                program.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                return
            server, call = _connect(route, cleanup), _Call(route)
            cleanup.callback(call.close)
            call.sent(start := _head_for(route.server, line, headers) + body)
            server.sendall(start)
            _in_the_background(_pass_requests, program, server, call)
            self._pass_responses(server, program, call)

    def _pass_responses(self, server: socket.socket, program: socket.socket, call: _Call) -> None:
        is_first = True
        while data := server.recv(_BUFFER_BYTES):
            call.received(data)  # first, since the program may end the run as soon as it has these bytes
            program.sendall(_marked_as_closing(data) if is_first else data)
            is_first = False
        call.received(b"")


@cache
def _relay_of(_process: int) -> _Relay:
    """A forked process has none of its parent's threads."""
    return _Relay()


def relayed(scope: Scope, url: str, trusted: tuple[str, ...]) -> str:
    """The base URL to give a program in place of `url`. Its calls are recorded in `scope`."""
    relay: _Relay = outside_run(_relay_of, os.getpid())
    return relay.address_for(scope, url, trusted)
