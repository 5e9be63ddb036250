"""The headers that link a call to the run that it starts in another service.

A link is a random id that the caller records with its call, and the called run with its task. It names no run and no
tenant. Only a reader joins the two, within one tenant, so a request from outside can claim nothing that it was not sent.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Final
from urllib.parse import urlsplit

from backtrail.producers.capture.housekeeping import is_housekeeping
from backtrail.producers.capture.own_servers import is_on_loopback, is_to_itself
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.gateway import Headers, HttpRequest, Scope
from backtrail.producers.port.scope import process
from backtrail.providers.reading import recognise

MAX_CALLERS: Final = 8  # services in a row
_MAX_UNSENT: Final = 1000
_MAX_HEADER_CHARS: Final = 8192  # W3C's limit for baggage
_MEMBER: Final = re.compile(r"(?:^|,) ?backtrail=([0-9a-f]{16}(?:\.[0-9a-f]{16})*)(?= ?[,;]| ?$)")
_TRACEPARENT: Final = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-([0-9a-f]{16})-")
_CLUSTER_SUFFIXES: Final = (".svc", ".cluster.local")


def _value_of(headers: Headers, wanted: str) -> str:
    return ",".join(value for name, value in headers if name == wanted)[:_MAX_HEADER_CHARS]


def _parent_span_in(headers: Headers) -> list[str]:
    found = _TRACEPARENT.match(_value_of(headers, "traceparent"))
    return [found[1]] if found else []


def callers_in(headers: Headers) -> list[str]:
    """The links that a request carries, the nearest caller's first. A caller that is only traced has its span's id."""
    found = _MEMBER.search(_value_of(headers, "baggage"))
    return found[1].split(".")[:MAX_CALLERS] if found else _parent_span_in(headers)


@lru_cache(maxsize=1024)
def _is_among(host: str, patterns: tuple[str, ...]) -> bool:
    def fits(pattern: str) -> bool:
        if pattern == "loopback":
            return is_on_loopback(host)
        if pattern == "cluster":
            return host.endswith(_CLUSTER_SUFFIXES) or bool(re.fullmatch(r"[a-z][\w-]*", host))
        return fnmatchcase(host, pattern.lower())

    return bool(host) and any(map(fits, patterns))


def _is_signed(headers: Headers) -> bool:
    """Whether a signature covers the baggage, which may then not be added to."""
    return any("baggage" in _value_of(headers, name) for name in ("authorization", "signature-input", "signature"))


class Links:
    """Those of one recording."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self.called_by: Sequence[str] = ()
        self._hosts = tuple(hosts)
        self._unsent: dict[str, list[str]] = {}  # by a new link, every id that a called run may know its call by

    def _is_for_a_service(self, request: HttpRequest) -> bool:
        if not self._hosts or recognise(request.method, request.url, request.body):
            return False
        with suppress(ValueError):
            if _is_among((urlsplit(request.url).hostname or "").rstrip("."), self._hosts):
                return not (is_to_itself(request) or is_housekeeping(request) or _is_signed(request.headers))
        return False

    def headers_for(self, request: HttpRequest) -> Headers:
        """To be sent in place of any of the same names."""
        if not self._is_for_a_service(request):
            return ()
        link = os.urandom(8).hex()
        # A span's id that came with the run's own request is its caller's, and has only been passed on.
        own_span = [span for span in _parent_span_in(request.headers) if span not in self.called_by]
        if len(self._unsent) >= _MAX_UNSENT:
            self._unsent.clear()
        self._unsent[link] = [link, *own_span]
        others = [each for each in _value_of(request.headers, "baggage").split(",") if each.strip()]
        others = [each for each in others if not each.strip().startswith("backtrail=")]
        headers = [("baggage", ",".join([*others, f"backtrail={'.'.join([link, *self.called_by][:MAX_CALLERS])}"]))]
        is_traced = _value_of(request.headers, "traceparent") or (process.trace_context and process.trace_context()[0])
        # A service that only sends OTLP stores each trace as one run, so each call begins a trace of its own.
        return headers if is_traced else [*headers, ("traceparent", f"00-{os.urandom(16).hex()}-{link}-01")]

    def expect(self, link: str) -> None:
        """Another process, such as that of Node.js, has put this link into the next request."""
        self._unsent = {link: [link]}

    def sent_with(self, request: HttpRequest) -> Sequence[str]:
        """The ids to record with a request. A link that the agent merely forwards is not its own."""
        nearest = callers_in(request.headers)[:1] if self._unsent else []
        return self._unsent.pop(nearest[0], ()) if nearest else ()


def with_link(scope: Scope, request: HttpRequest) -> tuple[HttpRequest, Headers]:
    """The request as it is to be sent, and the headers that the client must set for that."""
    with contained("a link to another service", scope.gateway):
        if added := scope.gateway.link_headers(request):
            kept = [(name, value) for name, value in request.headers if name not in dict(added)]
            return request._replace(headers=[*kept, *added]), added
    return request, ()
