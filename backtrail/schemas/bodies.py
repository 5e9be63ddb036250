"""The typed body of each kind of event. The newest `event.vN.avsc` is generated from these classes.

Bodies are hashed, so they can never be erased: they hold names, ids and numbers, and free text goes in payloads.
Enumerations are strings, because an unknown Avro enum symbol fails an old reader. An empty string means "not known".
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Final, ParamSpec, TypeVar

# How a call ended. A call with no ending event at all is missing, which is none of these.
RETURNED: Final = "returned"
RAISED: Final = "raised"
CANCELLED: Final = "cancelled"
ABANDONED: Final = "abandoned"  # the caller stopped reading a stream

PAUSED: Final = "paused"  # it raised what its framework raises to wait for a person

# How it is known that a call is a side effect.
DECLARED: Final = "declared"
OBSERVED: Final = "observed"  # it wrote to a database or a file, or a call inside it did
ASSUMED: Final = "assumed"  # a program, or an HTTP method that may change state

# The roles of calls that are no tools, and that were captured where the run met the world.
BOUNDARY_ROLES: Final = frozenset(("http", "program", "database", "file", "socket", "checkpoint", "message"))
MESSAGE: Final = "message"  # the role of what passes on a channel; see `evidence/channels.py`

SHARED_READS: Final = "reads"  # in the arguments and the result of a database's step that holds many queries
PLACES: Final = "places of the run"  # the name of the incidental call that notes a whole program's folders
# The names of incidental calls which show that a replay's sandbox must give it something of its own.
NEEDS_A_TERMINAL: Final = "open a terminal"
NEEDS_LOOPBACK: Final = "bind"
NEEDS_WORKERS: Final = "start a worker"
STANDARD_INPUT: Final = "standard input"  # the incidental calls that read it, and ask whether it is a terminal
BACKGROUND_TASK: Final = "background task"  # the call that notes work which begins only after the run

IN_THE_RELEASE: Final = "in the release"  # how a file that was read is `kept`, if only its hash is
CHANGED_A_STORE: Final = "changed a store"  # a payload of the ending of a tool that wrote to a native one
CIRCUMSTANCES: Final = "circumstances"  # a payload of a `ToolAction`, which only a replay reads

# Marks in `Task.captured`. Without one, a replay works as 1.0.0 and 2.0.0 did, so that unchanged code still matches.
REDACTION_V2: Final = "redaction.v2"  # secrets were found by today's rules, and not by those of `rules_v1`
RELEASE_V2: Final = "release.v2"  # the release covers prompt files and namespace packages
CAPTURE_V2: Final = "capture.v2"  # calls have their circumstances, and today's rules said which calls are steps
NODE: Final = "node"  # the run is a Node.js program's
NODE_FINDS_TOOLS: Final = "node.tools"  # and its tools were found, as under `record`

ALIAS: Final = "alias:"  # marks an identity that is only a name, and may since have come to mean something else

PASS: Final = "PASS"
FAIL: Final = "FAIL"


@dataclass(frozen=True)
class Body:
    KIND: ClassVar[str]
    name: str = ""


P = ParamSpec("P")
B = TypeVar("B", bound=Body)


@cache
def _defaults_of(kind: Any) -> dict[str, Any]:
    return dict(vars(kind()))


def built(kind: Callable[P, B], *_: P.args, **fields: P.kwargs) -> B:
    """As `kind(**fields)`, for the events of every call. A frozen dataclass's own `__init__` takes as long as encoding it."""
    body: B = object.__new__(kind)  # type: ignore[arg-type]
    body.__dict__.update(_defaults_of(kind), **fields)
    return body


@dataclass(frozen=True)
class Task(Body):
    """A run began. `name` is the agent. Payload: task."""

    KIND = "TASK"
    entry: str = ""  # function, block, command or import
    source: str = "native"  # or the format that it was imported from
    release: str = ""
    release_name: str = ""
    environment: str = ""
    tier: int = 3
    subjects: Sequence[str] = ()
    captured: Sequence[str] = ()  # the integrations that were on, beyond those that version 1 always had
    time_zone: str = ""  # as the TZ variable spells it
    event_loop: str = ""  # that the agent was called in, unless that was asyncio or none
    folded_subjects: Sequence[str] = ()  # the same people, fingerprinted without letter case or outer spaces
    session: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    source_files: str = ""  # the SHA-256 of the document that holds the release's source
    function: str = ""  # the agent as MODULE:FUNCTION, for people to read; nothing is ever run by this name
    called_by: Sequence[str] = ()  # the links in the request that it served, the nearest caller's first


@dataclass(frozen=True)
class ToolAction(Body):
    """A call is about to be made. Payloads: arguments, or http and request."""

    KIND = "TOOL_ACTION"
    role: str = "tool"  # tool, mcp, retriever, memory, verifier, or one of BOUNDARY_ROLES
    version: str = ""
    effect: str = ""  # declared, observed or assumed
    call_id: str = ""
    site: str = ""
    operation_id: str = ""
    incidental: bool = False  # whether it is made depends on caches and connections, so a replay does not insist on it
    billed_as: str = ""  # for a request that a model's provider charges for, its kind, such as audio or batch
    links: Sequence[str] = ()  # the ids in a request's headers by which the run that it started knows this call


@dataclass(frozen=True)
class Observation(Body):
    """Something read from the world. Payloads: result, error, or http and response."""

    KIND = "OBSERVATION"
    ending: str = RETURNED
    latency_us: int = 0
    source: str = ""
    snapshot: str = ""
    freshness: str = "live"  # live, cached or snapshot
    authority: str = ""
    scope: str = ""


@dataclass(frozen=True)
class SideEffect(Body):
    """A change to the world ended. Payloads as for an observation; their digests fingerprint request and response."""

    KIND = "SIDE_EFFECT"
    ending: str = RETURNED
    latency_us: int = 0
    effect: str = DECLARED
    state: str = "committed"  # committed, uncommitted (in an open transaction), failed, paused or unknown
    operation_id: str = ""
    attempt_id: str = ""
    worker_id: str = ""
    lease_epoch: int | None = None
    idempotency_key: str = ""
    precondition: str = ""
    postcondition: str = ""


@dataclass(frozen=True)
class ModelOutput(Body):
    """One attempt at a model call. `name` is the model asked for. Payloads: http, request, response, error."""

    KIND = "MODEL_OUTPUT"
    ending: str = RETURNED
    latency_us: int = 0
    started_seq: int = 0
    site: str = ""
    provider: str = ""
    api: str = ""
    revision: str = ""  # empty when only a mutable alias is known
    status: int = 0
    attempt: int = 0
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    max_output_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    system_sha256: str = ""
    tools_sha256: str = ""
    schema_sha256: str = ""
    user_digest: str = ""
    response_id: str = ""
    finish_reason: str = ""
    tool_calls: Sequence[str] = ()
    tool_call_ids: Sequence[str] = ()
    cached_tokens: int | None = None  # of the input tokens, those read from the provider's cache
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None  # of the output tokens
    request_event: str = ""  # the `ModelRequest` that began it
    host: str = ""  # that the request was sent to
    # Every other number that the provider reported, such as audio tokens, searches or a cost, under its own name.
    other_usage: Mapping[str, float] = field(default_factory=dict)
    terms: Mapping[str, str] = field(default_factory=dict)  # what else bears on the bill, such as the service tier


@dataclass(frozen=True)
class Inference(Body):
    """Something concluded, not observed. `name` is inference or claim. Payload: statement."""

    KIND = "INFERENCE"
    documents: Sequence[str] = ()


@dataclass(frozen=True)
class PolicyDecision(Body):
    """A policy chose among alternatives. Payloads: state, reason."""

    KIND = "POLICY_DECISION"
    version: str = ""
    selected: str = ""
    alternatives: Sequence[str] = ()
    expected_cost: float | None = None
    expected_value: float | None = None
    reason_code: str = ""


@dataclass(frozen=True)
class Candidate(Body):
    """A possible result, named by its content. Payload: content."""

    KIND = "CANDIDATE"
    sha256: str = ""


@dataclass(frozen=True)
class VerifierEvidence(Body):
    """A verifier judged one candidate. Payload: evidence."""

    KIND = "VERIFIER_EVIDENCE"
    version: str = ""
    candidate: str = ""
    verdict: str = ""
    score: float | None = None


@dataclass(frozen=True)
class Outcome(Body):
    """A run ended. `name` is the selected candidate's name or alias. Payloads: result or error."""

    KIND = "OUTCOME"
    ending: str = RETURNED
    verdict: str = ""
    candidate: str = ""


@dataclass(frozen=True)
class Branch(Body):
    """A search node changed state. Its id is that of its `opened` event. Payloads: state, reason."""

    KIND = "BRANCH"
    node: str = ""
    state: str = "opened"  # opened, scored, completed, failed, pruned or cancelled
    depth: int = 0
    policy: str = ""
    scorer: str = ""
    scores: Mapping[str, float] = field(default_factory=dict)
    cost: float | None = None
    deadline_s: float | None = None


@dataclass(frozen=True)
class Attempt(Body):
    """One physical try at the logical operation `name`. Payload: reason."""

    KIND = "ATTEMPT"
    attempt_id: str = ""
    state: str = "started"  # started, accepted, rejected or failed
    worker_id: str = ""
    lease_epoch: int | None = None
    fenced: bool = False


@dataclass(frozen=True)
class Retrieval(Body):
    """A retriever ranked documents, named by their SHA-256. The call that it derives from holds query and text."""

    KIND = "RETRIEVAL"
    version: str = ""
    embedding_model: str = ""
    index_snapshot: str = ""
    documents: Sequence[str] = ()
    scores: Sequence[float | None] = ()
    selected: Sequence[str] = ()


@dataclass(frozen=True)
class Memory(Body):
    """The memory item `name` was read or written. Payload of a write: content."""

    KIND = "MEMORY"
    access: str = "read"
    sha256: str = ""
    written_us: int | None = None
    superseded_us: int | None = None
    as_of_us: int | None = None
    source_run: str = ""
    schema_version: str = ""
    confidence: float | None = None
    verified: bool = False
    policy: str = ""


@dataclass(frozen=True)
class Snapshot(Body):
    """State that one run depended on. `name` is worktree, browser, data or devops. Payload: state."""

    KIND = "SNAPSHOT"
    sha256: str = ""
    identities: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Ambient(Body):
    """A clock or a random source was read. Payload: result."""

    KIND = "AMBIENT"
    reader: str = ""  # the function of a library that read it; empty for the user's own code


@dataclass(frozen=True)
class WorkDone(Body):
    """The thread or task whose last call was `last_call` finished. Completion order is replayed from these."""

    KIND = "WORK_DONE"
    last_call: str = ""


@dataclass(frozen=True)
class Span(Body):
    """An OpenTelemetry span; the other events of its writer were mapped from it. Payload: attributes."""

    KIND = "SPAN"
    role: str = ""  # model, tool, agent, retriever or empty
    parent_span_id: str = ""
    # What a span that is no model call reports of the model calls within it.
    tokens: int | None = None
    cost_usd: float | None = None


@dataclass(frozen=True)
class Gap(Body):
    """Evidence of class `name` is known to be absent."""

    KIND = "GAP"
    reason: str = ""  # lost, uncaptured or source
    count: int = 1
    site: str = ""  # in the user's code
    library: str = ""  # the line of a library that did it for that code
    remedy: str = ""


@dataclass(frozen=True)
class Handoff(Body):
    """The writer `name` was handed part of the run and must close."""

    KIND = "HANDOFF"


@dataclass(frozen=True)
class Piece(Body):
    """Part of a payload too large for one message. Payload: piece."""

    KIND = "PIECE"


@dataclass(frozen=True)
class Close(Body):
    """A writer's last event: it wrote `count` events before this one, the last with hash `head`."""

    KIND = "CLOSE"
    count: int = 0
    head: str = ""


@dataclass(frozen=True)
class Document(Body):
    """A release's manifest, its source files or an environment snapshot, named by its SHA-256. Payload: document."""

    KIND = "DOCUMENT"
    sha256: str = ""


@dataclass(frozen=True)
class Replay(Body):
    """An experiment on the run `name`. Payload: report."""

    KIND = "REPLAY"
    mode: str = ""  # artifact, logical, policy, verifier or retriever
    status: str = ""
    diverged: bool = False
    release: str = ""
    replayed_release: str = ""
    sandbox: str = ""
    calls_recorded: int = 0
    calls_served: int = 0
    calls_unknown: int = 0
    live_allowed: Sequence[str] = ()
    live_called: Sequence[str] = ()
    blocked: int = 0
    missing: int = 0
    schedule_sensitive: bool | None = None
    verdicts: int = 0
    verdicts_agreed: int = 0
    latency_us: int = 0
    cpu_us: int = 0
    live_tokens: int = 0
    codes: Sequence[str] = ()


@dataclass(frozen=True)
class Audit(Body):
    """What an audit found about the run `name`. The latest audit of a scope replaces the earlier ones."""

    KIND = "AUDIT"
    scope: str = ""  # store, fleet or checkpoint
    intact: bool = True
    payloads_available: int = 0
    finding_ids: Sequence[str] = ()
    codes: Sequence[str] = ()
    severities: Sequence[str] = ()
    details: Sequence[str] = ()
    remedies: Sequence[str] = ()
    event_ids: Sequence[str] = ()  # for each finding, joined by spaces


@dataclass(frozen=True)
class Promotion(Body):
    """The release `name` was promoted. Payloads: reason, and one for each piece of evidence."""

    KIND = "PROMOTION"
    stage: str = ""
    actor: str = ""
    evidence: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Retention(Body):
    """The run `name` was lowered, erased, put on hold or released from one."""

    KIND = "RETENTION"
    action: str = ""
    tier: int = 0
    actor: str = ""


@dataclass(frozen=True)
class Access(Body):
    """Someone listed, searched, read, exported, replayed or erased the run `name`. The purpose is meant to outlive the run."""

    KIND = "ACCESS"
    action: str = ""
    actor: str = ""
    purpose: str = ""


@dataclass(frozen=True)
class ModelRequest(Body):
    """A call to the model `name` is about to be made. Its `ModelOutput` repeats the payload: request."""

    KIND = "MODEL_REQUEST"
    api: str = ""
    site: str = ""


@dataclass(frozen=True)
class Label(Body):
    """More was learned of what the run is about. The fields are as those of `Task`."""

    KIND = "LABEL"
    subjects: Sequence[str] = ()
    folded_subjects: Sequence[str] = ()
    session: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Score(Body):
    """A judgement of the run `name`, or of one of its steps, made at any later time. Payload: comment."""

    KIND = "SCORE"
    score: str = ""
    value: float = 0.0
    author: str = ""
    step: int | None = None
    # The rest is for an evaluator's scores.
    version: str = ""  # of the evaluator
    flagged: bool = False
    unscored: str = ""  # an `Unscored`, if there is no value. Such a record hides the earlier score.
    cost_usd: float | None = None  # what a judge was paid


@dataclass(frozen=True)
class Alive(Body):
    """The writer has had nothing to record for a while, and is still there."""

    KIND = "ALIVE"


@dataclass(frozen=True)
class GateResult(Body):
    """The release `name` was tried on recorded runs. Payload: runs, the ids of those that were not the same."""

    KIND = "GATE_RESULT"
    passed: bool = False
    headline: str = ""
    actor: str = ""


@dataclass(frozen=True)
class Comparison(Body):
    """What a gate's candidate did otherwise in the run `name`. Payload: rows."""

    KIND = "COMPARISON"
    verdict: str = ""  # changed or unknown
    expected: bool = False


@dataclass(frozen=True)
class Alert(Body):
    """The alert with the id `name` is firing, or was resolved. The latest record of an id counts."""

    KIND = "ALERT"
    status: str = ""  # firing or resolved
    source: str = ""  # the check that raised it, and that will resolve it
    code: str = ""
    subject: str = ""
    release: str = ""
    detail: str = ""
    remedy: str = ""
    link: str = ""  # a path in the console
    since_us: int = 0


# The order is the Avro union's, and so is permanent: add at the end.
BODIES: Final[tuple[type[Body], ...]] = (
    Task, ToolAction, Observation, SideEffect, ModelOutput, Inference, PolicyDecision, Candidate, VerifierEvidence,
    Outcome, Branch, Attempt, Retrieval, Memory, Snapshot, Ambient, WorkDone, Span, Gap, Handoff, Piece, Close,
    Document, Replay, Audit, Promotion, Retention, Access, ModelRequest, Label, Score, Alive,
    GateResult, Comparison, Alert,
)  # fmt: skip


def made_up_operation(attempt_id: str) -> str:
    """The operation id of a side effect that was given none. It is unique, so it can never be a repeat."""
    return f"op-{attempt_id}"


is_made_up_operation = re.compile("op-[0-9a-f]{16}").fullmatch
