"""Plays the other side of one channel: a program, a WebSocket's server, or a visitor.

A recorded message is given to the agent once the agent has sent all that it had sent by then in the original. What the
agent sends is compared with the recording. `player.py` keeps the order among channels and steps.
"""

import errno
import os
import re
import select
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from backtrail.evidence import channels
from backtrail.evidence.channels import BIG_ENDIAN, CLOSE, LINES, LITTLE_ENDIAN
from backtrail.evidence.steps import Step
from backtrail.producers.capture.framing import with_its_length
from backtrail.producers.hooking.guard import raise_to_agent
from backtrail.producers.port.channel import Message
from backtrail.producers.port.origins import call_site
from backtrail.producers.port.scope import current, current_lane
from backtrail.producers.values.encoding import encode_value
from backtrail.replay.child.recorded_messages import Item, Unit, comparable, expected_units, item_of, lines_of
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.comparison import Difference, differ_only_in_measurements, difference
from backtrail.replay.matching.divergences import diverged
from backtrail.replay.matching.order import Repeated, Span, span_of
from backtrail.replay.matching.printing import Words
from backtrail.replay.plan import Effect, Why
from backtrail.schemas.loose_json import parse
from backtrail.schemas.values import plain

_write: Final = os.write  # from before the hooks, which would take the recording for the agent's own words
_POLL_S: Final = 0.002
_OF_AN_ID: Final = re.compile("[a-z][A-Z]")


def _text_of(message: Message) -> str:
    return bytes(message.data).decode(errors="replace")


@dataclass
class _Stream:
    expected: list[Unit] = field(default_factory=list)
    sent: int = 0
    unfinished: bytes = b""
    far_end: int | None = None
    outbox: bytearray = field(default_factory=bytearray)
    is_ending: bool = False
    given: int = 0  # bytes of messages, without their frames
    taken: int = 0
    taken_ahead: int = 0


class PlayedChannel:
    def __init__(
        self, replay: ReplayState, opening: Step, messages: Sequence[Step], wake: Callable[["PlayedChannel"], None]
    ) -> None:
        self._replay, self.opening, self._wake = replay, opening, wake
        self.is_a_visitors = opening.name == channels.VISITOR and opening.role == "socket"
        # A library's housekeeping happens when it happens, and a worker's messages have no place among the steps.
        is_own = replay.graph.task is not None and opening.start.writer == replay.graph.task.writer
        self.is_in_order = self.is_a_visitors or (opening.number > 0 and is_own)
        self.items = deque(item_of(replay, opening, step) for step in messages)  # those that are yet to pass
        self.repeated: list[Repeated] = []
        self._streams: defaultdict[str, _Stream] = defaultdict(_Stream)
        self._signals = [item for item in self.items if item.name == channels.SIGNAL]
        self._exit = next((item for item in self.items if item.name == channels.EXIT), None)
        self._broken = {item.stream for item in self.items if item.name == channels.BROKEN}
        self._status: int | None = None
        self._last_request = "request"
        self._reported: set[Why] = set()  # of the answers to that request
        self._polls, self._last_given = 0, -1.0
        self._closed_at_exit: list[int] = []
        for stream, units in expected_units(self.items).items():
            self._streams[stream].expected = units

    # What the agent does.

    def attach(self, stream: str, far_end: int) -> None:
        os.set_blocking(far_end, False)
        self._streams[stream].far_end = far_end
        self._wake(self)

    def put(self, stream: str, data: bytes) -> None:
        with self._replay.playing:
            self._streams[stream].outbox += data
        self._wake(self)

    def send(self, stream: str, message: Message) -> None:
        state = self._streams[stream]
        if message.frame == CLOSE:
            self._closed_by_the_agent(stream, message)
        elif message.frame == LINES:
            for line in lines_of(message.data):
                self._compare(stream, Message(line))
            state.unfinished = bytes(message.unfinished)
        else:
            self._compare(stream, message)
        self._wake(self)

    def _difference(self, recorded: Message | None, sent: Message) -> Difference | None:
        then = parse(encode_value(comparable(recorded)).data) if recorded else None
        return difference(then, parse(self._replay.encoded(comparable(sent))))

    def _compare(self, stream: str, message: Message) -> None:
        replay, state = self._replay, self._streams[stream]
        due = state.expected[state.sent] if state.sent < len(state.expected) else None
        is_cut_short = stream in self._broken and state.sent >= len(state.expected) - 1
        if (found := self._difference(due and due.message, message)) and is_cut_short:
            state.sent = len(state.expected)
            raise_to_agent(BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)))
        if found and self.is_a_visitors:
            self._answered_otherwise(due.message if due else Message(b""), message, found)
        elif found:
            self._miss(due, message, found)
        state.sent += 1
        if due and self.opening.effect and (scope := current()):
            moment, title = next(replay.schedule.moments), f"a message to {self.opening.title}"
            now = Span(current_lane(scope).name, moment, moment)
            self.repeated.append(Repeated(title, span_of(due.item.step), now, waits_its_turn=False))

    def _answered_otherwise(self, then: Message, now: Message, found: Difference) -> None:
        """Each request is named at most once for a minor difference, and once for a real one."""
        if now.head:
            is_minor = differ_only_in_measurements(then.data, now.data)
            is_minor &= (then.head or {}).get("status") == now.head.get("status")
        else:  # a WebSocket's messages come in another order from run to run, and hold ids
            is_minor = not self._has_new_words(now)
        why = Why.EFFECT_NOT_COMPARED if is_minor else Why.WROTE_OTHERWISE
        if why not in self._reported:
            self._reported.add(why)
            what = f"a visitor's {self._last_request} was answered otherwise: {found.marked()[:200]}"
            self._replay.note_reason(why, what)

    def _has_new_words(self, message: Message) -> bool:
        values = _text_of(message).replace('"', " ").split()  # else one digit would hide all of a line of JSON
        return bool(self._words_sent.lacking(" ".join(value for value in values if not _OF_AN_ID.search(value))))

    @cached_property
    def _words_sent(self) -> Words:
        return Words(" ".join(_text_of(unit.message) for state in self._streams.values() for unit in state.expected))

    def _effect(self, message: Message) -> Effect:
        return Effect(
            name=self.opening.name, arguments={"send": plain(parse(self._replay.encoded(comparable(message))))}
        )

    def _note_effects(self, due: Unit | None, sent: Message | None) -> None:
        if self.opening.effect and not self._replay.has_stopped:
            self._replay.observed.effects += [self._effect(sent)] if sent else []
            self._replay.observed.effects_left_out += [self._effect(due.message)] if due else []

    def _miss(self, due: Unit | None, sent: Message, found: Difference) -> None:
        self._note_effects(due, sent)
        self._replay.observed.stopped_at_effect |= bool(self.opening.effect) and not self._replay.has_stopped
        what = "changed" if due else "goes on, and the original sent no more"
        message = f"what was sent to {self.opening.title} {what}"
        self._replay.miss(diverged("changed" if due else "unrecorded", message, self.opening, found, call_site()))

    def _closed_by_the_agent(self, stream: str, message: Message) -> None:
        """When a socket is closed often depends on the garbage collector, so a replay does not insist on that."""
        with self._replay.playing:
            closings = [item for item in self.items if item.name == channels.SEND and item.message.frame == CLOSE]
            for item in closings:
                item.is_done = True
            if not (closings or self.is_a_visitors):
                self._streams[stream].outbox += self._wire(message)
                self._streams[stream].is_ending = True

    def receive(self, stream: str, message: Message) -> None:
        self._streams[stream].taken += len(message.data)
        self._streams[stream].taken_ahead = len(message.unfinished)

    def end(self, stream: str) -> None:
        """The recording ended the stream, and so knows of it."""

    broke = end

    def signal(self, number: int) -> None:
        due = next((item for item in self._signals if not item.is_done and item.fields["number"] == number), None)
        if due:
            due.is_done = True
        else:
            what = f"{self.opening.title} was sent a signal that the original did not send"
            self._replay.note_reason(Why.EFFECT_NOT_COMPARED, what)
            if self._exit is None and self._status is None:
                self._exited(number)
        self._wake(self)

    def note_found_ended(self) -> None:
        if self._exit and self._exit.fields.get("waited"):
            what = f"it polls or stops {self.opening.title}, which may still be running, where the original waited"
            self._replay.note_reason(Why.EFFECT_NOT_COMPARED, what)

    def about_to_wait(self, stream: str) -> None:
        """Another thread may well wait for ever, as it did in the original."""
        state = self._streams[stream]
        if threading.current_thread() is threading.main_thread() and not state.is_ending and self.is_all_taken:
            with self._replay.playing:
                is_over = not any(item.stream == stream and item.name != channels.SEND for item in self.items)
            if is_over and not state.is_ending and self.is_all_taken:
                self._replay.beyond(self.opening, f"the original read no more from {self.opening.title}")

    def exit_status(self, *, waits: bool, polls: bool = False) -> int | None:
        self._wake(self)
        if polls and self._exit and self._polls < self._exit.fields["polls"]:
            self._polls += 1
            return None
        if (
            waits
            and self._exit is None
            and self._status is None
            and threading.current_thread() is threading.main_thread()
        ):
            self._replay.beyond(self.opening, f"the original never waited for {self.opening.title} to end")
        while waits and self._status is None and not self._replay.has_stopped:
            time.sleep(_POLL_S)
        return 0 if self._status is None and waits else self._status

    def close_at_exit(self, descriptor: int) -> None:
        with self._replay.playing:
            self._closed_at_exit.append(descriptor)
            if self._status is not None:
                self._exited(self._status)

    # What the player does, while it holds `playing`.

    @property
    def is_all_taken(self) -> bool:
        return all(state.taken + state.taken_ahead >= state.given for state in list(self._streams.values()))

    def owes_before(self, step: Step) -> bool:
        """Whether a message that arrived while this step was under way has yet to be read."""
        ended = step.end.seq if step.end else 0
        if not self.is_in_order or self.opening.start is step.start:
            return False
        next_item = next(iter(self.items), None)
        if next_item and next_item.name == channels.RECEIVE and next_item.step.began_at < ended:
            return True
        return step.began_at < self._last_given < ended and not self.is_all_taken

    def skip(self, is_skipped: Callable[[Item], bool]) -> None:
        skipped = [item for item in self.items if item.name in (channels.SEND, channels.RECEIVE) and is_skipped(item)]
        for item in skipped:
            item.is_done = True
        for state in self._streams.values():
            while state.sent < len(state.expected) and any(state.expected[state.sent].item is i for i in skipped):
                state.sent += 1

    def hang_up(self) -> None:
        """The replay has stopped, so nothing must be left waiting for this side."""
        for state in list(self._streams.values()):
            state.is_ending, state.taken = True, state.given
        self.items.clear()
        self._exited(self._status or 0)

    def is_closed_by_the_agent(self, stream: str) -> bool:
        if (far_end := self._streams[stream].far_end) is None:
            return False
        waiting = select.poll()
        waiting.register(far_end, select.POLLHUP)
        return bool(waiting.poll(0))

    def close_if_over(self) -> bool:
        """A run may start thousands of programs, so each one's descriptors go as soon as the agent's have."""
        for name, state in list(self._streams.items()) if not self.items else ():
            if state.far_end is not None and self.is_closed_by_the_agent(name):
                self._close(state)
        return not self.items and all(state.far_end is None for state in list(self._streams.values()))

    def _close(self, state: _Stream) -> None:
        self._note_what_got_past(state)
        os.close(int(state.far_end or 0))
        state.far_end = None

    def _note_what_got_past(self, state: _Stream) -> None:
        """What the agent writes is compared and goes no further, so anything in the far end was not compared."""
        with suppress(OSError):
            if state.far_end is not None and not self.is_a_visitors and os.readv(state.far_end, [bytearray(1)]):
                what = f"something was written to {self.opening.title} in a way that is not captured"
                self._replay.note_reason(Why.NOT_CAPTURED, what)

    def has_been_sent(self, item: Item) -> bool:
        state = self._streams[item.stream]
        if item.is_done or item.name != channels.SEND or item.message.frame == CLOSE:
            return item.is_done
        if state.sent != item.units or not item.part:
            return state.sent >= item.units
        start = state.expected[state.sent].message.data[: item.part]
        return state.unfinished.startswith(start) or not self._difference(Message(start), Message(state.unfinished))

    def _wire(self, message: Message) -> bytes:
        if message.frame in (LINES, LITTLE_ENDIAN, BIG_ENDIAN):
            return with_its_length(message.data, message.frame) if message.frame else message.data
        from backtrail.producers.capture.visitors import with_todays_keys  # few runs need their libraries
        from backtrail.producers.capture.wire_messages import wire_form

        return wire_form(with_todays_keys(message), is_from_a_client=self.is_a_visitors)

    def give(self, item: Item) -> None:
        if item.name == channels.RECEIVE:
            self._streams[item.stream].outbox += self._wire(item.message)
            if head := item.message.head:
                self._last_request, self._reported = f"{head['method']} {head['target'][:100]}", set()
            self._last_given = item.step.began_at
            self._streams[item.stream].given += len(item.message.data)
        elif item.name == channels.END:
            self._streams[item.stream].is_ending = True
        elif item.name == channels.EXIT:
            self.write_out()
            self._exited(item.fields["status"])

    def _exited(self, status: int) -> None:
        self._status = status
        while self._closed_at_exit:
            os.close(self._closed_at_exit.pop())

    def write_out(self) -> None:
        for state in (state for state in list(self._streams.values()) if state.far_end is not None):
            far_end = int(state.far_end or 0)
            try:
                while state.outbox:
                    del state.outbox[: _write(far_end, bytes(state.outbox[:65536]))]
            except BlockingIOError:
                continue
            except OSError:  # the agent has closed its end
                state.outbox.clear()
                state.taken = state.given
            if self.is_a_visitors:  # its server really writes, and must find room
                with suppress(OSError):
                    while os.readv(far_end, [bytearray(65536)]):
                        pass
            if state.is_ending and (state.taken + state.taken_ahead >= state.given or not os.isatty(far_end)):
                self._close(state)

    def shortfall(self) -> tuple[str, Difference | None] | None:
        """What the original sent and the agent has not, or the reverse for a line that the agent left unfinished."""
        for state in list(self._streams.values()):
            self._note_what_got_past(state)
            due = state.expected[state.sent] if state.sent < len(state.expected) else None
            sent = Message(state.unfinished) if state.unfinished else None
            found = self._difference(due and due.message, sent) if sent else None
            if found or (due and (sent is None or state.sent + 1 < len(state.expected))):
                due = due if found or sent is None else state.expected[state.sent + 1]
                self._note_effects(due, sent if found else None)
                if found:
                    return f"what was sent to {self.opening.title} changed", found
                left_out = difference(parse(encode_value(comparable(due.message)).data), "") if due else None
                return f"the original sent more to {self.opening.title}", left_out
        return None

    @property
    def was_left_unsignalled(self) -> bool:
        return not all(item.is_done for item in self._signals)
