"""The hooks on SQLite's cursors, which record each statement and hand out its rows.

Rows are read a batch ahead of the agent, until their connection writes. Meanwhile the query keeps its lock.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial, wraps
from itertools import islice
from operator import index
from time import monotonic
from types import SimpleNamespace
from typing import Any, Final

from backtrail.common.interruptions import pass_on_interruption
from backtrail.producers.capture.connection_settings import last_write_of, note_state, note_write
from backtrail.producers.capture.shared_reads import QUICK_S, SharedReads, count_quick_read, reads_to_join
from backtrail.producers.capture.statements import Statement, Table, changes_rows, is_a_write, statement, verb_of
from backtrail.producers.capture.uncaptured import notice
from backtrail.producers.hooking.guard import Hook, as_it_is_now, contained, for_the_agent, raise_to_agent, read_ahead
from backtrail.producers.hooking.interpreter import make_mutable
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integrations._sqlite_connections import circumstances_of_a_statement
from backtrail.producers.integrations._sqlite_functions import Functions
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import (
    CURRENT,
    context_scope,
    current,
    current_replay,
    entered,
    outside_run,
)

_OF_THE_LAST_WRITE: Final = re.compile(r"(?i)(?:last_insert_rowid|changes) ?\(")
_BLANK: Final = "; \t\r\n"
_FIRST_BATCH_ROWS: Final = 200
_MAX_BATCH_ROWS: Final = 20_000


class _Result:
    """What is left of a statement's rows."""

    def __init__(self, cursor: "weakref.ref[Any]", *, is_real: bool) -> None:
        self._cursor = cursor  # its callback, which forgets this result, fires only while the reference is alive
        self.is_real = is_real  # else a replay answered the statement
        self.rows: deque[Sequence[Any]] = deque()
        self.facts: dict[str, Any] = {}
        self.batch_rows = _FIRST_BATCH_ROWS
        self.is_closed = False
        self.is_being_read = False  # so a use of the cursor comes from a converter, and is SQLite's to refuse
        self.reads_ahead = True
        self.was_quick = False  # and only a query
        self.query: tuple[Any, ...] | None = None  # the arguments of `execute`, while the statement may be run again
        self.taken: tuple[int, Any] = (0, None)  # how many rows the agent has had, and the last of them
        self.is_in_step = False  # the real cursor stands where the agent does, and `rows` are only what was recorded
        self.holder: Any = None  # a cursor that holds the locks which this one would still hold

    @property
    def cursor(self) -> Any:
        return self._cursor()

    def add(self, batch: Table) -> None:
        self.rows.extend(batch.rows)
        self.facts.update(batch.facts)


class CursorHooks:
    """Rows that were read ahead exist only here. So what hands them out takes no notes, and is not behind the guard."""

    def __init__(self, module: Any) -> None:
        self._cursor, self._connection, self._error = module.Cursor, module.Connection, module.Error
        self._real = SimpleNamespace(
            **{name: getattr(module.Cursor, name) for name in dir(module.Cursor) if name != "__class__"}
        )
        self._new_cursor = module.Connection.cursor
        self._functions = Functions(module)
        self._results: dict[int, _Result] = {}  # by the id of the cursor, whose class may have no hash
        self._more_rows = Hook("more of SQLite's rows", self._record_more_rows)

    def _new_result(self, cursor: Any, *, is_real: bool) -> _Result:
        key = id(cursor)
        self._results[key] = _Result(weakref.ref(cursor, lambda _: self._results.pop(key, None)), is_real=is_real)
        return self._results[key]

    def _read_rows(self, cursor: Any, count: int, rows: list[Any]) -> list[Any]:
        """Adds them to `rows` as plain tuples, so that an error loses none that came before it."""
        factory, cursor.row_factory, next_row = cursor.row_factory, None, self._real.__next__
        try:
            for _ in range(count):
                rows.append(next_row(cursor))
        except StopIteration:
            pass
        finally:
            cursor.row_factory = factory
        return rows

    def _skip_rows(self, cursor: Any, count: int) -> list[Any]:
        """Returns the last of them, if there was any."""
        last: list[Any] = []
        for start in range(0, count, _MAX_BATCH_ROWS):
            last = self._read_rows(cursor, min(count - start, _MAX_BATCH_ROWS), [])[-1:] or last
        return last

    def _read_batch(self, cursor: Any, result: _Result) -> Table:
        """An error in a later row is kept for the moment at which the agent would have met it."""
        rows: list[Any] = []
        facts: dict[str, Any] = {}
        try:
            result.is_being_read = True
            self._read_rows(cursor, result.batch_rows, rows)
        except Exception as error:
            pass_on_interruption(error)
            facts["error"] = error.with_traceback(None)  # whose frames would keep the cursor, and so its lock
        finally:
            result.is_being_read = False
        if len(rows) == result.batch_rows:
            facts["more"] = True
        facts["rowcount"] = self._real.rowcount.__get__(cursor)
        facts["lastrowid"] = self._real.lastrowid.__get__(cursor)
        facts["in_transaction"] = cursor.connection.in_transaction
        result.add(batch := Table([column[0] for column in cursor.description or ()], rows, facts))
        return batch

    def _hold_its_locks(self, cursor: Any, result: _Result) -> None:
        """An unfinished query keeps writers out or, with a write-ahead log, keeps its connection in one snapshot.

        One whose rows have all been read ahead has let go. So a second statement takes the same locks, and waits at a row
        that comes before the query.
        """
        if result.query and not result.facts.get("more"):
            result.holder, (sql, *parameters) = self._new_cursor(cursor.connection), result.query
            with entered(None), suppress(self._error):
                self._real.execute(
                    result.holder, f"SELECT 1 UNION ALL SELECT 1 FROM ({sql.rstrip(_BLANK)}\n)", *parameters
                )

    def _note_how_it_is_run(self, connection: Any, method: str, sql: str) -> None:
        """In a replay, where no statement reaches the database, and so none commits early or meets a lock."""
        cursors = (each.cursor for each in list(self._results.values()) if each.rows and not each.is_closed)
        readers = {cursor.connection is connection for cursor in cursors if cursor is not None}
        note_state(connection, "unfinished queries, by whether they are its own", is_a_write(sql) and sorted(readers))
        note_state(connection, "method", method.removeprefix("execute"))
        note_state(connection, "last write", _OF_THE_LAST_WRITE.search(sql) and last_write_of(connection))
        if changes_rows(sql):
            note_write(connection, sql)

    def _stop_reading_ahead(self, connection: Any) -> None:
        """A write or a rollback shows in the rows that its connection has yet to read, so those must not have been read before it.

        Each unfinished query is run again as far as the agent has read it, if a second cursor shows that it still gives
        the same rows. Otherwise it goes on from those that were read ahead, and none is lost or repeated.
        """
        for result in list(self._results.values()):
            cursor, is_unfinished = (
                result.cursor,
                bool(result.rows or result.facts.get("more")) and not result.is_closed,
            )
            if not (result.query and is_unfinished and cursor is not None and cursor.connection is connection):
                continue
            query, result.query = result.query, None
            # While the second cursor is open, the connection keeps the snapshot that the first was reading.
            with entered(None), closing(self._new_cursor(connection)) as second:
                if self._can_be_repeated(second, query) and self._gives_the_same_rows(second, query, result):
                    result.is_in_step = self._run_as_far_as_taken(cursor, query, result)
                    if not result.is_in_step:  # they changed in this very moment
                        self._skip_rows(cursor, len(result.rows))

    def _can_be_repeated(self, cursor: Any, query: tuple[Any, ...]) -> bool:
        self._real.execute(cursor, f"EXPLAIN {query[0]}", *query[1:])
        return self._functions.are_repeatable(self._read_rows(cursor, _MAX_BATCH_ROWS, []))

    def _run_as_far_as_taken(self, cursor: Any, query: tuple[Any, ...], result: _Result) -> bool:
        """Returns whether the last of those rows is the one that the agent had."""
        count, last = result.taken
        self._real.execute(cursor, *query)
        return self._skip_rows(cursor, count) == [last][:count]

    def _gives_the_same_rows(self, cursor: Any, query: tuple[Any, ...], result: _Result) -> bool:
        is_whole = not ("more" in result.facts or "error" in result.facts)
        is_in_step = self._run_as_far_as_taken(cursor, query, result)
        return is_in_step and self._read_rows(cursor, len(result.rows) + is_whole, []) == list(result.rows)

    def _executing(self, name: str) -> Function:
        real, hook = getattr(self._real, name), Hook(f"sqlite3.Cursor.{name}", self._record_statement)

        @wraps(real)
        def execute(cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._results.pop(id(cursor), None)
            if context_scope() and args and isinstance(args[0], str) and not kwargs:
                return hook.run(real, (cursor, *args), kwargs)
            return real(cursor, *args, **kwargs)

        return execute

    def _record_statement(self, execute: Function, args: tuple[Any, ...], _: object) -> Any:
        cursor, sql, *rest = args
        parameters = rest[0] if rest else None
        run: Callable[[], Any] = partial(execute, cursor, sql, *rest)
        shared = reads_to_join("sqlite", sql) if execute.__name__ == "execute" else None
        if shared and cursor.connection.text_factory is str:
            return self._record_in_a_loop(shared, run, args)
        if self._results and (is_a_write(sql) or (verb_of(sql) == "rollback" and cursor.connection.in_transaction)):
            self._stop_reading_ahead(cursor.connection)
        if execute.__name__ == "executemany" and isinstance(parameters, Iterator):
            if current_replay():
                parameters, again = read_ahead(execute, parameters)
                run = partial(execute, cursor, sql, again)
            else:
                parameters, run = _run_before_recording(partial(execute, cursor, sql), parameters)
        if current_replay():
            self._note_how_it_is_run(cursor.connection, execute.__name__, sql)
        circumstances = partial(circumstances_of_a_statement, cursor.connection)
        described = statement("sqlite", cursor.connection, sql, parameters, circumstances)
        if described is None:
            return run()

        def real() -> dict[str, Any]:
            began_s = monotonic()
            run()
            result = self._new_result(cursor, is_real=True)
            # A text factory may be another by the time of each fetch, and a function may do anything.
            calls_python = bool(cursor.description) and self._functions.may_call_python(sql)
            is_watched = calls_python or (cursor.description and cursor.connection.text_factory is not str)
            if is_watched and not origin().library:
                result.reads_ahead, result.batch_rows = False, 0
            elif _can_be_run_again(execute.__name__, sql) and not calls_python:
                result.query = (sql, *map(as_it_is_now, rest))
            table = self._read_batch(cursor, result)
            result.was_quick = result.query is not None and monotonic() - began_s < QUICK_S
            return table.recorded()

        recorded = described.run(real, stand_in=real)
        if id(cursor) in self._results and self._results[id(cursor)].was_quick and not described.call.incidental:
            count_quick_read(sql)
        if id(cursor) not in self._results:
            table = Table.restored(recorded)
            if described.ends_transaction:
                _end_for_real(cursor.connection, sql)
            # This gives the cursor its description, from which a Row takes its names.
            for_the_agent(self._real.execute, cursor, selecting(table.columns) + " WHERE 0" if table.columns else "")
            self._new_result(cursor, is_real=False).add(table)
        return cursor

    def _record_in_a_loop(self, shared: SharedReads, run: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        """The query runs first. If it turns out not to be small and plain, it is then recorded as a step of its own."""
        cursor, sql, *rest = args
        parameters, table = rest[0] if rest else None, None
        try:
            CURRENT.set(None)
            failure = _error_of(run)
            if failure is None:
                result = self._new_result(cursor, is_real=True)
                result.query = (sql, *map(as_it_is_now, rest))
                table = self._read_batch(cursor, result)
        finally:
            CURRENT.set(shared.scope)
        is_whole = table is not None and "more" not in table.facts and "error" not in table.facts
        if not (table and is_whole and shared.add(sql, parameters, *table)):
            ended = table.recorded if table else partial(raise_to_agent, failure or RuntimeError())
            Statement(shared.scope, "sqlite", cursor.connection, sql=sql, parameters=parameters).run(ended, ended)
        return cursor

    def _record_more_rows(self, read: Function, args: tuple[Any, _Result], _: object) -> None:
        scope, result, batches = current(), args[1], []

        def real() -> dict[str, Any]:
            batches.append(read(*args))
            return dict(batches[0].recorded())

        if scope is None or (current_replay() and result.is_real):
            read(*args)
            return
        call = ToolCall("sqlite", {"statement": "more rows"}, role="database", incidental=bool(origin().library))
        recorded = cross(scope, call, real)
        if not batches:
            result.add(Table.restored(recorded))

    def _result_of(self, cursor: Any) -> _Result | None:
        result = self._results.get(id(cursor))
        return result if result and not (result.is_closed or result.is_being_read) else None

    def _next_row(self, cursor: Any, result: _Result, wanted: int | None = 1) -> Any:
        """`wanted` is how many rows the agent is fetching, or None for all."""
        if not result.rows and result.facts.pop("more", False):
            if result.is_in_step:
                result.batch_rows = 1
            else:
                size = result.batch_rows * 10 if result.reads_ahead else wanted or _MAX_BATCH_ROWS
                result.batch_rows = min(size, _MAX_BATCH_ROWS)
            self._more_rows.run(self._read_batch, (cursor, result), {})
        elif result.is_in_step:
            self._keep_in_step(cursor, result)
        if result.rows:
            row = result.rows.popleft()
            result.taken = (result.taken[0] + 1, row)
            if not result.rows:
                result.holder = None
            elif wanted is not None and result.holder is None:
                self._hold_its_locks(cursor, result)
            return cursor.row_factory(cursor, row) if cursor.row_factory else row
        raise result.facts.pop("error", StopIteration)

    def _keep_in_step(self, cursor: Any, result: _Result) -> None:
        """Reads the next row for real. If that is not the recorded one, the agent gets it, and the run says so."""
        real = self._read_rows(cursor, 1, [])
        if real != list(islice(result.rows, 1)):
            result.rows = deque(real)
            result.facts.pop("more", None)
            with contained("SQLite's rows"):
                notice("rows that changed while they were being read", "Fetch them all before the loop that writes.")

    def _fetching(self, name: str) -> Function:
        real = getattr(self._real, name)

        @wraps(real)
        def fetch(cursor: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (result := self._result_of(cursor)) is None:
                return real(cursor, *args, **kwargs)
            # A cursor with no rows raises what this one would: for a closed connection, another thread, or an argument.
            empty = self._new_cursor(cursor.connection)
            if name == "__next__":
                return self._next_row(cursor, result)
            real(empty, *args, **kwargs)
            if name == "fetchone":
                try:
                    return self._next_row(cursor, result)
                except StopIteration:
                    return None
            wanted = None
            if name == "fetchmany":
                size = index(next(iter((*args, *kwargs.values())), cursor.arraysize))
                wanted = None if size <= 0 and _fetches_all_for_no_size(real, empty) else size
            return list(islice(_until_stopped(partial(self._next_row, cursor, result, wanted)), wanted))

        return fetch

    def _fact(self, name: str) -> property:
        def read(cursor: Any) -> Any:
            result = self._results.get(id(cursor))
            return result.facts[name] if result and name in result.facts else getattr(self._real, name).__get__(cursor)

        return property(read)

    def _closing(self) -> Function:
        @wraps(self._real.close)
        def close(cursor: Any) -> None:
            self._real.close(cursor)
            if result := self._result_of(cursor):
                result.rows.clear()
                result.is_closed, result.holder = True, None

        return close

    def _shortcut(self, name: str) -> Function:
        """A connection's own method would run the statement in native code, past the cursor's."""

        @wraps(getattr(self._connection, name))
        def execute(connection: Any, /, *args: Any) -> Any:
            return getattr(self._new_cursor(connection), name)(*args)

        return execute

    def _ending(self, spell: Callable[..., str], end: Function, gives: bool | None = None) -> Function:
        def captured(connection: Any, /, *args: Any) -> Any:
            sql = spell(*args)
            if sql == "ROLLBACK" and self._results and for_the_agent(getattr, connection, "in_transaction"):
                self._stop_reading_ahead(connection)
            if current_replay():
                self._note_how_it_is_run(connection, "", sql)
            described = statement("sqlite", connection, sql) if context_scope() else None
            if described is None:
                return end(connection, *args)
            described.run(lambda: {"result": end(connection, *args) or None}, lambda: {"result": None})
            if current_replay():
                _end_for_real(connection, sql)
            return gives  # and not recorded, since `false` would read as a commit that failed

        return captured

    def install(self) -> None:
        cursor, connection = self._cursor, self._connection
        make_mutable(cursor)
        make_mutable(connection)
        for name in ("execute", "executemany", "executescript"):
            setattr(cursor, name, self._executing(name))
            setattr(connection, name, self._shortcut(name))
        for name in ("__next__", "fetchone", "fetchmany", "fetchall"):
            setattr(cursor, name, self._fetching(name))
        cursor.close, cursor.rowcount, cursor.lastrowid = (
            self._closing(),
            self._fact("rowcount"),
            self._fact("lastrowid"),
        )
        replace(connection, "commit")(partial(self._ending, lambda: "COMMIT"))
        replace(connection, "rollback")(partial(self._ending, lambda: "ROLLBACK"))
        replace(connection, "__exit__")(
            partial(self._ending, lambda kind, *_: "ROLLBACK" if kind else "COMMIT", gives=False)
        )


def _error_of(run: Callable[[], Any]) -> Exception | None:
    try:
        run()
    except Exception as error:
        return error
    return None


def _can_be_run_again(method: str, sql: str) -> bool:
    return (
        method == "execute"
        and verb_of(sql) in ("select", "with")
        and not is_a_write(sql)
        and "random" not in sql.lower()
    )


def _run_before_recording(execute: Function, rows: Iterator[Any]) -> tuple[list[Any], Callable[[], Any]]:
    """An iterator of rows may look at what the earlier ones changed, so it is read only as the statement runs.

    Returns the rows, and a function that ends as the statement did.
    """
    taken: list[Any] = []

    def noting(row: Any) -> Any:
        taken.append(as_it_is_now(row))
        return row

    try:
        cursor = execute(map(noting, rows))
    except Exception as error:
        return taken, partial(raise_to_agent, error)
    return taken, lambda: cursor


def _until_stopped(next_row: Callable[[], Any]) -> Iterator[Any]:
    """Not `iter(next_row, sentinel)`, which would compare each row, and so call the `__eq__` of the agent's own class."""
    with suppress(StopIteration):
        while True:
            yield next_row()


def _fetches_all_for_no_size(fetchmany: Function, empty_cursor: Any) -> bool:
    """Older Pythons take a size of 0 or less as no limit. Newer ones give no row for 0, and refuse less."""
    try:
        fetchmany(empty_cursor, -1)
    except ValueError:
        return False
    return True


def _end_for_real(connection: Any, sql: str) -> None:
    """A replay really runs BEGIN, on its scratch copy, and the recording has answered the statement that ends that."""
    if connection.in_transaction:
        outside_run(connection.rollback if verb_of(sql) == "rollback" else connection.commit)


def selecting(columns: Sequence[str]) -> str:
    return "SELECT " + ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in columns)
