"""Blob stores. Only plain S3 behaviour is relied on: no versions and no tags. Conditional writes only save requests."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final, Protocol

from backtrail.common.files import write_private
from backtrail.errors import ServiceError

PARALLEL_REQUESTS: Final = 16
FIRST: Final = "first.bundle"  # the one name that is not made from its content; see `RunStore`


class BlobStore(Protocol):
    """Thread-safe. A method that cannot reach the store raises ServiceError. A write is seen by the next listing."""

    def put(self, name: str, data: bytes) -> None:
        """When this returns the object is durable. Until then, no reader sees a part of it."""

    def put_new(self, name: str, data: bytes) -> bool | None:
        """As `put`, unless the name is taken: then False. None if the store has no such write, and wrote nothing.

        A store that ignores the condition replaces the object, and says True.
        """

    def get(self, name: str, max_bytes: int) -> bytes | None:
        """At most `max_bytes` of the object, or None if there is none."""

    def delete(self, name: str) -> None:
        """Deleting what is not there is no error."""

    def objects(self, folder: str) -> Iterator[str]:
        """Every object below `folder`, which is empty or ends in a slash. Those of one folder come together.

        An empty object named `FIRST` only keeps its name taken, and is left out.
        """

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

    def put_new(self, name: str, data: bytes) -> bool | None:
        """Listing a folder costs next to nothing, so there is nothing to save."""
        return None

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
            if FIRST in files and not os.path.getsize(os.path.join(path, FIRST)):  # in a copy of a bucket
                files.remove(FIRST)
            yield from (f"{relative}/{name}" for name in sorted(files) if not name.startswith("."))

    def folders(self, prefix: str) -> Iterator[str]:
        parent, _, start = prefix.rpartition("/")
        with suppress(FileNotFoundError), os.scandir(self._root / parent) as entries:
            yield from sorted(entry.name for entry in entries if entry.name.startswith(start) and entry.is_dir())
