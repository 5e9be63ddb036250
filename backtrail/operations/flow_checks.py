"""The checks of `doctor` that ask whether evidence is flowing: out of spools, through workers, into the store, to people."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Final

from confluent_kafka.admin import AdminClient

from backtrail.common.kafka import topics_of
from backtrail.deployment.fleet import Fleet
from backtrail.errors import BacktrailError
from backtrail.operations.checks import Check, failed
from backtrail.producers.log.shipping import parked_owners
from backtrail.producers.log.spool import owners, unsent_bytes
from backtrail.queries.filters import RunFilter, Selection
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Partition
from backtrail.settings import Settings
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.policy import alerter_group_of, floor_group_of, group_of
from backtrail.stream_processors.position import Mark

_TIMEOUT_S: Final = 8
_RUNS_SAMPLED: Final = 50


def _patience_s(settings: Settings) -> float:
    """Long enough for a failed worker's partitions to move."""
    return 2 * settings.session_timeout_s


def check_spools(deployment: Fleet, mend: bool) -> Iterator[Check]:
    """A spool is stuck if Kafka refused it, or if nothing has been written to it for a while and some is still unsent."""
    folder, long_ago_s = deployment.settings.spool_folder, time.time() - _patience_s(deployment.settings)
    unsent = {owner: size for owner in owners(folder) if (size := unsent_bytes(folder, owner))}
    is_stuck = bool(parked_owners(folder))
    for owner in unsent:
        with suppress(FileNotFoundError):
            is_stuck |= all(path.stat().st_mtime < long_ago_s for path in folder.glob(f"{owner}.*.spool"))
    if unsent:
        detail = f"{sum(unsent.values()):,} bytes of events wait in {folder}; `backtrail ship` sends them, or says why it cannot"
        yield failed("spool", detail) if is_stuck and not mend else Check("spool", "warning", detail)


def _members(admin: AdminClient, group: str) -> int:
    (described,) = admin.describe_consumer_groups([group], request_timeout=_TIMEOUT_S).values()
    return 0 if described.exception() else len(described.result().members)


def _overdue(log: KafkaLog, read: Mapping[Partition, int], patience_s: float) -> int:
    """How many records past these offsets are older than `patience_s`."""
    count = 0
    for partition, offset in read.items():
        low, high = log.bounds(partition)
        recent = log.offset_at(partition, int((time.time() - patience_s) * 1000))
        count += max((high if recent is None else recent) - max(offset, low), 0)
    return count


def check_workers(settings: Settings, admin: AdminClient) -> Iterator[Check]:
    topics = topics_of(settings)
    with closing(KafkaLog(settings, floor_group_of(settings))) as log:
        bounds = {
            partition: log.bounds(partition) for topic in topics.all_events for partition in log.partitions(topic)
        }
        committed = dict.fromkeys(bounds, (0, "")) | log.committed(bounds)
        read = {partition: max(floor, Mark.parse(note).offset) for partition, (floor, note) in committed.items()}
        unread = _overdue(log, read, _patience_s(settings))
        letters = sum(high - low for low, high in map(log.bounds, log.partitions(topics.dead_letters)))
    if any(committed[partition][0] < low for partition, (low, _) in bounds.items()):
        yield failed("workers", "Kafka has deleted events that were never archived; raise the topic's retention")
    if any(committed[partition][0] > high for partition, (_, high) in bounds.items()):
        yield failed("workers", "Kafka has lost the end of a partition; a worker reports which, and reads it again")
    behind = sum(max(high - max(committed[partition][0], low), 0) for partition, (low, high) in bounds.items())
    members = _members(admin, group_of(settings))
    advice = (
        "; a worker is blocked or behind, and its log and /readyz say why"
        if members
        else "; start one with `backtrail process`"
    )
    if unread:
        yield failed(
            "workers", f"{members} running, and {unread:,} events have waited over {_patience_s(settings):g} s{advice}"
        )
    else:
        yield Check(
            "workers",
            "ok" if members else "warning",
            f"{members} running, {behind:,} events not yet archived{advice * (not members)}",
        )
    if letters:
        yield Check("workers", "warning", f"{letters:,} dead letters; `backtrail dead-letters` says why")


def check_alerters(settings: Settings, admin: AdminClient) -> Iterator[Check]:
    if not settings.alerts:
        return
    with closing(KafkaLog(settings, alerter_group_of(settings))) as log:
        partitions = log.partitions(topics_of(settings).violations)
        delivered = dict.fromkeys(partitions, 0) | {
            partition: offset for partition, (offset, _) in log.committed(partitions).items()
        }
        undelivered = _overdue(log, delivered, settings.alert_interval_s + _patience_s(settings))
    members = _members(admin, alerter_group_of(settings))
    advice = "; its log names the route that is down" if members else "; start one with `backtrail alerts`"
    if undelivered:
        yield failed("alerters", f"{members} running, and {undelivered:,} violations have reached nobody{advice}")
    else:
        yield Check("alerters", "ok" if members else "warning", f"{members} running{advice * (not members)}")


def check_archive(deployment: Fleet, mend: bool) -> Iterator[Check]:
    """Whether the newest runs that ClickHouse lists are in the store."""
    try:
        rows = (
            []
            if mend
            else deployment.runs(Selection(deployment.settings.tenant, RunFilter(state="sealed")), _RUNS_SAMPLED)
        )
        statuses = deployment.store.status([StreamKey(row["tenant"], row["run_id"]) for row in rows])
    except BacktrailError:  # each service has a check of its own
        return
    if absent := sum(status.is_absent for status in statuses):
        yield failed(
            "object store", f"it lacks {absent} of the newest {len(rows)} runs; run `backtrail rebuild --store`"
        )
