"""What the operator asks of a replay, and what the replay's process reports back."""

import json
import re
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, Final, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field

from backtrail.errors import InputError

FULL: Final = "FULL_REPLAY"
PARTIAL: Final = "PARTIAL_REPLAY"
LIVE: Final = "LIVE_REVALIDATION"
COUNTERFACTUAL: Final = "COUNTERFACTUAL_REPLAY"
INCOMPLETE: Final = "REPLAY_INCOMPLETE"
UNLOADABLE: Final = "unloadable: "  # begins what a fork server says if the code cannot be imported
MODEL: Final = "model"  # the name under which the model is opted into
WITNESS_BEGINS: Final = "/backtrail-witness-begins"  # a replay tries to open this path once it has set itself up
STANDARD_INPUT: Final = "/dev/stdin"
OF_THE_PROCESS: Final = ""  # in `Observed.fine_print`, the place of what belongs to no call
MAX_WITNESSED_PATHS: Final = 200_000

Result = Literal["same", "diverged", "unknown"]
Witness = Literal["kernel", "python"]
Mode = Literal["artifact", "logical", "policy", "verifier", "retriever"]
Order = Literal["historical", "reversed", "launch"]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Restored(_Model):
    """Where a run's own source and packages have been put back."""

    python: str
    folder: str
    import_path: list[str]
    original_hashes: dict[str, str]  # of the files from which secrets were taken, by the hashes that they have now
    with_other_secrets: list[str] = []  # those of them in which today's code has another secret


class Rehearsal(_Model):
    """What makes a replay a rehearsal. See `child/rehearsing.py`."""

    asks_the_model: bool = False  # through the host, so `Plan.live` does not name it
    carries_state: bool = False
    ignore: list[str] = []
    borrow: list[str] = []
    linked: list[str] = []  # the links to the runs whose code is given too
    functions: list[str] = []  # one for each turn
    task: str | None = None  # in `value.v1`, in place of the recorded one


class Plan(_Model):
    """All of it comes from the operator, and none from the recording."""

    mode: Mode = "artifact"
    function: str = ""
    command: list[str] = []
    live: list[str] = []
    doubles: dict[str, str] = {}
    overrides: dict[str, Any] = {}  # by step number or by name
    rerun: list[str] = []  # tools whose code runs, on the calls that were recorded inside them
    fork_at: int | None = None
    max_live_calls: int | None = None  # to the model
    check: str = ""  # MODULE:FUNCTION, which says whether the run ended well
    accept: dict[str, float] = {}  # route, tools, verdict; cost, with its factor
    order: Order = "historical"
    check_schedule: bool = False
    partial: bool = False
    sandbox: bool = True
    allow_exec: bool = False
    allow_write: list[str] = []
    timeout_s: float = 600
    quiet: bool = False
    search_path: list[str] = []  # where else the function may be imported from

    rehearsal: Rehearsal | None = None
    release: Restored | None = None  # None: today's code and packages
    known_effects: list[str] = []  # tools that were side effects in other runs, so that a new call of one is proposed
    notes_functions: bool = False  # of the user's, that the replay enters
    clock_shifts: dict[str, float] = {}  # by the event of a read of the clock, the seconds that are added to it
    fingerprint_key: str = ""  # replays that share one can compare their hashes of secrets
    traces_libraries: bool = False  # see `child/library_use`
    trusted_libraries: list[str] = []  # whose use is not traced
    # Filled in by the runner.
    record_id: str = ""
    redact_fields: list[str] = []
    release_files: list[str] = []
    redact_env: list[str] = []
    redact_hook: str | None = None
    effects: list[str] = []
    disabled_integrations: list[str] = []
    tools: list[str] = []

    @property
    def calls_anything_live(self) -> bool:
        return bool(self.live or (self.rehearsal and self.rehearsal.asks_the_model))

    def harmless(self, **changes: Any) -> "Plan":
        """For a further replay of a run, which must do nothing for real a second time."""
        return self.model_copy(update={"live": [], "allow_exec": False, "allow_write": [], **changes})


def parse_pairs(flag: str, items: Sequence[str]) -> dict[str, str]:
    if malformed := [item for item in items if not all(item.partition("="))]:
        raise InputError(f"{flag} takes NAME=VALUE, not {malformed[0]!r}")
    return dict(item.split("=", 1) for item in items)


def _json_value(text: str) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        raise InputError(f"--override needs JSON, and {text[:40]!r} is not; put a string in double quotes") from None


def parse_overrides(items: Sequence[str]) -> dict[str, Any]:
    return {name: _json_value(text) for name, text in parse_pairs("--override", items).items()}


def parse_contract(text: str) -> dict[str, float]:
    """`route,tools,verdict,cost=1.2`, or any part of that."""
    terms = {}
    for term in filter(None, text.replace(" ", "").split(",")):
        if not re.fullmatch(r"route|tools|verdict|cost(=\d+(\.\d+)?)?", term):
            raise InputError(f"{term!r} is no contract term; they are route, tools, verdict and cost=FACTOR")
        name, _, factor = term.partition("=")
        terms[name] = float(factor or 1)
    return terms


class Why(StrEnum):
    """The kinds of reason. `verdicts.py` says which verdicts each stands in the way of."""

    ASSUMED = auto()  # worth knowing, and no doubt about the result
    FILE_MOVED_ON = auto()  # the code got a file as it was, and on disk it is now otherwise
    NOT_COMPARED = auto()  # something that is no side effect of the agent's, such as what it printed
    EFFECT_NOT_COMPARED = auto()  # a side effect, or a part of one
    TOOL_NOT_RUN = auto()  # its code has changed, and its recorded result was used
    STOOD_IN = auto()  # the code got something other than the recorded value, or what it asked for was not compared
    SUBSTITUTED = auto()  # as that, with something that is as good for new code: today's file, or a fresh random number
    OTHER_ROWS = auto()  # a library asked a database for other keys, and got the rows that the original did
    READ_TODAYS = auto()  # the code read a file that is not the recording's, the release's or the system's
    WROTE_OTHERWISE = auto()  # a library or native code wrote, or a server answered, what the recording does not show
    PRINTED_OTHERWISE = auto()  # a whole program printed words that the original did not, or left some out
    NOT_CAPTURED = auto()  # the original did something that no boundary records
    NOT_WITNESSED = auto()  # the witness missed some of what the code opened
    RELEASE_UNKNOWN = auto()
    EVIDENCE_MISSING = auto()
    EVIDENCE_ALTERED = auto()
    UNANSWERED = auto()  # the code made a request that the original never made
    DID_NOT_END = auto()


class Reason(_Model):
    why: Why
    text: str  # for a person; nothing may branch on it


class Blocked(_Model):
    """Something that the code tried, and that a replay may not do."""

    kind: Literal["write", "side effect", "program", "other"]
    attempt: str  # it completes "the code tried to"


class Openings(_Model):
    """The files that Python opened for reading, by absolute path."""

    for_the_agent: set[str] = set()
    for_backtrail: dict[str, int] = {}  # how often
    accounted_for: set[str] = set()  # the replay has compared these with the recording, or has reported them already
    variables: set[str] = set()  # of the environment, which the user's own code asked for
    prefixes: list[str] = []  # where the replay's Python is installed
    own_folders: list[str] = []  # which the sandbox made for it, and which began empty
    ports: set[int] = set()  # on which the program itself listened
    is_whole: bool = True

    def add(self, other: "Openings") -> None:
        self.for_the_agent |= other.for_the_agent
        self.accounted_for |= other.accounted_for
        self.variables |= other.variables
        self.ports |= other.ports
        self.is_whole &= other.is_whole
        for path, count in other.for_backtrail.items():
            self.for_backtrail[path] = self.for_backtrail.get(path, 0) + count


class Divergence(_Model):
    kind: str  # changed, unrecorded, skipped, never_made, observation, decision, verdict, retrieval, outcome, contract
    message: str
    step: int | None = None
    call: str = ""
    event: str = ""
    path: str = ""
    words: list[tuple[str, str]] = []
    diff: str = ""
    call_site: str = ""
    later: list[tuple[str, list[tuple[str, str]]]] = []  # the path and the words of each other place that differs
    has_more: bool = False  # even than those


class Trace(_Model):
    """What a run did, in the terms that an acceptance contract compares."""

    route: list[str] = []
    tools: list[str] = []
    verdict: str = ""
    tokens: int = 0


class Effect(_Model):
    """A side effect that a run made or, in a replay, asked for. A replay never runs one."""

    name: str
    arguments: Any
    step: int | None = None  # the recorded step that made this call; None if the call is new

    @property
    def proposed(self) -> bool:
        return self.step is None

    def __str__(self) -> str:
        named = self.arguments.items() if isinstance(self.arguments, dict) else [("", self.arguments)]
        return f"{self.name}({', '.join(f'{name}={value!r}'.removeprefix('=') for name, value in named)})"


class Made(_Model):
    """A call that the code made in a rehearsal. Payloads have the names that events give them, and are in Latin-1."""

    name: str
    role: str
    asked: dict[str, str]
    call_id: str = ""
    parent: int | None = None  # the place of the call that it was made in
    is_effect: bool = False
    was_run: bool = False
    link: str = ""  # to the rehearsal of the run that served it
    ending: str = ""
    answer: dict[str, str] = {}
    latency_us: int = 0


class Folder(_Model):
    """How the code first made one."""

    with_parents: bool
    after_use: bool  # something had been written into it already
    after_calls: int  # of tools and programs


class Term(_Model):
    """One part of a call that matching ignores. See `child/fine_print.py`."""

    digest: str
    pieces: str  # a short hash of each, with spaces between
    is_secret: bool


class Use(_Model):
    """What the code asked of one of a library's functions or attributes. Each fact is a short hash, with spaces between."""

    library: str
    site: str  # of its first use
    of_form: str  # its options, and its place among other uses
    of_data: str
    may_be_left_out: bool


class Durations(_Model):
    """In seconds, as the code gave them to libraries."""

    limits_on_calls: dict[float, int] = {}  # with how often each was given
    limits_on_work: set[float] = set()  # which may span any number of calls
    pauses: set[float] = set()


class Observed(_Model):
    finished: bool = False
    error: str = ""  # the replay could not be set up
    unloadable: bool = False
    ending: str = ""
    outcome: Any = None
    has_outcome: bool = False
    answer_not_printed: str = ""  # the model's last, if a whole program printed it in the original and now does not
    uncaught: str = ""  # the exception that ended the code, as "Class: message"
    stopped: Divergence | None = None  # a request that the original never made
    stopped_at_effect: bool = False
    stopped_inside: str = ""  # the tool that was being run again, if it made that request
    differences: list[Divergence] = []
    missing: list[str] = []
    blocked: list[Blocked] = []
    reasons: list[Reason] = []
    openings: Openings = Field(default_factory=Openings)
    witness: Witness | None = None
    compared: int = 0
    served: int = 0
    live_called: list[str] = []
    live_tokens: int = 0
    live_model_calls: int = 0
    effects: list[Effect] = []
    changed_tools: list[str] = []  # tools whose code is not as it was, and that were not run
    # The original's side effects that are no steps, and that the code did not repeat: those inside a tool that was run
    # again, and what was written into files.
    effects_left_out: list[Effect] = []
    tools_that_failed: list[int] = []  # the steps whose tools were run again, and raised where the original had not
    tools_that_returned: list[int] = []  # the steps whose tools were run again, and returned
    other_circumstances: dict[str, str] = {}  # of calls inside a tool: what differs, in words, and a hash of its value
    reordered: tuple[str, str] | None = None  # two side effects in their recorded order, which the code did not keep
    passed: bool | None = None  # what the plan's check said
    check_error: str = ""
    live_events: list[str] = []
    verdicts: int = 0
    verdicts_agreed: int = 0
    overlapping: bool = False
    trace: Trace = Field(default_factory=Trace)
    release: str = ""
    release_document: str = ""  # derived as the recorded release was, so that the two can be compared
    candidate_document: str = ""  # derived as today's recorder would, so that a gate names what will be deployed
    changed_files: list[str] = []  # files of the release that the run read, and that are no longer as they were
    absorbed_writes: list[str] = []
    folders_made: dict[str, Folder] = {}  # or asked for, where they were there already
    real_writes: list[str] = []
    start_up_writes: list[str] = []  # made as the function's module was imported, and so in no run
    state_left: list[str] = []  # the modules' variables that the run changed
    edges: dict[str, str] = {}  # a digest of each thing that a function and its caller exchange, by what it is in words
    fine_print: dict[str, dict[str, Term]] = {}  # by the event that began the recorded call, and by the part in words
    library_uses: dict[str, Use] = {}  # by the function or attribute, in words
    durations: Durations = Field(default_factory=Durations)
    untraced_files: list[str] = []
    moved_clock_reads: dict[str, float] = {}  # by the event of each, how much later it would now be made
    remarks: dict[str, str] = {}  # by what each is of, in words; the recorded release's replay may make the same
    changed_results: dict[str, str] = {}  # by each tool whose results the code changed in place, a digest of them
    users_files: list[str] = []  # the modules that were loaded
    functions_entered: list[str] = []  # if the plan notes them
    sandbox: list[str] = []
    has_own_network: bool = False
    cpu_us: int = 0
    # The rest is for a rehearsal.
    task: str = ""  # as the code was given it
    made: list[Made] = []
    assumed: list[str] = []
    options: list[str] = []  # that would let it go on from where it stopped
    history_tables: list[str] = []
    earlier_turns: list["Observed"] = []

    def as_json(self) -> bytes:
        """The agent's texts and paths may hold lone surrogates, which pydantic refuses to write."""
        return json.dumps(self.model_dump(), ensure_ascii=False, default=list).encode("utf-8", "replace")


class Report(_Model):
    run_id: str
    tenant: str
    replay_id: str = ""
    mode: Mode
    status: str
    diverged: bool
    divergence: Divergence | None
    outcome: Any
    ending: str
    findings: list[dict[str, Any]]
    missing: list[str]
    calls_recorded: int
    calls_served: int
    calls_unknown: int
    release: str
    replayed_release: str = ""
    release_changes: list[str] = []
    live_called: list[str] = []
    proposed_effects: list[Effect] = []
    changed_tools: list[str] = []  # tools whose code is not as it was, and that were not run
    schedule_sensitive: bool | None = None
    absorbed_writes: list[str] = []  # the paths whose writes went to a scratch copy
    real_writes: list[str] = []  # what was written where `allow_write` let it be
    sandbox: str
    assumptions: list[str]
    result: Result = "unknown"
    reasons: list[Reason] = []  # the assumptions, and whatever else keeps the replay from being full, with their kinds
    witness: Witness | None = None  # what saw the files that the code opened
    exit_status: int
