"""All that Backtrail knows of one library. Each module in `integrations` defines one, under the name `INTEGRATION`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from backtrail.discovery import members_named

Fields = dict[str, Any]


class Form(NamedTuple):
    """How the values of one of a library's classes are recorded and rebuilt."""

    read: Callable[[Any], Fields | None]  # None if the value cannot be read without disturbing it
    make: Callable[[Any, Fields], Any]  # takes the library's top module


@dataclass(frozen=True, kw_only=True)
class Integration:
    name: str  # in the `disabled_integrations` setting, which switches its patches off
    versions: str  # those that the patches fit, as a warning about another version should say it
    # By the name of a module, what to do once the program has imported it. Backtrail never imports a library itself.
    # Many patches are to private methods, so one must raise if it does not fit. Outside a run it must change nothing.
    patches: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)
    # Whether runs of format version 1 had these patches. Others are put in place only to replay a run that had them.
    is_in_version_1: bool = False
    forms: Mapping[str, Form] = field(default_factory=dict)  # by `module:class`
    # Starts of the names of classes whose ids and times differ on every run, and so are not compared in an outcome.
    stamped_types: Sequence[str] = ()
    # By the module of a web framework's response class, the attribute that holds a streamed body.
    streamed_bodies: Mapping[str, str] = field(default_factory=dict)
    # Modules that only carry out what their caller says, as a driver or an ORM does. Their calls are that caller's.
    conduits: Sequence[str] = ()
    # Modules whose calls are no part of what the agent does: tracers' uploads, and renewals of credentials.
    bystanders: Sequence[str] = ()
    # By `module:class`, exceptions that are no failures, and the ending that each stands for.
    endings: Mapping[str, str] = field(default_factory=dict)
    # Gives what the program's server would have run before any request, for a replay to run around the agent.
    start_ups: Callable[[], Sequence[AbstractAsyncContextManager[Any]]] | None = None


@cache
def integrations() -> Sequence[Integration]:
    return members_named("backtrail.producers.integrations", "INTEGRATION")


@cache
def library_forms() -> Mapping[str, Form]:
    return {name: form for integration in integrations() for name, form in integration.forms.items()}


@cache
def streamed_bodies() -> Mapping[str, str]:
    return {module: name for integration in integrations() for module, name in integration.streamed_bodies.items()}


def stamped_types() -> tuple[str, ...]:
    return tuple(start for integration in integrations() for start in integration.stamped_types)


@cache
def special_endings() -> Mapping[str, str]:
    return {name: ending for integration in integrations() for name, ending in integration.endings.items()}


@cache
def added_since_version_1() -> Sequence[str]:
    return [each.name for each in integrations() if each.patches and not each.is_in_version_1]
