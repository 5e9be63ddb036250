"""Keeps a whole program's forked and spawned workers in its run, and ends the recording before an abrupt exit."""

import os
import signal
from functools import partial
from typing import Any, Final

from backtrail.producers.hooking.patching import Function, replace, replace_builtin
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import Lane, ToolCall
from backtrail.producers.port.scope import adopt_lane, current, current_lane, default_scope, outside_run, process
from backtrail.producers.recording.command import join_as_a_worker
from backtrail.schemas.bodies import NEEDS_WORKERS

_ENDING_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def _ask_for_workers() -> None:
    """A replay's sandbox lets it fork, and share memory, only if the original did."""
    if (scope := default_scope()) and not scope.gateway.replay and not scope.gateway.memo.counts[NEEDS_WORKERS]:
        scope.gateway.memo.counts[NEEDS_WORKERS] += 1
        cross(scope, ToolCall(NEEDS_WORKERS, {}, role="program", incidental=True), lambda: None)


def _forking(fork: Function) -> Function:
    def captured() -> Any:
        scope, run = current(), default_scope()
        if run is None or (scope and scope.parent):
            return fork()
        _ask_for_workers()
        lane = current_lane(scope).child("fork") if scope else None
        run.gateway.memo.catch_up()
        if pid := fork():
            return pid
        run.gateway.memo.at_end.clear()  # the parent notes those
        if lane:
            adopt_lane(Lane(lane.gateway, lane.name))
        process.before_the_end[:] = [run.gateway.memo.end]
        if run.gateway.replay:
            run.gateway.replay.become_a_worker()
        return 0

    return captured


def _exiting(leave: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> Any:
        process.end()
        return leave(*args, **kwargs)

    return captured


def _signalling(send: Function) -> Function:
    """Servers handle a signal by shutting down, and then send it to themselves again to die of it."""

    def captured(*args: Any) -> Any:
        is_to_itself = len(args) == 1 or args[:1] == (os.getpid(),)
        if is_to_itself and args[-1] in _ENDING_SIGNALS and signal.getsignal(args[-1]) is signal.SIG_DFL:
            process.end()
        return send(*args)

    return captured


class _Joining:
    """Travels with a process that is spawned. Unpickling it, in the new process, joins the run."""

    def __init__(self, token: str, lane: str) -> None:
        self._arguments = (token, lane, process.began_ns)

    def __reduce__(self) -> tuple[Any, ...]:
        return join_as_a_worker, self._arguments


def _starting(start: Function) -> Function:
    def captured(self: Any) -> Any:
        scope = current()
        if not (scope and scope.parent):
            _ask_for_workers()
        method = getattr(self, "_start_method", None) or _default_start_method()
        if method == "fork" or ((run := default_scope()) and run.gateway.replay):
            return start(self)
        token = scope.gateway.hand_off(scope, declared=False) if scope else ""
        vars(self)["_backtrail"] = _Joining(token, current_lane(scope).child("fork").name if scope else "")
        try:
            return outside_run(start, self)
        finally:
            del vars(self)["_backtrail"]

    return captured


def _default_start_method() -> str:
    """Asking in the usual way would fix the method, which the program may yet want to set."""
    import multiprocessing

    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def _sharing(make: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> Any:
        _ask_for_workers()
        return make(*args, **kwargs)

    return captured


def _if_the_process_is_the_agent(patch: Function, module: Any) -> None:
    if process.is_the_agent:
        patch(module)


def _patch_os(module: Any) -> None:
    replace_builtin(module, "fork", _forking)
    replace_builtin(module, "_exit", _exiting)
    replace_builtin(module, "kill", _signalling)
    replace_builtin(signal, "raise_signal", _signalling)


_PATCHES: Final[dict[str, Function]] = {
    "os": _patch_os,
    "multiprocessing.process": lambda module: replace(module.BaseProcess, "start")(_starting),
    "multiprocessing.synchronize": lambda module: replace(module.SemLock, "__init__")(_sharing),
}

INTEGRATION: Final = Integration(
    name="workers",
    versions="the standard library",
    patches={name: partial(_if_the_process_is_the_agent, patch) for name, patch in _PATCHES.items()},
)
