"""Findings, and the catalogue that gives each code its severity and remedy."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum
from hashlib import sha256
from typing import Any, Final

from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey


class Severity(StrEnum):
    VIOLATION = "violation"  # exit 1, and pages
    INCOMPLETE = "incomplete"  # exit 3
    NOTICE = "notice"  # only lowers completeness


_V, _I, _N = Severity


class Code(Enum):
    HASH_MISMATCH = _V, "Treat the run as altered, and restore it from a backup or from the events topic."
    CHAIN_FORKED = _V, "Two events claim one place. Find the producer that reused a writer id or a hand-off token."
    CHAIN_REORDERED = _V, "Treat the run as altered: its events are not in the order in which they were written."
    CHAIN_TRUNCATED = _V, "The end of a sealed chain was removed. Restore the run from a backup."
    EVENT_DROPPED = _V, "An event that the manifest covers was removed. Restore the run from a backup."
    FOREIGN_EVENT = _V, "Treat the bundle as altered: it holds evidence of another run."
    MANIFEST_MISMATCH = _V, "The events are not those that were sealed. Restore the run from a backup."
    SIGNATURE_INVALID = _V, "The manifest or marker changed after it was signed. Restore it from a backup."
    SIGNATURE_MISSING = (
        _V,
        "Nothing vouches for this evidence. Restore its manifest or, if it was too large to judge, `backtrail seal` it.",
    )
    SIGNER_UNTRUSTED = (
        _V,
        "If you know the signer, add its public key with `backtrail keys trust`; else reject the run.",
    )
    RUN_DELETED = _V, "The run was removed without an erasure record. Restore it from a backup."
    RUN_REPLACED = _V, "The store holds other evidence under this run's name. Restore it from a backup."
    RUN_ROLLED_BACK = _V, "A later revision of the run was removed. Restore it from a backup."
    EVENTS_EXPIRED = _V, "Kafka deleted events before they were archived. Add workers or raise the topic's retention."
    LINEAGE_CYCLE = _V, "Evidence cannot rest on itself. Fix the producer that wrote these edges."
    DANGLING_EDGE = _V, "Pass only evidence of the same run as a source, or fix the producer that wrote this edge."
    CANDIDATE_HASH_MISSING = _V, "Pass the candidate's content to `conclude`, not an alias or an opaque object."
    VERIFICATION_EVIDENCE_MISSING = _V, "Record the verifier's result with `verdict` or `@verifier` before a PASS."
    VERIFICATION_EVIDENCE_DETACHED = _V, "Do not rely on this PASS. Verify the selected candidate itself."
    VERDICT_CONTRADICTED = _V, "Do not rely on this PASS: the verifier failed the selected candidate."
    SIDE_EFFECT_PROVENANCE_MISSING = _V, "Give the effect an operation id, so that a repeat can be detected."
    DUPLICATE_COMMIT = _V, "Check the target system for a double change, and give the operation an idempotency key."
    LEASE_EPOCH_MISSING = _V, "Pass `lease_epoch` to every attempt at a fenced operation."
    STALE_LEASE_ACCEPTED = _V, "Check the final state, and reject results whose lease epoch is not the newest."
    OBSERVATION_UNSOURCED = _V, "Name the observation's source, and its snapshot if it was not read live."
    MEMORY_TEMPORAL_LEAKAGE = _V, "Filter memory by the time of the decision, and review what the run did with it."
    MISSING_RELEASE_ARTIFACT = _V, "Restore the release's manifest, or let Backtrail derive the release."
    LIVE_CALL_IN_REPLAY = _V, "Wrap the access in a tool and record again, or opt in by name with `--live`."
    MISSING_ARTIFACT_CONCEALED = _V, "Discard this replay: it claims to be full although evidence was missing."
    SCHEDULE_SENSITIVITY = _V, "Select among results in a fixed order, not in order of completion."
    REPLAY_POLICY_MISMATCH = _V, "Review the decision: the policy now chooses differently on the same state."
    COUNTERFACTUAL_OUTCOME_UNKNOWN = _V, "Supply the answer with `--override`, `--double` or `--live`, or record anew."
    EFFECT_OUTCOME_UNKNOWN = _I, "Ask the target system whether the change happened before anything retries it."
    WRITER_NOT_CLOSED = _I, "The process died, or has not shipped yet. Run `backtrail ship` on its host."
    CHAIN_GAP = _I, "Run `backtrail ship` on the agent's host, and look in the dead-letter topic."
    EVENTS_LOST = (
        _I,
        "Free space for the spool, or keep a Node.js service's sidecar up. In Python, `strict` refuses effects that cannot be recorded.",
    )
    MISSING_OBSERVATION = _I, "Restore the payload from a backup, or keep such runs at a higher tier."
    SOURCE_INCOMPLETE = _I, "Record with Backtrail itself to replay such runs."
    RUN_ERASED = _I, "Nothing to do: the run was erased on purpose."
    RUN_TOO_LARGE = _I, "Run `backtrail seal RUN` on a machine with more memory, or raise `memory_mb`."
    MISSING_ENVIRONMENT_SNAPSHOT = _N, "Ship or restore the snapshot; without it the source cannot be checked out."
    MODEL_REVISION_UNAVAILABLE = _N, "Call a dated model id, so that the run names the weights that answered."
    TOOL_VERSION_UNAVAILABLE = _N, "Pass `version` to the tool."
    RETRIEVAL_SNAPSHOT_UNAVAILABLE = _N, "Pass an immutable `index` id to the retriever."
    UNCAPTURED_INPUT = _N, "Wrap the access in a tool; a replay will block it or read it afresh."
    VALUE_NOT_RESTORABLE = _N, "Use plain data, dataclasses or pydantic models where a replay needs the value."
    INVARIANT_FAILED = _N, "Fix the custom invariant; it raised, so it checked nothing."

    def __init__(self, severity: Severity, remedy: str) -> None:
        self.severity = severity
        self.remedy = remedy


# No later event can cure these, so they page at once. The rest wait until the run is sealed or abandoned.
_INCURABLE: Final = frozenset(code.name for code in (
    Code.HASH_MISMATCH, Code.CHAIN_FORKED, Code.CHAIN_REORDERED, Code.LINEAGE_CYCLE, Code.CANDIDATE_HASH_MISSING,
    Code.SIDE_EFFECT_PROVENANCE_MISSING, Code.DUPLICATE_COMMIT, Code.LEASE_EPOCH_MISSING, Code.OBSERVATION_UNSOURCED,
    Code.MEMORY_TEMPORAL_LEAKAGE,
))  # fmt: skip


@dataclass(frozen=True, init=False)
class Finding:
    """Something wrong with a run's evidence: `at` one event, `because` of others."""

    code: str
    severity: Severity
    detail: str  # names and ids only: it reaches ClickHouse and alerts
    remedy: str
    events: tuple[str, ...]
    about: str  # tells apart findings of one code at one event
    artifact: str  # the class of what is missing, if something is

    def __init__(
        self,
        code: Code | str,
        detail: str = "",
        *,
        at: Event[Body] | str | None = None,
        because: Iterable[Event[Body] | str] = (),
        severity: Severity | str | None = None,
        remedy: str = "",
        about: str = "",
        artifact: str = "",
    ) -> None:
        known = code if isinstance(code, Code) else Code.__members__.get(code)
        concerned = [e if isinstance(e, str) else e.id for e in ([at] if at else []) + list(because)[:20]]
        vars(self).update(
            code=known.name if known else _text(code, 80),
            severity=Severity(severity or (known.severity if known else Severity.VIOLATION)),
            detail=_text(detail, 600),
            remedy=_text(remedy, 600) or (known.remedy if known else "Review the run."),
            events=tuple(dict.fromkeys(concerned)),
            about=_text(about, 600),
            artifact=artifact,
        )

    def id(self, key: StreamKey) -> str:
        """Stable under redelivery, rebuilds and late evidence."""
        return sha256(f"{key} {self.code} {self.events[:1]} {self.about}".encode()).hexdigest()[:20]

    def pages(self, settled: bool) -> bool:
        urgent = self.severity is Severity.VIOLATION or (
            self.code == Code.EFFECT_OUTCOME_UNKNOWN.name and self.severity is Severity.INCOMPLETE
        )
        return urgent and (settled or self.code in _INCURABLE)

    def describe(self, key: StreamKey) -> dict[str, Any]:
        return {
            "id": self.id(key),
            "code": self.code,
            "severity": self.severity.value,
            "detail": self.detail,
            "remedy": self.remedy,
            "events": list(self.events),
        }


def _text(value: object, limit: int) -> str:
    return str(value)[:limit].encode("utf-8", "replace").decode()


def exit_status(findings: Iterable[Finding]) -> int:
    severities = {finding.severity for finding in findings}
    return 1 if Severity.VIOLATION in severities else 3 if Severity.INCOMPLETE in severities else 0
