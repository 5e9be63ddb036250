"""Kafka topics as data, and the partitioner that every producer must use."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

_COMPACTED: Final = {"cleanup.policy": "compact", "max.compaction.lag.ms": str(24 * 3600 * 1000)}


@dataclass(frozen=True)
class Topics:
    prefix: str
    own_topic_tenants: Sequence[str] = ()

    def events(self, tenant: str) -> str:
        return f"{self.prefix}.events" + (f".{tenant}" if tenant in self.own_topic_tenants else "")

    def manifests(self, tenant: str) -> str:
        return f"{self.prefix}.manifests" + (f".{tenant}" if tenant in self.own_topic_tenants else "")

    def releases(self, tenant: str) -> str:
        return f"{self.prefix}.releases" + (f".{tenant}" if tenant in self.own_topic_tenants else "")

    @property
    def all_events(self) -> list[str]:
        return [self.events(tenant) for tenant in ("", *self.own_topic_tenants)]

    @property
    def violations(self) -> str:
        return f"{self.prefix}.violations"

    @property
    def dead_letters(self) -> str:
        return f"{self.prefix}.dead-letters"

    def configs(self, retention_days: float) -> Mapping[str, Mapping[str, str]]:
        """Every topic, with the settings that it must have."""
        timed = {"cleanup.policy": "delete", "retention.ms": str(int(retention_days * 86_400_000))}
        # Kafka deletes whole segments, so rolling one a day bounds how long an erased run's events linger.
        timed |= {"message.timestamp.type": "LogAppendTime", "segment.ms": str(86_400_000)}
        # Some managed brokers take no message past 8 MiB.
        configs = {self.violations: timed, self.dead_letters: timed | {"max.message.bytes": str(8_000_000)}}
        for tenant in ("", *self.own_topic_tenants):
            configs |= {self.events(tenant): timed, self.manifests(tenant): _COMPACTED}
            configs[self.releases(tenant)] = _COMPACTED
        return configs


def partition_of(key: bytes, partitions: int) -> int:
    """The murmur2 partitioner of the Java client.

    Needed where a record's partition follows another key than its own.
    """
    mix, mask = 0x5BD1E995, 0xFFFFFFFF
    whole = len(key) - len(key) % 4
    state = 0x9747B28C ^ len(key)
    for start in range(0, whole, 4):
        word = int.from_bytes(key[start : start + 4], "little") * mix & mask
        state = (state * mix ^ (word ^ word >> 24) * mix) & mask
    if whole < len(key):
        state = (state ^ int.from_bytes(key[whole:], "little")) * mix & mask
    state = (state ^ state >> 13) * mix & mask
    return ((state ^ state >> 15) & 0x7FFFFFFF) % partitions


class Record(NamedTuple):
    """One record of the log. In the embedded deployment each spool counts as a partition."""

    partition: Hashable
    offset: int
    time_s: float
    key: bytes
    value: bytes


Partition = tuple[str, int]  # a topic, and the number of one of its partitions
