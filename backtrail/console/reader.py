"""What the console reads. Every method takes the asker, so that no route can forget the tenant or the access log."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException

from backtrail.console.access import Principal
from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError
from backtrail.evidence.verification import Verification
from backtrail.governance.releases import Stored, load_release, promotions
from backtrail.queries.quality import fleet_report
from backtrail.queries.runs import RunFilter, found_by_audits, latest_replays, search_runs
from backtrail.replay.plan import Report
from backtrail.schemas.bodies import Replay
from backtrail.schemas.keys import KEEPING, StreamKey, StreamKind
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse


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

    def runs(self, who: Principal, wanted: RunFilter) -> tuple[list[Row], str]:
        with self._warehouse(who) as warehouse:
            return search_runs(warehouse, who.tenant, wanted)

    def run(self, who: Principal, key: StreamKey, *, payloads: bool, purpose: str = "") -> Verification:
        who.require("payloads" if payloads else "metadata")
        who.require_tenant(key.tenant)
        if not key.is_valid:
            raise HTTPException(404, "nothing has that id")
        with self._turn:
            self._deployment.catch_up()
            try:
                verified = self._deployment.reader.verify(key)
            except EvidenceMissingError:
                raise HTTPException(
                    404, "nothing has that id; a run that is still open shows once it is archived"
                ) from None
        if payloads:
            subject = StreamKey(key.tenant, key.subject) if KEEPING[key.kind].goes_with_its_run else key
            self._deployment.journal.log_access([subject], "read", purpose or "the console", who.name)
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
