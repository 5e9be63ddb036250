"""Lists runs, and what is known about one."""

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from backtrail.queries.conditions import where_of
from backtrail.queries.filters import Selection
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import AMONG, Row, Warehouse, in_batches

LISTED: Final = (
    "tenant", "run_id", "state", "erased", "agent", "release", "release_name", "started", "events", "ending", "verdict",
    "violations", "codes", "session", "labels", "cost_usd", "ended", "caller_run", "caller_step",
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


def find_runs(warehouse: Warehouse, selection: Selection, limit: int) -> list[Row]:
    """The `LISTED` columns, newest first. The runs are picked on a few narrow columns, and then read."""
    where, values = where_of(selection)
    sql = (
        f"SELECT tenant, run_id FROM run_rows FINAL WHERE {where} ORDER BY started_us DESC, run_id DESC LIMIT {limit:d}"
    )
    keys = [StreamKey(**row) for row in warehouse.query(sql, **values)]
    sql = f"SELECT {', '.join(LISTED)} FROM runs WHERE {AMONG}"
    read = (row for batch in in_batches(keys) for row in warehouse.query(sql, **batch))
    rows = {StreamKey(row["tenant"], row["run_id"]): row for row in read}
    return [rows[key] for key in keys if key in rows]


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


def count_lacking(warehouse: Warehouse) -> int:
    sql = "SELECT count() AS runs FROM run_rows FINAL WHERE has(findings.code, 'RUN_DELETED') AND position(run_id, ':') = 0"
    return int(warehouse.query(sql)[0]["runs"])


def erased_streams(warehouse: Warehouse) -> list[StreamKey]:
    return [StreamKey(**row) for row in warehouse.query("SELECT DISTINCT tenant, run_id FROM erased_rows")]


def runs_where(warehouse: Warehouse, tenant: str | None, condition: str) -> list[StreamKey]:
    """The runs that meet a user's own condition on the `runs` view, oldest first."""
    sql = f"SELECT tenant, run_id FROM runs WHERE NOT erased AND (\n{condition}\n) ORDER BY started"
    return [StreamKey(**row) for row in warehouse.users_query(sql, tenant)]


def page_where(warehouse: Warehouse, tenant: str | None, condition: str, after: Row | None, limit: int) -> list[Row]:
    """As `runs_where`, a page at a time, with each run's session and labels."""
    place = "toUnixTimestamp64Micro(started), tenant, run_id"
    # Neither a tenant nor a run's id can hold a quote.
    later = f"({place}) > ({after['at']:d}, '{after['tenant']}', '{after['run_id']}')" if after else "true"
    sql = f"""SELECT tenant, run_id, session, labels, toUnixTimestamp64Micro(started) AS at FROM runs
              WHERE NOT erased AND {later} AND (\n{condition}\n) ORDER BY {place} LIMIT {limit:d}"""
    return warehouse.users_query(sql, tenant)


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


def found_by_audits(warehouse: Warehouse, key: StreamKey) -> list[Row]:
    sql = """SELECT finding_id AS id, event_ids AS events, code, severity, detail, remedy FROM findings
             WHERE tenant = {tenant:String} AND run_id = {run_id:String} AND found_by != 'processor'"""
    return warehouse.query(sql, **key._asdict())


def mean_of(column: str) -> str:
    """SQL for a mean that cannot overflow, as `avg` does on scores near the largest float. Powers of two scale exactly."""
    scaled = f"{column} / materialize(exp2(64))"  # ClickHouse would move a plain constant out of the sum
    return f"greatest(min({column}), least(max({column}), avg({scaled}) * exp2(64)))"


def scores_by_run(warehouse: Warehouse, keys: Sequence[StreamKey]) -> dict[StreamKey, dict[str, tuple[float, float]]]:
    """The lowest and the highest of each name, over authors and steps, since a filter tests each value."""
    sql = f"""SELECT tenant, run_id, name, min(value) AS low, max(value) AS high
              FROM scores WHERE {AMONG} GROUP BY ALL ORDER BY name"""
    found: dict[StreamKey, dict[str, tuple[float, float]]] = {key: {} for key in keys}
    for row in (row for batch in in_batches(keys) for row in warehouse.query(sql, **batch)):
        found[StreamKey(row["tenant"], row["run_id"])][row["name"]] = row["low"], row["high"]
    return found


def latest_scores(warehouse: Warehouse, tenant: str | None, limit: int) -> list[StreamKey]:
    """The records of those that people gave, and of those that an evaluator flagged."""
    sql = f"""SELECT tenant, record_id AS run_id FROM _records
              WHERE kind = 'SCORE' AND {{tenant:String}} IN ('', tenant)
                AND (JSONExtractString(body, 'version') = '' OR JSONExtractBool(body, 'flagged'))
              ORDER BY time DESC LIMIT {limit:d}"""
    return [StreamKey(**row) for row in warehouse.query(sql, tenant=tenant or "")]
