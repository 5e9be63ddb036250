"""The checks of `init` and `doctor` that concern Kafka's topics."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations, product
from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, ResourceType  # type: ignore[attr-defined]

from backtrail.common.kafka import client_config, topics_of
from backtrail.deployment.fleet import Fleet
from backtrail.errors import InputError, ServiceError
from backtrail.operations.checks import Check, failed
from backtrail.operations.flow_checks import check_alerters, check_workers

_TIMEOUT_S = 8
_SPREADING_S = 15
_TOO_MUCH_ASKED = (
    KafkaError.INVALID_CONFIG,
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_REQUEST,
)
_NOT_ALLOWED = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED)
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
        admin.poll(0)  # which fetches an OAuth token
        cluster = admin.list_topics(timeout=_TIMEOUT_S)
        wanted = topics_of(settings).configs(settings.events_retention_days)
        checks = []
        for name, asked in wanted.items():
            if mend and name not in cluster.topics:
                yield from _create(admin, name, asked, settings.partitions, min(len(cluster.brokers), 3))
                checks.append(_new_topic(admin, name, asked))
            else:
                checks.append(_topic(admin, cluster, name, asked))
        yield from checks
        if len(cluster.brokers) < 3:
            yield Check(
                "kafka", "warning", "with fewer than 3 brokers, a lost disk loses events that were acknowledged"
            )
        if not mend and all(check.status == "ok" for check in checks):
            yield from check_workers(settings, admin)
            yield from check_alerters(settings, admin)
    except KafkaException as error:
        admin.poll(0)
        cause = causes[0] if causes else error.args[0].str()
        raise ServiceError(f"Kafka at {settings.kafka} failed: {cause}. Check `kafka` and `kafka_options`.") from None


def safe_configs(config: Mapping[str, str], replicas: int) -> dict[str, str]:
    """With two replicas, a minimum of two in sync would stop writes at every restart."""
    return {**config, "min.insync.replicas": "2" if replicas > 2 else "1"}


def _offers(config: Mapping[str, str], replicas: int) -> Iterator[tuple[dict[str, str], int]]:
    """Topic settings and replica counts to ask for, from the most to the least. Managed brokers refuse some."""
    wanted = safe_configs(config, replicas)
    optional = [name for name in wanted if name not in (*_ESSENTIAL, "retention.ms")]
    for count, factor in product(range(len(optional) + 1), (replicas, -1)):
        for dropped in combinations(optional, count):
            yield {name: value for name, value in wanted.items() if name not in dropped}, factor


def _create(
    admin: AdminClient, name: str, config: Mapping[str, str], partitions: int, replicas: int
) -> Iterator[Check]:
    refusal = ""
    for offered, factor in _offers(config, replicas):
        try:
            admin.create_topics([NewTopic(name, partitions, factor, config=offered)], request_timeout=30)[name].result()
        except KafkaException as error:
            code, refusal = error.args[0].code(), error.args[0].str()
            if code in _TOO_MUCH_ASKED:
                continue
            if code in _NOT_ALLOWED:
                break
            if code != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
        if dropped := sorted(safe_configs(config, replicas).keys() - offered.keys()):
            yield Check("kafka", "warning", f"the broker chooses {', '.join(dropped)} for topic {name} itself")
        return
    raise InputError(
        f"the broker would not create topic {name} ({refusal}); give an administrator `backtrail init --print kafka`"
    )


def _new_topic(admin: AdminClient, name: str, wanted: Mapping[str, str]) -> Check:
    """Brokers learn of a new topic one by one, and each question may go to another of them."""
    deadline = time.monotonic() + _SPREADING_S
    while time.monotonic() < deadline:
        with suppress(KafkaException):
            if (check := _topic(admin, admin.list_topics(timeout=_TIMEOUT_S), name, wanted)).status == "ok":
                return check
        time.sleep(0.1)
    return _topic(admin, admin.list_topics(timeout=_TIMEOUT_S), name, wanted)


def _topic(admin: AdminClient, cluster: Any, name: str, wanted: Mapping[str, str]) -> Check:
    if (found := cluster.topics.get(name)) is None:
        return failed("kafka", f"no topic {name}; run `backtrail init`")
    (described,) = admin.describe_configs(
        [ConfigResource(ResourceType.TOPIC, name)], request_timeout=_TIMEOUT_S
    ).values()
    actual = {setting: entry.value for setting, entry in described.result().items()}
    needed = {setting: wanted[setting] for setting in _ESSENTIAL if setting in wanted}
    replicas = min(len(partition.replicas) for partition in found.partitions.values())
    if replicas == 1 and len(cluster.brokers) > 1:
        return failed("kafka", f"topic {name} has one replica, so one lost disk loses events; reassign its partitions")
    if replicas > 2 and actual.get("min.insync.replicas") == "1":  # not every broker has this setting
        needed["min.insync.replicas"] = "2"
    if any(partition.leader < 0 for partition in found.partitions.values()):
        return failed("kafka", f"a partition of topic {name} has no leader; bring its brokers back")
    if wrong := [f"{setting}={value}" for setting, value in needed.items() if actual.get(setting, value) != value]:
        return failed("kafka", f"topic {name} needs {', '.join(wrong)}; set that with kafka-configs.sh")
    return Check("kafka", "ok", f"topic {name}, {len(found.partitions)} partitions")
