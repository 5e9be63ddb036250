"""Follows a program's end, and the signals that it is sent, by its process id.

In a replay the id is the recorded one, and stands for no process. These hooks answer for it.
"""

import errno
import os
import signal
from contextlib import suppress
from typing import Any, Final, cast

from cachetools import LRUCache

from backtrail.producers.capture.transcript import Transcript
from backtrail.producers.capture.uncaptured import notice
from backtrail.producers.hooking.guard import hooks_caller, raise_to_agent
from backtrail.producers.hooking.patching import Function, replace, replace_builtin
from backtrail.producers.port.boundary import outermost_scope
from backtrail.producers.port.channel import Channel, PlayedChannel
from backtrail.producers.port.origins import is_users_frame
from backtrail.producers.port.scope import entered

_MAX_PROGRAMS: Final = 4096
_running: LRUCache[int, Channel] = LRUCache(_MAX_PROGRAMS)
_reaped: LRUCache[int, bool] = LRUCache(_MAX_PROGRAMS)  # in a replay


def follow(pid: int, channel: Channel) -> None:
    _running[pid] = channel
    _reaped.pop(pid, None)


def _played(pid: Any) -> PlayedChannel | None:
    channel = _running.get(abs(pid)) if type(pid) is int else None
    return None if channel is None or isinstance(channel, Transcript) else cast(PlayedChannel, channel)


def _exited(pid: int, status: int, *, was_polled: bool = False) -> None:
    if isinstance(channel := _running.get(pid), Transcript) and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
        _running.pop(pid, None)
        channel.exited(status, was_polled=was_polled)


def _waiting(real: Function) -> Function:
    def captured(pid: Any, options: Any, /) -> Any:
        if (played := _played(pid)) is None:
            _exited(*(ended := real(pid, options)))
            return ended
        if pid in _reaped:
            raise_to_agent(ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD)))
        if (status := played.exit_status(waits=not options & os.WNOHANG)) is None:
            return 0, 0
        _reaped[pid] = True
        return pid, status

    return captured


def _waiting_for_an_id(real: Function) -> Function:
    """asyncio waits so, without reaping, where it has no descriptor for a process."""

    def captured(kind: Any, pid: Any, options: Any, /) -> Any:
        if kind != os.P_PID or (played := _played(pid)) is None:
            return real(kind, pid, options)
        if (status := played.exit_status(waits=not options & os.WNOHANG)) is None:
            return None
        how, code = (
            (os.CLD_EXITED, os.WEXITSTATUS(status)) if os.WIFEXITED(status) else (os.CLD_KILLED, os.WTERMSIG(status))
        )
        return os.waitid_result((pid, os.getuid(), signal.SIGCHLD, code, how))

    return captured


def _is_this_process_or_its_child(pid: Any) -> bool:
    """Or the group of either."""
    if type(pid) is not int or abs(pid) in (0, os.getpid()):
        return True
    with entered(None), suppress(OSError, ValueError), open(f"/proc/{abs(pid)}/stat", "rb") as status:
        return int(status.read().rpartition(b")")[2].split()[1]) == os.getpid()
    return True  # there is no such process, so nothing is sent; or this platform does not say


def _signalling(real: Function) -> Function:
    def captured(pid: Any, number: Any, /) -> Any:
        channel, played = _running.get(abs(pid)) if type(pid) is int else None, _played(pid)
        if played and abs(pid) in _reaped:
            raise_to_agent(ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)))
        if channel and number:
            channel.signal(number)
        elif number and outermost_scope() and is_users_frame(hooks_caller()) and not _is_this_process_or_its_child(pid):
            notice("a signal to another process")
        return None if played else real(pid, number)

    return captured


def _naming_its_group(real: Function) -> Function:
    def captured(pid: Any) -> Any:
        if _played(pid) and pid in _reaped:
            raise_to_agent(ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)))
        return pid if _played(pid) else real(pid)

    return captured


def _opening_its_descriptor(real: Function) -> Function:
    """An event loop polls this, and it becomes readable when the program ends."""

    def captured(pid: Any, *args: Any, **kwargs: Any) -> Any:
        if (played := _played(pid)) is None:
            return real(pid, *args, **kwargs)
        polled, closed_at_exit = os.pipe()
        played.close_at_exit(closed_at_exit)
        return polled

    return captured


def patch_processes(_: Any) -> None:
    replace_builtin(os, "waitpid", _waiting)
    for name in ("kill", "killpg"):
        replace_builtin(os, name, _signalling)
    for name in ("getpgid", "getsid"):
        replace_builtin(os, name, _naming_its_group)
    if hasattr(os, "waitid"):
        replace_builtin(os, "waitid", _waiting_for_an_id)
    if hasattr(os, "pidfd_open"):
        replace_builtin(os, "pidfd_open", _opening_its_descriptor)


def patch_polling(popen: Any) -> None:
    """`Popen` polls through a reference to `waitpid` that it took when it was imported."""

    @replace(popen, "_internal_poll")
    def _(poll: Function) -> Function:
        def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.returncode is not None or self.pid not in _running:
                return poll(self, *args, **kwargs)
            if played := _played(self.pid):
                if (status := played.exit_status(waits=False, polls=True)) is not None:
                    if not (args or kwargs):  # else `subprocess` is tidying up
                        played.note_found_ended()
                    _reaped[self.pid] = True
                    self._handle_exitstatus(status)
                return self.returncode
            channel, code = _running.get(self.pid), poll(self, *args, **kwargs)
            if code is not None:
                _exited(self.pid, code << 8 if 0 <= code < 256 else -code % signal.NSIG, was_polled=True)
            elif isinstance(channel, Transcript):
                channel.polls += 1
            return code

        return captured
