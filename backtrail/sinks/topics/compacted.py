"""A local index of the compacted topics, caught up one partition at a time, so a lookup never reads a whole topic."""

import sqlite3
import time
from pathlib import Path

from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Partition, partition_of
from backtrail.sinks.local_database import open_database
from backtrail.sinks.topics.kafka_log import KafkaLog

_TOMBSTONE_LIFE_S = 24 * 3600  # the default of delete.retention.ms
_WINDOW_RECORDS = 2000
_MAX_WINDOWS = 20
_SCHEMA = """
CREATE TABLE IF NOT EXISTS positions (topic TEXT, part INTEGER, next INTEGER, read_s REAL, PRIMARY KEY (topic, part));
CREATE TABLE IF NOT EXISTS entries (topic TEXT, key TEXT, part INTEGER, value BLOB, PRIMARY KEY (topic, key));
"""


def manifest_key(key: StreamKey, sha256: str) -> bytes:
    """The hash is in the key, so that compaction cannot keep an older manifest in place of a newer."""
    return f"{key}/{sha256}".encode()


def _position_in(database: sqlite3.Connection, partition: Partition) -> tuple[int, float]:
    """The next offset to read, and when the partition was last read."""
    return database.execute(
        "SELECT next, read_s FROM positions WHERE topic = ? AND part = ?", partition
    ).fetchone() or (0, 0)


def _entries_of(database: sqlite3.Connection, topic: str, key: StreamKey) -> list[tuple[str, int, bytes]]:
    sql = "SELECT key, part, value FROM entries WHERE topic = ?1 AND key >= ?2 AND key < ?2 || '0'"
    return [entry for entry in database.execute(sql, (topic, str(key))) if f"{entry[0]}/".startswith(f"{key}/")]


class CompactedIndex:
    def __init__(self, path: Path, log: KafkaLog) -> None:
        self._path, self._log = path, log
        self._windows_read = 0

    def lookup(self, topic: str, key: StreamKey, near_ms: int | None = None) -> dict[str, bytes]:
        """The live records whose keys are `key` or begin with it and a slash.

        If the index is far behind, only the records just after `near_ms` are read, so that one look does not cost
        as much as the fleet is large. A command that looks up many runs, as an audit does, catches up instead.
        """
        partitions = self._log.partitions(topic)
        partition = partitions[partition_of(str(key).encode(), len(partitions))]
        with open_database(self._path, _SCHEMA) as database:
            low, high = self._log.bounds(partition)
            is_far_behind = high - max(low, _position_in(database, partition)[0]) > _WINDOW_RECORDS
            if near_ms is not None and is_far_behind and self._windows_read < _MAX_WINDOWS:
                return self._in_a_window(partition, key, near_ms, high)
            self._catch_up(database, partition, low, high)
            return {name: value for name, _, value in _entries_of(database, topic, key)}

    def places(self, topic: str, key: StreamKey) -> list[tuple[str, int]]:
        """The key and the partition of each record under `key`, even if it was written before partitions were added."""
        with open_database(self._path, _SCHEMA) as database:
            for partition in self._log.partitions(topic):
                self._catch_up(database, partition, *self._log.bounds(partition))
            return [(name, number) for name, number, _ in _entries_of(database, topic, key)]

    def _in_a_window(self, partition: Partition, key: StreamKey, near_ms: int, high: int) -> dict[str, bytes]:
        self._windows_read += 1
        start = self._log.offset_at(partition, max(near_ms, 0))
        batches = () if start is None else self._log.read(partition, start, min(start + _WINDOW_RECORDS, high))
        named = (((m.key() or b"").decode(errors="replace"), m.value()) for batch in batches for m in batch)
        latest = {name: value for name, value in named if f"{name}/".startswith(f"{key}/")}
        return {name: value for name, value in latest.items() if value is not None}

    def _catch_up(self, database: sqlite3.Connection, partition: Partition, low: int, high: int) -> None:
        (start, read_s), now_s = _position_in(database, partition), time.time()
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
