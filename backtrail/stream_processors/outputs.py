"""The processor's outputs in the fleet: Kafka topics and ClickHouse."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

import orjson
from cachetools import TTLCache

from backtrail.common.kafka import METADATA_AGE_MS, Outgoing, Sender, topics_of
from backtrail.errors import ServiceError, TopicError
from backtrail.schemas.events import MAX_EVENT_BYTES
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import partition_of
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.replicas import Quorum, on_server, writing_urls
from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.sinks.topics.compacted import manifest_key
from backtrail.stream_processors.processor import DeadLetter
from backtrail.stream_processors.rows import Judged
from backtrail.stream_processors.warehouse_outputs import write_rows

T = TypeVar("T")
_MAX_DEAD_LETTER_BYTES: Final = 7_900_000

log = logging.getLogger("backtrail")


class FleetOutputs:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._topics = settings, topics_of(settings)
        self._sender = Sender(settings)
        self.quorum = Quorum(settings)
        self._warehouse: Warehouse | None = None
        self._clickhouse_urls = deque(writing_urls(settings))
        self._partitions: TTLCache[str, int] = TTLCache(10_000, METADATA_AGE_MS / 1000)

    def dead_letters(self, letters: Sequence[DeadLetter]) -> None:
        """A value too large even for the dead-letter topic stays in the events topic, at the offset that the letter names."""

        def send(max_bytes: int) -> None:
            self._sender.send(
                Outgoing(
                    self._topics.dead_letters,
                    record.key[:1024],
                    record.value if len(record.value) <= max_bytes else None,
                    headers=[
                        ("reason", reason.encode()),
                        ("source", orjson.dumps([*_pair(record.partition), record.offset])),
                    ],
                )
                for record, reason in letters
            )

        try:
            send(_MAX_DEAD_LETTER_BYTES)
        except TopicError:  # the broker's own limit is lower
            send(MAX_EVENT_BYTES)

    def manifests(self, judged: Sequence[Judged]) -> None:
        self._sender.send([record for item in judged for record in self._compacted(item)])

    def _compacted(self, item: Judged) -> Iterator[Outgoing]:
        if item.seal and not item.key.is_record and len(item.seal.raw) <= MAX_EVENT_BYTES:
            yield self._partitioned_by(
                self._topics.manifests(item.key.tenant),
                item.key,
                manifest_key(item.key, item.seal.sha256),
                item.seal.raw,
            )
        if item.release and len(item.release) <= MAX_EVENT_BYTES:
            yield self._partitioned_by(
                self._topics.releases(item.key.tenant), item.key, str(item.key).encode(), item.release
            )

    def _partitioned_by(self, topic: str, partition_key: object, key: bytes, value: bytes | None) -> Outgoing:
        """A record whose partition follows `partition_key`, and not the record's own key."""
        if (count := self._partitions.get(topic)) is None:
            count = self._partitions[topic] = self._sender.partitions(topic)
        return Outgoing(topic, key, value, partition_of(str(partition_key).encode(), count))

    def tombstones(self, topic: str, places: Sequence[tuple[str, int]]) -> None:
        """Send a tombstone for each key, to the partition that holds that key."""
        self._sender.send([Outgoing(topic, key.encode(), None, partition) for key, partition in places])

    def rows(self, judged: Sequence[Judged]) -> None:
        self._on_a_replica(lambda warehouse: write_rows(warehouse, judged))

    def erased_among(self, keys: Sequence[StreamKey]) -> Collection[StreamKey]:
        return self._on_a_replica(lambda warehouse: warehouse.erased_among(keys))

    def _on_a_replica(self, work: Callable[[Warehouse], T]) -> T:
        """If a ClickHouse server fails, the work goes to the next replica, which then takes later work too."""
        failures = []
        for _ in range(len(self._clickhouse_urls)):
            try:
                server = on_server(self._settings, self._clickhouse_urls[0])
                self._warehouse = self._warehouse or Warehouse(server, quorum=self.quorum)
                result = work(self._warehouse)
            except ServiceError as error:
                failures.append(str(error))
                if self._warehouse:
                    self._warehouse.close()
                self._warehouse = None
                self._clickhouse_urls.rotate(-1)
                continue
            if failures:
                log.warning("%s; writing to the replica at %s", failures[0], self._warehouse.place)
            return result
        raise ServiceError("; ".join(failures))

    def violations(self, judged: Sequence[Judged]) -> None:
        self.alerts([alert for item in judged for alert in item.alerts])

    def alerts(self, alerts: Sequence[Mapping[str, Any]]) -> None:
        """Findings that are grouped into one alert share a partition, and so an alerter."""
        groups = (f"{alert['tenant']} {alert['code']} {alert['release']}" for alert in alerts)
        pairs = zip(alerts, groups, strict=True)
        self._sender.send(
            [
                self._partitioned_by(self._topics.violations, group, a["id"].encode(), orjson.dumps(a))
                for a, group in pairs
            ]
        )


def _pair(partition: Any) -> tuple[str, int]:
    topic, number = partition
    return topic, number
