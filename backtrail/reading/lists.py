"""The Runs page's search box, and the figures of many runs. Each keeps to the tenant of the `Finder` that it is given."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from pydantic import ConfigDict, Field, field_validator

from backtrail.errors import InputError
from backtrail.forensics.scores import NOTE
from backtrail.forensics.search.finder import MAX_COMMENTS_READ, Finder, key_of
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
_MAX_TERMS_TRIED: Final = 4
_ROWS_A_QUERY: Final = 5000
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

    tenant: str = ""
    having: str = ""
    severity: str = ""
    missing: str = ""
    of_release: str = ""
    replayed_since: str = ""
    showing: str = ""


class Found(NamedTuple):
    runs: list[Row]
    total: Row  # how many runs there are, and their cost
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


def _terms_in(text: str) -> list[str]:
    return [phrase or word for phrase, word in _TERM.findall(text) if re.search(r"[^\W_]", phrase or word)]


def _holders_of_words(finder: Finder, terms: Sequence[str], filters: Wanted) -> tuple[list[Row], list[str]]:
    """The search's hits, and its caveats."""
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


def _as_filters(finder: Finder, terms: Sequence[str], filters: Wanted) -> tuple[list[str], Wanted]:
    """Among several terms, one that names an agent, a session or a subject is taken for that filter."""
    words = list(terms)
    for term in terms[:_MAX_TERMS_TRIED]:
        for name in (name for name in ("agent", "session", "subject") if len(words) > 1 and not getattr(filters, name)):
            with suppress(InputError):  # subjects cannot be searched without the fingerprint key
                if finder.runs(narrower := filters.model_copy(update={name: term.strip("<>")}), 1):
                    words.remove(term)
                    filters = narrower
                    break
    return words, filters


def _holders(finder: Finder, text: str, filters: Wanted) -> tuple[list[Row], list[str]]:
    """In payloads, then with some of the terms as filters, and in the comments of scores."""
    terms = _terms_in(text)
    hits, caveats = _holders_of_words(finder, terms, filters)
    words, narrower = _as_filters(finder, terms, filters)
    more, its_caveats = _holders_of_words(finder, words, narrower) if narrower is not filters else ([], [])
    commented, has_older = finder.in_comments(terms) if terms else ([], False)
    if has_older and not (hits or more or commented):
        caveats.append(f"Only the comments of the latest {MAX_COMMENTS_READ} scores were searched.")
    return [*commented, *more, *hits], list(dict.fromkeys([*caveats, *its_caveats]))


def _found_by(finder: Finder, wanted: Wanted, *, in_words: bool) -> tuple[Selection, list[Row], list[str]]:
    """With the hits of its words, and its caveats."""
    filters, text = wanted.model_copy(update={"q": "", "before": ""}), wanted.q
    selection = _selection(finder, filters)
    hits, caveats = _holders(finder, text, filters) if in_words else ([], [])
    if text:
        try:
            prints = finder.prints_of(text.strip("<>"))
        except InputError as error:
            prints, caveats = [], [*caveats, f"Subjects were not searched: {error}."]
        selection = selection._replace(also=[*selection.also, matching_anything(text, prints, list(map(key_of, hits)))])
    return selection, hits, caveats


def find_anything(finder: Finder, wanted: Wanted, *, in_words: bool) -> Found:
    """A page of runs, and one more if there is another page. With `in_words`, `q` is also looked for in payloads."""
    selection, hits, caveats = _found_by(finder, wanted, in_words=in_words)
    paged = selection._replace(wanted=selection.wanted.model_copy(update={"before": wanted.before}))
    with finder.deployment.warehouse() as warehouse:
        rows, total = find_runs(warehouse, paged, RUNS_A_PAGE + 1), Overview(warehouse, selection).count_and_cost()
        scores = scores_by_run(warehouse, list(map(key_of, rows)))
    places = {key_of(hit): hit for hit in hits}
    for row in rows:
        row["hit"] = places.get(key_of(row))
        row["scores"] = {name: span for name, span in scores[key_of(row)].items() if name != NOTE}
    return Found(rows, total, caveats)


def every_found(finder: Finder, wanted: Wanted) -> Iterator[Row]:
    """All the runs that `find_anything` would page through."""
    selection = _found_by(finder, wanted, in_words=True)[0]
    while True:
        with finder.deployment.warehouse() as warehouse:
            rows = find_runs(warehouse, selection, _ROWS_A_QUERY)
        yield from rows
        if len(rows) < _ROWS_A_QUERY:
            return
        selection = selection.after(rows[-1])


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
