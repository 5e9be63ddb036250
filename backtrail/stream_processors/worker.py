"""One worker of the fleet, whichever engine feeds it.

The worker trusts no engine with its offsets. It keeps, in a second consumer group, the earliest offset of each
partition that is not yet archived, and reads for itself whatever an engine skips. An outage is back-pressure: the
same step is retried until it succeeds.
"""

import logging
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Final, TypeVar, cast

from backtrail.errors import ServiceError
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Partition, Record
from backtrail.stream_processors.judgement import alert_of
from backtrail.stream_processors.ports import Clock, Log
from backtrail.stream_processors.position import PROBE_TIMEOUT_S, Mark, Position
from backtrail.stream_processors.processor import Processor

T = TypeVar("T")
FLUSH_S: Final = 0.5  # ClickHouse wants few large inserts, and a page should arrive within two seconds
_SWEEP_S: Final = 2.0
_STALL_S: Final = 5.0
_CATCH_UP_RECORDS: Final = 20_000

log = logging.getLogger("backtrail")


class Stopped(Exception):
    """The worker was told to stop while it waited out an outage. Nothing is lost: its floor has not moved."""


class Worker:
    def __init__(
        self,
        processor: Processor,
        *,
        log: Log,
        clock: Clock,
        alert: Callable[[Sequence[Mapping[str, Any]]], None],
        admits: Callable[[Record, StreamKey], bool] | None = None,
        unframe: Callable[[Sequence[Record]], Sequence[Record]] = lambda records: records,
    ) -> None:
        """`alert` reports lost offsets. `admits` says whether a record may speak for the stream that it names."""
        self.processor = processor
        self.stopping = threading.Event()
        self.lag = self.archive_lag = 0
        self._log, self._clock, self._alert, self._admits = log, clock, alert, admits
        self._unframe = unframe
        self._positions: dict[Partition, Position] = {}
        self._waiting_for = self._kafka_problem = ""
        self._kafka_failed_s = -math.inf
        self._flushed_s = self._swept_s = self.active_s = self._clock.monotonic_s()

    @property
    def blocked_by(self) -> str:
        return self._waiting_for or self._kafka_problem

    def lost_kafka_within(self, seconds: float) -> bool:
        return bool(self._kafka_problem) or self._clock.monotonic_s() - self._kafka_failed_s < seconds

    def _retried(self, step: Callable[[], T]) -> T:
        delay_s = 0.2
        while True:
            try:
                result = step()
            except ServiceError as error:
                if str(error) != self._waiting_for:
                    log.warning("waiting: %s", error)
                self._waiting_for, self.active_s = str(error), self._clock.monotonic_s()
                if self._clock.wait(self.stopping, delay_s):
                    raise Stopped from None
                delay_s = min(delay_s * 2, 3.0)
                continue
            if self._waiting_for:
                log.info("going on")
            self._waiting_for = ""
            return result

    def assign(self, partitions: Sequence[Partition]) -> dict[Partition, int]:
        """Return where each partition must be read from."""
        new = [partition for partition in partitions if partition not in self._positions]
        floors = self._retried(lambda: self._log.committed(new)) if new else {}
        for partition in new:
            # Kafka forgets the offsets of a group that is away for a week. Records deleted since then count as lost.
            floor, note = floors.get(partition, (0, ""))
            mark, now_s = Mark.parse(note), self._clock.monotonic_s()
            self._positions[partition] = Position(next=floor, committed=floor, read=mark, to_check=mark, moved_s=now_s)
            low, high = self._bounds(partition)
            self._retried(partial(self._rewind_if_rewritten, partition, high))
            if self._positions[partition].next > high:
                self._positions[partition].next = low
            self._skip_expired(partition, low)
        log.info("working on %d partitions", len(self._positions))
        return {partition: self._positions[partition].next for partition in partitions}

    def revoke(self, partitions: Sequence[Partition]) -> None:
        self.processor.forget(partitions)
        for partition in partitions:
            self._positions.pop(partition, None)

    def _bounds(self, partition: Partition) -> tuple[int, int]:
        return self._retried(lambda: self._log.bounds(partition))

    def feed(self, records: Sequence[Record]) -> None:
        if records and self._kafka_problem:  # Kafka is back, and may have lost the end of a partition
            self._check_partitions()
        for name, group in groupby(records, lambda record: record.partition):
            partition = cast(Partition, name)
            if (position := self._positions.get(partition)) is None:
                continue
            batch: list[Record] = []
            for record in group:
                if record.offset > position.next + len(batch):
                    self._take(position, batch)
                    self._read_for_itself(partition, record.offset)
                    batch = []
                if record.offset == position.next + len(batch):
                    batch.append(record)
            self._take(position, batch)

    def _take(self, position: Position, records: Sequence[Record]) -> None:
        if records:
            self.processor.accept(self._retried(lambda: self._unframe(records)), self._admits)
            position.next, position.moved_s = records[-1].offset + 1, self._clock.monotonic_s()
            newest_ms = round(max(record.time_s for record in records) * 1000)
            position.read = Mark(max(position.next, position.read.offset), max(newest_ms, position.read.time_ms))
            if self.processor.is_full or self.processor.holds_a_large_run:
                self._flush(sweep=False)

    def _read_for_itself(self, partition: Partition, end: int) -> None:
        position = self._positions[partition]

        def read() -> None:
            for records in self._log.records(partition, position.next, end):
                self._take(position, records)

        self._skip_expired(partition, self._bounds(partition)[0])
        self._retried(read)
        position.next = max(end, position.next)  # what is left is transaction markers

    def _skip_expired(self, partition: Partition, low: int) -> None:
        position = self._positions[partition]
        if position.next < low:
            self._report_loss(partition, position.next, low, "were deleted, and are not known to have been archived")
            position.next = low

    def _rewind_if_rewritten(self, partition: Partition, high: int) -> None:
        position = self._positions[partition]
        if (start := position.to_check.rewritten_from(self._log, partition, high)) is not None:
            self._flush(sweep=False, everything=True)  # the events that this worker holds may now be nowhere else
            remedy = "Runs that were under way may have gaps. Keep three replicas, and unclean elections off."
            self._report_loss(partition, start, position.to_check.offset, "were lost by the broker", remedy)
            position.next = min(position.next, start)
            position.read = Mark(start, position.read.time_ms)
        position.to_check = position.read

    def _report_loss(self, partition: Partition, start: int, end: int, how: str, remedy: str = "") -> None:
        detail = f"offsets {start} to {end - 1} of {partition[0]}[{partition[1]}] {how}"
        log.critical("DATA LOSS: %s", detail)
        key = StreamKey("_fleet", "_processor")
        alert: dict[str, Any] = Finding(Code.EVENTS_EXPIRED, detail, about=detail, remedy=remedy).describe(key)
        self._retried(lambda: self._alert([alert_of(key, "", "firing", alert)]))
        self.processor.totals["expired"] += end - start

    def tick(self) -> None:
        now = self.active_s = self._clock.monotonic_s()
        if now - self._swept_s >= _SWEEP_S:
            self._check_partitions()
            self._flush(sweep=True)
            self._swept_s = self._clock.monotonic_s()
        elif now - self._flushed_s >= FLUSH_S and self.processor.needs_a_flush:
            self._flush(sweep=False)

    def _check_partitions(self) -> None:
        try:
            ends = [(position, self._check_partition(partition)) for partition, position in self._positions.items()]
        except ServiceError as error:
            if not self._kafka_problem:
                log.warning("waiting: %s", error)
                for position in self._positions.values():
                    position.to_check = position.read
            self._kafka_problem, self._kafka_failed_s = str(error), self._clock.monotonic_s()
            return
        if self._kafka_problem:
            log.info("going on")
        self._kafka_problem = ""
        self.lag = sum(max(high - position.next, 0) for position, high in ends)
        self.archive_lag = sum(max(high - position.committed, 0) for position, high in ends)

    def _check_partition(self, partition: Partition) -> int:
        position, now_s = self._positions[partition], self._clock.now_s()
        high = self._log.bounds(partition, PROBE_TIMEOUT_S)[1]
        self._rewind_if_rewritten(partition, high)
        if high > position.next and self._clock.monotonic_s() - position.moved_s > _STALL_S:
            # The engine believes this partition done, as Faust does after a restart, or is busy with others.
            self._read_for_itself(partition, min(high, position.next + _CATCH_UP_RECORDS))
            position.moved_s = 0.0
        if high <= position.next:
            self.processor.advance(partition, now_s)
            position.moved_s = self._clock.monotonic_s()
        return high

    def _flush(self, *, sweep: bool, everything: bool = False) -> None:
        self._flushed_s = self._clock.monotonic_s()
        self._retried(lambda: self.processor.flush(sweep=sweep, everything=everything, in_turns=True))
        if sweep:
            # Offsets go last: a crash here repeats work, which the sinks absorb. The other order loses it.
            held = self.processor.floor()
            floors = {p: (min(at.next, held.get(p, at.next)), str(at.read)) for p, at in self._positions.items()}
            try:
                self._log.commit(floors, wait=everything)
            except ServiceError as error:
                log.warning("offsets were not committed, so a successor repeats some work: %s", error)
                return
            for partition, (floor, _) in floors.items():
                self._positions[partition].committed = floor

    def finish(self) -> None:
        self._flush(sweep=True, everything=True)
        self._log.close()
