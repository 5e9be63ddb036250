"""Audits: re-check the store as it is today, and look across runs.

What an audit finds is written as events, like any other fact, so it survives a rebuild. Only changes are written.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError, MissingExtraError
from backtrail.evidence.retention_rules import is_left_out_on_purpose, row_is_behind
from backtrail.evidence.verification import TAMPERING, Verification
from backtrail.governance.checkpoints import Checkpoint, against_checkpoint
from backtrail.governance.retention import Change, apply, records_about, sweep
from backtrail.producers.log.documents import new_record_key
from backtrail.producers.log.writer import Writer
from backtrail.queries.audits import cross_run_findings, found_by_the_processor, latest_audits_with_findings
from backtrail.queries.runs import releases_of
from backtrail.schemas.bodies import Audit
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse
from backtrail.stream_processors.judgement import alert_of

RELEASE_GRACE_S: Final = 60  # a release travels on another partition than the runs that name it
_MAX_FINDINGS: Final = 100
_EVENTS_A_RECORD: Final = 1000


class Result(NamedTuple):
    findings: Sequence[Finding]
    payloads_available: int = 0


class Audited(NamedTuple):
    checked: int
    swept: int
    findings: dict[StreamKey, list[Finding]]
    skipped: str  # why there was no look across runs


def audit(deployment: Deployment, *, store: bool, checkpoint: Checkpoint | None) -> Audited:
    scopes: dict[str, dict[StreamKey, Result]] = {}
    checked, swept = 0, list[StreamKey]()
    if store:
        scopes["store"], checked, swept = _check_store(deployment)
    if checkpoint:
        scopes["checkpoint"] = _check_checkpoint(deployment, checkpoint)
    deployment.catch_up()
    skipped, before, judged, releases, leftovers = "", [], set(), {}, []
    try:
        with deployment.warehouse() as warehouse:
            scopes["fleet"] = _across_runs(warehouse, RELEASE_GRACE_S if deployment.settings.kafka else 0)
            before, judged = latest_audits_with_findings(warehouse), found_by_the_processor(warehouse)
            concerned = [*map(_key_of, before), *(key for results in scopes.values() for key in results)]
            releases = releases_of(warehouse, concerned)
            leftovers = warehouse.unpurged() if store else []
    except MissingExtraError as error:
        skipped = str(error)

    is_visible = deployment.reader.is_visible

    if swept := sorted({*swept, *filter(is_visible, leftovers)}):
        deployment.reproject(swept)
    found: dict[StreamKey, dict[str, Finding]] = defaultdict(dict)
    for scope, results in scopes.items():
        results = {key: result for key, result in results.items() if is_visible(key)}
        earlier = {_key_of(row): row for row in before if row["scope"] == scope and is_visible(_key_of(row))}
        _publish(deployment, scope, results, earlier, judged, releases)
        for key, result in results.items():
            found[key].update((finding.id(key), finding) for finding in result.findings)
    swept_runs = {key.owning_run or key for key in swept}
    return Audited(checked, len(swept_runs), {key: list(each.values()) for key, each in found.items()}, skipped)


def _key_of(row: Row) -> StreamKey:
    return StreamKey(row["tenant"], row["run_id"])


def _check_store(deployment: Deployment) -> tuple[dict[StreamKey, Result], int, list[StreamKey]]:
    """Returns what was found, how many runs were checked, and the streams whose other copies are out of date."""
    rows = {run.key: run for run in deployment.summaries()}
    projected = {key: run.events for key, run in rows.items() if run.state != "open"}
    keys, results, swept = sorted({*deployment.reader.keys(None), *projected}), {}, []
    for key in tracked(keys, "auditing"):
        swept += [key] * sweep(deployment, key)
        try:
            verified = deployment.reader.verify(key)
        except EvidenceMissingError:
            results[key] = Result([Finding(Code.RUN_DELETED, "the run is known, and its bundle is not in the store")])
            continue
        if verified.evidence.erased and verified.signed:
            _erase_late_records(deployment, key)
        if key in rows and verified.signed and row_is_behind(verified.evidence, rows[key].tier):
            swept += [*records_about(deployment, key), key]
        if findings := _wrong_with(verified, projected.get(key, 0)):
            results[key] = Result(findings, verified.assessment.counts["payloads_available"])
    return results, sum(not key.is_record for key in keys), swept


def _is_intended(finding: Finding, verified: Verification) -> bool:
    """An erased run, or a payload that the run's tier leaves out, is missing for a replay but is no fault of the store."""
    graph = verified.graph
    if finding.code != Code.MISSING_OBSERVATION.name:
        return finding.code == Code.RUN_ERASED.name
    event = graph.by_id.get(finding.events[0]) if finding.events else None
    ref = event.refs.get(finding.about) if event else None
    if ref is None or graph.task is None:
        return False
    return is_left_out_on_purpose(
        payload_tier=ref["tier"], run_tier=graph.task.body.tier, lowered_to=verified.evidence.lowered_to
    )


def _wrong_with(verified: Verification, events_at_its_end: int) -> list[Finding]:
    """A run whose last object was damaged or removed reads as open, so being open excuses only what is missing."""
    findings = [f for f in verified.findings if f.severity is not Severity.NOTICE and not _is_intended(f, verified)]
    if verified.state == "open" or verified.evidence.key.is_record:
        findings = [f for f in findings if f.code in TAMPERING or f.code == Code.SIGNER_UNTRUSTED.name]
    stored = len(verified.graph.events)
    if stored < events_at_its_end and verified.intact and not verified.evidence.erased:
        detail = f"the run ended with {events_at_its_end} events, and the store holds {stored}"
        findings.append(Finding(Code.RUN_ROLLED_BACK, detail))
    return findings


def _erase_late_records(deployment: Deployment, key: StreamKey) -> None:
    late = [record.key for record in deployment.store.status(records_about(deployment, key)) if not record.erased]
    if late and deployment.keyring.can_sign:
        apply(deployment, [Change(record, "erase") for record in late], "a record of an erased run")


def _check_checkpoint(deployment: Deployment, checkpoint: Checkpoint) -> dict[StreamKey, Result]:
    results = {}
    for key, seen in tracked(list(checkpoint.entries().items()), "checking the checkpoint"):
        if deployment.reader.is_visible(key):
            results[key] = Result(list(against_checkpoint(deployment.store.load(key), seen)))
    return {key: result for key, result in results.items() if result.findings}


def _across_runs(warehouse: Warehouse, grace_s: float) -> dict[StreamKey, Result]:
    found: dict[StreamKey, list[Finding]] = defaultdict(list)
    for key, finding in cross_run_findings(warehouse, ended_before_us=int((time.time() - grace_s) * 1e6)):
        found[key].append(finding)
    return {key: Result(findings) for key, findings in found.items()}


def _publish(
    deployment: Deployment,
    scope: str,
    results: Mapping[StreamKey, Result],
    earlier: Mapping[StreamKey, Row],
    judged: set[str],
    releases: Mapping[StreamKey, str],
) -> None:
    """Alerts go before the record, so that a crash between the two repeats them rather than loses them."""
    bodies: dict[str, list[Audit]] = defaultdict(list)
    alerts: list[dict[str, Any]] = []
    for key in sorted({*results, *earlier}):
        result, row, release = results.get(key, Result([])), earlier.get(key), releases.get(key, "")
        before = dict(zip(row["ids"], zip(row["codes"], row["severities"], strict=True), strict=True)) if row else {}
        findings = [f for f in result.findings[:_MAX_FINDINGS] if f.severity is not Severity.NOTICE]
        news = {name: f for f in findings if (name := f.id(key)) not in judged or name in before}
        if news.keys() == before.keys():
            continue
        alerts += [
            alert_of(key, release, "firing", f.describe(key))
            for n, f in news.items()
            if n not in before and f.pages(True)
        ]
        alerts += [
            alert_of(key, release, "resolved", {"id": name, "code": code})
            for name, (code, severity) in before.items()
            if name not in news and Finding(code, severity=severity).pages(True)
        ]
        listed = list(news.values())
        bodies[key.tenant].append(
            Audit(
                name=key.run_id,
                scope=scope,
                intact=all(f.code not in TAMPERING and not f.code.startswith("RUN_") for f in listed),
                payloads_available=result.payloads_available,
                finding_ids=list(news),
                codes=[f.code for f in listed],
                severities=[f.severity.value for f in listed],
                details=[f.detail for f in listed],
                remedies=[f.remedy for f in listed],
                event_ids=[" ".join(f.events) for f in listed],
            )
        )
    deployment.alert(alerts)
    with deployment.journal.spooling() as sink:
        for tenant, audits in bodies.items():
            for start in range(0, len(audits), _EVENTS_A_RECORD):
                writer = Writer(new_record_key(tenant, StreamKind.AUDIT, scope), sink, None)
                for body in audits[start : start + _EVENTS_A_RECORD]:
                    writer.emit(body)
                writer.close()
