"""Reads payloads back from a set of events.

- A payload is returned only if its digest matches. Anything else is an `Absent` that says why.
- Size, depth and total work are bounded, whatever the events claim.
"""

from collections.abc import Mapping, MutableMapping
from typing import Any, Final, NamedTuple

import orjson
from cachetools import LRUCache

from backtrail.schemas.bodies import Body
from backtrail.schemas.events import MAX_PAYLOAD_BYTES, Event
from backtrail.schemas.wire.difference import MAX_DEPTH, HashedStart, payload_digest

MAX_RUN_BYTES: Final = 16 * 1024**3  # the payloads of one run, with differences expanded
_CACHE_BYTES: Final = 16 * 1024**2
_OVERHEAD_BYTES: Final = 200
_MAX_CACHED: Final = 4096  # payloads
_MAX_PARTS: Final = 1024
_MIN_START_BYTES: Final = 16 * 1024  # a shorter start is hashed again, which costs less than keeping its hash


class Absent(NamedTuple):
    reason: str  # lost, mismatch, limit, unrecorded, or the recorder's reason for withholding it


def _weight(data: bytes) -> int:
    """Capped, so that two payloads of any size fit: a difference is built from the one before it."""
    return min(max(len(data), _CACHE_BYTES // _MAX_CACHED), _CACHE_BYTES // 2)


def _proof(event: Event[Body], name: str) -> tuple[bytes, bytes]:
    return event.payloads[name]["salt"], event.refs[name]["digest"]


class PayloadReader:
    def __init__(self, events: Mapping[str, Event[Body]]) -> None:
        self._events = events
        self._absent: dict[tuple[bytes, str], Absent] = {}
        self._depth: dict[tuple[bytes, str], int] = {}
        self._starts: dict[tuple[bytes, str, bytes], HashedStart] = {}  # of checked payloads, each under its salt
        claimed = sum(max(ref["size"], 0) for event in events.values() for _, ref in event.refs.items())
        kept = (max(ref["size"], 0) for e in events.values() for n, ref in e.refs.items() if n in e.payloads)
        self._over_limit = claimed > MAX_RUN_BYTES and sum(kept) > MAX_RUN_BYTES
        self._work_left = 0
        self._cache: MutableMapping[tuple[bytes, str], bytes] = {}  # an ordinary run's payloads all fit
        if claimed + _OVERHEAD_BYTES * len(events) > _CACHE_BYTES // 2:
            self._cache = LRUCache(_CACHE_BYTES, getsizeof=_weight)

    def read(self, event: Event[Body], name: str) -> bytes | Absent:
        self._work_left = (MAX_DEPTH + 2) * MAX_PAYLOAD_BYTES
        return self._read(event, name, 0)

    def get(self, event: Event[Body], name: str) -> bytes | None:
        data = self.read(event, name)
        return None if isinstance(data, Absent) else data

    def json(self, event: Event[Body], name: str) -> Any:
        """The payload as parsed JSON, or an `Absent`."""
        data = self.read(event, name)
        try:
            return data if isinstance(data, Absent) else orjson.loads(data)
        except orjson.JSONDecodeError:
            return Absent("encoding")

    def _read(self, event: Event[Body], name: str, nesting: int) -> bytes | Absent:
        slot = (event.hash, name)
        known = self._cache.get(slot)
        if known is not None:
            return known
        data = self._absent.get(slot) or self._build(event, name, nesting)
        if isinstance(data, Absent):
            self._absent[slot] = data
            return data
        self._cache[slot] = data
        return data

    def _build(self, event: Event[Body], name: str, nesting: int) -> bytes | Absent:
        ref, stored = event.refs.get(name), event.payloads.get(name)
        if ref is None:
            return Absent("unrecorded")
        if stored is None:
            return Absent(ref["withheld"] or "lost")
        size, parts = ref["size"], stored["parts"]
        if self._over_limit or size > MAX_PAYLOAD_BYTES or len(parts) > _MAX_PARTS or nesting > MAX_DEPTH + 1:
            return Absent("limit")
        chunks, depth, built, is_checked = [], 0, 0, False
        for part in parts:
            offset, length = part["offset"], part["length"]
            built += length + len(part["literal"])
            if offset < 0 or length < 0 or built > size:
                return Absent("mismatch")
            if length:
                source = self._events.get(f"{event.writer}:{part['base_seq']}")
                if source is None or source.seq >= event.seq:
                    return Absent("lost")
                base = self._read(source, part["base_name"], nesting + 1)
                if isinstance(base, Absent):
                    return Absent("limit" if base.reason == "limit" else "lost")
                depth = max(depth, self._depth.get((source.hash, part["base_name"]), 0) + 1)
                chunks.append(base[offset : offset + length])
                # A model call's second event repeats its request, which has been held against this very digest.
                is_checked = (
                    len(base) == length == size
                    and not offset
                    and _proof(source, part["base_name"]) == _proof(event, name)
                )
            chunks.append(part["literal"])
        self._work_left -= size
        if depth > MAX_DEPTH + 1 or self._work_left < 0:
            return Absent("limit")
        data = b"".join(chunks)
        if len(data) != size or not (is_checked or self._matches(event, name, data)):
            return Absent("mismatch")
        if depth:
            self._depth[event.hash, name] = depth
        return data

    def _matches(self, event: Event[Body], name: str, data: bytes) -> bool:
        """Hashes a conversation's earlier turns only once, or a run's cost would grow with the square of its length."""
        (salt, digest), parts = _proof(event, name), event.payloads[name]["parts"]
        shared = parts[0]["length"] if parts and not parts[0]["offset"] else 0
        if shared < _MIN_START_BYTES:
            return payload_digest(salt, data) == digest
        source = self._events[f"{event.writer}:{parts[0]['base_seq']}"]
        known = self._starts.get((source.hash, parts[0]["base_name"], salt))
        start = (known if known and known.size <= shared else HashedStart(salt)).extended(data, shared)
        if start.digest_of(data) != digest:
            return False
        self._starts[event.hash, name, salt] = start
        return True
