"""The routes. Those under /api and /v1 are a promise; the pages are for people."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException as StarletteError

from backtrail import __version__
from backtrail.console import intake, pages
from backtrail.console.access import Principal, admits_host, authenticate
from backtrail.console.reader import Reader
from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError
from backtrail.forensics.alignment import align
from backtrail.forensics.scores import ScoreModel
from backtrail.forensics.summary import RunDetail, describe_run
from backtrail.queries.filters import RunFilter
from backtrail.replay.plan import Report
from backtrail.schemas.keys import StreamKey

_HEADERS = {
    "Content-Security-Policy": f"{pages.POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_STATUS_OF_EXIT = {2: 400, 3: 404, 4: 503}


def _principal(request: Request) -> Principal:
    deployment = request.app.state.deployment
    return authenticate(deployment.settings, request.headers.get("authorization", ""), deployment.settings.own_actor)


def _reader(request: Request) -> Reader:
    reader: Reader = request.app.state.reader
    return reader


Who = Annotated[Principal, Depends(_principal)]
Read = Annotated[Reader, Depends(_reader)]
Days = Annotated[int, Query(ge=0, le=36_500, description="Only the last so many days; 0 is all")]
Purpose = Annotated[str, Query(max_length=200, description="Why, for the access log")]
_MAX_SCORE_BYTES = 1024**2


class Listing(RunFilter):
    model_config = ConfigDict(defer_build=False)  # FastAPI needs it built

    purpose: str = Field("", max_length=200, description="Why, for the access log")


class Searching(Listing):
    words: list[str] = Field(description="A word or a phrase; repeat it for runs that hold several")


class NewScore(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    value: float | bool
    comment: str = ""
    step: int | str | None = Field(None, description="A step's number, or the id of one of its events")


Wanted = Annotated[Listing, Query()]

api = APIRouter()
site = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)


@api.get("/api/report")
def get_report(who: Who, read: Read, days: Days = 0) -> dict[str, Any]:
    """Replay quality, as `backtrail report --json` gives it."""
    return read.fleet(who, days)


@api.get("/api/runs")
def list_runs(who: Who, read: Read, wanted: Wanted) -> dict[str, Any]:
    """A page of runs, newest first, and the cursor of the next."""
    runs, cursor = read.runs(who, wanted, wanted.purpose)
    return {"runs": runs, "next": cursor or None}


@api.get("/api/search")
def search_runs(who: Who, read: Read, wanted: Annotated[Searching, Query()]) -> list[dict[str, Any]]:
    """The newest 50 runs that hold all the words, each with a place. Needs the role `payloads`."""
    return read.search(who, wanted.words, wanted, wanted.purpose)


@api.get("/api/runs/{tenant}/{run_id}/scores")
def list_scores(who: Who, read: Read, tenant: str, run_id: str, purpose: Purpose = "") -> list[ScoreModel]:
    """The scores that count. Their comments need the role `payloads`."""
    return read.scores(who, StreamKey(tenant, run_id), purpose)


@api.post(
    "/api/runs/{tenant}/{run_id}/scores",
    status_code=201,
    openapi_extra={"requestBody": {"content": {"application/json": {"schema": NewScore.model_json_schema()}}}},
)
async def post_score(request: Request, who: Who, read: Read, tenant: str, run_id: str) -> dict[str, Any]:
    """Adds a score, whose author is the token's name. Needs the role `scores`."""
    who.require("scores")
    # A page of another site can post a form here, but not JSON.
    if intake.media_type(request) != "application/json":
        raise HTTPException(415, "the content type must be application/json")
    try:
        score = NewScore.model_validate_json(await intake.read_bounded(request, _MAX_SCORE_BYTES))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    key, spool = StreamKey(tenant, run_id), request.app.state.intake.spool
    return await run_in_threadpool(partial(read.add_score, who, key, spool, **score.model_dump()))


@api.get("/api/runs/{tenant}/{run_id}")
def get_run(
    who: Who,
    read: Read,
    tenant: str,
    run_id: str,
    start: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> RunDetail:
    """A verified run with its findings, and a page of its events and edges. No payloads."""
    return describe_run(read.run(who, StreamKey(tenant, run_id), payloads=False), start, limit)


@api.get("/api/runs/{tenant}/{run_id}/events/{event_id}/{name}", response_class=Response)
def get_payload(
    who: Who, read: Read, tenant: str, run_id: str, event_id: str, name: str, purpose: Purpose = ""
) -> Response:
    """One payload's exact bytes. Needs the role `payloads`."""
    graph = read.run(who, StreamKey(tenant, run_id), payloads=True, purpose=purpose).graph
    data = graph.payloads.get(graph.by_id[event_id], name) if event_id in graph.by_id else None
    if data is None:
        raise HTTPException(404, "that payload is not kept")
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": "attachment"})


@api.get("/api/replays/{tenant}/{replay_id}")
def get_replay(who: Who, read: Read, tenant: str, replay_id: str, purpose: Purpose = "") -> Report:
    """A stored replay's report. Needs the role `payloads`."""
    return read.replay(who, StreamKey(tenant, replay_id), purpose)


@api.get("/api/releases/{tenant}/{release_id}")
def get_release(who: Who, read: Read, tenant: str, release_id: str) -> dict[str, Any]:
    """A release's manifest and its promotions."""
    release, promotions = read.release(who, tenant, release_id)
    return {
        "release": release.id,
        "tenant": tenant,
        "manifest": release.manifest.model_dump(),
        "promotions": promotions,
    }


@api.post("/v1/traces", response_class=Response)
async def export_traces(request: Request, who: Who) -> Response:
    """OTLP traces, as protobuf or JSON, gzipped or not. Needs the role `ingest`."""
    who.require("ingest")
    own: intake.Intake = request.app.state.intake
    with own.room_for(request.headers.get("content-length", "")):
        body, tenant = await intake.read_body(request), who.tenant or request.app.state.deployment.settings.own_tenant
        encoding = request.headers.get("content-encoding", "")
        return await run_in_threadpool(own.receive, tenant, body, intake.media_type(request), encoding)


@api.get("/healthz")
def get_health() -> dict[str, bool]:
    return {"ok": True}


@site.get("/")
def fleet_page(who: Who, read: Read, days: Days = 0) -> str:
    return pages.render("fleet", days=days, **read.fleet(who, days))


@site.get("/runs")
def runs_page(who: Who, read: Read, wanted: Wanted) -> str:
    runs, cursor = read.runs(who, wanted, wanted.purpose)
    following = cursor and urlencode(wanted.model_dump(exclude_defaults=True) | {"before": cursor}, doseq=True)
    return pages.render("runs", runs=runs, wanted=wanted, following=following)


@site.get("/runs/{tenant}/{run_id}")
def run_page(
    who: Who, read: Read, tenant: str, run_id: str, page: Annotated[int, Query(ge=1)] = 1, purpose: Purpose = ""
) -> str:
    key, payloads = StreamKey(tenant, run_id), "payloads" in who.roles
    verified = read.run(who, key, payloads=payloads, purpose=purpose)
    try:
        replays, audited = read.around(who, key)
    except BacktrailError:  # the evidence can be read while ClickHouse is down
        return pages.run_page(verified, payloads=payloads, page=page, replays=None)
    return pages.run_page(verified, payloads=payloads, page=page, replays=replays, audited=audited)


@site.get("/runs/{tenant}/{run_id}/events/{event_id}")
def event_page(who: Who, read: Read, tenant: str, run_id: str, event_id: str, purpose: Purpose = "") -> str:
    verified = read.run(who, StreamKey(tenant, run_id), payloads="payloads" in who.roles, purpose=purpose)
    if event_id not in verified.graph.by_id:
        raise HTTPException(404, "the run has no such event")
    return pages.event_page(verified, verified.graph.by_id[event_id], payloads="payloads" in who.roles)


@site.get("/replays/{tenant}/{replay_id}")
def replay_page(who: Who, read: Read, tenant: str, replay_id: str, purpose: Purpose = "") -> str:
    return pages.render("replay", report=read.replay(who, StreamKey(tenant, replay_id), purpose))


@site.get("/diff/{tenant}")
def diff_page(who: Who, read: Read, tenant: str, run: Annotated[list[str], Query()] = []) -> str:  # noqa: B006
    if len(run) != 2:
        raise HTTPException(400, "choose exactly two runs of one tenant to compare")
    left, right = (read.run(who, StreamKey(tenant, run_id.strip()), payloads=True) for run_id in run)
    return pages.render(
        "diff",
        tenant=tenant,
        ids=[left.graph.key.run_id, right.graph.key.run_id],
        aligned=align(left.graph, right.graph),
    )


@site.get("/releases/{tenant}/{release_id}")
def release_page(who: Who, read: Read, tenant: str, release_id: str) -> str:
    release, promotions = read.release(who, tenant, release_id)
    return pages.render("release", release=release, promotions=promotions)


def _refusal(request: Request, status: int, message: str, headers: Any = None) -> Response:
    if request.url.path == "/v1/traces" and intake.media_type(request) == intake.PROTOBUF:
        return Response(intake.status_message(message), status, headers, intake.PROTOBUF)
    if request.url.path.startswith(("/api/", "/v1/")):
        return JSONResponse({"message": message.encode("utf-8", "replace").decode()}, status, headers)
    return HTMLResponse(pages.render("error", status=status, message=message), status, headers)


def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, StarletteError):
        return _refusal(request, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        return _refusal(
            request, 400, "; ".join(f"{(e['loc'] or ['the body'])[-1]}: {e['msg']}" for e in error.errors())
        )
    return _refusal(request, _STATUS_OF_EXIT[getattr(error, "exit_status", 2)], str(error))


def make_app(deployment: Deployment) -> FastAPI:
    # The interactive documentation would load its script from a CDN.
    app = FastAPI(title="Backtrail", version=__version__, docs_url=None, redoc_url=None)
    app.state.deployment, app.state.reader, app.state.intake = deployment, Reader(deployment), intake.Intake(deployment)
    for kind in (StarletteError, RequestValidationError, BacktrailError):
        app.add_exception_handler(kind, _on_error)

    @app.middleware("http")
    async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        if request.scope["path"] == "/healthz" or admits_host(deployment.settings, request.headers.get("host", "")):
            response = await call_next(request)
        else:
            response = JSONResponse({"message": "this host name is not in the `console_hosts` setting"}, 421)
        response.headers.update(_HEADERS)
        return response

    app.include_router(api)
    app.include_router(site)
    return app
