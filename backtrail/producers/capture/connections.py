"""A connection that no client's integration covers. If it speaks HTTP/1.1, each exchange is a call like any other.
A WebSocket, and a visitor to the program's own server, each have a class that follows their bytes.

In a replay the connection is one end of a pair of local sockets. Recorded responses are written to the other end, so
that the client's own reading, polling and parsing all work as they did.
"""

import socket
import threading
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Final, Protocol
from weakref import WeakKeyDictionary

from backtrail.producers.capture.uncaptured import notice, use_uncaptured
from backtrail.producers.hooking.guard import raise_to_agent
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import HttpReply, HttpRequest, Scope, Served, ToolCall, as_it_came, ending_of
from backtrail.producers.port.scope import current, current_replay, default_scope, outside_run, process
from backtrail.schemas.bodies import ABANDONED, ASSUMED, RAISED, RETURNED

_RELAY_TIMEOUT_S: Final = 600


def socket_call(what: str, host: object) -> ToolCall:
    """Looking up and connecting are recorded so that their failures can be replayed."""
    return ToolCall(what, {"host": str(host)}, role="socket", incidental=True)


class _Follower(Protocol):
    def sending(self, data: bytes) -> None: ...

    def received(self, data: bytes) -> None: ...

    def failed(self, error: BaseException | None) -> None: ...


class _Unfollowed:
    def sending(self, data: bytes) -> None:
        use_uncaptured("a socket that does not speak HTTP/1.1")

    received = sending

    def failed(self, error: BaseException | None) -> None:
        """Nothing was under way."""


by_socket: "WeakKeyDictionary[Any, Connection]" = WeakKeyDictionary()  # or by stream reader, or by stream writer


class Connection:
    def __init__(
        self, address: tuple[str, int], far_end: socket.socket | None = None, *, is_secure: bool = False
    ) -> None:
        self.address = address
        self.tls: tuple[Any, str | None] | None = (
            (None, None) if is_secure else None
        )  # the context, and the server's name
        self.error: BaseException | None = None  # what the original raised at the point where the replay's data ends
        # Bytes that were recorded but that the socket did not take, which the client will offer again.
        self.announced_bytes = 0
        self.own_address: tuple[Any, ...] = ()  # what a replay gives as the socket's, if it is not really connected
        self._far_end = far_end
        self._exchange: Any = None
        self._is_followed = True
        self._told_call = ""  # the last call within which bytes that cannot be followed were sent
        self._follower: _Follower | None = None
        self._opening_thread = threading.get_ident()
        self._visited: Scope | None = None
        self._is_private = False  # between the program and itself

    @classmethod
    def of_a_visitor(cls, scope: Scope, port: int, visitors_port: int) -> "Connection":
        from backtrail.producers.capture.visitors import Visitor  # few programs need its libraries

        connection, replay = cls(("", port)), scope.gateway.replay
        if (played := replay.visitor_at(visitors_port) if replay else None) or not replay:
            connection._follower, connection._visited = Visitor(scope, port, played), scope
        connection._is_private = connection._follower is None
        return connection

    @classmethod
    def to_itself(cls) -> "Connection":
        connection = cls(("", 0))
        connection._is_private = True
        return connection

    @classmethod
    def unfollowed(cls, address: tuple[str, int]) -> "Connection":
        """One that a program opens only to learn something of the network. A replay has not really opened it."""
        connection = cls(address)
        connection._follower = _Unfollowed()
        return connection

    @property
    def takes_what_was_sent(self) -> bool:
        """Whether `sending` is to be given the bytes after they have gone, since it opens no call for them."""
        return self._visited is not None

    def _tell(self, what: str, value: Any) -> None:
        try:
            getattr(self._follower, what)(value)
        except ValueError as error:
            self._follower, self._is_private = None, self._visited is not None
            if self._visited is None:
                self._give_up(f"a socket whose bytes could not be followed ({str(error)[:60]})")
            elif what == "received":  # the server's own answers are no input
                remedy = "Let a proxy in front of it take TLS and other protocols."
                self._visited.gateway.uncaptured("a visitor that does not speak plain HTTP/1", remedy)
            else:
                self._visited.gateway.uncaptured("the rest of a visit, after an answer that is not plain HTTP/1", "")

    @property
    def is_replayed(self) -> bool:
        return self._far_end is not None

    def _give_up(self, what: str) -> None:
        self._is_followed = False
        if self.is_replayed and (replay := current_replay()):
            replay.block(f"reach the network ({self.address})")
        notice(what)

    def sending(self, data: bytes) -> None:
        """Called before the bytes go, so that a side effect's intent is on disk first."""
        if self._follower or self._is_private:
            if self._follower and data:
                self._tell("sending", data)
            return
        scope = current() or (default_scope() if self.is_replayed else None)
        if scope and data and self._is_followed:
            self._follow(scope, data)
        is_in_a_new_call = scope and scope.parent not in ("", self._told_call) and not scope.gateway.replay
        if scope and data and is_in_a_new_call and not self._is_followed:
            # Nobody can tell what such a message does, so it counts as a POST would.
            self._told_call = scope.parent
            cross(scope, ToolCall("send", {"host": str(self.address[0])}, role="socket", effect=ASSUMED), lambda: None)

    def _follow(self, scope: Scope, data: bytes) -> None:
        from backtrail.producers.capture import wire_http  # few programs need h11

        if self._exchange is None or self._exchange.is_over:
            if not wire_http.begins_a_request(data):
                self._give_up("a socket that does not speak HTTP/1.1")
                return
            self._exchange = wire_http.Exchange("https" if self.tls else "http")
        try:
            request = self._exchange.sent(data)
        except ValueError as error:
            self._give_up(f"a socket whose HTTP could not be followed ({str(error)[:60]})")
            return
        if request and "upgrade" in dict(request.headers):
            self._upgrade(scope, request)
        elif request and request.method == "CONNECT":  # a proxy's tunnel, in which the real request follows
            self._exchange.is_over = True
            if self._far_end:
                self._far_end.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        elif request:
            self._open(scope, request)

    def _upgrade(self, scope: Scope, request: HttpRequest) -> None:
        is_a_websocket = dict(request.headers)["upgrade"].lower() == "websocket"
        if not (is_a_websocket and "websockets" in process.integrations) or (scope.parent and scope.gateway.replay):
            self._give_up("a socket whose HTTP could not be followed (it is a WebSocket)")
            return
        from backtrail.producers.capture.websocket_client import WebSocketClient  # few programs need its libraries

        self._follower = client = WebSocketClient(scope, request)
        self._exchange = None
        if self._far_end:
            client.answer_into(self._far_end)

    def _open(self, scope: Scope, request: HttpRequest) -> None:
        exchange, ticket = self._exchange, scope.gateway.http(scope, request)
        if isinstance(ticket, Served):
            exchange.is_over = True
            work = partial(self._serve, request.method, ticket, as_it_came(ticket.reply()))
        else:
            exchange.ticket, work = ticket, partial(self._relay, bytes(exchange.raw_request))
        if self._far_end:
            thread = threading.Thread(
                target=outside_run, args=(work, self._far_end), name="backtrail-socket", daemon=True
            )
            outside_run(thread.start)

    def _serve(self, method: str, served: Served, reply: HttpReply, far_end: socket.socket) -> None:
        from backtrail.producers.capture import wire_http

        pieces = list(wire_http.wire_form(method, reply, is_whole=served.ending == RETURNED))
        with suppress(OSError):  # the client may have closed
            far_end.sendall(b"".join(pieces[:-1]))
        served.wait()
        try:
            if served.ending == RAISED:
                served.result()
        except BaseException as error:
            self.error = None if isinstance(error, wire_http.CutShortConnection) else error
        with suppress(OSError):
            far_end.sendall(b"".join(pieces[-1:]))
            if served.ending != RETURNED:
                far_end.shutdown(socket.SHUT_WR)

    def _relay(self, request: bytes, far_end: socket.socket) -> None:
        """The call was opted into, so it goes to the real server after all."""
        exchange = self._exchange
        try:
            with ExitStack() as stack:
                real = stack.enter_context(socket.create_connection(self.address, _RELAY_TIMEOUT_S))
                if self.tls:
                    real = stack.enter_context(self.tls[0].wrap_socket(real, server_hostname=self.tls[1]))
                real.sendall(request)
                while not exchange.is_over:
                    exchange.received(data := real.recv(65536))
                    far_end.sendall(data)
                    if not data:
                        far_end.shutdown(socket.SHUT_WR)
        except OSError as error:
            self.error = error
            exchange.end(RAISED, error)
            far_end.shutdown(socket.SHUT_WR)

    def _has_heard_first(self) -> None:
        """The server speaks first, as in SMTP."""
        if self._exchange is None and self._is_followed and not (self._follower or self._is_private):
            self._give_up("a socket that does not speak HTTP/1.1")

    def about_to_receive(self) -> None:
        """Another thread may begin to listen before the one that connected has sent anything."""
        if threading.get_ident() == self._opening_thread:
            self._has_heard_first()

    def received(self, data: bytes) -> None:
        if data and threading.get_ident() != self._opening_thread:
            self._has_heard_first()
        if self._follower:
            self._tell("received", data)
        elif self.is_replayed:
            if not data and self.error:
                raise_to_agent(self.error)
        elif self._exchange and self._is_followed:
            self._exchange.received(data)

    def failed(self, error: BaseException) -> None:
        if self._follower:
            self._tell("failed", error)
        elif self._exchange and not self.is_replayed:
            self._exchange.end(ending_of(error), error)

    def closed(self) -> None:
        if self._follower:
            self._tell("failed", None)
        if self._exchange:
            self._exchange.end(ABANDONED)
        if self._far_end:
            self._far_end.close()
