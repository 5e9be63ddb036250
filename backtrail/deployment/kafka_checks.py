"""The checks of `init` and `doctor` that concern Kafka: its topics, and the workers' progress."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, ResourceType  # type: ignore[attr-defined]

from backtrail.common.kafka import client_config, topics_of
from backtrail.deployment.checks import Check, failed
from backtrail.deployment.fleet import Fleet
from backtrail.errors import ServiceError
from backtrail.sinks.topics.kafka_log import KafkaLog
from backtrail.stream_processors.policy import floor_group_of, group_of

_TIMEOUT_S = 8
_ESSENTIAL = ("cleanup.policy", "message.timestamp.type")  # the rest of a topic's settings are the operator's to change


def check_kafka(deployment: Fleet, mend: bool) -> Iterator[Check]:
    settings, causes = deployment.settings, []
    try:
        config: dict[str, Any] = {**client_config(settings), "error_cb": lambda error: causes.append(error.str())}
        admin = AdminClient(config)
    except KafkaException as error:
        yield failed("kafka", f"bad kafka_options: {error.args[0].str()}")
        return
    try:
        cluster = admin.list_topics(timeout=_TIMEOUT_S)
        wanted = topics_of(settings).configs(settings.events_retention_days)
        if mend and (absent := {name: config for name, config in wanted.items() if name not in cluster.topics}):
            _create(admin, absent, settings.partitions, min(len(cluster.brokers), 3))
            cluster = admin.list_topics(timeout=_TIMEOUT_S)
        checks = [_topic(admin, cluster.topics.get(name), name, config) for name, config in wanted.items()]
        yield from checks
        if len(cluster.brokers) < 3:
            yield Check(
                "kafka", "warning", "with fewer than 3 brokers, a lost disk loses events that were acknowledged"
            )
        if not mend and all(check.status == "ok" for check in checks):
            yield from _progress(deployment, admin)
    except KafkaException as error:
        admin.poll(0)
        cause = causes[0] if causes else error.args[0].str()
        raise ServiceError(f"Kafka at {settings.kafka} failed: {cause}. Check `kafka` and `kafka_options`.") from None


def _create(admin: AdminClient, topics: Mapping[str, Mapping[str, str]], partitions: int, replicas: int) -> None:
    safety = {"min.insync.replicas": str(min(replicas, 2))}
    asked = [NewTopic(name, partitions, replicas, config={**config, **safety}) for name, config in topics.items()]
    for future in admin.create_topics(asked, request_timeout=30).values():
        try:
            future.result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and not topics.keys() <= admin.list_topics(timeout=_TIMEOUT_S).topics.keys():
        time.sleep(0.1)


def _topic(admin: AdminClient, found: Any, name: str, wanted: Mapping[str, str]) -> Check:
    if found is None:
        return failed("kafka", f"no topic {name}; run `backtrail init`")
    (described,) = admin.describe_configs(
        [ConfigResource(ResourceType.TOPIC, name)], request_timeout=_TIMEOUT_S
    ).values()
    actual = {setting: entry.value for setting, entry in described.result().items()}
    needed = {setting: wanted[setting] for setting in _ESSENTIAL if setting in wanted}
    if len(found.partitions[0].replicas) > 1 and actual["min.insync.replicas"] == "1":
        needed["min.insync.replicas"] = "2"
    if wrong := [f"{setting}={value}" for setting, value in needed.items() if actual[setting] != value]:
        return failed("kafka", f"topic {name} needs {', '.join(wrong)}; set that with kafka-configs.sh")
    return Check("kafka", "ok", f"topic {name}, {len(found.partitions)} partitions")


def _progress(deployment: Fleet, admin: AdminClient) -> Iterator[Check]:
    settings, topics = deployment.settings, topics_of(deployment.settings)
    log = KafkaLog(settings, floor_group_of(settings))
    bounds = {partition: log.bounds(partition) for topic in topics.all_events for partition in log.partitions(topic)}
    floors = dict.fromkeys(bounds, 0) | {partition: floor for partition, (floor, _) in log.committed(bounds).items()}
    if any(floors[partition] < low for partition, (low, _) in bounds.items()):
        yield failed("workers", "Kafka has deleted events that were never archived; raise the topic's retention")
    if any(floors[partition] > high for partition, (_, high) in bounds.items()):
        yield failed("workers", "Kafka has lost the end of a partition; a worker reports which, and reads it again")
    behind = sum(max(high - max(floors[partition], low), 0) for partition, (low, high) in bounds.items())
    (group,) = admin.describe_consumer_groups([group_of(settings)], request_timeout=_TIMEOUT_S).values()
    members = 0 if group.exception() else len(group.result().members)
    advice = "" if members else "; start one with `backtrail process`"
    yield Check(
        "workers", "ok" if members else "warning", f"{members} running, {behind:,} events not yet archived{advice}"
    )
    if letters := sum(high - low for low, high in map(log.bounds, log.partitions(topics.dead_letters))):
        yield Check("workers", "warning", f"{letters:,} dead letters; `backtrail dead-letters` says why")
    log.close()
