"""Which run the current code belongs to."""

import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from backtrail.producers.hooking.guard import Failures, Run, contained
from backtrail.producers.port.gateway import Gateway, Lane, Replaying, Scope, ToolCall

if TYPE_CHECKING:
    import asyncio


class _ThreadState(threading.local):
    lane: Lane | None = None


class _Process:
    def __init__(self) -> None:
        self.integrations: set[str] = set()  # those whose patches are in place
        self.replays_an_older_run = (
            False  # one without the mark `CAPTURE_V2`, whose calls must be captured as they were
        )
        # Under `record` the whole process is one run, so what its libraries read and start is the agent's too.
        self.is_the_agent = False
        self.began_ns = 0  # that run, by the clock that files' times come from
        self.sources_read: dict[str, str] = {}  # the paths of Python files that were read as data, by their hashes
        self.sources_run: dict[str, str] = {}  # the hashes of those that were then run, by their paths
        self.as_the_program_begins: list[Callable[[Scope], None]] = []  # each is given the whole program's run
        self.before_the_end: list[Callable[[], None]] = []  # for an end that runs no exit handlers
        self.unsupported: dict[str, str] = {}  # by the module that a patch did not fit, the versions that it does
        self.release_files: Sequence[str] = ()  # patterns, from the setting
        self.event_loop: Callable[[], str] = str  # names the running loop, if it is of another library than asyncio
        self.trace_context: Callable[[], tuple[str, str]] | None = None  # gives a tracer's current trace and span id
        # Each function gives calls that were made before a run began, with the answers that the run may rely on.
        self.calls_before_the_run: list[Callable[[], Iterable[tuple[ToolCall, Any]]]] = []
        self.before_import: dict[str, Callable[[], None]] = {}  # by a module's name, what to do just before it loads
        # By what is not captured while another library patches it, the number of the last run that this affects.
        self.left_to_others: dict[str, float] = {}
        # By the name of a hook that failed outside any run, the number of the last run then open, and the error's class.
        self.failed_hooks: dict[str, tuple[int, type[Exception]]] = {}
        self.run_numbers = count()
        # Counted by the audit hook, so that the recorder need not scan the environment on each call.
        self.environment_changes = 0

    def begin(self, run: Scope) -> None:
        for prepare in self.as_the_program_begins:
            prepare(run)

    def end(self) -> None:
        """The process is about to end without running its exit handlers."""
        while self.before_the_end:
            with contained("the end of the process"):
                self.before_the_end.pop(0)()


process = _Process()
thread = _ThreadState()
task_lanes: "WeakKeyDictionary[asyncio.Task[Any], Lane]" = WeakKeyDictionary()
CURRENT: ContextVar[Scope | None] = ContextVar("backtrail")


_default: Scope | None = None


def make_default(scope: Scope | None) -> None:
    """Give this scope to all code whose context names none, such as a thread that native code started.

    A replay does this, because such code would otherwise run live, and so does the recording of a whole program.
    A `ContextVar`'s own default cannot be changed.
    """
    global _default
    _default = scope


def default_scope() -> Scope | None:
    return _default


def context_scope() -> Scope | None:
    """As `current`, even if the run has ended. It is the cheapest test of whether a hook has anything to do."""
    return CURRENT.get(_default)


def named_scope() -> Scope | None:
    """As `context_scope`, but code whose context names no run belongs to one only if the whole process does."""
    return CURRENT.get(_default if process.is_the_agent else None)


def current_replay() -> Replaying | None:
    """The replay that this code runs in, if any. It is found even inside `outside_run`, where nothing may go live."""
    scope = CURRENT.get(None) or _default
    return scope.gateway.replay if scope else None


def current() -> Scope | None:
    scope = CURRENT.get(_default)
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


class entered:
    """Sets the old value back instead of resetting a token, which fails if a block ends in another context."""

    __slots__ = ("_previous", "_scope")

    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._previous = CURRENT.get(_default)
        try:
            CURRENT.set(self._scope)
        except BaseException:  # a signal's handler raised, so `__exit__` will not be called
            CURRENT.set(self._previous)
            raise

    def __exit__(self, *_: object) -> None:
        CURRENT.set(self._previous)


def outside_run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function outside the run, because all that it does is part of a call that is recorded already."""
    with entered(None):
        return function(*args, **kwargs)


async def outside_run_async(function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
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
        with contained("the end of a thread or task", lane.gateway):
            lane.gateway.work_done(lane)


def _replays_gateway() -> Gateway | None:
    scope = CURRENT.get(None) or _default
    return scope.gateway if scope and scope.gateway.replay else None


class _EveryOpenRun:
    """A hook can work for a run from outside it, as when an event loop reads a response. So each open run gets the gap."""

    def hook_failed(self, hook: str, error: Exception) -> None:
        process.failed_hooks[hook] = (next(process.run_numbers), type(error))


def _affected_runs() -> Run:
    scope = current()
    return scope.gateway if scope else _EveryOpenRun()


Failures.replay, Failures.current_run = _replays_gateway, _affected_runs
