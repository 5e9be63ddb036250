"""Records asyncpg's statements and their rows. In a replay its connections and pools reach no server."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, Final

from backtrail.producers.capture.connection_settings import note_opened, note_state
from backtrail.producers.capture.statements import (
    connecting,
    is_connection_setup,
    is_live_here,
    made_up_result,
    statement,
    stays_offline,
    verb_of,
)
from backtrail.producers.capture.uncaptured import report_use
from backtrail.producers.hooking.guard import read_ahead
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.port.boundary import cross, cross_async, outermost_scope
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current, current_replay, entered

_SYSTEM: Final = "postgresql"
_FETCHING: Final = ("fetch", "fetchrow", "fetchval", "fetchmany")


class _OfflineProtocol:
    queries_count = 0

    def __init__(self, record_class: type) -> None:
        self._record_class, self._is_open = record_class, True

    def get_settings(self) -> SimpleNamespace:
        return SimpleNamespace(server_version="16.0")

    def get_record_class(self) -> type:
        return self._record_class

    def is_connected(self) -> bool:
        return self._is_open

    def is_in_transaction(self) -> bool:
        return False

    _is_cancelling = is_in_transaction

    def abort(self) -> None:
        self._is_open = False

    async def close(self, timeout: float | None) -> None:
        self.abort()


def _is_offline(connection: Any) -> bool:
    return isinstance(connection._protocol, _OfflineProtocol) or not is_live_here()


def _read_record(record: Any) -> Fields:
    return {"columns": [{name: value} for name, value in record.items()]}


def _make_record(asyncpg: Any, fields: Fields) -> Any:
    names, values = zip(*(pair for column in fields["columns"] for pair in column.items()), strict=True)
    return asyncpg.protocol.protocol._create_record({name: at for at, name in enumerate(names)}, values)


def _stand_in(method: str, sql: str) -> dict[str, Any]:
    table, asyncpg = made_up_result(sql), sys.modules["asyncpg"]
    records = [_make_record(asyncpg, {"columns": [{"answer": row[0]}]}) for row in table.rows]
    first = records[0] if records else None
    results = {"fetchrow": first, "fetchval": first and first[0], "execute": verb_of(sql).upper(), "executemany": None}
    return {"result": results.get(method, records), "status": ""}


async def _run(
    connection: Any, method: str, sql: str, args: tuple[Any, ...], call: Callable[[], Awaitable[dict[str, Any]]]
) -> dict[str, Any]:
    async def real() -> dict[str, Any]:
        return await call() | {"in_transaction": connection.is_in_transaction()}

    stand_in = partial(_stand_in, method, sql)
    if current_replay():
        note_state(connection, "method", method)
    if described := statement(_SYSTEM, connection, sql, list(args)):
        return dict(await described.run_async(real, stand_in))
    return stand_in() if _is_offline(connection) else await call()


def _read_ahead(method: Function, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The arguments to record, and those to pass on."""
    pairs = [read_ahead(method, each) if isinstance(each, Iterator) else (each, each) for each in args]
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def _on_a_connection(name: str, method: Function) -> Function:
    async def captured(self: Any, *given: Any, **options: Any) -> Any:
        for keyword in ("command" if name == "executemany" else "query", "args")[len(given) :]:
            given += (options.pop(keyword),) if keyword in options and (given or keyword != "args") else ()
        if not ((current() or current_replay()) and given and isinstance(given[0], str)) or self.is_closed():
            return await method(self, *given, **options)
        query, args = given[0], given[1:]
        listed, args = _read_ahead(method, args)

        async def call() -> dict[str, Any]:
            return {"result": await method(self, query, *args, **options)}

        return (await _run(self, name, query, listed, call))["result"]

    return captured


def _on_a_prepared_statement(name: str, method: Function) -> Function:
    async def captured(self: Any, *args: Any, **options: Any) -> Any:
        if not (current() or current_replay()):
            return await method(self, *args, **options)
        listed, args = _read_ahead(method, args)

        async def call() -> dict[str, Any]:
            return {"result": await method(self, *args, **options), "status": self.get_statusmsg() or ""}

        answer = await _run(self._connection, name, self._query, listed, call)
        self._last_status = answer["status"].encode() or None
        return answer["result"]

    return captured


def _describing(get_attributes: Function) -> Function:
    def captured(self: Any) -> Any:
        scope, types = outermost_scope(), sys.modules["asyncpg.types"]
        made_up = tuple(
            types.Attribute(name, types.Type(25, "text", "scalar", "")) for name in made_up_result(self._query).columns
        )
        if scope is None or is_connection_setup(self._query):
            return made_up if self._state is None else get_attributes(self)
        return cross(scope, _description_of(self._query), partial(get_attributes, self), lambda: made_up)

    return captured


def _description_of(sql: str) -> ToolCall:
    return ToolCall(_SYSTEM, {"statement": f"DESCRIBE {sql}"}, role="database", incidental=True)


def _patch_prepared(module: Any) -> None:
    prepared = module.prepared_stmt.PreparedStatement
    for name in (*_FETCHING, "executemany"):
        replace(prepared, name)(partial(_on_a_prepared_statement, name))
    replace(prepared, "get_attributes")(_describing)

    class Unprepared(prepared):  # type: ignore[misc,valid-type]
        def __init__(self, connection: Any, query: str) -> None:
            module.connresource.ConnectionResource.__init__(self, connection)
            self._query, self._state, self._last_status = query, None, None

        def _check_open(self, method: str) -> None:
            """It is never closed."""

        def __del__(self) -> None:
            """No server holds anything for it."""

    @replace(module.Connection, "prepare")
    def _(prepare: Function) -> Function:
        async def captured(self: Any, query: str, **options: Any) -> Any:
            made = []

            async def really() -> None:
                made.append(await prepare(self, query, **options))

            if (scope := outermost_scope()) and not is_connection_setup(query):  # a statement with a fault fails here
                call = ToolCall(_SYSTEM, {"statement": f"PREPARE {query}"}, role="database", incidental=True)
                await cross_async(scope, call, really, lambda: None)
            if made:
                return made[0]
            return Unprepared(self, query) if _is_offline(self) else await prepare(self, query, **options)

        return captured


def _patch(module: Any) -> None:
    for name in (*_FETCHING, "execute", "executemany"):
        replace(module.Connection, name)(partial(_on_a_connection, name))
    for name in (
        "cursor",
        "copy_from_query",
        "copy_from_table",
        "copy_to_table",
        "copy_records_to_table",
        "add_listener",
    ):
        report_use(module.Connection, name, f"asyncpg's {name}")
    _patch_prepared(module)

    @replace(module.connect_utils, "_connect")
    def _(connect: Function) -> Function:
        async def captured(**options: Any) -> Any:
            made = []

            async def really() -> None:
                made.append(await connect(**options))

            if attempt := connecting(_SYSTEM):
                await cross_async(*attempt, really, lambda: None)
            if made or not stays_offline():
                return made[0] if made else await connect(**options)
            config = SimpleNamespace(**options)
            protocol = _OfflineProtocol(options["record_class"])
            connection = options["connection_class"](protocol, None, options["loop"], None, config, None)
            note_opened(connection, {name: value for name, value in options.items() if name != "loop"})
            return connection

        return captured

    def unless_offline(set_up: Function) -> Function:
        async def skipped(self: Any, *args: Any, **options: Any) -> Any:
            with entered(None):
                return None if isinstance(self._protocol, _OfflineProtocol) else await set_up(self, *args, **options)

        return skipped

    for name in ("set_type_codec", "set_builtin_type_codec", "reload_schema_state"):
        replace(module.Connection, name)(unless_offline)


INTEGRATION: Final = Integration(
    name="asyncpg",
    versions="asyncpg 0.30 or later",
    patches={"asyncpg": _patch},
    forms={
        **{f"{module}:Record": Form(_read_record, _make_record) for module in ("asyncpg", "asyncpg.protocol.record")},
        "asyncpg.pgproto.pgproto:UUID": Form(
            lambda id_: {"hex": id_.hex}, lambda pg, fields: pg.pgproto.pgproto.UUID(fields["hex"])
        ),
    },
    conduits=["asyncpg"],
)
