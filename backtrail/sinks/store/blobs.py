"""Blob stores. Only plain S3 behaviour is relied on: no conditional writes, no versions, no tags."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final, Protocol

from backtrail.common.files import write_private
from backtrail.errors import ServiceError

PARALLEL_REQUESTS: Final = 16


class BlobStore(Protocol):
    """Thread-safe. A method that cannot reach the store raises ServiceError. A write is seen by the next listing."""

    def put(self, name: str, data: bytes) -> None:
        """When this returns the object is durable. Until then, no reader sees a part of it."""

    def get(self, name: str, max_bytes: int) -> bytes | None:
        """At most `max_bytes` of the object, or None if there is none."""

    def delete(self, name: str) -> None:
        """Deleting what is not there is no error."""

    def objects(self, folder: str) -> Iterator[str]:
        """Every object below `folder`, which is empty or ends in a slash. Those of one folder come together."""

    def folders(self, prefix: str) -> Iterator[str]:
        """The names, without their paths, of the folders whose full names start with `prefix`."""


class LocalBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, name: str, data: bytes) -> None:
        try:
            write_private(self._root / name, data)
        except OSError as error:
            raise ServiceError(f"cannot write to {self._root}: {error.strerror}. Events stay in the spool.") from None

    def get(self, name: str, max_bytes: int) -> bytes | None:
        try:
            with (self._root / name).open("rb") as file:
                return file.read(min(max_bytes, os.fstat(file.fileno()).st_size))
        except FileNotFoundError:
            return None

    def delete(self, name: str) -> None:
        """A write that was killed leaves a hidden draft, which must not outlive an erasure."""
        for path in (self._root / name, *(self._root / name).parent.glob(".*.draft")):
            path.unlink(missing_ok=True)

    def objects(self, folder: str) -> Iterator[str]:
        for path, inner, files in os.walk(self._root / folder):
            inner.sort()
            relative = os.path.relpath(path, self._root)
            yield from (f"{relative}/{name}" for name in sorted(files) if not name.startswith("."))

    def folders(self, prefix: str) -> Iterator[str]:
        parent, _, start = prefix.rpartition("/")
        with suppress(FileNotFoundError), os.scandir(self._root / parent) as entries:
            yield from sorted(entry.name for entry in entries if entry.name.startswith(start) and entry.is_dir())
