"""Who was harmed by the fault at one step, and what a gate found."""

from typing import Annotated, Final, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse

from backtrail.console.dependencies import PageNumber, Purpose, Read, Typed, Who
from backtrail.console.rendering import page_of, render
from backtrail.forensics.causes.harm_rules import counts_of
from backtrail.forensics.investigation.complaint import Complaint, diagnose_stored, fault_at, fault_of
from backtrail.forensics.investigation.harm import effects_to_undo, exposed_runs
from backtrail.reading.service import no_match
from backtrail.schemas.keys import StreamKey

RUNS_A_PAGE: Final = 100

routes = APIRouter()


@routes.get("/runs/{tenant}/{run_id}/harmed")
def harmed_page(
    who: Who,
    read: Read,
    tenant: str,
    run_id: str,
    step: Typed = "",
    value: Typed = "",
    good: Typed = "",
    suspect: Annotated[int, Query(ge=0, le=100)] = 0,
    page: PageNumber = 1,
    form: Literal["page", "csv"] = "page",
    purpose: Purpose = "",
) -> Response:
    """With `suspect`, the fault is that one of the run's diagnosis, counted from 1. Otherwise it is at `step`."""
    key, read, diagnosis = read.resolve_pasted(tenant, run_id), read.for_purpose(purpose), None
    with read.opened(key, payloads=True) as run:
        finder, history = read.finder(tenant), read.history(run)
        complaint = Complaint(*(each.strip() or None for each in (step, value, good)))
        if suspect:
            diagnosis = diagnose_stored(finder, history, run.verified.findings, complaint)
            exposure = fault_of(diagnosis, suspect - 1)
        else:
            exposure = fault_at(finder, history, step, complaint.value)
        runs = exposed_runs(finder, exposure, run.graph)
    if form == "csv":
        saved_as = {"Content-Disposition": 'attachment; filename="side-effects-to-undo.csv"'}
        return Response(effects_to_undo(runs).encode("utf-8", "replace"), media_type="text/csv", headers=saved_as)
    shown, asked = (
        page_of(runs, page, RUNS_A_PAGE),
        {"step": step, "value": value, "good": good, "suspect": suspect, "purpose": purpose},
    )
    counts = counts_of(run["harmed"] for run in runs)
    given = {"key": key, "asked": asked, "fault": exposure.title, "page": shown, "counts": counts}
    cause = diagnosis and diagnosis.suspects[suspect - 1]
    return HTMLResponse(render("harmed", who=who, tab="runs", diagnosis=diagnosis, cause=cause, **given))


@routes.get("/gates/{tenant}/{record_id}")
def gate_page(who: Who, read: Read, tenant: str, record_id: str, page: PageNumber = 1, purpose: Purpose = "") -> str:
    gate = read.gate(StreamKey(tenant, record_id))
    shown = page_of(gate.run_ids, page, RUNS_A_PAGE)
    compared = read.for_purpose(purpose).gate_rows(gate.key, shown.items)
    return render("gate", who=who, tab="releases", gate=gate, page=shown, compared=compared, purpose=purpose)


@routes.get("/gates/{tenant}/{record_id}/{run_id}")
def conversations_page(who: Who, read: Read, tenant: str, record_id: str, run_id: str, purpose: Purpose = "") -> str:
    gate = read.gate(StreamKey(tenant, record_id))
    if (run_ids := next((turns for turns in gate.sessions if run_id in turns), None)) is None:
        raise no_match()
    turns = read.for_purpose(purpose).gate_rows(gate.key, run_ids)
    return render("conversations", who=who, tab="releases", gate=gate, turns=turns, purpose=purpose)
