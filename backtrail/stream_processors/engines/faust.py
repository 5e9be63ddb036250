"""The engine on Faust.

Faust acknowledges an event whose agent raised, and can commit past one that is in flight, so it keeps no
offsets: it delivers raw bytes, and the worker checks their continuity. There are no Tables, and an unexpected error
ends the process instead of letting Faust restart the agent. If it was an outage of Kafka that stopped Faust, the worker
waits for Kafka and starts again by itself.
"""

import asyncio
import logging
import os
import ssl
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, Final, NoReturn

import faust
from aiokafka.abc import AbstractTokenProvider
from cachetools import TTLCache
from faust.transport.drivers import aiokafka as driver

from backtrail.common.kafka import FETCH_BYTES, METADATA_AGE_MS, WHOLE_FETCH_BYTES, client_config, topics_of
from backtrail.errors import InputError, ServiceError
from backtrail.schemas.topics import Partition, Record
from backtrail.settings import Settings
from backtrail.sinks.topics.kafka_log import BATCH_BYTES, BATCH_RECORDS, KafkaLog
from backtrail.stream_processors.policy import group_of
from backtrail.stream_processors.worker import Stopped, Worker

_RECORDS_AT_ONCE: Final = 64  # aiokafka bounds a poll by its records, and a record may be a megabyte
_WAIT_S: Final = 0.1
_STOP_S: Final = 10
_REPEAT_S: Final = 60

log = logging.getLogger("backtrail")


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, fetch: Callable[[str], tuple[str, float]]) -> None:
        self._fetch = fetch

    async def token(self) -> str:
        return (await asyncio.to_thread(self._fetch, ""))[0]


class _Batch(bytes):
    """The value of a message that stands for many records of one partition."""

    records: list[Record]


class _ConsumerThread(driver.AIOKafkaConsumerThread):  # type: ignore[misc]
    def _create_worker_consumer(self, transport: Any) -> Any:
        """Faust has no setting for the size of a whole fetch, which aiokafka would let reach 50 MB."""
        consumer = super()._create_worker_consumer(transport)
        consumer._fetch_max_bytes = WHOLE_FETCH_BYTES
        return consumer


class _Consumer(driver.Consumer):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.starts: dict[Partition, int] = {}  # where the worker wants each newly assigned partition to be read from

    def _new_consumer_thread(self) -> Any:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def perform_seek(self) -> None:
        """Faust commits no offsets here, so it has none to go back to."""

    async def _getmany(self, active_partitions: Any, timeout: float) -> dict[Any, list[Any]]:
        """Gives Faust one message for each partition, at the offset of the last record that it stands for.

        Faust spends about as much on passing a message to an agent as the worker spends on an event.
        """
        for partition in (each for each in tuple(active_partitions) if self.flow_active and each in self.starts):
            await self.seek(partition, self.starts.pop(partition))
        batches: defaultdict[Any, list[Record]] = defaultdict(list)
        last: dict[Any, Any] = {}
        count = size = 0
        while count < BATCH_RECORDS and size < BATCH_BYTES:
            polled = await super()._getmany(active_partitions, 0 if count else timeout)
            for partition, messages in (item for item in polled.items() if item[1]):
                place, last[partition] = tuple(partition), messages[-1]
                records = [Record(place, m.offset, m.timestamp / 1000, m.key or b"", m.value or b"") for m in messages]
                batches[partition] += records
                count, size = count + len(records), size + sum(len(record.value) for record in records)
            if sum(map(len, polled.values())) < _RECORDS_AT_ONCE:
                break
        for partition, message in last.items():
            message.value = _Batch()
            message.value.records = batches[partition]
        return {partition: [message] for partition, message in last.items()}

    async def verify_all_partitions_active(self) -> None:
        """Faust's livelock detector is switched off, since the worker notices a stalled partition and reads it itself.

        The detector only logs, but it reads aiokafka's private state, and raises if an outage has left a position unset.
        """


class _Transport(driver.Transport):  # type: ignore[misc]
    Consumer = _Consumer


class _RareRepeats(logging.Filter):
    """In an outage aiokafka logs each failed connection, many times a second. One line of a kind a minute is kept."""

    def __init__(self) -> None:
        super().__init__()
        self._logged: TTLCache[object, bool] = TTLCache(1000, _REPEAT_S)
        self._lock = threading.Lock()

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("aiokafka"):
            return True
        with self._lock:
            if (source := (record.pathname, record.lineno)) in self._logged:
                return False
            self._logged[source] = True
        return True


def _credentials(options: dict[str, Any]) -> Any:
    """Faust runs on aiokafka, so librdkafka's TLS and SASL options are translated."""
    protocol, context = str(options.get("security.protocol", "plaintext")).upper(), None
    if "SSL" in protocol:
        context = ssl.create_default_context(cafile=options.get("ssl.ca.location"), cadata=options.get("ssl.ca.pem"))
        context.check_hostname = options.get("ssl.endpoint.identification.algorithm") != "none"
        if certificate := options.get("ssl.certificate.location"):
            context.load_cert_chain(certificate, options.get("ssl.key.location"), options.get("ssl.key.password"))
    if "SASL" not in protocol:
        return faust.SSLCredentials(context) if context else None
    mechanism = str(options.get("sasl.mechanism") or options.get("sasl.mechanisms"))
    if "oauth_cb" in options:
        return faust.OAuthCredentials(oauth_cb=_Tokens(options["oauth_cb"]), ssl_context=context)
    if mechanism not in ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"):
        raise InputError(f"the Faust engine has no SASL mechanism {mechanism}; use --engine confluent")
    user, password = options.get("sasl.username"), options.get("sasl.password")
    return faust.SASLCredentials(username=user, password=password, ssl_context=context, mechanism=mechanism)


def _request_timeout_s(settings: Settings) -> float:
    return settings.session_timeout_s + 30


def make_app(settings: Settings, group: str) -> Any:
    app = faust.App(
        group,
        broker=[f"kafka://{address.strip()}" for address in str(settings.kafka).split(",")],
        broker_credentials=_credentials(client_config(settings)),
        broker_session_timeout=settings.session_timeout_s,
        broker_heartbeat_interval=min(3.0, settings.session_timeout_s / 5),
        broker_request_timeout=_request_timeout_s(settings),
        broker_rebalance_timeout=settings.session_timeout_s + 10,
        broker_check_crcs=False,  # every event is hashed anyway
        consumer_auto_offset_reset="earliest",
        datadir=settings.home / "faust",
        key_serializer="raw",
        value_serializer="raw",
        store="memory://",
        stream_buffer_maxsize=1,
        broker_max_poll_records=_RECORDS_AT_ONCE,
        consumer_max_fetch_size=FETCH_BYTES,
        consumer_metadata_max_age_ms=METADATA_AGE_MS,
        stream_recovery_delay=0.0,
        stream_wait_empty=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
    )
    app.transport = _Transport(app.conf.broker_consumer, app)
    return app


def _kafka_answers(settings: Settings) -> bool:
    try:
        with closing(KafkaLog(settings, group_of(settings))) as events:
            events.partitions(topics_of(settings).all_events[0])
    except ServiceError:
        return False
    return True


def _start_again() -> NoReturn:
    """Faust cannot be restarted within a process, as its threads outlive it. The process keeps its id and its log."""
    logging.shutdown()
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


async def _serve(settings: Settings, worker: Worker) -> None:
    app, loop = make_app(settings, group_of(settings)), asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1)  # the worker blocks, and is not thread-safe

    def exiting_on_failure(step: Callable[..., object], *arguments: Any) -> None:
        try:
            step(*arguments)
        except Stopped:
            os._exit(0)
        except BaseException:
            log.exception("the worker failed, and exits so that its partitions are read again from their floors")
            os._exit(1)

    async def on_the_workers_thread(step: Callable[..., object], *arguments: Any) -> None:
        await loop.run_in_executor(thread, exiting_on_failure, step, *arguments)

    batch: list[Record] = []

    def take(records: list[Record]) -> None:
        worker.feed(records)
        worker.tick()

    async def hand_over() -> None:
        records, batch[:] = batch[:], []
        await on_the_workers_thread(take, records)

    async def process(stream: Any) -> None:
        size = 0
        async for event in stream.events():
            records = event.message.value.records
            size = sum(len(record.value) for record in records) + (size if batch else 0)
            batch.extend(records)
            if len(batch) >= BATCH_RECORDS or size >= BATCH_BYTES:
                await hand_over()

    async def assigned(_: Any, partitions: set[Any], **__: Any) -> None:
        starts: dict[Partition, int] = {}
        await on_the_workers_thread(lambda: starts.update(worker.assign(sorted(map(tuple, partitions)))))
        app.consumer.starts = starts

    async def revoked(_: Any, partitions: set[Any], **__: Any) -> None:
        await on_the_workers_thread(worker.revoke, sorted(map(tuple, partitions)))

    async def outlast_the_outage_or_exit() -> NoReturn:
        reason = app.crash_reason
        is_outage = worker.lost_kafka_within(_request_timeout_s(settings))
        if not is_outage and await asyncio.to_thread(_kafka_answers, settings):
            log.error("Faust stopped (%r); the worker exits so that it can be restarted", reason)
            os._exit(4)
        log.warning("Faust stopped (%r) in an outage of Kafka; the worker starts again once Kafka answers", reason)
        while not await asyncio.to_thread(_kafka_answers, settings):
            if worker.stopping.is_set():
                os._exit(0)  # nothing is lost, as the floors have not moved
            await hand_over()  # which keeps the health checks true
            await asyncio.sleep(1)
        await on_the_workers_thread(worker.finish)  # the broker may have lost events that only this worker holds
        if worker.stopping.is_set():
            os._exit(0)
        _start_again()

    events = app.topic(*topics_of(settings).all_events, allow_empty=True, acks=False)
    app.agent(events, concurrency=1, name="process")(process)
    app.on_partitions_assigned.connect(assigned, weak=False)
    app.on_partitions_revoked.connect(revoked, weak=False)
    app.finalize()
    starting = asyncio.ensure_future(app.start())
    while not worker.stopping.is_set():
        await asyncio.sleep(_WAIT_S)
        if app.crashed or app.should_stop or (starting.done() and starting.exception()):
            await outlast_the_outage_or_exit()
        await hand_over()
    await on_the_workers_thread(worker.finish)
    await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=_STOP_S)
    logging.shutdown()
    os._exit(0)  # Faust's threads can outlive its stop


def run(settings: Settings, worker: Worker) -> None:
    for handler in logging.getLogger().handlers:
        handler.addFilter(_RareRepeats())
    asyncio.run(_serve(settings, worker))
