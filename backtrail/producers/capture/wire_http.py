"""Follows HTTP/1.1 in the bytes that a connection sends and receives, for clients that speak it themselves."""

import re
from collections.abc import Iterable, Iterator
from typing import Final

import h11

from backtrail.producers.port.gateway import HttpReply, HttpRequest, LiveHttp
from backtrail.schemas.bodies import RAISED, RETURNED
from backtrail.schemas.events import MAX_PAYLOAD_BYTES

_REQUEST_LINE: Final = re.compile(rb"[A-Z]{3,7} \S+ HTTP/1\.1\r\n")
MAX_HEAD_BYTES: Final = 1024**2


def begins_a_request(data: bytes) -> bool:
    return bool(_REQUEST_LINE.match(data))


def decoded_headers(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


class Exchange:
    """One request and its response. Raises ValueError on bytes that are not HTTP."""

    def __init__(self, scheme: str) -> None:
        self.ticket: LiveHttp | None = None
        self.raw_request = bytearray()
        self.is_over = False
        self._scheme, self._body = scheme, bytearray()
        self._requests = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._responses = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._head: h11.Request | None = None

    def _events(self, parser: h11.Connection, data: bytes) -> Iterator[h11.Event]:
        try:
            parser.receive_data(data)
            while isinstance(event := parser.next_event(), h11.Event) and not isinstance(event, h11.ConnectionClosed):
                yield event
        except (h11.ProtocolError, RuntimeError) as error:
            raise ValueError(str(error)) from None

    def sent(self, data: bytes) -> HttpRequest | None:
        """The request, once all of it has been sent."""
        self.raw_request += data
        if len(self.raw_request) > MAX_PAYLOAD_BYTES:
            raise ValueError("the request is too large")
        for event in self._events(self._requests, data) if data else ():
            if isinstance(event, h11.Request):
                self._head = event
            elif isinstance(event, h11.Data):
                self._body += event.data
            elif self._head:
                return self._request(self._head)
        return None

    def _request(self, head: h11.Request) -> HttpRequest:
        headers, target = decoded_headers(head.headers), head.target.decode("latin-1")
        self._responses.send(h11.Request(method=head.method, target=head.target, headers=[("host", "any")]))
        self._responses.send(h11.EndOfMessage())
        url = f"{self._scheme}://{dict(headers)['host']}{target}" if target.startswith("/") else target
        return HttpRequest(head.method.decode(), url, headers, bytes(self._body))

    def received(self, data: bytes) -> None:
        """No bytes mean that the other side has closed."""
        if self.ticket is None or self.is_over:
            return
        try:
            for event in self._events(self._responses, data):
                if isinstance(event, h11.Response):
                    self.ticket.respond(
                        event.status_code, event.reason.decode("latin-1"), decoded_headers(event.headers)
                    )
                elif isinstance(event, h11.Data):
                    self.ticket.receive(event.data)
                elif isinstance(event, h11.EndOfMessage):
                    self.end(RETURNED)
                    return
        except ValueError:
            self.end(RAISED, CutShortConnection("the response was cut short, or is not HTTP"))

    def end(self, ending: str, error: BaseException | None = None) -> None:
        self.is_over = True
        if self.ticket:
            self.ticket.end(ending, error)


class CutShortConnection(ConnectionError):
    """Recorded where the server closed too early. No client saw it, so a replay only closes too."""


def wire_form(method: str, reply: HttpReply, *, is_whole: bool) -> Iterator[bytes]:
    """A recorded response as it would be sent. If it was not whole, its end is left off."""
    if not reply.status:
        return
    has_body = method != "HEAD" and reply.status not in (204, 304)
    is_sized = "content-length" in dict(reply.headers)
    headers = [(name, value) for name, value in reply.headers if name != "transfer-encoding"]
    headers += [("transfer-encoding", "chunked")] if has_body and not is_sized else []
    lines = [f"HTTP/1.1 {reply.status} {reply.reason}", *(f"{name}: {value}" for name, value in headers), "", ""]
    yield "\r\n".join(lines).encode("latin-1", "replace")
    for chunk in reply.chunks if has_body else ():
        yield chunk if is_sized else b"%x\r\n%s\r\n" % (len(chunk), chunk)
    if has_body and is_whole and not is_sized:
        yield b"0\r\n\r\n"
