"""Repeats what came to a whole program from outside: its input, the visitors to its server, and the signal that ended it."""

import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Final

from backtrail.evidence.channels import SOCKET, VISITOR
from backtrail.evidence.steps import Step, incidental_calls
from backtrail.producers.capture import own_servers
from backtrail.producers.recording.launching import SIGNALLED
from backtrail.replay.child.keyboard import Keyboard
from backtrail.replay.child.played_channel import PlayedChannel
from backtrail.replay.child.player import Player
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.divergences import diverged
from backtrail.schemas.loose_json import members
from backtrail.wording import counted

_GRACE_S: Final = 10.0  # for which a visitor or a signal waits for a step that the code may no longer make
_MIN_QUIET_S, _MAX_QUIET_S = 1.0, 5.0  # in which a program can finish what it was doing before its signal comes
_MAX_PAUSE_S, _MAX_PAUSES_S = 2.0, 20.0  # between two visitors, and in all
_MAX_WAIT_S: Final = 60.0  # beyond the original's own, for the server to listen


class Outsiders:
    def __init__(self, replay: ReplayState, player: Player) -> None:
        self._replay, self._player = replay, player
        calls = [call for call in incidental_calls(replay.graph) if call.end]
        self._visitors = deque(call for call in calls if (call.role, call.name) == ("socket", VISITOR))
        self._signals = deque(call for call in calls if (call.role, call.name) == ("program", SIGNALLED))
        self._by_port: dict[int, PlayedChannel] = {}  # of the visitor's own end
        self._active_s, self._pid = time.monotonic(), os.getpid()
        self.claimed_by_workers: Callable[[], set[int]] = set
        writer = replay.graph.task.writer if replay.graph.task else ""
        self._workers_steps = [step for step in replay.steps if step.start.writer != writer and step.role != "file"]
        self._claims, self._unready_s = 0, self._active_s
        self.keyboard: Keyboard | None = None
        self._paused_s: float | None = None  # in all; None until the first visitor has come

    def begin(self) -> None:
        if (keyboard := self.keyboard) and keyboard.is_a_terminal:
            self._player.before_each_round.append(lambda: keyboard.press(self._player, self._replay.last_asked_s))
            self._player.start()
        if self._visitors or self._signals:
            self._player.before_each_round.append(self._come)
            self._player.start()

    def visitor_at(self, port: int) -> PlayedChannel | None:
        return self._by_port.pop(port, None)

    def finish(self) -> None:
        if self._visitors and not self._replay.has_stopped:
            message = f"the program ended before {counted(len(self._visitors), 'recorded visitor')} could come"
            self._replay.observed.differences.append(diverged("never_made", message, self._visitors[0].start))

    def _arguments(self, call: Step) -> dict[str, int]:
        return members(self._replay.graph.value(call.start, "arguments"))

    def _come(self) -> None:
        if os.getpid() != self._pid or self._replay.has_stopped:
            return
        idle_s = time.monotonic() - max(self._active_s, self._replay.last_asked_s, self._player.last_active_s)
        if self._visitors:
            self._visit(self._visitors[0], idle_s)
        elif self._signals:
            self._signal(self._signals[0], idle_s)

    def _since_the_start_s(self, call: Step) -> float:
        task = self._replay.graph.task
        return max(call.start.time_us - task.time_us, 0) / 1e6 if task else 0.0

    def _pause_before_s(self, opening: Step) -> float:
        """A visitor who waited may have been waiting for work that is no step, such as the end of a background job."""
        before = self._replay.graph.by_id.get(f"{opening.start.writer}:{opening.start.seq - 1}")
        if before is None or self._paused_s is None:
            return 0.0
        return min((opening.start.time_us - before.time_us) / 1e6, _MAX_PAUSE_S, _MAX_PAUSES_S - self._paused_s)

    def _visit(self, opening: Step, idle_s: float) -> None:
        port = self._arguments(opening)["port"]
        if (address := own_servers.listening.get(port)) is None:
            if idle_s > _MAX_WAIT_S + min(self._since_the_start_s(opening), _MAX_WAIT_S):
                self._replay.miss(
                    diverged("never_made", f"the original served a visitor on port {port}; this run does not")
                )
        elif idle_s < (pause_s := self._pause_before_s(opening)):
            return
        elif opening.end and (self._player.first_waiting() > opening.began_at or idle_s > _GRACE_S):
            is_version_6 = ":" in address[0]
            with socket.socket(socket.AF_INET6 if is_version_6 else socket.AF_INET) as visitor:
                visitor.bind(("::1" if is_version_6 else "127.0.0.1", 0))
                self._by_port[visitor.getsockname()[1]] = channel = self._player.play(opening.end.id)
                self._visitors.popleft()
                self._active_s, self._paused_s = time.monotonic(), (self._paused_s or 0.0) + pause_s
                # Past the hook, which would take this for a connection that the program makes to itself.
                if not socket.SocketType.connect_ex(visitor, address):
                    channel.attach(SOCKET, visitor.detach())

    def _is_ready_for(self, number: int, sent_us: int) -> bool:
        """Whether the replay has done all that the original had by then, and is as ready for the signal as that was."""
        graph = self._replay.graph
        status = members(graph.value(graph.outcome, "result")).get("exit_status") if graph.outcome else None
        is_heeded = status == -number or signal.getsignal(number) is not signal.SIG_DFL
        is_listening = bool(own_servers.listening) or not self._replay.needs.loopback
        claimed = self.claimed_by_workers()
        if len(claimed) != self._claims:
            self._claims, self._active_s = len(claimed), time.monotonic()
        is_left = any(step.number not in claimed and step.start.time_us < sent_us for step in self._workers_steps)
        return is_heeded and is_listening and not is_left and self._player.has_passed(sent_us)

    def _quiet_before_s(self, sent_us: int) -> float:
        """After its last step the original may have gone on working, in ways that are no steps."""
        ends = ((step.end or step.start).time_us for step in self._replay.steps)
        last_us = max((end for end in ends if end < sent_us), default=0)
        return min(max((sent_us - last_us) / 1e6, _MIN_QUIET_S), _MAX_QUIET_S)

    def _signal(self, call: Step, idle_s: float) -> None:
        number, sent_us = (self._arguments(call)[name] for name in ("number", "time_us"))
        claims, is_ready = self._claims, self._is_ready_for(number, sent_us)
        if not is_ready:
            self._unready_s = time.monotonic()
        quiet_s = min(idle_s, time.monotonic() - self._unready_s) if claims == self._claims else 0.0
        patience_s = _GRACE_S + min(self._since_the_start_s(call), _MAX_WAIT_S)
        if quiet_s > self._quiet_before_s(sent_us) or (claims == self._claims and idle_s > patience_s):
            self._signals.popleft()
            self._active_s = time.monotonic()
            if number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                self._replay.assume(f"the original was sent {signal.Signals(number).name}, and so was the replay")
                os.kill(self._pid, number)
