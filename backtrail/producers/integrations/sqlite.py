"""Records SQLite's statements and their rows. Its classes are patched, so connections that are already open count.

In a replay a connection is to a scratch copy, and statements do not reach it.
"""

import contextvars
import os
from typing import Any, Final
from urllib.parse import quote

from backtrail.producers.capture.statements import forget_transaction, is_in_memory, path_of_database
from backtrail.producers.capture.uncaptured import audit_listeners, report_use
from backtrail.producers.hooking.patching import Function, replace, replace_builtin
from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.integrations._sqlite_connections import (
    note_connection,
    noting_options,
    patch_connection,
    standing_for,
)
from backtrail.producers.integrations._sqlite_cursors import CursorHooks, selecting
from backtrail.producers.port.origins import carried_origin, origin
from backtrail.producers.port.scope import (
    CURRENT,
    current,
    current_lane,
    current_replay,
    entered,
)

_MAX_COPIED_BYTES: Final = 256 * 1024**2


def _connecting(connect: Function) -> Function:
    def to_a_copy(database: Any, *args: Any, **options: Any) -> Any:
        replay, name = current_replay(), os.fsdecode(database)
        if replay is None or is_in_memory(name):
            return connect(database, *args, **options)
        path = path_of_database(name)
        standing_for(name)
        with entered(None):
            if os.path.isfile(path) and os.path.getsize(path) > _MAX_COPIED_BYTES:
                replay.account_for(path)  # no recorded statement reaches it
                copy, options = f"file:{quote(path)}?immutable=1", {**options, "uri": True}
            else:
                replay.scratch_copy(f"{path}-wal")
                copy = replay.scratch_copy(path)
            connection = connect(copy, *args, **options)
        forget_transaction(connection)
        return connection

    return to_a_copy


def _patch(module: Any) -> None:
    CursorHooks(module).install()
    patch_connection(module.Connection)
    audit_listeners.update(dict.fromkeys(("sqlite3.connect", "sqlite3.connect/handle"), note_connection))
    for name in ("backup", "blobopen", "serialize"):  # these reach the database with no statement
        report_use(module.Connection, name, f"SQLite's {name}", stops_a_replay=False)
    if current_replay():
        replace(module, "connect")(_connecting)
    replace_builtin(module, "connect", noting_options)
    module.dbapi2.connect = module.connect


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
        return sqlite3.Row(connection.execute(selecting(names)), values)
    finally:
        connection.close()


INTEGRATION: Final = Integration(
    name="sqlite",
    versions="the standard library's sqlite3, and aiosqlite 0.19 or later",
    patches={"sqlite3": _patch, "aiosqlite": _patch_aiosqlite},
    forms={"sqlite3:Row": Form(_read_row, _make_row)},
    conduits=["aiosqlite"],
)
