"""A connection from outside to a whole program's own server. What the visitor sends is an input of the run."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from backtrail.evidence.channels import SOCKET, VISITOR
from backtrail.producers.capture.transcript import Transcript
from backtrail.producers.capture.wire_messages import PING, PONG, Frames, HttpMessages, wire_form
from backtrail.producers.port.boundary import open_call
from backtrail.producers.port.channel import Channel, Message, PlayedChannel
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.schemas.bodies import RETURNED


class Visitor:
    """Its methods take the connection's bytes. They raise ValueError if those are neither HTTP/1 nor a WebSocket."""

    def __init__(self, scope: Scope, port: int, played: PlayedChannel | None) -> None:
        self._scope, self._port, self._played = scope, port, played
        self._channel: Channel | None = played
        methods: deque[str] = deque()
        self._incoming: HttpMessages | Frames = HttpMessages(methods, are_requests=True)
        self._outgoing: HttpMessages | Frames = HttpMessages(methods, are_requests=False)

    def _opened(self) -> Channel | None:
        """Not before the first request, since health checks and browsers open connections that they never use."""
        if self._channel is None:
            ticket = open_call(self._scope, ToolCall(VISITOR, {"port": self._port}, role="socket", incidental=True))
            if isinstance(ticket, Live) and ticket.inner:
                ticket.end(RETURNED)
                self._channel = Transcript(ticket.inner, changes_nothing=True)
        return self._channel

    def _without_secrets(self, message: Message) -> Message:
        if not message.head:
            return message
        hide = self._scope.gateway.redactor.header
        return message._replace(head={**message.head, "headers": [(n, hide(n, v)) for n, v in message.head["headers"]]})

    def received(self, data: bytes) -> None:
        for message in self._incoming.feed(data) if data else ():
            if message.frame not in (PING, PONG) and (channel := self._opened()):
                channel.receive(SOCKET, self._without_secrets(message))
        if not data and self._channel:
            self._channel.end(SOCKET)

    def _sent(self, data: bytes) -> Iterator[Message]:
        outgoing = self._outgoing
        for message in outgoing.feed(data):
            yield message
            if isinstance(outgoing, HttpMessages) and message.head and message.head["status"] == 101:
                extensions = dict(message.head["headers"]).get("sec-websocket-extensions", "")
                self._incoming = Frames(are_the_clients=True, extensions=extensions)
                self._outgoing = Frames(are_the_clients=False, extensions=extensions)
                yield from self._outgoing.feed(outgoing.after_an_upgrade)

    def sending(self, data: bytes) -> None:
        for message in self._sent(data):
            if message.frame == PING and self._played:
                self._played.put(SOCKET, wire_form(Message(message.data, PONG), is_from_a_client=True))
            elif message.frame not in (PING, PONG) and self._channel:
                self._channel.send(SOCKET, self._without_secrets(message))

    def failed(self, error: BaseException | None) -> None:
        """The connection broke or, with no error, the server closed it, which ends a response that has no length."""
        if error is None and isinstance(self._outgoing, HttpMessages):
            with suppress(ValueError):  # a stream that the visitor left has no end
                self.sending(b"")
        elif isinstance(error, ConnectionError) and self._channel:
            self._channel.end(SOCKET)
