"""Passes the signals that `record` is sent on to its program, once each, and notes them."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final, Self

_PASSED_ON: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MAX_NOTED: Final = 16
_SENTINEL_S: Final = 0.1
_CLOSING_S: Final = 3.0
# Tells a program that SIGTERM is about to end it. A handler for SIGTERM itself would be one that the program could see.
_WARNING: Final[int | None] = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None


def heed_the_warning(end: Callable[[], None]) -> None:
    """In the program: end the recording, and then die as it would have."""

    def warned(*_: object) -> None:
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            end()
        os.kill(os.getpid(), signal.SIGTERM)

    if _WARNING:
        signal.signal(_WARNING, warned)


def _handled_by(pid: int) -> set[int]:
    """The signals that a process catches or ignores. Empty where the system does not say."""
    with suppress(OSError):
        masks = [
            int(mask, 16) for mask in re.findall(r"Sig(?:Cgt|Ign):\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        ]
        return {number for number in range(1, signal.NSIG) if any(mask >> number - 1 & 1 for mask in masks)}
    return set()


class Forwarder:
    """A terminal, and some supervisors, signal the whole process group. A second process in it shows when they did."""

    def __init__(self, program: subprocess.Popen[bytes]) -> None:
        self.noted: list[dict[str, int]] = []
        self._program = program
        self._sentinel: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._post_a_sentinel()
        for number in (number for number in _PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN):
            signal.signal(number, self._signalled)
        return self

    def __exit__(self, *_: object) -> None:
        sentinel, self._sentinel = self._sentinel, None
        if sentinel:
            sentinel.communicate()

    def _post_a_sentinel(self) -> None:
        with suppress(OSError):
            self._sentinel = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)

    def _was_for_the_group(self, number: int) -> bool:
        if self._sentinel is None:
            return number == signal.SIGINT  # which most often comes from the terminal
        with suppress(subprocess.TimeoutExpired):
            self._sentinel.wait(_SENTINEL_S)
            self.__exit__()
            self._post_a_sentinel()
            return True
        return False

    def _signalled(self, number: int, _: object) -> None:
        if len(self.noted) < _MAX_NOTED:
            self.noted.append({"number": number, "time_us": time.time_ns() // 1000})
        if self._program.returncode is not None or self._was_for_the_group(number):
            return
        handled = _handled_by(self._program.pid)
        if _WARNING and number == signal.SIGTERM and number not in handled and _WARNING in handled:
            self._program.send_signal(_WARNING)
            deadline_s = time.monotonic() + _CLOSING_S  # native code may keep it from heeding that
            while time.monotonic() < deadline_s and not self._has_ended():
                time.sleep(_SENTINEL_S / 10)
        self._program.send_signal(number)

    def _has_ended(self) -> bool:
        """Without reaping it, which the `wait` that this handler has interrupted is to do."""
        with suppress(ChildProcessError):
            return os.waitid(os.P_PID, self._program.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        return True
