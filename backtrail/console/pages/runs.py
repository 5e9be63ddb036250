"""The list of runs, and a session as one conversation."""

from datetime import datetime
from typing import Annotated, Any, Final

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from markupsafe import Markup

from backtrail.console.dependencies import PageNumber, Purpose, Read, Typed, Who
from backtrail.console.rendering import page_of, render
from backtrail.console.views import RunViews
from backtrail.errors import InputError
from backtrail.forensics.reports.conversation import Entry, Narrator
from backtrail.queries.traits import TRAITS
from backtrail.reading.lists import Wanted
from backtrail.schemas.bodies import RETURNED, Body, Outcome, Task

TURNS_A_PAGE: Final = 20
ROWS_A_TURN: Final = 100

routes = APIRouter()


def _with_duration(row: dict[str, Any]) -> dict[str, Any]:
    started, ended = (datetime.fromisoformat(row[name]) for name in ("started", "ended"))
    is_timed = row["state"] == "sealed" and started.year > 1970 and ended > started
    return row | {"seconds": (ended - started).total_seconds() if is_timed else None}


def _as_a_turn(entries: list[Entry]) -> list[Entry]:
    """A turn's task and outcome wrap its messages, so they are left to the run's page, unless nothing else is said."""
    is_asked = any(turn.role == "user" for entry in entries for turn in entry.heard)
    is_answered = any(part.kind == "text" for entry in entries for part in entry.said)

    def repeats(body: Body) -> bool:
        return (isinstance(body, Task) and is_asked) or (
            isinstance(body, Outcome) and body.ending == RETURNED and is_answered
        )

    return [entry._replace(is_a_repeat=entry.is_a_repeat or repeats(entry.item.event.body)) for entry in entries]


@routes.get("/runs")
def runs_page(who: Who, read: Read, wanted: Annotated[Wanted, Query()]) -> Response:
    """A filter that cannot be read is answered beside the form, so that nothing has to be typed again."""
    asked = {name: value for name, value in wanted.model_dump(exclude={"before"}).items() if any(value)}
    given = {"who": who, "tab": "runs", "wanted": wanted, "asked": asked, "traits": TRAITS}
    try:
        found = read.for_purpose(wanted.purpose).find(wanted)
    except InputError as error:
        return HTMLResponse(render("runs", found=None, refusal=str(error), **given), 400)
    return HTMLResponse(render("runs", found=found._replace(runs=list(map(_with_duration, found.runs))), **given))


class Exporting(Wanted):
    format: str = "csv"
    sessions: bool = False


@routes.get("/export")
def export_runs(read: Read, wanted: Annotated[Exporting, Query()]) -> Response:
    dataset = read.for_purpose(wanted.purpose).export_found(wanted, wanted.format, sessions=wanted.sessions)
    name = "chats.jsonl" if wanted.format == "chat" else f"runs.{wanted.format}"
    saved_as = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(iter(dataset), media_type="application/octet-stream", headers=saved_as)


@routes.get("/sessions/{tenant}")
def session_page(who: Who, read: Read, tenant: str, name: Typed, page: PageNumber = 1, purpose: Purpose = "") -> str:
    keys, narrator, turns = read.within(tenant).turns(name), Narrator(), []
    shown = page_of(keys, page, TURNS_A_PAGE)
    first = max(shown.start - 1, 0)  # the turn before the page is read to know what has been said
    for number, key in enumerate(keys[first : shown.start + TURNS_A_PAGE], first + 1):
        with read.for_purpose(purpose).opened(key, payloads=who.may_read_payloads) as run:
            views = RunViews(run, has_payloads=who.may_read_payloads, purpose=purpose, linked=read.linked(run.graph))
            rows = run.outline[: ROWS_A_TURN if number > shown.start else 0]
            entries = views.told(rows, narrator=narrator)
            views.told([], before=run.outline[len(rows) :], narrator=narrator)
            if number > shown.start:
                told = {"entries": _as_a_turn(entries), "scores": read.for_purpose(purpose).scores(key)}
                turns.append(Markup(render("turn", views=views, number=number, **told)))
    with read.within(tenant).figures() as figures:
        total = figures.overview(session=name).total()
    given = {"tenant": tenant, "name": name, "page": shown, "turns": turns, "total": total, "purpose": purpose}
    return render("session", who=who, tab="runs", **given)
