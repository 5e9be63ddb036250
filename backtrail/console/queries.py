"""What the console reads. Every method takes the asker, so that no route can forget the tenant or the access log."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final, Literal

from fastapi import HTTPException
from pydantic import BaseModel, Field

from backtrail.console.access import Principal
from backtrail.deployment.base import LISTED, Deployment
from backtrail.errors import EvidenceMissingError
from backtrail.governance.quality import fleet_report
from backtrail.governance.releases import Stored, load_release, promotions
from backtrail.replay.plan import Report
from backtrail.schemas.bodies import Replay
from backtrail.schemas.keys import RunKey
from backtrail.sinks.warehouse import Row, Warehouse
from backtrail.stream_processors.verification import Verification

RUNS_A_PAGE: Final = 50


class RunFilter(BaseModel):
    q: str = Field("", max_length=200, description="The start of a run id or trace id, or part of an agent's name")
    state: Literal["", "open", "sealed", "abandoned"] = ""
    release: str = Field("", max_length=300)
    code: str = Field("", max_length=100, description="A finding's code, or `violation` for any violation")
    before: str = Field("", pattern=r"^(-?\d{1,18}\.\S{1,128})?$", description="The `next` of the page before")


def search_runs(warehouse: Warehouse, tenant: str | None, wanted: RunFilter) -> tuple[list[Row], str]:
    """A page of runs, and the cursor of the next. The page is picked on a few narrow columns, and then read."""
    started, _, run_id = wanted.before.partition(".")
    conditions = {
        "tenant = {tenant:String}": tenant,
        "(startsWith(run_id, {q:String}) OR trace_id = {q:String} OR positionCaseInsensitive(agent, {q:String}))": wanted.q,
        "state = {state:String}": wanted.state,
        "(startsWith(release, {release:String}) OR release_name = {release:String})": wanted.release,
        """(has(findings.code, {code:String}) OR has(findings.severity, {code:String}) OR (tenant, run_id) IN (
            SELECT tenant, run_id FROM _audits WHERE has(codes, {code:String}) OR has(severities, {code:String})))""": wanted.code,
        "(started_us, run_id) < ({started:Int64}, {run_id:String})": wanted.before,
    }
    where = " AND ".join(["position(run_id, ':') = 0", *(sql for sql, given in conditions.items() if given)])
    values = wanted.model_dump() | {
        "tenant": tenant or "",
        "q": wanted.q.strip(),
        "started": int(started or 0),
        "run_id": run_id,
    }
    sql = f"SELECT tenant, run_id, started_us FROM run_rows FINAL WHERE {where} ORDER BY started_us DESC, run_id DESC LIMIT {RUNS_A_PAGE + 1}"
    found = warehouse.query(sql, **values)
    page = found[:RUNS_A_PAGE]
    sql = f"SELECT {', '.join(LISTED)}, codes FROM runs WHERE run_id IN {{ids:Array(String)}}"
    rows = {(row["tenant"], row["run_id"]): row for row in warehouse.query(sql, ids=[row["run_id"] for row in page])}
    cursor = f"{page[-1]['started_us']}.{page[-1]['run_id']}" if found[RUNS_A_PAGE:] else ""
    return [rows[key] for row in page if (key := (row["tenant"], row["run_id"])) in rows], cursor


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

    def run(self, who: Principal, key: RunKey, *, payloads: bool, purpose: str = "") -> Verification:
        who.require("payloads" if payloads else "metadata")
        who.require_tenant(key.tenant)
        if not key.is_valid:
            raise HTTPException(404, "nothing has that id")
        with self._turn:
            self._deployment.catch_up()
            try:
                verified = self._deployment.verify(key)
            except EvidenceMissingError:
                raise HTTPException(
                    404, "nothing has that id; a run that is still open shows once it is archived"
                ) from None
        if payloads:
            subject = RunKey(key.tenant, key.run_id.split(":")[1]) if key.run_id.startswith("replay:") else key
            self._deployment.log_access([subject], "read", purpose or "the console", who.name)
        return verified

    def around(self, who: Principal, key: RunKey) -> tuple[list[Row], list[Row]]:
        """A run's replays, and what audits have found about it."""
        who.require_tenant(key.tenant)
        own = "tenant = {tenant:String} AND run_id = {run_id:String}"
        with self._warehouse(who) as warehouse:
            replays = warehouse.query(f"SELECT * FROM replays WHERE {own} ORDER BY time DESC LIMIT 20", **key._asdict())
            sql = f"SELECT finding_id AS id, event_ids AS events, code, severity, detail, remedy FROM findings WHERE {own}"
            return replays, warehouse.query(f"{sql} AND found_by != 'processor'", **key._asdict())

    def replay(self, who: Principal, key: RunKey, purpose: str) -> Report:
        graph = self.run(who, key, payloads=True, purpose=purpose).graph
        stored = next((graph.payloads.get(event, "report") for event in graph.of(Replay)), None)
        if stored is None:
            raise HTTPException(404, "that replay's report is not kept")
        return Report.model_validate_json(stored)

    def release(self, who: Principal, tenant: str, release: str) -> tuple[Stored, list[dict[str, Any]]]:
        who.require("metadata")
        who.require_tenant(tenant)
        key, payloads = RunKey(tenant, f"release:{release}"), "payloads" in who.roles
        with self._turn:
            self._deployment.catch_up()
            stored = load_release(self._deployment, tenant, release) if key.is_valid else None
            if stored is None:
                raise HTTPException(404, "nothing has that id")
            promoted = promotions(self._deployment, stored, payloads=payloads)
        if payloads and promoted:
            self._deployment.log_access([key], "read", "the console", who.name)
        return stored, promoted
