"""Notes the time limits and the pauses that the code really gives to libraries, wherever their values came from."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Final

from backtrail.replay.child.library_use.describing import named_arguments
from backtrail.replay.child.library_use.known import IS_A_TIME_LIMIT, OF_CONCURRENCY
from backtrail.replay.child.library_use.owners import Callee, is_the_users, is_the_users_function
from backtrail.replay.plan import Durations

_MAX_VALUES: Final = 200  # different ones, of each kind
_IN_MILLISECONDS: Final = re.compile(r"(?i)(?:_|(?<=t))(?:ms|millis\w*)$")
_TAKE_A_LIMIT_BY_PLACE: Final = frozenset(("wait_for", "wait", "join", "result", "connect", "urlopen"))


def _seconds_in(value: Any, name: str = "") -> Iterator[float]:
    """To two digits, so that what is left of a deadline is the same in each replay."""
    for each in value if type(value) is tuple else [value]:
        number = each.total_seconds() if type(each) is timedelta else each
        if type(number) in (int, float) and 0 < number < sys.maxsize:
            yield float(f"{number / (1000 if _IN_MILLISECONDS.search(name) else 1):.2g}")


def _limits_among(arguments: Mapping[Any, Any], depth: int = 1) -> Iterator[float]:
    for name, value in list(arguments.items()):
        if type(name) is str and IS_A_TIME_LIMIT.search(name):
            yield from _seconds_in(value, name)
        elif depth and type(value) is dict and len(value) < _MAX_VALUES and name not in ("json", "data", "params"):
            yield from _limits_among(value, depth - 1)


def note_durations(
    noted: Durations, function: Any, callee: Callee, args: Sequence[Any], options: Mapping[str, Any]
) -> None:
    if callee.name == "sleep":
        if len(noted.pauses) < _MAX_VALUES:
            noted.pauses.update(*map(_seconds_in, args[:1]))
        return
    if callee.library and IS_A_TIME_LIMIT.search(callee.name):
        limits = [seconds for each in (*args, *options.values()) for seconds in _seconds_in(each)]
    elif callee.library and args and callee.name in _TAKE_A_LIMIT_BY_PLACE:
        limits = list(_limits_among(dict(named_arguments(function, args, options))))
    else:
        limits = list(_limits_among(options)) if options else []
    for seconds in limits if limits and not is_the_users_function(function) else ():
        if callee.library in OF_CONCURRENCY:  # how often a loop waits is left to chance
            noted.limits_on_work.update([seconds] if len(noted.limits_on_work) < _MAX_VALUES else [])
        else:
            _count_a_limit(noted, seconds)


def note_an_assigned_limit(noted: Durations, owner: Any, name: str, value: Any) -> None:
    if IS_A_TIME_LIMIT.search(name) and not is_the_users(owner):
        for seconds in _seconds_in(value, name):
            _count_a_limit(noted, seconds)


def _count_a_limit(noted: Durations, seconds: float) -> None:
    if seconds in noted.limits_on_calls or len(noted.limits_on_calls) < _MAX_VALUES:
        noted.limits_on_calls[seconds] = noted.limits_on_calls.get(seconds, 0) + 1
