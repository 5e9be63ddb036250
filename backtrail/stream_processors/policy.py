"""What the settings say about processing: the processor's policy, the consumer groups, and who may use which topic."""

import dataclasses
from collections.abc import Callable
from typing import cast

from backtrail.common.memory import limit_bytes
from backtrail.evidence.assessment import Invariant
from backtrail.producers.redaction.fingerprints import fingerprint_key, has_fingerprint_key
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Partition, Record, Topics
from backtrail.settings import Settings, load_object
from backtrail.stream_processors.pricing import Pricer
from backtrail.stream_processors.processor import Policy
from backtrail.stream_processors.rows import Extras
from backtrail.stream_processors.word_index import WordHasher


def invariants_of(settings: Settings) -> list[Invariant]:
    return [load_object(spec) for spec in settings.invariants]


def word_hasher_of(settings: Settings) -> WordHasher | None:
    """None if the index is off. A fleet's host never makes a key of its own, which no other host would have."""
    has_a_key = has_fingerprint_key(settings) or not settings.kafka
    return WordHasher(fingerprint_key(settings)) if settings.search_index and has_a_key else None


def extras_of(settings: Settings) -> Extras:
    hasher, extras = word_hasher_of(settings), Extras(price=Pricer(settings.prices))
    return extras._replace(index_words=hasher.index) if hasher else extras


def policy_of(settings: Settings, *, once: bool = False) -> Policy:
    """`once` is for a command that reads to the end and exits: it has no clock, and judges any run that fits."""
    policy = Policy(settings.memory_mb * 1024**2, invariants=invariants_of(settings), extras=extras_of(settings))
    if once:
        return dataclasses.replace(policy, command_bytes=limit_bytes())
    return dataclasses.replace(policy, idle_s=settings.idle_s, archive_after_s=settings.archive_after_s)


def group_of(settings: Settings) -> str:
    return f"{settings.topic_prefix}.processor"


def floor_group_of(settings: Settings) -> str:
    return f"{settings.topic_prefix}.processor.archived"


def alerter_group_of(settings: Settings) -> str:
    return f"{settings.topic_prefix}.alerter"


def watch_group_of(settings: Settings) -> str:
    """Each evaluator's own group begins with this. A watcher of one tenant must not take another's partitions."""
    return f"{settings.topic_prefix}.watch" + (f".tenant.{settings.tenant}" if settings.tenant else "")


def admission(settings: Settings) -> Callable[[Record, StreamKey], bool] | None:
    """With a topic for each tenant, Kafka's ACLs mean something only if a topic cannot speak for another tenant."""
    topics = Topics(settings.topic_prefix, settings.tenant_topics)
    if not settings.tenant_topics:
        return None
    return lambda record, key: cast(Partition, record.partition)[0] == topics.events(key.tenant)
