"""Gives the recorded messages of every channel to the agent, in their order among each other and among the steps.

A message waits for whatever came before it in the original. For what happened on other channels, or in steps, it waits
only a little longer than it did then, so code that has changed cannot hang here.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Final

from backtrail.evidence import channels
from backtrail.evidence.channels import CLOSE, LINES, messages_of
from backtrail.evidence.steps import Step, incidental_calls
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.scope import entered, outside_run
from backtrail.replay.child.played_channel import PlayedChannel
from backtrail.replay.child.recorded_messages import Item
from backtrail.replay.child.state import ReplayState, ReplayStopped
from backtrail.replay.matching.divergences import diverged
from backtrail.replay.matching.order import Repeated
from backtrail.replay.plan import Why

_TICK_S: Final = 0.005
_GRACE_S: Final = 2.0  # for what need not happen
_PATIENCE_S: Final = 20.0  # for a message that the agent must send
_MAX_WAIT_S: Final = 120.0
# Code may take a pause in a program's output for its end, so pauses are kept, each and all up to a limit.
_MIN_PAUSE_S, _MAX_PAUSE_S, _MAX_PAUSES_S = 0.05, 1.0, 15.0


class Player:
    def __init__(self, replay: ReplayState, has_been_asked: Callable[[Step], bool]) -> None:
        self._replay, self._has_been_asked = replay, has_been_asked
        self._channels: list[PlayedChannel] = []  # those that are not over
        self._played: list[PlayedChannel] = []
        self._steps = deque(step for step in replay.own_steps if step.role != "file")
        self._last_us: dict[PlayedChannel, int] = {}  # when its last message passed, in the original
        self._due_since_s: dict[PlayedChannel, float] = {}
        self._pauses_s = self.last_active_s = 0.0
        self._hurry_before = -1.0
        self._thread: threading.Thread | None = None
        self.before_each_round: list[Callable[[], None]] = []

    @cached_property
    def _messages(self) -> dict[str, list[Step]]:
        return messages_of(self._replay.graph)

    @cached_property
    def _openings(self) -> dict[str, Step]:
        calls = (*self._replay.steps, *incidental_calls(self._replay.graph))
        return {step.end.id: step for step in calls if step.end}

    def _outermost(self, event: str) -> str:
        by_id = self._replay.graph.by_id
        for _ in range(len(by_id)):
            if event not in by_id or not by_id[event].parent:
                break
            event = by_id[event].parent
        return event

    def _tool_of(self, message: Step) -> str:
        return self._outermost(getattr(message.start.body, "call_id", ""))

    @cached_property
    def _tools_with_messages(self) -> set[str]:
        outermost = (each for opening, each in self._messages.items() if self._outermost(opening) == opening)
        return {self._tool_of(message) for messages in outermost for message in messages}

    def shares_a_channel(self, tool: Step) -> bool:
        """Whether the tool used a channel that was opened outside it, and which would be out of step without it."""
        return tool.start.id in self._tools_with_messages

    def skip_messages_of(self, tool: Step) -> None:
        """The tool was answered from the recording, so nobody will send or read its messages."""
        with self._replay.playing:
            for channel in self._channels:
                channel.skip(lambda item: self._tool_of(item.step) == tool.start.id)
        self.advance()

    def play(self, event: str) -> PlayedChannel:
        """`event` ended the call that opened the channel."""
        opening = self._openings.get(event)
        if opening is None:
            self._replay.lack("the messages of a program or a WebSocket whose start was overridden")
        channel = PlayedChannel(self._replay, opening, self._messages.get(opening.start.id, ()), self._stir)
        with self._replay.playing:
            self._played.append(channel)
            self._last_us[channel] = opening.start.time_us
        self._stir(channel)
        self.start()
        return channel

    def _stir(self, channel: PlayedChannel) -> None:
        """The agent has done something with this channel."""
        with self._replay.playing:
            if channel not in self._channels:
                self._channels.append(channel)
        self.advance()

    def start(self) -> None:
        if self._thread is None or not self._thread.is_alive():  # as after a fork
            self._thread = threading.Thread(
                target=outside_run, args=(self._keep_playing,), name="backtrail-player", daemon=True
            )
            outside_run(self._thread.start)

    def _keep_playing(self) -> None:
        with suppress(ReplayStopped), contained("the recorded messages"):
            while True:
                for work in self.before_each_round:
                    work()
                self.advance()
                time.sleep(_TICK_S)

    def advance(self) -> None:
        if self._channels:
            with self._replay.playing, entered(None):
                while any([self._advance(channel) for channel in self._channels if channel.items]):  # noqa: C419
                    pass
                for channel in self._channels:
                    channel.write_out()
                if self._replay.has_stopped:
                    for channel in self._channels:
                        channel.hang_up()
                        channel.write_out()
                self._channels = [channel for channel in self._channels if not channel.close_if_over()]

    def first_waiting(self, but: PlayedChannel | None = None) -> float:
        """The place of the earliest step that has not been asked for, or message that has not passed."""
        while self._steps and self._has_been_asked(self._steps[0]):
            self._steps.popleft()
        heads = (c.items[0].step.began_at for c in self._channels if c.items and c is not but and c.is_in_order)
        return min((*heads, *([self._steps[0].began_at] if self._steps else ())), default=float("inf"))

    def has_passed(self, time_us: int) -> bool:
        """Whether every step and message from before this time in the original has been repeated."""
        self.first_waiting()
        waiting = [*(channel.items[0].step for channel in self._channels if channel.items), *list(self._steps)[:1]]
        return all(step.start.time_us > time_us for step in waiting)

    def _advance(self, channel: PlayedChannel) -> bool:
        item, now_s = channel.items[0], time.monotonic()
        waited_s = now_s - max(self._due_since_s.setdefault(channel, now_s), self._replay.last_asked_s)
        gap_s = max(item.time_us - self._last_us[channel], 0) / 1e6
        if item.name in (channels.SEND, channels.SIGNAL):
            if not (
                channel.has_been_sent(item) or self._gives_up_on(channel, item, waited_s - min(gap_s, _MAX_WAIT_S))
            ):
                return False
        elif not item.is_done:
            is_its_turn = not channel.is_in_order or self.first_waiting(but=channel) > item.step.began_at
            if not is_its_turn and waited_s < min(gap_s, _MAX_WAIT_S) + _GRACE_S:
                return False
            if (pause_s := self._pause_before(item, gap_s)) > now_s - self._due_since_s[channel]:
                return False
            self._pauses_s += pause_s
            channel.give(item)
        channel.items.popleft()
        self.last_active_s = now_s
        self._due_since_s[channel], self._last_us[channel] = now_s, item.time_us
        return True

    def _pause_before(self, item: Item, gap_s: float) -> float:
        is_plain = item.name == channels.RECEIVE and item.message.frame == LINES
        is_awaited = item.step.began_at < self._hurry_before
        has_time = self._pauses_s < _MAX_PAUSES_S and not is_awaited
        return min(gap_s, _MAX_PAUSE_S) if is_plain and has_time and gap_s > _MIN_PAUSE_S else 0.0

    def _gives_up_on(self, channel: PlayedChannel, item: Item, overdue_s: float) -> bool:
        if channel.is_a_visitors or item.name == channels.SIGNAL or item.message.frame == CLOSE:
            is_last_in_line = not item.message.head and self.first_waiting(but=channel) > item.step.began_at
            return overdue_s > (_GRACE_S if is_last_in_line else _PATIENCE_S)
        is_awaited = overdue_s > _PATIENCE_S and any(later.name != channels.SEND for later in channel.items)
        is_awaited = is_awaited or (channel.is_closed_by_the_agent(item.stream) and not channel.has_been_sent(item))
        if is_awaited and not self._replay.has_stopped and (shortfall := channel.shortfall()):
            self._replay.observed.stopped_at_effect |= bool(channel.opening.effect)
            self._replay.miss(diverged("never_made", shortfall[0], channel.opening, shortfall[1]))
        return False

    def is_behind(self, step: Step) -> bool:
        """Whether the agent has yet to read messages that it had read by the time that this step ended."""
        if not (self._channels and step.end) or self._replay.has_stopped or step.role == "file":
            return False
        self._hurry_before = max(self._hurry_before, step.end.seq)
        self.advance()
        return any(channel.owes_before(step) for channel in list(self._channels))

    def finish(self) -> list[Repeated]:
        """Notes what was never sent, and returns the messages that were."""
        replay = self._replay
        for channel in (channel for channel in self._played if channel.is_in_order and not replay.has_stopped):
            if shortfall := channel.shortfall():
                if channel.is_a_visitors:
                    replay.note_reason(Why.EFFECT_NOT_COMPARED, "it answered a visitor less than the original did")
                else:
                    replay.observed.differences.append(
                        diverged("never_made", shortfall[0], channel.opening, shortfall[1])
                    )
            unheard = (item for item in channel.items if item.name == channels.RECEIVE and item.message.frame != CLOSE)
            if channel.is_a_visitors and next(unheard, None):
                replay.assume("it ended before all that a visitor sent had come", degrades=True)
            if channel.was_left_unsignalled:
                what = f"{channel.opening.title} was not sent a signal that the original sent"
                replay.note_reason(Why.EFFECT_NOT_COMPARED, what)
        return [sent for channel in self._played for sent in channel.repeated]
