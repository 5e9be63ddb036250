"""A connection from outside to a whole program's own server. What the visitor sends is an input of the run."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final

from backtrail.evidence.channels import SOCKET, VISITOR
from backtrail.producers.capture.transcript import Transcript
from backtrail.producers.capture.wire_messages import PING, PONG, Frames, HttpMessages, wire_form
from backtrail.producers.port.boundary import open_call
from backtrail.producers.port.channel import Channel, Message, PlayedChannel
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.producers.redaction.secret_names import is_secret_variable
from backtrail.schemas.bodies import RETURNED

_VARIABLE: Final = re.compile(r"\[REDACTED:(\w{1,80}):[0-9a-f]{12}\]$")


def _with_headers(message: Message, value_of: Callable[[str, str], str]) -> Message:
    if not message.head:
        return message
    return message._replace(head={**message.head, "headers": [(n, value_of(n, v)) for n, v in message.head["headers"]]})


def with_todays_keys(message: Message) -> Message:
    """A variable that is now unset has a stand-in, which the server holds too."""

    def key(found: re.Match[str]) -> str:
        return os.environ.get(found[1], found[0]) if is_secret_variable(found[1]) else found[0]

    return _with_headers(message, lambda _, value: _VARIABLE.sub(key, value))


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

    def _hidden(self, name: str, value: str) -> str:
        """A server's own key goes by the variable that holds it, so that a replay's visitor can bring today's."""
        redactor, (scheme, space, key) = self._scope.gateway.redactor, value.rpartition(" ")
        if (hidden := redactor.header(name, value)) != value and scheme.lower() in ("", "bearer", "token"):
            for variable in (each for each, held in os.environ.items() if held == key and is_secret_variable(each)):
                return scheme + space + redactor.placeholder(key, variable)
        return hidden

    def _without_secrets(self, message: Message) -> Message:
        return _with_headers(message, self._hidden)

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
