"""Reads a WebSocket's frames and a server's HTTP as messages, and gives a recorded message its bytes again."""

from base64 import b64encode
from collections import deque
from collections.abc import Iterator, Mapping
from hashlib import sha1
from typing import Any, Final

import h11
from wsproto.extensions import PerMessageDeflate
from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed

from backtrail.evidence.channels import BINARY, CLOSE, REQUEST, RESPONSE, TEXT
from backtrail.producers.capture.wire_http import MAX_HEAD_BYTES, decoded_headers
from backtrail.producers.port.channel import Message
from backtrail.producers.port.gateway import Headers
from backtrail.schemas.events import MAX_PAYLOAD_BYTES

_ACCEPTANCE: Final = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # from RFC 6455
# A replay's messages are whole and uncompressed.
_OF_THE_WIRE: Final = (
    "content-length",
    "transfer-encoding",
    "expect",
    "sec-websocket-extensions",
    "sec-websocket-accept",
)
PING, PONG = "ping", "pong"


class Frames:
    """One direction of a WebSocket. Raises ValueError on bytes that are none."""

    def __init__(self, *, are_the_clients: bool, extensions: str = "") -> None:
        deflate = [PerMessageDeflate()] if extensions.startswith(PerMessageDeflate.name) else []
        for extension in deflate:
            extension.finalize(extensions)
        self._protocol = FrameProtocol(client=not are_the_clients, extensions=list(deflate))
        self._message = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._protocol.receive_bytes(data)
        try:
            for frame in self._protocol.received_frames():
                payload: Any = frame.payload
                if frame.opcode is Opcode.CLOSE:
                    yield Message(f"{int(payload[0])} {payload[1]}".encode(), CLOSE)
                elif frame.opcode.iscontrol():
                    yield Message(bytes(payload), PING if frame.opcode is Opcode.PING else PONG)
                else:
                    self._message += payload.encode() if isinstance(payload, str) else payload
                    if len(self._message) > MAX_PAYLOAD_BYTES // 2:
                        raise ValueError("a message is too large")
                    if frame.message_finished:
                        whole, self._message = bytes(self._message), bytearray()
                        yield Message(whole, TEXT if frame.opcode is Opcode.TEXT else BINARY)
        except ParseFailed as error:
            raise ValueError(str(error)) from None


class HttpMessages:
    """The requests that a server reads, or the responses that it writes. Raises ValueError on anything else."""

    def __init__(self, methods: deque[str], *, are_requests: bool) -> None:
        """The two directions share `methods`, since a response is framed by the request that it answers."""
        self._methods, self._are_requests = methods, are_requests
        self._parser: h11.Connection | None = None
        self._head: dict[str, Any] = {}
        self._body = bytearray()
        self.after_an_upgrade = b""

    def _new_parser(self) -> h11.Connection:
        parser = h11.Connection(h11.SERVER if self._are_requests else h11.CLIENT, MAX_HEAD_BYTES)
        if not self._are_requests:
            method = self._methods.popleft() if self._methods else "GET"
            parser.send(h11.Request(method=method, target="/", headers=[("host", "any"), ("upgrade", "any")]))
            parser.send(h11.EndOfMessage())
        return parser

    def feed(self, data: bytes) -> Iterator[Message]:
        """No bytes mean that the connection has closed, which ends a response that has no length."""
        try:
            while data or self._parser:
                parser = self._parser = self._parser or self._new_parser()
                parser.receive_data(data)
                if not self._is_whole(parser):
                    return
                message = Message(bytes(self._body), REQUEST if self._are_requests else RESPONSE, self._head)
                data, self._parser, self._body = parser.trailing_data[0], None, bytearray()
                if self._head.get("status") == 101:
                    data, self.after_an_upgrade = b"", data
                yield message
        except (h11.ProtocolError, RuntimeError) as error:
            raise ValueError(str(error)) from None

    def _is_whole(self, parser: h11.Connection) -> bool:
        while isinstance(event := parser.next_event(), h11.Event) and not isinstance(event, h11.ConnectionClosed):
            if isinstance(event, h11.Request):
                self._methods.append(event.method.decode())
                self._head = {"method": event.method.decode(), "target": event.target.decode("latin-1")}
                self._head["headers"] = decoded_headers(event.headers)
            elif isinstance(event, h11.Response | h11.InformationalResponse):
                self._head = {"status": event.status_code, "headers": decoded_headers(event.headers)}
                if event.status_code == 101:
                    return True
            elif isinstance(event, h11.Data):
                self._body += event.data
                if len(self._body) > MAX_PAYLOAD_BYTES // 2:
                    raise ValueError("a body is too large")
            else:
                return True
        return False


def _with_head(line: str, headers: Headers, body: bytes, *, is_sized: bool) -> bytes:
    lines = [line, *(f"{name}: {value}" for name, value in headers), *[f"content-length: {len(body)}"] * is_sized]
    return "\r\n".join([*lines, "", ""]).encode("latin-1", "replace") + body


def _kept(head: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in head["headers"] if name not in _OF_THE_WIRE]


def handshake_answer(recorded: Mapping[str, Any], key: str) -> bytes:
    """The server's recorded answer, made out to the key that this client drew."""
    is_accepted = recorded["status"] == 101
    proof = b64encode(sha1(key.encode() + _ACCEPTANCE, usedforsecurity=False).digest()).decode()
    headers = [*_kept(recorded), *[("sec-websocket-accept", proof)] * is_accepted]
    return _with_head(f"HTTP/1.1 {recorded['status']} Replayed", headers, recorded["body"], is_sized=not is_accepted)


def wire_form(message: Message, *, is_from_a_client: bool) -> bytes:
    if head := message.head:
        is_sized = bool(message.data) or "content-length" in dict(head["headers"])
        return _with_head(f"{head['method']} {head['target']} HTTP/1.1", _kept(head), message.data, is_sized=is_sized)
    protocol = FrameProtocol(client=is_from_a_client, extensions=[])
    if message.frame == CLOSE:
        code, _, reason = message.data.decode().partition(" ")
        return bytes(protocol.close(int(code), reason or None))
    if message.frame == PONG:
        return bytes(protocol.pong(message.data))
    return bytes(protocol.send_data(message.data.decode() if message.frame == TEXT else message.data))
