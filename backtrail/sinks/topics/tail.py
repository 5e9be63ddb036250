"""Reads the part of the events topic that the workers have not yet archived."""

from typing import Final

from backtrail.errors import InputError
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import partition_of
from backtrail.schemas.wire.bundle import MAX_BUNDLE_BYTES
from backtrail.sinks.topics.kafka_log import KafkaLog

MAX_RECORDS_READ: Final = 500_000  # of one partition. If the workers are further behind, a run shows a gap.


def unarchived_values(workers: KafkaLog, topic: str, key: StreamKey) -> list[bytes]:
    """`workers` reads the group that holds the workers' earliest unarchived offsets. Nothing is committed to it."""
    partitions, wanted = workers.partitions(topic), str(key).encode()
    partition = partitions[partition_of(wanted, len(partitions))]
    floor, _ = workers.committed([partition]).get(partition, (0, ""))
    low, high = workers.bounds(partition)
    values: list[bytes] = []
    size = 0
    for messages in workers.read(partition, max(floor, low, high - MAX_RECORDS_READ), high):
        own = [message.value() or b"" for message in messages if message.key() == wanted]
        values += own
        if (size := size + sum(map(len, own))) > MAX_BUNDLE_BYTES:
            raise InputError(f"run {key.run_id} is too large to read before it is archived")
    return values
