"""Finds writes to files that were opened as the program started. A recording does not hold what went into those."""

import logging
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary


def _position(file: Any) -> int | None:
    with suppress(OSError, ValueError):  # it is closed, or it is being read line by line
        return int(file.tell())
    return None


def _is_a_loggers(file: Any) -> bool:
    handlers = (reference() for reference in vars(logging)["_handlerList"])
    return any(getattr(handler, "stream", None) is file for handler in handlers)


class FilesOpenedEarly:
    def __init__(self) -> None:
        self._files: WeakKeyDictionary[Any, tuple[str, int | None]] = WeakKeyDictionary()

    def add(self, file: Any, path: str) -> None:
        self._files[file] = (path, _position(file))

    def begin_the_run(self) -> None:
        """What was written so far is no part of the run."""
        for file, (path, _) in list(self._files.items()):
            self.add(file, path)

    def written_since(self) -> list[str]:
        moved = ((file, path) for file, (path, at) in list(self._files.items()) if _position(file) not in (at, None))
        return [path for file, path in moved if not _is_a_loggers(file)]
