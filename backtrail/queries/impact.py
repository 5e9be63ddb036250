"""Finds the events that touched something, and what their runs went on to produce."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Final

from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

_CHUNK: Final = 500
_NAMED: Final = """
SELECT DISTINCT tenant, identity FROM (
    SELECT tenant, arrayJoin(identities) AS identity FROM events
    UNION ALL SELECT tenant, concat('name:', name) FROM events WHERE name = {given:String})
WHERE {tenant:String} IN ('', tenant) AND (identity IN ({given:String}, concat('name:', {given:String}))
   OR (length({given:String}) >= 8 AND startsWith(identity, {given:String})))"""

_TOUCHED: Final = """
SELECT run_id, writer, seq, event_id, kind, name FROM events
WHERE tenant = {tenant:String} AND (hasAny(identities, {ids:Array(String)}) OR concat('name:', name) IN {ids:Array(String)})
ORDER BY run_id, seq LIMIT 1 BY run_id, writer"""

_PRODUCED: Final = """
SELECT run_id, writer, seq, event_id, kind, name, time, JSONExtractString(body, 'sha256') AS sha256,
       JSONExtractString(body, 'state') AS state, JSONExtractString(body, 'operation_id') AS operation_id
FROM events WHERE tenant = {tenant:String} AND run_id IN {runs:Array(String)}
  AND (kind IN ('SIDE_EFFECT', 'CANDIDATE') OR (kind = 'MEMORY' AND JSONExtractString(body, 'access') = 'write'))
ORDER BY run_id, writer, seq"""


def _chunks(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]


def identities_named(warehouse: Warehouse, tenant: str | None, given: str) -> list[Row]:
    """The `tenant` and `identity` of whatever has this hash, this start of a hash, or this name."""
    return warehouse.query(_NAMED, given=given.removeprefix("sha256:"), tenant=tenant or "")


def first_touches(warehouse: Warehouse, tenant: str, identities: Iterable[str]) -> Iterator[Row]:
    """For each writer of each run, an earliest event that has one of these identities."""
    for ids in _chunks(sorted(identities)):
        yield from warehouse.query(_TOUCHED, tenant=tenant, ids=ids)


def produced_by(warehouse: Warehouse, tenant: str, run_ids: Iterable[str]) -> Iterator[Row]:
    """The side effects, candidates and memory writes of these runs."""
    for ids in _chunks(sorted(run_ids)):
        yield from warehouse.query(_PRODUCED, tenant=tenant, runs=ids)


_REACHED: Final = {
    "tool": "run_id IN (SELECT run_id FROM events WHERE tenant = {tenant:String} AND name = {given:String})",
    "release": "release = {given:String}",
    "agent": "agent = {given:String}",
    "run_ids": "run_id IN {given:Array(String)}",
}
# A turn is a run that counts under no caller's session, and that has a session of its own or no caller.
_TURNS_AND_THEIR_CALLS: Final = """
WITH own AS (SELECT * FROM runs WHERE tenant = {tenant:String} AND NOT erased),
     links AS (SELECT * FROM _callers WHERE tenant = {tenant:String}),
     met AS (SELECT run_id FROM own WHERE %s),
     candidates AS (SELECT run_id FROM met UNION DISTINCT SELECT caller_run FROM links WHERE run_id IN met)
SELECT run_id, session, state, started, toBool(run_id IN candidates) AS is_candidate, called
FROM own
LEFT JOIN (SELECT caller_run, groupUniqArray(run_id) AS called FROM links GROUP BY caller_run) AS calls
       ON calls.caller_run = own.run_id
WHERE run_id NOT IN (SELECT run_id FROM links WHERE session != '') AND (session != '' OR own.caller_run = '')
  AND (is_candidate OR session IN (SELECT session FROM own WHERE session != '' AND run_id IN candidates))"""
_IDS_A_QUERY: Final = 2000


def turns_that_may_share(warehouse: Warehouse, tenant: str, by: str, given: str | Collection[str]) -> list[Row]:
    """The candidates for a fault, and the other turns of their sessions, each with the runs that it `called`. Oldest first.

    `by` is `tool`, `release`, `agent` or `run_ids`. A turn is a candidate if it or a run that it called has that.
    Unless the runs are named, so is one whose rows cannot be relied on to say.
    """
    if isinstance(given, str):
        sql = _TURNS_AND_THEIR_CALLS % f"{_REACHED[by]} OR NOT intact OR has(codes, 'RUN_TOO_LARGE')"
        rows = warehouse.query(sql, tenant=tenant, given=given)
    else:
        ids, sql = sorted(given), _TURNS_AND_THEIR_CALLS % _REACHED[by]
        chunks = (ids[start : start + _IDS_A_QUERY] for start in range(0, len(ids), _IDS_A_QUERY))
        rows = [row for chunk in chunks for row in warehouse.query(sql, tenant=tenant, given=chunk)]
    distinct = {row["run_id"]: row for row in sorted(rows, key=lambda row: row["is_candidate"])}
    return sorted(distinct.values(), key=lambda row: (row["started"], row["run_id"]))


def projected_runs(warehouse: Warehouse, tenant: str) -> set[str]:
    sql = "SELECT DISTINCT run_id FROM run_rows WHERE tenant = {tenant:String}"
    return {row["run_id"] for row in warehouse.query(sql, tenant=tenant)}


def tools_with_side_effects(warehouse: Warehouse, tenants: Iterable[str]) -> list[str]:
    sql = "SELECT DISTINCT name FROM tool_calls WHERE tenant IN {tenants:Array(String)} AND effect != '' AND role IN ('tool', 'mcp')"
    return [row["name"] for row in warehouse.query(sql + " LIMIT 10000", tenants=sorted(tenants))]


def runs_that_called(warehouse: Warehouse, tenant: str, name: str, near_us: int, limit: int) -> list[StreamKey]:
    """A tool or a host. The nearest in time come first."""
    sql = f"""SELECT run_id FROM tool_calls WHERE tenant = {{tenant:String}} AND name = {{name:String}} AND ending = 'returned'
              GROUP BY run_id ORDER BY min(abs(toUnixTimestamp64Micro(time) - {near_us:d})) LIMIT {limit:d}"""
    return [StreamKey(tenant, row["run_id"]) for row in warehouse.query(sql, tenant=tenant, name=name)]
