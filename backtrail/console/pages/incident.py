"""Who was harmed by the fault at one step, and what a gate found."""

from typing import Final, Literal

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from backtrail.console.dependencies import PageNumber, Purpose, Read, Typed, Who
from backtrail.console.rendering import page_of, render
from backtrail.evidence.steps import step_named
from backtrail.forensics.causes.exposure import exposure_at
from backtrail.forensics.causes.harm_rules import counts_of
from backtrail.forensics.investigation.harm import effects_to_undo, exposed_runs
from backtrail.schemas.keys import StreamKey

RUNS_A_PAGE: Final = 100

routes = APIRouter()


@routes.get("/runs/{tenant}/{run_id}/harmed")
def harmed_page(
    who: Who,
    read: Read,
    tenant: str,
    run_id: str,
    step: Typed,
    value: Typed = "",
    page: PageNumber = 1,
    form: Literal["page", "csv"] = "page",
    purpose: Purpose = "",
) -> Response:
    key = read.resolve_pasted(tenant, run_id)
    with read.for_purpose(purpose).opened(key, payloads=True) as run:
        exposure = exposure_at(
            read.for_purpose(purpose).history(run), step_named(run.graph, step), value.strip() or None
        )
        runs = exposed_runs(read.for_purpose(purpose).finder(tenant), exposure, run.graph)
    if form == "csv":
        saved_as = {"Content-Disposition": 'attachment; filename="side-effects-to-undo.csv"'}
        return Response(effects_to_undo(runs).encode("utf-8", "replace"), media_type="text/csv", headers=saved_as)
    shown, asked = page_of(runs, page, RUNS_A_PAGE), {"step": step, "value": value, "purpose": purpose}
    counts = counts_of(run["harmed"] for run in runs)
    given = {"key": key, "asked": asked, "fault": exposure.title, "page": shown, "counts": counts}
    return HTMLResponse(render("harmed", who=who, tab="runs", **given))


@routes.get("/gates/{tenant}/{record_id}")
def gate_page(who: Who, read: Read, tenant: str, record_id: str, page: PageNumber = 1, purpose: Purpose = "") -> str:
    gate = read.gate(StreamKey(tenant, record_id))
    shown = page_of(gate.run_ids, page, RUNS_A_PAGE)
    compared = read.for_purpose(purpose).gate_rows(gate.key, shown.items)
    return render("gate", who=who, tab="releases", gate=gate, page=shown, compared=compared, purpose=purpose)
