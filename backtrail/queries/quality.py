"""Replay quality across the fleet, for `report` and for the console."""

from typing import Any, Final

from backtrail.queries.metric_names import METRICS
from backtrail.sinks.clickhouse.warehouse import RATES, Warehouse

_WITHIN: Final = "{tenant:String} IN ('', tenant) AND ({days:UInt32} = 0 OR day > toDate(now('UTC')) - {days:UInt32})"


def fleet_report(warehouse: Warehouse, tenant: str | None, days: int = 0) -> dict[str, Any]:
    def query(sql: str) -> list[dict[str, Any]]:
        return warehouse.query(sql, tenant=tenant or "", days=days)

    grouped = query(f"""
        SELECT grouping(release, day) AS level, release, day, {RATES} FROM _quality WHERE {_WITHIN}
        GROUP BY GROUPING SETS ((), (release), (day))""")
    named = query("""
        SELECT release, max(release_name) AS name FROM run_rows WHERE {tenant:String} IN ('', tenant) GROUP BY release""")
    names = {row["release"]: row["name"] for row in named}
    levels: dict[int, list[dict[str, Any]]] = {1: [], 2: [], 3: []}
    for row in grouped:
        levels[row.pop("level")].append(row)
    recent = (
        f"(tenant, run_id) IN (SELECT tenant, run_id FROM (SELECT *, toDate(started) AS day FROM runs) WHERE {_WITHIN})"
    )
    return {
        "fleet": {
            name: (levels[3] or [{}])[0].get(name, 0 if name in ("runs", "replays") else None)
            for name in ("runs", "replays", *METRICS)
        },
        "by_release": [
            {"name": names.get(row["release"], ""), **{k: v for k, v in row.items() if k != "day"}}
            for row in sorted(levels[1], key=lambda row: (-row["runs"], row["release"]))[:20]
        ],
        "by_day": [
            {k: v for k, v in row.items() if k != "release"}
            for row in sorted(levels[2], key=lambda row: row["day"])[-90:]
        ],
        "findings": query(f"""
            SELECT code, severity, uniqExact(tenant, run_id) AS runs FROM _findings
            WHERE {recent if days else "{tenant:String} IN ('', tenant)"} GROUP BY code, severity
            ORDER BY indexOf(['violation', 'incomplete', 'notice'], severity), runs DESC, code"""),
        "missing": query(f"""
            SELECT artifact, sum(runs) AS affected, sum(occurrences) AS total FROM missing_artifacts WHERE {_WITHIN}
            GROUP BY artifact ORDER BY affected DESC, artifact LIMIT 10"""),
    }
