"""The options that steer a replay, which `replay`, `gate` and `diagnose` share."""

import os
from argparse import Namespace
from typing import Any

from backtrail.replay.plan import Plan, parse_overrides, parse_pairs


def steered(arguments: Namespace, **fields: Any) -> Plan:
    return Plan(
        rerun=arguments.rerun,
        live=arguments.live,
        doubles=parse_pairs("--double", arguments.double),
        overrides=parse_overrides(arguments.override),
        sandbox=not arguments.no_sandbox,
        allow_exec=arguments.allow_exec,
        allow_write=arguments.allow_write,
        timeout_s=arguments.timeout,
        **fields,
    )


def jobs_of(arguments: Namespace) -> int:
    return int(arguments.jobs or os.cpu_count() or 1)
