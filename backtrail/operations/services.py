"""Starts a worker, with what it shares with the fleet's other long-running processes."""

import dataclasses
import gc
import importlib
import logging
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from backtrail.common.framing import Framing
from backtrail.common.kafka import Sender, topics_of
from backtrail.common.memory import share_one_heap
from backtrail.deployment.base import Deployment
from backtrail.errors import MissingExtraError
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.outputs import FleetOutputs
from backtrail.stream_processors.policy import admission, floor_group_of, policy_of
from backtrail.stream_processors.ports import SystemClock
from backtrail.stream_processors.processor import Processor
from backtrail.stream_processors.worker import Stopped, Worker

STUCK_S = 300

log = logging.getLogger("backtrail")


def pipeline_module(name: str) -> Any:
    try:
        return importlib.import_module(f"backtrail.{name}")
    except ImportError:
        raise MissingExtraError("pipeline", "this command") from None


def stop_on_signals(stopping: threading.Event) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())


def run_worker(deployment: Deployment, engine: str, listen: str | None) -> None:
    settings, module = deployment.settings, pipeline_module(f"stream_processors.engines.{engine}")
    share_one_heap()
    for topic in topics_of(settings).all_events:
        Sender(settings).partitions(topic)
    outputs = FleetOutputs(settings)
    policy = dataclasses.replace(policy_of(settings), erased_among=outputs.erased_among)
    worker = Worker(
        Processor(deployment.store, outputs, deployment.keyring.signer, policy),
        log=KafkaLog(settings, floor_group_of(settings)),
        clock=SystemClock(),
        alert=outputs.alerts,
        admits=admission(settings),
        unframe=Framing(settings).opened_records,
    )
    if listen:
        monitoring = pipeline_module("operations.monitoring")
        monitoring.serve_monitoring(listen, lambda: monitoring.Reading(*_worker_reading(worker, outputs)))
    stop_on_signals(worker.stopping)
    gc.freeze()  # what is loaded by now stays, so no collection need scan it
    log.info("processing %s with the %s engine", ", ".join(topics_of(settings).all_events), engine)
    with suppress(Stopped):
        module.run(settings, worker)


def _worker_reading(worker: Worker, outputs: FleetOutputs) -> tuple[Any, ...]:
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
        "unreplicated_inserts": (
            "Inserts that only one ClickHouse replica took",
            outputs.quorum.inserts_on_one_replica,
        ),
    }
    findings = {name.removeprefix("finding:"): count for name, count in totals.items() if name.startswith("finding:")}
    return gauges, counters, findings, worker.blocked_by, time.monotonic() - worker.active_s > STUCK_S
