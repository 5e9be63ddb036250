"""Lowering, holds and erasure: the only code that deletes.

Each writes a permanent signed marker first, then any replacement, and removes the original last. Readers and workers
obey the marker, so a crash in between, or a stale worker's late write, leaves only something for `sweep` to remove.
"""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.deployment.progress import tracked
from backtrail.errors import InputError
from backtrail.producers.fingerprints import subject_fingerprint
from backtrail.schemas import dsse
from backtrail.schemas.bodies import Retention
from backtrail.schemas.bundle import Bundle
from backtrail.schemas.evidence import Evidence
from backtrail.schemas.keys import RunKey
from backtrail.schemas.manifests import Marker, sign_marker
from backtrail.sinks.archive import is_marker

Action = Literal["lower", "erase", "hold", "unhold"]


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
    fingerprints = {
        tenant: subject_fingerprint(deployment.redactor, tenant, subject) for tenant in deployment.tenants()
    }
    return [run.key for run in deployment.summaries() if fingerprints.get(run.key.tenant) in run.subjects]


def streams_of_tenant(deployment: Deployment, tenant: str) -> list[RunKey]:
    """Its runs and, unless a held run still needs them, its releases and environments. Access logs stay."""
    runs = list(deployment.keys("run", tenant))
    if any(markers_of(deployment, key).held for key in runs):
        return runs
    return runs + [key for kind in ("release", "environment", "promotion") for key in deployment.keys(kind, tenant)]


def apply(deployment: Deployment, changes: Sequence[Change], purpose: str) -> None:
    """A run's replays quote it, so they are lowered and erased with it."""
    changes = [change for change in changes if not change.held]
    label, touched = deployment.redactor.label, []
    deployment.log_access([change.key for change in changes if change.action == "erase"], "erase", purpose)
    with deployment.spooling() as sink:
        for change in tracked(changes, "applying retention"):
            marker = Marker(
                action=change.action,
                tier=change.tier,
                time_us=time.time_ns() // 1000,
                actor=label(deployment.actor),
                purpose=label(purpose),
            )
            deletes = change.action in ("lower", "erase")
            for key in (change.key, *(replays_of(deployment, change.key) if deletes else ())):
                _mark(deployment, key, marker)
                if deletes:
                    sweep(deployment, key)
                    touched.append(key)
            body = Retention(change.key.run_id, change.action, change.tier, marker.actor)
            deployment.record(sink, change.key.tenant, "retention", body)
    deployment.reproject(touched)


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
