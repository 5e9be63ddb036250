"""What the console reads. Every method takes the asker, so that no route can forget the tenant or the access log."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

from fastapi import HTTPException

from backtrail.console.access import Principal
from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError
from backtrail.evidence.verification import Verification
from backtrail.forensics.finding import Finder
from backtrail.forensics.scores import ScoreModel, add_score, scores_of
from backtrail.governance.releases import Stored, load_release, promotions
from backtrail.producers.log.spool import Spool
from backtrail.queries.filters import RunFilter, cursor_of
from backtrail.queries.quality import fleet_report
from backtrail.queries.runs import find_runs, found_by_audits, latest_replays
from backtrail.replay.plan import Report
from backtrail.schemas.bodies import Replay
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

RUNS_A_PAGE: Final = 50


class Reader:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._turn = threading.RLock()  # the Kafka reader and chDB each serve one caller at a time

    @contextmanager
    def _warehouse(self, who: Principal) -> Iterator[Warehouse]:
        who.require("metadata")
        with self._turn:
            self._deployment.catch_up()
            with self._deployment.warehouse() as warehouse:
                yield warehouse

    def fleet(self, who: Principal, days: int) -> dict[str, Any]:
        with self._warehouse(who) as warehouse:
            return fleet_report(warehouse, who.tenant, days)

    def _finder(self, who: Principal, purpose: str) -> Finder:
        return Finder(self._deployment, who.tenant, actor=who.name, purpose=purpose or "the console")

    def runs(self, who: Principal, wanted: RunFilter, purpose: str = "") -> tuple[list[Row], str]:
        """A page, and the cursor of the next."""
        finder = self._finder(who, purpose)
        with self._warehouse(who) as warehouse:
            rows = find_runs(warehouse, finder.selection(wanted), RUNS_A_PAGE + 1)
        page, cursor = rows[:RUNS_A_PAGE], cursor_of(rows[RUNS_A_PAGE - 1]) if rows[RUNS_A_PAGE:] else ""
        return finder.with_tasks(page) if "payloads" in who.roles else page, cursor

    def search(self, who: Principal, terms: Sequence[str], wanted: RunFilter, purpose: str) -> list[Row]:
        who.require("payloads")
        with self._turn:
            self._deployment.catch_up()
            return self._finder(who, purpose).search(terms, wanted, RUNS_A_PAGE)

    def scores(self, who: Principal, key: StreamKey, purpose: str) -> list[ScoreModel]:
        may_read_comments = "payloads" in who.roles
        self.run(who, key, payloads=may_read_comments, purpose=purpose)
        return scores_of(self._deployment, key, with_comments=may_read_comments)

    def add_score(self, who: Principal, key: StreamKey, spool: Spool, **score: Any) -> dict[str, Any]:
        who.require("scores")
        who.require_tenant(key.tenant)
        if key.is_record or not key.is_valid:
            raise HTTPException(404, "nothing has that id")
        with self._turn:
            self._deployment.catch_up()
            return add_score(self._deployment, key, author=who.name, spool=spool, **score)

    def run(self, who: Principal, key: StreamKey, *, payloads: bool, purpose: str = "") -> Verification:
        who.require("payloads" if payloads else "metadata")
        who.require_tenant(key.tenant)
        if not key.is_valid:
            raise HTTPException(404, "nothing has that id")
        with self._turn:
            self._deployment.catch_up()
            try:
                verified = self._deployment.reader.verify(key, so_far=True)
            except EvidenceMissingError:
                raise HTTPException(404, "nothing has that id") from None
        if payloads:
            self._deployment.journal.log_access([key.owning_run or key], "read", purpose or "the console", who.name)
        return verified

    def around(self, who: Principal, key: StreamKey) -> tuple[list[Row], list[Row]]:
        """A run's replays, and what audits have found about it."""
        who.require_tenant(key.tenant)
        with self._warehouse(who) as warehouse:
            return latest_replays(warehouse, key), found_by_audits(warehouse, key)

    def replay(self, who: Principal, key: StreamKey, purpose: str) -> Report:
        graph = self.run(who, key, payloads=True, purpose=purpose).graph
        stored = next((graph.payloads.get(event, "report") for event in graph.of(Replay)), None)
        if stored is None:
            raise HTTPException(404, "that replay's report is not kept")
        return Report.model_validate_json(stored)

    def release(self, who: Principal, tenant: str, release: str) -> tuple[Stored, list[dict[str, Any]]]:
        who.require("metadata")
        who.require_tenant(tenant)
        key, payloads = StreamKey.of(tenant, StreamKind.RELEASE, release), "payloads" in who.roles
        with self._turn:
            self._deployment.catch_up()
            stored = load_release(self._deployment, tenant, release) if key.is_valid else None
            if stored is None:
                raise HTTPException(404, "nothing has that id")
            promoted = promotions(self._deployment, stored, payloads=payloads)
        if payloads and promoted:
            self._deployment.journal.log_access([key], "read", "the console", who.name)
        return stored, promoted
