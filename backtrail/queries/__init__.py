"""Every query that Backtrail asks of ClickHouse."""
