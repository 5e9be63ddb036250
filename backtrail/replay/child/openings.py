"""Notes, from Python's audit events, which files a replay opens and on whose behalf.

The host takes the files that Backtrail opened for itself away from those that the kernel saw opened. Where the kernel
cannot be the witness, these notes stand in for it, and what native code opens is not seen.
"""

import os
import posix
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, Final

from backtrail.producers.hooking.patching import Function
from backtrail.producers.port.origins import Party, callers, module_of, party_of
from backtrail.replay.plan import MAX_WITNESSED_PATHS, WITNESS_BEGINS, Openings

_LISTINGS: Final = ("os.listdir", "os.scandir")
# These modules list the folders of the import path, to find modules and packages.
_FINDERS: Final = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources", "zipimport")
_WRITING: Final = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_FRAMES: Final = 30
_MAX_VARIABLES: Final = 100


class _Thread(threading.local):
    is_reading_for_backtrail = False


_thread = _Thread()


@contextmanager
def reading_for_backtrail() -> Iterator[None]:
    """What this thread opens in here never reaches the agent."""
    previous, _thread.is_reading_for_backtrail = _thread.is_reading_for_backtrail, True
    try:
        yield
    finally:
        _thread.is_reading_for_backtrail = previous


def _is_finding_modules() -> bool:
    """Whether the import system, and not a module that it is running, asked for this listing."""
    for frame in islice(callers(), _MAX_FRAMES):
        if module_of(frame).startswith(_FINDERS):
            return True
        if party_of(frame) in (Party.USER, Party.LIBRARY):
            break
    return False


def tell_the_kernels_witness_to_begin() -> None:
    with suppress(OSError):
        os.close(os.open(WITNESS_BEGINS, os.O_RDONLY))


class PythonWitness:
    def __init__(self) -> None:
        self.seen = Openings()

    def install(self) -> None:
        """From here on, what is opened counts for both witnesses."""
        tell_the_kernels_witness_to_begin()
        sys.addaudithook(self._hook)
        variables: Any = type(os.environ)
        variables.__getitem__ = self._reading_a_variable(variables.__getitem__)

    def so_far(self) -> Openings:
        """A copy, since the agent's threads may still be opening files."""
        seen = self.seen
        return Openings(
            for_the_agent=seen.for_the_agent.copy(),
            for_backtrail=seen.for_backtrail.copy(),
            accounted_for=seen.accounted_for.copy(),
            variables=seen.variables.copy(),
            own_folders=seen.own_folders,
            ports=seen.ports.copy(),
            prefixes=[sys.prefix, sys.base_prefix],
            is_whole=seen.is_whole,
        )

    def read_from_today(self, path: str) -> None:
        """The agent got this file's present content or status."""
        if _thread.is_reading_for_backtrail:
            return
        if path in self.seen.for_the_agent or len(self.seen.for_the_agent) < MAX_WITNESSED_PATHS:
            self.seen.for_the_agent.add(path)
        else:
            self.seen.is_whole = False

    def _hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" and event not in _LISTINGS:
            return
        given = "." if arguments[0] is None else arguments[0]
        if event == "open" and (isinstance(given, int) or arguments[2] & _WRITING):
            return
        with suppress(OSError, TypeError, ValueError):  # the call itself is about to raise
            named = posix.readlink(f"/proc/self/fd/{given}") if isinstance(given, int) else os.fsdecode(given)
            path = os.path.abspath(named)
            is_harmless = _is_finding_modules() if event in _LISTINGS else os.path.isdir(path)
            if _thread.is_reading_for_backtrail or is_harmless:
                self.seen.for_backtrail[path] = self.seen.for_backtrail.get(path, 0) + 1
            elif event in _LISTINGS or os.path.isabs(named) or arguments[1] is not None or os.path.lexists(path):
                # A bare name that `os.open` was given, and that is not here, is within some open folder.
                self.read_from_today(path)

    def _reading_a_variable(self, read: Function) -> Function:
        def noted(variables: Any, name: Any) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name in ("get", "getenv", "__contains__") and _is_standard(frame):
                frame = frame.f_back
            is_new = isinstance(name, str) and len(self.seen.variables) < _MAX_VARIABLES
            if is_new and party_of(frame) is Party.USER:
                self.seen.variables.add(name)
            return read(variables, name)

        return noted


def _is_standard(frame: Any) -> bool:
    return party_of(frame) is Party.PLUMBING
