"""Local files that only their owner can read, and that appear whole or not at all."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from backtrail.errors import ServiceError

_LOCK_WAIT_S = 600


def private_folder(path: Path) -> Path:
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def make_home(home: Path) -> None:
    if not home.is_dir():
        # Without this, the data would show as untracked files in every environment snapshot.
        write_private(home / ".gitignore", b"*\n", durable=False)


def write_private(path: Path, data: bytes | Iterable[bytes], *, replace: bool = True, durable: bool = True) -> None:
    """With `replace=False` the first writer wins, so that racing processes agree on a key."""
    draft = private_folder(path.parent) / f".{os.urandom(8).hex()}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines([data] if isinstance(data, bytes | bytearray | memoryview) else data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if replace:
            os.replace(draft, path)
        elif not path.exists():
            os.link(draft, path)
    except FileExistsError:
        pass
    except OSError as error:  # a failed write names no file, and a failed open names only the draft
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):  # a read-only disk refuses even to remove a file that is not there
            draft.unlink()
    if durable:
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed or its process dies; None if another holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def locked(path: Path) -> Iterator[None]:
    private_folder(path.parent)
    deadline = time.monotonic() + _LOCK_WAIT_S
    while (descriptor := try_lock(path)) is None:
        if time.monotonic() > deadline:
            raise ServiceError(f"another backtrail command has held {path} for {_LOCK_WAIT_S} s; wait for it or end it")
        time.sleep(0.02)
    try:
        yield
    finally:
        os.close(descriptor)
