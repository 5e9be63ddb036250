"""The routes under /api and /v1. They are part of the public surface, so later releases keep them."""

from functools import partial
from typing import Annotated, Any, Final

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from backtrail.console import intake
from backtrail.console.dependencies import Days, Purpose, Read, Who
from backtrail.forensics.reports.event_models import RunDetail, describe_run
from backtrail.forensics.scores import ScoreModel
from backtrail.reading.lists import RUNS_A_PAGE, Listing
from backtrail.reading.service import no_match
from backtrail.replay.plan import Report
from backtrail.schemas.keys import StreamKey

MAX_SCORE_BYTES: Final = 2 * 1024**2


class Searching(Listing):
    words: list[str] = Field(description="A word or a phrase; repeat it for runs that hold several")


class NewScore(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    value: float | bool
    comment: str = ""
    step: int | str | None = Field(None, description="A step's number, or the id of one of its events")


api = APIRouter()


@api.get("/api/report")
def get_report(read: Read, days: Days = 0) -> dict[str, Any]:
    """Replay quality, as `backtrail report --json` gives it."""
    return read.report(days)


@api.get("/api/runs")
def list_runs(read: Read, wanted: Annotated[Listing, Query()]) -> dict[str, Any]:
    """A page of runs, newest first, and the cursor of the next."""
    runs, cursor = read.for_purpose(wanted.purpose).page_of_runs(wanted)
    return {"runs": runs, "next": cursor or None}


@api.get("/api/search")
def search_runs(read: Read, response: Response, wanted: Annotated[Searching, Query()]) -> list[dict[str, Any]]:
    """The newest 50 runs that hold all the words, each with a place. Needs the role `payloads`.

    The header `Backtrail-Not-Searched` counts, up to 101, the runs that could not be searched in full.
    """
    searched = read.for_purpose(wanted.purpose).search(wanted.words, wanted, RUNS_A_PAGE)
    response.headers["Backtrail-Not-Searched"] = str(len(searched.unsearched))
    return searched.hits


@api.get("/api/runs/{tenant}/{run_id}/scores")
def list_scores(read: Read, tenant: str, run_id: str, purpose: Purpose = "") -> list[ScoreModel]:
    """The scores that count. Their comments need the role `payloads`."""
    with read.opened(StreamKey(tenant, run_id), payloads=False) as run:  # which refuses a run that does not exist
        return read.for_purpose(purpose).scores(run.key)


@api.post(
    "/api/runs/{tenant}/{run_id}/scores",
    status_code=201,
    openapi_extra={"requestBody": {"content": {"application/json": {"schema": NewScore.model_json_schema()}}}},
)
async def post_score(request: Request, read: Read, tenant: str, run_id: str) -> dict[str, Any]:
    """Adds a score, whose author is the token's name. Needs the role `scores`."""
    read.asker.require("scores")
    # A page of another site can post a form here, but not JSON.
    if intake.media_type(request) != "application/json":
        raise HTTPException(415, "the content type must be application/json")
    try:
        score = NewScore.model_validate_json(await intake.read_bounded(request, MAX_SCORE_BYTES))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    key, spool = StreamKey(tenant, run_id), request.app.state.intake.spool
    return await run_in_threadpool(partial(read.add_score, key, spool, **score.model_dump()))


@api.get("/api/runs/{tenant}/{run_id}")
def get_run(
    read: Read,
    tenant: str,
    run_id: str,
    start: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> RunDetail:
    """A verified run with its findings, and a page of its events and edges. No payloads. The start of its id will do."""
    with read.opened(read.resolve_pasted(tenant, run_id), payloads=False) as run:
        return describe_run(run.verified, start, limit)


@api.get("/api/runs/{tenant}/{run_id}/events/{event_id}/{name}", response_class=Response)
def get_payload(read: Read, tenant: str, run_id: str, event_id: str, name: str, purpose: Purpose = "") -> Response:
    """One payload's exact bytes. Needs the role `payloads`."""
    with read.for_purpose(purpose).opened(StreamKey(tenant, run_id), payloads=True) as run:
        data = run.graph.payloads.get(run.graph.by_id[event_id], name) if event_id in run.graph.by_id else None
    if data is None:
        raise HTTPException(404, "that payload is not kept")
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": "attachment"})


@api.get("/api/replays/{tenant}/{replay_id}")
def get_replay(read: Read, tenant: str, replay_id: str, purpose: Purpose = "") -> Report:
    """A stored replay's report. Needs the role `payloads`."""
    return read.for_purpose(purpose).replay(StreamKey(tenant, replay_id))


@api.get("/api/releases/{tenant}/{release_id}")
def get_release(read: Read, tenant: str, release_id: str) -> dict[str, Any]:
    """A release's manifest and its promotions."""
    if (release := read.release(tenant, release_id)) is None:
        raise no_match()
    return {
        "release": release.id,
        "tenant": tenant,
        "manifest": release.manifest.model_dump(),
        "promotions": read.promotions(release),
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
