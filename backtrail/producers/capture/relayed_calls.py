"""Records the model calls among a child program's requests, as they pass through the relay.

Keys pass too, and are stored only as the fingerprints that any recorded header gets.
"""

import os
from functools import cache, partial
from urllib.parse import urlsplit

from backtrail.producers.capture.wire_http import Exchange
from backtrail.producers.hooking.relay import Relay, Route
from backtrail.producers.port.gateway import LiveHttp, Scope
from backtrail.producers.port.scope import outside_run
from backtrail.providers.reading import billed_as, recognise
from backtrail.schemas.bodies import ABANDONED


class _Call:
    """Follows one exchange, and records it if it is billed."""

    def __init__(self, scope: Scope, scheme: str) -> None:
        self._scope, self._exchange = scope, Exchange(scheme)
        self._is_followed = not scope.gateway.closed

    def sent(self, data: bytes) -> None:
        try:
            request = self._exchange.sent(data) if self._is_followed else None
        except ValueError:
            request, self._is_followed = None, False
            self._scope.gateway.unpriced(self._scope, "unread")
        if request and "upgrade" in dict(request.headers):
            self._is_followed = False
            self._scope.gateway.unpriced(self._scope, "websocket")
        elif request and any(test(request.method, request.url, request.body) for test in (recognise, billed_as)):
            ticket = self._scope.gateway.http(self._scope, request)
            self._exchange.ticket = ticket if isinstance(ticket, LiveHttp) else None

    def received(self, data: bytes) -> None:
        self._exchange.received(data)
        if not data:
            self._exchange.end(ABANDONED)


@cache
def _relay_of(_process: int) -> Relay:
    """A forked process has none of its parent's threads."""
    return Relay(outside_run)


def relayed(scope: Scope, url: str, trusted: tuple[str, ...]) -> str:
    """The base URL to give a program in place of `url`. Its calls are recorded in `scope`."""
    relay: Relay = outside_run(_relay_of, os.getpid())
    server = urlsplit(url)
    address = relay.address_for(Route(server, trusted, scope.gateway, partial(_Call, scope, server.scheme)))
    return address + url.removeprefix(f"{server.scheme}://{server.netloc}")
