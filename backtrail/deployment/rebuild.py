"""Rebuilds ClickHouse from the log or from the archive. It writes nothing else, so it alerts nobody again."""

from backtrail.common.kafka import topics_of
from backtrail.deployment.base import Deployment
from backtrail.deployment.embedded import Embedded
from backtrail.deployment.progress import progress
from backtrail.errors import InputError
from backtrail.queries.runs import count_runs
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.warehouse import Warehouse
from backtrail.sinks.store.run_store import RunStore
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.outputs import RowsOnly
from backtrail.stream_processors.policy import admission, policy_of
from backtrail.stream_processors.processor import Processor


def rebuild(deployment: Deployment, *, from_archive: bool, since_s: float | None) -> int:
    """Return how many runs the database holds afterwards."""
    if isinstance(deployment, Embedded):
        if since_s is not None:
            raise InputError("--since rewinds Kafka; the embedded deployment always rebuilds from its bundles")
        with deployment.warehouse(anew=True) as warehouse:
            return count_runs(warehouse)
    with deployment.warehouse() as warehouse:
        warehouse.migrate()
        if from_archive:
            deployment.projector.project(deployment.reader.keys(None), RowsOnly(warehouse).rows, doing="rebuilding")
        else:
            _rewind(deployment.settings, deployment.store, warehouse, since_s)
        return count_runs(warehouse)


def _rewind(settings: Settings, store: RunStore, warehouse: Warehouse, since_s: float | None) -> None:
    """A run that the rewind enters in the middle is merged with its archive, like any other."""
    log, ranges = KafkaLog(settings, f"{settings.topic_prefix}.reader"), {}
    for partition in (p for topic in topics_of(settings).all_events for p in log.partitions(topic)):
        low, high = log.bounds(partition)
        start = low if since_s is None else log.offset_at(partition, int(since_s * 1000))
        ranges[partition] = (high if start is None else start, high)
    processor = Processor(store, RowsOnly(warehouse), None, policy_of(settings, once=True))
    admits = admission(settings)
    with progress("rewinding", "events", sum(high - start for start, high in ranges.values())) as advance:
        for partition, (start, high) in ranges.items():
            for count, records in enumerate(log.records(partition, start, high), 1):
                processor.accept(records, admits)
                if processor.is_full or count % 50 == 0:
                    processor.flush(sweep=False)
                advance(len(records))
            processor.flush(everything=True)
            processor.forget([partition])
    log.close()
