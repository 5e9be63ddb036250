"""The checks of `init` and `doctor` that concern ClickHouse's tables and replicas."""

from collections.abc import Iterator
from contextlib import closing
from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.deployment.fleet import Fleet
from backtrail.errors import ServiceError
from backtrail.operations.checks import Check, failed
from backtrail.sinks.clickhouse.replicas import on_server
from backtrail.sinks.clickhouse.warehouse import TABLES, Row, Warehouse

_MAX_DELAY_S: Final = 60
_REPLICATION: Final = """
    SELECT count() AS tables, max(is_readonly) AS is_read_only, max(absolute_delay) AS delay_s,
           min(total_replicas) AS replicas, sum(lost_part_count) AS lost_parts
    FROM system.replicas WHERE database = {database:String}
"""


def check_clickhouse(deployment: Deployment, mend: bool) -> Iterator[Check]:
    settings = deployment.settings
    replicas = dict.fromkeys(settings.clickhouse_replicas if isinstance(deployment, Fleet) else ())
    with deployment.warehouse() as warehouse:
        if mend:
            warehouse.migrate()
        if pending := warehouse.pending_migrations():
            yield failed("clickhouse", f"migration {pending[0][0]} has not been applied; run `backtrail init`")
        else:
            yield Check("clickhouse", "ok", f"database {warehouse.database}")
    for url in replicas:
        try:
            with closing(Warehouse(on_server(settings, url))) as replica:
                yield _check_replica(replica, len(replicas))
        except ServiceError as error:
            yield Check("clickhouse", "failed", str(error), error.exit_status)


def _check_replica(replica: Warehouse, replicas_listed: int) -> Check:
    if pending := replica.pending_migrations():
        return failed("clickhouse", f"replica {replica.place} lacks migration {pending[0][0]}; run `backtrail init`")
    (state,) = replica.query(_REPLICATION, database=replica.database)
    return judge_replica(replica.place, state, replicas_listed)


def judge_replica(place: str, state: Row, replicas_listed: int) -> Check:
    """`state` sums up the replica's rows of `system.replicas`."""
    name = f"replica {place}"
    if state["tables"] < len(TABLES):
        remedy = "set a new `clickhouse_database`, then run `backtrail init` and `backtrail rebuild --from-archive`"
        return failed("clickhouse", f"{name} has tables that are not replicated; {remedy}")
    if state["is_read_only"]:
        return failed("clickhouse", f"{name} is read-only; check its connection to ZooKeeper or Keeper")
    if state["replicas"] != replicas_listed:
        counts = f"its tables have {state['replicas']} replicas, and `clickhouse_replicas` lists {replicas_listed}"
        return Check("clickhouse", "warning", f"{name}: {counts}; list each one, and drop any that is gone for good")
    if state["delay_s"] > _MAX_DELAY_S:
        return Check("clickhouse", "warning", f"{name} is {state['delay_s']:,} s behind, so its answers lack new runs")
    if state["lost_parts"]:  # ClickHouse never resets this count, so it cannot fail `doctor` for ever
        remedy = "unless you have done so since, run `backtrail rebuild --from-archive`"
        return Check("clickhouse", "warning", f"{name} has lost {state['lost_parts']:,} parts of its tables; {remedy}")
    return Check("clickhouse", "ok", name)
