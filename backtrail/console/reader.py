"""What the console reads of one run or record.

Every method takes the asker, so that no route can forget the tenant or the access log.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Final

from fastapi import HTTPException

from backtrail.console.access import Principal
from backtrail.console.opened import OpenedRun, OpenedRuns
from backtrail.deployment.base import Deployment
from backtrail.deployment.reader import NoMatchError
from backtrail.errors import EvidenceMissingError, MissingExtraError, ServiceError
from backtrail.forensics.causes.history import History
from backtrail.forensics.gating.records import KeptGate, KeptRows, kept_gate, kept_rows
from backtrail.forensics.investigation.context import check_values_can_be_followed, history_with_earlier_turns
from backtrail.forensics.reports.replays import KeptReplay, kept_replay, replays_of
from backtrail.forensics.scores import ScoreModel, add_score, scores_of
from backtrail.forensics.search.finder import Finder
from backtrail.governance.releases import Stored, load_release, promotions
from backtrail.producers.log.spool import Spool
from backtrail.queries.runs import found_by_audits
from backtrail.replay.plan import Report
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.sinks.clickhouse.warehouse import Row

_SCORE_WAIT_S: Final = 5


def _unknown() -> HTTPException:
    return HTTPException(404, "nothing has that id")


def finder_for(deployment: Deployment, who: Principal, purpose: str = "", tenant: str | None = None) -> Finder:
    if tenant:
        who.require_tenant(tenant)
    return Finder(deployment, tenant or who.tenant, actor=who.name, purpose=purpose or "the console")


class Reader:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._runs = deployment, OpenedRuns(deployment)

    def finder(self, who: Principal, tenant: str, purpose: str) -> Finder:
        """For reading the payloads of other runs."""
        who.require("payloads")
        return finder_for(self._deployment, who, purpose, tenant)

    def resolve(self, who: Principal, tenant: str, typed: str, kind: StreamKind = StreamKind.RUN) -> StreamKey:
        """An id as people paste it: whole or its start, in either letter case."""
        who.require("metadata")
        who.require_tenant(tenant)
        self._deployment.catch_up()
        for spelling in dict.fromkeys((typed.strip(), typed.strip().lower())):
            if StreamKey.of(tenant, kind, spelling).is_valid:
                with suppress(NoMatchError):
                    return self._deployment.reader.resolve(f"{tenant}/{spelling}", kind)
        raise _unknown()

    @contextmanager
    def opened(self, who: Principal, key: StreamKey, *, payloads: bool, purpose: str = "") -> Iterator[OpenedRun]:
        who.require("payloads" if payloads else "metadata")
        who.require_tenant(key.tenant)
        if not key.is_valid:
            raise _unknown()
        self._deployment.catch_up()
        with ExitStack() as stack:
            try:
                run = stack.enter_context(self._runs.open(key))
            except EvidenceMissingError:
                raise _unknown() from None
            if payloads:
                self._log(who, [key.owning_run or key], purpose)
            yield run

    def _log(self, who: Principal, keys: Sequence[StreamKey], purpose: str) -> None:
        self._deployment.journal.log_access(keys, "read", purpose or "the console", who.name)

    def history(self, who: Principal, run: OpenedRun, purpose: str) -> History:
        finder = self.finder(who, run.key.tenant, purpose)
        check_values_can_be_followed(run.verified)
        if run.history is None or run.history.earlier:  # an earlier turn may have been erased since
            run.history = history_with_earlier_turns(finder, run.graph)
        return run.history

    def scores(self, who: Principal, run: OpenedRun) -> list[ScoreModel]:
        return scores_of(self._deployment, run.key, with_comments=who.may_read_payloads)

    def add_score(self, who: Principal, key: StreamKey, spool: Spool, **score: Any) -> dict[str, Any]:
        who.require("scores")
        who.require_tenant(key.tenant)
        if key.is_record or not key.is_valid:
            raise _unknown()
        self._deployment.catch_up()
        return add_score(self._deployment, key, author=who.name, spool=spool, **score)

    def add_score_and_wait(self, who: Principal, key: StreamKey, spool: Spool, **score: Any) -> None:
        """A score travels through the log, and a person expects to see it on the next page."""
        before = scores_of(self._deployment, key, with_comments=False)
        self.add_score(who, key, spool, **score)
        deadline = time.monotonic() + _SCORE_WAIT_S
        while time.monotonic() < deadline:
            self._deployment.catch_up()
            if scores_of(self._deployment, key, with_comments=False) != before:
                return
            time.sleep(0.2)

    def audits(self, run: OpenedRun) -> list[Row] | None:
        """What audits have found about a run. None if ClickHouse is down: the evidence can be read without it."""
        with suppress(ServiceError, MissingExtraError), self._deployment.warehouse() as warehouse:
            return found_by_audits(warehouse, run.key)
        return None

    def replays(self, run: OpenedRun) -> list[KeptReplay]:
        return replays_of(self._deployment, run.key)

    def replay(self, who: Principal, key: StreamKey, purpose: str) -> Report:
        with self.opened(who, key, payloads=True, purpose=purpose) as record:
            kept = kept_replay(record.graph)
        if kept is None or kept.report is None:
            raise HTTPException(404, "that replay's report is not kept")
        return kept.report

    def gate(self, who: Principal, key: StreamKey) -> KeptGate:
        with self.opened(who, key, payloads=False) as record:
            gate = kept_gate(record.graph)
        if gate is None:
            raise _unknown()
        return gate

    def gate_rows(self, who: Principal, gate: KeptGate, run_ids: Sequence[str], purpose: str) -> list[KeptRows]:
        who.require_tenant(gate.key.tenant)
        kept = list(kept_rows(self._deployment, gate.key, run_ids))
        if not who.may_read_payloads:
            return [each._replace(rows=(), why="") for each in kept]
        self._log(who, [StreamKey(gate.key.tenant, run_id) for run_id in run_ids], purpose)
        return kept

    def manifest(self, who: Principal, tenant: str, release: str) -> Stored | None:
        """None for an imported run's release, which has only a name."""
        who.require("metadata")
        who.require_tenant(tenant)
        is_valid = StreamKey.of(tenant, StreamKind.RELEASE, release).is_valid
        return load_release(self._deployment, tenant, release) if is_valid else None

    def release(self, who: Principal, tenant: str, release: str) -> tuple[Stored, list[dict[str, Any]]]:
        self._deployment.catch_up()
        if (stored := self.manifest(who, tenant, release)) is None:
            raise _unknown()
        promoted = promotions(self._deployment, stored, payloads=who.may_read_payloads)
        if who.may_read_payloads and promoted:
            self._log(who, [StreamKey.of(tenant, StreamKind.RELEASE, release)], "")
        return stored, promoted
