"""The Runs page's search box, and the figures of many runs. Each keeps to the tenant of the `Finder` that it is given."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from pydantic import ConfigDict, Field, field_validator

from backtrail.errors import InputError
from backtrail.forensics.scores import NOTE
from backtrail.forensics.search.finder import Finder, key_of
from backtrail.queries.alerts import firing_alerts
from backtrail.queries.conditions import matching_anything
from backtrail.queries.filters import RunFilter, Selection
from backtrail.queries.moments import read_period
from backtrail.queries.overview import Overview, latest_gates, releases_never_run
from backtrail.queries.quality import fleet_report
from backtrail.queries.runs import find_runs, scores_by_run
from backtrail.queries.showing import condition_showing
from backtrail.queries.traits import conditions_of
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

RUNS_A_PAGE: Final = 50
REVIEW: Final = "review"  # the score that a person gives a flagged run: 1 if it is good, and 0 if it is bad
MAX_WORD_HITS: Final = 200  # each hit's run is read from the store
_TERM: Final = re.compile(r'["“]([^"”]*)["”]|(\S+)')


class Listing(RunFilter):
    model_config = ConfigDict(defer_build=False)  # FastAPI needs it built

    purpose: str = Field("", max_length=200, description="Why, for the access log")

    @field_validator("state", mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return given.strip().lower() if isinstance(given, str) else given


class Wanted(Listing):
    """The filters of the Runs page. Those added here serve the links on other pages, and may change in any release."""

    having: str = ""
    severity: str = ""
    missing: str = ""
    of_release: str = ""
    replayed_since: str = ""
    showing: str = ""


class Found(NamedTuple):
    runs: list[Row]
    total: int
    caveats: Sequence[str]  # a sentence for each part of the runs that was not looked at
    cursor: str = ""  # of the next page


def _selection(finder: Finder, wanted: Wanted) -> Selection:
    since = read_period(wanted.replayed_since, datetime.now(UTC)).first.timestamp() if wanted.replayed_since else 0
    selection = finder.selection(wanted)
    also = conditions_of(
        trait=wanted.having,
        code=selection.code,
        severity=wanted.severity,
        missing=wanted.missing,
        release=wanted.of_release,
        replayed_us=int(since * 1e6),
    )
    return selection._replace(also=[*also, *([condition_showing(wanted.showing)] if wanted.showing else [])])


def _holders_of_words(finder: Finder, text: str, filters: Wanted) -> tuple[list[Row], list[str]]:
    """The search's hits, and its caveats."""
    terms = [phrase or word for phrase, word in _TERM.findall(text) if re.search(r"[^\W_]", phrase or word)]
    if not terms:
        return [], []
    searched = finder.search(terms, filters, MAX_WORD_HITS + 1)
    caveats = [searched.caveat] if searched.caveat else []
    if len(searched.hits) > MAX_WORD_HITS:
        narrowing = "a filter will narrow them"
        caveats.append(
            f"More runs hold these words. Only the newest {MAX_WORD_HITS} were read and counted; {narrowing}."
        )
    return searched.hits[:MAX_WORD_HITS], caveats


def find_anything(finder: Finder, wanted: Wanted, *, in_words: bool) -> Found:
    """A page of runs, and one more if there is another page. With `in_words`, `q` is also looked for in payloads."""
    filters, text = wanted.model_copy(update={"q": "", "before": ""}), wanted.q
    selection = _selection(finder, filters)
    hits, caveats = _holders_of_words(finder, text, filters) if in_words else ([], [])
    if text:
        try:
            prints = finder.prints_of(text)
        except InputError as error:
            prints, caveats = [], [*caveats, f"Subjects were not searched: {error}."]
        selection = selection._replace(also=[*selection.also, matching_anything(text, prints, list(map(key_of, hits)))])
    paged = selection._replace(wanted=filters.model_copy(update={"before": wanted.before}))
    with finder.deployment.warehouse() as warehouse:
        rows, count = find_runs(warehouse, paged, RUNS_A_PAGE + 1), Overview(warehouse, selection).count()
        scores = scores_by_run(warehouse, list(map(key_of, rows)))
    places = {key_of(hit): hit for hit in hits}
    for row in rows:
        row["hit"] = places.get(key_of(row))
        row["scores"] = {name: mean for name, mean in scores[key_of(row)].items() if name != NOTE}
    return Found(rows, count, caveats)


class Figures:
    """Counts and rates from ClickHouse. None of them is a payload."""

    def __init__(self, warehouse: Warehouse, finder: Finder) -> None:
        self._warehouse, self._finder = warehouse, finder

    def overview(self, **filters: Any) -> Overview:
        """Of the runs that these filters of `Wanted` leave."""
        return Overview(self._warehouse, _selection(self._finder, Wanted(**filters)))

    def report(self, days: int) -> dict[str, Any]:
        return fleet_report(self._warehouse, self._finder.tenant, days)

    def firing(self, limit: int) -> list[Row]:
        return firing_alerts(self._warehouse, self._finder.tenant, limit)

    def releases_never_run(self, limit: int) -> list[Row]:
        return releases_never_run(self._warehouse, self._finder.tenant, limit)

    def latest_gates(self, limit: int, release: str = "") -> list[Row]:
        return latest_gates(self._warehouse, self._finder.tenant, release, limit)
