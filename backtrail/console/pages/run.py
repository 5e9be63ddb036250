"""A run's page: its views, the panel that opens one step, and the form that scores it."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Final
from urllib.parse import parse_qsl

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import BaseModel, ConfigDict, Field

from backtrail.console import intake
from backtrail.console.access import require_own_page
from backtrail.console.api import MAX_SCORE_BYTES
from backtrail.console.dependencies import Read, Who
from backtrail.console.pages.flagged import review_of
from backtrail.console.rendering import address, page_of, render
from backtrail.console.views import RunViews, View
from backtrail.errors import BacktrailError, EvidenceMissingError, InputError
from backtrail.forensics.investigation.complaint import Complaint, diagnose_stored
from backtrail.forensics.scores import NOTE
from backtrail.reading.asker import Asker
from backtrail.reading.browsing import Browsing
from backtrail.reading.opened_runs import OpenedRun
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event

ROWS_A_PAGE: Final = 200

routes = APIRouter(prefix="/runs/{tenant}/{run_id}")


class Place(BaseModel):
    """All that an address can say about where its reader is in a run."""

    model_config = ConfigDict(str_strip_whitespace=True, str_max_length=1000)

    view: View = "conversation"
    page: int = Field(default=0, ge=0, le=10**7)  # 0: the page that holds the step
    step: str = ""  # a step's number, or an event's id
    value: str = ""
    good: str = ""  # the score of the runs to compare with
    trace: bool = False  # follow the step's values even though the run is large
    review: str = ""  # the group of flagged runs that is being gone through
    days: int = Field(default=0, ge=0, le=36_500)  # and how far back that group goes
    purpose: str = Field(default="", max_length=200)


At = Annotated[Place, Query()]


def _selected(run: OpenedRun, reference: str) -> Event[Body] | None:
    if reference.isdecimal() and 0 < int(reference[:12]) <= len(run.steps):
        return run.steps[int(reference) - 1].start
    if reference and reference not in run.graph.by_id:
        raise HTTPException(404, f"the run has no step or event {reference}; it has {len(run.steps):,} steps")
    return run.graph.by_id.get(reference)


def _rows(run: OpenedRun, view: View) -> tuple[Sequence[Any], Sequence[Event[Body]]]:
    """What a view lists, and the event of each row."""
    if view in ("lineage", "effects"):
        events = run.drawn if view == "lineage" else run.effects
        return events, events
    rows: Sequence[Any] = run.timeline.spans if view == "timeline" else run.outline
    return rows, [row.event for row in rows]


def _position(views: RunViews, events: Sequence[Event[Body]], selected: Event[Body] | None) -> int | None:
    ids = {event.id for event in views.events_of(selected)} if selected else ()
    return next((at for at, event in enumerate(events) if event.id in ids), None) if ids else None


def _panel(read: Browsing, views: RunViews, place: Place) -> dict[str, Any]:
    run, selected = views.run, _selected(views.run, place.step)
    if selected is None:
        return {"selected": None}
    events = _rows(run, place.view)[1]
    at = _position(views, events, selected)
    its_page = (at or 0) // ROWS_A_PAGE + 1
    if at is None:
        events = run.graph.events
        at = _position(views, events, selected) or 0
    own = {event.id for event in views.events_of(selected)}
    origins, refusal = None, ""
    has_values = selected.id in run.step_of or selected is run.graph.outcome
    if has_values and views.has_payloads and (place.trace or not run.is_large):
        try:
            origins = views.origins(read.history(run), selected)
        except EvidenceMissingError as error:
            refusal = str(error)
    return {
        "selected": views.first_of(selected),
        "its_page": its_page,
        "previous": events[at - 1] if at else None,
        "following": next((event for event in events[at + 1 : at + 3] if event.id not in own), None),
        "has_values": has_values,
        "origins": origins,
        "origins_refusal": refusal,
    }


def _diagnosis(read: Browsing, run: OpenedRun, place: Place) -> dict[str, Any]:
    if not read.asker.may_read_payloads:
        return {"diagnosis": None, "complaint": Complaint(), "refusal": "a diagnosis needs the role payloads"}
    selected = _selected(run, place.step)
    try:
        step = run.step_of.get(selected.id) if selected else None
        complaint = Complaint(step and str(step.number), place.value or None, place.good or None)
        diagnosis = diagnose_stored(read.finder(run.key.tenant), read.history(run), run.verified.findings, complaint)
    except BacktrailError as error:
        return {"diagnosis": None, "complaint": Complaint(), "refusal": str(error)}
    return {"diagnosis": diagnosis, "complaint": complaint, "refusal": ""}


def _kept(place: Place) -> dict[str, object]:
    """What every link within the run carries, so that a review goes on."""
    return {"review": place.review, "days": place.days}


def _progress(run: OpenedRun) -> str:
    return f"{run.verified.state} {len(run.graph.events)}"


@routes.get("")
def run_page(who: Who, read: Read, tenant: str, run_id: str, place: At) -> Response:
    return _page(read, tenant, run_id, place)


def _page(read: Browsing, tenant: str, run_id: str, place: Place, mistake: str = "") -> Response:
    """A mistake in one of the page's forms is answered on the page."""
    who, read, status = read.asker, read.for_purpose(place.purpose), 400 if mistake else 200
    key, has_payloads = read.resolve_pasted(tenant, run_id), who.may_read_payloads
    with read.opened(key, payloads=has_payloads) as run:
        try:
            _selected(run, place.step)
        except HTTPException as error:
            place, mistake, status = place.model_copy(update={"step": ""}), error.detail, error.status_code
        views = partial(RunViews, run, has_payloads=has_payloads, view=place.view, purpose=place.purpose)
        rows, events = _rows(run, place.view)
        at = _position(views(), events, _selected(run, place.step)) or 0
        page = page_of(rows, place.page or at // ROWS_A_PAGE + 1, ROWS_A_PAGE)
        audited = read.audits(key) if page.number == 1 else []
        shown = views(audited=audited or (), linked=read.linked(run.graph), review=_kept(place))
        html = render(
            "run",
            mistake=mistake,
            who=who,
            tab="runs",
            views=shown,
            place=place,
            page=page,
            progress=_progress(run),
            review=review_of(read, key, place.review, place.days) if place.review else None,
            is_clickhouse_down=audited is None,
            may_score="scores" in who.roles,
            scores=read.scores(key),
            replays=read.replays(key) if place.view == "replay" else (),
            **_panel(read, shown, place),
            **(_diagnosis(read, run, place) if place.view == "diagnosis" else {}),
        )
    return HTMLResponse(html, status)


@routes.get("/events/{event_id}")
def event_page(who: Who, read: Read, tenant: str, run_id: str, event_id: str, place: At) -> Response:
    return run_page(who, read, tenant, run_id, place.model_copy(update={"step": event_id}))


@routes.get("/panel")
def panel(who: Who, read: Read, tenant: str, run_id: str, place: At) -> str:
    """The script puts this into the run's page."""
    read = read.for_purpose(place.purpose)
    key, has_payloads = read.resolve_pasted(tenant, run_id), who.may_read_payloads
    with read.opened(key, payloads=has_payloads) as run:
        views = RunViews(
            run,
            has_payloads=has_payloads,
            view=place.view,
            purpose=place.purpose,
            linked=read.linked(run.graph),
            review=_kept(place),
        )
        given = _panel(read, views, place)
        return render("panel", views=views, place=place, may_score="scores" in who.roles, **given)


@routes.get("/progress")
def progress(read: Read, tenant: str, run_id: str) -> str:
    """Changes when an open run does. It reads no payload, so watching a run does not fill the access log."""
    with read.opened(read.resolve_pasted(tenant, run_id), payloads=False) as run:
        return _progress(run)


async def _form_of(request: Request, who: Asker) -> dict[str, str]:
    require_own_page(request.headers)
    who.require("scores")
    fields = parse_qsl((await intake.read_bounded(request, MAX_SCORE_BYTES)).decode("utf-8", "replace"))
    return {name: value.strip() for name, value in fields}


def _score_in(form: dict[str, str]) -> dict[str, Any]:
    name, value, comment, step = (form.get(field, "") for field in ("name", "value", "comment", "step"))
    if bool(name) != bool(value) or not (name or comment):
        raise InputError("give a score's name and its value, or only a comment to leave a note")
    try:
        return {"name": name or NOTE, "value": float(value or 0), "comment": comment, "step": step or None}
    except ValueError:
        raise InputError(f"a score's value is a number, and {value!r} is not") from None


@routes.post("/scores/withdraw")
async def withdraw_form(request: Request, who: Who, read: Read, tenant: str, run_id: str) -> Response:
    form = await _form_of(request, who)
    key = await run_in_threadpool(read.resolve_pasted, tenant, run_id)
    named = {field: form.get(field, "") for field in ("name", "author", "time")}
    await run_in_threadpool(partial(read.withdraw_score, key, request.app.state.intake.spool, **named))
    return RedirectResponse(f"{address('runs', *key)}#scores", 303)


@routes.post("/scores")
async def score_form(request: Request, who: Who, read: Read, tenant: str, run_id: str) -> Response:
    """With neither a name nor a value, the comment is a note."""
    form = await _form_of(request, who)
    key, step = await run_in_threadpool(read.resolve_pasted, tenant, run_id), form.get("step", "")
    try:
        await run_in_threadpool(
            partial(read.add_score_and_wait, key, request.app.state.intake.spool, **_score_in(form))
        )
    except InputError as error:
        return await run_in_threadpool(_page, read, tenant, run_id, Place(), str(error))
    if group := form.get("review"):
        days = int(form["days"][:5]) if form.get("days", "").isdecimal() else 0
        review = await run_in_threadpool(review_of, read, key, group[:300], min(days, 36_500))
        return RedirectResponse(review.following or address("flagged", days=days), 303)
    return RedirectResponse(f"{address('runs', *key, step=step, purpose=form.get('purpose'))}#scores", 303)
