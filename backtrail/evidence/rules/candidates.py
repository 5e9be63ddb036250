"""A result is named by its content, and a PASS counts only for the very candidate that was tested."""

from collections.abc import Iterator
from typing import Final

from backtrail.evidence.integrity import is_sealed
from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import (
    PASS,
    Outcome,
    VerifierEvidence,
)
from backtrail.schemas.events import EdgeKind
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import is_sha256


def selection_has_a_hash(graph: Lineage) -> Iterator[Finding]:
    for outcome in graph.of(Outcome):
        body = outcome.body
        if (body.name or body.candidate) and not is_sha256(body.candidate):
            detail = f"the selected candidate is known only as {body.name or body.candidate}"
            yield Finding(Code.CANDIDATE_HASH_MISSING, detail, at=outcome)


def pass_rests_on_the_selected_candidate(graph: Lineage) -> Iterator[Finding]:
    """A PASS needs evidence, the evidence must have passed, and it counts only for the very candidate tested."""
    for outcome in graph.of(Outcome):
        if outcome.body.verdict != PASS:
            continue
        selected, targets = outcome.body.candidate, graph.targets(outcome, EdgeKind.VERIFIED_BY)
        evidence = [(event, event.body) for event in targets if isinstance(event.body, VerifierEvidence)]
        # While part of the run is lost, the evidence may be in that part; the chain checks say so.
        whole = is_sealed(graph)
        if not evidence and whole:
            yield Finding(
                Code.VERIFICATION_EVIDENCE_MISSING, "the run claims PASS, and no verifier said so", at=outcome
            )
        declared = any(link["kind"] == EdgeKind.VERIFIED_BY for link in outcome.links)
        for event, verdict in evidence:
            if verdict.candidate != selected and (whole or declared):
                detail = (
                    f"the run selected candidate {selected[:12] or '(none)'}, but the {verdict.verdict} from "
                    f"{verdict.name} is for candidate {verdict.candidate[:12] or '(none)'}"
                )
                yield Finding(Code.VERIFICATION_EVIDENCE_DETACHED, detail, at=outcome, because=[event], about=event.id)
            elif verdict.candidate == selected and verdict.verdict != PASS:
                said = "failed" if verdict.verdict else "gave no clear verdict on"
                detail = f"the run claims PASS, but {verdict.name} {said} candidate {selected[:12]}"
                yield Finding(Code.VERDICT_CONTRADICTED, detail, at=outcome, because=[event], about=event.id)


def evidence_names_its_candidate(graph: Lineage) -> Iterator[Finding]:
    for evidence in graph.of(VerifierEvidence):
        if not is_sha256(evidence.body.candidate):
            detail = f"the verdict from {evidence.body.name} names no exact candidate"
            yield Finding(Code.CANDIDATE_HASH_MISSING, detail, at=evidence)


RULES: Final = [selection_has_a_hash, pass_rests_on_the_selected_candidate, evidence_names_its_candidate]
