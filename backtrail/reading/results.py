"""The types that the service returns and raises. Its callers may not import the modules that define them, which can read."""

from backtrail.deployment.reader import NoMatchError
from backtrail.governance.releases import Stored as StoredRelease
from backtrail.queries.overview import Overview
from backtrail.sinks.clickhouse.warehouse import Row

__all__ = ["NoMatchError", "Overview", "Row", "StoredRelease"]
