"""Erases the runs that a request names, and then looks again: a run is reported as erased only if nothing is left."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Final, NamedTuple

from backtrail.common.progress import tracked
from backtrail.deployment.base import Deployment
from backtrail.deployment.linked_runs import runs_called_by
from backtrail.errors import InputError
from backtrail.evidence.description import description_of
from backtrail.evidence.event_set import EventSet
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.retention_rules import Erasure, erasure_of, names_subject
from backtrail.governance.retention import Change, apply, erasures, records_about, streams_of_tenant, sweep
from backtrail.governance.subjects import fingerprints_of_subject
from backtrail.queries.filters import RunFilter, Selection, checked_filter
from backtrail.schemas.keys import StreamKey, is_name

_PAGE: Final = 1000
_IDS_A_QUERY: Final = 500
_MAX_PASSES: Final = 3  # an agent that is still serving the subject could keep an erasure going for ever


class ErasureRequest(NamedTuple):
    """One run; or the runs of a subject, of a tenant, or of a subject within a tenant."""

    run: StreamKey | None = None
    subject: str | None = None
    tenant: str | None = None


def _selection(deployment: Deployment, request: ErasureRequest) -> Selection:
    """The filter that `backtrail runs` would use to list the request's runs."""
    now, own_tenant = datetime.now(UTC), deployment.settings.tenant
    if request.run:
        return Selection.of(request.run.tenant, RunFilter(q=request.run.run_id), now)
    if request.tenant is not None and not (is_name(request.tenant) and own_tenant in (None, request.tenant)):
        raise InputError(f"{request.tenant!r} is no tenant that these settings can erase; see the `tenant` setting")
    tenant = request.tenant or own_tenant
    if request.subject is None:
        return Selection.of(tenant, RunFilter(), now)
    tenants = [tenant] if tenant else {*deployment.reader.tenants(), deployment.settings.own_tenant}
    fingerprints = fingerprints_of_subject(deployment, tenants, request.subject)
    return Selection.of(tenant, checked_filter(subject=request.subject), now, fingerprints)


def _listed(deployment: Deployment, request: ErasureRequest) -> list[StreamKey]:
    """The runs that the request's filter lists as not erased."""
    selection, keys = _selection(deployment, request), []
    while rows := deployment.runs(selection, _PAGE):
        keys += [StreamKey(row["tenant"], row["run_id"]) for row in rows if not row["erased"]]
        selection = selection.after(rows[-1])
    return [key for key in keys if request.run in (None, key)]


def _unlisted_runs_of_subject(
    deployment: Deployment, selection: Selection, described: Collection[StreamKey]
) -> Iterator[StreamKey]:
    """The archive has the last word: a run with no row, a bare row or an open run's row is read from the store."""
    others = [key for key in deployment.reader.keys(tenant=selection.tenant) if key not in described]
    for key in tracked(others, "reading runs that have no row"):
        run = description_of(EventSet(key, deployment.store.load(key).events))
        if names_subject(run, selection.subject_prints):
            yield key


def _callers_among(deployment: Deployment, keys: Sequence[StreamKey]) -> dict[StreamKey, StreamKey]:
    callers = {}
    for start in range(0, len(keys), _IDS_A_QUERY):
        among = (
            "has({ids:Array(String)}, run_id)",
            {"ids": [key.run_id for key in keys[start : start + _IDS_A_QUERY]]},
        )
        for row in deployment.runs(Selection(deployment.settings.tenant, RunFilter(), also=[among]), _PAGE):
            callers[StreamKey(row["tenant"], row["run_id"])] = StreamKey(row["tenant"], row["caller_run"])
    return callers


def _with_the_runs_that_they_called(
    deployment: Deployment, keys: Sequence[StreamKey], *, follow: Sequence[StreamKey]
) -> list[Change]:
    """`follow` are those of the runs whose called runs are not among `keys` already.

    A called run is found only through its caller, so it is erased first, and it is kept while its caller is held.
    """
    graphs = (Lineage(key, deployment.reader.load_so_far(key).events) for key in follow)
    called = [
        StreamKey(row["tenant"], row["run_id"]) for graph in graphs for row in runs_called_by(deployment, [graph])
    ]
    changes = {change.key: change for change in erasures(deployment, list(dict.fromkeys([*called, *keys])))}
    callers = _callers_among(deployment, list(changes)) if len(changes) > 1 else {}

    def above(key: StreamKey) -> list[StreamKey]:
        found = [key]
        while (caller := callers.get(found[-1])) in changes and caller not in found:
            found += [caller] if caller else []
        return found

    in_order = sorted(changes, key=lambda key: -len(above(key)))
    return [changes[key]._replace(held=any(changes[each].held for each in above(key))) for key in in_order]


def planned_erasures(deployment: Deployment, request: ErasureRequest) -> list[Change]:
    if request.run:
        return _with_the_runs_that_they_called(deployment, [request.run], follow=[request.run])
    keys = _listed(deployment, request)
    if request.subject is not None:
        described = {run.key for run in deployment.summaries() if run.ended_us and run.state != "open"}
        keys += _unlisted_runs_of_subject(deployment, _selection(deployment, request), described)
        return _with_the_runs_that_they_called(deployment, keys, follow=[key for key in keys if key not in described])
    if request.tenant:
        keys = streams_of_tenant(deployment, request.tenant, keys)
    return erasures(deployment, list(dict.fromkeys(keys)))


def _finish_earlier_erasures(deployment: Deployment) -> None:
    """A run whose erasure was interrupted may no longer say whose it was, so every such run is finished."""
    listed = {run.key for run in deployment.summaries()}
    unlisted = deployment.store.status([key for key in deployment.reader.keys() if key not in listed])
    unfinished = []
    for run in (run.key for run in unlisted if run.erased):
        unfinished += [key for key in (*records_about(deployment, run), run) if sweep(deployment, key)]
    if deployment.settings.kafka:
        with deployment.warehouse() as warehouse:
            unfinished += filter(deployment.reader.is_visible, warehouse.unpurged())
    if unfinished:
        deployment.reproject(list(dict.fromkeys(unfinished)))


def _outcomes(
    deployment: Deployment, runs: Sequence[StreamKey], listed: Collection[StreamKey]
) -> dict[StreamKey, Erasure]:
    def has_content(run: StreamKey) -> bool:
        return any(map(deployment.store.holds_content, (run, *records_about(deployment, run))))

    return {
        run.key: erasure_of(run, has_content=has_content(run.key), is_listed=run.key in listed)
        for run in deployment.store.status(runs)
    }


def erase(deployment: Deployment, request: ErasureRequest, purpose: str) -> dict[StreamKey, Erasure]:
    """What became of each run, including any that the filter has come to list while this ran."""
    changes, tried = planned_erasures(deployment, request), list[StreamKey]()
    held = {change.key for change in changes if change.held}
    for _ in range(_MAX_PASSES):
        apply(deployment, changes, purpose)
        tried += [change.key for change in changes if not change.key.is_record]
        deployment.catch_up()
        listed = set(_listed(deployment, request))
        if not (changes := erasures(deployment, sorted(listed.difference(tried)))):
            break
    # A stopped gate's answers may quote any run, and are not kept by run.
    shutil.rmtree(deployment.settings.gate_answers_folder, ignore_errors=True)
    if request.subject is not None:
        _finish_earlier_erasures(deployment)
    outcomes = _outcomes(deployment, [*tried, *(change.key for change in changes)], listed)
    return {key: Erasure.HELD if key in held and each is Erasure.LEFT else each for key, each in outcomes.items()}
