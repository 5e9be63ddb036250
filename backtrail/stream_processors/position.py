"""How far a worker has read a partition, and whether the partition is still the log that it read.

Kafka can lose the end of a log, in a power cut or an unclean election, and then gives the same offsets to other
records. Those records are newer than any that the worker read, which is how the worker finds them.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple

from backtrail.schemas.topics import Partition
from backtrail.stream_processors.ports import Log

PROBE_TIMEOUT_S: Final = 2


class Mark(NamedTuple):
    """No record below `offset` was appended after `time_ms`. A mark is committed with the floor, for a successor."""

    offset: int = 0
    time_ms: int = 0

    def __str__(self) -> str:
        return f"{self.offset} {self.time_ms}"

    @classmethod
    def parse(cls, text: str) -> "Mark":
        words = text.split()
        return cls(*map(int, words)) if len(words) == 2 and all(map(str.isdecimal, words)) else cls()

    def rewritten_from(self, log: Log, partition: Partition, high: int) -> int | None:
        """The first offset below the mark that no longer holds the record that was read there."""
        newer = log.offset_at(partition, self.time_ms + 1, PROBE_TIMEOUT_S) if self.offset else None
        first = high if newer is None else min(newer, high)
        return first if first < self.offset else None


@dataclass
class Position:
    next: int
    committed: int
    read: Mark
    to_check: Mark  # `read` as it was at the last check, before records of a rewritten log could have moved it
    moved_s: float  # when `next` last advanced, or was at the end
