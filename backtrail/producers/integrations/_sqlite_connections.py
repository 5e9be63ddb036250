"""Remembers which database each of SQLite's connections is to, which the connection itself does not say."""

import os
import threading
from collections.abc import Callable
from typing import Any, Final

_MAX_CONNECTIONS: Final = 10_000

_opening = threading.local()
_databases: dict[int, str | None] = {}  # by the id of a connection, to which no weak reference can be made


def note_connection(event: str, arguments: tuple[Any, ...]) -> None:
    """Python names the database in one audit event, and the new connection in the next."""
    if event == "sqlite3.connect":
        _opening.name = os.fsdecode(arguments[0])
        return
    _databases.pop(id(arguments[0]), None)
    _databases[id(arguments[0])] = vars(_opening).pop("name", None)
    if len(_databases) > _MAX_CONNECTIONS:
        _databases.pop(next(iter(_databases)), None)


def circumstances_of_a_write(connection: Any) -> Callable[[], dict[str, Any]]:
    """The database goes by its file's name alone, since its folder differs from one machine to the next."""

    def described() -> dict[str, Any]:
        name = _databases.get(id(connection))
        commits_by_itself = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
        return {"database": name and os.path.basename(name.partition("?")[0]), "autocommit": commits_by_itself}

    return described
