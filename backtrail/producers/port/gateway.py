"""The one port through which a run meets the world. A recording implements it, and so does a replay.

Opening a call gives either a `Live` (make the call, and say how it ended) or a `Served` (take the recorded answer).
"""

import os
import sys
import threading
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Final, NamedTuple, NoReturn, Protocol, TypeVar

from backtrail.producers.hooking.guard import contained, guard_methods
from backtrail.producers.integration import special_endings
from backtrail.producers.port.transactions import Transaction
from backtrail.schemas.bodies import ABANDONED, CANCELLED, RAISED, Body, Outcome
from backtrail.schemas.events import Link
from backtrail.schemas.keys import StreamKey

if TYPE_CHECKING:  # these load pydantic, which a module that only declares tools has no need of
    from backtrail.producers.port.channel import PlayedChannel
    from backtrail.producers.redaction.redactor import Redactor
    from backtrail.producers.release.manifest import Release

T = TypeVar("T")
Headers = Sequence[tuple[str, str]]
NO_VALUE: Final = object()  # the outcome of a block that set none
FILE_CHANGES: Final = ("contents", "move", "remove", "truncate", "link", "mode")
ROUNDED_TIME: Final = "time.time/rounded"  # the name of a library's read of the clock that may become whole seconds
RERUN: Final = "rerun "  # begins a `Scope.parent` that is no event's id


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
    lane: "Lane | None" = None  # of a greenlet or a trio task; threads and asyncio tasks keep theirs elsewhere

    @property
    def is_rerun(self) -> bool:
        """Whether this is inside a tool whose code a replay runs, but whose own calls it still answers."""
        return self.parent.startswith(RERUN)


class Lane:
    """A thread or task, named by the path of its creation, which is the same in a replay as in the original.

    Children are counted for each function apart, so a library's own housekeeping tasks do not shift the user's.
    """

    def __init__(self, gateway: "Gateway", name: str = "") -> None:
        self.gateway, self.name = gateway, name
        self.last_call = ""
        self.shared_reads: Any = None  # see `capture/shared_reads.py`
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
    release: "str | Release | None" = None
    tenant: str | None = None
    tier: int | None = None
    subjects: Sequence[str] = ()
    session: Any = None
    labels: Mapping[str, Any] | None = None
    function: str = ""  # as `Task` has it


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    role: str = "tool"
    version: str = ""
    effect: str = ""  # declared, observed or assumed, if it is known to be a side effect before it runs
    call_id: str = ""
    operation_id: str | None = None  # None: make one up
    idempotency_key: str = ""
    source: str = ""
    snapshot: str = ""
    freshness: str = "live"
    authority: str = ""
    scope: str = ""
    is_method: bool = False
    is_found: bool = False  # nobody declared it as a tool, so a write inside it makes it a side effect
    incidental: bool = False  # see `ToolAction`
    is_for_a_replay: bool = False  # although it is inside another call, so every tier that replays must keep it
    billed_as: str = ""  # see `ToolAction`
    links: Sequence[str] = ()  # see `ToolAction`
    function: Any = None  # the tool's own, if it has one
    holder: Any = None  # the object, if that function is a method
    validator: type | None = None  # the class with which a framework checks and fills in the arguments
    context: Any = None  # what a framework gives the tool beside the model's arguments
    injected: Mapping[str, Any] = {}  # by name, the arguments that a framework adds to those that the model asked for
    context_is_its_own: bool = False  # it is a dictionary that was made for this one call
    connection: Any = None  # of a statement
    settings: Callable[[], list[str]] | None = None  # of a program, or of a client with no `connection`; for a gate
    as_sent: Callable[[], Sequence[tuple[object, object]]] | None = None  # the type and the bytes of each parameter
    lane: Lane | None = None  # that made the call, if it is recorded later and perhaps by another
    circumstances: Callable[[], Mapping[str, Any]] | None = None  # see `capture/circumstances.py`


class OpenFile(NamedTuple):
    path: str
    thread: int  # that opened it
    size: Callable[[], int]  # of what has left its buffer


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: Headers  # names in lower case
    body: bytes | None  # None: it can be read only once, so the client reports it to `LiveHttp.sent` as it goes


class HttpReply(NamedTuple):
    status: int  # 0 if the call failed before any response
    reason: str
    headers: Headers
    chunks: Sequence[bytes]
    encoding: str = ""  # the Content-Encoding in which a whole body came. The chunks are decoded


class Live(ABC):
    """A call that is really made. None of its methods raises into the agent."""

    event = ""  # the id of the event that ended the call
    precondition = postcondition = ""
    latency_us: int | None = None  # the caller sets this if the call was made in another process
    awaited = False  # a plain function returned a coroutine
    inner: Scope | None = None  # the scope in which to make the call
    double: Callable[..., Any] | None = None  # what a replay runs in place of the tool
    is_unanswered = False  # a replay has no answer for this incidental call, so the caller must make one up
    is_uncommitted = False  # the caller sets this if a write is still in an open transaction
    changes: Mapping[str, Any] | None = None  # the caller sets this to what a tool changed in the program's own state
    gateway: "Gateway | None" = None  # hears of a failure in these methods, whichever context calls them

    def __init_subclass__(cls) -> None:
        """A response or a generator calls these long after the hook that opened the call has returned."""
        guard_methods(cls, ("end", "sent", "respond", "receive"), attrgetter("gateway"))

    @abstractmethod
    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        """`items` is what a generator yielded. Only the first ending counts."""

    def fail(self, error: BaseException) -> None:
        with contained("a call's result", self.gateway):
            self.end(ending_of(error), error)


class LiveHttp(Live):
    @abstractmethod
    def sent(self, chunk: bytes) -> None:
        """This much more of a request's body has gone, if the body was not known at the start."""

    @abstractmethod
    def respond(self, status: int, reason: str, headers: Headers, *, decoded: bool = False) -> None:
        """The response has begun. With `decoded`, its chunks come with their Content-Encoding already undone."""

    @abstractmethod
    def receive(self, chunk: bytes) -> None:
        """The caller has read this much more of the body."""


class Unrecorded(LiveHttp):
    """A call that goes ahead although recording it failed. The run has a gap in its place."""

    def __init__(self, scope: Scope) -> None:
        self.inner = scope._replace(parent="lost")

    def end(self, *_args: Any, **_options: Any) -> None:
        """There is nowhere to keep anything."""

    sent = respond = receive = end


class Served(ABC):
    """A call that a replay answers. If one of its methods fails, the replay stops."""

    event = ""
    ending: str
    awaited = False

    def __init_subclass__(cls) -> None:
        guard_methods(cls, ("wait", "turn", "skip_turn", "result", "changes", "items", "reply"), lambda _: None)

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
        """Return what the original did, or raise its error through `raise_to_agent`."""

    def changes(self) -> Mapping[str, Any]:
        """What the original changed in the program's own state."""
        return {}

    @abstractmethod
    def items(self) -> Iterable[Any]:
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


class FileChange(NamedTuple):
    """What became of a file. The first write to a path is a step, and these say what was written."""

    name: str  # one of FILE_CHANGES
    arguments: Mapping[str, Any]  # `path`, and whatever is compared; `unknown` says why that could not be had
    is_users: bool  # else a library made the change


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return ""


@dataclass
class Memo:
    """What the integrations remember about one run. It fills in the same way in a recording and in a replay."""

    offered_tools: dict[str, str] = field(default_factory=dict)  # by a function's identity, its name as a tool
    tool_names: set[str] = field(default_factory=set)  # those that a model was offered
    prompts_sent: int = 0  # outside any call
    last_opening: object = None  # the system prompt or first turn that was last searched for tools
    tool_parameters: dict[str, set[str]] = field(default_factory=dict)  # by a tool's name, as offered or asked for
    asked_calls: deque[tuple[str, dict[str, Any]]] = field(
        default_factory=lambda: deque(maxlen=100)
    )  # and not yet made
    asked_statements: deque[str] = field(default_factory=lambda: deque(maxlen=100))  # texts among their arguments
    maybe_tools: set[str] = field(default_factory=set)  # the functions that could take an asked call's arguments
    stores: dict[str, str] = field(default_factory=dict)  # by the path of each native one, where it is really open
    written_files: set[str] = field(default_factory=set)
    # Of those, the ones that no tool or program can have changed since, so that reading them is no input.
    own_files: set[str] = field(default_factory=set)
    open_files: dict[object, OpenFile] = field(default_factory=dict)  # that the user's code is writing, by any key
    changed_files: set[str] = field(default_factory=set)  # by anyone in this process, inside a tool too
    open_transactions: set[int] = field(default_factory=set)  # the connections that hold a write
    transactions: dict[tuple[int, str], Transaction] = field(default_factory=dict)  # by connection and enclosing call
    modes: dict[str, int | str] = field(default_factory=dict)  # that were given to drafts, by path
    quick_reads: dict[str, int] = field(default_factory=dict)  # how often each query was recorded alone
    first_folder: str = field(default_factory=_current_folder)
    named_files: set[str] = field(default_factory=set)  # the temporary files that some call was given
    named_again: list[str] = field(
        default_factory=list
    )  # in a replay, what those held when a later call was given them
    described_tools: set[str] = field(default_factory=set)  # those whose helpers were hashed
    loads_code_by_name: bool = False  # one of those does, so any module may be part of it
    scripts: dict[str, str] = field(default_factory=dict)  # the hashes of those that programs were started on, by path
    counts: Counter[str] = field(default_factory=Counter)  # of whatever must be bounded or numbered
    at_end: dict[object, Callable[[], None]] = field(default_factory=dict)  # what is still to be noted, by any key

    unwritten: dict[object, Callable[[], None]] = field(default_factory=dict)  # to be noted before the next call
    tools_that_sent: set[str] = field(default_factory=set)  # the calls under way that sent a message on a channel

    def catch_up(self) -> None:
        for write in list(self.unwritten.values()):
            write()

    def end(self) -> None:
        self.catch_up()
        while self.at_end:
            self.at_end.pop(next(iter(self.at_end)), lambda: None)()


class Replaying(Protocol):
    """What an integration may ask of a replay, beyond what it asks of any gateway."""

    @property
    def carried(self) -> dict[str, Any] | None:
        """Where an integration keeps state from turn to turn, if a whole session is being rehearsed."""

    @property
    def calls_anything_live(self) -> bool:
        """Whether a model, a host or a tool was opted into, which may need real credentials."""

    @property
    def runs_tools_live(self) -> bool:
        """Whether a tool was opted into, which may need real connections."""

    def assume(self, assumption: str, *, degrades: bool = False) -> None:
        """Say in the report what was stood in for. With `degrades`, the replay is partial and a gate's verdict unknown."""

    def substituted(self, what: str) -> None:
        """The replay is only partial. But new code could as well have got this in production, so a gate can judge it."""

    def cannot_compare(self, what: str) -> None:
        """This may decide what a side effect does, and is not recorded."""

    def lack(self, what: str) -> NoReturn:
        """Stop, because the recording cannot supply this."""

    def block(self, what: str) -> NoReturn:
        """Stop, because the code tried to do this, which a replay may not."""

    def tool_declared(self, name: str, version: Callable[[], str]) -> None:
        """The code has declared this tool, so the replay can tell that its version changed even if it is never called."""

    def served_as_it_was(self, path: str, content: bytes, *, still_exists: bool) -> None:
        """The code got this file from the recording, and on disk it is now otherwise."""

    def served_as_absent(self, path: str) -> None:
        """The code was told that there is no such file, as the original was."""

    def wrote_at_start_up(self, what: str) -> None:
        """A write that is part of no run."""

    def release_differs(self, what: str) -> None:
        """This part of the release is not as it was."""

    def scratch_copy(self, path: str, content: bytes | None = None) -> str:
        """Where a file is from now on, for native code to open. It holds `content`, or else what it holds now."""

    def scratch_store(self, path: str, files: Mapping[str, bytes], *, is_a_folder: bool, can_change: bool) -> str:
        """Where native code finds just these files, each named by what follows `path` in its own path."""

    def ends_writes_of_a_tool(self, call: ToolCall) -> bool:
        """Whether the original made this COMMIT or ROLLBACK of what a tool wrote, which the replay has not run."""

    def passed_over(self, what: str, place: str, value: Any) -> None:
        """This is no step, and the replay has not really done it. A gate compares the last value of each place."""

    def had_a_tool(self, name: str) -> bool:
        """Whether the original called a tool of this name."""

    def make_absent(self, path: str) -> None:
        """Nothing was at this path in the original, whatever is there today."""

    def make_present(self, path: str, kind: str) -> None:
        """The original had a `file` or a `folder` here. If today's disk has none, an empty one stands in."""

    def hash_of_code(self, name: str) -> str:
        """If the original ran this file as code, the hash that it had."""

    def compare_printing(self, recorded: str, replayed: str) -> None:
        """Each is all that a whole program printed outside its tools."""

    def relocate(self, places: Mapping[str, str], *, in_answers: bool = True) -> None:
        """`places` gives today's path for each of the original's. Requests and answers are respelled from now on."""

    def is_in_scratch(self, path: str) -> bool:
        """Whether the replay has written or removed this file."""

    def read_from_today(self, path: str) -> None:
        """The code got this file's present content or status, in a way that the witness cannot see."""

    def account_for(self, path: str) -> None:
        """This file was compared with the recording, or was reported already, so the witness need not name it."""

    def comparing(self) -> AbstractContextManager[None]:
        """The files that this thread opens within the block never reach the agent."""

    def play(self, event: str) -> "PlayedChannel":
        """The other side of the channel that a served call opened. `event` is that call's."""

    def visitor_at(self, port: int) -> "PlayedChannel | None":
        """The recorded visitor whose own end of a connection has this port."""

    def took_input(self, number: int) -> None:
        """The program is making this read of its standard input, counted from 1."""

    def need_loopback(self) -> None:
        """The code is about to bind a port. The replay stops unless it has a network of its own."""

    def become_a_worker(self) -> None:
        """This process has just been forked."""

    def file_changed(self, scope: Scope, change: FileChange) -> None:
        """The change is compared with the recorded ones when the replay ends."""


class Gateway(Protocol):
    """Thread-safe. A recording's methods never raise into the agent. A replay's raise `ReplayStopped` on a miss."""

    key: StreamKey
    root: Lane  # the thread or task in which the run began
    memo: Memo
    closed: bool
    candidates: dict[str, str]  # the event of each candidate, by its SHA-256

    @property
    def redactor(self) -> "Redactor": ...

    @property
    def replay(self) -> Replaying | None:
        """None in a recording."""

    def call(self, scope: Scope, call: ToolCall) -> Live | Served:
        """Open a tool call. In strict mode, raises RecordingError if a side effect's intent cannot be written."""

    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp | Served:
        """Open one HTTP exchange. Each retry and each redirect is one."""

    def link_headers(self, request: HttpRequest) -> Headers:
        """Those that link a request to the run that it may start in another service. A replay adds none."""

    def ambient(self, scope: Scope, name: str, read: Callable[[], T]) -> T:
        """The value of a clock or a random source: what `read` gives now, or what it gave in the original."""

    def note(self, scope: Scope, note: Note) -> str:
        """Returns the id of the event, or "" if it was lost."""

    def label(self, *, session: Any = None, labels: Mapping[str, Any] | None = None) -> None:
        """Say more of what the run is about. A run keeps its first session."""

    def conclude(self, outcome: Outcome, links: Sequence[Link]) -> None:
        """Set what the run's outcome will claim. The last such call counts."""

    def work_ending(self, lane: Lane) -> None:
        """A thread's work is about to finish. A replay holds it here until its turn."""

    def work_done(self, lane: Lane) -> None:
        """A thread or task that made calls has finished."""

    def library_read(self, scope: Scope, name: str, reader: str, read: Callable[[], T]) -> T:
        """As `ambient`, for a read by the function `reader` of a library. A replay may read afresh without saying so."""

    def uncaptured(self, what: str, remedy: str) -> None:
        """The code that is running now used something that no boundary captures."""

    def unpriced(self, scope: Scope, kind: str) -> None:
        """A provider bills for something here whose usage cannot be read, so the run's cost is not known."""

    def hook_failed(self, hook: str, error: Exception) -> None:
        """Backtrail's own code raised. A recording notes a gap. A replay stops as incomplete."""

    def hand_off(self, scope: Scope, *, declared: bool = True) -> str:
        """A token for another process. The run is not sealed until a `declared` receiver has closed."""

    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        """An agent was called within the run. Returns a function to call with its ending and its outcome."""


def is_cancellation(error: BaseException | None) -> bool:
    """asyncio is slow to import, and a program that has not imported it has no task to cancel."""
    return isinstance(error, getattr(sys.modules.get("asyncio"), "CancelledError", ()))


def ending_of(error: BaseException) -> str:
    if isinstance(error, GeneratorExit):
        return ABANDONED
    if is_cancellation(error):
        return CANCELLED
    names = (f"{cls.__module__}:{cls.__qualname__}" for cls in type(error).__mro__)
    return next(filter(None, map(special_endings().get, names)), RAISED)


def as_it_came(reply: HttpReply) -> HttpReply:
    """Compressed again, for a client that leaves it to its caller whether to decode. The bytes need not be the server's."""
    window = {"gzip": 31, "deflate": 15}.get(reply.encoding.lower())
    if not (window and reply.chunks):
        return reply
    body = zlib.compress(b"".join(reply.chunks), wbits=window)
    headers = [(name, str(len(body)) if name == "content-length" else value) for name, value in reply.headers]
    return reply._replace(headers=[*headers, ("content-encoding", reply.encoding)], chunks=[body])


def copied_as_sent(chunks: Iterable[Any], ticket: LiveHttp) -> Iterator[Any]:
    for chunk in chunks:
        ticket.sent(chunk.encode() if isinstance(chunk, str) else chunk)
        yield chunk
