"""Gives one evaluator the runs that have ended, and remembers how far it has come."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Final, Protocol

from confluent_kafka import Consumer, KafkaException, Message, TopicPartition

from backtrail.common.kafka import make_consumer, topics_of
from backtrail.deployment.embedded import Embedded
from backtrail.errors import FormatError, ServiceError
from backtrail.forensics.evaluating.definition import digest_of
from backtrail.queries.scoring import EndedRun
from backtrail.schemas.keys import StreamKey, is_name
from backtrail.schemas.manifests import read_seal
from backtrail.schemas.topics import Partition
from backtrail.settings import Settings
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.policy import watch_group_of

_WAIT_S: Final = 0.5
_LAG_EVERY_S: Final = 5
_TIMEOUT_S: Final = 10
# An evaluator may take long, and Kafka's heartbeats show by themselves that this process lives.
_PATIENT: Final = {"max.poll.interval.ms": 24 * 3600 * 1000}


class Feed(Protocol):
    lag: int | None  # the runs that waited at the last look; None until that is known

    def take(self, limit: int) -> Sequence[EndedRun]:
        """The next runs. If there is none, it waits a moment."""

    def commit(self) -> None:
        """All that was taken is done, and is not given again."""

    def lag_now(self) -> int | None:
        """For another thread, since the feed's own does not look while its evaluator hangs."""

    def close(self) -> None: ...


class IndexFeed:
    def __init__(self, deployment: Embedded, evaluator: str, since_s: float, *, rewinds: bool) -> None:
        self._deployment, self._evaluator = deployment, f"{deployment.settings.tenant or ''}/{evaluator.lower()}"
        self._next = deployment.watched_up_to(self._evaluator, int(since_s * 1e6), rewinds=rewinds)
        self._committed, self._left, self._was_idle = self._next, 0, False
        self.lag: int | None = None

    def take(self, limit: int) -> Sequence[EndedRun]:
        runs, self._next, self._left = self._deployment.ended_runs_from(self._next, limit)
        self.lag = len(runs) + self._left
        if self._was_idle and not runs:
            time.sleep(_WAIT_S)
        self._was_idle = not runs
        return runs

    def commit(self) -> None:
        if self._next != self._committed:
            self._deployment.mark_watched(self._evaluator, self._next)
        self._committed, self.lag = self._next, self._left

    def lag_now(self) -> int | None:
        return self._deployment.ended_runs_from(self._committed, 0)[2]

    def close(self) -> None:
        """The index is opened anew for each batch."""


def _manifest_topics(settings: Settings) -> list[str]:
    topics = topics_of(settings)
    tenants = [settings.tenant] if settings.tenant else ["", *settings.tenant_topics]
    names = [topics.manifests(tenant) for tenant in tenants]
    with closing(KafkaLog(settings, watch_group_of(settings))) as log:
        for name in names:
            log.partitions(name)  # fails at once if Kafka or the topic is absent
    return names


def _ended_run(message: Message, tenant: str | None) -> EndedRun | None:
    """None for a tombstone, and for what is no manifest of a run that has ended."""
    key = StreamKey.parse((message.key() or b"").decode(errors="replace").rpartition("/")[0])
    if (value := message.value()) and key.is_valid and tenant in (None, key.tenant):
        with suppress(FormatError):
            seal = read_seal(value, key).seal
            return EndedRun(key, seal.manifest.events) if seal.state != "open" else None
    return None


class KafkaFeed:
    """Each evaluator has a consumer group of its own, so that a slow one holds up no other."""

    def __init__(self, settings: Settings, evaluator: str, since_s: float, *, rewinds: bool) -> None:
        name = evaluator.lower() if is_name(evaluator) else digest_of(evaluator.lower())
        self._tenant, self._since_ms, self._rewinds = settings.tenant, int(since_s * 1000), rewinds
        topics = _manifest_topics(settings)
        self._consumer = make_consumer(settings, f"{watch_group_of(settings)}.evaluator.{name}", **_PATIENT)
        self._next: dict[Partition, int] | None = None  # for each partition that this process has
        self._done: dict[Partition, int] = {}
        self._ends: dict[Partition, int] = {}
        self._rewound: set[Partition] = set()
        self._assigned: list[TopicPartition] | None = None
        self._measured_s = 0.0
        self.lag: int | None = None
        self._consumer.subscribe(topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_revoke)

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign(partitions)
        consumer.pause(partitions)  # until `_start` has found where each begins, which may need several tries
        self._assigned = partitions

    def _on_revoke(self, *_: object) -> None:
        self._next, self._assigned, self.lag = None, None, None

    def _end_of(self, partition: Partition) -> int:
        bounds = self._consumer.get_watermark_offsets(TopicPartition(*partition), timeout=_TIMEOUT_S)
        if bounds is None:
            raise ServiceError("Kafka did not answer in time")
        return bounds[1]

    def _start(self, partitions: list[TopicPartition]) -> None:
        """A new evaluator begins at `since`, and not with every run that was ever recorded."""
        asked = [TopicPartition(each.topic, each.partition, self._since_ms) for each in partitions]
        committed = self._consumer.committed(partitions, timeout=_TIMEOUT_S) if partitions else []
        recent = self._consumer.offsets_for_times(asked, timeout=_TIMEOUT_S) if partitions else []
        if failed := next((each.error for each in (*committed, *recent) if each.error), None):
            raise KafkaException(failed)
        stored, starts = {(p.topic, p.partition): p.offset for p in committed if p.offset >= 0}, {}
        for found in recent:
            partition = (found.topic, found.partition)
            at_since = found.offset if found.offset >= 0 else self._end_of(partition)
            starts[partition] = stored.get(partition, at_since)
            if self._rewinds and partition not in self._rewound:
                starts[partition] = min(starts[partition], at_since)
        self._consumer.assign([TopicPartition(*partition, offset) for partition, offset in starts.items()])
        self._consumer.resume(partitions)
        self._rewound.update(starts)
        self._next, self._done, self._assigned, self._measured_s = starts, stored, None, 0.0

    def _measure(self) -> None:
        if self._next is not None:
            if time.monotonic() - self._measured_s > _LAG_EVERY_S:
                self._ends, self._measured_s = {each: self._end_of(each) for each in self._next}, time.monotonic()
            self.lag = sum(max(self._ends[each] - offset, 0) for each, offset in self._next.items())

    def take(self, limit: int) -> Sequence[EndedRun]:
        try:
            if self._assigned is not None:
                self._start(self._assigned)
            self._measure()
            messages = [message for message in self._consumer.consume(limit, _WAIT_S) if not message.error()]
        except KafkaException as error:
            raise ServiceError(f"Kafka failed: {error.args[0].str()}") from None
        if self._next is None:  # the partitions have moved, and their next owner reads these again
            return []
        for message in messages:
            self._next[message.topic() or "", message.partition() or 0] = (message.offset() or 0) + 1
        return list(filter(None, (_ended_run(message, self._tenant) for message in messages)))

    def commit(self) -> None:
        if moved := {each: offset for each, offset in (self._next or {}).items() if offset != self._done.get(each)}:
            with suppress(KafkaException):  # then these runs come again, and are seen to have their scores
                self._consumer.commit(offsets=[TopicPartition(*p, at) for p, at in moved.items()], asynchronous=False)
                self._done |= moved

    def lag_now(self) -> int | None:
        """As of the last look, since another thread's call on the consumer may have to wait."""
        return self.lag

    def close(self) -> None:
        self._consumer.close()


class Election:
    """Of a fleet's watchers, the one that holds the first partition of the manifests runs the checks. It reads none."""

    def __init__(self, settings: Settings) -> None:
        topic = _manifest_topics(settings)[0]
        self._consumer = make_consumer(settings, watch_group_of(settings), **_PATIENT)
        self.is_leader: bool | None = None  # None while that is being settled
        self._consumer.subscribe([topic], on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_revoke)

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign(partitions)
        consumer.pause(partitions)
        self.is_leader = any(each.partition == 0 for each in partitions)

    def _on_revoke(self, *_: object) -> None:
        self.is_leader = None

    def poll(self) -> bool | None:
        self._consumer.poll(0)
        return self.is_leader

    def close(self) -> None:
        self._consumer.close()
