"""Traces the calls that are made into the drivers of PostgreSQL and Redis.

In a replay a driver has no server, so it refuses less than it would and gives what was recorded, however it is asked.
Nobody can list all that this hides. So a run is the same only if the driver is used just as the stored source uses it.
"""

import inspect
import sys
import threading
from collections import defaultdict
from opcode import opmap
from types import FrameType
from typing import Any, Final

from backtrail.producers.capture.connection_settings import is_only_for_speed
from backtrail.producers.port.origins import callers, module_of
from backtrail.producers.port.scope import current, current_lane
from backtrail.remembering import remembered

_DRIVERS: Final = ("psycopg", "psycopg_pool", "asyncpg", "redis")
_HOOKS: Final = tuple(f"backtrail.producers.integrations.{name}" for name in _DRIVERS)
_MAX_CALLS: Final = 200_000  # of one thread or task
_RESUME: Final = opmap["RESUME"]


@remembered(8192)
def _is_of_a_driver(module: str) -> bool:
    return module.partition(".")[0] in _DRIVERS or module in _HOOKS


def _is_called_by_others(frame: FrameType) -> bool:
    """Not by the driver itself, nor by Backtrail for its own ends. The guard around a hook is passed over."""
    modules = map(module_of, callers(frame.f_back))
    caller = next((each for each in modules if not each.startswith("backtrail.producers.hooking.")), "")
    return not (_is_of_a_driver(caller) or caller.startswith(("backtrail.", "importlib.", "_frozen_importlib")))


def _has_just_begun(frame: FrameType) -> bool:
    """A coroutine or a generator is also entered each time that it goes on."""
    operation, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] or b"\0\0"
    return operation == _RESUME and not argument & 3


def _described(frame: FrameType) -> str:
    """With its flags and numbers. Any other argument is data, which is compared elsewhere."""
    given = inspect.getargvalues(frame)
    values: dict[str, Any] = {name: given.locals.get(name) for name in given.args}
    values |= given.locals.get(given.keywords, {}) if given.keywords else {}
    options = (f"{name}={value}" for name, value in values.items() if type(value) in (bool, int))
    owner = type(values["self"]).__name__ if _is_of_a_driver(type(values.get("self")).__module__) else ""
    return " ".join((owner, frame.f_code.co_name, *sorted(each for each in options if not is_only_for_speed(each))))


class DriverUse:
    def __init__(self) -> None:
        self._calls = defaultdict[str, list[str]](list)  # by the thread or task
        self._is_on = False

    def begin(self) -> None:
        """Tracing slows the replay, so it waits until a driver is first used."""
        if not self._is_on:
            self._is_on = True
            threading.settrace(self._note)
            sys.settrace(self._note)

    def _note(self, frame: FrameType, *_: object) -> None:
        is_one = _is_of_a_driver(module_of(frame)) and frame.f_code.co_name != "__del__"
        if is_one and (scope := current()) and _has_just_begun(frame) and _is_called_by_others(frame):
            calls = self._calls[current_lane(scope).name]
            calls += [_described(frame)] if len(calls) < _MAX_CALLS else []

    def so_far(self) -> list[list[str]]:
        """Without the names of the threads and tasks, which come from those of their functions."""
        return sorted(map(list, list(self._calls.values())))
