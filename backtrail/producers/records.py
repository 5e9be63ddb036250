"""Writes records: streams that are not runs. They travel, and are archived, exactly as runs are."""

import os
from hashlib import sha256

from backtrail.producers.writer import Content, Sink, Writer
from backtrail.schemas.bodies import Document
from backtrail.schemas.keys import RunKey


def record_key(tenant: str, kind: str, subject: str) -> RunKey:
    return RunKey(tenant, f"{kind}:{subject}:{os.urandom(6).hex()}")


def write_document(tenant: str, kind: str, document: bytes, sink: Sink) -> str:
    """Write a release or an environment, already redacted, and return its id.

    Writer, salt and time are fixed, so every process writes the same bytes and the copies collapse into one.
    """
    digest = sha256(document).hexdigest()
    writer = Writer(RunKey(tenant, f"{kind}:{digest}"), sink, None, writer_id="0", salt=b"\0")
    written = writer.emit(Document(kind, digest), [Content("document", document, "json", 0)], time_us=0)
    writer.close(time_us=0)
    return digest if written else ""
