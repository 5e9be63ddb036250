"""Asks ClickHouse for a sample, and finds what changed in it."""

import time
from typing import TYPE_CHECKING

from backtrail.errors import MissingExtraError
from backtrail.queries.drift import sample_of
from backtrail.sinks.clickhouse.warehouse import Warehouse

if TYPE_CHECKING:
    from backtrail.forensics.drift.changes import Drift


def find_drift(warehouse: Warehouse, tenant: str | None, agent: str = "", since_us: int | None = None) -> "Drift":
    try:
        from backtrail.forensics.drift.changes import drift_in  # NumPy is slow to import
    except ImportError:
        raise MissingExtraError("local", "finding what has changed") from None
    return drift_in(sample_of(warehouse, tenant, agent.strip(), since_us, time.time_ns() // 1000))
