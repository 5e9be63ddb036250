"""What only a look across runs can show, and what earlier audits found."""

from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.evidence.rules.observations import CLOCK_SKEW_US
from backtrail.evidence.verification import unresolved_release
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse

_DUPLICATE_COMMITS: Final = """
SELECT tenant, name, operation_id, arraySort(groupArray(1000)((time, run_id, event_id))) AS commits
FROM side_effects WHERE state = 'committed' AND effect = 'declared' AND operation_id != ''
GROUP BY tenant, name, operation_id
HAVING uniqExact(run_id) > 1 AND uniqExact(if(idempotency_key = '', concat(run_id, attempt_id), idempotency_key)) > 1"""

_UNRESOLVED_RELEASES: Final = """
SELECT tenant, run_id, release, task_event FROM run_rows FINAL
WHERE match(release, '^[0-9a-f]+$') AND length(release) = 64 AND ended_us < {before_us:Int64}
  AND (tenant, concat('release:', release)) NOT IN (SELECT tenant, record_id FROM _records WHERE kind = 'DOCUMENT')"""

_SUPERSEDED_MEMORY: Final = """
WITH memory AS (
    SELECT tenant, run_id, event_id, name, JSONExtractString(body, 'access') AS access,
           JSONExtractString(body, 'sha256') AS content,
           coalesce(JSONExtract(body, 'as_of_us', 'Nullable(Int64)'), toUnixTimestamp64Micro(time)) AS at_us
    FROM events WHERE kind = 'MEMORY')
SELECT r.tenant AS tenant, r.run_id AS run_id, r.event_id AS event_id, r.name AS name,
       argMaxIf(w.run_id, w.at_us, w.at_us < r.at_us - {skew_us:Int64}) AS writer
FROM memory AS r JOIN memory AS w ON w.tenant = r.tenant AND w.name = r.name
WHERE r.access = 'read' AND w.access = 'write' AND w.at_us <= r.at_us + {skew_us:Int64}
GROUP BY tenant, run_id, event_id, name
HAVING countIf(w.content = r.content) > 0
   AND maxIf(w.at_us, w.content = r.content) < maxIf(w.at_us, w.at_us < r.at_us - {skew_us:Int64})"""


def cross_run_findings(warehouse: Warehouse, *, ended_before_us: int) -> Iterator[tuple[StreamKey, Finding]]:
    """A run that ended since `ended_before_us` is excused a release that has not arrived yet."""
    for row in warehouse.query(_DUPLICATE_COMMITS):
        (_, first, _), *later = row["commits"]
        earliest_of_each_run = {run_id: event_id for _, run_id, event_id in reversed(later) if run_id != first}
        for run_id, event_id in earliest_of_each_run.items():
            detail = f"{row['name']} committed operation {row['operation_id']}, which run {first} had already committed"
            yield (
                StreamKey(row["tenant"], run_id),
                Finding(Code.DUPLICATE_COMMIT, detail, at=event_id, about="across runs"),
            )
    for row in warehouse.query(_UNRESOLVED_RELEASES, before_us=ended_before_us):
        yield StreamKey(row["tenant"], row["run_id"]), unresolved_release(row["release"], row["task_event"])
    for row in warehouse.query(_SUPERSEDED_MEMORY, skew_us=CLOCK_SKEW_US):
        detail = f"memory {row['name']} had already been rewritten by run {row['writer']}"
        yield StreamKey(row["tenant"], row["run_id"]), Finding(Code.MEMORY_TEMPORAL_LEAKAGE, detail, at=row["event_id"])


def lowered_runs(warehouse: Warehouse) -> dict[StreamKey, int]:
    """The tier to which each lowered run was lowered. `rows.version_of` puts it in the row's version."""
    sql = """SELECT tenant, run_id, 4 - intDiv(version % 32, 4) AS lowered_to FROM run_rows FINAL
             WHERE NOT erased AND position(run_id, ':') = 0 AND lowered_to BETWEEN 0 AND 3"""
    return {StreamKey(row["tenant"], row["run_id"]): row["lowered_to"] for row in warehouse.query(sql)}


def records_with_rows(warehouse: Warehouse, tenant: str, kinds: Sequence[StreamKind]) -> list[StreamKey]:
    sql = """SELECT DISTINCT tenant, run_id FROM record_rows
             WHERE tenant = {tenant:String} AND splitByChar(':', run_id)[1] IN {kinds:Array(String)}"""
    return [StreamKey(**row) for row in warehouse.query(sql, tenant=tenant, kinds=[kind.value for kind in kinds])]


def latest_audits_with_findings(warehouse: Warehouse) -> list[Row]:
    """The latest audit of each run and scope, where it found anything."""
    return warehouse.query("SELECT * EXCEPT latest FROM _audits WHERE notEmpty(ids)")


def found_by_the_processor(warehouse: Warehouse) -> set[str]:
    sql = "SELECT finding_id FROM _findings WHERE found_by = 'processor' AND severity != 'notice'"
    return {row["finding_id"] for row in warehouse.query(sql)}
