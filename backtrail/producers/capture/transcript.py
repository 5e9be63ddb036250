"""Writes down the messages on one channel, as calls within the call that opened it."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from backtrail.evidence import channels
from backtrail.evidence.channels import LINES, as_stored
from backtrail.producers.capture.uncaptured import notice
from backtrail.producers.port.channel import Message
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.producers.port.scope import current
from backtrail.schemas.bodies import MESSAGE, RETURNED

_MAX_CHANNEL_BYTES: Final = 512 * 1024**2
_MAX_GATHERED_BYTES: Final = 1024**2
_PAUSE_S: Final = 0.05  # bytes that come after a longer pause are another message
_PUT_IN_A_TOOL: Final = "Start the program, or open the WebSocket, inside a tool."


@dataclass
class _Gathered:
    """Plain bytes that passed one way with nothing else between them, however many reads or writes they took."""

    name: str
    stream: str
    within: str
    lines: bytearray = field(default_factory=bytearray)
    ahead: int = 0
    first_s: float = 0.0
    last_s: float = 0.0


class Transcript:
    def __init__(self, scope: Scope, *, changes_nothing: bool = False, is_outermost: bool = True) -> None:
        """`scope` is the one inside the call that opened the channel."""
        self.scope, self._changes_nothing = scope, changes_nothing
        self._is_outermost = is_outermost
        self.polls = 0
        self._gathered: _Gathered | None = None
        self._unfinished: dict[tuple[str, str], tuple[bytes | bytearray, str]] = {}  # by direction and stream
        self._said: set[tuple[str, str]] = set()
        self._bytes = 0
        self._mutex = threading.RLock()

    def _write(self, name: str, fields: Mapping[str, Any], within: str = "") -> None:
        arguments = fields if name == channels.SEND else {}
        call = ToolCall(
            name, arguments, role=MESSAGE, call_id=within, incidental=True, is_for_a_replay=self._is_outermost
        )
        if isinstance(ticket := self.scope.gateway.call(self.scope, call), Live):
            ticket.end(RETURNED, None if name == channels.SEND else fields)

    def _within(self) -> str | None:
        """The tool in which the agent is using the channel. None if that use cannot be recorded."""
        run, scope = self.scope.gateway, current()
        if scope and scope.gateway is not run:
            notice("a program or a WebSocket that another run opened")
        if run.closed or self._bytes > _MAX_CHANNEL_BYTES:
            return None
        return scope.parent if scope and scope.gateway is run else ""

    def flush(self) -> None:
        with self._mutex:
            self.scope.gateway.memo.unwritten.pop(self, None)
            gathered, self._gathered = self._gathered, None
            if gathered:
                fields = {"data": as_stored(bytes(gathered.lines), LINES), "ahead": gathered.ahead}
                fields["age_us"] = int((time.monotonic() - gathered.first_s) * 1e6) if gathered.first_s else 0
                self._write(gathered.name, {"stream": gathered.stream, **fields}, gathered.within)

    def _pass(self, name: str, stream: str, message: Message) -> None:
        if (within := self._within()) is None:
            return
        memo = self.scope.gateway.memo
        for other in list(memo.unwritten):  # so that the order holds among channels too
            if other is not self:
                memo.unwritten.get(other, lambda: None)()
        with self._mutex:
            self._bytes += len(message.data)
            if self._bytes > _MAX_CHANNEL_BYTES:
                self.scope.gateway.uncaptured(f"more than {_MAX_CHANNEL_BYTES >> 20} MB on one channel", _PUT_IN_A_TOOL)
            if message.frame == LINES:
                self._gather(_Gathered(name, stream, within), message)
            else:
                self.flush()
                self._unfinished.pop((name, stream), None)
                fields = {"stream": stream, "frame": message.frame, "data": as_stored(message.data, message.frame)}
                self._write(name, fields | ({"head": message.head} if message.head else {}), within)
        if name == channels.SEND and within and not self._changes_nothing:
            memo.tools_that_sent.add(within)

    def _gather(self, new: _Gathered, message: Message) -> None:
        old, memo, now_s = self._gathered, self.scope.gateway.memo, time.monotonic()
        is_more = old and (old.name, old.stream, old.within) == (new.name, new.stream, new.within)
        if not (old and is_more and now_s - old.last_s < _PAUSE_S and len(old.lines) < _MAX_GATHERED_BYTES):
            self.flush()
        gathered = self._gathered = self._gathered or new
        gathered.first_s = gathered.first_s or now_s
        gathered.lines += message.data
        gathered.ahead, gathered.last_s = len(message.unfinished), now_s
        self._unfinished[new.name, new.stream] = (message.unfinished, new.within)
        memo.unwritten[self], memo.at_end[self] = self.flush, self.finish

    def finish(self, stream: str | None = None) -> None:
        """Store the last lines, which will now never be finished."""
        with self._mutex:
            for name, each in [key for key in self._unfinished if stream in (None, key[1])]:
                rest, within = self._unfinished.pop((name, each))
                last = self._gathered
                if rest and last and (last.name, last.stream) == (name, each):
                    last.lines, last.ahead = last.lines + rest, 0
                elif rest:
                    self.flush()
                    self._gathered = _Gathered(name, each, within, bytearray(rest))
            self.flush()

    def _say_once(self, name: str, stream: str, **fields: Any) -> None:
        if (within := self._within()) is not None and (name, stream) not in self._said:
            self._said.add((name, stream))
            self.flush()
            self._write(name, {"stream": stream, **fields} if stream else fields, within)

    def send(self, stream: str, message: Message) -> None:
        self._pass(channels.SEND, stream, message)

    def receive(self, stream: str, message: Message) -> None:
        self._pass(channels.RECEIVE, stream, message)

    def end(self, stream: str) -> None:
        if not self.scope.gateway.closed:
            self.finish(stream)
        self._say_once(channels.END, stream)

    def broke(self, stream: str) -> None:
        self._say_once(channels.BROKEN, stream)

    def signal(self, number: int) -> None:
        self._said.discard((channels.SIGNAL, ""))
        self._say_once(channels.SIGNAL, "", number=int(number))

    def exited(self, status: int, *, was_polled: bool) -> None:
        self._say_once(channels.EXIT, "", status=status, polls=self.polls, waited=not was_polled)
