"""Finds the events that touched something, and what their runs went on to produce."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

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


def runs_that_may_share(warehouse: Warehouse, tenant: str, tool: str, release: str) -> list[Row]:
    """The candidates for a fault, and the other turns of their sessions. Oldest first.

    A candidate called the tool or, with no tool, ran the release. So is a run whose rows cannot be relied on to say.
    """
    called = "run_id IN (SELECT run_id FROM events WHERE tenant = {tenant:String} AND name = {tool:String})"
    met = called if tool else "release = {release:String}"
    own, is_candidate = (
        "tenant = {tenant:String} AND NOT erased",
        f"({met} OR NOT intact OR has(codes, 'RUN_TOO_LARGE'))",
    )
    sql = f"""SELECT run_id, session, state, {is_candidate} AS is_candidate FROM runs WHERE {own}
              AND (is_candidate OR session IN (SELECT session FROM runs WHERE {own} AND session != '' AND {is_candidate}))
              ORDER BY started, run_id"""
    return warehouse.query(sql, tenant=tenant, tool=tool, release=release)


def projected_runs(warehouse: Warehouse, tenant: str) -> set[str]:
    sql = "SELECT DISTINCT run_id FROM run_rows WHERE tenant = {tenant:String}"
    return {row["run_id"] for row in warehouse.query(sql, tenant=tenant)}


def tools_with_side_effects(warehouse: Warehouse, tenants: Iterable[str]) -> list[str]:
    sql = "SELECT DISTINCT name FROM tool_calls WHERE tenant IN {tenants:Array(String)} AND effect != '' AND role IN ('tool', 'mcp')"
    return [row["name"] for row in warehouse.query(sql + " LIMIT 10000", tenants=sorted(tenants))]
