"""What every database's integration shares: how a statement is described, and what becomes of transactions.

A write inside an open transaction is `uncommitted`, and the commit is a side effect of its own.
"""

import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final, NamedTuple
from urllib.parse import unquote, urlsplit

from backtrail.producers.capture.connection_settings import note_statement
from backtrail.producers.port.boundary import outermost_scope, through, through_async
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.producers.port.origins import is_called_from, is_importing, origin
from backtrail.producers.port.scope import current, current_lane, current_replay, entered, process
from backtrail.producers.port.transactions import (
    AFTER_A_FAILURE,
    AUTOCOMMIT,
    BESIDE_ANOTHER,
    NEVER_COMMITTED,
    UNDONE,
    Transaction,
)
from backtrail.producers.redaction.rules import SECRET_FIELDS
from backtrail.schemas.bodies import OBSERVED

MAX_ROWS: Final = 100_000  # of one statement, for a driver that holds them all at once
_COMMENTS_AND_TEXT: Final = re.compile(r"(?s)--[^\n]*|/\*.*?(?:\*/|\Z)|'(?:[^']|'')*'")
_READS: Final = ("select", "with", "values", "table", "show", "explain", "pragma", "describe", "fetch", "declare", "")
_CHANGES: Final = re.compile(r"\b(?:insert|(?<!for )(?<!key )update|delete|merge|replace into|nextval|setval)\b")
# These set up or tidy a connection, so whether they are run depends on whether a pool had one ready.
_CONNECTION_SETUP: Final = (
    "begin",
    "start",
    "savepoint",
    "release",
    "set",
    "reset",
    "discard",
    "deallocate",
    "close",
    "unlisten",
)
_UNDOING: Final = ("rollback", "abort")
_OF_THE_CATALOGUE: Final = re.compile(r"(?i)pg_catalog|information_schema|alembic_version|\Aselect 1\Z")
_NAMES_A_SECRET: Final = re.compile(rf"(?i)\b(?:{'|'.join(SECRET_FIELDS)})\b")
# What toolkits ask a new PostgreSQL connection. A replay makes new connections where the original had warm ones.
_HANDSHAKE: Final = {
    "version()": "PostgreSQL 16.0",
    "current_schema()": "public",
    "transaction isolation level": "read committed",
    "standard_conforming_strings": "on",
    "read_uncommitted": 0,
    "select 1": 1,
}


class Table(NamedTuple):
    """A statement's result."""

    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Any]] = ()
    facts: Mapping[str, Any] = {}  # the driver's own, such as a count of rows

    def recorded(self) -> dict[str, Any]:
        """Each value stands under its column's name, where redaction's field rules look. Names can repeat."""
        is_distinct = len(set(self.columns)) == len(self.columns)
        pairs = (zip(self.columns, row, strict=True) for row in self.rows)
        rows = [dict(row) if is_distinct else [{name: value} for name, value in row] for row in pairs]
        return {"rows": rows, "columns": list(self.columns), **self.facts}

    @classmethod
    def restored(cls, recorded: Mapping[str, Any]) -> "Table":
        def values(row: Any) -> tuple[Any, ...]:
            return tuple(row.values()) if isinstance(row, dict) else tuple(v for cell in row for v in cell.values())

        facts = {name: value for name, value in recorded.items() if name not in ("rows", "columns")}
        return cls(recorded["columns"], list(map(values, recorded["rows"])), facts)


def words_of(sql: str) -> str:
    return " ".join(_COMMENTS_AND_TEXT.sub(" ", sql).lower().replace(";", " ; ").split()).lstrip("( ")


def verb_of(sql: str) -> str:
    return re.split(r"\W", words_of(sql), maxsplit=1)[0]


def holds_several_statements(sql: str) -> bool:
    return ";" in sql and ";" in words_of(sql).strip("; ")


def changes_rows(sql: str) -> bool:
    return verb_of(sql) in ("insert", "update", "delete", "replace")


def is_a_write(sql: str) -> bool:
    verb = verb_of(sql)
    return bool(_CHANGES.search(words_of(sql))) if verb in _READS else verb not in (*_CONNECTION_SETUP, *_UNDOING)


def is_a_rollback(sql: str) -> bool:
    return verb_of(sql) in _UNDOING


def is_connection_setup(sql: str) -> bool:
    verb = verb_of(sql)
    is_a_setting = verb == "pragma" and "=" in sql
    is_a_toolkits = is_called_from(
        "sqlalchemy", ("first_connect", "initialize", "on_connect", "do_ping", "_do_ping_w_event")
    )
    return (
        verb in _CONNECTION_SETUP or is_a_setting or is_a_toolkits or not verb or is_called_from("asyncpg", ("reset",))
    )


def _weightiest_part(sql: str) -> str:
    """A script is what its first write is or, failing that, its first query. It may well begin with BEGIN or SET."""
    # Older runs took a script for its first statement, and must replay so.
    if ";" not in sql.rstrip("; \n") or process.replays_an_older_run:
        return sql
    if is_a_write(sql) and verb_of(sql) != "pragma":
        return sql
    parts = [part for part in words_of(sql).split(";") if part.strip()]
    writes = (part for part in parts if is_a_write(part) and verb_of(part) not in ("commit", "end", "pragma"))
    queries = (part for part in parts if verb_of(part) in ("select", "with", "values", "table"))
    return next(writes, None) or next(queries, sql)


def made_up_result(sql: str) -> Table:
    answer = next((value for question, value in _HANDSHAKE.items() if question in sql.lower()), None)
    return Table(["answer"], [] if answer is None else [[answer]]) if verb_of(sql) in _READS[:-1] else Table()


def _hiding_secrets(scope: Scope, sql: str, parameters: Any) -> Any:
    """Field rules find a secret by its name. One that is passed by position may be any of the texts."""
    if isinstance(parameters, list | tuple) and _NAMES_A_SECRET.search(sql) and is_a_write(sql):
        hide = scope.gateway.redactor.placeholder
        return [hide(p, "field") if isinstance(p, str) else _hiding_secrets(scope, sql, p) for p in parameters]
    return parameters


class Statement:
    """One statement, on its way across the gateway. `real` gives the recorded form of its result."""

    def __init__(self, scope: Scope, system: str, connection: object, *, sql: str, parameters: Any = None) -> None:
        """`system` is the kind of database. The files that a library keeps in SQLite are its own affair."""
        self._scope, self._connection, self._sql = scope, id(connection), sql
        self._transactions_key = (self._connection, scope.parent)
        sql, script = _weightiest_part(sql), sql
        verb = verb_of(sql)
        pending, is_asked_for = (
            scope.gateway.memo.open_transactions,
            script.strip("; \n") in scope.gateway.memo.asked_statements,
        )
        # What a model asked for is the agent's, whoever runs it, and so is the commit that follows.
        ends_its_write = self._connection in pending and system == "sqlite" and verb in ("commit", "rollback")
        is_the_agents = (is_asked_for or ends_its_write) and not process.replays_an_older_run
        is_librarys = bool(origin().library) and not is_the_agents
        self.ends_transaction = verb in ("commit", "end", *_UNDOING) and " to " not in words_of(sql)
        self._writes = is_a_write(sql) and not (is_librarys and system == "sqlite")
        # Ending a transaction that holds no write changes nothing, and pools do it as they please.
        self.is_recorded = self._connection in pending if self.ends_transaction else not is_connection_setup(sql)
        arguments = {
            "statement": script,
            **({"parameters": _hiding_secrets(scope, sql, parameters)} if parameters else {}),
        }
        effect = OBSERVED if self._writes else ""
        self.call = ToolCall(
            system, arguments, role="database", effect=effect, incidental=is_librarys, connection=connection
        )
        if self.ends_transaction:
            replay = scope.gateway.replay
            self.is_recorded |= replay is not None and not scope.parent and replay.ends_writes_of_a_tool(self.call)
            pending.discard(self._connection)
        self.circumstances = self._place_in_its_transaction(verb)
        if self.circumstances:
            self.call = self.call._replace(circumstances=self.circumstances.copy)

    @property
    def _transaction(self) -> Transaction:
        return self._scope.gateway.memo.transactions.setdefault(self._transactions_key, Transaction())

    def _place_in_its_transaction(self, verb: str) -> dict[str, Any]:
        transactions, key = self._scope.gateway.memo.transactions, self._transactions_key
        if self.ends_transaction:
            ended = transactions.pop(key, Transaction())
            return {UNDONE: ended.writes} if verb in _UNDOING else {}
        if self.call.name == "sqlite" and verb in ("begin", "savepoint"):
            self._note_beginning(verb)
        if verb not in ("savepoint", "release", *_UNDOING):
            is_in_a_block = self._writes and key in transactions and transactions[key].begun_by
            found = {
                AFTER_A_FAILURE: key in transactions and transactions[key].has_failed,
                BESIDE_ANOTHER: self._is_beside_another_transaction(),
            }
            return {name: True for name, holds in found.items() if holds} | (
                {AUTOCOMMIT: False} if is_in_a_block else {}
            )
        name = words_of(self._sql).rstrip("; ").rpartition(" ")[2].strip('"')
        if verb == "savepoint":
            self._transaction.set_savepoint(name)
        elif verb == "release":
            self._transaction.release(name)
        else:
            return {UNDONE: self._transaction.roll_back_to(name)}
        return {}

    def _note_beginning(self, verb: str) -> None:
        """Such a statement is no step. A replay's connection, which no write has reached, would never refuse it."""
        if not self._transaction.writes:
            self._transaction.begun_by = self._transaction.begun_by or verb
        elif verb == "begin" and (replay := current_replay()):
            replay.cannot_compare("what follows a BEGIN within a transaction, which SQLite refuses,")

    def _is_beside_another_transaction(self) -> bool:
        """Only one of its own thread or task counts, since the others come and go by chance."""
        return any(
            each.writes and each.lane == current_lane(self._scope).name
            for (connection, parent), each in list(self._scope.gateway.memo.transactions.items())
            if connection != self._connection and parent == self._scope.parent
        )

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self.call.name != "sqlite":  # whose transactions outlive a failed statement
                self._transaction.has_failed = True
            raise

    def _ran(self, result: Any) -> Any:
        if self._is_left_open(result):
            self._transaction.writes += 1
            self._transaction.lane = current_lane(self._scope).name
        return result

    def _is_left_open(self, recorded: Mapping[str, Any]) -> bool:
        is_open = bool(self._writes and not self.ends_transaction and recorded.get("in_transaction"))
        if is_open:
            self._scope.gateway.memo.open_transactions.add(self._connection)
        return is_open

    def _without_an_answer(self, stand_in: Callable[[], Any]) -> Any:
        """It was run at start-up, before the run began; or a library ran it, which in the original it had no need to."""
        if (replay := current_replay()) and verb_of(self._sql) in _READS and not origin().is_housekeeping:
            what = f"the recording has no answer to `{self._sql.strip()[:60]}`, so {self.call.name} was stood in for"
            if self.call.incidental and is_importing():
                replay.assume(what)
            elif self.call.incidental or self.call.name == "sqlite" or _OF_THE_CATALOGUE.search(self._sql):
                replay.substituted(what)  # SQLite's stand-in is a copy of today's database
            else:
                replay.assume(what, degrades=True)
        return stand_in()

    def run(self, real: Callable[[], Any], stand_in: Callable[[], Any]) -> Any:
        """`stand_in` answers where a replay has no recorded answer and must not stop."""

        def live(ticket: Live) -> Any:
            if ticket.is_unanswered:
                return self._without_an_answer(stand_in)
            with entered(None):
                result = real()
            ticket.is_uncommitted = self._is_left_open(result)
            return result

        with self._noting_failure():
            return self._ran(through(self._scope, self.call, live).value)

    async def run_async(self, real: Callable[[], Awaitable[Any]], stand_in: Callable[[], Any]) -> Any:
        async def live(ticket: Live) -> Any:
            if ticket.is_unanswered:
                return self._without_an_answer(stand_in)
            with entered(None):
                result = await real()
            ticket.is_uncommitted = self._is_left_open(result)
            return result

        with self._noting_failure():
            return self._ran((await through_async(self._scope, self.call, live)).value)


def statement(
    system: str,
    connection: object,
    sql: str,
    parameters: Any = None,
    circumstances: Callable[[bool], Mapping[str, Any]] | None = None,
) -> Statement | None:
    """None if it is not to be recorded. `circumstances` is told whether it writes, and is not asked of a library's read."""
    scope = current()
    described = scope and Statement(scope, system, connection, sql=sql, parameters=parameters)
    if described and scope and scope.gateway.replay:
        note_statement(connection, sql, parameters)
    if described and circumstances:
        call = described.call
        writes = bool(call.effect) or (call.incidental and changes_rows(sql))
        if writes or not call.incidental:
            its_own = described.circumstances
            described.call = call._replace(circumstances=lambda: {**circumstances(writes), **its_own})
    return described if described and described.is_recorded else None


def forget_transaction(connection: object) -> None:
    """The connection has been closed, or it is new and may have the id of one that is gone."""
    if (scope := current()) and not process.replays_an_older_run:
        scope.gateway.memo.open_transactions.discard(id(connection))
        if left := scope.gateway.memo.transactions.pop((id(connection), scope.parent), None):
            scope.gateway.memo.counts[NEVER_COMMITTED] += left.writes


def connecting(system: str) -> tuple[Scope, ToolCall] | None:
    """An attempt to connect is recorded so that its failure can be replayed."""
    scope = outermost_scope()
    return (scope, ToolCall(system, {"statement": "connect"}, role="database", incidental=True)) if scope else None


def stays_offline() -> bool:
    """Whether a new connection must be a stand-in."""
    return (replay := current_replay()) is not None and not replay.runs_tools_live


def is_live_here() -> bool:
    """Whether what is not recorded may reach the server. In a replay only a tool that was opted into does."""
    return current_replay() is None or bool((scope := current()) and scope.parent and not scope.is_rerun)


def path_of_database(name: str) -> str:
    """`name` is as SQLite takes it."""
    return os.path.abspath(unquote(urlsplit(name).path) if name.startswith("file:") else name)


def is_in_memory(name: str) -> bool:
    return name in ("", ":memory:") or (
        name.startswith("file:") and bool(re.search(r"^file::memory:|[?&]mode=memory", name))
    )
