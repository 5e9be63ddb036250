"""The script that `init --print kafka` gives an administrator is run here, with stand-ins for the programs it calls."""

import json
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.support import cli

ACCOUNT, CLUSTER = "arn:aws:kafka:eu-west-1:123456789012", "demo/0a1b-2"
STAND_INS = f"""
    BROKERS=broker CLIENT_PROPERTIES=admin.properties CLUSTER_ARN={ACCOUNT}:cluster/{CLUSTER}
    AGENT=agent WORKER=worker ALERTER=alerter READER=reader
    aws() {{ echo aws "$@"; }}; kafka-topics.sh() {{ echo topics "$@"; }}; kafka-acls.sh() {{ echo acls "$@"; }}
"""


@pytest.fixture
def commands_run(monkeypatch):
    def run(**settings):
        for name, value in {"TOPIC_PREFIX": "bt", "TENANT_TOPICS": "acme", **settings}.items():
            monkeypatch.setenv(f"BACKTRAIL_{name}", value)
        script = STAND_INS + cli("init", "--print", "kafka").out
        return subprocess.run(["bash", "-euc", script], capture_output=True, text=True, check=True).stdout.splitlines()

    return run


def may(role, action, kind, name=""):
    arn = f"{ACCOUNT}:{kind}/{CLUSTER}/{name}".rstrip("/")
    statements = json.loads(Path(f"bt-{role}.json").read_text())["Statement"]
    return any(f"kafka-cluster:{action}" in s["Action"] and fnmatchcase(arn, s["Resource"]) for s in statements)


@pytest.mark.parametrize(
    "settings",
    [{"KAFKA_OAUTH": "aws-msk-iam"}, {"KAFKA": "b-1.demo.c2.kafka.eu-west-1.amazonaws.com:9098", "KAFKA_OAUTH": "a:b"}],
)
def test_msk_with_iam_gets_a_policy_for_each_role_and_no_acl(commands_run, settings):
    commands = commands_run(**settings)
    assert {command.split()[0] for command in commands} == {"topics", "aws"}
    assert all("--command-config admin.properties" in command for command in commands if command.startswith("topics"))
    roles = ("agent", "worker", "alerter", "reader")
    for role in roles:
        attach = f"aws iam put-role-policy --role-name {role} --policy-name bt-{role}"
        assert f"{attach} --policy-document file://bt-{role}.json" in commands
    allowed = {
        ("Connect", "cluster"): "agent worker alerter reader",
        ("WriteDataIdempotently", "cluster"): "agent worker reader",
        ("WriteData", "topic", "bt.events.acme"): "agent worker reader",
        ("DescribeTopic", "topic", "bt.events"): "agent worker reader",
        ("ReadData", "topic", "bt.events"): "worker reader",
        ("WriteData", "topic", "bt.manifests"): "worker",
        ("DescribeTopicDynamicConfiguration", "topic", "bt.manifests"): "worker",
        ("ReadData", "topic", "bt.violations"): "worker alerter reader",
        ("DescribeGroup", "group", "bt.processor.archived"): "worker reader",
        ("AlterGroup", "group", "bt.alerter"): "worker alerter reader",
        ("ReadData", "topic", "btx.events"): "",
    }
    assert {need: " ".join(role for role in roles if may(role, *need)) for need in allowed} == allowed


def test_any_other_broker_gets_acls(commands_run):
    commands = commands_run(KAFKA="b-1.demo.c2.kafka.eu-west-1.amazonaws.com:9096")
    assert {command.split()[0] for command in commands} == {"topics", "acls"}
    grants = [command.partition("--allow-principal ")[2] for command in commands]
    assert [grant for grant in grants if grant.startswith("agent")] == [
        "agent --operation Write --topic bt.events",
        "agent --operation Write --topic bt.events.acme",
    ]
    assert "worker --operation Read --resource-pattern-type prefixed --group bt." in grants
