"""Writes the current schema's Avro binary encoding.

A property test holds this to the very bytes that fastavro would write. That is not used for
writing because it interprets the schema field by field, which was the recorder's largest single cost.
"""

import dataclasses
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from operator import call
from types import UnionType
from typing import Any, Final, get_args, get_origin

from backtrail.schemas.bodies import BODIES, Body
from backtrail.schemas.events import Head, StoredPayload

Encoder = Callable[[Any], bytes]
_END: Final = b"\x00"


def _varint(number: int) -> bytes:
    if not -(2**63) <= number < 2**63:
        raise OverflowError("an Avro long has 64 bits")
    rest, out = (number << 1) ^ (number >> 63), bytearray()
    while rest > 0x7F:
        out.append(rest & 0x7F | 0x80)
        rest >>= 7
    out.append(rest)
    return bytes(out)


# Nearly every name and small number recurs, and a cache hit runs no Python.
_long: Final = lru_cache(maxsize=16384)(_varint)


def _time(us: int) -> bytes:
    """All but the first three bytes stay the same for a second."""
    if not 2**21 <= us < 2**63:
        return _varint(us)
    rest = us >> 20  # zigzag encoding has shifted the number left by one bit, which `_long` must not do again
    return bytes((us << 1 & 0x7F | 0x80, us >> 6 & 0x7F | 0x80, us >> 13 & 0x7F | 0x80)) + _long(
        rest >> 1 ^ -(rest & 1)
    )


@lru_cache(maxsize=4096)
def _string(text: str) -> bytes:
    data = text.encode()
    return _long(len(data)) + data


@lru_cache(maxsize=4096)
def _strings(*texts: str) -> bytes:
    return b"".join(map(_string, texts))


@lru_cache(maxsize=2)
def _boolean(value: bool) -> bytes:
    return b"\x01" if value else b"\x00"


def _block(items: list[bytes]) -> bytes:
    return b"".join((_long(len(items)), *items, _END)) if items else _END


class _Optional(dict[Any, bytes]):
    """Most optional fields are None, which is then found without running any Python."""

    def __init__(self, inner: Encoder) -> None:
        super().__init__({None: b"\x00"})
        self._inner = inner

    def __missing__(self, value: Any) -> bytes:
        return b"\x02" + self._inner(value)


def _encoder_of(hint: Any) -> Encoder:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is None:
        primitives: dict[type, Encoder] = {str: _string, int: _long, float: struct.Struct("<d").pack, bool: _boolean}
        return primitives[hint]
    inner = _encoder_of(arguments[origin is Mapping])
    if origin is UnionType:
        return _Optional(inner).__getitem__
    if origin is Mapping:
        return lambda table: _block([_string(name) + inner(value) for name, value in table.items()]) if table else _END
    return lambda items: _block(list(map(inner, items))) if items else _END


_BODIES: Final = {
    body: (_long(index), [_encoder_of(field.type) for field in dataclasses.fields(body)])
    for index, body in enumerate(BODIES)
}


def _body(body: Body) -> bytes:
    branch, encoders = _BODIES[type(body)]
    return branch + b"".join(starmap(call, zip(encoders, vars(body).values(), strict=True)))


def encode_head(head: Head) -> bytes:
    refs = [
        b"".join(
            (
                _strings(ref["name"], ref["encoding"]),
                _long(ref["tier"]),
                _long(ref["size"]),
                _long(len(ref["digest"])),
                ref["digest"],
                _string(ref["withheld"]),
                bytes((ref["redacted"], ref["lossy"])),
            )
        )
        for ref in head["refs"]
    ]
    return b"".join(
        (
            _strings(head["tenant"], head["run_id"], head["writer"]),
            _long(head["seq"]),
            _long(len(head["prev"])),
            head["prev"],
            _time(head["time_us"]),
            _strings(head["lane"], head["branch"], head["parent"], head["trace_id"], head["span_id"]),
            _block([_string(link["kind"]) + _string(link["target"]) for link in edges])
            if (edges := head["edges"])
            else _END,
            _block(refs),
            _body(head["body"]),
        )
    )


def encode_payloads(payloads: Sequence[StoredPayload]) -> list[bytes]:
    """In chunks, so that large literals are copied only once."""
    chunks = [_long(len(payloads))] if payloads else []
    for payload in payloads:
        chunks += (_string(payload["name"]), _long(len(payload["salt"])), payload["salt"], _long(len(payload["parts"])))
        for part in payload["parts"]:
            chunks += (
                _long(part["base_seq"]),
                _string(part["base_name"]),
                _long(part["offset"]),
                _long(part["length"]),
                _long(len(part["literal"])),
                part["literal"],
            )
        chunks += [_END] if payload["parts"] else []
    return [*chunks, _END]
