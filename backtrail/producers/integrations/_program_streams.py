"""Follows the bytes that pass through a program's pipes or terminal, by whichever function they are read or written.

The agent keeps the real descriptors, so it can poll them, wrap them and hand them on. In a replay they are real too:
the recording is written into their far ends, and what the agent writes is compared and goes no further.
"""

import builtins
import errno
import fcntl
import io
import os
import stat
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from types import MethodType
from typing import Any, Final, NamedTuple, cast

from cachetools import LRUCache

from backtrail.producers.capture.framing import Framer
from backtrail.producers.hooking.guard import Hook
from backtrail.producers.hooking.patching import Function, replace, replace_builtin
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.channel import Channel, PlayedChannel
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current, current_replay
from backtrail.schemas.bodies import NEEDS_A_TERMINAL

Identity = tuple[object, ...]  # of what a descriptor leads to, which its copies share

_MAX_STREAMS: Final = 4096
_WRITE_S: Final = 0.05  # a write that takes longer is waiting for the program
_NUMBER_OF_A_TERMINAL: Final = 0x80045430  # Linux's TIOCGPTN. All its terminals' near ends are one device.
_fstat: Final = os.fstat


class Tap(NamedTuple):
    channel: Channel
    stream: str
    is_played: bool
    reading: Framer
    writing: Framer


class _Tables:
    def __init__(self) -> None:
        self.other_ends: LRUCache[Identity, Identity] = LRUCache(_MAX_STREAMS)
        self.taps: LRUCache[Identity, Tap] = LRUCache(_MAX_STREAMS)
        self.writes: dict[int, float] = {}  # by a channel's id, when the write that is under way began
        self.mutex = threading.RLock()


_tables = _Tables()
os.register_at_fork(after_in_child=lambda: setattr(_tables, "mutex", threading.RLock()))


def _identity(descriptor: Any) -> Identity:
    """Empty for a regular file, and for what is no open descriptor."""
    try:
        status = _fstat(descriptor)
    except (OSError, TypeError, ValueError, OverflowError):
        return ()
    number = b""
    if stat.S_ISCHR(status.st_mode):
        with suppress(OSError):
            number = fcntl.ioctl(descriptor, _NUMBER_OF_A_TERMINAL, bytes(4))
    return () if stat.S_ISREG(status.st_mode) else (status.st_dev, status.st_ino, status.st_rdev, number)


def _tap_on(descriptor: Any) -> Tap | None:
    if not _tables.taps:
        return None
    with _tables.mutex:
        return _tables.taps.get(_identity(descriptor))


def near_end_of(descriptor: int) -> Identity | None:
    """If the run made the pipe or terminal that a program is to be given this end of, the end that the agent keeps."""
    with _tables.mutex:
        near_end = _tables.other_ends.get(_identity(descriptor))
        return None if near_end in _tables.taps else near_end  # in a pipeline, it leads to another program


def tap(near_end: Identity, channel: Channel, stream: str, *, is_played: bool) -> None:
    with _tables.mutex:
        _tables.taps[near_end] = Tap(channel, stream, is_played, Framer(), Framer())


def tap_terminal(descriptor: int, channel: Channel, stream: str, *, is_played: bool) -> None:
    tap(_identity(descriptor), channel, stream, is_played=is_played)


def _let_a_write_be_noted_first(channel: Channel) -> None:
    """A program can answer, and another thread read that, before the thread that wrote has run again."""
    while (began_s := _tables.writes.get(id(channel))) and time.monotonic() - began_s < _WRITE_S:
        time.sleep(0)


def _read(found: Tap, descriptor: int, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = real.__name__
    if found.is_played and os.get_blocking(descriptor):
        cast(PlayedChannel, found.channel).about_to_wait(found.stream)
    try:
        result = real(*args, **kwargs)
    except OSError as error:
        if error.errno == errno.EIO:  # which is how a terminal says that its program has gone
            found.channel.end(found.stream)
        raise
    if result is None:
        return None
    _let_a_write_be_noted_first(found.channel)
    is_into_a_buffer = isinstance(result, int)
    data = bytes(memoryview(args[-1]).cast("B")[:result]) if is_into_a_buffer else result
    for message in found.reading.feed(data) if data else ():
        found.channel.receive(found.stream, message)
    wanted = None if name == "readall" or not args else len(args[-1]) if is_into_a_buffer else args[-1]
    is_all = wanted is None or wanted < 0
    if (not data and wanted != 0) or (is_all and os.get_blocking(descriptor)):
        found.channel.end(found.stream)
    return result


def _write(found: Tap, _: int, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _tables.writes[id(found.channel)] = time.monotonic()
    try:
        count = memoryview(args[-1]).nbytes if found.is_played else real(*args, **kwargs)
        for message in found.writing.feed(bytes(memoryview(args[-1]).cast("B")[:count])) if count else ():
            found.channel.send(found.stream, message)
    except BrokenPipeError:
        found.channel.broke(found.stream)
        raise
    finally:
        _tables.writes.pop(id(found.channel), None)
    return count


_READING, _WRITING = Hook("reading from a program", _read), Hook("writing to a program", _write)


def _by_descriptor(hook: Hook, real: Function) -> Function:
    def captured(*args: Any) -> Any:
        found = _tap_on(args[0]) if len(args) == 2 else None
        return hook.body(found, args[0], real, args, {}) if found else real(*args)

    return captured


class _File:
    """Knows a raw file only weakly, so that dropping the file still closes it."""

    def __init__(self, raw: io.FileIO) -> None:
        self._reference, self._descriptor, self._mode = weakref.ref(raw), raw.fileno(), raw.mode

    def call(self, name: str, *args: Any) -> Any:
        # The garbage collector clears weak references first, and only then lets a buffer write what it holds.
        raw = self._reference() or io.FileIO(self._descriptor, self._mode, closefd=False)
        real = MethodType(getattr(io.FileIO, name), raw)
        found = None if raw.closed else _tap_on(self._descriptor)
        hook = _WRITING if name == "write" else _READING
        return hook.run(real, args, {}, found, self._descriptor) if found else real(*args)


def _opening(real: Function) -> Function:
    def captured(file: Any, *args: Any, **kwargs: Any) -> Any:
        opened = real(file, *args, **kwargs)
        if type(file) is int and (_tables.other_ends or _tables.taps):
            raw = getattr(buffered := getattr(opened, "buffer", opened), "raw", buffered)
            identity = _identity(file)
            if type(raw) is io.FileIO and (identity in _tables.other_ends or identity in _tables.taps):
                # Buffers and text wrappers look these methods up on the object.
                file = _File(raw)
                vars(raw).update({name: partial(file.call, name) for name in ("read", "readall", "readinto", "write")})
        return opened

    return captured


def _pairing(real: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> Any:
        ends = real(*args, **kwargs)
        if (scope := current()) and not scope.parent:
            one, other = (_identity(end if isinstance(end, int) else end.fileno()) for end in ends)
            with _tables.mutex:
                _tables.other_ends.update({one: other, other: one})
                for identity in (one, other):  # a terminal's number is used again
                    _tables.taps.pop(identity, None)
        return ends

    return captured


def ask_for_a_terminal() -> None:
    """A replay's sandbox lets it open a terminal only if the original did."""
    if (scope := current()) and not current_replay():
        cross(scope._replace(parent=""), ToolCall(NEEDS_A_TERMINAL, {}, role="program", incidental=True), lambda: None)


def _opening_a_terminal(real: Function) -> Function:
    def captured() -> Any:
        ask_for_a_terminal()
        return _pairing(real)()

    return captured


def patch_descriptors(_: Any) -> None:
    replace_builtin(io, "open", _opening)
    vars(builtins)["open"] = vars(io)["open"]
    replace_builtin(os, "pipe", _pairing)
    replace_builtin(os, "openpty", _opening_a_terminal)
    replace_builtin(os, "read", partial(_by_descriptor, _READING))
    replace_builtin(os, "write", partial(_by_descriptor, _WRITING))
    if hasattr(os, "readinto"):
        replace_builtin(os, "readinto", partial(_by_descriptor, _READING))


def patch_socket_pairs(socket: Any) -> None:
    replace(socket, "socketpair")(_pairing)
