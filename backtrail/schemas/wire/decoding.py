"""Reads the current schema's Avro binary encoding, in the form that our own writer gives it.

It is faster than fastavro, and its events take less memory, since they share their recurring names. Anything else, be it valid
Avro in another form or damage, raises one of `UNUSUAL`, and is left to fastavro. A property test holds the two alike.
"""

import dataclasses
import struct
from collections.abc import Callable, ItemsView, Iterator, Mapping
from functools import lru_cache, partial
from hashlib import sha256
from types import UnionType
from typing import Any, Final, get_args, get_origin

from backtrail.schemas.bodies import BODIES, Body
from backtrail.schemas.events import MAX_SEQ, Event, Link, Part, PayloadRef, StoredPayload
from backtrail.schemas.keys import StreamKey, is_name

Decoder = Callable[[bytes, int], tuple[Any, int]]  # from a position, to a value and the position after it

UNUSUAL: Final = (ValueError, LookupError, struct.error)
_HEADER_BYTES: Final = 10
_LEAN_FROM_SEQ: Final = 10_000  # the later small events of so long a run trade some time for memory
_MAX_LEAN_BYTES: Final = 4096
_DOUBLE: Final = struct.Struct("<d")
_BOOLEANS: Final = (False, True)
_NO_ZERO: Final = object()
_NO_PLACE: Final = bytes(5)  # an empty lane, branch, parent, trace and span
_LAST_BYTES_OF_A_TIME: Final = frozenset(bytes([byte]) for byte in range(0x80))
_NO_BASE: Final = b"\1\0\0\0"  # how a part begins that copies nothing


def _long(raw: bytes, at: int) -> tuple[int, int]:
    number, shift = raw[at], 7
    if number > 0x7F:
        number &= 0x7F
        while (byte := raw[(at := at + 1)]) > 0x7F and shift < 63:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
        if (number := number | byte << shift) >> 64:
            raise ValueError("a long has 64 bits")
    return (number >> 1) ^ -(number & 1), at + 1


_seconds: Final = lru_cache(maxsize=256)(partial(_long, at=0))


def _time(raw: bytes, at: int) -> tuple[int, int]:
    """A time of this century takes eight bytes, of which the last five stay the same for a second."""
    a, b, c = raw[at : at + 3]
    if a & 0x81 != 0x80 or not b & c & 0x80 or raw[at + 7 : at + 8] not in _LAST_BYTES_OF_A_TIME:
        return _long(raw, at)
    high, size = _seconds(b"\x80\x80\x80" + raw[at + 3 : at + 8])
    return high | (a & 0x7F) >> 1 | (b & 0x7F) << 6 | (c & 0x7F) << 13, at + size


def _count(raw: bytes, at: int) -> tuple[int, int]:
    if not (first := raw[at]) & 0x81:
        return first >> 1, at + 1
    count, at = _long(raw, at)
    if count < 0:
        raise ValueError("a length or a count is negative")
    return count, at


def _bytes(raw: bytes, at: int) -> tuple[bytes, int]:
    """A length past the end shows when the next field is read, or at the end of the event."""
    size, at = _count(raw, at) if raw[at] & 0x81 else (raw[at] >> 1, at + 1)
    return raw[at : at + size], at + size


def _string(raw: bytes, at: int) -> tuple[str, int]:
    if not (first := raw[at]):
        return "", at + 1
    size, at = _count(raw, at) if first & 0x81 else (first >> 1, at + 1)
    return raw[at : at + size].decode(), at + size


_decoded: Final = lru_cache(maxsize=4096)(bytes.decode)


def _name(raw: bytes, at: int) -> tuple[str, int]:
    """A string that is likely to recur, so that one copy serves many events."""
    if not (first := raw[at]):
        return "", at + 1
    if first & 0x81:
        return _string(raw, at)
    end = at + 1 + (first >> 1)
    return _decoded(raw[at + 1 : end]), end


def _items(read: Decoder, raw: bytes, at: int) -> tuple[list[Any], int]:
    items = []
    while first := raw[at]:
        count, at = _count(raw, at) if first & 0x81 else (first >> 1, at + 1)
        while count:
            item, at = read(raw, at)
            items.append(item)
            count -= 1
    return items, at + 1


def _decoder_of(hint: Any) -> Decoder:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None:
        primitives: dict[type, Decoder] = {
            str: _name,
            int: _long,
            float: lambda raw, at: (_DOUBLE.unpack_from(raw, at)[0], at + _DOUBLE.size),
            bool: lambda raw, at: (_BOOLEANS[raw[at]], at + 1),
        }
        return primitives[hint]
    inner = _decoder_of(arguments[origin is Mapping])

    def optional(raw: bytes, at: int) -> tuple[Any, int]:
        if raw[at] not in (0, 2):
            raise ValueError("the union has two branches")
        return inner(raw, at + 1) if raw[at] else (None, at + 1)

    def entry(raw: bytes, at: int) -> tuple[Any, int]:
        name, at = _name(raw, at)
        value, at = inner(raw, at)
        return (name, value), at

    def table(raw: bytes, at: int) -> tuple[Any, int]:
        entries, at = _items(entry, raw, at)
        return dict(entries), at

    return optional if origin is UnionType else table if origin is Mapping else partial(_items, inner)


def _zero_of(hint: Any) -> Any:
    """What a single zero byte stands for, or `_NO_ZERO` if the field must be read in full."""
    return None if get_origin(hint) is UnionType else {str: "", int: 0, bool: False}.get(hint, _NO_ZERO)


_BODIES: Final = [
    (body, [(field.name, _zero_of(field.type), _decoder_of(field.type)) for field in dataclasses.fields(body)])
    for body in BODIES
]


def _body(raw: bytes, at: int) -> tuple[Body, int]:
    branch, at = _count(raw, at)
    cls, readers = _BODIES[branch]
    body = object.__new__(cls)  # a frozen dataclass's __init__ costs as much as reading its Avro
    fields = body.__dict__
    for name, zero, read in readers:
        if not (first := raw[at]) and zero is not _NO_ZERO:
            fields[name] = zero
            at += 1
        elif read is _name and not first & 0x81:  # as `_name` would, for one call less
            fields[name] = _decoded(raw[at + 1 : (at := at + 1 + (first >> 1))])
        else:
            fields[name], at = read(raw, at)
    return body, at


def _link(raw: bytes, at: int) -> tuple[Link, int]:
    kind, at = _name(raw, at)
    target, at = _string(raw, at)
    return {"kind": kind, "target": target}, at


def _kind_of_ref(raw: bytes, at: int) -> tuple[tuple[str, str, int], int]:
    name, at = _name(raw, at)
    encoding, at = _name(raw, at)
    tier, at = _long(raw, at)
    return (name, encoding, tier), at


_short_kind_of_ref: Final = lru_cache(maxsize=1024)(partial(_kind_of_ref, at=0))


def _ref(raw: bytes, at: int) -> tuple[PayloadRef, int]:
    """Few kinds of payload exist, and in each the two lengths and the tier take one byte apiece."""
    encoding_at = at + 1 + (raw[at] >> 1)
    if raw[at] & 0x81 or raw[encoding_at] & 0x81 or raw[tier_at := encoding_at + 1 + (raw[encoding_at] >> 1)] & 0x80:
        (name, encoding, tier), at = _kind_of_ref(raw, at)
    else:
        (name, encoding, tier), at = _short_kind_of_ref(raw[at : tier_at + 1])[0], tier_at + 1
    size, at = _long(raw, at)
    if raw[at] == 64 and not raw[at + 33]:  # a SHA-256, of a payload that was not withheld
        digest, withheld, at = raw[at + 1 : at + 33], "", at + 34
    else:
        digest, at = _bytes(raw, at)
        withheld, at = _name(raw, at)
    return {
        "name": name,
        "encoding": encoding,
        "tier": tier,
        "size": size,
        "digest": digest,
        "withheld": withheld,
        "redacted": _BOOLEANS[raw[at]],
        "lossy": _BOOLEANS[raw[at + 1]],
    }, at + 2


def _part(raw: bytes, at: int) -> tuple[Part, int]:
    if raw.startswith(_NO_BASE, at):
        literal, at = _bytes(raw, at + len(_NO_BASE))
        return {"base_seq": -1, "base_name": "", "offset": 0, "length": 0, "literal": literal}, at
    base_seq, at = _long(raw, at)
    base_name, at = _name(raw, at)
    offset, at = _long(raw, at)
    length, at = _long(raw, at)
    literal, at = _bytes(raw, at)
    return {"base_seq": base_seq, "base_name": base_name, "offset": offset, "length": length, "literal": literal}, at


def _payload(raw: bytes, at: int) -> tuple[StoredPayload, int]:
    name, at = _name(raw, at)
    salt, at = _bytes(raw, at)
    parts, at = _items(_part, raw, at)
    return {"name": name, "salt": salt, "parts": parts}, at


@lru_cache(maxsize=64)
def _by_name(read: Decoder, raw: bytes, at: int) -> dict[str, Any]:
    return {item["name"]: item for item in _items(read, raw, at)[0]}


class _Unread(Mapping[str, Any]):
    """An event's refs or payloads, read again from its bytes when they are used. They are half of what it would hold."""

    __slots__ = ("_at", "_raw", "_read")

    def __init__(self, read: Decoder, raw: bytes, at: int) -> None:
        self._read, self._raw, self._at = read, raw, at

    def __getitem__(self, name: str) -> Any:
        return _by_name(self._read, self._raw, self._at)[name]

    def get(self, name: str, default: Any = None) -> Any:
        return _by_name(self._read, self._raw, self._at).get(name, default)

    def items(self) -> ItemsView[str, Any]:
        return _by_name(self._read, self._raw, self._at).items()

    def __iter__(self) -> Iterator[str]:
        return iter(_by_name(self._read, self._raw, self._at))

    def __len__(self) -> int:
        return len(_by_name(self._read, self._raw, self._at))


@lru_cache(maxsize=4096)
def _identity(start: bytes) -> tuple[StreamKey, str]:
    """The run and the writer, with which each of that writer's events begins."""
    tenant, at = _string(start, 0)
    run_id, at = _string(start, at)
    key, writer = StreamKey(tenant, run_id), _string(start, at)[0]
    if not (key.is_valid and is_name(writer)):
        raise ValueError("a name is not well formed")
    return key, writer


def decode_usual(raw: bytes) -> Event[Body]:
    at = _HEADER_BYTES
    for _ in ("tenant", "run_id", "writer"):
        at = _bytes(raw, at)[1] if raw[at] & 0x81 else at + 1 + (raw[at] >> 1)
    key, writer = _identity(raw[_HEADER_BYTES:at])
    seq, at = _count(raw, at)
    prev, at = _bytes(raw, at)
    time_us, at = _time(raw, at)
    if raw.startswith(_NO_PLACE, at):
        lane = branch = parent = trace_id = span_id = ""
        at += len(_NO_PLACE)
    else:
        lane, at = _name(raw, at)
        branch, at = _name(raw, at)
        parent, at = _name(raw, at)
        trace_id, at = _name(raw, at)
        span_id, at = _name(raw, at)
    links, refs_at = _items(_link, raw, at)
    refs, at = _items(_ref, raw, refs_at)
    body, head_size = _body(raw, at)
    payloads, at = _items(_payload, raw, head_size)
    if at != len(raw) or seq >= MAX_SEQ:
        raise ValueError("it does not end where it should, or its number is too large")
    is_lean = seq >= _LEAN_FROM_SEQ and len(raw) <= _MAX_LEAN_BYTES
    return Event(
        f"{writer}:{seq}",
        key,
        writer,
        seq,
        prev,
        time_us,
        lane,
        branch,
        parent,
        trace_id,
        span_id,
        links,
        _Unread(_ref, raw, refs_at) if is_lean else {ref["name"]: ref for ref in refs},
        body,
        _Unread(_payload, raw, head_size) if is_lean else {payload["name"]: payload for payload in payloads},
        sha256(raw[:head_size]).digest(),
        raw,
        head_size,
    )
