"""Notices that a tool which is a generator is now taken less far, or at other moments.

Such a tool acts as its items are taken, and a replay only hands out the recorded ones.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from backtrail.evidence.steps import Step
from backtrail.schemas.bodies import ABANDONED, RETURNED


def _is_of_its_lane(call: Step, tool: Step) -> bool:
    return (call.start.writer, call.start.lane) == (tool.start.writer, tool.start.lane)


class GeneratorTools:
    def __init__(self, steps: Sequence[Step], doubt: Callable[[str], None]) -> None:
        self._steps, self._doubt = steps, doubt
        self._under_way: dict[int, Step] = {}
        self._asked: set[int] = set()

    def note_call(self, call: Step) -> None:
        self._asked.add(call.number)
        for tool in list(self._under_way.values()):
            if tool.end and tool.ending != ABANDONED and tool.end.seq < call.began_at and _is_of_its_lane(call, tool):
                self._doubt(f"{tool.title} has not ended by {call.title}, as it had in the original")

    def taking(self, tool: Step, items: Sequence[Any]) -> Iterator[Any]:
        self._under_way[tool.number], left, is_exhausted = tool, len(items), False
        try:
            for item in items:
                left -= 1
                yield item
            is_exhausted = True
        finally:
            self._under_way.pop(tool.number, None)
            if left or (tool.ending == RETURNED and not is_exhausted):
                self._doubt(f"{tool.title} is left before the point that it reached in the original")
            elif is_exhausted and (call := self._yet_to_come_within(tool)):
                self._doubt(f"{tool.title} now ends before {call.title}, which it used to outlast")

    def _yet_to_come_within(self, tool: Step) -> Step | None:
        for call in map(self._steps.__getitem__, range(tool.number, len(self._steps))):  # those that began later
            if tool.end is None or call.began_at > tool.end.seq:
                return None
            if call.effect and call.number not in self._asked and _is_of_its_lane(call, tool):
                return call
        return None
