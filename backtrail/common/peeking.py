"""Reads one of the agent's files without taking away the locks that the agent holds on it.

Closing any descriptor of a file drops every POSIX lock that the process has on that file. SQLite and DuckDB rest on such
locks, and can lose committed rows without them. So while the agent has the file open, our descriptor stays open too.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final

Identity = tuple[int, int]  # a file's device and inode

_DESCRIPTORS: Final = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
_listdir, _fstat = os.listdir, os.fstat  # from before the hooks
_parked: dict[int, Identity] = {}  # by the descriptor. A thread owns one once it has taken it from here


def identity_of(descriptor: int) -> Identity | None:
    with suppress(OSError):
        status = _fstat(descriptor)
        return status.st_dev, status.st_ino
    return None


def _take(descriptor: int) -> bool:
    """The agent may have closed a parked descriptor, as a daemon closes all, and its number may be another file's by now."""
    identity = _parked.pop(descriptor, None)
    return identity is not None and identity == identity_of(descriptor)


def _close_what_is_free() -> None:
    with suppress(OSError):
        in_use = {identity_of(number) for number in map(int, _listdir(_DESCRIPTORS)) if number not in _parked}
        for descriptor, identity in list(_parked.items()):
            if identity not in in_use and _take(descriptor):
                os.close(descriptor)


def _opened(path: str) -> int:
    status = os.stat(path)
    for descriptor, identity in list(_parked.items()):
        if identity == (status.st_dev, status.st_ino) and _take(descriptor):
            os.lseek(descriptor, 0, os.SEEK_SET)
            return descriptor
    return os.open(path, os.O_RDONLY)


@contextmanager
def peeking(path: str | os.PathLike[str]) -> Iterator["io.BufferedReader[io.FileIO]"]:
    descriptor = _opened(os.fspath(path))
    try:
        with io.BufferedReader(io.FileIO(descriptor, closefd=False)) as file:
            yield file
    finally:
        _parked[descriptor] = identity_of(descriptor) or (0, 0)
        _close_what_is_free()


def content_of(path: str | os.PathLike[str]) -> bytes:
    with peeking(path) as file:
        return file.read()


os.register_at_fork(after_in_child=_parked.clear)  # a child shares their positions, and inherits no lock
