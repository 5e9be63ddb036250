"""Which run the current code belongs to."""

import asyncio
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from backtrail.producers.gateway import Gateway


class Lease(NamedTuple):
    """The attempt that is under way."""

    operation_id: str
    attempt_id: str
    worker_id: str
    epoch: int | None
    idempotency_key: str
    event: str


class Scope(NamedTuple):
    gateway: "Gateway"
    parent: str = ""  # the enclosing call; only calls with none are replayed
    branch: str = ""
    depth: int = 0
    lease: Lease | None = None
    lingers: bool = True  # whether work that outlives the run still belongs to it


class Lane:
    """A thread or task, named by the path of its creation, which is the same in a replay as in the original.

    Children are counted for each function apart, so a library's own housekeeping tasks do not shift the user's.
    """

    def __init__(self, gateway: "Gateway", name: str = "") -> None:
        self.gateway, self.name = gateway, name
        self.last_call = ""
        self.finishing = threading.Lock()
        self.thread_id = threading.get_ident()
        self._children: defaultdict[str, Iterator[int]] = defaultdict(count)

    def child(self, function: str) -> "Lane":
        path = f"{self.name}/{function}#{next(self._children[function])}"
        return Lane(self.gateway, f"{zlib.crc32(path.encode('utf-8', 'replace')):08x}")


class _ThreadState(threading.local):
    lane: Lane | None = None


class _Process:
    replay: Scope | None = None  # in a replay's process, code in no run still goes through the gateway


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
