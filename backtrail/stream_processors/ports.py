"""What a worker is given: the log that it reads, and a clock."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from backtrail.schemas.topics import Partition, Record


class Log(Protocol):
    """The events topics. Every method raises ServiceError while they cannot be reached, and may be called again."""

    def bounds(self, partition: Partition, timeout_s: float = ...) -> tuple[int, int]:
        """The first offset that the partition still holds, and the next that it will give."""

    def offset_at(self, partition: Partition, time_ms: int, timeout_s: float = ...) -> int | None:
        """The first offset that was appended at or after this time, if there is one."""

    def records(self, partition: Partition, start: int, end: int) -> Iterator[Sequence[Record]]:
        """In order, the records that the partition holds from `start` up to, but not including, `end`."""

    def committed(self, partitions: Iterable[Partition]) -> dict[Partition, tuple[int, str]]:
        """The offset and the note that were last committed. A partition that has none is left out."""

    def commit(self, offsets: Mapping[Partition, tuple[int, str]], *, wait: bool = ...) -> None:
        """Without `wait`, the commit may be lost unnoticed."""

    def close(self) -> None:
        """Nothing may be called afterwards."""


class Clock(Protocol):
    def now_s(self) -> float:
        """Since the epoch, to be compared with the times of records."""

    def monotonic_s(self) -> float:
        """For intervals only."""

    def wait(self, stopping: threading.Event, seconds: float) -> bool:
        """Let time pass. Returns True, at once, if `stopping` is or becomes set."""


class SystemClock:
    def now_s(self) -> float:
        return time.time()

    def monotonic_s(self) -> float:
        return time.monotonic()

    def wait(self, stopping: threading.Event, seconds: float) -> bool:
        return stopping.wait(seconds)
