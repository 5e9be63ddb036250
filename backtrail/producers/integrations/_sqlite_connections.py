"""Remembers which database each of SQLite's connections is to, which the connection itself does not say."""

import os
import tempfile
import threading
from contextlib import suppress
from typing import Any, Final

from backtrail.producers.capture.circumstances import DATABASE, DATABASES_FOLDER
from backtrail.producers.capture.file_askers import is_temporary
from backtrail.producers.capture.statements import is_in_memory, path_of_database

_MAX_CONNECTIONS: Final = 10_000

_opening = threading.local()
_databases: dict[int, dict[str, str]] = {}  # by the id of a connection, to which no weak reference can be made


def standing_for(name: str) -> None:
    """The connection that this thread opens next is to a replay's copy of that database."""
    _opening.original = name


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


def note_connection(event: str, arguments: tuple[Any, ...]) -> None:
    """Python names the database in one audit event, and the new connection in the next."""
    if event == "sqlite3.connect":
        _opening.place = _place_of(vars(_opening).pop("original", None) or os.fsdecode(arguments[0]))
        return
    _databases.pop(id(arguments[0]), None)
    _databases[id(arguments[0])] = vars(_opening).pop("place", {})
    if len(_databases) > _MAX_CONNECTIONS:
        _databases.pop(next(iter(_databases)), None)


def circumstances_of_a_statement(connection: Any, writes: bool) -> dict[str, Any]:
    place = {DATABASE: None, **_databases.get(id(connection), {})}
    commits_by_itself = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
    return {**place, "autocommit": commits_by_itself} if writes else place
