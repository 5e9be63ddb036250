"""Lowering, holds and erasure: the only code that deletes.

A command may be stopped at any point, so each batch of changes is made in this order:

1. The changes are logged, and the log is delivered. If the bucket is lost, `rebuild --store` finds them there.
2. Each run gets a permanent signed marker, which readers and workers obey from then on.
3. Any replacement is written, and then the original is removed.
4. The rows are made again. Until then the run is still listed as it was, so the same command takes it up again.

`audit` finishes steps 3 and 4 for every marked run, and removes what a stale worker wrote late.
Releases and environments get no marker: their content names them, so one would refuse every later run of the same code.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Final, Literal, NamedTuple

from backtrail.common.progress import progress
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.evidence.gathering import Marked
from backtrail.evidence.retention_rules import tier_due
from backtrail.queries.audits import records_with_rows
from backtrail.schemas.bodies import Retention
from backtrail.schemas.keys import KEEPING, StreamKey, StreamKind
from backtrail.schemas.manifests import Marker, sign_marker
from backtrail.schemas.wire import dsse
from backtrail.schemas.wire.bundle import Bundle

Action = Literal["lower", "erase", "hold", "unhold"]

_BATCH: Final = 300  # changes; ClickHouse rewrites its parts once for each batch


class Change(NamedTuple):
    key: StreamKey
    action: Action
    tier: int = 0
    held: bool = False  # a legal hold stands in the way of this change

    @property
    def deletes(self) -> bool:
        return self.action in ("lower", "erase")


def _is_held(deployment: Deployment, key: StreamKey) -> bool:
    return deployment.store.status([key])[0].held


def due_for_lowering(deployment: Deployment) -> Iterator[Change]:
    rules, now_us = deployment.settings.retention, time.time() * 1e6
    if not rules:
        raise InputError("no policy is set; add a [[retention]] table with `after_days` and `tier` to backtrail.toml")
    for run in deployment.summaries():
        age_days = (now_us - run.ended_us) / 86_400e6
        tier = tier_due(rules, tenant=run.key.tenant, age_days=age_days, tier=run.tier, state=run.state)
        if tier is not None:
            yield Change(run.key, "lower", tier, _is_held(deployment, run.key))


def erasures(deployment: Deployment, keys: Sequence[StreamKey]) -> list[Change]:
    return [Change(stream.key, "erase", held=stream.held) for stream in deployment.store.status(keys)]


def streams_of_tenant(deployment: Deployment, tenant: str, unstored_runs: Sequence[StreamKey] = ()) -> list[StreamKey]:
    """The tenant's runs and, unless a held run still needs them, its releases and environments. Access logs stay."""
    runs = list(dict.fromkeys([*deployment.reader.keys(StreamKind.RUN, tenant), *unstored_runs]))
    if any(run.held for run in deployment.store.status(runs)):
        return runs
    kinds = [kind for kind, keeping in KEEPING.items() if keeping.goes_with_its_tenant]
    records = [key for kind in kinds for key in deployment.reader.keys(kind, tenant)]
    if deployment.settings.kafka:  # an interrupted erasure leaves documents that only ClickHouse still lists
        with deployment.warehouse() as warehouse:
            records += records_with_rows(warehouse, tenant, [kind for kind in kinds if KEEPING[kind].is_document])
    erased_with_their_runs = set(runs)
    return runs + [key for key in dict.fromkeys(records) if key.owning_run not in erased_with_their_runs]


def apply(deployment: Deployment, changes: Sequence[Change], purpose: str) -> list[Change]:
    """Return the changes as they turned out: a hold that is placed while this runs still keeps its run."""
    done: list[Change] = []
    tenants_with_holds: set[str] = set()
    with progress("applying retention", "runs", len(changes)) as advance:
        for start in range(0, len(changes), _BATCH):
            batch = [_with_hold(deployment, change, tenants_with_holds) for change in changes[start : start + _BATCH]]
            _log(deployment, [change for change in batch if not change.held], purpose)
            changed: list[StreamKey] = []
            try:
                for planned in batch:
                    done.append(change := _with_hold(deployment, planned, tenants_with_holds))
                    changed += [] if change.held else _make(deployment, change, purpose)
                    advance(1)
            finally:
                if changed:
                    deployment.reproject(changed)
    return done


def _with_hold(deployment: Deployment, change: Change, tenants_with_holds: set[str]) -> Change:
    """Looks for a hold now. Once a run is found held, its tenant's records are kept too, since the run needs them."""
    if change.key.is_record:
        return change._replace(held=change.key.tenant in tenants_with_holds)
    held = change.held or (change.deletes and _is_held(deployment, change.key))
    if held:
        tenants_with_holds.add(change.key.tenant)
    return change._replace(held=held)


def _log(deployment: Deployment, changes: Sequence[Change], purpose: str) -> None:
    journal = deployment.journal
    journal.log_access([change.key for change in changes if change.action == "erase"], "erase", purpose)
    actor = journal.redactor.label(deployment.settings.own_actor)
    with journal.spooling() as sink:
        for key, action, tier, _ in changes:
            logged = Retention(name=key.run_id, action=action, tier=tier, actor=actor)
            journal.record(sink, key.tenant, StreamKind.RETENTION, logged)
    deployment.deliver()


def _make(deployment: Deployment, change: Change, purpose: str) -> list[StreamKey]:
    """Returns the streams whose rows must be made again. The run comes last, since its row says that all is done."""
    label = deployment.journal.redactor.label
    marker = Marker(
        action=change.action,
        tier=change.tier,
        time_us=time.time_ns() // 1000,
        actor=label(deployment.settings.own_actor),
        purpose=label(purpose),
    )
    if not change.deletes:
        _mark(deployment, change.key, marker)
        return []
    _delete(deployment, change.key, marker)
    records = records_about(deployment, change.key)
    for record in records:
        _delete(deployment, record, marker)
    return [*records, change.key]


def _delete(deployment: Deployment, key: StreamKey, marker: Marker) -> None:
    if KEEPING[key.kind].is_document:
        deployment.store.erase(key)
    else:
        _mark(deployment, key, marker)
        sweep(deployment, key)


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
