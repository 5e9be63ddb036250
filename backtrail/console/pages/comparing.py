"""Two runs side by side, and a replay beside its original."""

from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from backtrail.console.dependencies import Purpose, Read, Who
from backtrail.console.rendering import render
from backtrail.forensics.reports.alignment import align
from backtrail.schemas.keys import StreamKey

Picked = Annotated[list[str], Query(default_factory=list, max_length=100)]

routes = APIRouter()


@routes.get("/diff/{tenant}")
def diff_page(who: Who, read: Read, tenant: str, run: Picked, purpose: Purpose = "") -> str:
    if len(run) != 2:
        raise HTTPException(400, f"choose exactly two runs to compare, not {len(run)}")
    keys = [read.resolve_pasted(tenant, typed.strip().removeprefix(f"{tenant}/")) for typed in run]
    with ExitStack() as stack:
        # In one order for everyone, or two readers could each wait for the run that the other holds.
        runs = {key: stack.enter_context(read.for_purpose(purpose).opened(key, payloads=True)) for key in sorted(keys)}
        aligned = align(*(runs[key].graph for key in keys))
    return render("diff", who=who, tab="runs", keys=keys, aligned=aligned)


@routes.get("/diff")
def picked_page(who: Who, read: Read, run: Picked, purpose: Purpose = "") -> str:
    """From the list of runs, where each is TENANT/ID."""
    tenants = {picked.partition("/")[0] for picked in run}
    if len(tenants) > 1:
        raise HTTPException(400, "choose two runs of one tenant to compare")
    return diff_page(who, read, min(tenants, default=""), run, purpose)


@routes.get("/replays/{tenant}/{replay_id}")
def replay_page(who: Who, read: Read, tenant: str, replay_id: str, purpose: Purpose = "") -> str:
    return render("replay", who=who, tab="runs", report=read.for_purpose(purpose).replay(StreamKey(tenant, replay_id)))
