"""What the settings say about processing: the processor's policy, the consumer groups, and who may use which topic."""

from collections.abc import Callable
from typing import cast

from backtrail.common.kafka import topics_of
from backtrail.evidence.assessment import Invariant
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Partition, Record
from backtrail.settings import Settings, load_object
from backtrail.stream_processors.processor import Policy


def invariants_of(settings: Settings) -> list[Invariant]:
    return [load_object(spec) for spec in settings.invariants]


def policy_of(settings: Settings, *, once: bool = False) -> Policy:
    """`once` is for a command that reads to the end and exits: it has no clock, and judges a run of any size."""
    memory_bytes = settings.memory_mb * 1024**2
    if once:
        return Policy(memory_bytes, invariants=invariants_of(settings), judges_any_size=True)
    return Policy(memory_bytes, settings.idle_s, settings.archive_after_s, invariants_of(settings))


def group_of(settings: Settings) -> str:
    return f"{settings.topic_prefix}.processor"


def floor_group_of(settings: Settings) -> str:
    return f"{settings.topic_prefix}.processor.archived"


def admission(settings: Settings) -> Callable[[Record, StreamKey], bool] | None:
    """With a topic for each tenant, Kafka's ACLs mean something only if a topic cannot speak for another tenant."""
    topics = topics_of(settings)
    if not settings.tenant_topics:
        return None
    return lambda record, key: cast(Partition, record.partition)[0] == topics.events(key.tenant)
