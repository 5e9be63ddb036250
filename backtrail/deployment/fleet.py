"""The fleet deployment: Kafka, an object store and ClickHouse. Reading a run needs only the first two."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from hashlib import sha256
from typing import Any

from backtrail.common.kafka import Sender, topics_of
from backtrail.deployment.base import Deployment
from backtrail.deployment.reader import RunReader
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.evidence.gathering import Evidence, gather
from backtrail.producers.log.shipper import ship_orphans
from backtrail.queries.runs import Summary, all_summaries, newest_runs
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.topics import Topics
from backtrail.schemas.wire.bundle import Bundle
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse
from backtrail.sinks.store.blobs import BlobStore
from backtrail.sinks.store.keyring import Keyring
from backtrail.sinks.store.run_store import RunStore
from backtrail.sinks.topics.compacted import CompactedIndex
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.outputs import FleetOutputs
from backtrail.stream_processors.policy import policy_of
from backtrail.stream_processors.processor import Processor

log = logging.getLogger("backtrail")


class _FleetReader(RunReader):
    """Also reads the compacted topics, which hold a second copy of every manifest and release."""

    def __init__(
        self,
        settings: Settings,
        store: RunStore,
        keyring: Keyring,
        *,
        newest: Callable[[], StreamKey | None],
        published: Callable[[str, StreamKey], Collection[bytes]],
    ) -> None:
        super().__init__(settings, store, keyring, newest=newest, is_known=self._has_a_manifest)
        self._topics, self._published = topics_of(settings), published

    def _manifests(self, key: StreamKey) -> list[bytes]:
        return [] if key.is_record else list(self._published(self._topics.manifests(key.tenant), key))

    def _has_a_manifest(self, key: StreamKey) -> bool:
        is_whole_id = len(key.run_id) >= 32  # the start of one is not worth a look at the topic
        return is_whole_id and bool(self._manifests(key))

    def _load(self, key: StreamKey) -> Evidence:
        """The topic is read first: a manifest is published after its bundle, so the store cannot then be behind it."""
        published = gather(key, [Bundle(key, manifests=self._manifests(key))])
        stored = super()._load(key)
        if stored.erased:  # a slow reader can miss a tombstone, but never the marker
            return stored
        seals = {signed.raw: signed for signed in (*stored.seals, *published.seals)}
        return dataclasses.replace(stored, seals=list(seals.values()), damage=[*stored.damage, *published.damage])

    def document(self, tenant: str, kind: StreamKind, digest: str) -> bytes | None:
        key = StreamKey.of(tenant, kind, digest)
        if kind is StreamKind.RELEASE and key.is_valid:
            for document in self._published(self._topics.releases(tenant), key):
                if sha256(document).hexdigest() == digest:
                    return document
        return super().document(tenant, kind, digest)


class Fleet(Deployment):
    def _open_blobs(self) -> BlobStore:
        try:
            from backtrail.sinks.store.s3 import S3Blobs
        except ImportError:
            raise MissingExtraError("pipeline", "reading from the fleet's object store") from None
        return S3Blobs(self.settings)

    def _open_reader(self) -> RunReader:
        return _FleetReader(self.settings, self.store, self.keyring, newest=self._newest, published=self._published)

    def _published(self, topic: str, key: StreamKey) -> Collection[bytes]:
        return self._compacted.lookup(topic, key).values()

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
        """That is the workers' job."""

    def deliver(self) -> None:
        if not any(self.settings.spool_folder.glob("*.spool")):
            return
        try:
            sender = Sender(self.settings, timeout_s=max(self.settings.flush_s, 1))
            sender.partitions(topics_of(self.settings).events(self.settings.own_tenant), max(self.settings.flush_s, 1))
            ship_orphans(self.settings, sender)
        except ServiceError as error:
            log.warning("this command's records stay in the spool until `backtrail ship`: %s", error)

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

    def runs(self, limit: int) -> list[Row]:
        with self.warehouse() as warehouse:
            return newest_runs(warehouse, self.settings.tenant, limit)

    def summaries(self) -> Iterator[Summary]:
        with self.warehouse() as warehouse:
            yield from all_summaries(warehouse, self.settings.tenant)

    def reproject(self, keys: Sequence[StreamKey]) -> None:
        gone = self._gone(keys)
        own, shared = topics_of(self.settings), Topics(self.settings.topic_prefix)  # a tenant may have moved
        for key in gone:
            for topic in {(t.releases if key.is_record else t.manifests)(key.tenant) for t in (own, shared)}:
                self._outputs.tombstones(topic, key, list(self._compacted.lookup(topic, key)))
                self._compacted.lookup(topic, key)  # reads the tombstones back, which clears the local index
        self.projector.project(keys, self._outputs.rows, doing="updating ClickHouse")
        with self.warehouse() as warehouse:
            warehouse.purge(gone)
