"""Rebuilds ClickHouse from the log or the archive, and the archive from the log. It alerts nobody again."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from backtrail.common.framing import Framing
from backtrail.common.kafka import topics_of
from backtrail.common.progress import progress
from backtrail.deployment.base import Deployment
from backtrail.deployment.embedded import Embedded
from backtrail.errors import FormatError, InputError
from backtrail.evidence.retention_rules import should_restore
from backtrail.queries.audits import lowered_runs
from backtrail.queries.runs import count_lacking, count_runs, erased_streams
from backtrail.schemas.bodies import Retention
from backtrail.schemas.keys import KEEPING, StreamKey
from backtrail.schemas.manifests import Marker, sign_marker, validate
from backtrail.schemas.topics import Partition
from backtrail.schemas.wire.bundle import Bundle
from backtrail.schemas.wire.codec import decode
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.policy import admission, floor_group_of, policy_of
from backtrail.stream_processors.processor import Processor
from backtrail.stream_processors.warehouse_outputs import RowsOnly


class Rebuilt(NamedTuple):
    runs: int  # that the database holds afterwards
    lacking: int = 0  # runs whose events Kafka holds, and the store has lost


def rebuild(deployment: Deployment, *, from_archive: bool, since_s: float | None, store: bool = False) -> Rebuilt:
    if isinstance(deployment, Embedded):
        if since_s is not None or store:
            raise InputError(
                "--since and --store rewind Kafka; the embedded deployment always rebuilds from its bundles"
            )
        with deployment.warehouse(anew=True) as warehouse:
            return Rebuilt(count_runs(warehouse))
    with deployment.warehouse() as warehouse:
        warehouse.migrate()
        if from_archive:
            deployment.projector.project(deployment.reader.keys(None), RowsOnly(warehouse).rows, doing="rebuilding")
        else:
            with closing(KafkaLog(deployment.settings, floor_group_of(deployment.settings))) as log:
                if store:
                    _restore_markers(deployment, log, warehouse)
                _rewind(deployment, log, warehouse, since_s, store=store)
        return Rebuilt(count_runs(warehouse), count_lacking(warehouse))


def _ranges(settings: Settings, log: KafkaLog, since_s: float | None) -> dict[Partition, tuple[int, int]]:
    ranges = {}
    for partition in (p for topic in topics_of(settings).all_events for p in log.partitions(topic)):
        low, high = log.bounds(partition)
        start = low if since_s is None else log.offset_at(partition, int(since_s * 1000))
        ranges[partition] = (high if start is None else start, high)
    return ranges


def _logged_markers(settings: Settings, log: KafkaLog) -> Iterator[tuple[StreamKey, Marker]]:
    """Each erasure, lowering and hold that the log records."""
    framing, admits = Framing(settings), admission(settings)
    for partition, (start, high) in _ranges(settings, log, None).items():
        for record in (r for batch in log.records(partition, start, high) for r in batch if b"/retention:" in r.key):
            with suppress(FormatError):
                event = decode(framing.opened(record.value))
                key = StreamKey(event.key.tenant, event.body.name)
                if (
                    isinstance(body := event.body, Retention)
                    and key.is_valid
                    and (not admits or admits(record, event.key))
                ):
                    fields = {"action": body.action, "tier": body.tier, "time_us": event.time_us, "actor": body.actor}
                    yield key, validate(Marker, fields | {"purpose": "restored from the log"})


def _restore_markers(deployment: Deployment, log: KafkaLog, warehouse: Warehouse) -> None:
    """Markers go back before events do, or an erased run and a lowered run's text would return.

    The log and ClickHouse each remember them, and either may have lost one that the other has.
    """
    deployment.deliver()  # this machine's spool may hold a record that Kafka could not take at the time
    remembered: defaultdict[StreamKey, list[Marker]] = defaultdict(list)
    for key, marker in (*_logged_markers(deployment.settings, log), *_markers_in_rows(warehouse)):
        if not KEEPING[key.kind].is_document:
            remembered[key].append(marker)
    signer = deployment.keyring.signer
    bundles = [
        Bundle(stored.key, markers=[sign_marker(stored.key, "0" * 64, marker, signer)])
        for stored in deployment.store.load_each(sorted(remembered), fits=lambda _events, _size: True)
        for marker in _distinct(remembered[stored.key])
        if should_restore(marker, stored)
    ]
    deployment.store.append(bundles)


def _markers_in_rows(warehouse: Warehouse) -> Iterator[tuple[StreamKey, Marker]]:
    now_us, purpose = time.time_ns() // 1000, "restored from ClickHouse"
    for key in erased_streams(warehouse):
        yield key, Marker(action="erase", time_us=now_us, actor="an earlier erasure", purpose=purpose)
    for key, tier in lowered_runs(warehouse).items():
        yield key, Marker(action="lower", tier=tier, time_us=now_us, actor="an earlier lowering", purpose=purpose)


def _distinct(markers: Sequence[Marker]) -> list[Marker]:
    """Of erasures or lowerings that say the same, the first, which is the log's and names who acted. Every hold counts."""
    first: dict[tuple[str, int], Marker] = {}
    for marker in markers:
        first.setdefault(
            (marker.action, marker.tier if marker.action in ("erase", "lower") else marker.time_us), marker
        )
    return list(first.values())


def _rewind(deployment: Deployment, log: KafkaLog, warehouse: Warehouse, since_s: float | None, *, store: bool) -> None:
    """A run that the rewind enters in the middle is merged with its archive, like any other. Nothing is committed."""
    settings = deployment.settings
    ranges, policy = _ranges(settings, log, since_s), policy_of(settings, once=True)
    if store:
        policy = dataclasses.replace(policy, idle_s=settings.idle_s)
    else:
        policy = dataclasses.replace(
            policy, archived_below={p: floor for p, (floor, _) in log.committed(ranges).items()}
        )
    processor = Processor(deployment.store, RowsOnly(warehouse), deployment.keyring.signer if store else None, policy)
    admits, framing = admission(settings), Framing(settings)
    with progress("rewinding", "events", sum(high - start for start, high in ranges.values())) as advance:
        for partition, (start, high) in ranges.items():
            for count, records in enumerate(log.records(partition, start, high), 1):
                processor.accept(framing.opened_records(records), admits)
                if processor.is_full or count % 20 == 0:
                    processor.flush(sweep=False)
                advance(len(records))
            processor.advance(partition, time.time())
            processor.flush()
            processor.flush(everything=True)
            processor.forget([partition])
