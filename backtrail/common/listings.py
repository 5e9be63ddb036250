"""Makes files that are served from elsewhere look as the disk's own would: their listings, and their errors."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self


class Entry:
    def __init__(self, folder: Any, name: str, kind: str) -> None:
        """`kind` is what `kind_of` gave."""
        self.name = os.fsencode(name) if isinstance(folder, bytes) else name
        self.path = os.path.join(folder, self.name)
        self._kind = kind

    def _is(self, kind: str, follow_symlinks: bool) -> bool:
        return self._kind.endswith(kind) and (follow_symlinks or not self.is_symlink())

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is("folder", follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is("file", follow_symlinks)

    def is_symlink(self) -> bool:
        return self._kind.startswith("link")

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


def kind_of(entry: Any) -> str:
    return ("link to " if entry.is_symlink() else "") + (
        "folder" if entry.is_dir() else "file" if entry.is_file() else "other"
    )


class Scan:
    def __init__(self, folder: Any, kinds: Mapping[str, str]) -> None:
        self._entries = iter([Entry(os.fspath(folder), name, kind) for name, kind in kinds.items()])

    @classmethod
    def of(cls, entries: Sequence[Any]) -> Self:
        """These very entries."""
        scan = cls("", {})
        scan._entries = iter(entries)
        return scan

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


@contextmanager
def errors_naming(paths: Sequence[Any]) -> Iterator[None]:
    """An error's text may reach a prompt, so it names the path that the agent gave."""
    try:
        yield
    except OSError as error:
        if paths and error.filename and isinstance(paths[0], str | bytes | os.PathLike):
            error.filename = os.fspath(paths[0])
        raise
