"""Lists dead letters, and drives them back into the events topic once their cause is mended."""

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import orjson
from confluent_kafka import Message

from backtrail.common.kafka import Outgoing, Sender, topics_of
from backtrail.errors import FormatError
from backtrail.schemas.wire.codec import decode
from backtrail.settings import Settings
from backtrail.sinks.topics.kafka_log import KafkaLog


def dead_letters(settings: Settings, *, redrive: bool) -> Iterator[dict[str, Any]]:
    """A letter is sent back to the events topic only if it now decodes, and came from its tenant's own topic or the shared one.

    Sending a letter back twice is harmless, since the processor takes each event once.
    """
    topics, sender = topics_of(settings), Sender(settings)
    with closing(KafkaLog(settings, f"{settings.topic_prefix}.reader")) as log:
        ranges = [(partition, *log.bounds(partition)) for partition in log.partitions(topics.dead_letters)]
        for messages in (batch for span in ranges for batch in log.read(*span)):
            letters, outgoing = [_describe(message) for message in messages], []
            for letter, message in zip(letters, messages, strict=True):
                with suppress(FormatError):
                    key = decode(value := sender.framing.opened(message.value() or b"")).key
                    topic = topics.events(key.tenant)
                    if redrive and letter["topic"] in (topic, topics.events("")):
                        outgoing.append(Outgoing(topic, str(key).encode(), sender.framing.framed(topic, value)))
                        letter["redriven"] = True
            sender.send(outgoing)
            yield from letters


def _describe(message: Message) -> dict[str, Any]:
    headers: dict[str, Any] = dict(message.headers() or ())
    try:
        topic, partition, offset = orjson.loads(headers["source"])
    except (KeyError, TypeError, ValueError):
        topic, partition, offset = "", -1, -1
    return {
        "key": (message.key() or b"").decode(errors="replace"),
        "reason": (headers.get("reason") or b"").decode(errors="replace"),
        "topic": topic,
        "partition": partition,
        "offset": offset,
        "bytes": len(message.value() or b""),
        "redriven": False,
    }
