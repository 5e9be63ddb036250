"""Lowering, holds and erasure: the only code that deletes.

Each writes a permanent signed marker first, then any replacement, and removes the original last. Readers and workers
obey the marker, so a crash in between, or a stale worker's late write, leaves only something for `sweep` to remove.
Releases and environments get no marker: their content names them, so one would refuse every later run of the same code.
"""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Final, Literal, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.deployment.progress import tracked
from backtrail.errors import InputError
from backtrail.producers.fingerprints import subject_fingerprint
from backtrail.schemas import dsse
from backtrail.schemas.bodies import Retention, Task
from backtrail.schemas.bundle import Bundle
from backtrail.schemas.evidence import Evidence
from backtrail.schemas.keys import RunKey
from backtrail.schemas.manifests import Marker, sign_marker
from backtrail.sinks.archive import is_marker

Action = Literal["lower", "erase", "hold", "unhold"]
_DOCUMENTS: Final = ("release", "environment")


class Change(NamedTuple):
    key: RunKey
    action: Action
    tier: int = 0
    held: bool = False  # a legal hold stands in its way


def markers_of(deployment: Deployment, key: RunKey) -> Evidence:
    return deployment.archive.load(key, lambda *_: False)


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
            yield Change(run.key, "lower", tier, markers_of(deployment, run.key).held)


def erasures(deployment: Deployment, keys: Sequence[RunKey]) -> list[Change]:
    return [Change(key, "erase", held=markers_of(deployment, key).held) for key in keys]


def runs_of_subject(deployment: Deployment, subject: str) -> list[RunKey]:
    """The archive has the last word: a run that ClickHouse lacks, or has only a bare row for, is read from it."""
    prints = {tenant: subject_fingerprint(deployment.redactor, tenant, subject) for tenant in deployment.tenants()}
    known = {run.key: prints.get(run.key.tenant) in run.subjects for run in deployment.summaries() if run.ended_us}
    for key in tracked([key for key in deployment.keys() if key not in known], "reading runs that have no row"):
        bodies = (event.body for event in deployment.archive.load(key).events)
        known[key] = any(isinstance(body, Task) and prints.get(key.tenant) in body.subjects for body in bodies)
    return [key for key, matches in known.items() if matches]


def streams_of_tenant(deployment: Deployment, tenant: str) -> list[RunKey]:
    """Its runs and, unless a held run still needs them, its releases and environments. Access logs stay."""
    runs = list(deployment.keys("run", tenant))
    if any(markers_of(deployment, key).held for key in runs):
        return runs
    return runs + [key for kind in (*_DOCUMENTS, "promotion") for key in deployment.keys(kind, tenant)]


def apply(deployment: Deployment, changes: Sequence[Change], purpose: str) -> list[Change]:
    """Return the changes as they turned out: a hold that is placed while this runs still keeps its run."""
    deployment.log_access([c.key for c in changes if c.action == "erase" and not c.held], "erase", purpose)
    label, done, touched, holding = deployment.redactor.label, [], [], set()
    with deployment.spooling() as sink:
        for change in tracked(changes, "applying retention"):
            key, deletes = change.key, change.action in ("lower", "erase")
            held = (
                key.tenant in holding
                if key.is_record
                else change.held or (deletes and markers_of(deployment, key).held)
            )
            done.append(change._replace(held=held))
            if held:
                holding.add(key.tenant)
                continue
            actor, now_us = label(deployment.actor), time.time_ns() // 1000
            marker = Marker(action=change.action, tier=change.tier, time_us=now_us, actor=actor, purpose=label(purpose))
            if deletes:  # a run's replays quote it, so they are lowered and erased with it
                touched += [_delete(deployment, each, marker) for each in (key, *replays_of(deployment, key))]
            else:
                _mark(deployment, key, marker)
            deployment.record(sink, key.tenant, "retention", Retention(key.run_id, change.action, change.tier, actor))
    deployment.reproject(touched)
    return done


def _delete(deployment: Deployment, key: RunKey, marker: Marker) -> RunKey:
    if key.is_record and key.run_id.partition(":")[0] in _DOCUMENTS:
        for name in deployment.archive.names(key):
            deployment.archive.blobs.delete(name)
    else:
        _mark(deployment, key, marker)
        sweep(deployment, key)
    return key


def replays_of(deployment: Deployment, key: RunKey) -> list[RunKey]:
    return [] if key.is_record else list(deployment.archive.keys(f"{key.tenant}/replay/{key.run_id}/"))


def _mark(deployment: Deployment, key: RunKey, marker: Marker) -> None:
    evidence = deployment.archive.load(key)
    manifest = evidence.seal.sha256 if evidence.seal else "0" * 64
    deployment.archive.add(Bundle(key, markers=[sign_marker(key, manifest, marker, deployment.keyring.signer)]))


def sweep(deployment: Deployment, key: RunKey) -> bool:
    """Remove whatever the run's markers forbid, and say if there was any.

    A marker that nobody trusted signed deletes nothing.
    """
    archive, trust = deployment.archive, deployment.keyring.trust()
    names = archive.names(key)
    markers = list(filter(is_marker, names))
    marked = archive.read(key, markers)[0]
    trusted = [s for s in marked.markers if dsse.standing(dsse.parse_envelope(s.raw), trust) == "trusted"]
    marked = dataclasses.replace(marked, markers=trusted)
    removed = False
    for name in (name for name in names if name not in markers and (marked.erased or marked.lowered_to is not None)):
        if not marked.erased:
            stored = archive.read(key, [name])[0]
            lowered = dataclasses.replace(stored, events=marked.obey_markers(stored.events)).bundle()
            if stored.damage or lowered == stored.bundle():
                continue
            archive.add(lowered)
        archive.blobs.delete(name)
        removed = True
    return removed
