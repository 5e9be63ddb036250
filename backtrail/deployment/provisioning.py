"""`init` and `doctor`: one list of checks, which `init` also mends."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, ResourceType  # type: ignore[attr-defined]

from backtrail.deployment.base import Deployment
from backtrail.deployment.fleet import Fleet
from backtrail.errors import BacktrailError, ServiceError
from backtrail.producers.files import make_home
from backtrail.producers.fingerprints import fingerprint_key
from backtrail.producers.kafka import client_config, topics_of
from backtrail.producers.spool import adopted, owners
from backtrail.schemas.dsse import key_id
from backtrail.sinks.kafka_log import KafkaLog
from backtrail.stream_processors.engines.worker import floor_group_of, group_of

_TIMEOUT_S = 8
_ESSENTIAL = ("cleanup.policy", "message.timestamp.type")  # the rest of a topic's settings are the operator's to change


class Check(NamedTuple):
    subject: str
    status: str  # ok, warning or failed
    detail: str
    exit_status: int = 0


def _failed(subject: str, detail: str) -> Check:
    return Check(subject, "failed", detail, 2)


def examine(deployment: Deployment, *, mend: bool) -> Iterator[Check]:
    checks: dict[str, Callable[[Any, bool], Iterator[Check]]] = {"home": _home, "keys": _keys}
    if isinstance(deployment, Fleet):
        checks |= {"kafka": _kafka, "object store": _bucket}
    for subject, check in (checks | {"clickhouse": _tables}).items():
        try:
            yield from check(deployment, mend)
        except BacktrailError as error:
            optional = subject == "clickhouse" and not isinstance(deployment, Fleet)
            yield Check(subject, "warning" if optional else "failed", str(error), 0 if optional else error.exit_status)
        except OSError as error:
            yield _failed(subject, f"{error.filename}: {error.strerror}; check its owner and permissions")


def _home(deployment: Deployment, mend: bool) -> Iterator[Check]:
    settings = deployment.settings
    make_home(settings.home)
    free_mb = shutil.disk_usage(settings.home).free // 1024**2
    if not os.access(settings.home, os.W_OK):
        yield _failed("home", f"{settings.home} is not writable; set BACKTRAIL_HOME to a folder that is")
    else:
        yield Check("home", "ok" if free_mb > 500 else "warning", f"{settings.home}, {free_mb:,} MB free")
    if kept := list(settings.home.glob("quarantine/*")):
        yield Check("home", "warning", f"{len(kept)} damaged files are in {kept[0].parent}; inspect and remove them")
    orphans = 0
    for owner in owners(settings.spool_folder) if settings.kafka else ():
        with adopted(settings.spool_folder, owner) as orphaned:
            orphans += orphaned
    if orphans:
        yield Check("spool", "warning", f"{orphans} processes left spools behind; run `backtrail ship`")


def _keys(deployment: Deployment, mend: bool) -> Iterator[Check]:
    if mend or not isinstance(deployment, Fleet):
        deployment.keyring.create_signing_key()
        fingerprint_key(deployment.settings)
    if deployment.keyring.can_sign:
        yield Check("keys", "ok", f"signing with key {key_id(deployment.keyring.signer.public_key())}")
    else:
        yield Check(
            "keys", "warning", "there is no signing key here, which only workers need; `backtrail init` makes one"
        )


def _bucket(deployment: Fleet, mend: bool) -> Iterator[Check]:
    blobs: Any = deployment.archive.blobs
    if mend and not blobs.exists():
        blobs.create()
    name = f"bucket {deployment.settings.s3_bucket}"
    yield (
        Check("object store", "ok", name)
        if blobs.exists()
        else _failed("object store", f"no {name}; run `backtrail init`")
    )


def _tables(deployment: Deployment, mend: bool) -> Iterator[Check]:
    with deployment.warehouse() as warehouse:
        if mend:
            warehouse.migrate()
        if pending := warehouse.pending_migrations():
            yield _failed("clickhouse", f"migration {pending[0][0]} has not been applied; run `backtrail init`")
        else:
            yield Check("clickhouse", "ok", f"database {warehouse.database}")


def _kafka(deployment: Fleet, mend: bool) -> Iterator[Check]:
    settings, causes = deployment.settings, []
    try:
        config: dict[str, Any] = {**client_config(settings), "error_cb": lambda error: causes.append(error.str())}
        admin = AdminClient(config)
    except KafkaException as error:
        yield _failed("kafka", f"bad kafka_options: {error.args[0].str()}")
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
        return _failed("kafka", f"no topic {name}; run `backtrail init`")
    (described,) = admin.describe_configs(
        [ConfigResource(ResourceType.TOPIC, name)], request_timeout=_TIMEOUT_S
    ).values()
    actual = {setting: entry.value for setting, entry in described.result().items()}
    needed = {setting: wanted[setting] for setting in _ESSENTIAL if setting in wanted}
    if len(found.partitions[0].replicas) > 1 and actual["min.insync.replicas"] == "1":
        needed["min.insync.replicas"] = "2"
    if wrong := [f"{setting}={value}" for setting, value in needed.items() if actual[setting] != value]:
        return _failed("kafka", f"topic {name} needs {', '.join(wrong)}; set that with kafka-configs.sh")
    return Check("kafka", "ok", f"topic {name}, {len(found.partitions)} partitions")


def _progress(deployment: Fleet, admin: AdminClient) -> Iterator[Check]:
    settings, topics = deployment.settings, topics_of(deployment.settings)
    log = KafkaLog(settings, floor_group_of(settings))
    bounds = {partition: log.bounds(partition) for topic in topics.all_events for partition in log.partitions(topic)}
    floors = dict.fromkeys(bounds, 0) | {partition: floor for partition, (floor, _) in log.committed(bounds).items()}
    if any(floors[partition] < low for partition, (low, _) in bounds.items()):
        yield _failed("workers", "Kafka has deleted events that were never archived; raise the topic's retention")
    if any(floors[partition] > high for partition, (_, high) in bounds.items()):
        yield _failed("workers", "Kafka has lost the end of a partition; a worker reports which, and reads it again")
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
