"""What evaluators need from ClickHouse: which runs to score, their sessions, and the scores so far."""

from collections.abc import Collection, Iterable, Sequence
from typing import Final, NamedTuple

from backtrail.queries.filters import ScoreTest
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.unscored import FAILURES
from backtrail.sinks.clickhouse.warehouse import AMONG, Row, Warehouse, in_batches

EVALUATOR: Final = "evaluator"  # the author of every evaluator's scores
_SESSIONS_A_QUERY: Final = 200
_ENDED_RUNS: Final = """
    SELECT tenant, run_id, events, session, started_us, called_by, mapKeys(links) AS sent FROM run_rows FINAL
    WHERE state != 'open' AND NOT erased AND position(run_id, ':') = 0"""

# The views of scores gather every record before they filter by time, which is too slow to do each minute.
_WRITTEN_SINCE: Final = f"""
    SELECT tenant, name, time_us, body, JSONExtractString(body, 'score') AS evaluator FROM record_rows
    WHERE kind = 'SCORE' AND record_rows.time_us >= {{since_us:Int64}} AND JSONExtractString(body, 'author') = '{EVALUATOR}'
    LIMIT 1 BY hash"""


class EndedRun(NamedTuple):
    key: StreamKey
    events: int  # more of them make it another run to score, as when an abandoned run turns out to have ended
    session: str = ""  # as the run itself gave it
    started_us: int = 0
    called_by: Sequence[str] = ()
    links: Sequence[str] = ()


def _key_of(row: Row) -> StreamKey:
    return StreamKey(row["tenant"], row["run_id"])


def _ended(row: Row) -> EndedRun:
    return EndedRun(_key_of(row), row["events"], row["session"], row["started_us"], row["called_by"], row["sent"])


def keys_meeting(
    warehouse: Warehouse, tenant: str | None, conditions: Iterable[str], among: Sequence[StreamKey] | None = None
) -> list[StreamKey]:
    """The conditions are a user's own, on the `runs` view, and may be empty. A valid key needs no escaping."""
    tests = [f"(\n{condition}\n)" for condition in conditions if condition.strip()]
    sql = f"SELECT tenant, run_id FROM runs WHERE {' AND '.join(['NOT erased', *tests])}"
    if among is not None:
        lists = (
            ", ".join(f"'{run_id}'" for run_id in batch["ids"]) for batch in in_batches(among or [StreamKey("", "")])
        )
        rows = (row for ids in lists for row in warehouse.users_query(f"{sql} AND run_id IN ({ids})", tenant))
        return list(set(map(_key_of, rows)).intersection(among))
    return list(map(_key_of, warehouse.users_query(sql, tenant)))


def ended_runs(warehouse: Warehouse, keys: Sequence[StreamKey]) -> list[EndedRun]:
    """Oldest first."""
    rows = (row for batch in in_batches(sorted(keys)) for row in warehouse.query(f"{_ENDED_RUNS} AND {AMONG}", **batch))
    return sorted(map(_ended, rows), key=lambda run: (run.started_us, run.key))


def with_their_sessions(warehouse: Warehouse, runs: Sequence[EndedRun]) -> Collection[EndedRun]:
    """These runs, and the others of their sessions that have ended."""
    sessions = {(run.key.tenant, run.session) for run in runs if run.session}
    names, found = sorted({session for _, session in sessions}), {run.key: run for run in runs}
    # The inner query reads two narrow columns and needs no FINAL; the outer one then reads few rows.
    sql = f"{_ENDED_RUNS} AND run_id IN (SELECT run_id FROM run_rows WHERE session IN %(names)s)"
    for start in range(0, len(names), _SESSIONS_A_QUERY):
        for run in map(_ended, warehouse.query(sql, names=names[start : start + _SESSIONS_A_QUERY])):
            if (run.key.tenant, run.session) in sessions:
                found[run.key] = run
    return found.values()


def runs_scored_by(warehouse: Warehouse, name: str) -> set[StreamKey]:
    sql = """SELECT tenant, run_id FROM _scores
             WHERE author = {author:String} AND lowerUTF8(latest.1) = lowerUTF8({name:String}) AND latest.5 != 'superseded'"""
    return set(map(_key_of, warehouse.query(sql, author=EVALUATOR, name=name)))


def peoples_verdicts(warehouse: Warehouse, tenant: str | None, test: ScoreTest) -> dict[StreamKey, bool]:
    """For each run that has the score, whether all who gave it were content."""
    sql = f"""SELECT tenant, run_id, min(value {test.operator} {{bound:Float64}}) AS is_good FROM scores
              WHERE lowerUTF8(name) = lowerUTF8({{name:String}}) AND {{tenant:String}} IN ('', tenant) GROUP BY ALL"""
    rows = warehouse.query(sql, bound=repr(test.value), name=test.name, tenant=tenant or "")
    return {_key_of(row): bool(row["is_good"]) for row in rows}


def paid_since(warehouse: Warehouse, name: str, since_s: float) -> float:
    """What a judge has been paid, over all tenants."""
    sql = f"SELECT sum(JSONExtractFloat(body, 'cost_usd')) AS usd FROM ({_WRITTEN_SINCE}) WHERE evaluator = {{name:String}}"
    return float(warehouse.query(sql, since_us=int(since_s * 1e6), name=name)[0]["usd"])


def recent_failures(warehouse: Warehouse, tenant: str | None, since_s: float) -> list[Row]:
    """The evaluators that have since gone wrong on three runs of a tenant, or on half, and not made that good."""
    sql = f"""
        SELECT tenant, evaluator, countIf(has_failed) AS runs, argMaxIf(why, at_us, has_failed) AS last_why,
               argMaxIf(run, at_us, has_failed) AS last_run, minIf(at_us, has_failed) AS since_us
        FROM (SELECT tenant, evaluator, name AS run, argMax(JSONExtractString(body, 'unscored'), time_us) AS why,
                     max(time_us) AS at_us, why IN {{failures:Array(String)}} AS has_failed
              FROM ({_WRITTEN_SINCE}) WHERE {{tenant:String}} IN ('', tenant) GROUP BY tenant, evaluator, run)
        GROUP BY tenant, evaluator HAVING runs >= 3 OR 2 * runs >= count() ORDER BY runs DESC LIMIT 100"""
    return warehouse.query(sql, failures=list(map(str, FAILURES)), since_us=int(since_s * 1e6), tenant=tenant or "")
