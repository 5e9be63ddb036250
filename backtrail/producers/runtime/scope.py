"""Which run the current code belongs to."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from backtrail.producers.runtime.gateway import Lane, Scope


class _ThreadState(threading.local):
    lane: Lane | None = None


class _Process:
    replay: Scope | None = None  # in a replay's process, code in no run still goes through the gateway
    trace_context: Callable[[], tuple[str, str]] | None = None  # gives the ids of a tracer's current trace and span


process = _Process()
thread = _ThreadState()
task_lanes: "WeakKeyDictionary[asyncio.Task[Any], Lane]" = WeakKeyDictionary()
CURRENT: ContextVar[Scope | None] = ContextVar("backtrail")


def current() -> Scope | None:
    scope = CURRENT.get(process.replay)
    return scope if scope is None or scope.lingers or not scope.gateway.closed else None


def adopt_lane(lane: Lane) -> None:
    """Make this the lane of the running task, or else of this thread."""
    if task := _current_task():
        task_lanes[task] = lane
    else:
        thread.lane = lane


def _current_task() -> "asyncio.Task[Any] | None":
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def current_lane(scope: Scope) -> Lane:
    task = _current_task()
    lane = (task_lanes.get(task) if task else None) or thread.lane
    if lane and lane.gateway is scope.gateway:
        return lane
    root = scope.gateway.root
    return root if root.thread_id == threading.get_ident() else Lane(scope.gateway, "pool")


@contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    """Sets the old value back instead of resetting a token, which fails if a block ends in another context."""
    previous = CURRENT.get(process.replay)
    CURRENT.set(scope)
    try:
        yield
    finally:
        CURRENT.set(previous)
