"""Lists runs from the embedded deployment's SQLite index, so that a list needs no ClickHouse.

The filters are those of `conditions`. This module gives SQLite the ClickHouse views and functions that they name.
"""

import re
import sqlite3
import struct
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, Final

import orjson

from backtrail.queries.conditions import where_of
from backtrail.queries.filters import Selection
from backtrail.queries.runs import LISTED
from backtrail.sinks.clickhouse.warehouse import Row

_PARAMETER: Final = re.compile(r"\{(\w+):([\w()]+)\}")
_ANY_LABEL: Final = "EXISTS (SELECT 1 FROM json_each(labels) WHERE %s)"
# Columns of `run_rows` that the index keeps inside a JSON row, each with ClickHouse's default.
_DEFAULTS: Final = {
    **dict.fromkeys(("agent", "session", "release", "release_name", "trace_id"), "''"),
    **dict.fromkeys(("erased", "payloads", "payloads_available"), "0"),
    **dict.fromkeys(("subjects", "folded_subjects", "findings"), "'[]'"),
    "labels": "'{}'",
    "intact": "1",
}
_FROM_THE_ROW: Final = ", ".join(
    f"coalesce(json_extract(CAST(row AS TEXT), '$.{name}'), {default}) AS {name}" for name, default in _DEFAULTS.items()
)
_OF_A_RUN_NOT_ERASED: Final = """NOT EXISTS (
    SELECT 1 FROM run_rows AS run WHERE run.run_id = record.run_id AND run.tenant = record.tenant AND run.erased)"""
# Beside max() of this, SQLite takes a group's other columns from its latest row.
_AGE: Final = "printf('%020d', time_us) || record_id"
_VIEWS: Final = {
    "run_rows": f"""
        SELECT tenant, run_id, state, started_us, row, {_FROM_THE_ROW},
               coalesce((SELECT key_id FROM words WHERE words.run_id = streams.run_id AND words.tenant = streams.tenant), '')
                   AS word_key
        FROM streams WHERE is_run = 1""",
    "_callers": """
        SELECT received.tenant, received.run_id, depth, sent.run_id AS caller_run, step AS caller_step,
               session, labels, subjects, folded_subjects
        FROM _links_received AS received
        CROSS JOIN _links_sent AS sent ON sent.link = received.link AND sent.tenant = received.tenant
        CROSS JOIN run_rows AS caller ON caller.run_id = sent.run_id AND caller.tenant = sent.tenant
        WHERE received.run_id != sent.run_id""",
    "word_rows": "SELECT run_id, hashes AS words FROM words",
    "scores": f"""
        SELECT * FROM (
            SELECT tenant, run_id, name, value, unscored, max((unscored = 'superseded') || {_AGE})
            FROM main.scores AS record WHERE {_OF_A_RUN_NOT_ERASED} GROUP BY tenant, run_id, lowerUTF8(name), author, step)
        WHERE unscored = ''""",
    "_audits": f"""
        SELECT tenant, run_id, findings, max({_AGE}) FROM audits AS record WHERE {_OF_A_RUN_NOT_ERASED}
        GROUP BY tenant, run_id, scope""",
    "_findings": """
        SELECT tenant, run_id, json_extract(value, '$.code') AS code, json_extract(value, '$.severity') AS severity
        FROM (SELECT tenant, run_id, findings FROM run_rows UNION ALL SELECT tenant, run_id, findings FROM _audits),
             json_each(findings)""",
}


@lru_cache(maxsize=4)
def _as_hashes(numbers: str) -> Sequence[bytes]:
    return [struct.pack("<I", number) for number in orjson.loads(numbers)]


@lru_cache(maxsize=4)
def _as_a_set(texts: str) -> frozenset[str]:
    return frozenset(orjson.loads(texts))


def _has_all_words(hashes: bytes, numbers: str) -> bool:
    """A match that straddles two hashes only adds a candidate, which the search then reads and rejects."""
    return all(each in hashes for each in _as_hashes(numbers))


# An array is JSON text, except a run's words.
_FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {
    "lowerUTF8": str.lower,
    "startsWith": str.startswith,
    "position": lambda text, part: text.find(part) + 1,
    "has": lambda asked, own: own in _as_a_set(asked),
    "hasAny": lambda own, asked: not set(orjson.loads(own)).isdisjoint(orjson.loads(asked)),
    "hasAll": _has_all_words,
}


def _for_sqlite(sql: str, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """ClickHouse writes a parameter as `{name:Type}`, and SQLite as `:name`."""

    def converted(value: Any, kind: str) -> Any:
        if kind.startswith("Array"):
            return orjson.dumps(value).decode()
        return float(value) if kind == "Float64" else value

    return _PARAMETER.sub(r":\1", sql), {name: converted(values[name], kind) for name, kind in _PARAMETER.findall(sql)}


def find_local_runs(index: sqlite3.Connection, selection: Selection, limit: int) -> list[Row]:
    """The `LISTED` columns, newest first."""
    for name, function in _FUNCTIONS.items():
        index.create_function(name, -1, function, deterministic=True)
    for name, query in _VIEWS.items():
        index.execute(f"CREATE TEMP VIEW IF NOT EXISTS {name} AS {query}")
    where, values = _for_sqlite(*where_of(selection, _ANY_LABEL))
    sql = f"SELECT row FROM run_rows WHERE {where} ORDER BY started_us DESC, run_id DESC LIMIT {limit:d}"
    rows = [orjson.loads(row) for (row,) in index.execute(sql, values)]
    audited: dict[tuple[str, str], list[Row]] = {}
    for tenant, run_id, findings in index.execute("SELECT tenant, run_id, findings FROM _audits"):
        audited.setdefault((tenant, run_id), []).extend(orjson.loads(findings))
    rows = [_under_its_callers(index, row) if row.get("called_by") else row for row in rows]
    return [_listed(row, audited.get((row["tenant"], row["run_id"]), ())) for row in rows]


def _under_its_callers(index: sqlite3.Connection, row: Row) -> Row:
    """As the `runs` view has it: the farthest caller's session, and of each label the nearest value."""
    sql = """SELECT caller_run, caller_step, session, labels FROM _callers
             WHERE run_id = :run_id AND tenant = :tenant ORDER BY depth, caller_run"""
    for run_id, step, session, labels in index.execute(sql, {name: row[name] for name in ("run_id", "tenant")}):
        inherited = {"session": session or row["session"], "labels": orjson.loads(labels) | row["labels"]}
        row = {"caller_run": run_id, "caller_step": step or None} | row | inherited
    return row


def _listed(row: Row, found_by_audits: Sequence[Row]) -> Row:
    def time(name: str) -> str:
        return f"{datetime.fromtimestamp(0, UTC) + timedelta(microseconds=row.get(name, 0)):%Y-%m-%d %H:%M:%S.%f}"

    findings = [*row["findings"], *found_by_audits]
    derived = {
        "started": time("started_us"),
        "ended": time("ended_us"),
        "violations": len({finding["id"] for finding in findings if finding["severity"] == "violation"}),
        "codes": sorted({finding["code"] for finding in findings}),
    }
    known = {"erased": False, "events": 0, "labels": {}, "cost_usd": None, "caller_step": None, **row, **derived}
    return {name: known.get(name, "") for name in LISTED}
