"""Stand-ins for libpq's connection and result, with which psycopg works in a replay and reaches no server."""

import os
import sys
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from backtrail.producers.capture.connection_settings import note_opened
from backtrail.producers.capture.statements import MAX_ROWS, Table, verb_of
from backtrail.producers.hooking.guard import for_the_agent
from backtrail.producers.hooking.patching import Function
from backtrail.producers.port.functions import is_async
from backtrail.producers.port.scope import current_replay

_USED_IN_A_REPLAY = ("autocommit", "row_factory", "cursor_factory")
_OK, _BAD = 0, 1  # of a connection
IDLE, _IN_TRANSACTION = 0, 2
_COMMAND_OK, TUPLES_OK = 1, 2


class OfflineConnection:
    """Stands for libpq's connection."""

    status, transaction_status, pipeline_status = _OK, IDLE, 0
    server_version, protocol_version, backend_pid = 160_000, 3, 0
    db = user = host = hostaddr = port = options = password = error_message = b""
    _encoding, used_gssapi = "utf-8", False
    info: Sequence[Any] = ()

    def parameter_status(self, name: bytes) -> bytes | None:
        return {b"client_encoding": b"UTF8", b"standard_conforming_strings": b"on", b"TimeZone": b"UTC"}.get(name)

    def finish(self) -> None:
        self.status = _BAD


class _Result:
    """Stands for libpq's result."""

    def __init__(self, table: Table) -> None:
        self._table, self.nfields, self.ntuples = table, len(table.columns), len(table.rows)
        self.status = TUPLES_OK if table.columns else _COMMAND_OK
        self.command_status = table.facts.get("status", "").encode()
        self.command_tuples = table.facts.get("rowcount", len(table.rows))
        self.rows = table.rows

    def _type(self, column: int) -> Sequence[int]:
        return list(self._table.facts["types"][column]) if "types" in self._table.facts else (25, -1, -1)

    def fname(self, column: int) -> bytes:
        return self._table.columns[column].encode()

    def ftype(self, column: int) -> int:
        return self._type(column)[0]

    def fmod(self, column: int) -> int:
        return self._type(column)[1]

    def fsize(self, column: int) -> int:
        return self._type(column)[2]


class _Transformer:
    """Stands for what reads rows from the cursor's current result."""

    encoding = "utf-8"

    def __init__(self, result: _Result, *, lacks_later_results: bool) -> None:
        self._rows, self.lacks_later_results = result.rows, lacks_later_results

    def set_pgresult(self, result: _Result | None, **_: object) -> None:
        self._rows = result.rows if result else ()

    def load_row(self, position: int, make_row: Function) -> Any:
        return make_row(self._rows[position])

    def load_rows(self, start: int, end: int, make_row: Function) -> list[Any]:
        return list(map(make_row, self._rows[start:end]))


def fill_cursor(cursor: Any, recorded: Mapping[str, Any], *, has_several_results: bool) -> None:
    results = [recorded, *recorded.get("later_results", ())]
    if any("too_many_rows" in each for each in results) and (replay := current_replay()):
        replay.lack(f"the rows of a statement that gave more than {MAX_ROWS}, or that could not be read")
    table = Table.restored(recorded)
    cursor._reset()
    cursor._results = [_Result(table), *(_Result(Table.restored(each)) for each in results[1:])]
    cursor.pgresult = first = cursor._results[0]
    cursor._tx = _Transformer(first, lacks_later_results=has_several_results and len(results) == 1)
    cursor._last_query = None
    cursor._statusmessage, cursor._rowcount = first.command_status, first.command_tuples
    cursor._make_row = cursor._make_row_maker()
    if table.facts.get("in_transaction") and isinstance(cursor.connection.pgconn, OfflineConnection):
        cursor.connection.pgconn.transaction_status = _IN_TRANSACTION


def moving_to_another_result(move: Function) -> Function:
    """Release 2.0.0 recorded only a statement's first result."""

    def checked(self: Any) -> Any:
        if getattr(getattr(self, "_tx", None), "lacks_later_results", False) and (replay := current_replay()):
            replay.lack("the later results of a statement, of which only the first was recorded")
        return move(self)

    return checked


def query_text(query: Any) -> str:
    if isinstance(query, str | bytes):
        return os.fsdecode(query)
    return str(query.as_string(None)) if hasattr(query, "as_string") else repr(query)


def new_offline_connection(args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """`args` are the class and, as a rule, the server's address."""
    connection = args[0](OfflineConnection())
    unused = {name: value for name, value in options.items() if name not in _USED_IN_A_REPLAY}
    note_opened(connection, {"address and password": args[1] if args[1:] else unused.pop("conninfo", ""), **unused})
    connection._autocommit = bool(options.get("autocommit"))
    for name in ("row_factory", "cursor_factory"):
        if options.get(name):
            setattr(connection, name, options[name])
    if options.get("context"):
        connection._adapters = sys.modules["psycopg.adapt"].AdaptersMap(options["context"].adapters)
    return connection


def commanding_offline(command: Function) -> Function:
    def offline(self: Any, sql: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(self.pgconn, OfflineConnection):
            return command(self, sql, *args, **options)
        status = {"begin": _IN_TRANSACTION, "commit": IDLE, "rollback": IDLE}.get(verb_of(query_text(sql)))
        if status is not None and " TO " not in query_text(sql):
            self.pgconn.transaction_status = status
        return iter(())

    return offline


def _without_a_socket(steps: Generator[Any, Any, Any]) -> Any:
    try:
        for_the_agent(next, steps)
    except StopIteration as finished:
        return finished.value
    raise RuntimeError("a replay's connection has no server to wait for")


def waiting_offline(wait: Function) -> Function:
    def offline(self: Any, steps: Any, *args: Any, **options: Any) -> Any:
        return (
            _without_a_socket(steps)
            if isinstance(self.pgconn, OfflineConnection)
            else wait(self, steps, *args, **options)
        )

    async def offline_async(self: Any, steps: Any, *args: Any, **options: Any) -> Any:
        is_offline = isinstance(self.pgconn, OfflineConnection)
        return _without_a_socket(steps) if is_offline else await wait(self, steps, *args, **options)

    return offline_async if is_async(wait) else offline


def quoting_offline(as_bytes: Function) -> Function:
    """libpq quotes names and values through a connection, if it is given one."""

    def offline(self: Any, context: Any = None) -> Any:
        connection = getattr(context, "connection", None)
        return as_bytes(self, None if connection and isinstance(connection.pgconn, OfflineConnection) else context)

    return offline
