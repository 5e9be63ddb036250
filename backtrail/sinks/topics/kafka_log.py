"""Reads ranges of Kafka partitions, outside any consumer group's membership."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Final

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from backtrail.common.kafka import make_consumer
from backtrail.errors import ServiceError
from backtrail.schemas.topics import Partition, Record
from backtrail.settings import Settings

_TIMEOUT_S: Final = 10
BATCH_RECORDS: Final = 500
BATCH_BYTES: Final = 4 * 1024**2
_RECORDS_AT_ONCE: Final = 25


class KafkaLog:
    """`group` only names where `commit` keeps its offsets."""

    def __init__(self, settings: Settings, group: str) -> None:
        self._brokers = settings.kafka
        options = {"enable.partition.eof": True, "fetch.wait.max.ms": 10}
        self._consumer = make_consumer(settings, group, **options)

    def close(self) -> None:
        self._consumer.close()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise ServiceError(f"Kafka at {self._brokers} failed: {error.args[0].str()}") from None

    def partitions(self, topic: str) -> list[Partition]:
        with self._translated():
            self._consumer.poll(0)  # which renews an OAuth token
            found = self._consumer.list_topics(topic, timeout=_TIMEOUT_S).topics[topic]
        if found.error or not found.partitions:
            raise ServiceError(f"Kafka has no usable topic {topic}; run `backtrail init`")
        return [(topic, number) for number in sorted(found.partitions)]

    def bounds(self, partition: Partition, timeout_s: float = _TIMEOUT_S) -> tuple[int, int]:
        """The first offset that the partition still holds, and the next that it will give."""
        with self._translated():
            found = self._consumer.get_watermark_offsets(TopicPartition(*partition), timeout=timeout_s)
        if found is None:
            raise ServiceError(f"Kafka at {self._brokers} did not answer in time")
        return found

    def offset_at(self, partition: Partition, time_ms: int, timeout_s: float = _TIMEOUT_S) -> int | None:
        with self._translated():
            asked = [TopicPartition(*partition, time_ms)]
            found = self._consumer.offsets_for_times(asked, timeout=timeout_s)[0]
            if found.error:
                raise KafkaException(found.error)
        return found.offset if found.offset >= 0 else None

    def committed(self, partitions: Iterable[Partition]) -> dict[Partition, tuple[int, str]]:
        """Each offset, with the note that was committed beside it."""
        with self._translated():
            found = self._consumer.committed([TopicPartition(*p) for p in partitions], timeout=_TIMEOUT_S)
            if failed := next((p.error for p in found if p.error), None):
                raise KafkaException(failed)
        return {(p.topic, p.partition): (p.offset, p.metadata or "") for p in found if p.offset >= 0}

    def commit(self, offsets: Mapping[Partition, tuple[int, str]], *, wait: bool = True) -> None:
        if offsets:
            listed = [TopicPartition(*partition, *noted) for partition, noted in offsets.items()]
            with self._translated():
                if wait:
                    self._consumer.commit(offsets=listed, asynchronous=False)
                else:
                    self._consumer.commit(offsets=listed, asynchronous=True)
                    self._consumer.poll(0)  # serves the client's queue of results, which would otherwise grow

    def read(self, partition: Partition, start: int, end: int) -> Iterator[Sequence[Message]]:
        """The records that the partition holds from `start` up to, but not including, `end`."""
        if start >= end:
            return
        with self._translated():
            self._consumer.assign([TopicPartition(*partition, start)])
            try:
                deadline = time.monotonic() + 3 * _TIMEOUT_S
                while time.monotonic() < deadline:
                    first = self._consumer.poll(0.2)
                    messages = [first, *consume_batch(self._consumer, 0)] if first is not None else []
                    records = [m for m in messages if not m.error() and start <= (m.offset() or 0) < end]
                    if records:
                        yield records
                        deadline = time.monotonic() + 3 * _TIMEOUT_S
                    if any(_is_last(message, end) for message in messages):
                        return
                raise ServiceError(f"Kafka at {self._brokers} stopped answering while {partition[0]} was read")
            finally:
                self._consumer.unassign()

    def records(self, partition: Partition, start: int, end: int) -> Iterator[Sequence[Record]]:
        return map(records_of, self.read(partition, start, end))


def consume_batch(consumer: Consumer, wait_s: float) -> list[Message]:
    """What has come, up to a bound on its number and on its bytes."""
    batch: list[Message] = []
    size = 0
    while len(batch) < BATCH_RECORDS and size < BATCH_BYTES:
        batch += (more := consumer.consume(_RECORDS_AT_ONCE, 0 if batch else wait_s))
        size += sum(map(len, more))
        if len(more) < _RECORDS_AT_ONCE:
            break
    return batch


def _is_last(message: Message, end: int) -> bool:
    error = message.error()
    return error.code() == KafkaError._PARTITION_EOF if error else (message.offset() or 0) >= end - 1


def records_of(messages: Iterable[Message]) -> list[Record]:
    return [
        Record(
            partition=(m.topic(), m.partition()),
            offset=m.offset() or 0,
            time_s=m.timestamp()[1] / 1000,
            key=m.key() or b"",
            value=m.value() or b"",
        )
        for m in messages
    ]
