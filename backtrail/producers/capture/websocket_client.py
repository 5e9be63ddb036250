"""A WebSocket that the agent opens. Its handshake is one call, which opens a channel for its messages."""

import socket
from collections import deque
from typing import Any, Final
from urllib.parse import parse_qsl, urlsplit

import orjson

from backtrail.evidence.channels import SOCKET, TEXT
from backtrail.producers.capture.transcript import Transcript
from backtrail.producers.capture.wire_messages import PING, PONG, Frames, HttpMessages, handshake_answer, wire_form
from backtrail.producers.port.boundary import open_call
from backtrail.producers.port.channel import Channel, Message, PlayedChannel
from backtrail.producers.port.gateway import HttpRequest, Live, LiveHttp, Scope, Served, ToolCall, ending_of
from backtrail.producers.port.origins import origin
from backtrail.producers.redaction.secret_names import is_secret_name
from backtrail.providers import realtime
from backtrail.schemas.bodies import ABANDONED, ASSUMED, RETURNED
from backtrail.schemas.loose_json import members, parse, text_of

_CREDENTIALS: Final = ("key", "token", "sig", "signature", "jwt", "ticket")


class _Turns:
    """Records each turn of a realtime conversation as a model call, within the call that opened the WebSocket."""

    def __init__(self, scope: Scope, url: str, model: str) -> None:
        self._scope, self._url = scope, url
        self.conversation = realtime.Conversation(model)
        self._under_way: dict[str, LiveHttp] = {}

    def received(self, event: dict[str, Any]) -> None:
        response = members(event.get("response"))
        turn, gateway = text_of(response.get("id")), self._scope.gateway
        if event.get("type") in ("response.created", "response.done") and turn not in self._under_way:
            request = HttpRequest("POST", self._url, (), orjson.dumps(self.conversation.next_request()))
            if isinstance(ticket := gateway.http(self._scope, request), LiveHttp):
                self._under_way[turn] = ticket
                ticket.respond(200, "OK", [("content-type", "application/json")])
        if event.get("type") == "response.done" and (answered := self._under_way.pop(turn, None)):
            answered.receive(orjson.dumps(response))
            answered.end(RETURNED)
        if realtime.is_billed_apart(event):
            gateway.unpriced(self._scope, "audio")
        self.conversation.received(event)


class WebSocketClient:
    """Its methods take the connection's bytes. They raise ValueError if those cannot be followed."""

    def __init__(self, scope: Scope, request: HttpRequest) -> None:
        self._scope, self._address = scope, urlsplit(request.url)
        self._query = {
            name: value
            for name, value in parse_qsl(self._address.query)
            if name.lower() not in _CREDENTIALS and not is_secret_name(name)
        }
        for name, value in request.headers:  # so that a key which comes again in a message is known
            scope.gateway.redactor.header(name, value)
        self._handshake: HttpMessages | None = HttpMessages(deque(), are_requests=False)
        self._outgoing, self._incoming = Frames(are_the_clients=True), Frames(are_the_clients=False)
        self._channel: Channel | None = None
        self._played: PlayedChannel | None = None
        self._turns: _Turns | None = None
        self._ticket = open_call(scope, self._call())
        self._key = dict(request.headers).get("sec-websocket-key", "")

    def answer_into(self, far_end: socket.socket) -> None:
        """In a replay. Another thread may read the answer at once, so the connection must already know this object."""
        replay, ticket = self._scope.gateway.replay, self._ticket
        if replay and not isinstance(ticket, Served):
            replay.block(f"open a WebSocket to {self._address.hostname}")
        if replay and isinstance(ticket, Served):
            ticket.skip_turn()
            answer = handshake_answer(ticket.result(), self._key)
            self._channel = self._played = replay.play(ticket.event)
            far_end.sendall(answer)
            self._played.attach(SOCKET, far_end.detach())

    def _call(self) -> ToolCall:
        path, is_housekeeping = self._address.path, origin().is_housekeeping
        is_another_models = bool(realtime.OTHER_PATHS.search(path))
        self._is_a_models = is_another_models or bool(realtime.PATH.search(path))
        return ToolCall(
            self._address.hostname or SOCKET,
            {"websocket": path, **({"query": self._query} if self._query else {})},
            role="socket",
            effect="" if self._is_a_models or is_housekeeping else ASSUMED,
            incidental=is_housekeeping,
            billed_as="websocket" if is_another_models else "",
        )

    def _answered(self, answer: Message) -> None:
        head, ticket = answer.head or {}, self._ticket
        extensions = dict(head["headers"]).get("sec-websocket-extensions", "")
        self._outgoing = Frames(are_the_clients=True, extensions=extensions)
        self._incoming = Frames(are_the_clients=False, extensions=extensions)
        if isinstance(ticket, Live) and ticket.inner:
            hide = self._scope.gateway.redactor.header
            headers = [(name, hide(name, value)) for name, value in head["headers"]]
            ticket.end(RETURNED, {"status": head["status"], "headers": headers, "body": answer.data})
            self._channel = Transcript(
                ticket.inner, changes_nothing=self._is_a_models, is_outermost=not self._scope.parent
            )
            if realtime.PATH.search(self._address.path):
                model = self._query.get("model") or self._query.get("deployment", "")
                self._turns = _Turns(ticket.inner, self._address._replace(query="").geturl(), model)

    def sending(self, data: bytes) -> None:
        for message in self._outgoing.feed(data):
            if message.frame == PING and self._played:
                self._played.put(SOCKET, wire_form(Message(message.data, PONG), is_from_a_client=False))
            elif message.frame not in (PING, PONG) and self._channel:
                self._channel.send(SOCKET, message)
                if self._turns and message.frame == TEXT:
                    self._turns.conversation.sent(members(parse(message.data)))

    def received(self, data: bytes) -> None:
        has_ended = not data
        if handshake := self._handshake:
            for answer in handshake.feed(data):
                self._handshake = None
                self._answered(answer)
            data = handshake.after_an_upgrade
        for message in self._incoming.feed(data) if data else ():
            if message.frame not in (PING, PONG) and self._channel:
                self._channel.receive(SOCKET, message)
                if self._turns and message.frame == TEXT:
                    self._turns.received(members(parse(message.data)))
        if has_ended and self._channel:
            self._channel.end(SOCKET)

    def failed(self, error: BaseException | None) -> None:
        """The connection broke or, with no error, the agent closed it."""
        if isinstance(self._ticket, Live):
            self._ticket.end(ending_of(error) if error else ABANDONED, error)
        if isinstance(error, ConnectionError) and self._channel:
            self._channel.end(SOCKET)
