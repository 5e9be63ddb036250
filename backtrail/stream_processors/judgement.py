"""Judges one run: from what is stored and what has arrived since, to a bundle, a signed manifest, rows and alerts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import orjson

from backtrail.evidence.assessment import Assessment, Invariant, assess
from backtrail.evidence.gathering import Evidence, Marked, stored_order
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import state_of
from backtrail.schemas import bodies
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.manifests import ReplayManifest, Seal, SignedSeal, State, sign_seal
from backtrail.schemas.wire import dsse
from backtrail.schemas.wire.bundle import Bundle
from backtrail.stream_processors import rows
from backtrail.stream_processors.open_runs import OpenRun
from backtrail.stream_processors.progress import Progress
from backtrail.stream_processors.rows import Judged

_MAX_PIECES: Final = 4
_MAX_RAISED: Final = 1000
_ONLY_COUNTED: Final = (
    *(bodies.ModelRequest, bodies.ModelOutput, bodies.ToolAction, bodies.Observation, bodies.SideEffect),
    *(bodies.Ambient, bodies.WorkDone),
)
_NORMAL_WHILE_OPEN: Final = (Code.WRITER_NOT_CLOSED.name, Code.EFFECT_OUTCOME_UNKNOWN.name, Code.CHAIN_GAP.name)


class Judgement(NamedTuple):
    judged: Judged
    bundle: Bundle | None  # to be added to the store
    archived: bool  # whether the held events may then be dropped
    settled: bool  # whether the run may then be forgotten
    raised: dict[str, str] | None  # the codes of the findings that have raised an alert, by id
    progress: Progress | None = None
    is_in_pieces: bool = False  # whether its objects in the store are worth merging
    claims: bool = False  # whether the run must be claimed in the store before its bundle is added


def judge(
    stored: Evidence,
    run: OpenRun,
    *,
    archive: bool,
    invariants: Sequence[Invariant],
    signer: dsse.Signer | None,
    extras: rows.Extras,
) -> Judgement:
    """A run that has ended or raised an alert is archived whatever `archive` says. Without a signer there is never a bundle."""
    key = stored.key
    if stored.erased:
        return Judgement(
            judged=Judged(key, rows.erased_row(key)), bundle=None, archived=True, settled=True, raised=None
        )
    if stored.unread:
        return _too_large_to_judge(stored, run, signer)
    known = {event.raw for event in stored.events}
    fresh = [event for event in stored.obey_markers(run.events()) if event.raw not in known]
    merged = dataclasses.replace(stored, events=[*stored.events, *fresh])
    assessment = assess(key, merged.events, invariants, stored.lowered_to)
    state = state_of(merged, assessment)
    state = "abandoned" if state == "open" and run.ended and signer else state
    settled = state != "open" or run.ended
    findings = [f for f in (*stored.damage, *assessment.findings) if is_reportable(f, state)]
    if run.expected_in_store and {event.hash for event in run.events()[: run.expected_in_store]} - {
        event.hash for event in stored.events
    }:
        remedy = "Run `backtrail rebuild --store` while Kafka still holds the events."
        findings.append(
            Finding(Code.RUN_DELETED, "Kafka holds events of this run that the store has lost", remedy=remedy)
        )
    raised = {f.id(key): f for f in findings if f.pages(state != "open")}
    codes = {name: finding.code for name, finding in raised.items()}
    seal = bundle = None
    # A run that raises an alert is archived, since only its seal can tell a successor to resolve the alert.
    # A run that closes without its start may have begun in another partition, whose worker needs this part.
    is_split = run.closing and any(chain[0].seq for chain in assessment.graph.chains.values())
    archive = (
        archive or is_split or settled or run.progress is not None or not codes.keys() <= (run.raised or {}).keys()
    )
    if archive and merged.events and signer:
        seal = _seal(merged.seal, assessment, state, codes, signer)
        bundle = _bundle_to_add(stored, fresh, seal)
    judged = project(assessment, merged, state, findings, extras)._replace(
        seal=seal, release=_release_in(assessment), alerts=_alerts(assessment, stored, run.raised or {}, raised)
    )
    return Judgement(
        judged=judged,
        bundle=bundle,
        archived=archive,
        settled=settled,
        raised=codes or None,
        progress=Progress.after(assessment.graph, judged.run, codes.values())
        if archive and signer and not settled
        else None,
        is_in_pieces=bundle is not None and stored.objects >= _MAX_PIECES,
        claims=not (stored.objects or key.is_record or _is_imported(assessment)),
    )


def _is_imported(assessment: Assessment) -> bool:
    """An imported run's folder is always listed before the run is stored, so its name needs no claim."""
    graph = assessment.graph
    return bool(graph.of(bodies.Span)) or (graph.task is not None and graph.task.body.source != "native")


def count_new_events(stored: Marked, run: OpenRun, progress: Progress, extras: rows.Extras) -> Judgement:
    """Archive and count the events that a long run has gained, without reading the rest."""
    events = stored.obey_markers(run.events())
    progress, judged = progress.advanced(stored, events, extras)
    bundle = Bundle(stored.key, stored_order(events)) if events else None
    return Judgement(judged=judged, bundle=bundle, archived=True, settled=False, raised=run.raised, progress=progress)


def list_open_run(key: StreamKey, run: OpenRun, invariants: Sequence[Invariant], extras: rows.Extras) -> Judgement:
    """Rows for a run of which nothing is stored yet. Its words wait for its end, and until then every search reads it.

    Where its new events can change only its counts, the earlier ones are not looked at again.
    """
    events = run.events(run.judged_at) if run.listed_row and not (invariants or run.urgent) else []
    if events and all(isinstance(event.body, _ONLY_COUNTED) for event in events):
        judged = rows.with_new_events(orjson.loads(run.listed_row), Lineage(key, events), Marked(key=key), extras)
        return Judgement(judged=judged, bundle=None, archived=False, settled=False, raised=None)
    unindexed = extras._replace(index_words=rows.NO_EXTRAS.index_words)
    return judge(Evidence(key=key), run, archive=False, invariants=invariants, signer=None, extras=unindexed)


def unjudged_bundle(stored: Marked, run: OpenRun) -> Bundle | None:
    events = stored.obey_markers(run.events())
    return Bundle(stored.key, stored_order(events)) if events else None


def _bundle_to_add(stored: Evidence, events: Sequence[Event[bodies.Body]], seal: SignedSeal | None) -> Bundle | None:
    manifests = [seal.raw] if seal and seal is not stored.seal else []
    return Bundle(stored.key, stored_order(events), manifests) if events or manifests else None


def _seal(
    previous: SignedSeal | None, assessment: Assessment, state: State, raised: Mapping[str, str], signer: dsse.Signer
) -> SignedSeal:
    manifest = assessment.manifest
    if previous and previous.seal.manifest.says_the_same_as(manifest) and previous.seal.state == state:
        return previous
    if previous and not _extends(previous.seal.manifest, assessment):
        return previous  # evidence was removed or altered, which a new signature must not hide
    codes = dict(list(raised.items())[:_MAX_RAISED])
    described = Seal(manifest=manifest, state=state, previous=previous and previous.sha256, raised=codes)
    return sign_seal(described, signer)


def _extends(earlier: ReplayManifest, assessment: Assessment) -> bool:
    hashes = {event.hash.hex() for event in assessment.graph.events}
    return len(hashes) >= earlier.events and all(writer.head in hashes for writer in earlier.writers)


def _too_large_to_judge(stored: Evidence, run: OpenRun, signer: dsse.Signer | None) -> Judgement:
    """Keep the evidence of a run that is too large to judge here, and say so."""
    finding = Finding(Code.RUN_TOO_LARGE, "the run does not fit this worker's memory budget", artifact="judgement")
    # Sequence numbers bound the count from below, so a later full judgement still replaces this row.
    at_least = sum({event.writer: event.seq + 1 for event in run.events()}.values())
    row = rows.bare_run_row(stored.key, "open", max(rows.version_of(at_least, stored, "open") - 1, 1), [finding])
    judged = Judged(stored.key, row | {"events": stored.unread + len(run.held)})
    bundle = unjudged_bundle(stored, run) if signer else None
    return Judgement(judged=judged, bundle=bundle, archived=True, settled=run.ended or run.closing, raised=run.raised)


def is_reportable(finding: Finding, state: State) -> bool:
    return state != "open" or finding.code not in _NORMAL_WHILE_OPEN


def project(
    assessment: Assessment, evidence: Evidence, state: State, findings: Sequence[Finding], extras: rows.Extras
) -> Judged:
    graph = assessment.graph
    costs, words = rows.costs_of(graph, extras, state), None if graph.key.is_record else extras.index_words(graph)
    run = rows.run_row(assessment, evidence, state, findings, costs)
    run["word_key"] = words.key_id if words else ""
    events = rows.event_rows(graph, run["version"], costs) if extras.has_event_rows or graph.key.is_record else ()
    return Judged(evidence.key, run, list(events), words=words)


def _release_in(assessment: Assessment) -> bytes | None:
    graph = assessment.graph
    documents = graph.of(bodies.Document) if graph.key.kind is StreamKind.RELEASE and assessment.sealed else ()
    return graph.payloads.get(documents[0], "document") if documents else None


def alert_of(key: StreamKey, release: str, status: str, finding: dict[str, Any]) -> dict[str, Any]:
    return {"version": 1, "status": status, "tenant": key.tenant, "run_id": key.run_id, "release": release, **finding}


def _alerts(
    assessment: Assessment, stored: Evidence, sent: dict[str, str], raised: Mapping[str, Finding]
) -> list[dict[str, Any]]:
    """A finding is sent again after a redelivery, since the first sending may have failed. Its id is the same."""
    key, task = stored.key, assessment.graph.task
    release = task.body.release if task else ""
    before = {name: code for signed in stored.seals for name, code in signed.seal.raised.items()} | sent
    present = {finding.id(key) for finding in assessment.findings} if before else set()
    alerts = [alert_of(key, release, "firing", f.describe(key)) for name, f in raised.items() if name not in sent]
    cured = {name: code for name, code in before.items() if name not in present and name not in raised}
    return alerts + [alert_of(key, release, "resolved", {"id": name, "code": code}) for name, code in cured.items()]
