"""How runs and records are named.

A *stream* is a set of chained events under one key. A run is a stream; so is a record (a release, a replay, an
access), whose id has the form `class:subject[:suffix]`. Names are safe as path segments and object keys.
"""

import re
from typing import NamedTuple

NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}"
RECORD_CLASSES = ("release", "environment", "replay", "audit", "promotion", "retention", "access")

is_name = re.compile(NAME_PATTERN).fullmatch
is_stream_id = re.compile(rf"{NAME_PATTERN}|(?:{'|'.join(RECORD_CLASSES)})(?::{NAME_PATTERN}){{1,2}}").fullmatch
is_sha256 = re.compile(r"[0-9a-f]{64}").fullmatch


class RunKey(NamedTuple):
    tenant: str
    run_id: str

    def __str__(self) -> str:
        return f"{self.tenant}/{self.run_id}"

    @property
    def is_record(self) -> bool:
        return ":" in self.run_id

    @property
    def is_valid(self) -> bool:
        return bool(is_name(self.tenant) and is_stream_id(self.run_id))

    @property
    def prefix(self) -> str:
        """The folder of this stream's objects in a blob store."""
        path = self.run_id.replace(":", "/") if self.is_record else f"run/{self.run_id}"
        return f"{self.tenant}/{path}/"

    @classmethod
    def parse(cls, text: str) -> "RunKey":
        tenant, _, run_id = text.partition("/")
        return cls(tenant, run_id)

    @classmethod
    def of_object(cls, name: str) -> "RunKey":
        tenant, *path, _ = name.split("/")
        return cls(tenant, ":".join(path[1:] if path[:1] == ["run"] else path))
