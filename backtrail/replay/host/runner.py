"""Runs a replay and judges it.

Each is an experiment: it is stored with its assumptions, and never alters the original.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final, Literal, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.errors import FormatError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, steps_of
from backtrail.evidence.verification import Verification
from backtrail.producers.integration import stamped_types
from backtrail.producers.log.documents import new_record_key
from backtrail.producers.log.spool import Spool
from backtrail.producers.log.writer import Writer, json_content
from backtrail.replay.child import sandbox
from backtrail.replay.host.accounting import Hashes, stored_hashes_of
from backtrail.replay.host.forks import ForkServers
from backtrail.replay.host.launch import observe
from backtrail.replay.host.preparation import check_plan, completed, create_writable
from backtrail.replay.matching.comparison import (
    Difference,
    changed_words,
    difference,
    difference_in_fields,
    without_stamps,
)
from backtrail.replay.matching.divergences import contract_breaches, diverged, trace_of
from backtrail.replay.matching.requests import RULES
from backtrail.replay.plan import Divergence, Observed, Plan, Reason, Report, Why
from backtrail.replay.verdicts import ReplayFacts, result_of, status_of
from backtrail.replay.wording import how_to_answer, not_run
from backtrail.schemas.bodies import CAPTURE_V2, NODE, RAISED, Replay, Task, ToolAction
from backtrail.schemas.events import PLACEHOLDER
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.manifests import ReleaseManifest, validate
from backtrail.schemas.values import plain
from backtrail.schemas.wire.payloads import Absent
from backtrail.settings import Settings

_NOT_LOST_EVIDENCE: Final = (Code.EFFECT_OUTCOME_UNKNOWN.name,)  # a recorded timeout replays as it happened
_WEAKER_EVIDENCE: Final = {
    Code.UNCAPTURED_INPUT.name: Why.NOT_CAPTURED,
    Code.VALUE_NOT_RESTORABLE.name: Why.SUBSTITUTED,
}
_REMEDIES: Final = {  # by the kind of what was blocked
    "write": "The original did not write there. If the write is harmless, as a log's is, pass `--allow-write PATH`.",
    "side effect": "A side effect never runs in a replay. Give it a stand-in with `--double` or `--override`.",
    "program": "The original started none outside a tool. Pass `--allow-exec` to run it in the sandbox.",
}


class Experiment(NamedTuple):
    report: Report
    body: Replay
    record: StreamKey
    observed: Observed


def replay(
    verified: Verification,
    plan: Plan,
    settings: Settings,
    servers: ForkServers | None = None,
    stored_hashes: Hashes = dict,
) -> Experiment:
    started_ns, started_cpu = time.monotonic_ns(), time.thread_time_ns()
    key, graph = verified.evidence.key, verified.graph
    task, steps = graph.task.body if graph.task else Task(), steps_of(graph)
    record = new_record_key(key.tenant, StreamKind.REPLAY, key.run_id)
    plan = completed(plan, settings, record)
    check_plan(plan, graph, steps)
    create_writable(plan)
    # Code is not run on evidence that was altered, or that has no task to give it.
    runs_code = (
        plan.mode != "artifact"
        and verified.intact
        and bool(graph.events)
        and (task.source == "native" or plan.mode != "logical")
    )
    observed = observe(verified, plan, servers, stored_hashes) if runs_code else _from_artifacts(graph, steps, plan)
    divergence = _first_divergence(graph, plan, observed) if runs_code else None
    sensitive, reordered = (
        _schedule_sensitivity(verified, plan, observed) if runs_code and not divergence else (None, None)
    )
    divergence = divergence or reordered
    missing = _missing(verified, observed)
    findings = [*_findings(observed, divergence, sensitive), *verified.findings]
    assumed = [Reason(why=Why.ASSUMED, text=text) for text in _assumptions(graph, plan, runs_code)] + observed.reasons
    reasons = [*_doubts(verified, observed, missing, runs_code), *assumed]
    status = status_of(_facts(verified, plan, observed, reasons, runs_code))
    reached_its_end = bool(observed.ending or observed.compared) and not (observed.stopped or observed.missing)
    failed = divergence is not None or any(finding.severity is Severity.VIOLATION for finding in findings)
    report = Report(
        run_id=key.run_id,
        tenant=key.tenant,
        mode=plan.mode,
        status=status,
        diverged=divergence is not None,
        divergence=divergence,
        outcome=plain(observed.outcome),
        ending=observed.ending,
        findings=[finding.describe(key) for finding in findings],
        missing=missing,
        calls_recorded=len(steps) if plan.mode in ("artifact", "logical") else observed.compared,
        calls_served=observed.served or observed.compared,
        calls_unknown=int(observed.stopped is not None),
        release=task.release,
        replayed_release=observed.release,
        release_changes=list(dict.fromkeys([*_release_changes(verified, observed), *observed.changed_files])),
        absorbed_writes=observed.absorbed_writes,
        real_writes=observed.real_writes,
        live_called=observed.live_called,
        proposed_effects=[effect for effect in observed.effects if effect.proposed],
        changed_tools=observed.changed_tools,
        schedule_sensitive=sensitive,
        sandbox=_protection(plan, observed, runs_code),
        assumptions=list(dict.fromkeys(reason.text for reason in assumed)),
        result=result_of(status, diverged=divergence is not None, reached_its_end=reached_its_end),
        reasons=reasons,
        witness=observed.witness,
        exit_status=1 if failed else 3 if missing and not plan.partial else 0,
    )
    body = Replay(
        name=key.run_id,
        mode=plan.mode,
        status=status,
        diverged=report.diverged,
        release=task.release,
        replayed_release=observed.release,
        sandbox=", ".join(observed.sandbox),
        calls_recorded=report.calls_recorded,
        calls_served=report.calls_served,
        calls_unknown=report.calls_unknown,
        live_allowed=plan.live,
        live_called=observed.live_called,
        blocked=len(observed.blocked),
        missing=len(missing),
        schedule_sensitive=sensitive,
        verdicts=observed.verdicts,
        verdicts_agreed=observed.verdicts_agreed,
        latency_us=(time.monotonic_ns() - started_ns) // 1000,
        cpu_us=observed.cpu_us + (time.thread_time_ns() - started_cpu) // 1000,
        live_tokens=observed.live_tokens,
        codes=sorted({finding.code for finding in findings}),
    )
    return Experiment(report, body, record, observed)


def store(deployment: Deployment, experiment: Experiment, spool: Spool | None = None) -> Report:
    report = experiment.report.model_copy(update={"replay_id": experiment.record.run_id})
    with deployment.journal.spooling(spool) as sink:
        for event in experiment.observed.live_events:
            sink(str(experiment.record).encode(), bytes.fromhex(event), False)
        writer = Writer(experiment.record, sink, deployment.journal.redactor)
        writer.emit(experiment.body, [json_content("report", report.model_dump(mode="json"))])
        writer.close()
    return report


def recorded_outcome(graph: Lineage) -> tuple[bool, object]:
    outcome = graph.outcome
    name = next((name for name in ("result", "error") if outcome and name in outcome.refs), None)
    value = graph.payloads.json(outcome, name) if outcome and name else Absent("unrecorded")
    return (False, None) if isinstance(value, Absent) else (True, value)


def _from_artifacts(graph: Lineage, steps: Sequence[Step], plan: Plan) -> Observed:
    """Verification has already read every payload against its digest."""

    def is_whole(step: Step) -> bool:
        events = (step.start, step.end)
        return all(e and all(graph.payloads.get(e, name) is not None for name in e.refs) for e in events)

    if plan.mode != "artifact":
        return Observed()
    ending = graph.outcome.body.ending if graph.outcome else ""
    return Observed(ending=ending, outcome=recorded_outcome(graph)[1], served=sum(map(is_whole, steps)))


def _first_divergence(graph: Lineage, plan: Plan, observed: Observed) -> Divergence | None:
    if observed.blocked:
        return diverged("blocked", f"the code tried to {observed.blocked[0].attempt}")
    if plan.accept:
        finished = not (observed.stopped or observed.missing)
        return observed.stopped or next(
            contract_breaches(plan.accept, trace_of(graph), observed.trace) if finished else iter(()), None
        )
    earlier = [found for found in observed.differences if found.kind != "never_made" or observed.ending != RAISED]
    return (
        next(iter(earlier), None)
        or observed.stopped
        or outcome_divergence(graph, observed)
        or next(iter(observed.differences), None)
    )


def outcome_divergence(graph: Lineage, observed: Observed) -> Divergence | None:
    if graph.outcome is None or not observed.ending:
        return None
    known, recorded = recorded_outcome(graph)
    if observed.ending != graph.outcome.body.ending:
        texts = text_of(plain(recorded)), text_of(plain(observed.outcome))
        message = f"the original {graph.outcome.body.ending}, and this run {observed.ending}"
        return diverged("outcome", message, graph.outcome, Difference("$", changed_words(*texts)))
    old, new = (plain(recorded), plain(observed.outcome)) if observed.ending == RAISED else (recorded, observed.outcome)
    old, new = (without_stamps(value, stamped_types()) for value in (old, new))
    found = difference(old, new) if known and observed.has_outcome else None
    captured = graph.task.body.captured if graph.task else ()
    if not found and observed.ending == RAISED and CAPTURE_V2 in captured and NODE not in captured:
        found = difference_in_fields(recorded, observed.outcome)
    return diverged("outcome", "the outcome differs", graph.outcome, found) if found else None


def _schedule_sensitivity(
    verified: Verification, plan: Plan, historical: Observed
) -> tuple[bool | None, Divergence | None]:
    """Only a run that replays in its recorded order can show that the order is what matters."""
    if not plan.check_schedule or historical.missing:
        return None, None
    for order in ("reversed", "launch") if historical.overlapping else ():
        reordered = plan.model_copy(update={"order": order, "quiet": True})
        if found := _first_divergence(verified.graph, reordered, observe(verified, reordered)):
            return True, found.model_copy(
                update={"message": f"with calls completing in {order} order, {found.message}"}
            )
    return False, None


def _findings(observed: Observed, divergence: Divergence | None, sensitive: bool | None) -> Iterator[Finding]:
    for attempt, kind in {blocked.attempt: blocked.kind for blocked in observed.blocked}.items():
        detail = f"the code tried to {attempt}; that was blocked"
        yield Finding(Code.LIVE_CALL_IN_REPLAY, detail, about=attempt, remedy=_REMEDIES.get(kind, ""))
    if sensitive:
        yield Finding(Code.SCHEDULE_SENSITIVITY, "the result depends on the order in which calls complete")
    if stopped := observed.stopped:
        detail = f"the original never made this request at step {stopped.step}, so what would follow is not known"
        remedy = f"To go on: {how_to_answer(observed)}."
        yield Finding(Code.COUNTERFACTUAL_OUTCOME_UNKNOWN, detail, at=stopped.event or None, remedy=remedy)
    if divergence and divergence.kind == "decision":
        yield Finding(Code.REPLAY_POLICY_MISMATCH, divergence.message, at=divergence.event)


def _missing(verified: Verification, observed: Observed) -> list[str]:
    lost = [
        f.detail for f in verified.findings if f.severity is Severity.INCOMPLETE and f.code not in _NOT_LOST_EVIDENCE
    ]
    return lost + [what for what in observed.missing if not any(what in known for known in lost)]


def doubts_about(verified: Verification, observed: Observed) -> list[Reason]:
    """Every reason, for code that was run."""
    return [*_doubts(verified, observed, _missing(verified, observed), ran_code=True), *observed.reasons]


def _doubts(verified: Verification, observed: Observed, missing: Sequence[str], ran_code: bool) -> Iterator[Reason]:
    """The reasons that are no assumptions, the gravest first."""
    yield from (Reason(why=Why.EVIDENCE_MISSING, text=what) for what in missing)
    if not verified.intact:
        yield Reason(why=Why.EVIDENCE_ALTERED, text="the evidence was altered")
    if observed.stopped:
        yield Reason(why=Why.UNANSWERED, text=f"{observed.stopped.message}; {how_to_answer(observed)}")
    if observed.changed_tools:
        yield Reason(why=Why.TOOL_NOT_RUN, text=not_run(observed.changed_tools))
    for finding in (finding for finding in verified.findings if finding.code in _WEAKER_EVIDENCE):
        yield Reason(why=_WEAKER_EVIDENCE[finding.code], text=finding.detail)
    if ran_code and observed.finished and not observed.release:
        yield Reason(why=Why.RELEASE_UNKNOWN, text="it is not known which release this code is")


def _facts(
    verified: Verification, plan: Plan, observed: Observed, reasons: Sequence[Reason], ran_code: bool
) -> ReplayFacts:
    task = verified.graph.task
    is_imported = task is not None and task.body.source != "native" and verified.state == "sealed"
    release: Literal["same", "other", "unknown"] = "unknown"
    if task and observed.release:
        release = "same" if observed.release == task.body.release else "other"
    is_steered = bool(plan.overrides or plan.doubles or plan.rerun or plan.fork_at)
    return ReplayFacts(
        is_intact=verified.intact,
        accepts_gaps=plan.partial or (is_imported and plan.mode == "artifact"),
        ran_code=ran_code or plan.mode != "artifact",
        is_steered=is_steered or plan.mode not in ("artifact", "logical"),
        called_live=bool(observed.live_called),
        release="other" if observed.changed_files else release,
        witness=observed.witness,
        reasons=reasons,
    )


def _release_changes(verified: Verification, observed: Observed) -> list[str]:
    task = verified.graph.task
    documents = (
        verified.evidence.documents.get(task.body.release if task else "", b""),
        observed.release_document.encode(),
    )
    try:
        recorded, replayed = (validate(ReleaseManifest, document) for document in documents)
    except FormatError:
        return []
    return [name for name, _, _ in recorded.changes(replayed)]


def _protection(plan: Plan, observed: Observed, ran_code: bool) -> str:
    if not ran_code:
        return "no code was run"
    if not observed.sandbox:
        why = "it was turned off" if not plan.sandbox else "this platform has none"
        return f"no kernel sandbox ({why}); only Python-level guards were in force"
    unbarred = [what for what in (sandbox.NETWORK, sandbox.PROGRAMS, sandbox.WRITES) if what not in observed.sandbox]
    return f"the kernel barred {', '.join(observed.sandbox)}" + (
        f"; it did not bar {', '.join(unbarred)}" if unbarred else ""
    )


def _redactions(graph: Lineage) -> Iterator[str]:
    """What the code may now see as a placeholder. A request's own headers are never compared or served."""
    places: defaultdict[str, set[str]] = defaultdict(set)
    for event in graph.events:
        for name in (name for name, ref in event.refs.items() if ref["redacted"]):
            data = graph.payloads.get(event, name) or b""
            if name == "http":
                head = members(parse(data))
                hidden = [header for header, value in head.get("headers", ()) if "[REDACTED:" in value]
                places["the response's headers"].update(hidden)
                data = text_of(head.get("url")).encode()
            place = "a URL" if name == "http" else f"the {name} of {event.body.name or 'the run'}"
            places[place].update(match[0].split(b":")[1].decode() for match in PLACEHOLDER.finditer(data))
    if listed := [f"{', '.join(sorted(labels))} in {place}" for place, labels in places.items() if labels]:
        more = f", and in {len(listed) - 4} more places" if listed[4:] else ""
        yield f"redacted, so the code gets a placeholder and any value matches: {'; '.join(listed[:4])}{more}"


def _assumptions(graph: Lineage, plan: Plan, ran_code: bool) -> Iterator[str]:
    yield from _redactions(graph)
    if ran_code and plan.mode == "logical":
        yield RULES
    if plan.accept:
        yield f"judged by contract ({', '.join(plan.accept)}), not by identical content"
    if plan.release:
        yield "the run's own source and packages were restored, with today's Backtrail"
    called = {action.body.name for action in graph.of(ToolAction)}
    yield from (f"the original called no tool named {name}" for name in plan.rerun if name not in called)
    if plan.fork_at:
        yield f"forked at step {plan.fork_at}"
    yield from (f"writes to {path} were allowed" for path in plan.allow_write)


def replay_stored(
    deployment: Deployment,
    verified: Verification,
    plan: Plan,
    servers: ForkServers | None = None,
    *,
    keeps: bool = True,
    spool: Spool | None = None,
) -> Experiment:
    """Replays a stored run and, with `keeps`, stores the replay too: in `spool`, or else in a new one."""
    experiment = replay(verified, plan, deployment.settings, servers, stored_hashes_of(deployment, verified))
    if verified.evidence.erased or not keeps:
        return experiment
    return experiment._replace(report=store(deployment, experiment, spool))
