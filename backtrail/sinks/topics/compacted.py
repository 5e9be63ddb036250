"""A local index of the compacted topics, caught up one partition at a time, so a lookup never reads a whole topic."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from backtrail.common.files import private_folder
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Partition, partition_of
from backtrail.sinks.topics.kafka_log import KafkaLog

_TOMBSTONE_LIFE_S = 24 * 3600  # the default of delete.retention.ms
_SCHEMA = """
CREATE TABLE IF NOT EXISTS positions (topic TEXT, part INTEGER, next INTEGER, read_s REAL, PRIMARY KEY (topic, part));
CREATE TABLE IF NOT EXISTS entries (topic TEXT, key TEXT, part INTEGER, value BLOB, PRIMARY KEY (topic, key));
"""


def manifest_key(key: StreamKey, sha256: str) -> bytes:
    """The hash is in the key, so that compaction cannot keep an older manifest in place of a newer."""
    return f"{key}/{sha256}".encode()


def open_database(path: Path, schema: str) -> sqlite3.Connection:
    private_folder(path.parent)
    path.touch(mode=0o600)
    connection = sqlite3.connect(path, timeout=600)
    connection.execute("PRAGMA secure_delete = ON")
    connection.executescript(schema)
    return connection


class CompactedIndex:
    def __init__(self, path: Path, log: KafkaLog) -> None:
        self._path, self._log = path, log

    def lookup(self, topic: str, key: StreamKey) -> dict[str, bytes]:
        """The live records whose keys are `key` or begin with it and a slash."""
        partitions = self._log.partitions(topic)
        with closing(open_database(self._path, _SCHEMA)) as database:
            self._catch_up(database, partitions[partition_of(str(key).encode(), len(partitions))])
            sql = "SELECT key, value FROM entries WHERE topic = ?1 AND key >= ?2 AND key < ?2 || '0'"
            found = database.execute(sql, (topic, str(key))).fetchall()
        return {name: value for name, value in found if name == str(key) or name.startswith(f"{key}/")}

    def _catch_up(self, database: sqlite3.Connection, partition: Partition) -> None:
        low, high = self._log.bounds(partition)
        sql, now_s = "SELECT next, read_s FROM positions WHERE topic = ? AND part = ?", time.time()
        start, read_s = database.execute(sql, partition).fetchone() or (0, 0)
        if start == high and now_s - read_s < 3600:
            return
        with database:
            # The topic was made anew, or a tombstone may have come and gone since it was read.
            if start > high or (start < high and now_s - read_s > _TOMBSTONE_LIFE_S):
                database.execute("DELETE FROM entries WHERE topic = ? AND part = ?", partition)
                start = low
            for messages in self._log.read(partition, max(start, low), high):
                for message in messages:
                    name, value = (message.key() or b"").decode(errors="replace"), message.value()
                    if value is None:
                        database.execute("DELETE FROM entries WHERE topic = ? AND key = ?", (partition[0], name))
                    else:
                        database.execute(
                            "REPLACE INTO entries VALUES (?, ?, ?, ?)", (partition[0], name, partition[1], value)
                        )
            database.execute("REPLACE INTO positions VALUES (?, ?, ?, ?)", (*partition, high, now_s))
