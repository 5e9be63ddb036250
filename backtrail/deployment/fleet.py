"""The fleet deployment: Kafka, an object store and ClickHouse. Reading a run needs only the first two."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from hashlib import sha256
from typing import Any

from backtrail.deployment.base import LISTED, Deployment, Summary
from backtrail.errors import MissingExtraError, ServiceError
from backtrail.producers.kafka import Sender, topics_of
from backtrail.producers.shipper import ship_orphans
from backtrail.schemas.bundle import Bundle
from backtrail.schemas.evidence import Evidence, gather
from backtrail.schemas.keys import RunKey
from backtrail.schemas.topics import Topics
from backtrail.sinks.blobs import BlobStore
from backtrail.sinks.compacted import CompactedIndex
from backtrail.sinks.kafka_log import KafkaLog
from backtrail.sinks.warehouse import Row, Warehouse
from backtrail.stream_processors.engines.outputs import FleetOutputs
from backtrail.stream_processors.engines.policy import policy_of
from backtrail.stream_processors.processor import Processor

log = logging.getLogger("backtrail")


class Fleet(Deployment):
    def _blobs(self) -> BlobStore:
        try:
            from backtrail.sinks.s3 import S3Blobs
        except ImportError:
            raise MissingExtraError("pipeline", "reading from the fleet's object store") from None
        return S3Blobs(self.settings)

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

    def seal(self, key: RunKey) -> None:
        processor = Processor(self.archive, self._outputs, self.keyring.signer, policy_of(self.settings, once=True))
        processor.abandon(key)
        processor.flush()

    def _manifests(self, key: RunKey) -> dict[str, bytes]:
        return {} if key.is_record else self._compacted.lookup(topics_of(self.settings).manifests(key.tenant), key)

    def _exists(self, key: RunKey) -> bool:
        return super()._exists(key) or (len(key.run_id) >= 32 and bool(self._manifests(key)))

    def _stored(self, key: RunKey) -> Evidence:
        """The topic is read first: a manifest is published after its bundle, so the store cannot then be behind it."""
        published = gather(key, [Bundle(key, manifests=list(self._manifests(key).values()))])
        stored = self.archive.load(key)
        if stored.erased:  # a slow reader can miss a tombstone, but never the marker
            return stored
        seals = {signed.raw: signed for signed in (*stored.seals, *published.seals)}
        return dataclasses.replace(stored, seals=list(seals.values()), damage=[*stored.damage, *published.damage])

    def document(self, tenant: str, kind: str, digest: str) -> bytes | None:
        key = RunKey(tenant, f"{kind}:{digest}")
        if kind == "release" and key.is_valid:
            for document in self._compacted.lookup(topics_of(self.settings).releases(tenant), key).values():
                if sha256(document).hexdigest() == digest:
                    return document
        return super().document(tenant, kind, digest)

    @contextmanager
    def warehouse(self) -> Iterator[Warehouse]:
        with closing(Warehouse(self.settings)) as warehouse:
            yield warehouse

    def runs(self, limit: int) -> list[Row]:
        sql = f"""SELECT {", ".join(LISTED)} FROM runs WHERE {{tenant:String}} IN ('', tenant)
                  ORDER BY started DESC LIMIT {{limit:UInt64}}"""
        with self.warehouse() as warehouse:
            return warehouse.query(sql, tenant=self.settings.tenant or "", limit=limit)

    def summaries(self) -> Iterator[Summary]:
        sql = """SELECT tenant, run_id, state, tier, ended_us, subjects, events FROM run_rows FINAL
                 WHERE tenant = {tenant:String} AND run_id > {after:String} AND NOT erased AND position(run_id, ':') = 0
                 ORDER BY run_id LIMIT 100000"""
        with self.warehouse() as warehouse:
            known = warehouse.query("SELECT DISTINCT tenant FROM run_rows")
            for tenant in (row["tenant"] for row in known if self.settings.tenant in (None, row["tenant"])):
                after = ""
                while rows := warehouse.query(sql, tenant=tenant, after=after):
                    yield from map(Summary.of, rows)
                    after = rows[-1]["run_id"]

    def reproject(self, keys: Sequence[RunKey]) -> None:
        gone = self._gone(keys)
        own, shared = topics_of(self.settings), Topics(self.settings.topic_prefix)  # a tenant may have moved
        for key in gone:
            for topic in {(t.releases if key.is_record else t.manifests)(key.tenant) for t in (own, shared)}:
                self._outputs.tombstones(topic, key, list(self._compacted.lookup(topic, key)))
                self._compacted.lookup(topic, key)  # reads the tombstones back, which clears the local index
        self.project(keys, self._outputs.rows, "updating ClickHouse")
        with self.warehouse() as warehouse:
            warehouse.purge(gone)
