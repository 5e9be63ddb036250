"""Events to and from Avro single-object encoding.

An event's hash is the SHA-256 of its stored bytes up to the trailing `payloads` field. Nothing is ever re-encoded to
check it, so the schema can evolve and payloads can be dropped with the chain intact.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any, Final, NamedTuple

from backtrail.errors import FormatError
from backtrail.schemas.bodies import BODIES, Body
from backtrail.schemas.events import MAX_EVENT_BYTES, MAX_SEQ, Event, Head, PayloadRef, StoredPayload
from backtrail.schemas.keys import StreamKey, is_name
from backtrail.schemas.wire.decoding import UNUSUAL, decode_usual
from backtrail.schemas.wire.encoding import encode_head, encode_payloads

# Every writer schema, oldest first, with what `header_of` gives for it. fastavro is loaded only for what is unusual.
HEADERS: Final = {
    "event.v1.avsc": bytes.fromhex("c301565b7aa2b569d70c"),
    "event.v2.avsc": bytes.fromhex("c3019d18d60bb87ee081"),
    "event.v3.avsc": bytes.fromhex("c301545d9b14d3b97402"),
}
SCHEMA_FILES: Final = tuple(HEADERS)
_CURRENT_HEADER: Final = HEADERS[SCHEMA_FILES[-1]]
_MAGIC: Final = b"\xc3\x01"
_CLASSES: Final = {f"backtrail.{body.__name__}": body for body in BODIES}


class _Version(NamedTuple):
    header: bytes
    head: Any
    payloads: Any


def schema_text(name: str = SCHEMA_FILES[-1]) -> str:
    return Path(__file__).parents[1].joinpath(name).read_text(encoding="utf-8")


def header_of(schema: str) -> bytes:
    """What an event that was written with this schema begins with."""
    from fastavro.schema import fingerprint, to_parsing_canonical_form

    return _MAGIC + bytes.fromhex(fingerprint(to_parsing_canonical_form(json.loads(schema)), "CRC-64-AVRO"))


@cache
def _versions() -> dict[bytes, _Version]:
    from fastavro import parse_schema

    versions = {}
    for name, header in HEADERS.items():
        schema = json.loads(schema_text(name))
        *head, payloads = schema["fields"]
        halves = (parse_schema({**schema, "fields": fields}) for fields in (head, [payloads]))
        versions[header] = _Version(header, *halves)
    return versions


def encode(head: Head, payloads: Sequence[StoredPayload]) -> tuple[bytes, bytes]:
    """Return the event's bytes and its hash."""
    hashed = _CURRENT_HEADER + encode_head(head)
    return b"".join((hashed, *encode_payloads(payloads))), sha256(hashed).digest()


def is_of_version_1(raw: bytes) -> bool:
    return raw.startswith(HEADERS[SCHEMA_FILES[0]])


def schema_version(raw: bytes) -> int:
    """The number of the schema that wrote a decodable event, from 1."""
    return list(HEADERS.values()).index(raw[:10]) + 1


def decode(raw: bytes) -> Event[Body]:
    if len(raw) > MAX_EVENT_BYTES:
        raise FormatError(f"oversized event: {len(raw)} bytes, and the limit is {MAX_EVENT_BYTES}")
    if raw.startswith(_CURRENT_HEADER):
        try:
            return decode_usual(raw)
        except UNUSUAL:
            pass
    return decode_any(raw)


def decode_any(raw: bytes) -> Event[Body]:
    """Any version, in any form that Avro allows."""
    from fastavro import schemaless_reader

    version = _versions().get(raw[:10])
    if version is None:
        if raw[:2] == _MAGIC and len(raw) >= 10:
            raise FormatError(f"unknown schema {raw[2:10].hex()}: upgrade Backtrail to read this event")
        if raw[:1] == b"\0" and len(raw) > 5:
            raise FormatError("undecodable event: it has a schema registry's framing; check `schema_registry_url`")
        raise FormatError("undecodable event: it is not in Avro single-object encoding")
    source = BytesIO(raw)
    source.seek(10)
    try:
        head: Any = schemaless_reader(source, version.head, None, True)
        head_size = source.tell()
        tail: Any = schemaless_reader(source, version.payloads, None)
    except Exception as error:  # fastavro has no error type of its own for damaged input
        raise FormatError(f"undecodable event: {type(error).__name__}") from None
    key, writer, seq = StreamKey(head["tenant"], head["run_id"]), head["writer"], head["seq"]
    if source.tell() != len(raw):
        raise FormatError("undecodable event: bytes follow its end")
    if not (key.is_valid and is_name(writer) and 0 <= seq < MAX_SEQ):
        raise FormatError("invalid event: its tenant, run id, writer or sequence number is not well formed")
    name, fields = head["body"]
    return Event(
        f"{writer}:{seq}",
        key,
        writer,
        seq,
        head["prev"],
        head["time_us"],
        head["lane"],
        head["branch"],
        head["parent"],
        head["trace_id"],
        head["span_id"],
        head["edges"],
        {ref["name"]: ref for ref in head["refs"]},
        _CLASSES[name](**fields),  # fields added since its version take their defaults
        {payload["name"]: payload for payload in tail["payloads"]},
        sha256(raw[:head_size]).digest(),
        raw,
        head_size,
    )


def keep_payloads(event: Event[Body], keep: Callable[[PayloadRef], bool]) -> bytes:
    """The same event, with the same hash, holding only some of its payloads."""
    from fastavro import schemaless_writer

    kept = [payload for name, payload in event.payloads.items() if name in event.refs and keep(event.refs[name])]
    out = BytesIO()
    out.write(event.raw[: event.head_size])
    schemaless_writer(out, _versions()[event.raw[:10]].payloads, {"payloads": kept})
    return out.getvalue()
