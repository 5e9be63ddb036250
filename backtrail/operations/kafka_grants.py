"""What each role may do in Kafka, written once and printed either as Kafka's ACLs or as IAM policies for MSK."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Final, Literal, NamedTuple

from backtrail.common.kafka import topics_of
from backtrail.settings import Settings
from backtrail.stream_processors.policy import alerter_group_of

# An ACL for Read or Write implies Describe, and an IAM action implies nothing.
_IAM_ACTIONS: Final = {
    ("topic", "Read"): ("DescribeTopic", "ReadData"),
    ("topic", "Write"): ("DescribeTopic", "WriteData"),
    ("topic", "DescribeConfigs"): ("DescribeTopicDynamicConfiguration",),
    ("group", "Read"): ("DescribeGroup", "AlterGroup"),
}
_MSK_IAM_LISTENER: Final = re.compile(r"\.amazonaws\.com(\.cn)?:9[01]98\b")


class Grant(NamedTuple):
    operations: Sequence[str]
    kind: Literal["topic", "group"]
    name: str
    is_prefix: bool = False


def grants_by_role(settings: Settings) -> dict[str, list[Grant]]:
    """Each role is named by the shell variable that the administrator sets to its principal."""
    topics, prefix = topics_of(settings), f"{settings.topic_prefix}."
    write_events = [Grant(["Write"], "topic", topic) for topic in topics.all_events]
    use_groups = Grant(["Read"], "group", prefix, is_prefix=True)
    return {
        "AGENT": write_events,
        "WORKER": [Grant(["Read", "Write", "DescribeConfigs"], "topic", prefix, is_prefix=True), use_groups],
        "ALERTER": [Grant(["Read"], "topic", topics.violations), Grant(["Read"], "group", alerter_group_of(settings))],
        # A reader writes events too: its accesses, scores and replays.
        "READER": [Grant(["Read"], "topic", prefix, is_prefix=True), use_groups, *write_events],
    }


def uses_msk_iam(settings: Settings) -> bool:
    return settings.kafka_oauth == "aws-msk-iam" or bool(_MSK_IAM_LISTENER.search(settings.kafka or ""))


def acl_commands(settings: Settings, connection: str) -> Iterator[str]:
    for role, grants in grants_by_role(settings).items():
        for grant in grants:
            operations = " ".join(f"--operation {operation}" for operation in grant.operations)
            resource = f"{'--resource-pattern-type prefixed ' if grant.is_prefix else ''}--{grant.kind} {grant.name}"
            yield f'kafka-acls.sh {connection} --add --allow-principal "${role}" {operations} {resource}'


def iam_commands(settings: Settings) -> Iterator[str]:
    """The ARN of a topic or a group is its cluster's, with another resource type and the name at the end."""
    for kind in ("topic", "group"):
        yield f'{kind.upper()}_ARN="${{CLUSTER_ARN%%:cluster/*}}:{kind}/${{CLUSTER_ARN#*:cluster/}}"'
    for role, grants in grants_by_role(settings).items():
        name = f"{settings.topic_prefix}-{role.lower()}"
        yield f"cat > {name}.json <<EOF\n{json.dumps(_iam_policy(grants), indent=2)}\nEOF"
        yield f'aws iam put-role-policy --role-name "${role}" --policy-name {name} --policy-document file://{name}.json'


def _iam_policy(grants: Sequence[Grant]) -> dict[str, Any]:
    writes = any("Write" in grant.operations for grant in grants)
    statements = [_allow(["Connect", "WriteDataIdempotently"] if writes else ["Connect"], "$CLUSTER_ARN")]
    for grant in grants:
        actions = [action for operation in grant.operations for action in _IAM_ACTIONS[grant.kind, operation]]
        statements.append(_allow(actions, f"${grant.kind.upper()}_ARN/{grant.name}{'*' if grant.is_prefix else ''}"))
    return {"Version": "2012-10-17", "Statement": statements}


def _allow(actions: Sequence[str], resource: str) -> dict[str, Any]:
    named = [f"kafka-cluster:{action}" for action in dict.fromkeys(actions)]
    return {"Effect": "Allow", "Action": named, "Resource": resource}
