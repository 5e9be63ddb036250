"""Carries a run into threads, pools and tasks, and gives each piece of work a lane."""

import itertools
import sys
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import FunctionType
from typing import Any, Final
from weakref import WeakKeyDictionary

from backtrail.producers.capture.file_askers import pool_thread, reader
from backtrail.producers.capture.uncaptured import use_uncaptured
from backtrail.producers.hooking.guard import contained, hooks_caller
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.gateway import Lane, Scope
from backtrail.producers.port.origins import Party, is_users_frame, origin
from backtrail.producers.port.scope import (
    current,
    current_replay,
    default_scope,
    entered,
    lane_ended,
    lane_for,
    outside_run,
    process,
    task_lanes,
    thread,
)
from backtrail.producers.recording.installation import prepare
from backtrail.producers.recording.lifecycle import resumed
from backtrail.producers.values.encoding import encode_value

_FINISHING_WAIT_S: Final = 5
_MAX_NAMING_NODES: Final = 1000
_completions = itertools.count()
_completion_of: "WeakKeyDictionary[Future[Any], list[int]]" = WeakKeyDictionary()


def _run_in(scope: Scope | None, lane: Lane | None, work: Function, /, *args: Any, **kwargs: Any) -> Any:
    previous, thread.lane = thread.lane, lane
    try:
        with entered(scope and scope._replace(lane=None)):
            return work(*args, **kwargs)
    finally:
        thread.lane = previous


def _start_thread(start: Function) -> Function:
    def carried_start(self: threading.Thread) -> Any:
        if scope := current():
            run = self.run
            is_a_librarys = not is_users_frame(hooks_caller())
            if is_a_librarys and not process.is_the_agent and (self.daemon or origin().is_housekeeping):
                # A library's own exporter or pool, which only happens to start during this run.
                vars(self)["run"] = partial(_run_in, None, None, run)
            else:
                lane = lane_for(scope, getattr(self, "_target", None) or run)
                vars(self)["run"] = partial(_run_thread, scope._replace(lingers=not self.daemon), lane, run)
        elif process.is_the_agent and not current_replay():  # its empty context would put it back into the run
            vars(self)["run"] = partial(_run_in, None, None, self.run)
        return start(self)

    return carried_start


def _run_thread(scope: Scope, lane: Lane, run: Callable[[], None]) -> None:
    try:
        _run_in(scope, lane, run)
    finally:
        with contained("the end of a thread or task", scope.gateway):
            scope.gateway.work_ending(lane)
        lane_ended(lane)


def _interpreter_pool() -> Any:
    return getattr(sys.modules.get("concurrent.futures.interpreter"), "InterpreterPoolExecutor", ())


def _submit(submit: Function) -> Function:
    def carried_submit(self: ThreadPoolExecutor, work: Function, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := current()) is None:
            return submit(self, work, *args, **kwargs)
        if isinstance(self, _interpreter_pool()):  # only plain data and importable functions can cross to its workers
            use_uncaptured("work in another interpreter")
            return outside_run(submit, self, work, *args, **kwargs)
        lane, finishing = lane_for(scope, work), scope.gateway.root.finishing
        holding: list[bool] = []
        completion: list[int] = []

        submitter = (process.is_the_agent and reader()) or Party.USER

        def run() -> Any:
            pool_thread.works_for = submitter
            try:
                return _run_in(scope, lane, work, *args, **kwargs)
            finally:
                with contained("the end of a thread or task", scope.gateway):
                    scope.gateway.work_ending(lane)
                # Held until the future is done, so that futures complete in the order in which that is recorded.
                if lane.last_call and finishing.acquire(timeout=_FINISHING_WAIT_S):
                    holding.append(True)
                completion.append(next(_completions))

        def done(_: Future[Any]) -> None:
            lane_ended(lane)
            if holding:
                finishing.release()

        with entered(None):  # a worker that this submission starts must keep nothing of the run
            future = submit(self, run)
        _completion_of[future] = completion
        future.add_done_callback(done)
        return future

    return carried_submit


def _create_task(create_task: Function) -> Function:
    def laned_create_task(self: Any, coro: Any, **options: Any) -> Any:
        if (scope := current()) is None:
            return create_task(self, coro, **options)
        lane = lane_for(scope, coro)
        task = create_task(self, coro, **options)
        task_lanes[task] = lane
        task.add_done_callback(partial(lane_ended, lane))
        return task

    return laned_create_task


def _patch_threads(module: Any) -> None:
    """A program may wait for every thread that it can see, and Backtrail's own never end."""

    def without_ours(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return [thread for thread in real(*args, **kwargs) if not thread.name.startswith("backtrail-")]

    def counted(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real(*args, **kwargs)
        return len(module.enumerate())

    replace(module.Thread, "start")(_start_thread)
    if type(module.enumerate) is type(module.active_count) is FunctionType:
        intercept(module.enumerate, without_ours)
        intercept(module.active_count, counted)


def _patch_thread_executor(module: Any) -> None:
    replace(module.ThreadPoolExecutor, "submit")(_submit)


def _patch_as_completed(module: Any) -> None:
    """Futures that are done before `as_completed` first looks come in the order of their addresses in memory.

    No replay could repeat that. Within a run they come in the order in which they finished, as the others do.
    """

    @replace(module, "_yield_finished_futures")
    def _(yield_finished: Function) -> Function:
        def in_order(futures: list[Future[Any]], *args: Any, **kwargs: Any) -> Any:
            if current():
                futures.sort(key=lambda future: _completion_of.get(future, []), reverse=True)  # it pops from the end
            return yield_finished(futures, *args, **kwargs)

        return in_order


def _patch_asyncio(module: Any) -> None:
    replace(module.BaseEventLoop, "create_task")(_create_task)


def _patch_uvloop(uvloop: Any) -> None:
    replace(uvloop.Loop, "create_task")(_create_task)


def _resumed(token: str, lane: str, work: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`lane` is empty unless the whole process is the agent. Then a job's lane is named by its arguments too."""
    with contained("work in another process"):
        prepare()  # a spawned worker arrives here with no hook in place
    with entered(default_scope()) if current_replay() else resumed(token):
        if not (lane and (scope := current())):
            return work(*args, **kwargs)
        given = encode_value(args, max_nodes=_MAX_NAMING_NODES).data
        return _run_in(scope, Lane(scope.gateway, f"{zlib.crc32(lane.encode() + given):08x}"), work, *args, **kwargs)


def _lane_of_a_job(scope: Scope, work: Function) -> str:
    return lane_for(scope, work).name if process.is_the_agent else ""


def _patch_process_executor(module: Any) -> None:
    @replace(module.ProcessPoolExecutor, "submit")
    def _(submit: Function) -> Function:
        def carried_submit(self: Any, work: Function, /, *args: Any, **kwargs: Any) -> Any:
            if (scope := current()) is None or (scope.gateway.replay and not process.is_the_agent):
                return submit(self, work, *args, **kwargs)
            token, lane = scope.gateway.hand_off(scope), _lane_of_a_job(scope, work)

            def close_unless_run(future: Future[Any] | None) -> None:
                if future is None or future.cancelled():
                    with contained("work in another process", scope.gateway):
                        _resumed(token, "", bool)

            try:
                with entered(None):
                    future = submit(self, _resumed, token, lane, work, *args, **kwargs)
            except BaseException:
                close_unless_run(None)
                raise
            future.add_done_callback(close_unless_run)
            return future

        return carried_submit


def _patch_pool(module: Any) -> None:
    @replace(module.Pool, "__init__")
    def _(init: Function) -> Function:
        def clean_init(self: Any, *args: Any, **kwargs: Any) -> None:
            with entered(None):  # its workers must keep nothing of the run
                init(self, *args, **kwargs)

        return clean_init

    def carrying(method: Function) -> Function:
        def carried(self: Any, func: Function, *args: Any, **kwargs: Any) -> Any:
            if scope := current():
                if isinstance(self, module.ThreadPool):
                    func = partial(_run_in, scope, None, func)
                else:  # the function may run any number of times, so its writers cannot be declared
                    func = partial(
                        _resumed, scope.gateway.hand_off(scope, declared=False), _lane_of_a_job(scope, func), func
                    )
            return method(self, func, *args, **kwargs)

        return carried

    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        replace(module.Pool, name)(carrying)


INTEGRATION: Final = Integration(
    name="concurrency",
    versions="the standard library, and any uvloop",
    is_in_version_1=True,
    patches={
        "threading": _patch_threads,
        "concurrent.futures.thread": _patch_thread_executor,
        "concurrent.futures._base": _patch_as_completed,
        "asyncio": _patch_asyncio,
        "uvloop": _patch_uvloop,
        "concurrent.futures.process": _patch_process_executor,
        "multiprocessing.pool": _patch_pool,
    },
)
