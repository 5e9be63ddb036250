"""Lets a session's statements really run, on the scratch copy, for the SQLite tables of which it reads only its own rows.

That is shown by experiment: the recorded statements are run on empty tables, and must give the recorded rows.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, incidental_calls, steps_of
from backtrail.producers.capture.statements import Table, changes_rows, verb_of
from backtrail.replay.matching.session_calls import tables_in
from backtrail.schemas.loose_json import members, text_of
from backtrail.schemas.values import plain


class _Statement(NamedTuple):
    sql: str
    parameters: Any
    result: dict[str, Any]


def _statements_of(graph: Lineage) -> Iterator[_Statement]:
    calls: list[Step] = [step for step in (*steps_of(graph), *incidental_calls(graph)) if step.name == "sqlite"]
    for step in sorted(calls, key=lambda step: step.start.seq):
        asked = members(plain(graph.payloads.json(step.start, "arguments")))
        result = members(graph.value(step.end, "result")) if step.end else {}
        if "rows" in result and "statement" in asked:
            yield _Statement(text_of(asked["statement"]), asked.get("parameters") or (), result)


def _gives_the_same(trial: sqlite3.Connection, statement: _Statement, made_up: set[str]) -> bool:
    """`made_up` names the columns that SQLite fills in, such as ids and times."""
    sql, parameters, recorded = statement
    is_many = isinstance(parameters, list) and any(isinstance(each, list | dict) for each in parameters)
    try:
        cursor = (trial.executemany if is_many else trial.execute)(sql, parameters)
        rows = cursor.fetchall()
    except sqlite3.Error:
        return False
    table = Table.restored(recorded)
    kept = [at for at, name in enumerate(table.columns) if name.lower() not in made_up]
    then, now = ([[row[at] for at in kept] for row in side] for side in (table.rows, rows))
    return (
        then == now
        and not recorded.get("more")
        and (not changes_rows(sql) or cursor.rowcount == recorded.get("rowcount"))
    )


def _own_tables(schema: Sequence[str], statements: Sequence[_Statement]) -> set[str]:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as trial:
        for definition in schema:
            trial.execute(definition)
        columns = trial.execute(
            "SELECT c.name, c.type, c.dflt_value, c.pk FROM sqlite_master m, pragma_table_info(m.name) c"
        )
        made_up = {
            name.lower()
            for name, kind, default, is_key in columns.fetchall()
            if (is_key and kind.upper() == "INTEGER")
            or any(word in (default or "").lower() for word in ("current_", "now"))
        }
        known = {name.lower() for (name,) in trial.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        read, written, others = set[str](), set[str](), set[str]()
        for statement in (each for each in statements if changes_rows(each.sql) or each.result.get("columns")):
            tables = tables_in(statement.sql) & known
            (written if changes_rows(statement.sql) else read).update(tables)
            if tables and not _gives_the_same(trial, statement, made_up):
                others |= tables
    return (read & written) - others


class OwnTables:
    def __init__(self, graphs: Sequence[Lineage], scratch: str) -> None:
        self._graphs, self._scratch = graphs, os.path.join(os.path.realpath(scratch), "")
        self._by_database: dict[object, set[str]] = {}
        self._connections: list[Any] = []  # kept, since one in memory is known by its id

    def _rows(self, connection: Any, sql: str) -> list[Any]:
        cursor = sqlite3.Cursor(connection)
        cursor.row_factory = None
        return cursor.execute(sql).fetchall()

    def _emptied(self, connection: Any) -> set[str]:
        """Today's copy holds what the original wrote."""
        kinds = "type = 'table' AND name NOT LIKE 'sqlite_%' AND sql NOT LIKE 'CREATE VIRTUAL%'"
        was_in_a_transaction = connection.in_transaction
        try:
            schema = [sql for (sql,) in self._rows(connection, f"SELECT sql FROM sqlite_master WHERE {kinds}")]
            own = _own_tables(schema, [each for graph in self._graphs for each in _statements_of(graph)])
            for table in own:
                self._rows(connection, f'DELETE FROM "{table}"')
            if not was_in_a_transaction:
                connection.commit()
        except sqlite3.Error:
            return set()
        return own

    def is_for_the_copy(self, connection: Any, sql: str) -> bool:
        """Call it outside the run. No statement is let through to a file that is not in scratch."""
        file = self._rows(connection, "PRAGMA database_list")[0][2]
        if file and not os.path.realpath(file).startswith(self._scratch):
            return False
        if verb_of(sql) == "create" and "if not exists" in " ".join(sql.lower().split()):
            return True
        if (database := file or id(connection)) not in self._by_database:
            self._connections.append(None if file else connection)
            self._by_database[database] = self._emptied(connection)
        return bool(tables := tables_in(sql)) and tables <= self._by_database[database]

    def writes_to(self, table: str) -> Iterator[Any]:
        """The recorded parameters."""
        statements = (each for graph in self._graphs for each in _statements_of(graph))
        return (each.parameters for each in statements if changes_rows(each.sql) and table in tables_in(each.sql))

    @property
    def names(self) -> set[str]:
        return {name for own in self._by_database.values() for name in own}
