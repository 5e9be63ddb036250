"""Every run and side effect downstream of an artifact, memory item, tool version or release.

Whatever a run did after touching the thing is counted, since a missed effect costs more than an extra one. Memory and
candidates that it then produced carry the search on into other runs.
"""

from typing import Any, Final

from backtrail.errors import InputError
from backtrail.sinks.warehouse import Row, Warehouse

MAX_HOPS: Final = 50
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


def impact(warehouse: Warehouse, given: str, tenant: str | None) -> list[Row]:
    """One row for each run reached, nearest first, with its side effects."""
    named = warehouse.query(_NAMED, given=given.removeprefix("sha256:"), tenant=tenant or "")
    if not named:
        raise InputError(f"no run touched {given!r}; give a SHA-256 or its first 8 digits, TOOL@VERSION, or a name")
    reached = []
    for name in sorted({row["tenant"] for row in named}):
        reached += _spread(warehouse, name, {row["identity"] for row in named if row["tenant"] == name})
    return sorted(reached, key=lambda run: (run["hops"], run["tenant"], run["run_id"]))


def _spread(warehouse: Warehouse, tenant: str, frontier: set[str]) -> list[Row]:
    runs: dict[str, Row] = {}
    starts: dict[str, dict[str, int]] = {}  # by run and writer, the first event that was affected
    seen = set(frontier)
    for hops in range(MAX_HOPS):
        changed = []
        for touch in (
            row for ids in _chunks(sorted(frontier)) for row in warehouse.query(_TOUCHED, tenant=tenant, ids=ids)
        ):
            run_id, through = touch["run_id"], f"{touch['kind']} {touch['name']}".strip()
            runs.setdefault(
                run_id, {"tenant": tenant, "run_id": run_id, "hops": hops, "through": through, "effects": {}}
            )
            if touch["seq"] < starts.setdefault(run_id, {}).get(touch["writer"], 2**62):
                starts[run_id][touch["writer"]] = touch["seq"]
                changed.append(run_id)
        frontier = set()
        for made in (
            row for ids in _chunks(sorted(set(changed))) for row in warehouse.query(_PRODUCED, tenant=tenant, runs=ids)
        ):
            touched = starts[made["run_id"]]
            if touched.keys() == {made["writer"]} and made["seq"] < touched[made["writer"]]:
                continue  # it came first in the only writer that was affected
            if made["kind"] == "SIDE_EFFECT":
                runs[made["run_id"]]["effects"][made["event_id"]] = {
                    n: made[n] for n in ("event_id", "name", "state", "operation_id", "time")
                }
            elif made["sha256"]:
                frontier.add(made["sha256"])
        frontier -= seen
        seen |= frontier
        if not frontier:
            return [run | {"effects": list(run["effects"].values())} for run in runs.values()]
    raise InputError(f"the impact spreads over more than {MAX_HOPS} runs in a row; start from something later")


def _chunks(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]
