"""The kernel's witness of a replay: it notes each file that the replay's processes open, from Python or native code.

A seccomp filter holds up each such call until a thread here has read the path and let the call go on. The witness
refuses nothing, and does not see a file's status being asked for.
"""

import fcntl
import os
import select
import socket
import struct
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final, Self

from backtrail.replay.child import sandbox
from backtrail.replay.plan import MAX_WITNESSED_PATHS, STANDARD_INPUT, WITNESS_BEGINS

# From linux/seccomp.h.
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_NOTIFICATION: Final = struct.Struct("QIIiIQ6Q")  # its id, the thread, flags, the call, the architecture, the address
_RESPONSE: Final = struct.Struct("QqiI")
_LET_IT_GO_ON, _WAKE_ON_THE_SAME_PROCESSOR = 1, 1

_CURRENT_FOLDER: Final = -100
_MAX_PATH_BYTES: Final = 4096
_PATH_ONLY: Final = 0o10000000  # O_PATH, which gives no access to the content
_WRITING: Final = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


@dataclass
class Sightings:
    """How often each absolute path was opened."""

    read: Counter[str] = field(default_factory=Counter)
    written: Counter[str] = field(default_factory=Counter)
    reached: set[tuple[str, int]] = field(default_factory=set)  # the addresses that it connected to
    is_whole: bool = True  # else some path could not be read, or there were too many

    def __add__(self, other: "Sightings") -> "Sightings":
        return Sightings(
            self.read + other.read,
            self.written + other.written,
            self.reached | other.reached,
            self.is_whole and other.is_whole,
        )

    def note(self, path: str, flags: int) -> None:
        paths = self.written if flags & _WRITING else self.read
        if path in paths or len(paths) < MAX_WITNESSED_PATHS:
            paths[path] += 1
        else:
            self.is_whole = False


def _opening(thread: int, call: str, arguments: list[int]) -> tuple[str, int]:
    """The absolute path and the flags of a call that opens a file."""
    folder, address, flags = arguments[:3] if call.startswith("openat") else (_CURRENT_FOLDER, *arguments[:2])
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        path = os.fsdecode(os.pread(memory, _MAX_PATH_BYTES, address).partition(b"\0")[0])
        if call == "openat2":  # which gives the address of a structure that begins with the flags
            (flags,) = struct.unpack("Q", os.pread(memory, 8, flags))
    finally:
        os.close(memory)
    if not os.path.isabs(path):
        (folder,) = struct.unpack("i", struct.pack("I", folder & 0xFFFFFFFF))
        start = os.readlink(f"/proc/{thread}/cwd" if folder == _CURRENT_FOLDER else f"/proc/{thread}/fd/{folder}")
        path = os.path.join(start, path)
    return os.path.normpath(path), os.O_WRONLY if call == "creat" else flags


def _destination(thread: int, address: int) -> tuple[str, int] | None:
    """Of a call to `connect`. None unless it is on the internet."""
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        data = os.pread(memory.fileno(), 24, address)
    family, port = int.from_bytes(data[:2], sys.byteorder), int.from_bytes(data[2:4])
    hosts: dict[int, bytes] = {socket.AF_INET: data[4:8], socket.AF_INET6: data[8:24]}
    return (socket.inet_ntop(family, hosts[family]), port) if family in hosts else None


class KernelWitness:
    """Watches one process and its children. Start that process with `variables` and `descriptor`, and then `begin`."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._stop, self._stopping = socket.socketpair()
        self._by_session: defaultdict[int, Sightings] = defaultdict(Sightings)
        self._has_begun = False  # the replay has set itself up, and its memory can be read from here
        self._mutex = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="backtrail-witness", daemon=True)
        self._calls = {number: name for name, number in sandbox.call_numbers().items()}

    @property
    def descriptor(self) -> int:
        return self._theirs.fileno()

    @property
    def variables(self) -> Mapping[str, str]:
        return {sandbox.WITNESS_VARIABLE: str(self.descriptor)}

    def begin(self) -> None:
        self._theirs.close()
        self._thread.start()

    def take(self, session: int | None = None) -> Sightings | None:
        """What the processes of one session opened, or else of all. None if the kernel could not witness them."""
        with self._mutex:
            sessions = list(self._by_session) if session is None else [session]
            taken = sum((self._by_session.pop(each, Sightings()) for each in sessions), Sightings())
            return taken if self._has_begun else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.close()
        if self._thread.ident:
            self._thread.join()
        for end in (self._ours, self._theirs, self._stop):
            end.close()

    def _is_ready(self, descriptor: int) -> bool:
        """Waits until there is something to read. False if the other side has gone, or the witness is to stop."""
        waiting = select.poll()
        waiting.register(descriptor, select.POLLIN)
        waiting.register(self._stop, select.POLLIN)
        events = dict(waiting.poll())
        return self._stop.fileno() not in events and bool(events[descriptor] & select.POLLIN)

    def _watch(self) -> None:
        if not self._is_ready(self._ours.fileno()):
            return
        for listener in socket.recv_fds(self._ours, 1, 1)[1]:
            try:
                os.set_inheritable(listener, False)
                with suppress(OSError):  # only kernel 6.6 and later have this faster way
                    fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THE_SAME_PROCESSOR)
                while self._is_ready(listener):
                    self._see_one(listener)
            finally:
                os.close(listener)  # from now on the calls fail, so no process can go on unseen

    def _see_one(self, listener: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread was killed while it waited
            fcntl.ioctl(listener, _RECEIVE, notification)
            identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            with self._mutex:
                self._note(thread, self._calls[number], arguments)
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identity, 0, 0, _LET_IT_GO_ON))

    def _note(self, thread: int, call: str, arguments: list[int]) -> None:
        session = os.getsid(thread)
        try:
            if call == "connect":
                reached = self._by_session[session].reached
                if (destination := _destination(thread, arguments[1])) and len(reached) < MAX_WITNESSED_PATHS:
                    reached.add(destination)
                return
            path, flags = (STANDARD_INPUT, os.O_RDONLY) if call == "read" else _opening(thread, call, arguments)
        except (OSError, OverflowError, ValueError, struct.error):
            self._by_session[session].is_whole = False
            return
        if path == WITNESS_BEGINS and not self._has_begun:
            self._by_session.clear()
            self._has_begun = True
        elif not flags & _PATH_ONLY:
            self._by_session[session].note(path, flags)
