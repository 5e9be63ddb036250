"""Records psycopg 3's statements and their rows. In a replay its connections and pools reach no server.

A recording leaves the cursor as it is, and reads the rows beside it. A replay gives the cursor a stand-in for its
result, so that psycopg's own fetching and row factories still do the rest.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import zip_longest
from typing import Any, Final

from backtrail.common.interruptions import pass_on_interruption
from backtrail.producers.capture.connection_settings import note_state
from backtrail.producers.capture.statements import (
    MAX_ROWS,
    Table,
    connecting,
    holds_several_statements,
    is_live_here,
    made_up_result,
    statement,
    stays_offline,
)
from backtrail.producers.capture.uncaptured import notice, report_use
from backtrail.producers.hooking.guard import contained, read_ahead
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.integrations._psycopg_details import FORMS, SYSTEM, patch_details
from backtrail.producers.integrations._psycopg_offline import (
    IDLE,
    TUPLES_OK,
    OfflineConnection,
    commanding_offline,
    fill_cursor,
    moving_to_another_result,
    new_offline_connection,
    query_text,
    quoting_offline,
    waiting_offline,
)
from backtrail.producers.port.boundary import cross, cross_async
from backtrail.producers.port.scope import current, current_replay, process


def _is_offline(connection: Any) -> bool:
    return isinstance(connection.pgconn, OfflineConnection) or not is_live_here()


def _read(cursor: Any) -> dict[str, Any]:
    """A statement can have several results. The agent's cursor is at the first, and is left there."""
    recorded = _read_current_result(cursor)
    if len(cursor._results) > 1:
        try:
            recorded["later_results"] = [_read_current_result(cursor) for _ in iter(cursor.nextset, None)]
        finally:
            cursor._select_current_result(0)
    return recorded


def _read_current_result(cursor: Any) -> dict[str, Any]:
    result, facts = cursor.pgresult, {"rowcount": cursor.rowcount, "status": cursor.statusmessage or ""}
    facts["in_transaction"] = cursor.connection.pgconn.transaction_status != IDLE
    if result is None or result.status != TUPLES_OK:
        return Table(facts=facts).recorded()
    facts["types"] = [[result.ftype(n), result.fmod(n), result.fsize(n)] for n in range(result.nfields)]
    names = [column.name for column in cursor.description]
    try:
        rows = cursor._tx.load_rows(0, result.ntuples, tuple) if result.ntuples <= MAX_ROWS else None
    except Exception as error:  # the agent meets it when it fetches
        pass_on_interruption(error)
        rows = None
    # What has no encoding is recorded as missing, and stops a replay.
    return Table(names, rows, facts).recorded() if rows is not None else {"too_many_rows": object()}


def _plain(value: Any) -> Any:
    """Parameters, without the wrappers that only say how to send them."""
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.obj if type(value).__module__.startswith("psycopg.") and hasattr(value, "obj") else value


def _as_sent(cursor: Any, query: Any, rows: Iterable[Any]) -> list[tuple[object, object]]:
    """By psycopg's own adapters, which raise for what they cannot send."""
    found: list[tuple[object, object]] = []
    for row in rows:
        converted = cursor._query_cls(sys.modules["psycopg.adapt"].Transformer(cursor.adapters))
        converted.convert(query, row)
        found += zip_longest(converted.types, (each and bytes(each) for each in converted.params or ()))
    return found


class _Execution:
    """One call of `execute` or `executemany`, sync or async."""

    def __init__(
        self, execute: Function, cursor: Any, query: Any, args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._cursor, self._sql, self.has_run = cursor, query_text(query), False
        given = args[0] if args else options.pop("params", options.pop("params_seq", None))
        self.parameters: Any
        listed, self.parameters = read_ahead(execute, given) if isinstance(given, Iterator) else (given, given)
        if current_replay():  # whose connection never sends the BEGIN that would say so
            note_state(cursor.connection, "begins with", cursor.connection._get_tx_start_command())
            note_state(cursor.connection, "autocommit", cursor.connection.autocommit)
        self.statement = statement(
            SYSTEM,
            cursor.connection,
            self._sql,
            _plain(listed),
            lambda writes: {"autocommit": cursor.connection.autocommit} if writes else {},
        )
        if self.statement and current_replay():
            rows = listed if execute.__name__ == "executemany" else [listed]
            self.statement.call = self.statement.call._replace(as_sent=partial(_as_sent, cursor, query, rows))
        is_a_batch = options.get("returning") and isinstance(listed, Sized) and len(listed) > 1
        self._has_several_results = bool(is_a_batch) or holds_several_statements(self._sql)
        if cursor.connection._pipeline and self.statement:
            notice("psycopg's pipeline mode")

    def result(self) -> dict[str, Any]:
        self.has_run = True
        with contained("a statement's rows"):
            return _read(self._cursor)
        return {"too_many_rows": object()}

    def stand_in(self) -> dict[str, Any]:
        return made_up_result(self._sql).recorded()

    def settle(self, recorded: Mapping[str, Any]) -> None:
        if not self.has_run:
            fill_cursor(self._cursor, recorded, has_several_results=self._has_several_results)


def _executing(execute: Function) -> Function:
    def captured(self: Any, query: Any, *args: Any, **options: Any) -> Any:
        if not (current() or current_replay()) or self.closed or self.connection.closed:
            return execute(self, query, *args, **options)
        execution = _Execution(execute, self, query, args, options)

        def real() -> dict[str, Any]:
            execute(self, query, execution.parameters, **options)
            return execution.result()

        if execution.statement:
            execution.settle(execution.statement.run(real, execution.stand_in))
        elif _is_offline(self.connection):
            execution.settle(execution.stand_in())
        else:
            execute(self, query, execution.parameters, **options)
        return self if execute.__name__ == "execute" else None

    return captured


def _executing_async(execute: Function) -> Function:
    async def captured(self: Any, query: Any, *args: Any, **options: Any) -> Any:
        if not (current() or current_replay()) or self.closed or self.connection.closed:
            return await execute(self, query, *args, **options)
        execution = _Execution(execute, self, query, args, options)

        async def real() -> dict[str, Any]:
            await execute(self, query, execution.parameters, **options)
            return execution.result()

        if execution.statement:
            execution.settle(await execution.statement.run_async(real, execution.stand_in))
        elif _is_offline(self.connection):
            execution.settle(execution.stand_in())
        else:
            await execute(self, query, execution.parameters, **options)
        return self if execute.__name__ == "execute" else None

    return captured


def _ending_of_block(block: Any, kind: Any = None, *_: Any) -> tuple[Any, str]:
    is_undone = bool(kind or block.force_rollback)
    if block._outer_transaction:
        return block._conn, "ROLLBACK" if is_undone else "COMMIT"
    verb = "ROLLBACK TO" if is_undone and not process.replays_an_older_run else "RELEASE"
    return block._conn, f"{verb} {block.savepoint_name}"


def _beginning_a_block(begin: Function) -> Function:
    def captured(block: Any) -> None:
        begin(block)
        if current() and not block._outer_transaction:
            statement(SYSTEM, block._conn, f"SAVEPOINT {block.savepoint_name}")

    return captured


Ending = Callable[..., tuple[Any, str]]  # from a method's arguments, the connection and the statement that it runs


def _ending(describe: Ending, end: Function) -> Function:
    """A replay runs it too, on its stand-in, so that psycopg's own idea of the transaction stays right."""

    def captured(*args: Any) -> Any:
        results = []

        def real() -> dict[str, Any]:
            results.append(end(*args))
            return {}

        if current() and (described := statement(SYSTEM, *describe(*args))):
            described.run(real, dict)
        return results[0] if results else end(*args)

    return captured


def _ending_async(describe: Ending, end: Function) -> Function:
    async def captured(*args: Any) -> Any:
        results = []

        async def real() -> dict[str, Any]:
            results.append(await end(*args))
            return {}

        if current() and (described := statement(SYSTEM, *describe(*args))):
            await described.run_async(real, dict)
        return results[0] if results else await end(*args)

    return captured


def _connect(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    made = []
    if attempt := connecting(SYSTEM):
        cross(*attempt, lambda: made.append(real(*args, **kwargs)), lambda: None)
    return made[0] if made else new_offline_connection(args, kwargs) if stays_offline() else real(*args, **kwargs)


async def _connect_async(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    made = []

    async def really() -> None:
        made.append(await real(*args, **kwargs))

    if attempt := connecting(SYSTEM):
        await cross_async(*attempt, really, lambda: None)
    return made[0] if made else new_offline_connection(args, kwargs) if stays_offline() else await real(*args, **kwargs)


def _patch(module: Any) -> None:
    patch_details(module, _plain)
    replace(module.transaction.BaseTransaction, "_push_savepoint")(_beginning_a_block)
    for prefix, executing, ending, connect in (
        ("", _executing, _ending, _connect),
        ("Async", _executing_async, _ending_async, _connect_async),
    ):
        connection, cursor = getattr(module, f"{prefix}Connection"), getattr(module, f"{prefix}Cursor")
        intercept(connection.connect.__func__, connect)
        replace(cursor, "execute")(executing)
        replace(cursor, "executemany")(executing)
        replace(connection, "commit")(partial(ending, lambda own: (own, "COMMIT")))
        replace(connection, "rollback")(partial(ending, lambda own: (own, "ROLLBACK")))
        block = getattr(module, f"{prefix}Transaction")
        replace(block, "__aexit__" if prefix else "__exit__")(partial(ending, _ending_of_block))
        for name in ("copy", "stream"):
            report_use(cursor, name, f"psycopg's {name}")
        report_use(getattr(module, f"{prefix}ServerCursor"), "execute", "psycopg's server-side cursor")
        if current_replay():
            replace(cursor, "nextset")(moving_to_another_result)
            replace(connection, "wait")(waiting_offline)
            replace(connection, "_exec_command")(commanding_offline)
    for quoted in ("Identifier", "Literal") if current_replay() else ():
        replace(getattr(module.sql, quoted), "as_bytes")(quoting_offline)


INTEGRATION: Final = Integration(
    name="psycopg",
    versions="psycopg 3.2 or later",
    patches={"psycopg": _patch},
    forms=FORMS,
    conduits=["psycopg", "psycopg_pool"],
)
