"""Starlette and FastAPI: a run that returns a streaming response lasts until its body ends."""

import sys
from contextlib import AbstractAsyncContextManager
from typing import Any, Final

from backtrail.common.ownership import users_modules
from backtrail.producers.integration import Integration


def _lifespans() -> list[AbstractAsyncContextManager[Any]]:
    """Of the applications that the user's modules hold. That is where a service opens its pools and builds its graph."""
    application = getattr(sys.modules.get("starlette.applications"), "Starlette", ())
    found = {id(v): v for module in users_modules() for v in vars(module).values() if issubclass(type(v), application)}
    return [app.router.lifespan_context(app) for app in found.values()]


INTEGRATION: Final = Integration(
    name="starlette",
    versions="any Starlette",
    start_ups=_lifespans,
    streamed_bodies={"starlette.responses": "body_iterator"},
)
