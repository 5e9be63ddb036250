"""The wall clock that libraries read in the replay of a whole program.

A few of their readings were recorded, because their digits were sent somewhere. If the others were today's, a duration
between the two would be weeks long, or negative. So the others run on from the original's time.
"""

import time
from collections.abc import Iterable
from typing import Any, Final

from backtrail.schemas.bodies import Ambient
from backtrail.schemas.events import Event

WALL_CLOCK: Final = "time.time"  # begins the name of each such reading
_now: Final = time.time  # from before the hooks


class LibraryClock:
    def __init__(self, readings: Iterable[Event[Ambient]], began_us: int) -> None:
        is_any_recorded = any(each.body.name.startswith(WALL_CLOCK) and "#" in each.body.name for each in readings)
        self._behind_s = _now() - began_us / 1e6 if is_any_recorded else 0.0

    def set_to(self, recorded: Any) -> None:
        """An integer counts nanoseconds, here and below."""
        self._behind_s = _now() - (recorded / 1e9 if isinstance(recorded, int) else recorded)

    def shifted(self, reading: Any) -> Any:
        return reading - (int(self._behind_s * 1e9) if isinstance(reading, int) else self._behind_s)
