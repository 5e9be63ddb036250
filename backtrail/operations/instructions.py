"""`init --print`: what an administrator must create and grant, where Backtrail may not do so itself."""

import json
from collections.abc import Iterator
from typing import Final

from backtrail.common.kafka import topics_of
from backtrail.operations.kafka_checks import safe_configs
from backtrail.operations.kafka_grants import acl_commands, iam_commands, uses_msk_iam
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.replicas import current_tables, replicated
from backtrail.sinks.clickhouse.warehouse import MIGRATIONS_TABLE, migrations


def for_kafka(settings: Settings) -> Iterator[str]:
    connection = '--bootstrap-server "$BROKERS"'
    if uses_msk_iam(settings):
        connection += ' --command-config "$CLIENT_PROPERTIES"'
        yield "# MSK with IAM, where policies grant access and Kafka's ACLs have no effect. Set BROKERS, CLUSTER_ARN,"
        yield "# CLIENT_PROPERTIES to your own Kafka client's file, and AGENT, WORKER, ALERTER and READER to IAM roles' names."
        grants = iam_commands(settings)
    else:
        yield "# Kafka. Set BROKERS, and AGENT, WORKER, ALERTER and READER to principals such as User:agent."
        grants = acl_commands(settings, connection)
    yield "# Only cleanup.policy and message.timestamp.type are essential; leave out any setting that the broker refuses."
    for name, config in topics_of(settings).configs(settings.events_retention_days).items():
        options = " ".join(f"--config {setting}={value}" for setting, value in safe_configs(config, 3).items())
        yield f"kafka-topics.sh {connection} --create --if-not-exists --topic {name} --partitions {settings.partitions} --replication-factor 3 {options}"
    yield from grants


def for_the_store(settings: Settings) -> Iterator[str]:
    """The policy of workers and operators. A reader needs only the first three actions."""
    bucket = f"arn:aws:s3:::{settings.s3_bucket}"
    actions = ["s3:ListBucket", "s3:GetObject", "s3:GetBucketLocation", "s3:PutObject", "s3:DeleteObject"]
    statement = {"Effect": "Allow", "Action": actions, "Resource": [bucket, f"{bucket}/*"]}
    yield json.dumps({"Version": "2012-10-17", "Statement": [statement]}, indent=2)


def for_clickhouse(settings: Settings) -> Iterator[str]:
    database = settings.clickhouse_database
    if settings.clickhouse_replicas:
        yield "-- ClickHouse. Run it in one session on each replica in turn, first on those that already have the tables."
    else:
        yield "-- ClickHouse. Run it in one session."
    yield from (f"CREATE DATABASE IF NOT EXISTS {database};", f"USE {database};", f"{MIGRATIONS_TABLE};")
    if settings.clickhouse_replicas:
        yield "SET alter_sync = 2;"
        yield from (f"{replicated(statement, database)};" for statement in current_tables())
    for name, statements in migrations():
        for statement in statements:
            yield (replicated(statement, database) if settings.clickhouse_replicas else statement).strip() + ";"
        yield f"INSERT INTO migrations VALUES ('{name}');"
    yield "-- Roles"
    yield "CREATE ROLE IF NOT EXISTS backtrail_worker;"
    yield f"GRANT SELECT, INSERT, ALTER DELETE ON {database}.* TO backtrail_worker;"
    if settings.clickhouse_replicas:
        yield "GRANT SELECT ON system.replicas TO backtrail_worker;"  # for `doctor`
    yield "CREATE ROLE IF NOT EXISTS backtrail_reader SETTINGS readonly = 1, output_format_json_quote_64bit_integers = 0;"
    yield f"GRANT SELECT ON {database}.* TO backtrail_reader;"


PARTS: Final = {"kafka": for_kafka, "store": for_the_store, "clickhouse": for_clickhouse}
