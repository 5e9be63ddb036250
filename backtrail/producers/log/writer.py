"""One writer's hash chain: redacts, differences and digests payloads, and hands finished events to a sink."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from time import time_ns
from typing import TYPE_CHECKING, Final

import orjson

from backtrail.common.interruptions import is_interruption, pass_on_interruption
from backtrail.producers.log.spool import SyncError
from backtrail.producers.values.encoding import encode_value
from backtrail.schemas.bodies import Body, Close, Gap, Piece
from backtrail.schemas.events import (
    MAX_EVENT_BYTES,
    MAX_PAYLOAD_BYTES,
    PIECE_BYTES,
    Head,
    Link,
    Part,
    PayloadRef,
    StoredPayload,
)
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.values import ENCODING
from backtrail.schemas.wire import codec
from backtrail.schemas.wire.difference import MAX_DEPTH, MIN_SHARED_BYTES, HashedStart, copy, literal, shared_ends

if TYPE_CHECKING:  # its patterns are slow to compile, and not every writer has one
    from backtrail.producers.redaction.redactor import Redactor

_DIFFERENCED: Final = ("request", "arguments", "state")
_BASES: Final = 4  # conversations that one writer may interleave and still difference
# A reader follows only so many differences. So each 31st turn is a difference from the turn 31 before, and a
# conversation is written twice in all, where a whole copy every so often would cost the square of its length.
_LINE: Final = MAX_DEPTH // 2 - 1
_MAX_BASE_BYTES: Final = 16 * 1024**2

log = logging.getLogger("backtrail")

Sink = Callable[[bytes, bytes, bool], None]  # key, event, whether to sync it to disk
Describe = Callable[[Mapping[str, bytes]], Body]  # builds a body from the redacted payloads


# These four are made and read for every event, which is quicker with slots than as named tuples. None is ever changed.
@dataclass(slots=True)
class Content:
    name: str
    data: bytes
    encoding: str = "bytes"
    tier: int = 1
    lossy: bool = False
    withheld: str = ""


@dataclass(slots=True)
class Place:
    lane: str = ""
    branch: str = ""
    parent: str = ""
    trace_id: str = ""
    span_id: str = ""


NOWHERE: Final = Place()


@dataclass(slots=True)
class _Base:
    seq: int
    data: bytes
    depth: int
    redacted: bool
    digest: bytes
    start: HashedStart | None  # as far as it is the same as the payload before it
    anchor: "_Base | None" = None  # the payload that its line of differences starts from, unless that is itself


@dataclass(slots=True)
class _Prepared:
    ref: PayloadRef
    data: bytes
    parts: list[Part]
    base: _Base | None
    start: HashedStart | None = None
    source: _Base | None = None  # that the parts copy from: the base, or its anchor


def value_content(name: str, value: object, redactor: "Redactor | None", tier: int = 1) -> Content:
    encoded = encode_value(value, redactor.scrub) if redactor else encode_value(value)
    return Content(name=name, data=encoded.data, encoding=ENCODING, tier=tier, lossy=encoded.lossy)


def json_content(name: str, value: object, tier: int = 1) -> Content:
    try:
        return Content(name, orjson.dumps(value), "json", tier)
    except TypeError:  # a lone surrogate, or an integer past 64 bits
        return value_content(name, value, None, tier)


class Writer:
    """Thread-safe. An event that cannot be written is counted, and the count is written once that is possible."""

    now_us: int | None = None  # set where the events happen in another process, which has its own clock

    def __init__(
        self,
        key: StreamKey,
        sink: Sink,
        redactor: "Redactor | None",
        *,
        tier: int = 3,
        writer_id: str = "",
        salt: bytes = b"",
    ) -> None:
        self.key = key
        self.id = writer_id or os.urandom(6).hex()
        self.salt = salt or os.urandom(16)
        self._salted = HashedStart(self.salt)
        self.seq = 0
        self.closed = self.has_lost_events = False
        self._sink, self._redactor, self._tier = sink, redactor, tier
        self._kafka_key = str(key).encode()
        self._prev = b""
        self._lost = 0
        self._bases: dict[tuple[str, int], tuple[_Base, ...]] = {}
        self._mutex = threading.RLock()
        self._busy = False

    def emit(
        self,
        body: Body | Describe,
        contents: Sequence[Content] = (),
        links: Sequence[Link] = (),
        place: Place = NOWHERE,
        *,
        time_us: int | None = None,
        sync: bool = False,
    ) -> str:
        """Return the event's id, or "" if it was lost. Raises `WriterUnavailable` if another writer must take it."""
        try:
            prepared = list(map(self._prepare, contents))
            if not isinstance(body, Body):
                body = body({item.ref["name"]: item.data for item in prepared})
        except Exception as error:
            self.lose(error)
            return ""
        with self._mutex:
            if self.closed or self._busy:  # busy: a finaliser or a signal handler interrupted this very thread
                raise WriterUnavailable
            self._busy = True
            try:
                return self._write(body, prepared, list(links), place, time_us, sync)
            except Exception as error:
                self.lose(error)
                return ""
            finally:
                self._busy = False

    def close(self, time_us: int | None = None) -> None:
        with self._mutex:
            if not self.closed:
                self.closed, self._bases = True, {}
                try:
                    if self._lost:
                        self._confess(time_us)
                    self._append(Close(count=self.seq, head=self._prev.hex()), [], [], [], NOWHERE, time_us, False)
                except Exception as error:
                    self.lose(error)

    def lose(self, error: Exception) -> None:
        pass_on_interruption(error)
        if not self._lost:
            reason = error.strerror if isinstance(error, OSError) else type(error).__name__
            log.warning("run %s is losing events (%s); the agent goes on", self.key.run_id, reason)
        self._lost, self.has_lost_events = self._lost + 1, True
        self._bases = {}

    def _confess(self, time_us: int | None) -> None:
        self._append(Gap("events", "lost", self._lost), [], [], [], NOWHERE, time_us, False)
        self._lost = 0

    def _prepare(self, content: Content) -> _Prepared:
        name, data, withheld = content.name, content.data, content.withheld
        if len(data) > MAX_PAYLOAD_BYTES:
            data, withheld = b"", "size"
        bases = self._bases.get((name, content.tier))
        base, prefix, suffix = _closest(bases, data) if bases else (None, 0, 0)
        if self._redactor and not (base and self._redactor.is_clean(data, prefix, len(data) - suffix, base.data)):
            try:
                redacted = self._redactor.redact(data)
            except Exception as error:
                pass_on_interruption(error)
                log.warning("redaction failed (%s), so the payload %r is withheld", type(error).__name__, name)
                redacted, withheld = b"", "redaction"
            if redacted is not data:
                data = redacted
                base, prefix, suffix = _closest(bases or (), data)
        is_a_repeat = base is not None and data == base.data
        digest, start = (base.digest, None) if base and is_a_repeat else self._digest(data, base, prefix)
        unseen = data[max(prefix - 9, 0) : len(data) - suffix + 9] if base and not base.redacted else data
        ref: PayloadRef = {
            "name": name,
            "encoding": content.encoding,
            "tier": content.tier,
            "size": len(data),
            "digest": digest,
            "withheld": withheld or ("tier" if content.tier > self._tier else ""),
            "redacted": unseen.find(b"[REDACTED:") >= 0,
            "lossy": content.lossy,
        }
        if base and is_a_repeat and base.depth < MAX_DEPTH:
            return _Prepared(ref, data, [copy(base.seq, name, 0, len(data))], base)
        source = base
        if base and base.anchor and base.depth - base.anchor.depth >= _LINE:
            source = base.anchor if base.anchor.depth < _LINE + 1 else None
            prefix, suffix = shared_ends(source.data, data) if source else (0, 0)
        if source is None or not prefix + suffix:
            return _Prepared(ref, data, [literal(data)], base, start)
        parts = [copy(source.seq, name, 0, prefix, data[prefix : len(data) - suffix])]
        return _Prepared(
            ref, data, [*parts, copy(source.seq, name, len(source.data) - suffix, suffix)], base, start, source
        )

    def _digest(self, data: bytes, base: _Base | None, prefix: int) -> tuple[bytes, HashedStart | None]:
        """A conversation's earlier turns are hashed only once."""
        if base is None:
            return self._salted.digest_of(data), None
        known = base.start if base.start and base.start.size <= prefix else self._salted
        start = known.extended(data, prefix)
        return start.digest_of(data), start

    def _write(
        self, body: Body, prepared: list[_Prepared], links: list[Link], place: Place, time_us: int | None, sync: bool
    ) -> str:
        if self._lost:
            self._confess(time_us)
        refs: list[PayloadRef] = []
        payloads: list[StoredPayload] = []
        room = PIECE_BYTES
        for item in prepared:
            ref, parts = item.ref, item.parts
            refs.append(ref)
            if not ref["withheld"]:
                if (size := len(parts[0]["literal"])) > room:
                    parts = self._in_pieces(parts, ref["tier"], time_us)
                else:
                    room -= size
                payloads.append({"name": ref["name"], "salt": self.salt, "parts": parts})
        seq = self.seq
        self._append(body, refs, payloads, links, place, time_us, sync)
        for item in prepared:
            if item.ref["name"] in _DIFFERENCED and MIN_SHARED_BYTES < len(item.data) <= _MAX_BASE_BYTES:
                self._remember(item, seq)
        return f"{self.id}:{seq}"

    def _remember(self, item: _Prepared, seq: int) -> None:
        is_a_repeat = item.parts[0]["length"] == len(item.data) and len(item.parts) == 1
        if not (is_a_repeat or item.ref["withheld"]):
            slot, used = (item.ref["name"], item.ref["tier"]), item.base
            shared = sum(map(itemgetter("length"), item.parts))
            spent = used if used and (item.source is not used or _continues(used.data, shared)) else None
            others = [base for base in self._bases.get(slot, ()) if base is not spent]
            anchor = (used.anchor or used) if used and item.source is used else None
            depth = item.source.depth + 1 if item.source else 0
            latest = _Base(seq, item.data, depth, item.ref["redacted"], item.ref["digest"], item.start, anchor)
            self._bases[slot] = (latest, *others)[:_BASES]

    def _in_pieces(self, parts: list[Part], tier: int, time_us: int | None) -> list[Part]:
        data, pieces = parts[0]["literal"], []
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            ref: PayloadRef = {
                "name": "piece",
                "encoding": "bytes",
                "tier": tier,
                "size": len(piece),
                "digest": self._salted.digest_of(piece),
                "withheld": "",
                "redacted": False,
                "lossy": False,
            }
            pieces.append(copy(self.seq, "piece", 0, len(piece)))
            stored: StoredPayload = {"name": "piece", "salt": self.salt, "parts": [literal(piece)]}
            self._append(Piece(), [ref], [stored], [], NOWHERE, time_us, False)
        return [{**parts[0], "literal": b""}, *pieces, *parts[1:]]

    def _append(
        self,
        body: Body,
        refs: list[PayloadRef],
        payloads: list[StoredPayload],
        links: list[Link],
        place: Place,
        time_us: int | None,
        sync: bool,
    ) -> None:
        head: Head = {
            "tenant": self.key.tenant,
            "run_id": self.key.run_id,
            "writer": self.id,
            "seq": self.seq,
            "prev": self._prev,
            "time_us": (self.now_us or time_ns() // 1000) if time_us is None else time_us,
            "lane": place.lane,
            "branch": place.branch,
            "parent": place.parent,
            "trace_id": place.trace_id,
            "span_id": place.span_id,
            "edges": links,
            "refs": refs,
            "body": body,
        }
        raw, digest = codec.encode(head, payloads)
        if len(raw) > MAX_EVENT_BYTES:
            raise OverflowError("the event's metadata is too large")
        before = self._prev, self.seq
        try:
            self._prev, self.seq = digest, self.seq + 1
            self._sink(self._kafka_key, raw, sync)
        except BaseException as error:
            if is_interruption(error):  # it may or may not be written, and a repeat is harmless where a gap is not
                with suppress(OSError):
                    self._sink(self._kafka_key, raw, False)
            elif not isinstance(error, SyncError):
                self._prev, self.seq = before
            raise


class WriterUnavailable(Exception):
    """The writer has closed, or is in the middle of another event on this thread."""


def _closest(bases: Sequence[_Base], data: bytes) -> tuple[_Base | None, int, int]:
    """The one that shares most with it, and how much at each end."""
    best: tuple[_Base | None, int, int] = (None, MIN_SHARED_BYTES, 0)
    for base in bases:
        prefix, suffix = shared_ends(base.data, data)
        if prefix + suffix > best[1] + best[2]:
            best = (base, prefix, suffix)
        if _continues(base.data, prefix + suffix):
            break
    return best


def _continues(base: bytes, shared: int) -> bool:
    """Whether a payload that shares this much with `base` is the next turn of the same conversation."""
    return shared >= len(base) - 16
