"""The list of releases, and one release beside an earlier one."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

from fastapi import APIRouter, HTTPException

from backtrail.console.access import Principal
from backtrail.console.dependencies import Listed, PageNumber, Read, Typed, Who
from backtrail.console.lists import Lists
from backtrail.console.reader import Reader
from backtrail.console.rendering import Page, render
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.forensics.gating.regressions import changes_between
from backtrail.governance.releases import Stored
from backtrail.queries.overview import latest_gates, releases_never_run
from backtrail.schemas.keys import StreamKind
from backtrail.sinks.clickhouse.warehouse import Row

RELEASES_A_PAGE: Final = 50
_MAX_COMPARABLE: Final = 1000  # the newest releases, among which the one before is looked for
_MAX_LISTED: Final = 20  # gates, and releases that never ran

routes = APIRouter(prefix="/releases")


@routes.get("")
def releases_page(who: Who, read: Read, lists: Listed, page: PageNumber = 1) -> str:
    with lists.warehouse(who) as warehouse:
        start = (page - 1) * RELEASES_A_PAGE
        rows = lists.overview(who, warehouse).by_release(RELEASES_A_PAGE, start)
        never_run = releases_never_run(warehouse, who.tenant, _MAX_LISTED)
        gates = latest_gates(warehouse, who.tenant, "", _MAX_LISTED)
    for row in never_run:
        stored = read.manifest(who, row["tenant"], row["id"])
        row["name"] = stored.manifest.name if stored else ""
    total = rows[0]["releases"] if rows else 0
    shown = Page(rows, page, max(-(-total // RELEASES_A_PAGE), 1), start, total)
    return render("releases", who=who, tab="releases", page=shown, never_run=never_run, gates=gates)


def _whole_id(who: Principal, read: Reader, tenant: str, typed: str) -> str:
    """An imported run's release has only a name, which stays as it was typed."""
    with suppress(HTTPException):
        return read.resolve(who, tenant, typed, StreamKind.RELEASE).names[-1]
    return typed


def _one_before(rows: Sequence[Row], own: Row | None, stored: Stored | None) -> Row | None:
    """Of the same agent. A release that never ran follows the latest of its name."""
    if own is None:
        return next((row for row in rows if stored and row["name"] == stored.manifest.name), None)
    return next((row for row in rows[rows.index(own) + 1 :] if set(row["agents"]) & set(own["agents"])), None)


def _in_production(
    who: Principal, lists: Lists, tenant: str, release: str, against: str, stored: Stored | None
) -> dict[str, Any]:
    own_tenant = who._replace(tenant=tenant)
    with lists.warehouse(who) as warehouse:
        rows = [row for row in lists.overview(own_tenant, warehouse).by_release(_MAX_COMPARABLE) if row["release"]]
        own = next((row for row in rows if row["release"] == release), None)
        earlier = against or (_one_before(rows, own, stored) or {}).get("release", "")
        before, after = (lists.overview(who, warehouse, of_release=f"{tenant}/{each}") for each in (earlier, release))
        totals = after.total()
        changes = changes_between(before.total(), totals, [before.scores(), after.scores()]) if earlier else ()
        return {
            "totals": totals,
            "name": own["name"] if own else "",
            "earlier": earlier,
            "others": [row for row in rows if row is not own],
            "changes": list(changes),
            "findings": after.findings(),
            "gates": latest_gates(warehouse, tenant, release, _MAX_LISTED),
        }


@routes.get("/{tenant}/{typed:path}")
def release_page(who: Who, read: Read, lists: Listed, tenant: str, typed: str, against: Typed = "") -> str:
    release, against = (each and _whole_id(who, read, tenant, each) for each in (typed, against))
    stored = read.manifest(who, tenant, release)
    try:
        production, outage = _in_production(who, lists, tenant, release, against, stored), ""
    except (ServiceError, MissingExtraError) as error:
        if stored is None:
            raise
        production, outage = {"earlier": against, "name": ""}, str(error)
    if stored is None and not production["totals"]["runs"]:
        raise HTTPException(404, "nothing has that id")
    earlier = read.manifest(who, tenant, production["earlier"]) if production["earlier"] else None
    return render(
        "release",
        who=who,
        tab="releases",
        tenant=tenant,
        release=release,
        manifest=stored and stored.manifest,
        promotions=read.release(who, tenant, release)[1] if stored else [],
        differences=earlier.manifest.changes(stored.manifest) if stored and earlier else None,
        outage=outage,
        **production,
    )
