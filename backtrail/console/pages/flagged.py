"""Runs that an evaluator flagged or that raised, in groups, and the review of a group one run after another."""

from typing import Final, NamedTuple

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from backtrail.console.dependencies import Days, Read, Typed, Who
from backtrail.console.rendering import address, render
from backtrail.reading.browsing import Browsing
from backtrail.reading.lists import REVIEW
from backtrail.reading.results import Row
from backtrail.schemas.keys import StreamKey

MAX_REVIEWED: Final = 5000  # the newest runs of a group
_MAX_GROUPS: Final = 100

routes = APIRouter()


class Review(NamedTuple):
    """Where one run stands in its group."""

    group: str
    number: int  # 0 if the run is not in the group
    total: int
    left: int  # runs that nobody has reviewed
    previous: str  # this and the next are addresses
    following: str
    score: str = REVIEW


def _address_of(run: Row, group: str, days: int) -> str:
    return address("runs", run["tenant"], run["run_id"], review=group, days=days)


def _queue(read: Browsing, group: str, days: int) -> list[Row]:
    with read.figures() as figures:
        return figures.overview(showing=group, since=f"{days}d" if days else "").to_review(REVIEW, MAX_REVIEWED)


def review_of(read: Browsing, key: StreamKey, group: str, days: int) -> Review:
    runs = _queue(read, group, days)
    number = next((at for at, run in enumerate(runs, 1) if (run["tenant"], run["run_id"]) == key), 0)
    return Review(
        group=group,
        number=number,
        total=len(runs),
        left=sum(not run["is_reviewed"] for run in runs),
        previous=_address_of(runs[number - 2], group, days) if number > 1 else "",
        following=_address_of(runs[number], group, days) if number < len(runs) else "",
    )


@routes.get("/flagged")
def flagged_page(who: Who, read: Read, days: Days = 0) -> str:
    since = f"{days}d" if days else ""
    with read.figures() as figures:
        runs = figures.overview(since=since)
        groups = {"flags": runs.flags(REVIEW, _MAX_GROUPS), "errors": runs.errors(REVIEW, _MAX_GROUPS)}
    return render("flagged", who=who, tab="flagged", days=days, since=since, **groups)


@routes.get("/flagged/review")
def start_a_review(read: Read, group: Typed, days: Days = 0) -> Response:
    """At the newest run that nobody has reviewed."""
    runs = _queue(read, group, days)
    first = next((run for run in runs if not run["is_reviewed"]), runs[0] if runs else None)
    return RedirectResponse(_address_of(first, group, days) if first else address("flagged", days=days), 303)
