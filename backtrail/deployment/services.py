"""The fleet's long-running processes: workers and the alerter."""

import gc
import importlib
import logging
import signal
import threading
import time
from contextlib import suppress
from typing import Any, cast

from confluent_kafka import Consumer, KafkaException, TopicPartition
from pydantic import ValidationError

from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, MissingExtraError
from backtrail.producers.kafka import Sender, make_consumer, topics_of
from backtrail.settings import Settings
from backtrail.sinks.alerts import Alerter, Violation
from backtrail.sinks.kafka_log import Partition
from backtrail.stream_processors.engines.worker import Stopped, Worker

_STUCK_S = 300
_COMMIT_S = 1.0
_PROBE_S = 5.0

log = logging.getLogger("backtrail")


def _engine_module(name: str) -> Any:
    try:
        return importlib.import_module(f"backtrail.stream_processors.engines.{name}")
    except ImportError:
        raise MissingExtraError("pipeline", "this command") from None


def _stop_on_signals(stopping: threading.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())


def run_worker(deployment: Deployment, engine: str, listen: str | None) -> None:
    settings, module = deployment.settings, _engine_module(engine)
    for topic in topics_of(settings).all_events:
        Sender(settings).partitions(topic)
    worker = Worker(settings, deployment.archive, deployment.keyring.signer)
    if listen:
        monitoring = _engine_module("monitoring")
        monitoring.serve_monitoring(listen, lambda: monitoring.Reading(*_worker_reading(worker)))
    _stop_on_signals(worker.stopping)
    gc.freeze()  # what is loaded by now stays, so no collection need scan it
    log.info("processing %s with the %s engine", ", ".join(topics_of(settings).all_events), engine)
    with suppress(Stopped):
        module.run(settings, worker)


def _worker_reading(worker: Worker) -> tuple[Any, ...]:
    totals = worker.processor.totals.copy()
    gauges = {
        "lag_events": ("Events in this worker's partitions that it has not read", worker.lag),
        "archive_lag_events": ("Events from the earliest one not yet archived to the end", worker.archive_lag),
        "open_runs": ("Runs that have not ended", len(worker.processor.open_runs)),
        "held_bytes": ("Memory accounted to open runs", worker.processor.memory_bytes),
        "blocked": ("1 while the worker waits for a service", bool(worker.blocked_by)),
    }
    counters = {
        "events": ("Events read, repeats included", totals["events"]),
        "runs": ("Runs sealed or abandoned", totals["runs"]),
        "dead_letters": ("Records set aside", totals["dead_letters"]),
        "expired_events": ("Events that Kafka deleted before they were archived", totals["expired"]),
    }
    findings = {name.removeprefix("finding:"): count for name, count in totals.items() if name.startswith("finding:")}
    return gauges, counters, findings, worker.blocked_by, time.monotonic() - worker.active_s > _STUCK_S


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


def run_alerter(settings: Settings, listen: str | None) -> None:
    if not settings.alerts:
        raise InputError("no route is set; add an [[alerts]] table with `kind` and `url` to backtrail.toml")
    topic, stopping = topics_of(settings).violations, threading.Event()
    alerter = Alerter(settings.alerts, settings.alert_interval_s, settings.console_url)
    Sender(settings).partitions(topic)
    consumer = make_consumer(settings, f"{settings.topic_prefix}.alerter")
    read: dict[Partition, int] = {}
    committed_s = probed_s = time.monotonic()
    problem = ""
    if listen:
        monitoring = _engine_module("monitoring")

        def reading() -> Any:
            counters = {
                f"alerts_{n}": (f"Notifications {n}", alerter.totals[n]) for n in ("delivered", "retried", "dropped")
            }
            gauges = {"blocked": ("1 while the alerter waits for Kafka", bool(problem))}
            return monitoring.Reading(gauges, counters, {}, problem, time.monotonic() - committed_s > _STUCK_S)

        monitoring.serve_monitoring(listen, reading)

    def commit() -> None:
        floors = cast(dict[Partition, int], alerter.floor())
        if read:
            with suppress(KafkaException):  # then a successor sends some alerts again, under the same ids
                consumer.commit(offsets=[TopicPartition(*p, floors.get(p, offset)) for p, offset in read.items()])

    _stop_on_signals(stopping)
    consumer.subscribe([topic], on_revoke=lambda *_: read.clear(), on_assign=lambda *_: log.info("watching %s", topic))
    while not stopping.is_set():
        wait_s = 0.005 if alerter.is_sending else 0.05
        for message in consumer.consume(500, wait_s) if not alerter.is_full or stopping.wait(wait_s) else ():
            if not message.error():
                partition, offset = (topic, message.partition() or 0), message.offset() or 0
                read[partition] = offset + 1
                try:
                    alerter.accept(
                        Violation.model_validate_json(message.value() or b""), partition, offset, time.time()
                    )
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
