"""Starlette and FastAPI: a response is recorded, and a run that returns a streaming one lasts until its body ends.

A background task runs after the run has ended, so the run only notes that it left one.
"""

import importlib
import sys
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Final

from backtrail.common.ownership import users_modules
from backtrail.producers.capture.served_requests import serving
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.integrations._own_responses import read_own_response
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current
from backtrail.schemas.bodies import BACKGROUND_TASK

_RESPONSES: Final = ("Response", "JSONResponse", "HTMLResponse", "PlainTextResponse", "RedirectResponse")


def _read_response(response: Any) -> Fields | None:
    return read_own_response(response, vars(response).get("body"))


def _make_response(name: str, _: Any, fields: Fields) -> Any:
    """The body is bytes already, so the class must not render it again."""
    responses = importlib.import_module("starlette.responses")
    response = object.__new__(getattr(responses, name))
    vars(response).update(vars(responses.Response(fields["content"], fields["status_code"] or 200, fields["headers"])))
    if fields["status_code"] is None:  # as in the one that FastAPI hands to a route, for it to fill in
        response.status_code = None
        del response.headers["content-length"]
    return response


def _lifespans() -> list[AbstractAsyncContextManager[Any]]:
    """Of the applications that the user's modules hold. That is where a service opens its pools and builds its graph."""
    application = getattr(sys.modules.get("starlette.applications"), "Starlette", ())
    found = {id(v): v for module in users_modules() for v in vars(module).values() if issubclass(type(v), application)}
    return [app.router.lifespan_context(app) for app in found.values()]


def _leaving_a_task(init: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> None:
        if (scope := current()) and (replay := scope.gateway.replay):
            replay.cannot_compare("what a background task would go on to do")
        elif scope:
            cross(scope, ToolCall(BACKGROUND_TASK, {}, role="program", incidental=True), lambda: None)
        init(*args, **kwargs)

    return captured


def _serving(call: Function) -> Function:
    """A plain handler runs on another thread, whose stack does not hold the request."""

    async def captured(self: Any, scope: Any, *args: Any, **kwargs: Any) -> Any:
        with serving(scope):
            return await call(self, scope, *args, **kwargs)

    return captured


INTEGRATION: Final = Integration(
    name="starlette",
    versions="any Starlette",
    patches={
        "starlette.background": lambda module: replace(module.BackgroundTask, "__init__")(_leaving_a_task),
        "starlette.middleware.errors": lambda module: replace(module.ServerErrorMiddleware, "__call__")(_serving),
    },
    forms={f"starlette.responses:{name}": Form(_read_response, partial(_make_response, name)) for name in _RESPONSES},
    start_ups=_lifespans,
    streamed_bodies={"starlette.responses": "body_iterator"},
)
