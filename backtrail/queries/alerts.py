"""The alerts that `watch` has raised."""

from backtrail.sinks.clickhouse.warehouse import Row, Warehouse


def firing_alerts(warehouse: Warehouse, tenant: str | None, limit: int, *, or_lapsed: bool = False) -> list[Row]:
    """The newest first."""
    sql = f"""
        SELECT *, toUnixTimestamp64Micro(since) AS since_us, toUnixTimestamp64Micro(time) AS time_us, count() OVER () AS total
        FROM alerts WHERE status IN {{statuses:Array(String)}} AND {{tenant:String}} IN ('', tenant)
        ORDER BY since DESC, alert_id LIMIT {limit:d}"""
    return warehouse.query(sql, tenant=tenant or "", statuses=["firing", "lapsed"] if or_lapsed else ["firing"])
