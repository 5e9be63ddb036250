"""One worker of the fleet, whichever engine feeds it.

The worker trusts no engine with its offsets. It keeps, in a second consumer group, the earliest offset of each
partition that is not yet archived, and reads for itself whatever an engine skips. An outage is back-pressure: the
same step is retried until it succeeds.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, Final, TypeVar, cast

from confluent_kafka import Message

from backtrail.errors import ServiceError
from backtrail.producers.kafka import topics_of
from backtrail.schemas.dsse import Signer
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import RunKey
from backtrail.settings import Settings
from backtrail.sinks.archive import Archive
from backtrail.sinks.kafka_log import KafkaLog, Partition
from backtrail.stream_processors.engines.outputs import FleetOutputs
from backtrail.stream_processors.engines.policy import policy_of
from backtrail.stream_processors.judgement import alert_of
from backtrail.stream_processors.processor import Processor, Record

T = TypeVar("T")
FLUSH_S: Final = 0.5  # ClickHouse wants few large inserts, and a page should arrive within two seconds
_SWEEP_S: Final = 2.0
_STALL_S: Final = 5.0
_CATCH_UP_RECORDS: Final = 20_000

log = logging.getLogger("backtrail")


class Stopped(Exception):
    """The worker was told to stop while it waited out an outage. Nothing is lost: its floor has not moved."""


def group_of(settings: Settings) -> str:
    return f"{settings.topic_prefix}.processor"


def floor_group_of(settings: Settings) -> str:
    return f"{settings.topic_prefix}.processor.archived"


def records_of(messages: Iterable[Message]) -> list[Record]:
    return [
        Record((m.topic(), m.partition()), m.offset() or 0, m.timestamp()[1] / 1000, m.key() or b"", m.value() or b"")
        for m in messages
    ]


def admission(settings: Settings) -> Callable[[Record, RunKey], bool] | None:
    """With a topic for each tenant, Kafka's ACLs mean something only if a topic cannot speak for another tenant."""
    topics = topics_of(settings)
    if not settings.tenant_topics:
        return None
    return lambda record, key: cast(Partition, record.partition)[0] == topics.events(key.tenant)


class Worker:
    def __init__(self, settings: Settings, archive: Archive, signer: Signer) -> None:
        self._outputs = FleetOutputs(settings)
        self.processor = Processor(archive, self._outputs, signer, policy_of(settings))
        self.stopping = threading.Event()
        self.blocked_by = ""
        self.lag = self.archive_lag = 0
        self._log = KafkaLog(settings, floor_group_of(settings))
        self._admits = admission(settings)
        self._next: dict[Partition, int] = {}
        self._moved_s: dict[Partition, float] = {}
        self._committed: dict[Partition, int] = {}
        self._flushed_s = self._swept_s = self.active_s = time.monotonic()

    def _insist(self, step: Callable[[], T]) -> T:
        delay_s = 0.2
        while True:
            try:
                result = step()
            except ServiceError as error:
                if str(error) != self.blocked_by:
                    log.warning("waiting: %s", error)
                self.blocked_by, self.active_s = str(error), time.monotonic()
                if self.stopping.wait(delay_s):
                    raise Stopped from None
                delay_s = min(delay_s * 2, 3.0)
                continue
            if self.blocked_by:
                log.info("going on")
            self.blocked_by = ""
            return result

    def assign(self, partitions: Sequence[Partition]) -> dict[Partition, int]:
        """Return where each partition must be read from."""
        new = [partition for partition in partitions if partition not in self._next]
        floors = self._insist(lambda: self._log.committed(new)) if new else {}
        for partition in new:
            low, high = self._bounds(partition)
            floor = floors.get(partition, low)
            self._next[partition] = floor if floor <= high else low  # past the end: the topic was made anew
            self._moved_s[partition] = time.monotonic()
            self._skip_expired(partition, low)
        log.info("working on %d partitions", len(self._next))
        return {partition: self._next[partition] for partition in partitions}

    def revoke(self, partitions: Sequence[Partition]) -> None:
        self.processor.forget(partitions)
        for partition in partitions:
            self._next.pop(partition, None)
            self._committed.pop(partition, None)

    def _bounds(self, partition: Partition) -> tuple[int, int]:
        return self._insist(lambda: self._log.bounds(partition))

    def feed(self, records: Sequence[Record]) -> None:
        for name, group in groupby(records, lambda record: record.partition):
            partition = cast(Partition, name)
            if partition not in self._next:
                continue
            batch: list[Record] = []
            for record in group:
                if record.offset > self._next[partition] + len(batch):
                    self._take(partition, batch)
                    self._read_for_itself(partition, record.offset)
                    batch = []
                if record.offset == self._next[partition] + len(batch):
                    batch.append(record)
            self._take(partition, batch)

    def _take(self, partition: Partition, records: Sequence[Record]) -> None:
        if records:
            self.processor.accept(records, self._admits)
            self._next[partition], self._moved_s[partition] = records[-1].offset + 1, time.monotonic()
            if self.processor.is_full:
                self._flush(sweep=False)

    def _read_for_itself(self, partition: Partition, end: int) -> None:
        def read() -> None:
            for messages in self._log.read(partition, self._next[partition], end):
                self._take(partition, records_of(messages))

        self._skip_expired(partition, self._bounds(partition)[0])
        self._insist(read)
        self._next[partition] = max(end, self._next[partition])  # what is left is transaction markers

    def _skip_expired(self, partition: Partition, low: int) -> None:
        if (start := self._next[partition]) < low:
            detail = (
                f"offsets {start} to {low - 1} of {partition[0]}[{partition[1]}] were deleted before being archived"
            )
            log.critical("DATA LOSS: %s", detail)
            key = RunKey("_fleet", "_processor")
            alert: dict[str, Any] = Finding(Code.EVENTS_EXPIRED, detail, about=detail).describe(key)
            self._insist(lambda: self._outputs.alerts([alert_of(key, "", "firing", alert)]))
            self.processor.totals["expired"] += low - start
            self._next[partition] = low

    def tick(self) -> None:
        now = self.active_s = time.monotonic()
        if now - self._swept_s >= _SWEEP_S:
            self._look_at_the_log()
            self._flush(sweep=True)
            self._swept_s = time.monotonic()
        elif now - self._flushed_s >= FLUSH_S and self.processor.is_pressed:
            self._flush(sweep=False)

    def _look_at_the_log(self) -> None:
        lag = archive_lag = 0
        for partition in self._next:
            now_s = time.time()
            try:
                high = self._log.bounds(partition, timeout_s=2)[1]
            except ServiceError as error:
                self.blocked_by = str(error)
                return
            if high > self._next[partition] and time.monotonic() - self._moved_s[partition] > _STALL_S:
                # The engine believes this partition done, as Faust does after a restart, or is busy with others.
                self._read_for_itself(partition, min(high, self._next[partition] + _CATCH_UP_RECORDS))
                self._moved_s[partition] = 0.0
            if high <= self._next[partition]:
                self.processor.advance(partition, now_s)
                self._moved_s[partition] = time.monotonic()
            lag += max(high - self._next[partition], 0)
            archive_lag += max(high - self._committed.get(partition, self._next[partition]), 0)
        self.lag, self.archive_lag, self.blocked_by = lag, archive_lag, ""

    def _flush(self, sweep: bool, everything: bool = False) -> None:
        self._flushed_s = time.monotonic()
        self._insist(lambda: self.processor.flush(sweep=sweep, everything=everything))
        if sweep:
            # Offsets go last: a crash here repeats work, which the sinks absorb. The other order loses it.
            floors = self._next | cast(dict[Partition, int], self.processor.floor())
            try:
                self._log.commit(floors, wait=everything)
                self._committed = floors
            except ServiceError as error:
                log.warning("offsets were not committed, so a successor repeats some work: %s", error)

    def finish(self) -> None:
        self._flush(sweep=True, everything=True)
        self._log.close()
