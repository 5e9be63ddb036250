"""A data agent: queries a snapshot of a SQLite database, validates the result, and publishes it."""

import hashlib
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from model import ask, scripted

import backtrail

Rows = list[tuple[str, int]]


def snapshot_of(database: Path, sql: str) -> str:
    return hashlib.sha256(database.read_bytes()).hexdigest()


@backtrail.tool(source="sqlite", freshness="snapshot", snapshot=snapshot_of)
def query(database: Path, sql: str) -> Rows:
    backtrail.snapshot(backtrail.DataState("sales", snapshot_of(database, sql), "3", sqlite3.sqlite_version, query=sql))
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(sql).fetchall()


@backtrail.verifier(version="1")
def totals_are_positive(rows: Rows) -> bool:
    return bool(rows) and all(total > 0 for _, total in rows)


@backtrail.tool(effect=True)
def publish(path: Path, rows: Rows) -> None:
    path.write_text("".join(f"{region},{total}\n" for region, total in rows))


@backtrail.agent(release="data-1")
def agent(database: Path, model: str) -> Rows:
    rows = query(database, ask(model, "Write SQL for the total of sales(region, cents) by region."))
    if passed := totals_are_positive(rows):
        publish(database.with_suffix(".csv"), rows)
    backtrail.conclude(rows, passed=passed)
    return rows


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        scripted("SELECT region, sum(cents) FROM sales GROUP BY region") as url,
    ):
        with closing(sqlite3.connect(Path(folder, "sales.db"))) as setup:
            setup.executescript(
                "CREATE TABLE sales (region, cents); INSERT INTO sales VALUES ('north', 5), ('north', 7), ('south', 4)"
            )
        print(agent(Path(folder, "sales.db"), url))
