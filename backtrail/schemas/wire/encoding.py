"""Writes the current schema's Avro binary encoding.

A property test holds this to the very bytes that fastavro would write. That is not used for
writing because it interprets the schema field by field, which was the recorder's largest single cost.
"""

import dataclasses
import struct
from collections.abc import Callable, Mapping, Sequence
from operator import call
from types import UnionType
from typing import Any, Final, get_args, get_origin

from backtrail.remembering import remembered
from backtrail.schemas.bodies import BODIES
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
_long: Final = remembered(4096)(_varint)
_boolean: Final = {False: b"\x00", True: b"\x01"}.__getitem__


def _time(us: int) -> bytes:
    """All but the first three bytes stay the same for a second."""
    if not 2**21 <= us < 2**63:
        return _varint(us)
    rest = us >> 20  # zigzag encoding has shifted the number left by one bit, which `_long` must not do again
    return bytes((us << 1 & 0x7F | 0x80, us >> 6 & 0x7F | 0x80, us >> 13 & 0x7F | 0x80)) + _long(
        rest >> 1 ^ -(rest & 1)
    )


@remembered(1024)
def _string(text: str) -> bytes:
    data = text.encode()
    return _long(len(data)) + data


@remembered(1024)
def _fields(values: tuple[str | int | bytes, ...]) -> bytes:
    """Several fields in a row that recur together."""
    return b"".join(
        _string(value) if isinstance(value, str) else _long(value) if isinstance(value, int) else _bytes(value)
        for value in values
    )


def _bytes(data: bytes) -> bytes:
    return _long(len(data)) + data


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


def encode_head(head: Head) -> bytes:
    body, prev, edges, refs = head["body"], head["prev"], head["edges"], head["refs"]
    chunks = [
        _fields((head["tenant"], head["run_id"], head["writer"])),
        _long(head["seq"]),
        _long(len(prev)),
        prev,
        _time(head["time_us"]),
        _fields((head["lane"], head["branch"], head["parent"], head["trace_id"], head["span_id"])),
    ]
    if edges:
        chunks.append(_long(len(edges)))
        for edge in edges:
            chunks += (_string(edge["kind"]), _bytes(edge["target"].encode()))
    chunks.append(_END)
    if refs:
        chunks.append(_long(len(refs)))
        for ref in refs:
            chunks += (
                _fields((ref["name"], ref["encoding"], ref["tier"])),
                _long(ref["size"]),
                _long(len(ref["digest"])),
                ref["digest"],
                _string(ref["withheld"]),
                _boolean(ref["redacted"]),
                _boolean(ref["lossy"]),
            )
    branch, encoders = _BODIES[type(body)]
    return b"".join((*chunks, _END, branch, *map(call, encoders, vars(body).values())))


def encode_payloads(payloads: Sequence[StoredPayload]) -> list[bytes]:
    """In chunks, so that large literals are copied only once."""
    chunks = [_long(len(payloads))] if payloads else []
    for payload in payloads:
        parts = payload["parts"]
        chunks.append(_fields((payload["name"], payload["salt"], len(parts))))
        for part in parts:
            chunks += (
                _long(part["base_seq"]),
                _string(part["base_name"]),
                _long(part["offset"]),
                _long(part["length"]),
                _long(len(part["literal"])),
                part["literal"],
            )
        if parts:
            chunks.append(_END)
    chunks.append(_END)
    return chunks
