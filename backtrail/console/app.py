"""Puts the console together: its routes, its refusals, and the headers that every answer carries."""

from collections.abc import Awaitable, Callable
from typing import Any, Final

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException as StarletteError
from starlette.routing import Route

from backtrail import __version__
from backtrail.console import intake
from backtrail.console.access import admits_host
from backtrail.console.api import api
from backtrail.console.mcp_route import McpRoute
from backtrail.console.pages import comparing, flagged, fleet, incident, releases, run, runs
from backtrail.console.rendering import POLICY, render
from backtrail.console.sign_in import SignIn
from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.reading.asker import NotAllowedError
from backtrail.reading.opened_runs import OpenedRuns
from backtrail.reading.results import NoMatchError
from backtrail.reading.service import no_match

_HEADERS: Final = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with no referrer at all, a browser would also hide where a form came from
    "Cache-Control": "no-store",
}
_STATUS_OF_EXIT: Final = {2: 400, 3: 404, 4: 503}


def _refusal(request: Request, status: int, message: str, headers: Any = None) -> Response:
    if request.url.path == "/v1/traces" and intake.media_type(request) == intake.PROTOBUF:
        return Response(intake.status_message(message), status, headers, intake.PROTOBUF)
    if request.url.path.startswith(("/api/", "/v1/", "/mcp")):
        return JSONResponse({"message": message.encode("utf-8", "replace").decode()}, status, headers)
    who = getattr(request.state, "who", None)
    page = render("error", who=who, status=status, message=message, can_sign_in=request.app.state.sign_in and not who)
    return HTMLResponse(page, status, headers)


def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, StarletteError):
        return _refusal(request, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return _refusal(
            request, 400, "; ".join(f"{(e['loc'] or ['the body'])[-1]}: {e['msg']}" for e in error.errors())
        )
    if isinstance(error, NotAllowedError):
        return _refusal(request, 403, str(error))
    if isinstance(error, NoMatchError):  # in the same words for another tenant's run as for one that does not exist
        return _refusal(request, 404, str(no_match()))
    return _refusal(request, _STATUS_OF_EXIT[getattr(error, "exit_status", 2)], str(error))


def make_app(deployment: Deployment) -> FastAPI:
    # The interactive documentation would load its script from a CDN.
    app = FastAPI(title="Backtrail", version=__version__, docs_url=None, redoc_url=None)
    app.state.deployment, app.state.intake = deployment, intake.Intake(deployment)
    app.state.opened_runs = OpenedRuns(deployment)
    oidc = deployment.settings.oidc
    app.state.sign_in = SignIn(app, deployment.settings, oidc) if oidc else None
    app.router.routes.append(Route("/mcp", McpRoute(deployment, app.state.intake.spool), methods=["POST"]))
    for kind in (StarletteError, RequestValidationError, BacktrailError):
        app.add_exception_handler(kind, _on_error)

    @app.middleware("http")
    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        if request.scope["path"] == "/healthz" or admits_host(deployment.settings, request.headers):
            response = await call_next(request)
        else:
            remedy = "add it there, or send a bearer token" if deployment.settings.tokens else "add it there"
            response = _refusal(request, 421, f"this host name is not in the `console_hosts` setting; {remedy}")
        response.headers.update(_HEADERS)
        return response

    app.include_router(api)
    for page in (fleet, flagged, runs, incident, run, comparing, releases):
        app.include_router(page.routes, include_in_schema=False, default_response_class=HTMLResponse)
    return app
