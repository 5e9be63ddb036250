"""Releases recorded answers in a chosen order, so that code which depends on completion order sees what it saw then.

A turn is a call's ending, or the end of the thread or task that made it. A call waits for the turns before its own,
but never much longer than it waited in the original, so code that has changed cannot hang here.
"""

import asyncio
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from typing import Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.replay.matching.order import Span
from backtrail.replay.plan import Order
from backtrail.schemas.bodies import PAUSED, RAISED, RETURNED, WorkDone

_GRACE_S: Final = 2.0
_MAX_WAIT_S: Final = 60.0
_REORDERED_WAIT_S: Final = 0.1  # in another order a call may be waiting for one that depends on it
# An instant answer would overtake the code that waits for it: `wait` returns every future that is done by then.
_SETTLE_S: Final = 0.03
_SPACING_S: Final = 0.004


_POLL_S: Final = 0.002


async def sleep(seconds: float) -> None:
    """In whichever event loop is running."""
    await (asyncio.sleep if asyncio._get_running_loop() else sys.modules["trio"].sleep)(seconds)


class _Turn(NamedTuple):
    step: int
    is_end_of_work: bool
    time_us: int
    began_us: float


def overlapping(steps: Sequence[Step]) -> list[list[Step]]:
    """Steps of one writer, in groups that were in flight together."""
    groups: list[list[Step]] = []
    reach = -1.0
    for step in steps:
        if step.began_at > reach:
            groups.append([])
        groups[-1].append(step)
        reach = max(reach, step.end.seq if step.end else step.began_at)
    return groups


def _turns(graph: Lineage, steps: Sequence[Step], order: Order) -> list[_Turn]:
    ends = {event.body.last_call: event for event in graph.of(WorkDone)}
    starts = [step.began_at for step in steps]
    placed: list[tuple[tuple[float, float, int], _Turn]] = []
    for number, group in enumerate(overlapping(steps)):
        for step in group:
            if step.end is None or step.ending not in (RETURNED, RAISED, PAUSED):
                continue
            done, last = ends.get(step.end.id), step.end
            # If nothing began in between, nothing can have depended on the answer, which is then held until the
            # moment at which its thread or task finished. That reproduces the order in which they finish.
            if done and bisect_right(starts, last.seq) == bisect_right(starts, done.seq):
                last = done
            place = {"historical": (0, last.seq), "reversed": (number, -last.seq), "launch": (number, step.number)}[
                order
            ]
            placed.append(
                ((*place, 0), _Turn(step.number, False, last.time_us, step.end.time_us - step.latency_s * 1e6))
            )
            if done and (order == "historical" or last is done):
                placed.append(
                    (
                        (*((0, done.seq) if order == "historical" else place), 1),
                        _Turn(step.number, True, done.time_us, step.end.time_us),
                    )
                )
    return [turn for _, turn in sorted(placed)]


class Schedule:
    def __init__(self, graph: Lineage, steps: Sequence[Step], order: Order) -> None:
        self.departed = False  # some call gave up waiting
        self._order, self._turns = order, _turns(graph, steps, order)
        self._place = {turn[:2]: position for position, turn in enumerate(self._turns)}
        self.concurrent = {step.number for group in overlapping(steps) if len(group) > 1 for step in group}
        self._done = [False] * len(self._turns)
        self._next = 0
        self._waiting: dict[int, Callable[[], object]] = {}
        self._mutex = threading.RLock()
        self.moments = count()  # numbers what happens in this replay, in its order
        self.spans: dict[int, Span] = {}  # by step, when this replay asked for it and when it got the answer

    def begin(self, step: int, lane: str) -> None:
        moment = next(self.moments)
        self.spans[step] = Span(lane, moment, moment)

    def finish(self, step: int, *, work: bool = False) -> None:
        if not work and (span := self.spans.get(step)) and span.ended == span.began:
            self.spans[step] = span._replace(ended=next(self.moments))
        if (position := self._place.get((step, work))) is not None:
            with self._mutex:
                self._done[position] = True
                self._advance()

    def release_all(self) -> None:
        with self._mutex:
            self._done = [True] * len(self._turns)
            self._advance()

    def _advance(self) -> None:
        while self._next < len(self._turns):
            if wake := self._waiting.pop(self._next, None):
                wake()
            if not self._done[self._next]:
                return
            self._next += 1

    def _enqueue(self, position: int, wake: Callable[[], object]) -> bool:
        with self._mutex:
            if position > self._next:
                self._waiting[position] = wake
            return position > self._next

    def _give_up(self, position: int) -> None:
        """Pass over the earlier turns that nobody is waiting to take."""
        with self._mutex:
            self.departed = True
            for earlier in range(self._next, position):
                self._done[earlier] = self._done[earlier] or earlier not in self._waiting
            self._advance()

    def _patience_s(self, position: int) -> float:
        turn = self._turns[position]
        waited_s = max(turn.time_us - turn.began_us, 0) / 1e6
        return min(waited_s + _GRACE_S, _MAX_WAIT_S) if self._order == "historical" else _REORDERED_WAIT_S

    def _spacing_s(self, position: int) -> float:
        gap_s = abs(self._turns[position].time_us - self._turns[position - 1].time_us) / 1e6
        return min(gap_s, _SPACING_S) if position else 0.0

    def wait(self, step: int) -> None:
        if (position := self._place.get((step, False))) is None:
            return
        if step in self.concurrent:
            time.sleep(_SETTLE_S)
        self._block_until(position)
        if step in self.concurrent:
            time.sleep(self._spacing_s(position))
        self.finish(step)

    def wait_to_end_work(self, step: int) -> None:
        """The turn is over only once the work is reported as done."""
        if (position := self._place.get((step, True))) is not None:
            self._block_until(position)

    def _block_until(self, position: int) -> None:
        if position > self._next:
            ready = threading.Event()
            if self._enqueue(position, ready.set) and not ready.wait(self._patience_s(position)):
                self._give_up(position)
                ready.wait(_GRACE_S)

    async def turn(self, step: int) -> None:
        if (position := self._place.get((step, False))) is None:
            return
        try:
            if position > self._next:
                await (self._await_turn if asyncio._get_running_loop() else self._poll_for_turn)(position)
            await sleep(self._spacing_s(position) if step in self.concurrent else 0)
        finally:
            self.finish(step)

    async def _poll_for_turn(self, position: int) -> None:
        ready, deadline_s = threading.Event(), time.monotonic() + self._patience_s(position)
        is_waiting = self._enqueue(position, ready.set)
        while is_waiting and not ready.is_set() and time.monotonic() < deadline_s + _GRACE_S:
            if time.monotonic() > deadline_s:
                self._give_up(position)
            await sleep(_POLL_S)

    async def _await_turn(self, position: int) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(ready.set)

        if self._enqueue(position, wake):
            timer = loop.call_later(self._patience_s(position), self._give_up, position)
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._patience_s(position) + _GRACE_S):
                        await ready.wait()
            finally:
                timer.cancel()
