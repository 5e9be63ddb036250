"""The engine on a plain consumer, for volume."""

import logging

from confluent_kafka import Consumer, KafkaException, TopicPartition

from backtrail.common.kafka import make_consumer, topics_of
from backtrail.errors import ServiceError
from backtrail.settings import Settings
from backtrail.sinks.topics.kafka_log import consume_batch, records_of
from backtrail.stream_processors.policy import group_of
from backtrail.stream_processors.worker import Worker

log = logging.getLogger("backtrail")


def run(settings: Settings, worker: Worker) -> None:
    consumer = make_consumer(settings, group_of(settings))

    def assigned(_: Consumer, partitions: list[TopicPartition]) -> None:
        starts = worker.assign([(p.topic, p.partition) for p in partitions])
        consumer.assign([TopicPartition(*partition, start) for partition, start in starts.items()])

    def revoked(_: Consumer, partitions: list[TopicPartition]) -> None:
        if not worker.stopping.is_set():
            worker.revoke([(p.topic, p.partition) for p in partitions])

    consumer.subscribe(topics_of(settings).all_events, on_assign=assigned, on_revoke=revoked, on_lost=revoked)
    try:
        while not worker.stopping.is_set():
            messages = consume_batch(consumer, 0.1)
            for error in filter(None, (message.error() for message in messages)):
                if error.fatal():
                    raise KafkaException(error)
                log.warning("Kafka: %s", error.str())
            worker.feed(records_of(message for message in messages if not message.error()))
            worker.tick()
        worker.finish()
    except KafkaException as error:
        raise ServiceError(f"the Kafka consumer failed: {error.args[0].str()}") from None
    finally:
        worker.stopping.set()
        consumer.close()
