"""Writes records: streams that are not runs. They travel, and are archived, exactly as runs are."""

import os
from hashlib import sha256

from backtrail.producers.log.writer import Content, Sink, Writer
from backtrail.schemas.bodies import Document
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.wire.codec import SCHEMA_FILES


def new_record_key(tenant: str, kind: StreamKind, subject: str) -> StreamKey:
    """A record about another record has that one's id as its subject, with dots for its colons."""
    return StreamKey.of(tenant, kind, subject.replace(":", ".")[:128], os.urandom(6).hex())


def write_document(tenant: str, kind: StreamKind, document: bytes, sink: Sink) -> str:
    """Write a release or an environment, already redacted, and return its id.

    Writer, salt and time are fixed, so every process writes the same bytes and the copies collapse into one. A recorder
    with another schema writes other bytes, so it must use another writer.
    """
    digest = sha256(document).hexdigest()
    writer = Writer(StreamKey.of(tenant, kind, digest), sink, None, writer_id=f"v{len(SCHEMA_FILES)}", salt=b"\0")
    written = writer.emit(Document(kind.value, digest), [Content("document", document, "json", 0)], time_us=0)
    writer.close(time_us=0)
    return digest if written else ""
