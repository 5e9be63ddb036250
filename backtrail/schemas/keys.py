"""How runs and records are named.

A *stream* is a set of chained events under one key. A run is a stream. So is a *record*, such as a release, a replay or
an access, whose id has the form `kind:subject[:suffix]`. Names are safe as path segments and object keys.
"""

import re
from enum import StrEnum
from hashlib import sha256
from typing import Final, NamedTuple

NAME_PATTERN: Final = r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}"


class StreamKind(StrEnum):
    """The values are stored in keys, so they are permanent."""

    RUN = "run"
    RELEASE = "release"
    ENVIRONMENT = "environment"
    REPLAY = "replay"
    AUDIT = "audit"
    PROMOTION = "promotion"
    RETENTION = "retention"
    ACCESS = "access"
    SCORE = "score"
    SOURCE = "source"
    GATE = "gate"
    COMPARISON = "comparison"
    ALERT = "alert"


class Keeping(NamedTuple):
    """How retention and checkpoints treat one kind of stream."""

    goes_with_its_run: bool = False  # it quotes the run that is its subject, so it is lowered and erased with that
    goes_with_its_tenant: bool = False  # erasing the whole tenant erases it
    # Its content names it. So it is erased with no marker, which would refuse every later run of the same code.
    is_document: bool = False
    is_checkpointed: bool = False


KEEPING: Final = {
    StreamKind.RUN: Keeping(is_checkpointed=True),
    StreamKind.RELEASE: Keeping(goes_with_its_tenant=True, is_document=True),
    StreamKind.ENVIRONMENT: Keeping(goes_with_its_tenant=True, is_document=True),
    StreamKind.SOURCE: Keeping(goes_with_its_tenant=True, is_document=True),
    StreamKind.REPLAY: Keeping(goes_with_its_run=True),
    StreamKind.SCORE: Keeping(goes_with_its_run=True, goes_with_its_tenant=True),
    StreamKind.COMPARISON: Keeping(goes_with_its_run=True, goes_with_its_tenant=True),
    StreamKind.GATE: Keeping(goes_with_its_tenant=True),
    StreamKind.ALERT: Keeping(goes_with_its_tenant=True),
    StreamKind.AUDIT: Keeping(),
    StreamKind.ACCESS: Keeping(is_checkpointed=True),
    StreamKind.RETENTION: Keeping(is_checkpointed=True),
    StreamKind.PROMOTION: Keeping(goes_with_its_tenant=True, is_checkpointed=True),
}

_RECORD_KINDS: Final = "|".join(kind for kind in StreamKind if kind is not StreamKind.RUN)
is_name = re.compile(NAME_PATTERN).fullmatch
is_stream_id = re.compile(rf"{NAME_PATTERN}|(?:{_RECORD_KINDS})(?::{NAME_PATTERN}){{1,2}}").fullmatch
is_sha256 = re.compile(r"[0-9a-f]{64}").fullmatch


class StreamKey(NamedTuple):
    tenant: str
    run_id: str  # a record's id too, under the name that events and tables give it

    def __str__(self) -> str:
        return f"{self.tenant}/{self.run_id}"

    @classmethod
    def parse(cls, text: str) -> "StreamKey":
        tenant, _, run_id = text.partition("/")
        return cls(tenant, run_id)

    @classmethod
    def of(cls, tenant: str, kind: StreamKind, *names: str) -> "StreamKey":
        """`names` is a run's id, or a record's subject and any suffix."""
        return cls(tenant, ":".join(names if kind is StreamKind.RUN else (kind, *names)))

    @property
    def is_valid(self) -> bool:
        return bool(is_name(self.tenant) and is_stream_id(self.run_id))

    @property
    def is_record(self) -> bool:
        return ":" in self.run_id

    @property
    def kind(self) -> StreamKind:
        """Only a valid key has one."""
        return StreamKind(self.run_id.partition(":")[0]) if self.is_record else StreamKind.RUN

    @property
    def names(self) -> list[str]:
        """What `of` takes."""
        return self.run_id.split(":")[1:] if self.is_record else [self.run_id]

    @property
    def subject(self) -> str:
        """What a record is about: a run's id, or a document's hash. A run is its own subject."""
        return self.names[0]

    @property
    def owning_run(self) -> "StreamKey | None":
        """The run with which this record is lowered and erased, if there is one."""
        return StreamKey(self.tenant, self.subject) if KEEPING[self.kind].goes_with_its_run else None


def short_hash(text: str) -> str:
    """Stands for a text that is compared and not stored, such as a header's value."""
    return sha256(text.encode("utf-8", "replace")).hexdigest()[:16]
