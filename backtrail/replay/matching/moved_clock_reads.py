"""Notices a read of the clock that the code now makes on the other side of a call, and so at another time."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any, Final

from backtrail.evidence.steps import Step
from backtrail.schemas.bodies import Ambient
from backtrail.schemas.events import Event

_CLOCKS: Final = ("time.", "datetime.")
_LATEST: Final = 100  # of a lane's calls, and of its reads; a move past more than these is measured by these


def later_by(reading: Any, seconds: float) -> Any:
    """An integer counts nanoseconds."""
    if isinstance(reading, datetime):
        return reading + timedelta(seconds=seconds)
    return reading + (round(seconds * 10**9) if isinstance(reading, int) else seconds)


class MovedClockReads:
    def __init__(self, shifts: dict[str, float]) -> None:
        """`shifts` is given, by each such read's event, how much later it would now be made."""
        self._shifts = shifts
        self._calls = defaultdict[tuple[str, str], list[Step]](list)  # by the original's writer and lane
        self._reads = defaultdict[tuple[str, str], list[Event[Ambient]]](list)

    def note_read(self, read: Event[Ambient]) -> None:
        if read.body.name.startswith(_CLOCKS):
            self._reads[read.writer, read.lane].append(read)
            for call in self._calls[read.writer, read.lane][-_LATEST:]:
                if call.began_at > read.seq:
                    self._shifts[read.id] = self._shifts.get(read.id, 0) + call.latency_s

    def note_call(self, call: Step) -> None:
        self._calls[call.start.writer, call.start.lane].append(call)
        for read in self._reads[call.start.writer, call.start.lane][-_LATEST:]:
            if call.end and call.end.seq < read.seq:
                self._shifts[read.id] = self._shifts.get(read.id, 0) - call.latency_s
