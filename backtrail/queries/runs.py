"""Lists runs, and what is known about one."""

from collections.abc import Iterator, Sequence
from typing import Final, Literal, NamedTuple

from pydantic import BaseModel, Field

from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import AMONG, Row, Warehouse, in_batches

LISTED = (
    "tenant", "run_id", "state", "erased", "agent", "release", "release_name", "started", "events", "ending", "verdict",
    "violations",
)  # fmt: skip


class Summary(NamedTuple):
    key: StreamKey
    state: str
    tier: int
    ended_us: int
    subjects: Sequence[str]
    events: int

    @classmethod
    def of(cls, row: Row) -> "Summary":
        key = StreamKey(row["tenant"], row["run_id"])
        return cls(
            key, row["state"], row.get("tier", 3), row.get("ended_us", 0), row.get("subjects", ()), row.get("events", 0)
        )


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


def newest_runs(warehouse: Warehouse, tenant: str | None, limit: int) -> list[Row]:
    sql = f"""SELECT {", ".join(LISTED)} FROM runs WHERE {{tenant:String}} IN ('', tenant)
              ORDER BY started DESC LIMIT {{limit:UInt64}}"""
    return warehouse.query(sql, tenant=tenant or "", limit=limit)


def all_summaries(warehouse: Warehouse, tenant: str | None) -> Iterator[Summary]:
    sql = """SELECT tenant, run_id, state, tier, ended_us, subjects, events FROM run_rows FINAL
             WHERE tenant = {tenant:String} AND run_id > {after:String} AND NOT erased AND position(run_id, ':') = 0
             ORDER BY run_id LIMIT 100000"""
    known = [row["tenant"] for row in warehouse.query("SELECT DISTINCT tenant FROM run_rows")]
    for name in (name for name in known if tenant in (None, name)):
        after = ""
        while rows := warehouse.query(sql, tenant=name, after=after):
            yield from map(Summary.of, rows)
            after = rows[-1]["run_id"]


def count_runs(warehouse: Warehouse) -> int:
    return int(warehouse.query("SELECT count() AS runs FROM runs")[0]["runs"])


def runs_where(warehouse: Warehouse, tenant: str | None, condition: str) -> list[StreamKey]:
    """The runs that meet a user's own condition on the `runs` view, oldest first."""
    sql = f"SELECT tenant, run_id FROM runs WHERE NOT erased AND (\n{condition}\n) ORDER BY started"
    return [StreamKey(**row) for row in warehouse.users_query(sql, tenant)]


def are_sealed(warehouse: Warehouse, run_ids: Sequence[str]) -> bool:
    sql = "SELECT 1 FROM runs WHERE state = 'sealed' AND run_id IN {ids:Array(String)}"
    return len(warehouse.query(sql, ids=run_ids)) >= len(run_ids)


def violations_of(warehouse: Warehouse, run_ids: Sequence[str]) -> list[Row]:
    sql = "SELECT * FROM findings WHERE severity = 'violation' AND run_id IN {ids:Array(String)} ORDER BY code DESC"
    return warehouse.query(sql, ids=run_ids)


def releases_of(warehouse: Warehouse, keys: Sequence[StreamKey]) -> dict[StreamKey, str]:
    sql = f"SELECT tenant, run_id, release FROM run_rows FINAL WHERE {AMONG}"
    rows = (row for parameters in in_batches(keys) for row in warehouse.query(sql, **parameters))
    return {StreamKey(row["tenant"], row["run_id"]): row["release"] for row in rows}


def latest_replays(warehouse: Warehouse, key: StreamKey) -> list[Row]:
    sql = (
        "SELECT * FROM replays WHERE tenant = {tenant:String} AND run_id = {run_id:String} ORDER BY time DESC LIMIT 20"
    )
    return warehouse.query(sql, **key._asdict())


def found_by_audits(warehouse: Warehouse, key: StreamKey) -> list[Row]:
    sql = """SELECT finding_id AS id, event_ids AS events, code, severity, detail, remedy FROM findings
             WHERE tenant = {tenant:String} AND run_id = {run_id:String} AND found_by != 'processor'"""
    return warehouse.query(sql, **key._asdict())
