"""The alerter as a service: it reads the violations topic, and commits only what every route has been told."""

import logging
import threading
import time
from contextlib import closing, suppress
from typing import Any, cast

from confluent_kafka import Consumer, KafkaException, TopicPartition
from pydantic import ValidationError

from backtrail.common.kafka import make_consumer, topics_of
from backtrail.errors import InputError
from backtrail.operations.services import STUCK_S, pipeline_module, stop_on_signals
from backtrail.schemas.topics import Partition
from backtrail.settings import Settings
from backtrail.sinks.alerts.alerter import Alerter
from backtrail.sinks.alerts.formats import FIRING_FOR_S, Violation
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.policy import alerter_group_of

_COMMIT_S = 1.0
_PROBE_S = 5.0

log = logging.getLogger("backtrail")


def _kafka_problem(consumer: Consumer, topic: str, before: str) -> str:
    """A consumer that has lost its brokers just stays silent, as it does when all is well."""
    try:
        error = consumer.list_topics(topic, timeout=2).topics[topic].error
    except KafkaException as failure:
        error = failure.args[0]
    problem = f"Kafka failed on {topic}: {error.str()}" if error else ""
    if problem != before:
        log.warning("%s", f"waiting: {problem}" if problem else "going on")
    return problem


def starting_offsets(
    consumer: Consumer, partitions: list[TopicPartition], stopping: threading.Event
) -> dict[Partition, tuple[int, int]]:
    """For each partition, the offset to read from, and the offset below which every violation has been delivered.

    The last day is read again, to learn what is still firing. An outage is waited out, unless `stopping` is set.
    """
    while partitions and not stopping.is_set():
        day_ago_ms = int((time.time() - FIRING_FOR_S) * 1000)
        try:
            committed = consumer.committed(partitions, timeout=30)
            recent = consumer.offsets_for_times(
                [TopicPartition(p.topic, p.partition, day_ago_ms) for p in partitions], timeout=30
            )
        except KafkaException as error:
            log.warning("waiting: Kafka failed: %s", error.args[0].str())
            stopping.wait(1)
            continue
        delivered = {(p.topic, p.partition): max(p.offset, 0) for p in committed}
        day_starts = {(p.topic, p.partition): p.offset for p in recent if p.offset >= 0}
        return {partition: (min(end, day_starts.get(partition, end)), end) for partition, end in delivered.items()}
    return {}


def run_alerter(settings: Settings, listen: str | None) -> None:
    if not settings.alerts:
        raise InputError("no route is set; add an [[alerts]] table with `kind` and `url` to backtrail.toml")
    topic, stopping = topics_of(settings).violations, threading.Event()
    alerter = Alerter(settings.alerts, settings.alert_interval_s, settings.console_url)
    with closing(KafkaLog(settings, alerter_group_of(settings))) as violations:
        violations.partitions(topic)  # fails at once if Kafka or the topic is absent, and needs no right to write
    consumer = make_consumer(settings, alerter_group_of(settings))
    read: dict[Partition, int] = {}
    delivered_below: dict[Partition, int] = {}  # every route has had the violations below these offsets
    committed_s = probed_s = time.monotonic()
    problem = ""
    if listen:
        monitoring = pipeline_module("operations.monitoring")

        def reading() -> Any:
            counters = {
                f"alerts_{n}": (f"Notifications {n}", alerter.totals[n]) for n in ("delivered", "retried", "dropped")
            }
            gauges = {"blocked": ("1 while the alerter waits for Kafka", bool(problem))}
            return monitoring.Reading(gauges, counters, {}, problem, time.monotonic() - committed_s > STUCK_S)

        monitoring.serve_monitoring(listen, reading)

    def commit() -> None:
        floors = cast(dict[Partition, int], alerter.floor())
        if read:
            with suppress(KafkaException):  # then a successor sends some alerts again, under the same ids
                consumer.commit(offsets=[TopicPartition(*p, floors.get(p, offset)) for p, offset in read.items()])

    def assigned(_: Consumer, partitions: list[TopicPartition]) -> None:
        alerter.forget()
        read.clear()
        offsets = starting_offsets(consumer, partitions, stopping)
        delivered_below.update((partition, delivered) for partition, (_, delivered) in offsets.items())
        consumer.assign([TopicPartition(*partition, start) for partition, (start, _) in offsets.items()])
        log.info("watching %d partitions of %s", len(offsets), topic)

    def revoked(*_: object) -> None:
        commit()
        read.clear()

    stop_on_signals(stopping)
    consumer.subscribe([topic], on_assign=assigned, on_revoke=revoked)
    while not stopping.is_set():
        wait_s = 0.005 if alerter.is_sending else 0.05
        for message in consumer.consume(500, wait_s) if not alerter.is_full or stopping.wait(wait_s) else ():
            if not message.error():
                partition, offset = (topic, message.partition() or 0), message.offset() or 0
                was_delivered = offset < delivered_below[partition]
                read[partition] = max(offset + 1, delivered_below[partition])
                try:
                    violation = Violation.model_validate_json(message.value() or b"")
                    time_s = message.timestamp()[1] / 1000 if was_delivered else time.time()
                    alerter.accept(violation, partition, offset, time_s, was_delivered=was_delivered)
                except ValidationError:
                    log.error("record %s of %s[%s] is no violation that this release knows", offset, *partition)
        alerter.deliver(time.time())
        if time.monotonic() - committed_s > _COMMIT_S:
            commit()
            committed_s = time.monotonic()
        if time.monotonic() - probed_s > _PROBE_S:
            problem, probed_s = _kafka_problem(consumer, topic, problem), time.monotonic()
    commit()
    consumer.close()
