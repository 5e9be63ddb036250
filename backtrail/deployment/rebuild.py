"""Rebuilds ClickHouse from the log or from the archive. It writes nothing else, so it alerts nobody again."""

from backtrail.deployment.base import Deployment
from backtrail.deployment.embedded import Embedded
from backtrail.deployment.progress import progress
from backtrail.errors import InputError
from backtrail.producers.kafka import topics_of
from backtrail.settings import Settings
from backtrail.sinks.archive import Archive
from backtrail.sinks.kafka_log import KafkaLog
from backtrail.sinks.warehouse import Warehouse
from backtrail.stream_processors.engines.outputs import RowsOnly
from backtrail.stream_processors.engines.policy import policy_of
from backtrail.stream_processors.engines.worker import admission, records_of
from backtrail.stream_processors.processor import Processor


def rebuild(deployment: Deployment, *, from_archive: bool, since_s: float | None) -> int:
    """Return how many runs the database holds afterwards."""
    if isinstance(deployment, Embedded):
        if since_s is not None:
            raise InputError("--since rewinds Kafka; the embedded deployment always rebuilds from its bundles")
        with deployment.warehouse(anew=True) as warehouse:
            return _count(warehouse)
    with deployment.warehouse() as warehouse:
        warehouse.migrate()
        if from_archive:
            deployment.project(deployment.keys(""), RowsOnly(warehouse).rows, "rebuilding")
        else:
            _rewind(deployment.settings, deployment.archive, warehouse, since_s)
        return _count(warehouse)


def _count(warehouse: Warehouse) -> int:
    return int(warehouse.query("SELECT count() AS runs FROM runs")[0]["runs"])


def _rewind(settings: Settings, archive: Archive, warehouse: Warehouse, since_s: float | None) -> None:
    """A run that the rewind enters in the middle is merged with its archive, like any other."""
    log, ranges = KafkaLog(settings, f"{settings.topic_prefix}.reader"), {}
    for partition in (p for topic in topics_of(settings).all_events for p in log.partitions(topic)):
        low, high = log.bounds(partition)
        start = low if since_s is None else log.offset_at(partition, int(since_s * 1000))
        ranges[partition] = (high if start is None else start, high)
    processor, admits = (
        Processor(archive, RowsOnly(warehouse), None, policy_of(settings, once=True)),
        admission(settings),
    )
    with progress("rewinding", "events", sum(high - start for start, high in ranges.values())) as advance:
        for partition, (start, high) in ranges.items():
            for count, messages in enumerate(log.read(partition, start, high), 1):
                processor.accept(records_of(messages), admits)
                if processor.is_full or count % 50 == 0:
                    processor.flush(sweep=False)
                advance(len(messages))
            processor.flush(everything=True)
            processor.forget([partition])
    log.close()
