"""The one port through which a run meets the world. A recording implements it, and so does a replay.

Opening a call gives either a `Live` (make the call, and say how it ended) or a `Served` (take the recorded answer).
"""

import threading
import zlib
from abc import ABC, abstractmethod
from asyncio import CancelledError
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeVar

from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.release.manifest import Release
from backtrail.schemas.bodies import ABANDONED, CANCELLED, RAISED, Body, Outcome
from backtrail.schemas.events import Link
from backtrail.schemas.keys import StreamKey

T = TypeVar("T")
Headers = Sequence[tuple[str, str]]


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


class RunOptions(NamedTuple):
    name: str
    entry: str
    file: str
    release: str | Release | None = None
    tenant: str | None = None
    tier: int | None = None
    subjects: Sequence[str] = ()


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    role: str = "tool"
    version: str = ""
    effect: bool = False
    call_id: str = ""
    operation_id: str | None = None  # None: make one up
    idempotency_key: str = ""
    source: str = ""
    snapshot: str = ""
    freshness: str = "live"
    authority: str = ""
    scope: str = ""
    is_method: bool = False


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: Headers  # names in lower case
    body: bytes | None  # None: it could not be read without disturbing the call


class HttpReply(NamedTuple):
    status: int  # 0 if the call failed before any response
    reason: str
    headers: Headers
    chunks: Sequence[bytes]


class Live(ABC):
    event = ""  # the id of the event that ended the call
    precondition = postcondition = ""
    awaited = False  # a plain function returned a coroutine
    inner: Scope | None = None  # the scope in which to make the call
    double: Callable[..., Any] | None = None  # what a replay runs in place of the tool

    @abstractmethod
    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        """`items` is what a generator yielded. Only the first ending counts."""

    def fail(self, error: BaseException) -> None:
        self.end(ending_of(error), error)


class LiveHttp(Live):
    @abstractmethod
    def respond(self, status: int, reason: str, headers: Headers, *, decoded: bool = False) -> None:
        """The response has begun. With `decoded`, its chunks come with their Content-Encoding already undone."""

    @abstractmethod
    def receive(self, chunk: bytes) -> None:
        """The caller has read this much more of the body."""


class Served(ABC):
    event = ""
    ending: str
    awaited = False

    @abstractmethod
    def wait(self) -> None:
        """Block until it is this call's turn to end."""

    @abstractmethod
    async def turn(self) -> None:
        """As `wait`, in an event loop."""

    @abstractmethod
    def skip_turn(self) -> None:
        """The caller has closed the response, so later calls need not wait for this one."""

    @abstractmethod
    def result(self) -> Any:
        """Return or raise what the original did."""

    @abstractmethod
    def items(self) -> Sequence[Any]:
        """What a generator yielded."""

    @abstractmethod
    def reply(self) -> HttpReply:
        """An HTTP response, as far as the original read it."""


class Note(NamedTuple):
    """An event that describes the run, and stands for no call."""

    body: Body
    values: Mapping[str, Any] = {}
    links: Sequence[Link] = ()
    tier: int = 1


class Gateway(Protocol):
    """Thread-safe. A recording's methods never raise into the agent. A replay's raise `ReplayStopped` on a miss."""

    key: StreamKey
    root: Lane  # the thread or task in which the run began
    closed: bool
    replaying: bool
    candidates: dict[str, str]  # the event of each candidate, by its SHA-256

    @property
    def redactor(self) -> Redactor: ...

    def call(self, scope: Scope, call: ToolCall) -> Live | Served:
        """Open a tool call. In strict mode, raises RecordingError if a side effect's intent cannot be written."""

    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp | Served:
        """Open one HTTP exchange. Each retry and each redirect is one."""

    def ambient(self, scope: Scope, name: str, read: Callable[[], T]) -> T:
        """The value of a clock or a random source: what `read` gives now, or what it gave in the original."""

    def note(self, scope: Scope, note: Note) -> str:
        """Returns the id of the event, or "" if it was lost."""

    def conclude(self, outcome: Outcome, links: Sequence[Link]) -> None:
        """Set what the run's outcome will claim. The last such call counts."""

    def work_ending(self, lane: Lane) -> None:
        """A thread's work is about to finish. A replay holds it here until its turn."""

    def work_done(self, lane: Lane) -> None:
        """A thread or task that made calls has finished."""

    def uncaptured(self, what: str) -> None:
        """The run used something that no boundary captures."""

    def hand_off(self, scope: Scope, *, declared: bool = True) -> str:
        """A token for another process. The run is not sealed until a `declared` receiver has closed."""

    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        """An agent was called within the run. Returns a function to call with its ending and its outcome."""


def ending_of(error: BaseException) -> str:
    if isinstance(error, GeneratorExit):
        return ABANDONED
    return CANCELLED if isinstance(error, CancelledError) else RAISED
