"""`init --print`: what an administrator must create and grant, where Backtrail may not do so itself."""

import json
from collections.abc import Iterator
from typing import Final

from backtrail.common.kafka import topics_of
from backtrail.operations.kafka_checks import safe_configs
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.warehouse import MIGRATIONS_TABLE, migrations, replicated
from backtrail.stream_processors.policy import alerter_group_of


def for_kafka(settings: Settings) -> Iterator[str]:
    topics, server = topics_of(settings), '--bootstrap-server "$BROKERS"'
    yield "# Kafka. Set BROKERS, and AGENT, WORKER, ALERTER and READER to principals such as User:agent."
    yield "# Only cleanup.policy and message.timestamp.type are essential; leave out any setting that the broker refuses."
    for name, config in topics.configs(settings.events_retention_days).items():
        options = " ".join(f"--config {setting}={value}" for setting, value in safe_configs(config, 3).items())
        yield f"kafka-topics.sh {server} --create --if-not-exists --topic {name} --partitions {settings.partitions} --replication-factor 3 {options}"
    everything = f"--resource-pattern-type prefixed --topic {settings.topic_prefix}. --group {settings.topic_prefix}."
    grants = [
        *(("AGENT", "Write", f"--topic {topic}") for topic in topics.all_events),
        ("WORKER", "Read Write DescribeConfigs", everything.partition(" --group")[0]),
        ("WORKER", "Read", f"--resource-pattern-type prefixed --group {settings.topic_prefix}."),
        ("ALERTER", "Read", f"--topic {topics.violations} --group {alerter_group_of(settings)}"),
        ("READER", "Read", everything),
        *(("READER", "Write", f"--topic {topic}") for topic in topics.all_events),  # its accesses, scores and replays
    ]
    for who, operations, what in grants:
        allowed = " ".join(f"--operation {operation}" for operation in operations.split())
        yield f'kafka-acls.sh {server} --add --allow-principal "${who}" {allowed} {what}'


def for_the_store(settings: Settings) -> Iterator[str]:
    """The policy of workers and operators. A reader needs only the first three actions."""
    bucket = f"arn:aws:s3:::{settings.s3_bucket}"
    actions = ["s3:ListBucket", "s3:GetObject", "s3:GetBucketLocation", "s3:PutObject", "s3:DeleteObject"]
    statement = {"Effect": "Allow", "Action": actions, "Resource": [bucket, f"{bucket}/*"]}
    yield json.dumps({"Version": "2012-10-17", "Statement": [statement]}, indent=2)


def for_clickhouse(settings: Settings) -> Iterator[str]:
    database = settings.clickhouse_database
    yield f"-- ClickHouse. Run it in one session{' on each replica' * bool(settings.clickhouse_replicas)}."
    yield from (f"CREATE DATABASE IF NOT EXISTS {database};", f"USE {database};", f"{MIGRATIONS_TABLE};")
    for name, statements in migrations():
        for statement in statements:
            yield (replicated(statement, database) if settings.clickhouse_replicas else statement).strip() + ";"
        yield f"INSERT INTO migrations VALUES ('{name}');"
    yield "-- Roles"
    yield "CREATE ROLE IF NOT EXISTS backtrail_worker;"
    yield f"GRANT SELECT, INSERT, ALTER DELETE ON {database}.* TO backtrail_worker;"
    yield "CREATE ROLE IF NOT EXISTS backtrail_reader SETTINGS readonly = 1, output_format_json_quote_64bit_integers = 0;"
    yield f"GRANT SELECT ON {database}.* TO backtrail_reader;"


PARTS: Final = {"kafka": for_kafka, "store": for_the_store, "clickhouse": for_clickhouse}
