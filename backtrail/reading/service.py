"""Reads runs, payloads, sessions, scores and releases for one asker.

- Every public method checks a role and a tenant before it reads anything.
- Another tenant's run raises NoMatchError, whether or not it exists.
- A read of payloads is in the access log before they are returned, unless the caller says that it shows none.
- An asker without the role `payloads` is given runs from which the payloads have been removed.
"""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Final, Self

from backtrail.deployment.base import Deployment
from backtrail.deployment.reader import NoMatchError
from backtrail.errors import InputError, ServiceError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import Verification, verify
from backtrail.forensics.drift.finding import find_drift
from backtrail.forensics.scores import ScoreModel, add_score, scores_of
from backtrail.forensics.search.finder import Finder, Searched, key_of
from backtrail.governance.releases import Stored, find_release, load_release, promotions, releases
from backtrail.producers.log.spool import Spool
from backtrail.queries.filters import RunFilter
from backtrail.queries.quality import fleet_report
from backtrail.queries.runs import page_where, runs_where
from backtrail.reading.asker import Asker, NotAllowedError
from backtrail.reading.links import NOT_LINKED, Linked, linked_to
from backtrail.reading.withholding import stripped, without_payloads
from backtrail.schemas.findings import Finding
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.wire import dsse
from backtrail.settings import Role
from backtrail.sinks.clickhouse.warehouse import Row

if TYPE_CHECKING:
    from backtrail.forensics.drift.changes import Drift
    from backtrail.forensics.evaluating.history import Evaluation, Question
    from backtrail.forensics.reports.datasets import Dataset
    from backtrail.forensics.reports.release_words import ChangedWords
    from backtrail.forensics.reports.replays import KeptReplay
    from backtrail.recorded_run import RecordedRun

_ROWS_A_PAGE: Final = 5000


def no_match() -> NoMatchError:
    return NoMatchError("nothing has that id")


@dataclass(frozen=True)
class Reading:
    """It reads what has been processed. Call `Deployment.catch_up` first, and `Deployment.deliver` to send on the log."""

    _deployment: Deployment
    asker: Asker
    purpose: str = ""  # for the access log

    def for_purpose(self, purpose: str) -> Self:
        return dataclasses.replace(self, purpose=purpose or self.purpose)

    def within(self, tenant: str) -> Self:
        """The same asker, reading only this one of their tenants."""
        self._require_tenant(tenant)
        return dataclasses.replace(self, asker=dataclasses.replace(self.asker, tenants=frozenset([tenant])))

    def _require_tenant(self, tenant: str) -> None:
        if not (tenant and self.asker.may_see(tenant) and self._deployment.settings.tenant in (None, tenant)):
            raise no_match()

    def _require(self, role: Role, key: StreamKey) -> None:
        self.asker.require(role)
        self._require_tenant(key.tenant)
        if not key.is_valid:
            raise no_match()

    def _tenant_for(self, role: Role) -> str | None:
        """The tenant that a read across runs is held to, or None if it may cover every tenant."""
        self.asker.require(role)
        if self.asker.tenants is None:
            return self._deployment.settings.tenant
        if self.asker.tenant is None:
            raise InputError(f"name one of your tenants: {', '.join(sorted(self.asker.tenants)) or 'there are none'}")
        self._require_tenant(self.asker.tenant)
        return self.asker.tenant

    def _tenant_for_sql(self) -> str | None:
        """A query can change its own settings and read files, so the tenant's filter would not hold a token's user."""
        if not self.asker.is_operator:
            raise NotAllowedError("SQL needs the deployment's own credentials, or a ClickHouse user of your own")
        return self._tenant_for("metadata")

    def _finder(self, role: Role) -> Finder:
        return Finder(self._deployment, self._tenant_for(role), actor=self.asker.name, purpose=self.purpose)

    def _log(self, keys: Sequence[StreamKey], action: str = "read") -> None:
        self._deployment.journal.log_access(keys, action, self.purpose, self.asker.name)

    def _held_to_a_tenant(self, reference: str) -> str:
        """The deployment looks up a reference in all the tenants that it serves, unless the reference names one."""
        self.asker.require("metadata")
        named, _, rest = reference.partition("/")
        is_held_by_the_settings = (
            self.asker.tenant is not None and self.asker.tenant == self._deployment.settings.tenant
        )
        if self.asker.tenants is None or is_held_by_the_settings:
            return reference
        if rest and "/" not in rest and self.asker.may_see(named):
            return reference
        if reference == "latest" and (newest := self.runs(RunFilter(), 1)):
            return str(key_of(newest[0]))
        return f"{self._tenant_for('metadata')}/{reference}"

    def resolve(self, reference: str, kind: StreamKind = StreamKind.RUN) -> StreamKey:
        """`latest`, or an id or the start of one with an optional `TENANT/` before it."""
        return self._deployment.reader.resolve(self._held_to_a_tenant(reference), kind)

    def verified(
        self, key: StreamKey, *, action: str | None = "read", so_far: bool = False, trust: dsse.Trust | None = None
    ) -> Verification:
        """A run, logged as `action`. An `action` of None is for a caller that shows no payload, and logs nothing.

        With `so_far`, the run may still be open. `trust` replaces the deployment's own trusted keys.
        """
        self._require("payloads" if action else "metadata", key)
        if action:
            self._log([key.owning_run or key], action)
        reader = self._deployment.reader
        if trust is None:
            verified = reader.verify(key, so_far=so_far)
        else:
            verified = verify(reader.fetch(key), trust, invariants=reader.invariants)
        return verified if self.asker.may_read_payloads else without_payloads(verified)

    def verified_turns(self, session: str) -> tuple[int, Iterator[Verification]]:
        """How many runs a session has, and each in turn, as far as it has come. They share one record in the log."""
        self.asker.require("payloads")
        keys = self.turns(session)
        self._deployment.journal.log_listing(keys, "read", self.purpose, self.asker.name)
        return len(keys), self._deployment.reader.verify_each(keys, so_far=True)

    def runs(self, wanted: RunFilter, limit: int) -> list[Row]:
        """Newest first."""
        return self._finder("metadata").runs(wanted, limit)

    def with_tasks(self, rows: Sequence[Row]) -> list[Row]:
        """Adds to listed runs the start of what each was asked."""
        for row in rows:
            self._require_tenant(row["tenant"])
        return self._finder("payloads").with_tasks(rows)

    def search(self, terms: Sequence[str], wanted: RunFilter, limit: int) -> Searched:
        return self._finder("payloads").search(terms, wanted, limit)

    def turns(self, session: str) -> list[StreamKey]:
        """A session's runs, oldest first."""
        return self._finder("metadata").turns(session)

    def damage_to_source(self, graph: Lineage) -> list[Finding]:
        self._require("metadata", graph.key)
        return self._deployment.reader.damage_to_source(graph)

    def linked(self, graph: Lineage) -> Linked:
        """The run's caller, and the runs that it called. The evidence can be read without them if ClickHouse is down."""
        self._require("metadata", graph.key)
        try:
            return linked_to(self._deployment, graph)
        except ServiceError as error:
            logging.getLogger("backtrail").warning("linked runs are not shown: %s", error)
            return NOT_LINKED

    def finder(self, tenant: str) -> Finder:
        """For an investigation, which reads the payloads of other runs of this tenant, and logs that itself."""
        return self.within(tenant)._finder("payloads")

    def scores(self, key: StreamKey) -> list[ScoreModel]:
        """Those that count. Their comments need the role `payloads`."""
        self._require("metadata", key)
        scores = scores_of(self._deployment, key, with_comments=self.asker.may_read_payloads)
        if any(score.comment for score in scores):
            self._log([key])
        return scores

    def add_score(self, key: StreamKey, spool: Spool | None = None, *, by: str = "", **score: Any) -> dict[str, Any]:
        """The asker is its author, or the assistant `by` on the asker's behalf. `score` has a `name`, a `value`, and any `comment` or `step`."""
        self._require("scores", key)
        if key.is_record:
            raise no_match()
        author = f"{by} for {self.asker.name}" if by else self.asker.name
        return add_score(self._deployment, key, author=author, spool=spool, **score)

    def replays(self, key: StreamKey) -> "list[KeptReplay]":
        """Newest first. Their reports need the role `payloads`."""
        from backtrail.forensics.reports.replays import replays_of  # a report's models are slow to build

        self._require("metadata", key)
        kept = replays_of(self._deployment, key)
        if not self.asker.may_read_payloads:
            return [replay._replace(event=stripped(replay.event), report=None) for replay in kept]
        if kept:
            self._log([key])
        return kept

    def releases(self) -> list[Stored]:
        self.asker.require("metadata")
        return [release for release in releases(self._deployment) if self.asker.may_see(release.tenant)]

    def find_release(self, reference: str) -> Stored:
        """By its id or the start of that, by a run that ran it, or by its name."""
        release = find_release(self._deployment, self._held_to_a_tenant(reference))
        self._require_tenant(release.tenant)  # a release's own name may begin with a tenant's and a slash
        return release

    def release(self, tenant: str, release_id: str) -> Stored | None:
        """By its whole id. None for an imported run's release, which has only a name."""
        self.asker.require("metadata")
        self._require_tenant(tenant)
        is_valid = StreamKey.of(tenant, StreamKind.RELEASE, release_id).is_valid
        return load_release(self._deployment, tenant, release_id) if is_valid else None

    def changed_words(self, old: Stored, new: Stored) -> "list[ChangedWords]":
        """In two releases' source and prompts. They need the role `payloads`, and a run of each release."""
        from backtrail.forensics.reports.release_words import words_changed_between

        return words_changed_between([self.finder(old.tenant), self.finder(new.tenant)], old, new)

    def promotions(self, release: Stored) -> list[dict[str, Any]]:
        """Oldest first. Their reasons and evidence need the role `payloads`."""
        key = StreamKey.of(release.tenant, StreamKind.RELEASE, release.id)
        self._require("metadata", key)
        promoted = promotions(self._deployment, release, payloads=self.asker.may_read_payloads)
        if promoted and self.asker.may_read_payloads:
            self._log([key])
        return promoted

    def report(self, days: int = 0) -> dict[str, Any]:
        """Replay quality over the last so many days, or over all time."""
        tenant = self._tenant_for("metadata")
        with self._deployment.warehouse() as warehouse:
            return fleet_report(warehouse, tenant, days)

    def drift(self, agent: str = "", since_us: int | None = None) -> "Drift":
        """What has changed in how the agents behave."""
        tenant = self._tenant_for("metadata")
        with self._deployment.warehouse() as warehouse:
            return find_drift(warehouse, tenant, agent, since_us)

    def evaluate(self, question: "Question") -> "Evaluation":
        """Runs the asker's own code and SQL, so only an operator may ask."""
        from backtrail.forensics.evaluating.history import evaluate_history
        from backtrail.forensics.evaluating.views import Views

        tenant = self._tenant_for_sql()
        self.asker.require("payloads")
        views = Views(self._deployment, self.asker.name, self.purpose)
        return evaluate_history(self._deployment, tenant, views, question)

    def downstream_of(self, thing: str) -> list[Row]:
        """The runs that touched a thing, such as a tool's version or a document, and those that follow from them."""
        from backtrail.forensics.investigation.impact import impact

        tenant = self._tenant_for("metadata")
        with self._deployment.warehouse() as warehouse:
            return impact(warehouse, thing, tenant)

    def sql(self, query: str) -> list[Row]:
        tenant = self._tenant_for_sql()
        with self._deployment.warehouse() as warehouse:
            return warehouse.users_query(query, tenant)

    def vetted_sql(self, query: str, limit: int, offset: int = 0) -> list[Row]:
        """For anyone with the role `metadata`: the query is refused unless it reads only the views."""
        tenant = self._tenant_for("metadata")
        with self._deployment.warehouse() as warehouse:
            return warehouse.vetted_query(query, tenant, limit=limit, offset=offset)

    def export(self, wanted: RunFilter | str, form: str, *, sessions: bool = False) -> "Dataset":
        """The runs that a filter leaves, newest first, or that meet an SQL condition, oldest first."""
        finder = self._finder("payloads")
        if isinstance(wanted, str):
            return self._dataset(self._rows_where(self._tenant_for_sql(), wanted), form, sessions)
        return self._dataset(finder.every(finder.selection(wanted)), form, sessions)

    def _dataset(self, rows: Iterator[Row], form: str, sessions: bool) -> "Dataset":
        from backtrail.forensics.reports.datasets import Dataset
        from backtrail.reading.exporting import each_run, each_session

        first = list(islice(rows, 1))  # so that a bad condition is refused before anything is written
        return Dataset((each_session if sessions else each_run)(self._finder("payloads"), chain(first, rows)), form)

    def _rows_where(self, tenant: str | None, condition: str) -> Iterator[Row]:
        page: list[Row] = []
        while True:
            with self._deployment.warehouse() as warehouse:
                page = page_where(warehouse, tenant, condition, page[-1] if page else None, _ROWS_A_PAGE)
            yield from page
            if len(page) < _ROWS_A_PAGE:
                return

    def recorded(self, verified: Verification) -> "RecordedRun":
        """A run that `verified` or `verified_turns` gave, as plain data, with its scores."""
        from backtrail.forensics.reports.recorded_runs import recorded_run

        self._require("payloads", verified.evidence.key)
        scores = [score.model_dump() for score in self.scores(verified.evidence.key)]
        return recorded_run(verified, scores, self.linked(verified.graph).own)

    def runs_where(self, condition: str) -> list[StreamKey]:
        """The runs that meet an SQL condition on the `runs` view, oldest first."""
        tenant = self._tenant_for_sql()
        with self._deployment.warehouse() as warehouse:
            return runs_where(warehouse, tenant, condition)
