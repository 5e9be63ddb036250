"""What the console reads across runs. Every method takes the asker, and keeps to the asker's tenant."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from pydantic import ConfigDict, Field, field_validator

from backtrail.console.access import Principal
from backtrail.console.reader import finder_for
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.forensics.scores import NOTE
from backtrail.forensics.search.finder import Finder, key_of
from backtrail.queries.conditions import matching_anything
from backtrail.queries.filters import RunFilter, Selection, cursor_of
from backtrail.queries.moments import read_period
from backtrail.queries.overview import Overview
from backtrail.queries.quality import fleet_report
from backtrail.queries.runs import find_runs, scores_by_run
from backtrail.queries.traits import conditions_of
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

RUNS_A_PAGE: Final = 50
MAX_WORD_HITS: Final = 200  # each has to be read
_TERM: Final = re.compile(r'["“]([^"”]*)["”]|(\S+)')


class Listing(RunFilter):
    model_config = ConfigDict(defer_build=False)  # FastAPI needs it built

    purpose: str = Field("", max_length=200, description="Why, for the access log")

    @field_validator("state", mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return given.strip().lower() if isinstance(given, str) else given


class Wanted(Listing):
    """The filters of the Runs page. Those that it adds are for the links on other pages, and are no promise."""

    having: str = ""
    severity: str = ""
    missing: str = ""
    of_release: str = ""
    replayed_since: str = ""


class Found(NamedTuple):
    runs: list[Row]
    total: int
    cursor: str  # of the next page
    has_unread: bool  # more runs hold the words than were read


class Lists:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    @contextmanager
    def warehouse(self, who: Principal) -> Iterator[Warehouse]:
        who.require("metadata")
        self._deployment.catch_up()
        with self._deployment.warehouse() as warehouse:
            yield warehouse

    def selection(self, who: Principal, wanted: Wanted) -> Selection:
        since = read_period(wanted.replayed_since, datetime.now(UTC)).first.timestamp() if wanted.replayed_since else 0
        selection = finder_for(self._deployment, who).selection(wanted)
        also = conditions_of(
            trait=wanted.having,
            code=selection.code,
            severity=wanted.severity,
            missing=wanted.missing,
            release=wanted.of_release,
            replayed_us=int(since * 1e6),
        )
        return selection._replace(also=list(also))

    def overview(self, who: Principal, warehouse: Warehouse, **filters: Any) -> Overview:
        return Overview(warehouse, self.selection(who, Wanted(**filters)))

    def report(self, who: Principal, days: int) -> dict[str, Any]:
        with self.warehouse(who) as warehouse:
            return fleet_report(warehouse, who.tenant, days)

    def _page(self, who: Principal, finder: Finder, rows: list[Row]) -> tuple[list[Row], str]:
        page, cursor = rows[:RUNS_A_PAGE], cursor_of(rows[RUNS_A_PAGE - 1]) if rows[RUNS_A_PAGE:] else ""
        return finder.with_tasks(page) if who.may_read_payloads else page, cursor

    def runs(self, who: Principal, wanted: Listing) -> tuple[list[Row], str]:
        """A page, and the cursor of the next."""
        finder = finder_for(self._deployment, who, wanted.purpose)
        with self.warehouse(who) as warehouse:
            rows = find_runs(warehouse, finder.selection(wanted), RUNS_A_PAGE + 1)
        return self._page(who, finder, rows)

    def search(self, who: Principal, terms: Sequence[str], wanted: Listing, limit: int = RUNS_A_PAGE) -> list[Row]:
        who.require("payloads")
        self._deployment.catch_up()
        return finder_for(self._deployment, who, wanted.purpose).search(terms, wanted, limit)

    def find(self, who: Principal, wanted: Wanted) -> Found:
        """As `runs`, but `q` may be anything that the asker knows about a run."""
        who.require("metadata")
        finder, text = finder_for(self._deployment, who, wanted.purpose), wanted.q
        filters = wanted.model_copy(update={"q": "", "before": ""})
        selection, hits, prints = self.selection(who, filters), list[Row](), list[str]()
        terms = [phrase or word for phrase, word in _TERM.findall(text) if re.search(r"[^\W_]", phrase or word)]
        if terms and who.may_read_payloads:
            hits = self.search(who, terms, filters, MAX_WORD_HITS + 1)
        if text:
            with suppress(InputError):  # with no fingerprint key, only the other meanings can be tried
                prints = finder.prints_of(text)
            anything = matching_anything(text, prints, list(map(key_of, hits[:MAX_WORD_HITS])))
            selection = selection._replace(also=[*selection.also, anything])
        paged = selection._replace(wanted=filters.model_copy(update={"before": wanted.before}))
        with self.warehouse(who) as warehouse:
            rows, count = find_runs(warehouse, paged, RUNS_A_PAGE + 1), Overview(warehouse, selection).count()
            scores = scores_by_run(warehouse, list(map(key_of, rows)))
        places = {key_of(hit): hit for hit in hits}
        for row in rows:
            row["hit"] = places.get(key_of(row))
            row["scores"] = {name: mean for name, mean in scores[key_of(row)].items() if name != NOTE}
        page, cursor = self._page(who, finder, rows)
        return Found(page, count, cursor, has_unread=len(hits) > MAX_WORD_HITS)

    def turns(self, who: Principal, tenant: str, session: str) -> list[StreamKey]:
        who.require("metadata")
        self._deployment.catch_up()
        return finder_for(self._deployment, who, tenant=tenant).turns(session)
