"""The fleet deployment: Kafka, an object store and ClickHouse. Reading a run needs only the first two."""

import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from hashlib import sha256
from typing import Any, Final

from backtrail.common.framing import Framing
from backtrail.common.kafka import Sender, topics_of
from backtrail.deployment.base import Deployment
from backtrail.deployment.fleet_reader import FleetReader
from backtrail.deployment.reader import RunReader
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.producers.log.shipping import ship_orphans
from backtrail.queries.filters import RunFilter, Selection
from backtrail.queries.runs import Summary, all_summaries, find_runs
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.topics import Topics
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse
from backtrail.sinks.store.blobs import BlobStore
from backtrail.sinks.topics.compacted import CompactedIndex
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.sinks.topics.tail import unarchived_values
from backtrail.stream_processors.outputs import FleetOutputs
from backtrail.stream_processors.policy import floor_group_of, policy_of
from backtrail.stream_processors.processor import Processor

log = logging.getLogger("backtrail")
_READING_TOPICS: Final = threading.Lock()  # a Kafka consumer serves one caller at a time, and the console has many
_DELIVERING: Final = threading.Lock()  # or one thread would return while another was still sending its spool


class Fleet(Deployment):
    def _open_blobs(self) -> BlobStore:
        try:
            from backtrail.sinks.store.s3 import S3Blobs
        except ImportError:
            raise MissingExtraError("pipeline", "reading from the fleet's object store") from None
        return S3Blobs(self.settings)

    def _open_reader(self) -> RunReader:
        return FleetReader(
            self.settings,
            self.store,
            self.keyring,
            newest=self._newest,
            published=self._published,
            tail=self._tail,
            listed=self._listed_as,
        )

    def _tail(self, key: StreamKey) -> list[bytes]:
        with closing(KafkaLog(self.settings, floor_group_of(self.settings))) as workers:
            values = unarchived_values(workers, topics_of(self.settings).events(key.tenant), key)
        return list(map(Framing(self.settings).opened, values))

    def _listed_as(self, start: str) -> list[StreamKey]:
        rows = self.runs(Selection(self.settings.tenant, RunFilter(q=start, state="open")), 4)
        return [StreamKey(row["tenant"], row["run_id"]) for row in rows if row["run_id"].startswith(start)]

    def _published(self, topic: str, key: StreamKey, near_ms: int | None) -> Collection[bytes]:
        with _READING_TOPICS:
            return self._compacted.lookup(topic, key, near_ms).values()

    @cached_property
    def log(self) -> KafkaLog:
        return KafkaLog(self.settings, f"{self.settings.topic_prefix}.reader")

    @cached_property
    def _compacted(self) -> CompactedIndex:
        cluster = sha256(str(self.settings.kafka).encode()).hexdigest()[:12]
        return CompactedIndex(self.settings.home / f"compacted-{cluster}.db", self.log)

    @cached_property
    def _outputs(self) -> FleetOutputs:
        return FleetOutputs(self.settings)

    def catch_up(self) -> None:
        """In a fleet the workers make runs visible, so a command has nothing to do."""

    @cached_property
    def _sender(self) -> Sender:
        return Sender(self.settings, timeout_s=max(self.settings.flush_s, 1))

    def deliver(self) -> bool:
        with _DELIVERING:
            if not any(self.settings.spool_folder.glob("*.spool")):
                return True
            try:
                topic = topics_of(self.settings).events(self.settings.own_tenant)
                self._sender.partitions(topic, max(self.settings.flush_s, 1))
                ship_orphans(self.settings, self._sender)
            except ServiceError as error:
                log.warning("this command's records stay in the spool until `backtrail ship`: %s", error)
                return False
        return True

    def alert(self, alerts: Sequence[Mapping[str, Any]]) -> None:
        self._outputs.alerts(alerts)

    def seal(self, key: StreamKey) -> None:
        processor = Processor(self.store, self._outputs, self.keyring.signer, policy_of(self.settings, once=True))
        processor.abandon(key)
        processor.flush()

    @contextmanager
    def warehouse(self) -> Iterator[Warehouse]:
        with closing(Warehouse(self.settings)) as warehouse:
            yield warehouse

    def runs(self, selection: Selection, limit: int) -> list[Row]:
        with self.warehouse() as warehouse:
            return find_runs(warehouse, selection, limit)

    def summaries(self) -> Iterator[Summary]:
        with self.warehouse() as warehouse:
            yield from all_summaries(warehouse, self.settings.tenant)

    def reproject(self, keys: Sequence[StreamKey]) -> None:
        gone = self._gone(keys)
        own, shared = topics_of(self.settings), Topics(self.settings.topic_prefix)  # a tenant may have moved
        for key in (key for key in gone if key.kind in (StreamKind.RUN, StreamKind.RELEASE)):
            for topic in {(t.releases if key.is_record else t.manifests)(key.tenant) for t in (own, shared)}:
                if places := self._compacted.places(topic, key):
                    self._outputs.tombstones(topic, places)
                    self._compacted.places(topic, key)  # reads the tombstones back, which clears the local index
        with self.warehouse() as warehouse:
            warehouse.forget_words([key for key in keys if not key.is_record])
        self.projector.project(keys, self._outputs.rows, doing="updating ClickHouse")
        with self.warehouse() as warehouse:
            warehouse.purge(gone)
