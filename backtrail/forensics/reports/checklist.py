"""Fifteen questions on whether a run is reproducible, answered from its evidence."""

from collections.abc import Iterator
from typing import NamedTuple

from backtrail.evidence.verification import Verification
from backtrail.schemas import bodies as b
from backtrail.schemas.findings import Code, Severity


class Answer(NamedTuple):
    question: str
    answer: str  # yes, partly, no or n/a
    because: str


def checklist(verified: Verification) -> list[Answer]:
    return list(_answers(verified))


def _answers(verified: Verification) -> Iterator[Answer]:
    graph, task = verified.graph, verified.graph.task

    def unless(question: str, codes: tuple[Code, ...], because: str, applies: object = True) -> Answer:
        against = [finding for finding in verified.findings if finding.code in {code.name for code in codes}]
        if against:
            return Answer(question, "partly" if against[0].severity is Severity.NOTICE else "no", against[0].detail)
        return Answer(question, "yes" if applies else "n/a", because)

    def given(question: str, present: object, because: str, otherwise: str) -> Answer:
        return Answer(question, "yes", because) if present else Answer(question, "no", otherwise)

    release, environment = (task.body.release, task.body.environment) if task else ("", "")
    documents, native = verified.evidence.documents, bool(task and task.body.source == "native")
    lost = (
        Code.MISSING_OBSERVATION,
        Code.EVENTS_LOST,
        Code.CHAIN_GAP,
        Code.WRITER_NOT_CLOSED,
        Code.SOURCE_INCOMPLETE,
        Code.RUN_ERASED,
    )
    observations, models = graph.of(b.Observation), graph.of(b.ModelOutput)
    effects, decisions = graph.of(b.SideEffect), [*graph.of(b.PolicyDecision), *graph.of(b.Branch)]
    has_task = task is not None and graph.payloads.get(task, "task") is not None
    redacted = sum(ref["redacted"] for event in graph.events for ref in event.refs.values())
    missing = sum(verified.assessment.missing.values())

    yield given("Is the exact release known?", release in documents, f"release {release[:12]}", "no manifest resolves")
    yield given("Can the task be recovered?", has_task, "its bytes match their digest", "its payload is not there")
    yield given(
        "Can the environment be recovered?",
        environment in documents,
        f"snapshot {environment[:12]}",
        "no snapshot resolves",
    )
    yield unless(
        "Are the exact observations there?",
        (*lost, Code.HASH_MISMATCH, Code.UNCAPTURED_INPUT),
        f"observations: {len(observations)}",
    )
    yield unless(
        "Is observation kept apart from inference?",
        (Code.OBSERVATION_UNSOURCED,),
        f"{len(observations)} observed, {len(models) + len(graph.of(b.Inference))} inferred",
        graph.events,
    )
    yield unless("Can routing, search and budget decisions be rebuilt?", (), f"{len(decisions)} recorded", decisions)
    yield unless(
        "Is every side effect identified?",
        (
            Code.SIDE_EFFECT_PROVENANCE_MISSING,
            Code.EFFECT_OUTCOME_UNKNOWN,
            Code.DUPLICATE_COMMIT,
            Code.UNCAPTURED_INPUT,
            *lost[1:],
        ),
        f"{len(effects)} recorded",
        effects,
    )
    yield unless(
        "Is verification bound to the exact candidate?",
        (
            Code.VERIFICATION_EVIDENCE_DETACHED,
            Code.VERIFICATION_EVIDENCE_MISSING,
            Code.VERDICT_CONTRADICTED,
            Code.CANDIDATE_HASH_MISSING,
        ),
        f"verdicts: {len(graph.of(b.VerifierEvidence))}",
        graph.of(b.VerifierEvidence),
    )
    yield Answer(
        "Would a change to the evidence show?",
        "yes" if verified.signed else "partly",
        "chained and signed" if verified.signed else "chained, but signed by no key that you trust",
    )
    yield unless(
        "Can it be replayed without touching production?",
        (*lost, Code.UNCAPTURED_INPUT, Code.VALUE_NOT_RESTORABLE),
        "every call has its recorded answer",
    )
    yield unless(
        "Are its nondeterministic parts known?",
        (Code.UNCAPTURED_INPUT, Code.SOURCE_INCOMPLETE),
        f"model calls: {len(models)}, clock or random reads: {len(graph.of(b.Ambient))}, "
        f"concurrent tasks: {len(graph.of(b.WorkDone))}",
    )
    yield given(
        "Is replay told apart from live revalidation?",
        graph.events,
        "each replay is stored beside the run, with what it called live",
        "there is nothing to replay",
    )
    yield given(
        "Is what is missing named?", verified.intact, f"gaps, each in a finding: {missing}", "the evidence was altered"
    )
    yield given(
        "Can it be compared with a new release?",
        native and has_task,
        "replay it with --agent",
        "it has no replayable task",
    )
    yield Answer(
        "Is privacy kept?",
        "yes" if task and task.body.subjects else "partly",
        f"redacted payloads: {redacted}; "
        + ("erasable by subject" if task and task.body.subjects else "no subject declared"),
    )
