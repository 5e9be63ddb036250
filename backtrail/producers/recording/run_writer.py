"""Writes one process's part of a run, and goes on doing so across forks and after the run has ended."""

import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from backtrail.common.interruptions import pass_on_interruption
from backtrail.evidence.integrity import REPLAY_TIER
from backtrail.producers.log.writer import NOWHERE, Content, Describe, Place, Sink, Writer, WriterUnavailable
from backtrail.producers.port.gateway import Lane, Live, Scope
from backtrail.producers.port.scope import current_lane, process
from backtrail.producers.redaction.redactor import Redactor
from backtrail.schemas.bodies import ASSUMED, OBSERVED, Body
from backtrail.schemas.events import Link
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.difference import shared_ends
from backtrail.schemas.wire.growing_json import GrowingJson

_MAX_DRAWN: Final = 32
_MAX_DRAWN_BY_AN_APPLICATION: Final = 256
_MAX_OBSTACLES: Final = 100
_MAX_REMEMBERED_BYTES: Final = 16 * 1024**2
_DIGITS_OF_A_TIME: Final = re.compile(rb"\d{10,19}(?:\.\d+)?")
_STORES_ROWS: Final = re.compile(rb'(?i)\{"statement":"(?:\\n| ){0,200}(?:insert|update|replace)\b')
_HEX_TO_ONE: Final = bytes(byte in b"0123456789abcdef" for byte in range(256))
_START_OF_AN_ID: Final = bytes([1] * 8)  # once translated


class Drawn(NamedTuple):
    """A random id that a library drew. It is worth an event only if it turns up in a payload."""

    text: bytes  # by which it would be found there
    record: Callable[[], object]
    may_be_a_key: bool = False  # then it is stored only if redaction leaves it in that payload anyway


def _with_its_edges(before: bytes, data: bytes) -> bytes:
    """The part of `data` that is new, and enough around it to hold the start of an id that straddles its ends."""
    prefix, suffix = shared_ends(before, data)
    return data[max(prefix - len(_START_OF_AN_ID), 0) : len(data) - suffix + len(_START_OF_AN_ID)]


class RunWriter:
    def __init__(
        self, key: StreamKey, sink: Sink, redactor: Callable[[], Redactor], *, tier: int, strict: bool, writer_id: str
    ) -> None:
        self.key, self.strict, self.tier = key, strict, tier
        self.open_calls: dict[Live, None] = {}  # responses that may never be read to their end
        self.written_inside: dict[str, str] = {}  # by the id of a call that is under way, the surest effect seen in it
        self.obstacles: dict[str, None] = {}  # what will keep a replay from being full, in words for a person
        self.drawn: deque[Drawn] = deque(maxlen=_MAX_DRAWN_BY_AN_APPLICATION if process.is_the_agent else _MAX_DRAWN)
        # Readings of the clock by libraries, each with the ways in which it could be spelled, and what records it.
        self.times_read: deque[tuple[list[bytes], Callable[[], object]]] = deque(maxlen=_MAX_DRAWN_BY_AN_APPLICATION)
        self.writer = Writer(key, sink, redactor(), tier=tier, writer_id=writer_id)
        self.requests = GrowingJson()  # to models
        self._sink, self._redactor = sink, redactor
        self._pid = os.getpid()
        self._last_request = b""

    @property
    def redactor(self) -> Redactor:
        return self._redactor()

    def detach(self) -> None:
        """From now on each event is a chain of its own, as a fork's are, so that being killed leaves none unclosed."""
        self._pid = 0

    def place(self, scope: Scope, lane: Lane | None = None) -> Place:
        trace_id, span_id = process.trace_context() if process.trace_context else ("", "")
        return Place((lane or current_lane(scope)).name, scope.branch, scope.parent, trace_id, span_id)

    def saw_write_inside(self, call: str, effect: str) -> None:
        if self.written_inside.get(call) != OBSERVED:
            self.written_inside[call] = ASSUMED if effect == ASSUMED else OBSERVED

    def note_obstacle(self, obstacle: str) -> None:
        if len(self.obstacles) < _MAX_OBSTACLES:
            self.obstacles[obstacle] = None

    def _note_if_partial(self, content: Content, body: Body | Describe) -> None:
        if content.tier <= REPLAY_TIER and not getattr(body, "incidental", False):
            self.note_obstacle(
                f"the {content.name} of {getattr(body, 'name', '') or 'a call'} could not be recorded whole"
            )

    def _record_times_in(self, data: bytes, body: Body | Describe) -> None:
        # A library polls a database with the time, as often as it can. A time that it stores may be read back.
        if getattr(body, "role", "") == "database" and not _STORES_ROWS.match(data):
            return
        spelled = {each for found in _DIGITS_OF_A_TIME.findall(data) for each in (found, found.partition(b".")[0])}
        for reading in tuple(self.times_read) if spelled else ():
            if not spelled.isdisjoint(reading[0]):
                with suppress(ValueError):  # another thread has just done so
                    self.times_read.remove(reading)
                    reading[1]()

    def _record_ids_in(self, content: Content) -> None:
        """An id cannot be in what a request shares with the one before, unless it was found there."""
        data = content.data
        if content.name == "request":
            if data is self._last_request:
                return
            before, self._last_request = self._last_request, data if len(data) <= _MAX_REMEMBERED_BYTES else b""
            data = self.requests.new_part_of(data) or _with_its_edges(before, data)
        for drawn in tuple(self.drawn) if data.translate(_HEX_TO_ONE).count(_START_OF_AN_ID) else ():
            if data.count(drawn.text) and not (drawn.may_be_a_key and self._is_hidden(drawn.text, content)):
                with suppress(ValueError):  # another thread has just done so
                    self.drawn.remove(drawn)
                    drawn.record()

    def _is_hidden(self, text: bytes, content: Content) -> bool:
        try:
            return content.tier > self.tier or text not in self.redactor.redact(content.data)
        except Exception as error:  # the user's own hook failed, so the payload will be withheld
            pass_on_interruption(error)
            return True

    def emit(
        self,
        body: Body | Describe,
        contents: Sequence[Content] = (),
        links: Sequence[Link] = (),
        place: Place = NOWHERE,
        *,
        sync: bool = False,
    ) -> str:
        redactor = self._redactor()  # this also picks up secrets that the agent has put in its environment since
        for content in contents:
            if content.lossy or content.withheld:
                self._note_if_partial(content, body)
            if self.drawn and (content.name != "response" or isinstance(body, Body)):  # a model only repeats an id
                self._record_ids_in(content)
            if self.times_read and content.name in ("request", "arguments"):
                self._record_times_in(content.data, body)
        if os.getpid() == self._pid:
            try:
                return self.writer.emit(body, contents, links, place, sync=sync)
            except WriterUnavailable:
                pass
        # Work that outlived the run, or a forked child: neither may extend the chain, so the event gets its own.
        writer = Writer(self.key, self._sink, redactor, tier=self.tier, salt=self.writer.salt)
        event = writer.emit(body, contents, links, place, sync=sync)
        writer.close()
        return event
