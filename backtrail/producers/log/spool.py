"""The spool: append-only files that hold events from the moment a call returns until they are safe elsewhere.

    <owner>.lock         held by the recording process; a free lock means that it is gone
    <owner>.<n>.spool    "BTSPOOL", version byte, then frames
    frame                marker, body length, CRC-32 of the body, body (key length, key, event)

One `write` makes one frame, so `kill -9` can cost at most the call that had not yet returned.
"""

import errno
import logging
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, NamedTuple, TypeGuard

from backtrail.common.files import private_folder, sync_folder, try_lock, write_private
from backtrail.common.interruptions import pass_on_interruption
from backtrail.common.peeking import Identity, identity_of
from backtrail.errors import FormatError
from backtrail.schemas.events import MAX_EVENT_BYTES

HEADER: Final = b"BTSPOOL\x01"
SEGMENT_BYTES: Final = 8 * 1024**2
_MARKER: Final = b"\xb7\x1a\xe5\x9f"
_FRAME: Final = struct.Struct(">4sII")
_MAX_BODY: Final = MAX_EVENT_BYTES + 1024
_READ_BYTES: Final = 4 * 1024**2
_write = os.write  # as it is before the recorder hooks it

log = logging.getLogger("backtrail")


class SyncError(OSError):
    """The event is in the file, but may not be on the disk."""


class Frame(NamedTuple):
    key: bytes
    value: bytes


class Spool:
    """One process's side of the spool. A forked child calls `forget` and makes its own."""

    def __init__(self, folder: Path, max_bytes: int, *, durable: bool = False, prefix: str = "") -> None:
        """With `durable`, `sync` covers everything appended, at the cost of a pause when a segment fills."""
        self._durable = durable
        self._prefix = prefix
        self.owner = prefix + os.urandom(8).hex()
        self._folder = folder
        self._max_bytes = max_bytes
        self._mutex = threading.RLock()
        self._lock: int | None = None
        self._file: int | None = None
        self._identities: dict[int, Identity | None] = {}  # of those two, as they were opened
        self._segment = self._size = 0
        self._listed = False

    def append(self, key: bytes, value: bytes, sync: bool = False) -> None:
        """Raises OSError if the event is not in the file."""
        body = len(key).to_bytes(2) + key + value
        frame = _FRAME.pack(_MARKER, len(body), zlib.crc32(body)) + body
        with self._mutex:
            self._notice_closing()
            file = self._file if self._file is not None and self._size < SEGMENT_BYTES else self._rotate()
            if (written := _write(file, frame)) < len(frame):
                os.ftruncate(file, os.fstat(file).st_size - written)
                raise OSError(errno.ENOSPC, "the disk is full")
            self._size += len(frame)
            try:
                if sync:
                    self.sync()
            except OSError as error:
                pass_on_interruption(error)
                raise SyncError(error.errno, error.strerror) from None

    def _is_still_ours(self, descriptor: int | None) -> TypeGuard[int]:
        return descriptor is not None and identity_of(descriptor) == self._identities[descriptor]

    def _notice_closing(self) -> None:
        """A program that detaches closes every descriptor, and the number of ours may be its own file's by now."""
        if self._file is not None and not self._is_still_ours(self._file):
            self.release()

    def sync(self) -> None:
        with self._mutex:
            if self._is_still_ours(self._file):
                getattr(os, "fdatasync", os.fsync)(self._file)
                if not self._listed:
                    sync_folder(self._folder)
                    self._listed = True

    def _rotate(self) -> int:
        if self._durable:
            self.sync()
        private_folder(self._folder)
        if _bytes_in(self._folder) >= self._max_bytes:
            raise OSError(errno.ENOSPC, "the spool has reached max_spool_mb")
        if self._lock is None:
            self._lock = try_lock(self._folder / f"{self.owner}.lock")
            self._identities.update({} if self._lock is None else {self._lock: identity_of(self._lock)})
        self._segment += 1
        path = self._folder / f"{self.owner}.{self._segment:08}.spool"
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            if os.write(file, HEADER) < len(HEADER):
                raise OSError(errno.ENOSPC, "the disk is full")
        except OSError:
            os.close(file)
            path.unlink()
            raise
        if self._file is not None:
            os.close(self._file)
        self._identities[file] = identity_of(file)
        self._file, self._size, self._listed = file, len(HEADER), False
        return file

    def retire(self) -> None:
        """Start a new segment, so that the one which has been shipped can be removed from a quiet process's disk."""
        with self._mutex:
            self._notice_closing()
            if self._file is not None and self._size > len(HEADER):
                self._rotate()

    def release(self) -> None:
        """Let go of the files, which others may then adopt. A later append starts under a new owner."""
        with self._mutex:
            for descriptor in (self._file, self._lock):
                if self._is_still_ours(descriptor):
                    os.close(descriptor)
            self.owner, self._file, self._lock = self._prefix + os.urandom(8).hex(), None, None

    def forget(self) -> None:
        self._mutex = threading.RLock()  # a thread that did not survive the fork may hold the old one
        self.release()


def _bytes_in(folder: Path) -> int:
    """What is not yet delivered. Counting the rest would stop the very rotation that lets it be removed."""
    total = 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            total += -_read_place(Path(entry))[1] if entry.name.endswith(".place") else entry.stat().st_size
    return total


def _read_place(path: Path) -> tuple[str, int]:
    try:
        name, offset = path.read_text(encoding="ascii").split()
        return name, int(offset)
    except (OSError, ValueError):
        return "", 0


class Scan(NamedTuple):
    frames: list[Frame]
    end: int  # where the next scan starts
    damaged: bool


def scan_frames(data: bytes) -> Scan:
    """The whole frames in `data`, stepping over damage. An unfinished last frame is left for later."""
    frames, position, damaged = [], 0, False
    while position + _FRAME.size <= len(data):
        marker, length, checksum = _FRAME.unpack_from(data, position)
        start, end = position + _FRAME.size, position + _FRAME.size + length
        plausible = marker == _MARKER and 2 <= length <= _MAX_BODY
        if plausible and end <= len(data) and zlib.crc32(body := data[start:end]) == checksum:
            split = 2 + int.from_bytes(body[:2])
            frames.append(Frame(body[2:split], body[split:]))
            position = end
            continue
        if plausible and end > len(data):
            break
        damaged = True
        following = data.find(_MARKER, position + 1)
        position = following if following >= 0 else max(position + 1, len(data) - len(_MARKER) + 1)
    return Scan(frames, position, damaged)


class SpoolReader:
    """Reads one owner's segments in order. Nothing is trimmed until `commit`."""

    def __init__(self, folder: Path, owner: str, final_segments: list[Path] | None = None) -> None:
        """`final_segments` saves listing the folder again, for an owner that can write no more."""
        self.owner = owner
        self._folder, self._final_segments = folder, final_segments
        self._place = folder / f"{owner}.place"
        self._damaged: set[str] = set()
        self._began = self._name, self._offset = _read_place(self._place)

    @property
    def has_moved_on(self) -> bool:
        return self._name != self._began[0]

    def _segments(self) -> list[Path]:
        return self._final_segments or sorted(self._folder.glob(f"{self.owner}.*.spool"))

    def batches(self, orphaned: bool) -> Iterator[list[Frame]]:
        segments = [path for path in self._segments() if path.name >= self._name]
        for path in segments:
            if path.name != self._name:
                self._name, self._offset = path.name, 0
            with suppress(FileNotFoundError):
                yield from self._read(path, finished=orphaned or path != segments[-1])

    def _read(self, path: Path, finished: bool) -> Iterator[list[Frame]]:
        with path.open("rb") as file:
            header = file.read(len(HEADER))
            if len(header) == len(HEADER) and header != HEADER and header.startswith(HEADER[:-1]):
                raise FormatError(f"{path} has spool version {header[-1]}; upgrade Backtrail to read it")
            # What is written later waits for the next pass. Following a busy agent would never end, and would send its
            # events a few at a time.
            size = os.fstat(file.fileno()).st_size
            while self._offset < size:
                self._offset = file.seek(max(self._offset, len(HEADER) if HEADER.startswith(header) else 0))
                data = file.read(_READ_BYTES)
                scan = scan_frames(data)
                if not scan.end and finished and (following := data.find(_MARKER, 1)) > 0:
                    scan = Scan([], following, True)  # a damaged length, which must not hide the frames after it
                if scan.damaged:
                    self._damaged.add(path.name)
                if not scan.end:
                    return
                self._offset += scan.end
                if scan.frames:
                    yield scan.frames

    def commit(self, *, everything: bool = False) -> None:
        """Trim what has been read; with `everything`, remove all trace of an owner that is gone."""
        for path in self._segments():
            if path.name in self._damaged:
                kept = private_folder(self._folder.parent / "quarantine") / path.name
                if not kept.exists():
                    os.link(path, kept)
                    log.warning("part of a spool file is damaged; what could be read was, and it is kept as %s", kept)
            if everything or path.name < self._name:
                path.unlink(missing_ok=True)
        if everything:
            self._place.unlink(missing_ok=True)
            (self._folder / f"{self.owner}.lock").unlink(missing_ok=True)
        elif self._name:
            write_private(self._place, f"{self._name} {self._offset}".encode(), durable=False)

    def wipe(self) -> None:
        """Zero what this reader took from a segment that is still being written, or erased runs would linger in it.

        Only after `commit`, and only for the sole reader of a spool.
        """
        start = max(self._began[1] if self._began[0] == self._name else 0, len(HEADER))
        if self._offset > start and self._name not in self._damaged:
            with suppress(FileNotFoundError), (self._folder / self._name).open("r+b") as file:
                file.seek(start)
                file.write(bytes(self._offset - start))


def unsent_bytes(folder: Path, owner: str) -> int:
    name, offset = _read_place(folder / f"{owner}.place")
    sizes = []
    for path in (path for path in folder.glob(f"{owner}.*.spool") if path.name >= name):
        with suppress(FileNotFoundError):
            sizes.append(max(path.stat().st_size - max(offset * (path.name == name), len(HEADER)), 0))
    return sum(sizes)


def segments_by_owner(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*.spool")):
        found.setdefault(path.name.partition(".")[0], []).append(path)
    return found


def owners(folder: Path) -> list[str]:
    return sorted(segments_by_owner(folder))


@contextmanager
def adopted(folder: Path, owner: str) -> Iterator[bool]:
    """Yields whether the owner is gone, and if so keeps other adopters away."""
    descriptor = try_lock(folder / f"{owner}.lock")
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)
