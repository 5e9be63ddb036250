"""The list of releases, and one release beside an earlier one."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

from fastapi import APIRouter, HTTPException

from backtrail.console.dependencies import PageNumber, Read, Typed, Who
from backtrail.console.rendering import Page, render
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.forensics.gating.regressions import changes_between
from backtrail.reading.browsing import Browsing
from backtrail.reading.results import NoMatchError, Row, StoredRelease
from backtrail.reading.service import no_match
from backtrail.schemas.keys import StreamKind

RELEASES_A_PAGE: Final = 50
_MAX_COMPARABLE: Final = 1000  # the newest releases, among which the one before is looked for
_MAX_LISTED: Final = 20  # gates, and releases that never ran

routes = APIRouter(prefix="/releases")


@routes.get("")
def releases_page(who: Who, read: Read, page: PageNumber = 1) -> str:
    with read.figures() as figures:
        start = (page - 1) * RELEASES_A_PAGE
        rows = figures.overview().by_release(RELEASES_A_PAGE, start)
        never_run = figures.releases_never_run(_MAX_LISTED)
        gates = figures.latest_gates(_MAX_LISTED)
    for row in never_run:
        stored = read.release(row["tenant"], row["id"])
        row["name"] = stored.manifest.name if stored else ""
    total = rows[0]["releases"] if rows else 0
    shown = Page(rows, page, max(-(-total // RELEASES_A_PAGE), 1), start, total)
    return render("releases", who=who, tab="releases", page=shown, never_run=never_run, gates=gates)


def _whole_id(read: Browsing, tenant: str, typed: str) -> str:
    """An imported run's release has only a name, which stays as it was typed."""
    with suppress(NoMatchError):
        return read.resolve_pasted(tenant, typed, StreamKind.RELEASE).names[-1]
    return typed


def _one_before(rows: Sequence[Row], own: Row | None, stored: StoredRelease | None) -> Row | None:
    """The same agent's previous release. For a release that never ran, it is the latest release with the same name."""
    if own is None:
        return next((row for row in rows if stored and row["name"] == stored.manifest.name), None)
    return next((row for row in rows[rows.index(own) + 1 :] if set(row["agents"]) & set(own["agents"])), None)


def _in_production(
    read: Browsing, tenant: str, release: str, against: str, stored: StoredRelease | None
) -> dict[str, Any]:
    with read.within(tenant).figures() as figures:
        rows = [row for row in figures.overview().by_release(_MAX_COMPARABLE) if row["release"]]
        own = next((row for row in rows if row["release"] == release), None)
        earlier = against or (_one_before(rows, own, stored) or {}).get("release", "")
        before, after = (figures.overview(of_release=f"{tenant}/{each}") for each in (earlier, release))
        totals = after.total()
        changes = changes_between(before.total(), totals, [before.scores(), after.scores()]) if earlier else ()
        return {
            "totals": totals,
            "name": own["name"] if own else "",
            "earlier": earlier,
            "others": [row for row in rows if row is not own],
            "changes": list(changes),
            "findings": after.findings(),
            "gates": figures.latest_gates(_MAX_LISTED, release),
        }


@routes.get("/{tenant}/{typed:path}")
def release_page(who: Who, read: Read, tenant: str, typed: str, against: Typed = "") -> str:
    release, against = (each and _whole_id(read, tenant, each) for each in (typed, against))
    stored = read.release(tenant, release)
    try:
        production, outage = _in_production(read, tenant, release, against, stored), ""
    except (ServiceError, MissingExtraError) as error:
        if stored is None:
            raise
        production, outage = {"earlier": against, "name": ""}, str(error)
    if stored is None and not production["totals"]["runs"]:
        raise no_match()
    earlier = read.release(tenant, production["earlier"]) if production["earlier"] else None
    earlier_row: Row = next(
        (row for row in production.get("others", ()) if row["release"] == production["earlier"]), {}
    )
    if against and not (earlier or earlier_row or outage or against == release):
        raise HTTPException(404, f"there is no release {against} to compare with")
    words = None
    with suppress(ServiceError):
        words = read.changed_words(earlier, stored) if stored and earlier and who.may_read_payloads else None
    return render(
        "release",
        words=words,
        earlier_name=earlier.manifest.name if earlier else earlier_row.get("name", ""),
        who=who,
        tab="releases",
        tenant=tenant,
        release=release,
        manifest=stored and stored.manifest,
        promotions=read.promotions(stored) if stored else [],
        differences=earlier.manifest.changes(stored.manifest) if stored and earlier else None,
        outage=outage,
        **production,
    )
