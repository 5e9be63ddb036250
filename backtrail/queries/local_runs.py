"""Lists runs from the embedded deployment's index, which needs no ClickHouse. It answers as `queries.runs` does."""

import sqlite3
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, Final

import orjson

from backtrail.queries.filters import Selection
from backtrail.queries.runs import LISTED
from backtrail.sinks.clickhouse.warehouse import Row

_ROW: Final = "CAST(row AS TEXT)"
_LATEST_SCORES: Final = """
SELECT tenant, run_id, name, value, max(printf('%020d', time_us) || record_id) FROM scores
GROUP BY tenant, run_id, folded(name), author, step"""
_MAX_WORDS_ASKED: Final = 100


def _field(name: str) -> str:
    return f"json_extract({_ROW}, '$.{name}')"


def _any_in(name: str, condition: str) -> str:
    return f"EXISTS (SELECT 1 FROM json_each({_ROW}, '$.{name}') WHERE {condition})"


def _conditions(selection: Selection) -> Iterator[tuple[str, list[Any]]]:
    """Each condition on `streams`, with its parameters."""
    wanted = selection.wanted
    yield "is_run = 1 AND started_us BETWEEN ? AND ?", [*selection.started_us]
    yield "(started_us, run_id) < (?, ?)", [*selection.cursor]
    if selection.tenant:
        yield "tenant = ?", [selection.tenant]
    for name in ("agent", "state", "session"):
        if given := getattr(wanted, name):
            yield f"folded({_field(name)}) = ?", [given.lower()]
    if wanted.q:
        by_id = f"instr(lower(run_id), ?) = 1 OR {_field('trace_id')} = ?"
        yield f"{by_id} OR instr(folded({_field('agent')}), ?)", [wanted.q.lower()] * 3
    if wanted.release:
        by_id = f"instr(lower({_field('release')}), ?) = 1"
        yield f"{by_id} OR folded({_field('release_name')}) = ?", [wanted.release.lower()] * 2
    if wanted.code:
        is_it = "? IN (lower(json_extract(value, '$.code')), json_extract(value, '$.severity'))"
        yield _any_in("findings", is_it), [selection.code.lower()]
    if wanted.subject:
        is_it, prints = "value IN (SELECT value FROM json_each(?))", orjson.dumps(selection.subject_prints).decode()
        yield f"{_any_in('subjects', is_it)} OR {_any_in('folded_subjects', is_it)}", [prints] * 2
    for name, value in selection.labels:
        is_it = "folded(key) = ? AND folded(value) = coalesce(?, folded(value))"
        yield _any_in("labels", is_it), [name.lower(), value and value.lower()]
    for test in selection.scores:
        scored = f"SELECT tenant, run_id FROM ({_LATEST_SCORES}) WHERE folded(name) = ? AND value {test.operator} ?"
        yield f"(tenant, run_id) IN ({scored}) AND {_field('erased')} IS NULL", [test.name.lower(), test.value]
    if words := selection.words:
        hashes = [words.hashes[at : at + 4] for at in range(0, len(words.hashes), 4)][:_MAX_WORDS_ASKED]
        holds_all = " AND ".join(["instr(hashes, ?)"] * len(hashes))
        yield (
            f"(run_id, tenant) IN (SELECT run_id, tenant FROM words WHERE key_id != ? OR ({holds_all}))",
            [words.key_id, *hashes],
        )


def find_local_runs(index: sqlite3.Connection, selection: Selection, limit: int) -> list[Row]:
    index.create_function("folded", 1, lambda text: text and text.lower(), deterministic=True)
    conditions = list(_conditions(selection))
    where = " AND ".join(f"({sql})" for sql, _ in conditions)
    sql = f"SELECT row FROM streams WHERE {where} ORDER BY started_us DESC, run_id DESC LIMIT ?"
    values = [value for _, parameters in conditions for value in parameters]
    return [_listed(orjson.loads(row)) for (row,) in index.execute(sql, [*values, limit])]


def _listed(row: Row) -> Row:
    def time(name: str) -> str:
        return f"{datetime.fromtimestamp(0, UTC) + timedelta(microseconds=row.get(name, 0)):%Y-%m-%d %H:%M:%S.%f}"

    derived = {
        "started": time("started_us"),
        "ended": time("ended_us"),
        "violations": sum(finding["severity"] == "violation" for finding in row["findings"]),
        "codes": sorted({finding["code"] for finding in row["findings"]}),
    }
    known = {"erased": False, "events": 0, "labels": {}, "cost_usd": None, **row, **derived}
    return {name: known.get(name, "") for name in LISTED}
