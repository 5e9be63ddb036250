"""Opens the SQLite files in which local indexes are kept."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

from backtrail.common.disks import disk_error, likely_refusal
from backtrail.common.files import private_folder

# SQLite's codes for trouble with the disk, each with the errno to report if the disk shows no other cause.
_DISK_TROUBLE: Final = {
    sqlite3.SQLITE_FULL: errno.ENOSPC,
    sqlite3.SQLITE_IOERR: errno.EIO,
    sqlite3.SQLITE_READONLY: errno.EACCES,
    sqlite3.SQLITE_CANTOPEN: errno.EACCES,
}


@contextmanager
def open_database(path: Path, schema: str) -> Iterator[sqlite3.Connection]:
    """A disk that refuses a write raises DiskError, so that no caller takes a sound database for a damaged one."""
    private_folder(path.parent)
    path.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(path, timeout=600)) as connection:
            connection.execute("PRAGMA secure_delete = ON")
            connection.executescript(schema)
            yield connection
    except sqlite3.OperationalError as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code not in _DISK_TROUBLE:
            raise
        raise disk_error(path, likely_refusal(path) or _DISK_TROUBLE[primary_code]) from None
