"""The engine on Faust.

Faust acknowledges an event whose agent raised, and can commit past one that is in flight, so nothing rests on its
offsets: it delivers raw bytes, and the worker checks their continuity. There are no Tables, and an unexpected error
ends the process instead of letting Faust restart the agent.
"""

import asyncio
import logging
import os
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import faust
from aiokafka.abc import AbstractTokenProvider

from backtrail.common.kafka import FETCH_BYTES, METADATA_AGE_MS, client_config, topics_of
from backtrail.errors import InputError
from backtrail.schemas.topics import Record
from backtrail.settings import Settings
from backtrail.sinks.topics.kafka_log import BATCH_BYTES, BATCH_RECORDS
from backtrail.stream_processors.policy import group_of
from backtrail.stream_processors.worker import Stopped, Worker

_BUFFERED: Final = 32  # Faust bounds its buffers by records, and a record may be a megabyte
_WAIT_S: Final = 0.1
_STOP_S: Final = 10

log = logging.getLogger("backtrail")


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, fetch: Callable[[str], tuple[str, float]]) -> None:
        self._fetch = fetch

    async def token(self) -> str:
        return (await asyncio.to_thread(self._fetch, ""))[0]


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


def make_app(settings: Settings, group: str) -> Any:
    return faust.App(
        group,
        broker=[f"kafka://{address.strip()}" for address in str(settings.kafka).split(",")],
        broker_credentials=_credentials(client_config(settings)),
        broker_session_timeout=settings.session_timeout_s,
        broker_heartbeat_interval=min(3.0, settings.session_timeout_s / 5),
        broker_request_timeout=settings.session_timeout_s + 30,
        broker_rebalance_timeout=settings.session_timeout_s + 10,
        broker_check_crcs=False,  # every event is hashed anyway
        consumer_auto_offset_reset="earliest",
        datadir=settings.home / "faust",
        key_serializer="raw",
        value_serializer="raw",
        store="memory://",
        stream_buffer_maxsize=_BUFFERED,
        broker_max_poll_records=2 * _BUFFERED,
        consumer_max_fetch_size=FETCH_BYTES,
        consumer_metadata_max_age_ms=METADATA_AGE_MS,
        stream_recovery_delay=0.0,
        stream_wait_empty=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
    )


async def _serve(settings: Settings, worker: Worker) -> None:
    app, loop = make_app(settings, group_of(settings)), asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1)  # the worker blocks, and is not thread-safe

    def guarded(step: Callable[..., object], *arguments: Any) -> None:
        try:
            step(*arguments)
        except Stopped:
            os._exit(0)
        except BaseException:
            log.exception("the worker failed, and exits so that its partitions are read again from their floors")
            os._exit(1)

    async def in_turn(step: Callable[..., object], *arguments: Any) -> None:
        await loop.run_in_executor(thread, guarded, step, *arguments)

    batch: list[Record] = []

    def take(records: list[Record]) -> None:
        worker.feed(records)
        worker.tick()

    async def hand_over() -> None:
        records, batch[:] = batch[:], []
        await in_turn(take, records)

    async def process(stream: Any) -> None:
        size = 0
        async for event in stream.events():
            m = event.message
            batch.append(Record((m.topic, m.partition), m.offset, m.timestamp, m.key or b"", m.value or b""))
            size = len(batch[-1].value) + (size if len(batch) > 1 else 0)
            if len(batch) >= BATCH_RECORDS or size >= BATCH_BYTES:
                await hand_over()

    async def assigned(_: Any, partitions: set[Any], **__: Any) -> None:
        await in_turn(worker.assign, sorted(map(tuple, partitions)))

    async def revoked(_: Any, partitions: set[Any], **__: Any) -> None:
        await in_turn(worker.revoke, sorted(map(tuple, partitions)))

    app.agent(app.topic(*topics_of(settings).all_events, allow_empty=True), concurrency=1, name="process")(process)
    app.on_partitions_assigned.connect(assigned, weak=False)
    app.on_partitions_revoked.connect(revoked, weak=False)
    app.finalize()
    starting = asyncio.ensure_future(app.start())
    while not worker.stopping.is_set():
        await asyncio.sleep(_WAIT_S)
        if app.crashed or app.should_stop or (starting.done() and starting.exception()):
            log.error("Faust stopped (%r); the worker exits so that it can be restarted", app.crash_reason)
            os._exit(4)
        await hand_over()
    await in_turn(worker.finish)
    await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=_STOP_S)
    logging.shutdown()
    os._exit(0)  # Faust's threads can outlive its stop


def run(settings: Settings, worker: Worker) -> None:
    asyncio.run(_serve(settings, worker))
