"""A decoded event, and the limits that every producer and reader share."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Final, Generic, NamedTuple, TypedDict, TypeVar

from backtrail.schemas.bodies import Body
from backtrail.schemas.keys import StreamKey

MAX_EVENT_BYTES: Final = 960 * 1024  # under Kafka's default message limit
PIECE_BYTES: Final = 512 * 1024
MAX_PAYLOAD_BYTES: Final = 256 * 1024 * 1024
MAX_SEQ: Final = 2**40
MAX_LABEL_CHARS: Final = 256
PLACEHOLDER: Final = re.compile(rb"\[REDACTED:[\w.-]{1,80}:[0-9a-f]{12}\]")  # what stands for a secret

STAND_IN: Final = re.compile(r"\[REDACTED:(\w+):0{12}\]")  # in a replay, the value of a secret variable that is unset

B = TypeVar("B", bound=Body, covariant=True)


class EdgeKind(StrEnum):
    """An edge runs from an event to the earlier evidence that it rests on, so CAUSED reads "was caused by"."""

    DERIVED_FROM = "DERIVED_FROM"
    OBSERVED_BY = "OBSERVED_BY"
    SELECTED_BY = "SELECTED_BY"
    CAUSED = "CAUSED"
    VERIFIED_BY = "VERIFIED_BY"
    REPLACED = "REPLACED"
    CANCELLED = "CANCELLED"


class Link(TypedDict):
    """An edge, as its source event declares it."""

    kind: str
    target: str


class PayloadRef(TypedDict):
    """The hashed description of a payload. `digest` is the SHA-256 of the salt followed by the bytes."""

    name: str
    encoding: str  # value.v1, json or bytes
    tier: int
    size: int
    digest: bytes
    withheld: str  # why the recorder left it out: tier, size, redaction or encoding
    redacted: bool
    lossy: bool


class Part(TypedDict):
    """`length` bytes at `offset` of an earlier payload of the same writer, followed by `literal`."""

    base_seq: int
    base_name: str
    offset: int
    length: int
    literal: bytes


class StoredPayload(TypedDict):
    name: str
    salt: bytes
    parts: list[Part]


class Head(TypedDict):
    """The hashed fields of an event."""

    tenant: str
    run_id: str
    writer: str
    seq: int
    prev: bytes
    time_us: int
    lane: str
    branch: str
    parent: str
    trace_id: str
    span_id: str
    edges: list[Link]
    refs: list[PayloadRef]
    body: Body


class Event(NamedTuple, Generic[B]):
    id: str  # writer:seq, unique within a run unless the chain forked
    key: StreamKey
    writer: str
    seq: int
    prev: bytes
    time_us: int
    lane: str  # the thread or task, named by how it was created
    branch: str
    parent: str  # the call that encloses this event, if any
    trace_id: str
    span_id: str
    links: list[Link]
    refs: Mapping[str, PayloadRef]
    body: B
    payloads: Mapping[str, StoredPayload]
    hash: bytes
    raw: bytes
    head_size: int

    @property
    def kind(self) -> str:
        return self.body.KIND


def link(kind: EdgeKind, *targets: str) -> list[Link]:
    """Links to each target that was recorded; an empty id stands for an event lost to a full disk."""
    return [{"kind": str(kind), "target": target} for target in targets if target]


def stand_in_for(variable: str) -> str:
    return f"[REDACTED:{variable}:{'0' * 12}]"
