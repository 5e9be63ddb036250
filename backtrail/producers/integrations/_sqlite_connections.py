"""What is known of each of SQLite's connections: which database it is to, and what it says of its own writes."""

import gc
import os
import re
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any, Final

from backtrail.producers.capture.circumstances import DATABASE, DATABASES_FOLDER
from backtrail.producers.capture.connection_settings import note_opened
from backtrail.producers.capture.file_askers import is_temporary
from backtrail.producers.capture.statements import forget_transaction, is_in_memory, path_of_database
from backtrail.producers.capture.tool_variables import plain_data_in
from backtrail.producers.hooking.guard import Hook
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.port.boundary import outermost_scope
from backtrail.producers.port.origins import is_users_frame, origin
from backtrail.producers.port.scope import current, current_replay, process
from backtrail.producers.port.transactions import AUTOCOMMIT, COUNT_OF_CHANGES

_MAX_CONNECTIONS: Final = 10_000
_OPTIONS: Final = f"{DATABASE} options"
_READ_ONLY: Final = re.compile(r"^file:.*[?&](?:mode=ro|immutable=1)")

_opening = threading.local()
_in_memory = count(1)
_databases: dict[int, dict[str, str]] = {}  # by the id of a connection, to which no weak reference can be made


def standing_for(name: str) -> None:
    """The connection that this thread opens next is to a replay's copy of that database."""
    _opening.original = name


def noting_options(connect: Function) -> Function:
    """The audit event leaves them out. They stay unknown for a connection that is made in another way."""

    def captured(*args: Any, **options: Any) -> Any:
        database = args[0] if args else options.get("database")
        detects = args[2] if args[2:] else options.get("detect_types", 0)
        is_read_only = isinstance(database, str) and _READ_ONLY.search(database)
        _opening.options = {_OPTIONS: f"detect_types={detects}" + ", read only" * bool(is_read_only)}
        try:
            return connect(*args, **options)
        finally:
            vars(_opening).pop("options", None)

    return captured


def _place_of(name: str) -> dict[str, str]:
    """A folder outside the project differs from one machine to the next, so only its last name counts."""
    place = {DATABASE: os.path.basename(name.partition("?")[0])}
    with suppress(OSError):  # the current folder has been removed
        if not (is_in_memory(name) or is_temporary(path := path_of_database(name))):
            folder = os.path.relpath(os.path.dirname(path))
            if not folder.startswith(os.pardir):
                place[f"{DATABASES_FOLDER} in the project"] = folder
            elif not path.startswith(f"{tempfile.tempdir or '/tmp'}/"):
                place[DATABASES_FOLDER] = os.path.basename(os.path.dirname(path))
    return place


def _how_many_in_memory() -> int:
    """That the user's own code has opened, with this one."""
    return next(_in_memory) if current() and current_replay() and not origin().library else 0


def note_connection(event: str, arguments: tuple[Any, ...]) -> None:
    """Python names the database in one audit event, and the new connection in the next."""
    if event == "sqlite3.connect":
        _opening.name = vars(_opening).pop("original", None) or os.fsdecode(arguments[0])
        _opening.place = _place_of(_opening.name)
        return
    forget_transaction(arguments[0])
    name = vars(_opening).pop("name", "")
    # Each connection has a database in memory to itself, so it matters which of them a statement is given.
    note_opened(
        arguments[0],
        {"options": name.partition("?")[2], "in memory": is_in_memory(name) and _how_many_in_memory()},
        is_to_a_server=False,
    )
    _databases.pop(id(arguments[0]), None)
    _databases[id(arguments[0])] = vars(_opening).pop("place", {}) | vars(_opening).get("options", {})
    if len(_databases) > _MAX_CONNECTIONS:
        _databases.pop(next(iter(_databases)), None)


def circumstances_of_a_statement(connection: Any, writes: bool) -> dict[str, Any]:
    place = {DATABASE: None, **_databases.get(id(connection), {})}
    if _OPTIONS in place and connection.text_factory is not str:
        place[_OPTIONS] = f"{place[_OPTIONS]}, {'bytes' if connection.text_factory is bytes else 'a text factory'}"
    commits_by_itself = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
    return {**place, AUTOCOMMIT: commits_by_itself} if writes else place


def _count_of_changes(real: Function, args: tuple[Any, ...], _: object) -> Any:
    scope = outermost_scope()
    return scope.gateway.ambient(scope, COUNT_OF_CHANGES, partial(real, *args)) if scope else real(*args)


def _is_in_a_transaction(real: Function, args: tuple[Any, ...], _: object) -> Any:
    scope = current()
    return real(*args) or (scope is not None and id(args[0]) in scope.gateway.memo.open_transactions)


def _answer_the_user(connection: type, name: str, body: Function) -> None:
    real, hook = getattr(connection, name).__get__, Hook(f"sqlite3.Connection.{name}", body)

    def read(self: Any) -> Any:
        return hook.run(real, (self,), {}) if is_users_frame(sys._getframe(1)) else real(self)

    setattr(connection, name, property(read))


def _closing(close: Function) -> Function:
    def captured(connection: Any, /) -> None:
        close(connection)
        forget_transaction(connection)

    return captured


def _noting_closures(create: Function) -> Function:
    """A replay's statements never call the function, and its source does not say what it has closed over."""

    def captured(connection: Any, *args: Any, **options: Any) -> Any:
        replay = current_replay()
        for function in (each for each in (*args, *options.values()) if type(each) is FunctionType):
            held = [plain_data_in(each) for cell in function.__closure__ or () for each in gc.get_referents(cell)]
            if replay and (held or function.__defaults__):
                held.append(plain_data_in(function.__defaults__))
                replay.passed_over("the data in a function that it gives to SQLite", f"{args[:1]} {held}", held)
        return create(connection, *args, **options)

    return captured


def patch_connection(connection: type) -> None:
    """A replay's writes never reach its connection, which would therefore say that it has made none."""
    replace(connection, "close")(_closing)
    if not process.replays_an_older_run:
        _answer_the_user(connection, "total_changes", _count_of_changes)
        if current_replay():
            _answer_the_user(connection, "in_transaction", _is_in_a_transaction)
            replace(connection, "create_function")(_noting_closures)
            replace(connection, "create_collation")(_noting_closures)
