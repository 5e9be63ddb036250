"""Every run and side effect downstream of an artifact, memory item, tool version or release.

Whatever a run did after touching the thing is counted, since a missed effect costs more than an extra one. Memory and
candidates that it then produced carry the search on into other runs.
"""

from typing import Final

from backtrail.errors import InputError
from backtrail.queries.impact import first_touches, identities_named, produced_by
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

MAX_HOPS: Final = 50


def impact(warehouse: Warehouse, given: str, tenant: str | None) -> list[Row]:
    """One row for each run reached, nearest first, with its side effects."""
    named = identities_named(warehouse, tenant, given)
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
        for touch in first_touches(warehouse, tenant, frontier):
            run_id, through = touch["run_id"], f"{touch['kind']} {touch['name']}".strip()
            runs.setdefault(
                run_id, {"tenant": tenant, "run_id": run_id, "hops": hops, "through": through, "effects": {}}
            )
            if touch["seq"] < starts.setdefault(run_id, {}).get(touch["writer"], 2**62):
                starts[run_id][touch["writer"]] = touch["seq"]
                changed.append(run_id)
        frontier = set()
        for made in produced_by(warehouse, tenant, set(changed)):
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
