"""The options that steer a replay, which `replay`, `gate` and `diagnose` share."""

import os
from argparse import Namespace
from typing import Any

import orjson

from backtrail.errors import InputError
from backtrail.replay.plan import Plan


def _pairs(flag: str, items: list[str]) -> dict[str, str]:
    if malformed := [item for item in items if not all(item.partition("="))]:
        raise InputError(f"{flag} takes NAME=VALUE, not {malformed[0]!r}")
    return dict(item.split("=", 1) for item in items)


def _json_value(text: str) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        raise InputError(f"--override needs JSON, and {text[:40]!r} is not; put a string in double quotes") from None


def steered(arguments: Namespace, **fields: Any) -> Plan:
    return Plan(
        rerun=arguments.rerun,
        live=arguments.live,
        doubles=_pairs("--double", arguments.double),
        overrides={name: _json_value(text) for name, text in _pairs("--override", arguments.override).items()},
        sandbox=not arguments.no_sandbox,
        allow_exec=arguments.allow_exec,
        allow_write=arguments.allow_write,
        timeout_s=arguments.timeout,
        **fields,
    )


def jobs_of(arguments: Namespace) -> int:
    return int(arguments.jobs or os.cpu_count() or 1)
