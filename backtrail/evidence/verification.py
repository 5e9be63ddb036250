"""Verifies stored evidence. It takes values and does no I/O.

1. Every bundle decodes, and holds only this run's events, in order.
2. The chains, payload digests and invariants hold.
3. The newest manifest covers exactly these events.
4. That manifest and every marker are signed by a key that the caller trusts.
5. The release and the environment that the run names are present, under their own hashes.

"Intact", "signed" and "complete" are separate answers: a run can be any two of them without the third.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from backtrail.evidence.assessment import Assessment, Invariant, assess, by_severity
from backtrail.evidence.gathering import Evidence
from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import Task
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import is_sha256
from backtrail.schemas.manifests import ReplayManifest, State
from backtrail.schemas.wire import dsse

TAMPERING: Final = frozenset(code.name for code in (
    Code.HASH_MISMATCH, Code.CHAIN_FORKED, Code.CHAIN_REORDERED, Code.CHAIN_TRUNCATED, Code.EVENT_DROPPED,
    Code.FOREIGN_EVENT, Code.MANIFEST_MISMATCH, Code.SIGNATURE_INVALID,
))  # fmt: skip


@dataclass(frozen=True)
class Verification:
    evidence: Evidence
    assessment: Assessment
    state: State
    findings: Sequence[Finding]
    signed: bool

    @property
    def graph(self) -> Lineage:
        return self.assessment.graph

    @property
    def intact(self) -> bool:
        return all(finding.code not in TAMPERING for finding in self.findings)

    @property
    def complete(self) -> bool:
        return self.state == "sealed" and all(f.severity is not Severity.INCOMPLETE for f in self.findings)


def state_of(evidence: Evidence, assessment: Assessment) -> State:
    """`abandoned` is a judgement about time, so it stands only while no event has come since it was made."""
    if evidence.unarchived:
        return "open"
    if assessment.sealed:
        return "sealed"
    signed = evidence.seal
    judged = signed and signed.seal.state != "open" and signed.seal.manifest.events >= len(assessment.graph.events)
    return "abandoned" if judged else "open"


def verify(
    evidence: Evidence, trust: dsse.Trust, *, require_trust: bool = True, invariants: Sequence[Invariant] = ()
) -> Verification:
    """Without `require_trust`, an unknown signer leaves the run unsigned but is not a finding."""
    assessment = assess(evidence.key, evidence.events, invariants, evidence.lowered_to)
    signed, signature_findings = _signatures(evidence, assessment, trust, require_trust)
    findings = [*evidence.damage, *signature_findings]
    if erasure := evidence.latest("erase"):
        findings.append(Finding(Code.RUN_ERASED, f"{erasure.actor} erased this run", artifact="run"))
        return Verification(
            evidence=evidence, assessment=assessment, state="sealed", findings=by_severity(findings), signed=signed
        )
    covered = True
    if evidence.seal:
        mismatches = list(_against_manifest(evidence.seal.seal.manifest, evidence.seal.seal.state, assessment))
        covered = evidence.seal.seal.manifest.events_sha256 == assessment.manifest.events_sha256
        findings += mismatches
    if not evidence.events:
        findings.append(Finding(Code.CHAIN_GAP, "no event of this run could be read", artifact="events"))
    findings += [*assessment.findings, *_documents(evidence, assessment.graph)]
    if evidence.unarchived:
        findings = [finding for finding in findings if finding.code != Code.SIGNATURE_MISSING.name]
    state = state_of(evidence, assessment)
    distinct = {finding.id(evidence.key): finding for finding in reversed(findings)}
    ordered = by_severity(reversed(distinct.values()))
    return Verification(
        evidence=evidence,
        assessment=assessment,
        state=state,
        findings=ordered,
        signed=signed and covered and state != "open",
    )


def _signatures(
    evidence: Evidence, assessment: Assessment, trust: dsse.Trust, require_trust: bool
) -> tuple[bool, list[Finding]]:
    statements = [("a retention marker", signed.raw) for signed in evidence.markers]
    statements += [("the manifest", evidence.seal.raw)] if evidence.seal else []
    findings, signed = [], bool(evidence.seal or evidence.erased)
    if not signed and assessment.sealed and not evidence.damage:
        findings.append(Finding(Code.SIGNATURE_MISSING, "the run is closed, but has no manifest"))
    for what, raw in statements:
        envelope = dsse.parse_envelope(raw)
        standing = dsse.standing(envelope, trust)
        signed &= standing == "trusted"
        if standing == "invalid":
            findings.append(Finding(Code.SIGNATURE_INVALID, f"the signature on {what} does not verify", about=what))
        elif standing == "unsigned":
            findings.append(Finding(Code.SIGNATURE_MISSING, f"{what} carries no signature", about=what))
        elif standing == "untrusted" and require_trust:
            detail = f"{what} is signed by key {envelope.signatures[0][0][:16]}, which you do not trust"
            findings.append(Finding(Code.SIGNER_UNTRUSTED, detail, about=what))
    return signed, findings


def _against_manifest(manifest: ReplayManifest, state: State, assessment: Assessment) -> Iterator[Finding]:
    if manifest.says_the_same_as(assessment.manifest):
        return
    graph, explained = assessment.graph, False
    for head in manifest.writers:
        chain = [event for event in graph.chains.get(head.writer, ()) if event.seq <= head.last_seq]
        if not chain or chain[-1].seq < head.last_seq:
            explained, detail = True, f"writer {head.writer} was sealed at event {head.last_seq}, which is gone"
            yield Finding(Code.CHAIN_TRUNCATED, detail, about=head.writer)
        elif len(chain) < head.events:
            explained, detail = True, f"writer {head.writer} has {len(chain)} of the {head.events} events sealed"
            yield Finding(Code.EVENT_DROPPED, detail, about=head.writer)
        elif all(event.hash.hex() != head.head for event in chain):
            explained, detail = True, f"the chain of writer {head.writer} does not end in the hash that was sealed"
            yield Finding(Code.MANIFEST_MISMATCH, detail, about=head.writer)
    # Events may run ahead of the manifest of a run that has not ended. They are then reported as not signed.
    if not explained and len(graph.events) > manifest.events and state != "sealed":
        if assessment.sealed:
            yield Finding(Code.SIGNATURE_MISSING, "the run is closed, and only its beginning is signed")
    elif not explained:
        detail = f"the manifest covers {manifest.events} events, which are not the {len(graph.events)} stored"
        yield Finding(Code.MANIFEST_MISMATCH, detail)


def _documents(evidence: Evidence, graph: Lineage) -> Iterator[Finding]:
    if (task := graph.task) is None:
        return
    tasks = [event.body for event in evidence.events if isinstance(event.body, Task)]
    if evidence.documents.keys() - {digest for each in tasks for digest in (each.release, each.environment)}:
        yield altered_document("a document of this bundle")
    if is_sha256(task.body.release) and task.body.release not in evidence.documents:
        yield unresolved_release(task.body.release, task.id)
    if task.body.environment and task.body.environment not in evidence.documents:
        detail = f"environment {task.body.environment[:12]} is not in the store"
        yield Finding(Code.MISSING_ENVIRONMENT_SNAPSHOT, detail, at=task, artifact="environment")


def altered_document(which: str) -> Finding:
    return Finding(Code.HASH_MISMATCH, f"{which} does not have the hash that the run names", about=which)


def unresolved_release(release: str, task_id: str) -> Finding:
    detail = f"release {release[:12]} resolves to no manifest"
    return Finding(Code.MISSING_RELEASE_ARTIFACT, detail, at=task_id, artifact="release")
