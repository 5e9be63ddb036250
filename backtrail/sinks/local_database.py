"""Opens the SQLite files in which local indexes are kept."""

import sqlite3
from pathlib import Path

from backtrail.common.files import private_folder


def open_database(path: Path, schema: str) -> sqlite3.Connection:
    private_folder(path.parent)
    path.touch(mode=0o600)
    connection = sqlite3.connect(path, timeout=600)
    connection.execute("PRAGMA secure_delete = ON")
    connection.executescript(schema)
    return connection
