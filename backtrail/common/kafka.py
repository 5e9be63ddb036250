"""Kafka clients, with the settings that correctness depends on. The user's `kafka_options` reach every one."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, Final, NamedTuple

from cachetools import TTLCache
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer

from backtrail.common.framing import Framing
from backtrail.common.tls import trusted_pem
from backtrail.errors import InputError, MissingExtraError, ServiceError, TopicError
from backtrail.schemas.topics import Topics
from backtrail.settings import Settings, load_object

# The client's own log repeats each failed connection many times a second; our errors name the cause once.
_client_log = logging.getLogger("backtrail.kafka")
_client_log.addHandler(logging.NullHandler())
_client_log.propagate = False
METADATA_AGE_MS: Final = 30_000  # so that added partitions are soon used and read
FETCH_BYTES: Final = 256 * 1024  # of one partition, compressed; a client expands all of a fetch at once
WHOLE_FETCH_BYTES: Final = 8 * FETCH_BYTES
_REFUSAL_MEMORY_S: Final = 5
_REFUSALS = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.MSG_SIZE_TOO_LARGE)


class Outgoing(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    partition: int = -1
    headers: Sequence[tuple[str, bytes]] = ()


def topics_of(settings: Settings) -> Topics:
    return Topics(settings.topic_prefix, settings.tenant_topics)


def _msk_token(brokers: str) -> tuple[str, float]:
    from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

    named = re.search(r"\.([a-z]{2}(?:-[a-z]+)+-\d)\.amazonaws\.com", brokers)
    token, expiry_ms = MSKAuthTokenProvider.generate_auth_token(named[1] if named else os.environ.get("AWS_REGION"))
    return token, expiry_ms / 1000


def _oauth(settings: Settings) -> dict[str, Any]:
    """`kafka_oauth` names a function that gives a token and the time at which it expires, or is `aws-msk-iam`."""
    if not settings.kafka_oauth:
        return {}
    if settings.kafka_oauth != "aws-msk-iam":
        fetch = load_object(settings.kafka_oauth)
    elif find_spec("aws_msk_iam_sasl_signer"):
        fetch = partial(_msk_token, settings.kafka or "")
    else:
        raise MissingExtraError("msk", "MSK's IAM authentication")
    return {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER", "oauth_cb": lambda _: fetch()}


def client_config(settings: Settings) -> dict[str, Any]:
    if not settings.kafka:
        raise InputError("this command is for the fleet deployment; set BACKTRAIL_KAFKA to the brokers' addresses")
    has_own_roots = "ssl.ca.location" in settings.kafka_options
    return {
        "bootstrap.servers": settings.kafka,
        "client.id": "backtrail",
        "enable.metrics.push": False,
        "allow.auto.create.topics": False,
        "reconnect.backoff.max.ms": 2000,
        "logger": _client_log,
        "topic.metadata.refresh.interval.ms": METADATA_AGE_MS,
        **({"ssl.ca.pem": trusted_pem(settings.ca_file)} if settings.ca_file and not has_own_roots else {}),
        **_oauth(settings),
        **settings.kafka_options,
    }


def make_consumer(settings: Settings, group: str, **more: Any) -> Consumer:
    config = {
        "session.timeout.ms": int(settings.session_timeout_s * 1000),
        "heartbeat.interval.ms": min(3000, int(settings.session_timeout_s * 200)),
        "fetch.wait.max.ms": 100,
        "queued.max.messages.kbytes": 8192,
        "max.partition.fetch.bytes": FETCH_BYTES,
        "fetch.max.bytes": WHOLE_FETCH_BYTES,
        "fetch.queue.backoff.ms": 10,
        **client_config(settings),
        "group.id": group,
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        **more,
    }
    try:
        return Consumer(config)
    except KafkaException as error:
        raise InputError(f"bad kafka_options: {error.args[0].str()}") from None


class Sender:
    """Sends batches, and returns only when every broker that must has acknowledged every record."""

    def __init__(self, settings: Settings, timeout_s: float = 30) -> None:
        self._brokers, self._timeout_s = settings.kafka, timeout_s
        self._config = {
            "compression.type": "zstd",
            "linger.ms": 20,
            "message.max.bytes": 16 * 1024**2,
            "batch.size": 900_000,
            **client_config(settings),
            "partitioner": "murmur2_random",  # the default, CRC32, would split a run between us and Java producers
            "enable.idempotence": True,
            "acks": "all",
            "delivery.report.only.error": False,
            "message.timeout.ms": int(timeout_s * 1000),
        }
        self._producer = self._connect()
        self._found: set[str] = set()
        self._absent: TTLCache[str, TopicError] = TTLCache(1000, _REFUSAL_MEMORY_S)
        self.framing = Framing(settings)

    def _connect(self) -> Producer:
        try:
            return Producer(self._config)
        except KafkaException as error:
            raise InputError(f"bad kafka_options: {error.args[0].str()}") from None

    def partitions(self, topic: str, timeout_s: float = 10) -> int:
        try:
            self._producer.poll(0)  # which renews an OAuth token
            found = self._producer.list_topics(topic, timeout=timeout_s).topics[topic]
        except KafkaException as error:
            raise self._unreachable(error.args[0]) from None
        if found.error or not found.partitions:
            raise TopicError(f"Kafka has no usable topic {topic}; run `backtrail init`")
        return len(found.partitions)

    def require(self, topics: Iterable[str]) -> None:
        """A record for an absent topic only times out, which cannot be told from an outage."""
        for topic in set(topics) - self._found:
            if refusal := self._absent.get(topic):
                raise TopicError(str(refusal))
            try:
                self.partitions(topic, min(self._timeout_s, 10))
            except TopicError as error:
                self._absent[topic] = error
                raise
            self._found.add(topic)

    def send(self, records: Iterable[Outgoing]) -> None:
        errors: list[KafkaError] = []
        topic = ""

        def delivered(error: KafkaError | None, message: Message) -> None:
            nonlocal topic
            if error:
                topic = topic if errors else message.topic() or ""
                errors.append(error)

        produce = self._producer.produce
        try:
            for count, (topic, key, value, partition, headers) in enumerate(records, 1):
                produce(topic, value, key, partition, on_delivery=delivered, headers=list(headers) or None)
                if count % 50_000 == 0:
                    self._producer.flush(self._timeout_s + 5)
            if self._producer.flush(self._timeout_s + 5):
                errors.append(KafkaError(KafkaError._TIMED_OUT))
        except KafkaException as error:
            errors.append(error.args[0])
        except BufferError:
            errors.append(KafkaError(KafkaError._QUEUE_FULL))
        if errors:
            self._producer.purge()
            self._producer, self._found = self._connect(), set()  # an idempotent one may be left in a fatal state
            if errors[0].code() in _REFUSALS:
                raise TopicError(f"Kafka refuses records for topic {topic}: {errors[0].str()}")
            raise self._unreachable(errors[0])

    def _unreachable(self, error: KafkaError) -> ServiceError:
        return ServiceError(f"Kafka at {self._brokers} failed: {error.str()}. `backtrail doctor` says more.")
