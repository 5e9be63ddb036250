"""Which run the current code belongs to."""

import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from backtrail.producers.runtime.gateway import Lane, Replaying, Scope, ToolCall

if TYPE_CHECKING:
    import asyncio


class _ThreadState(threading.local):
    lane: Lane | None = None


class _Process:
    def __init__(self) -> None:
        self.integrations: set[str] = set()  # those whose patches are in place
        self.unsupported: dict[str, str] = {}  # by the module that a patch did not fit, the versions that it does
        self.release_files: Sequence[str] = ()  # patterns, from the setting
        self.event_loop: Callable[[], str] = str  # names the running loop, if it is of another library than asyncio
        self.trace_context: Callable[[], tuple[str, str]] | None = None  # gives a tracer's current trace and span id
        # Each gives calls that were made before a run and whose answers it may rely on, with those answers.
        self.standing_answers: list[Callable[[], Iterable[tuple[ToolCall, Any]]]] = []
        self.replay: Scope | None = None  # in a replay's process, code in no run still goes through the gateway
        self.replaying: Replaying | None = None
        # In a replay's process, the name of each tool that has been declared, and what gives its version.
        self.declared_tools: list[tuple[str, Callable[[], str]]] = []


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
    elif (scope := CURRENT.get(None)) and scope.lane:
        CURRENT.set(scope._replace(lane=lane))
    else:
        thread.lane = lane


def _current_task() -> "asyncio.Task[Any] | None":
    """asyncio is slow to import, and a program that has not imported it has no task."""
    library = sys.modules.get("asyncio")
    loop = library and library._get_running_loop()
    return library.current_task(loop) if library and loop else None


def current_lane(scope: Scope) -> Lane:
    task = _current_task()
    lane = (task_lanes.get(task) if task else None) or scope.lane or thread.lane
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


def beneath(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function outside the run, because all that it does is part of a call that is recorded already."""
    with entered(None):
        return function(*args, **kwargs)


async def beneath_async(function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    with entered(None):
        return await function(*args, **kwargs)


def lane_for(scope: Scope, work: Any) -> Lane:
    """Work inside a call is not replayed, so it must not be counted among the lane's children."""
    lane = current_lane(scope)
    while isinstance(work, partial):
        work = work.func
    return Lane(scope.gateway, lane.name) if scope.parent else lane.child(getattr(work, "__qualname__", ""))


def lane_ended(lane: Lane, _: object = None) -> None:
    if lane.last_call:
        lane.gateway.work_done(lane)
