"""Records SQLite's statements and their rows. Its classes are patched, so connections that are already open count.

Rows are read a batch ahead of the agent. In a replay a connection is to a scratch copy, and statements do not reach it.
"""

import contextvars
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, Final
from urllib.parse import quote, unquote, urlsplit
from weakref import WeakKeyDictionary

from backtrail.common.interruptions import pass_on_interruption
from backtrail.producers.capture.statements import Table, is_in_memory, statement
from backtrail.producers.capture.uncaptured import report_use
from backtrail.producers.hooking.guard import for_the_agent
from backtrail.producers.hooking.interpreter import make_mutable
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.origins import carried_origin, origin
from backtrail.producers.port.scope import (
    CURRENT,
    context_scope,
    current,
    current_lane,
    current_replay,
    entered,
)

_FIRST_BATCH_ROWS: Final = 200
_MAX_BATCH_ROWS: Final = 20_000
_MAX_COPIED_BYTES: Final = 256 * 1024**2

_NO_ROW: Final = object()


class _Result:
    """What is left of a statement's rows."""

    def __init__(self, recorded: Mapping[str, Any]) -> None:
        table = Table.restored(recorded)
        self.columns, self.rows, self.facts = table.columns, deque(table.rows), dict(table.facts)
        self.batch_rows = _FIRST_BATCH_ROWS
        self.is_closed = False


class _Hooks:
    def __init__(self, module: Any) -> None:
        self._cursor, self._connection = module.Cursor, module.Connection
        self._real = SimpleNamespace(
            **{name: getattr(module.Cursor, name) for name in dir(module.Cursor) if name != "__class__"}
        )
        self._new_cursor = module.Connection.cursor
        self._results: WeakKeyDictionary[Any, _Result] = WeakKeyDictionary()

    def _batch(self, cursor: Any, size: int) -> dict[str, Any]:
        """An error in a later row is kept for the moment at which the agent would have met it."""
        rows: list[Any] = []
        facts: dict[str, Any] = {}
        factory, cursor.row_factory = cursor.row_factory, None
        try:
            while len(rows) < size:
                rows.append(self._real.__next__(cursor))
            facts["more"] = True
        except StopIteration:
            pass
        except Exception as error:
            pass_on_interruption(error)
            facts["error"] = error
        finally:
            cursor.row_factory = factory
        facts |= {name: getattr(self._real, name).__get__(cursor) for name in ("rowcount", "lastrowid")}
        facts["in_transaction"] = cursor.connection.in_transaction
        return Table([column[0] for column in cursor.description or ()], rows, facts).recorded()

    def _executing(self, name: str) -> Function:
        execute = getattr(self._real, name)

        def captured(cursor: Any, sql: Any, /, *args: Any) -> Any:
            if self._results:
                self._results.pop(cursor, None)
            if not context_scope() or not isinstance(sql, str):
                return execute(cursor, sql, *args)
            if name == "executemany" and args and isinstance(args[0], Iterator):
                args = (list(args[0]), *args[1:])
            if (described := statement("sqlite", cursor.connection, sql, args[0] if args else None)) is None:
                return execute(cursor, sql, *args)
            ran = []

            def real() -> dict[str, Any]:
                ran.append(execute(cursor, sql, *args))
                return self._batch(cursor, _FIRST_BATCH_ROWS)

            result = _Result(described.run(real, stand_in=real))
            if not ran:  # this gives the cursor its description, from which a Row takes its names
                self._real.execute(cursor, _selecting(result.columns) + " WHERE 0" if result.columns else "")
            result.facts["is_real"] = bool(ran)
            self._results[cursor] = result
            return cursor

        return captured

    def _next(self, cursor: Any) -> Any:
        result = self._results.get(cursor) if self._results else None
        if result is None or result.is_closed:
            return for_the_agent(self._real.__next__, cursor)
        # This raises what reading a row would, if the connection is closed or belongs to another thread.
        for_the_agent(self._new_cursor, cursor.connection)
        if not result.rows and result.facts.pop("more", False):
            self._read_more(cursor, result)
        if result.rows:
            row = result.rows.popleft()
            return cursor.row_factory(cursor, row) if cursor.row_factory else row
        raise result.facts.pop("error", StopIteration)

    def _read_more(self, cursor: Any, result: _Result) -> None:
        result.batch_rows = min(result.batch_rows * 10, _MAX_BATCH_ROWS)
        real, scope = partial(self._batch, cursor, result.batch_rows), current()
        call = ToolCall("sqlite", {"statement": "more rows"}, role="database", incidental=bool(origin().library))
        is_unrecorded = scope is None or (current_replay() and result.facts["is_real"])
        more = _Result(real() if is_unrecorded or scope is None else cross(scope, call, real))
        result.rows, result.facts = more.rows, result.facts | more.facts

    def _fetching(self, name: str) -> Function:
        fetch = getattr(self._real, name)

        def captured(cursor: Any, *args: Any, **kwargs: Any) -> Any:
            if not (self._results and cursor in self._results):
                return fetch(cursor, *args, **kwargs)
            rows = iter(partial(self._next, cursor), _NO_ROW)
            if name == "fetchmany":
                return list(islice(rows, next(iter((*args, *kwargs.values())), cursor.arraysize)))
            return next(rows, None) if name == "fetchone" else list(rows)

        return captured

    def _fact(self, name: str) -> property:
        def read(cursor: Any) -> Any:
            result = self._results.get(cursor) if self._results else None
            return result.facts[name] if result else getattr(self._real, name).__get__(cursor)

        return property(read)

    def _close(self, cursor: Any) -> None:
        self._real.close(cursor)
        if result := self._results.get(cursor):
            result.rows.clear()
            result.is_closed = True

    def _shortcut(self, name: str) -> Function:
        """A connection's own method would run the statement in native code, past the cursor's."""
        new_cursor = self._connection.cursor
        return lambda connection, /, *args: getattr(new_cursor(connection), name)(*args)

    def _ending(self, sql: Callable[..., str], end: Function, gives: bool | None = None) -> Function:
        def captured(connection: Any, /, *args: Any) -> Any:
            described = statement("sqlite", connection, sql(*args)) if context_scope() else None
            if described is None:
                return end(connection, *args)
            described.run(lambda: {"result": end(connection, *args) or None}, lambda: {"result": None})
            return gives  # and not recorded, since `false` would read as a commit that failed

        return captured

    def install(self) -> None:
        cursor, connection = self._cursor, self._connection
        make_mutable(cursor)
        make_mutable(connection)
        for name in ("execute", "executemany", "executescript"):
            setattr(cursor, name, self._executing(name))
            setattr(connection, name, self._shortcut(name))
        for name in ("fetchone", "fetchmany", "fetchall"):
            setattr(cursor, name, self._fetching(name))
        cursor.__next__, cursor.close = lambda own: self._next(own), lambda own: self._close(own)
        cursor.rowcount, cursor.lastrowid = self._fact("rowcount"), self._fact("lastrowid")
        connection.commit = self._ending(lambda: "COMMIT", connection.commit)
        connection.rollback = self._ending(lambda: "ROLLBACK", connection.rollback)
        connection.__exit__ = self._ending(
            lambda kind, *_: "ROLLBACK" if kind else "COMMIT", connection.__exit__, gives=False
        )


def _selecting(columns: Sequence[str]) -> str:
    return "SELECT " + ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in columns)


def _connecting(connect: Function) -> Function:
    def to_a_copy(database: Any, *args: Any, **options: Any) -> Any:
        replay, name = current_replay(), os.fsdecode(database)
        if replay is None or is_in_memory(name):
            return connect(database, *args, **options)
        path = os.path.abspath(unquote(urlsplit(name).path) if name.startswith("file:") else name)
        with entered(None):
            if os.path.isfile(path) and os.path.getsize(path) > _MAX_COPIED_BYTES:
                replay.account_for(path)  # no recorded statement reaches it
                return connect(f"file:{quote(path)}?immutable=1", *args, **{**options, "uri": True})
            replay.scratch_copy(f"{path}-wal")
            return connect(replay.scratch_copy(path), *args, **options)

    return to_a_copy


def _patch(module: Any) -> None:
    _Hooks(module).install()
    for name in ("backup", "blobopen", "serialize"):  # these reach the database with no statement
        report_use(module.Connection, name, f"SQLite's {name}", stops_a_replay=False)
    if current_replay():
        replace(module, "connect")(_connecting)
        replace(module.dbapi2, "connect")(_connecting)


def _patch_aiosqlite(module: Any) -> None:
    """It runs every statement on a thread of its own, which must know the run, the lane and the asker."""

    def carrying(execute: Function) -> Function:
        async def carried(self: Any, function: Function, *args: Any, **kwargs: Any) -> Any:
            scope = current()
            context = contextvars.copy_context()
            context.run(CURRENT.set, scope and scope._replace(lane=current_lane(scope)))
            context.run(carried_origin.set, scope and origin())
            return await execute(self, context.run, function, *args, **kwargs)

        return carried

    replace(module.Connection, "_execute")(carrying)


def _read_row(row: Any) -> Fields:
    """Each value stands under its column's name, where redaction's field rules look. Names can repeat."""
    return {"columns": [{name: value} for name, value in zip(row.keys(), row, strict=True)]}


def _make_row(sqlite3: Any, fields: Fields) -> Any:
    """A row takes its names from a cursor. They are quoted, and the database is in memory."""
    names, values = zip(*(pair for column in fields["columns"] for pair in column.items()), strict=True)
    connection = sqlite3.connect(":memory:")
    try:
        return sqlite3.Row(connection.execute(_selecting(names)), values)
    finally:
        connection.close()


INTEGRATION: Final = Integration(
    name="sqlite",
    versions="the standard library's sqlite3, and aiosqlite 0.19 or later",
    patches={"sqlite3": _patch, "aiosqlite": _patch_aiosqlite},
    forms={"sqlite3:Row": Form(_read_row, _make_row)},
    conduits=["aiosqlite"],
)
