"""Lowering, holds and erasure: the only code that deletes.

Each writes a permanent signed marker first, then any replacement, and removes the original last. Readers and workers
obey the marker, so a crash in between, or a stale worker's late write, leaves only something for `sweep` to remove.
Releases and environments get no marker: their content names them, so one would refuse every later run of the same code.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.evidence.description import description_of
from backtrail.evidence.event_set import EventSet
from backtrail.evidence.gathering import Marked
from backtrail.producers.redaction.fingerprints import subject_fingerprint
from backtrail.schemas.bodies import Retention
from backtrail.schemas.keys import KEEPING, StreamKey, StreamKind
from backtrail.schemas.manifests import Marker, sign_marker
from backtrail.schemas.wire import dsse
from backtrail.schemas.wire.bundle import Bundle

Action = Literal["lower", "erase", "hold", "unhold"]


class Change(NamedTuple):
    key: StreamKey
    action: Action
    tier: int = 0
    held: bool = False  # a legal hold stands in its way


def _is_held(deployment: Deployment, key: StreamKey) -> bool:
    return deployment.store.status([key])[0].held


def due_for_lowering(deployment: Deployment) -> Iterator[Change]:
    rules, now_us = deployment.settings.retention, time.time() * 1e6
    if not rules:
        raise InputError("no policy is set; add a [[retention]] table with `after_days` and `tier` to backtrail.toml")
    for run in deployment.summaries():
        age_days = (now_us - run.ended_us) / 86_400e6
        tier = min(
            (r.tier for r in rules if r.after_days <= age_days and r.tenant in (None, run.key.tenant)), default=3
        )
        if tier < run.tier and run.state != "open":
            yield Change(run.key, "lower", tier, _is_held(deployment, run.key))


def erasures(deployment: Deployment, keys: Sequence[StreamKey]) -> list[Change]:
    return [Change(stream.key, "erase", held=stream.held) for stream in deployment.store.status(keys)]


def runs_of_subject(deployment: Deployment, subject: str) -> list[StreamKey]:
    """The archive has the last word: a run that ClickHouse lacks, or has only a bare row for, is read from it."""
    prints = {
        tenant: subject_fingerprint(deployment.journal.redactor, tenant, subject)
        for tenant in deployment.reader.tenants()
    }
    known = {run.key: prints.get(run.key.tenant) in run.subjects for run in deployment.summaries() if run.ended_us}
    for key in tracked([key for key in deployment.reader.keys() if key not in known], "reading runs that have no row"):
        about = description_of(EventSet(key, deployment.store.load(key).events))
        known[key] = prints.get(key.tenant) in about.subjects
    return [key for key, matches in known.items() if matches]


def streams_of_tenant(deployment: Deployment, tenant: str) -> list[StreamKey]:
    """Its runs and, unless a held run still needs them, its releases and environments. Access logs stay."""
    runs = list(deployment.reader.keys(StreamKind.RUN, tenant))
    if any(run.held for run in deployment.store.status(runs)):
        return runs
    kinds = [kind for kind, keeping in KEEPING.items() if keeping.goes_with_its_tenant]
    records, erased_anyway = (key for kind in kinds for key in deployment.reader.keys(kind, tenant)), set(runs)
    return runs + [key for key in records if key.owning_run not in erased_anyway]


def apply(deployment: Deployment, changes: Sequence[Change], purpose: str) -> list[Change]:
    """Return the changes as they turned out: a hold that is placed while this runs still keeps its run."""
    deployment.journal.log_access([c.key for c in changes if c.action == "erase" and not c.held], "erase", purpose)
    label, done, touched, holding = deployment.journal.redactor.label, [], [], set()
    with deployment.journal.spooling() as sink:
        for change in tracked(changes, "applying retention"):
            key, deletes = change.key, change.action in ("lower", "erase")
            held = key.tenant in holding if key.is_record else change.held or (deletes and _is_held(deployment, key))
            done.append(change._replace(held=held))
            if held:
                holding.add(key.tenant)
                continue
            actor, now_us = label(deployment.settings.own_actor), time.time_ns() // 1000
            marker = Marker(action=change.action, tier=change.tier, time_us=now_us, actor=actor, purpose=label(purpose))
            if deletes:
                touched += [_delete(deployment, each, marker) for each in (key, *records_about(deployment, key))]
            else:
                _mark(deployment, key, marker)
            logged = Retention(name=key.run_id, action=change.action, tier=change.tier, actor=actor)
            deployment.journal.record(sink, key.tenant, StreamKind.RETENTION, logged)
    deployment.reproject(touched)
    return done


def _delete(deployment: Deployment, key: StreamKey, marker: Marker) -> StreamKey:
    if KEEPING[key.kind].is_document:
        deployment.store.erase(key)
    else:
        _mark(deployment, key, marker)
        sweep(deployment, key)
    return key


def records_about(deployment: Deployment, key: StreamKey) -> list[StreamKey]:
    """The records that are lowered and erased with this run."""
    kinds = [] if key.is_record else [kind for kind, keeping in KEEPING.items() if keeping.goes_with_its_run]
    return [record for kind in kinds for record in deployment.store.keys(key.tenant, kind, key.run_id)]


def _mark(deployment: Deployment, key: StreamKey, marker: Marker) -> None:
    evidence = deployment.store.load(key)
    manifest = evidence.seal.sha256 if evidence.seal else "0" * 64
    deployment.store.append([Bundle(key, markers=[sign_marker(key, manifest, marker, deployment.keyring.signer)])])


def sweep(deployment: Deployment, key: StreamKey) -> bool:
    """Remove whatever a stream's markers, or those of its run, forbid, and say if there was any.

    A marker that nobody trusted signed deletes nothing.
    """
    statuses, trust = deployment.store.status(list(filter(None, (key, key.owning_run)))), deployment.keyring.trust()
    markers = (signed for status in statuses for signed in status.markers)
    trusted = [s for s in markers if dsse.standing(dsse.parse_envelope(s.raw), trust) == "trusted"]
    marked = Marked(key=key, markers=trusted)
    if marked.erased:
        return deployment.store.erase(key)
    was_lowered = marked.lowered_to is not None and deployment.store.rewrite(key, marked.obey_markers)
    return deployment.store.apply_tier_limit(key) or was_lowered
