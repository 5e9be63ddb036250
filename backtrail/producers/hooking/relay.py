"""Passes a child program's HTTP requests on to a server, and shows a listener the bytes.

It listens only on loopback, and passes requests only to the servers that it was given. Bytes are passed on as they come,
and a listener is behind the guard, so its failure changes nothing for the program.
"""

import os
import re
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Final, NamedTuple, Protocol
from urllib.parse import SplitResult

from cachetools import LRUCache

from backtrail.producers.hooking.guard import Run, contained

_MAX_ROUTES: Final = 10_000
_MAX_CONNECTIONS: Final = 512
_MAX_HEAD_BYTES: Final = 1024**2
_CONNECT_TIMEOUT_S: Final = 60
_BUFFER_BYTES: Final = 65536
_REQUEST_LINE: Final = re.compile(rb"([A-Z]+) /([0-9a-f]{16})(\S*) (HTTP/1\.[01])")
_OF_THE_CONNECTION: Final = (b"host:", b"connection:", b"keep-alive:", b"accept-encoding:")


class Listener(Protocol):
    """Of one exchange."""

    def sent(self, data: bytes) -> None: ...

    def received(self, data: bytes) -> None:
        """No bytes mean that the exchange is over."""


class Route(NamedTuple):
    server: SplitResult
    trusted: tuple[str, ...]  # the files of certificates that the program trusts
    run: Run  # which hears of a listener's failure
    new_listener: Callable[[], Listener]


class _Call:
    def __init__(self, route: Route) -> None:
        self._run = route.run
        self._listener: Listener | None = None
        with contained("a program's model call", self._run):
            self._listener = route.new_listener()

    def tell(self, what: str, data: bytes) -> None:
        with contained("a program's model call", self._run):
            if self._listener:
                getattr(self._listener, what)(data)


def _head_for(server: SplitResult, line: re.Match[bytes], headers: list[bytes]) -> bytes:
    """Each connection carries one exchange, since only its first head is rewritten. The answer comes uncompressed."""
    is_an_upgrade = any(header.lower().startswith(b"upgrade:") for header in headers)
    own = [b"Host: " + server.netloc.encode(), b"Connection: " + (b"upgrade" if is_an_upgrade else b"close")]
    kept = [header for header in headers if not header.lower().startswith(_OF_THE_CONNECTION)]
    return b"\r\n".join([b" ".join((line[1], line[3] or b"/", line[4])), *own, *kept, b"", b""])


def _connect(route: Route, cleanup: ExitStack) -> socket.socket:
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
            call.tell("sent", data)
            server.sendall(data)
    with suppress(OSError):
        socket.socket.shutdown(server, socket.SHUT_RDWR)  # the program has gone, so the server can stop


def _marked_as_closing(start: bytes) -> bytes:
    """A server may close without saying that it will, and the program would then send its next request into nothing."""
    line, found, rest = start.partition(b"\r\n")
    is_final = found and not line.partition(b" ")[2].startswith(b"1")
    return line + b"\r\nConnection: close\r\n" + rest if is_final else start


class Relay:
    def __init__(self, apart: Callable[..., object]) -> None:
        """`apart` calls a function in such a way that no hook takes what it does for the agent's."""
        self._apart, self._listener = apart, socket.create_server(("127.0.0.1", 0))
        self._routes: LRUCache[bytes, Route] = LRUCache(_MAX_ROUTES)
        self._mutex, self._room = threading.Lock(), threading.Semaphore(_MAX_CONNECTIONS)
        self._listener.settimeout(None)
        self._in_the_background(self._accept)

    def _in_the_background(self, *work: object) -> None:
        self._apart(threading.Thread(target=self._apart, args=work, name="backtrail-relay", daemon=True).start)

    def address_for(self, route: Route) -> str:
        """What to give the program in place of the server's own scheme and host."""
        name = os.urandom(8).hex()
        with self._mutex:
            self._routes[name.encode()] = route
        return f"http://127.0.0.1:{self._listener.getsockname()[1]}/{name}"

    def _accept(self) -> None:
        with suppress(OSError):
            while self._room.acquire():
                self._in_the_background(self._serve, self._listener.accept()[0])

    def _serve(self, program: socket.socket) -> None:
        with suppress(OSError), ExitStack() as cleanup:  # the program then finds its connection closed
            cleanup.callback(self._room.release)
            cleanup.enter_context(program)
            cleanup.callback(program.shutdown, socket.SHUT_RDWR)
            program.settimeout(None)
            start = b""
            while b"\r\n\r\n" not in start and len(start) < _MAX_HEAD_BYTES and (more := program.recv(_BUFFER_BYTES)):
                start += more
            head, _, body = start.partition(b"\r\n\r\n")
            first, *headers = head.split(b"\r\n")
            with self._mutex:
                route = self._routes.get(line[2]) if (line := _REQUEST_LINE.fullmatch(first)) else None
            if route is None or line is None:
                program.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                return
            server, call = _connect(route, cleanup), _Call(route)
            cleanup.callback(call.tell, "received", b"")
            call.tell("sent", start := _head_for(route.server, line, headers) + body)
            server.sendall(start)
            self._in_the_background(_pass_requests, program, server, call)
            self._pass_responses(server, program, call)

    def _pass_responses(self, server: socket.socket, program: socket.socket, call: _Call) -> None:
        is_first = True
        while data := server.recv(_BUFFER_BYTES):
            call.tell("received", data)  # first, since the program may end the run as soon as it has these bytes
            program.sendall(_marked_as_closing(data) if is_first else data)
            is_first = False
