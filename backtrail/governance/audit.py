"""Audits: re-check the store as it is today, and look across runs.

What an audit finds is written as events, like any other fact, so it survives a rebuild. Only changes are written.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.deployment.progress import tracked
from backtrail.errors import EvidenceMissingError, MissingExtraError
from backtrail.governance.checkpoints import Checkpoint, against_checkpoint
from backtrail.governance.retention import Change, apply, markers_of, replays_of, sweep
from backtrail.producers.records import record_key
from backtrail.producers.writer import Writer
from backtrail.schemas.bodies import Audit
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.keys import RunKey
from backtrail.sinks.warehouse import Row, Warehouse
from backtrail.stream_processors.judgement import alert_of
from backtrail.stream_processors.rules import CLOCK_SKEW_US
from backtrail.stream_processors.verification import TAMPERING, Verification, unresolved_release

RELEASE_GRACE_S: Final = 60  # a release travels on another partition than the runs that name it
_MAX_FINDINGS: Final = 100
_EVENTS_A_RECORD: Final = 1000

_DUPLICATE_COMMITS: Final = """
SELECT tenant, name, operation_id, arraySort(groupArray(1000)((time, run_id, event_id))) AS commits
FROM side_effects WHERE state = 'committed' AND effect = 'declared' AND operation_id != ''
GROUP BY tenant, name, operation_id
HAVING uniqExact(run_id) > 1 AND uniqExact(if(idempotency_key = '', concat(run_id, attempt_id), idempotency_key)) > 1"""
_UNRESOLVED_RELEASES: Final = """
SELECT tenant, run_id, release, task_event FROM run_rows FINAL
WHERE match(release, '^[0-9a-f]+$') AND length(release) = 64 AND ended_us < {before_us:Int64}
  AND (tenant, concat('release:', release)) NOT IN (SELECT tenant, record_id FROM _records WHERE kind = 'DOCUMENT')"""
_SUPERSEDED_MEMORY: Final = """
WITH memory AS (
    SELECT tenant, run_id, event_id, name, JSONExtractString(body, 'access') AS access,
           JSONExtractString(body, 'sha256') AS content,
           coalesce(JSONExtract(body, 'as_of_us', 'Nullable(Int64)'), toUnixTimestamp64Micro(time)) AS at_us
    FROM events WHERE kind = 'MEMORY')
SELECT r.tenant AS tenant, r.run_id AS run_id, r.event_id AS event_id, r.name AS name,
       argMaxIf(w.run_id, w.at_us, w.at_us < r.at_us - {skew_us:Int64}) AS writer
FROM memory AS r JOIN memory AS w ON w.tenant = r.tenant AND w.name = r.name
WHERE r.access = 'read' AND w.access = 'write' AND w.at_us <= r.at_us + {skew_us:Int64}
GROUP BY tenant, run_id, event_id, name
HAVING countIf(w.content = r.content) > 0
   AND maxIf(w.at_us, w.content = r.content) < maxIf(w.at_us, w.at_us < r.at_us - {skew_us:Int64})"""


class Result(NamedTuple):
    findings: Sequence[Finding]
    payloads_available: int = 0


class Audited(NamedTuple):
    checked: int
    swept: int
    findings: dict[RunKey, list[Finding]]
    skipped: str  # why there was no look across runs


def audit(deployment: Deployment, *, store: bool, checkpoint: Checkpoint | None) -> Audited:
    scopes: dict[str, dict[RunKey, Result]] = {}
    checked, swept = 0, list[RunKey]()
    if store:
        scopes["store"], checked, swept = _check_store(deployment)
    if checkpoint:
        scopes["checkpoint"] = _check_checkpoint(deployment, checkpoint)
    deployment.catch_up()
    skipped, before, judged, releases, leftovers = "", [], set(), {}, []
    try:
        with deployment.warehouse() as warehouse:
            scopes["fleet"] = _across_runs(warehouse, RELEASE_GRACE_S if deployment.settings.kafka else 0)
            before = warehouse.query("SELECT * EXCEPT latest FROM _audits WHERE notEmpty(ids)")
            sql = "SELECT finding_id FROM _findings WHERE found_by = 'processor' AND severity != 'notice'"
            judged = {row["finding_id"] for row in warehouse.query(sql)}
            concerned = [*map(_key_of, before), *(key for results in scopes.values() for key in results)]
            releases = warehouse.releases_of(concerned)
            leftovers = warehouse.unpurged() if store else []
    except MissingExtraError as error:
        skipped = str(error)

    def is_visible(key: RunKey) -> bool:
        return deployment.settings.tenant in (None, key.tenant)

    if swept := sorted({*swept, *filter(is_visible, leftovers)}):
        deployment.reproject(swept)
    found: dict[RunKey, dict[str, Finding]] = defaultdict(dict)
    for scope, results in scopes.items():
        results = {key: result for key, result in results.items() if is_visible(key)}
        earlier = {_key_of(row): row for row in before if row["scope"] == scope and is_visible(_key_of(row))}
        _publish(deployment, scope, results, earlier, judged, releases)
        for key, result in results.items():
            found[key].update((finding.id(key), finding) for finding in result.findings)
    return Audited(checked, len(swept), {key: list(findings.values()) for key, findings in found.items()}, skipped)


def _key_of(row: Row) -> RunKey:
    return RunKey(row["tenant"], row["run_id"])


def _check_store(deployment: Deployment) -> tuple[dict[RunKey, Result], int, list[RunKey]]:
    """Returns what was found, how many runs were checked, and the streams whose other copies are out of date."""
    projected = {run.key: run.events for run in deployment.summaries() if run.state != "open"}
    keys, results, swept = sorted({*deployment.keys(""), *projected}), {}, []
    for key in tracked(keys, "auditing"):
        swept += [key] * sweep(deployment, key)
        try:
            verified = deployment.verify(key)
        except EvidenceMissingError:
            results[key] = Result([Finding(Code.RUN_DELETED, "the run is known, and its bundle is not in the store")])
            continue
        if verified.evidence.erased and verified.signed:
            _erase_late_replays(deployment, key)
            swept += [key] * (key in projected)
        if findings := _wrong_with(verified, projected.get(key, 0)):
            results[key] = Result(findings, verified.assessment.counts["payloads_available"])
    return results, sum(not key.is_record for key in keys), swept


def _wrong_with(verified: Verification, events_at_its_end: int) -> list[Finding]:
    """A run whose last object was damaged or removed reads as open, so being open excuses only what is missing."""
    findings = [f for f in verified.findings if f.severity is not Severity.NOTICE and f.code != Code.RUN_ERASED.name]
    if verified.state == "open" or verified.evidence.key.is_record:
        findings = [f for f in findings if f.code in TAMPERING or f.code == Code.SIGNER_UNTRUSTED.name]
    stored = len(verified.graph.events)
    if stored < events_at_its_end and verified.intact and not verified.evidence.erased:
        detail = f"the run ended with {events_at_its_end} events, and the store holds {stored}"
        findings.append(Finding(Code.RUN_ROLLED_BACK, detail))
    return findings


def _erase_late_replays(deployment: Deployment, key: RunKey) -> None:
    late = [record for record in replays_of(deployment, key) if not markers_of(deployment, record).erased]
    if late and deployment.keyring.can_sign:
        apply(deployment, [Change(record, "erase") for record in late], "a replay of an erased run")


def _check_checkpoint(deployment: Deployment, checkpoint: Checkpoint) -> dict[RunKey, Result]:
    results = {}
    for key, seen in tracked(list(checkpoint.entries().items()), "checking the checkpoint"):
        if deployment.settings.tenant in (None, key.tenant):
            results[key] = Result(list(against_checkpoint(deployment.archive.load(key), seen)))
    return {key: result for key, result in results.items() if result.findings}


def _across_runs(warehouse: Warehouse, grace_s: float) -> dict[RunKey, Result]:
    found: dict[RunKey, list[Finding]] = defaultdict(list)
    for key, finding in _cross_run_findings(warehouse, grace_s):
        found[key].append(finding)
    return {key: Result(findings) for key, findings in found.items()}


def _cross_run_findings(warehouse: Warehouse, grace_s: float) -> Iterator[tuple[RunKey, Finding]]:
    for row in warehouse.query(_DUPLICATE_COMMITS):
        (_, first, _), *later = row["commits"]
        for run_id, event_id in {
            run_id: event_id for _, run_id, event_id in reversed(later) if run_id != first
        }.items():
            detail = f"{row['name']} committed operation {row['operation_id']}, which run {first} had already committed"
            yield (
                RunKey(row["tenant"], run_id),
                Finding(Code.DUPLICATE_COMMIT, detail, at=event_id, about="across runs"),
            )
    for row in warehouse.query(_UNRESOLVED_RELEASES, before_us=int((time.time() - grace_s) * 1e6)):
        yield RunKey(row["tenant"], row["run_id"]), unresolved_release(row["release"], row["task_event"])
    for row in warehouse.query(_SUPERSEDED_MEMORY, skew_us=CLOCK_SKEW_US):
        detail = f"memory {row['name']} had already been rewritten by run {row['writer']}"
        yield RunKey(row["tenant"], row["run_id"]), Finding(Code.MEMORY_TEMPORAL_LEAKAGE, detail, at=row["event_id"])


def _publish(
    deployment: Deployment,
    scope: str,
    results: Mapping[RunKey, Result],
    earlier: Mapping[RunKey, Row],
    judged: set[str],
    releases: Mapping[RunKey, str],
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
        bodies[key.tenant].append(Audit(
            key.run_id, scope, all(f.code not in TAMPERING and not f.code.startswith("RUN_") for f in listed),
            result.payloads_available, list(news), [f.code for f in listed], [f.severity.value for f in listed],
            [f.detail for f in listed], [f.remedy for f in listed], [" ".join(f.events) for f in listed],
        ))  # fmt: skip
    deployment.alert(alerts)
    with deployment.spooling() as sink:
        for tenant, audits in bodies.items():
            for start in range(0, len(audits), _EVENTS_A_RECORD):
                writer = Writer(record_key(tenant, "audit", scope), sink, None)
                for body in audits[start : start + _EVENTS_A_RECORD]:
                    writer.emit(body)
                writer.close()
