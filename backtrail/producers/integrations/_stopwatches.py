"""Records the clocks of an installed application, so that a duration which it tells the model is the same in a replay.

Only the application's own package counts, and none of its libraries. A replay keeps the time between the readings, but
moves them all to today: the application may hand a deadline to a library, whose clock is the real one.
"""

import math
import os
import re
import sys
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import Final

from backtrail.producers.port.gateway import Scope
from backtrail.producers.port.origins import module_of
from backtrail.producers.port.scope import current_lane, entered

_MAX_OF_A_LINE: Final = 8  # between two model calls. A loop that polls reads more, and how often is a matter of chance
_MAX_READINGS: Final = 5000
_IN_STEP_S: Final = 5
_COUNT: Final = "stopwatch"
_shifts: dict[str, int] = {}  # by the clock, what is added to its recorded readings
_ahead: dict[str, float] = {}  # how far the last of those then was from the real clock


@cache
def _application() -> str:
    """The package that `python -m` or an installed command starts. Empty for a script of the user's."""
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return str(spec.name).partition(".")[0]
    path = str(getattr(main, "__file__", ""))
    if os.path.basename(os.path.dirname(path)) == "bin":
        with entered(None), suppress(OSError), open(path, "rb") as launcher:
            if imported := re.search(rb"(?m)^\s{0,8}from (\w+)", launcher.read(2000)):
                return imported[1].decode()
    return ""


def is_the_applications(frame: FrameType) -> bool:
    package = module_of(frame).partition(".")[0]
    return bool(package) and package == _application()


def as_it_ran(scope: Scope, frame: FrameType, clock: str, reading: float, *, is_recorded: bool) -> float:
    """An integer counts nanoseconds. A reading `is_recorded` already if its very digits were sent somewhere."""
    gateway, reader = scope.gateway, f"{module_of(frame)}:{frame.f_lineno}"
    turn, counts = gateway.memo.prompts_sent, gateway.memo.counts
    slot = f"{_COUNT} {clock} {reader} {turn} {current_lane(scope).name}"
    counts[slot] = count = counts[slot] + 1
    recorded = None
    if count <= _MAX_OF_A_LINE and counts[_COUNT] < _MAX_READINGS:
        counts[_COUNT] += 1
        name = f"{_COUNT}.{clock}#{turn}.{count}"
        recorded = gateway.library_read(scope, name, reader, lambda: None if gateway.replay else reading)
    if is_recorded:
        _shifts[clock] = _ahead[clock] = 0
    if is_recorded or not gateway.replay:
        return reading
    if recorded is None:
        return reading + _ahead.get(clock, 0)
    second = 10**9 if isinstance(reading, int) else 1
    behind_s = (reading - recorded) / second
    # Deadlines are set on the monotonic clock, so even a few seconds' lag there would cut one short.
    is_in_step = abs(behind_s) < _IN_STEP_S and "monotonic" not in clock
    shift = _shifts.setdefault(clock, 0 if is_in_step else math.ceil(behind_s) * second)
    _ahead[clock] = recorded + shift - reading
    return recorded + shift
