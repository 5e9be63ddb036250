"""Finds this process's recorder, and sees it through forks and exit."""

import atexit
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from backtrail.common.interruptions import pass_on_interruption
from backtrail.errors import BacktrailError
from backtrail.producers.hooking.guard import callback, contained
from backtrail.producers.port.gateway import Scope
from backtrail.producers.port.handoff import Token
from backtrail.producers.port.scope import current_replay, entered, process
from backtrail.producers.recording.process_recorder import Recorder
from backtrail.settings import load_settings

log = logging.getLogger("backtrail")


class _Registry:
    """One recorder for each set of BACKTRAIL_* variables that the process has had."""

    def __init__(self) -> None:
        self.recorders: dict[frozenset[tuple[str, str]], Recorder | None] = {}
        self.mutex = threading.RLock()
        self.latest: tuple[int, Recorder | None] = (-1, None)


_registry = _Registry()


def get_recorder() -> Recorder | None:
    """None if recording is off, or cannot be set up; then the reason has been logged, and the agent runs unrecorded."""
    seen, recorder = _registry.latest
    if seen == process.environment_changes:
        return recorder
    with _registry.mutex, entered(None):
        seen = process.environment_changes
        variables = frozenset(item for item in list(os.environ.items()) if item[0].startswith("BACKTRAIL_"))
        if variables not in _registry.recorders:
            _registry.recorders[variables] = _new_recorder()
        _registry.latest = (seen, _registry.recorders[variables])
        return _registry.latest[1]


def _new_recorder() -> Recorder | None:
    try:
        settings = load_settings()
        return Recorder(settings) if settings.enabled else None
    except (BacktrailError, OSError) as error:
        log.error("nothing is being recorded: %s", error)
        return None


@contextmanager
def resumed(token: str | None) -> Iterator[None]:
    """Open the writer that a hand-off token declares, for the length of a block."""
    recording = None
    if token and not current_replay():
        try:
            carried = Token.decode(token)
            recorder = get_recorder()
            recording = recorder.recording(carried.key, carried.tier, carried.writer) if recorder else None
        except Exception as error:
            pass_on_interruption(error)
            log.error("this work is not recorded: %s", error if isinstance(error, BacktrailError) else type(error))
    if recording is None:
        yield
        return
    try:
        with entered(Scope(recording, carried.parent, carried.branch, lease=carried.lease)):
            yield
    finally:
        recording.close()


def flush(timeout_s: float | None = None) -> bool:
    """Wait, at most `timeout_s`, until Kafka has all that was recorded. Call it before a serverless handler returns.

    False means that some events are still only in the spool, or could not even be written there. Without Kafka there is nothing to wait for.
    """
    recorders = [recorder for recorder in list(_registry.recorders.values()) if recorder]
    return all([r.flush(r.settings.flush_s if timeout_s is None else timeout_s) for r in recorders])  # noqa: C419


def ship_on_sigterm() -> None:
    """By default that signal ends a process with no exit handlers, and a container's disk goes with it.

    A program that has a handler of its own ends by itself, and is left alone.
    """
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _terminated)


def _terminated(number: int, _: object) -> None:
    """A program's later handler may call this one, as the one before it. Then it has not asked to be ended."""
    is_ours = signal.getsignal(number) is _terminated
    if is_ours:
        signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
    with entered(None), contained("the end of the process"):
        for recorder in filter(None, list(_registry.recorders.values())):
            recorder.leave(for_certain=False)
    if is_ours:
        signal.raise_signal(number)
        ship_on_sigterm()  # a container's first process is not ended by it


@callback("a fork")
def _after_fork() -> None:
    _registry.mutex = threading.RLock()
    for recorder in _registry.recorders.values():
        if recorder:
            recorder.after_fork()


@callback("the end of the process")
def _at_exit() -> None:
    for recorder in list(_registry.recorders.values()):
        if recorder:
            recorder.leave()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
