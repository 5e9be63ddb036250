"""The one port through which a run meets the world. A recording implements it, and so does a replay.

Opening a call gives either a `Live` (make the call, and say how it ended) or a `Served` (take the recorded answer).
"""

from abc import ABC, abstractmethod
from asyncio import CancelledError
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from backtrail.producers.redaction import Redactor
from backtrail.producers.release import Release
from backtrail.producers.scope import Lane, Scope
from backtrail.schemas.bodies import ABANDONED, CANCELLED, RAISED, Body, Outcome
from backtrail.schemas.events import Link
from backtrail.schemas.keys import RunKey

T = TypeVar("T")
Headers = Sequence[tuple[str, str]]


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
    def respond(self, status: int, reason: str, headers: Headers, *, decoded: bool = False) -> None: ...
    @abstractmethod
    def receive(self, chunk: bytes) -> None: ...


class Served(ABC):
    event = ""
    ending: str
    awaited = False

    @abstractmethod
    def wait(self) -> None:
        """Block until it is this call's turn to end."""

    @abstractmethod
    async def turn(self) -> None: ...
    @abstractmethod
    def skip_turn(self) -> None: ...
    @abstractmethod
    def result(self) -> Any:
        """Return or raise what the original did."""

    @abstractmethod
    def items(self) -> Sequence[Any]: ...
    @abstractmethod
    def reply(self) -> HttpReply: ...


class Note(NamedTuple):
    """An event that describes the run, and stands for no call."""

    body: Body
    values: Mapping[str, Any] = {}
    links: Sequence[Link] = ()
    tier: int = 1


class Gateway(Protocol):
    key: RunKey
    root: Lane
    closed: bool
    replaying: bool
    candidates: dict[str, str]  # the event of each candidate, by its SHA-256

    @property
    def redactor(self) -> Redactor: ...
    def call(self, scope: Scope, call: ToolCall) -> Live | Served: ...
    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp | Served: ...
    def ambient(self, scope: Scope, name: str, read: Callable[[], T]) -> T: ...
    def note(self, scope: Scope, note: Note) -> str: ...
    def conclude(self, outcome: Outcome, links: Sequence[Link]) -> None: ...
    def work_done(self, lane: Lane) -> None: ...
    def uncaptured(self, what: str) -> None: ...
    def hand_off(self, scope: Scope, declared: bool = True) -> str: ...
    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        """An agent was called within the run. Returns what to tell its ending and outcome."""


def ending_of(error: BaseException) -> str:
    if isinstance(error, GeneratorExit):
        return ABANDONED
    return CANCELLED if isinstance(error, CancelledError) else RAISED
