"""Finds the headers of the request that this code is serving, so that a run learns who called it.

Nearly every server calls its handler directly, and so has the request on the stack. A context variable would outlive
the request in any task that the handler started, so it is used only where the handler is moved to another thread.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, Final

from backtrail.producers.port.gateway import Headers
from backtrail.producers.port.origins import Party, callers, module_of, party_of

_WANTED: Final = ("baggage", "traceparent")
_NAMES: Final = frozenset(("scope", "environ", "request"))
_MODULES_OF_REQUESTS: Final = ("aiohttp.web_request", "django.core.handlers.", "sanic.request")
_MODULES_OF_HANDLERS: Final = ("http.server", "tornado.web")

_serving: ContextVar[list[Mapping[str, Any]]] = ContextVar("backtrail.serving")


@contextmanager
def serving(asgi_scope: Mapping[str, Any]) -> Iterator[None]:
    _serving.set(held := [asgi_scope])
    try:
        yield
    finally:
        held.clear()


def _of_a_mapping(headers: Any) -> Headers:
    return [(name, value) for name in _WANTED if isinstance(value := headers.get(name), str)]


def _of_asgi(scope: Any) -> Headers | None:
    if type(scope) is not dict or scope.get("type") != "http" or type(scope.get("headers")) not in (list, tuple):
        return None
    return [(bytes(name).decode("latin-1"), bytes(value).decode("latin-1")) for name, value in scope["headers"]]


def _in_frame(frame: FrameType) -> Headers | None:
    """Reading a frame's variables keeps their values alive for longer, so the user's own frames are left alone."""
    if (module := module_of(frame)).startswith("backtrail."):
        return None
    if module in _MODULES_OF_HANDLERS:
        handler = frame.f_locals.get("self")
        headers = getattr(handler if module == "http.server" else vars(handler).get("request"), "headers", None)
        return None if headers is None else _of_a_mapping(headers)
    if _NAMES.isdisjoint(frame.f_code.co_varnames) or party_of(frame) is not Party.LIBRARY:
        return None
    scope, environ, request = map(frame.f_locals.get, ("scope", "environ", "request"))
    if type(environ) is dict and "wsgi.version" in environ:
        return _of_a_mapping({name: environ.get(f"HTTP_{name.upper()}") for name in _WANTED})
    if request is not None and type(request).__module__.startswith(_MODULES_OF_REQUESTS):
        return _of_a_mapping(request.headers)
    return _of_asgi(scope)


def served_headers() -> Headers:
    """Empty if no request is being served."""
    for asgi_scope in _serving.get(()):
        return _of_asgi(asgi_scope) or ()
    return next((headers for headers in map(_in_frame, callers()) if headers is not None), ())
