"""Gives a whole program a standard input that it can wait on, as a prompt's event loop does.

The hooks serve the recorded bytes, and an event loop cannot wait on /dev/null. So input that was piped in gets a pipe, which
is always ready. A terminal gets a terminal, which is ready only when the next recorded keys are due.
"""

import os
import select
import stat
import termios
import threading
import time
import tty
from collections import deque
from contextlib import suppress
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, incidental_calls
from backtrail.replay.child.player import Player
from backtrail.schemas.bodies import STANDARD_INPUT
from backtrail.schemas.loose_json import members

_GRACE_S: Final = 10.0  # for which input waits for a step that the code may no longer make, and after which it ends
_MAX_PAUSE_S, _MAX_PAUSES_S = 0.5, 20.0  # in which the program can finish showing an answer: each, and in all
_write: Final = os.write  # from before the hooks


class Keyboard:
    def __init__(self, graph: Lineage) -> None:
        """It leaves alone any input that the operator has piped in."""
        calls = [call for call in incidental_calls(graph) if call.name == STANDARD_INPUT and call.end]
        numbers = [members(graph.value(call.start, "arguments")).get("read") for call in calls]
        self._due: deque[tuple[int, Step]] = deque((n, call) for n, call in zip(numbers, calls, strict=True) if n)
        self._far_end: int | None = None
        self._mutex, self._pid = threading.Lock(), os.getpid()
        self._read_s, self._paused_s = time.monotonic(), 0.0
        is_a_terminal = any(call.end and graph.value(call.end, "result") is True for call in calls)
        with suppress(OSError):  # there is no standard input, or no terminal to be had
            if self._due and stat.S_ISCHR(os.fstat(0).st_mode):
                self._attach(is_a_terminal=is_a_terminal)

    def _attach(self, *, is_a_terminal: bool) -> None:
        self._nothing = os.dup(0)
        if is_a_terminal:
            self._far_end, self._near_end = os.openpty()
            tty.setcbreak(self._near_end)
        else:
            self._near_end, far_end = os.pipe()
            os.close(far_end)
        os.dup2(self._near_end, 0)

    @property
    def is_a_terminal(self) -> bool:
        return self._far_end is not None

    def _is_ready(self) -> bool:
        return bool(select.select([self._near_end], [], [], 0)[0])

    def took(self, number: int) -> None:
        """The program is making this read. Past the recorded ones, its input ends."""
        with self._mutex:
            if self._far_end is None:
                return
            if not (self._due and number <= self._due[-1][0]):
                os.dup2(self._nothing, 0)
                self._hang_up()
                return
            while self._due and self._due[0][0] <= number:
                self._due.popleft()
            self._read_s = time.monotonic()
            termios.tcflush(self._near_end, termios.TCIFLUSH)

    def _hang_up(self) -> None:
        if self._far_end is not None:
            os.close(self._far_end)
            self._far_end = None

    def press(self, player: Player, last_asked_s: float) -> None:
        with self._mutex:
            if self._far_end is None or os.getpid() != self._pid:
                return
            active_s = max(last_asked_s, player.last_active_s)
            idle_s = time.monotonic() - max(active_s, self._read_s)
            pause_s = _MAX_PAUSE_S if active_s > self._read_s and self._paused_s < _MAX_PAUSES_S else 0.0
            is_due = bool(self._due) and player.first_waiting() > self._due[0][1].began_at
            if not self._due and idle_s > _GRACE_S:
                self._hang_up()
            elif self._due and idle_s > (pause_s if is_due else _GRACE_S) and not self._is_ready():
                self._paused_s += pause_s
                _write(self._far_end, b"\n")
