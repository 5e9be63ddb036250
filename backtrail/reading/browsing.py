"""What a server's pages read beyond `Reading`: runs that stay open between requests, paged lists, figures and gates.

The promises of `Reading` hold here too.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Final

from backtrail.deployment.reader import NoMatchError
from backtrail.errors import EvidenceMissingError, MissingExtraError, ServiceError
from backtrail.forensics.causes.history import History
from backtrail.forensics.gating.records import KeptGate, KeptRows, kept_gate, kept_rows
from backtrail.forensics.investigation.context import check_values_can_be_followed, history_with_earlier_turns
from backtrail.forensics.reports.datasets import Dataset
from backtrail.forensics.reports.replays import kept_replay
from backtrail.forensics.scores import ScoreModel, scores_of, withdraw_score
from backtrail.producers.log.spool import Spool
from backtrail.queries.filters import RunFilter, cursor_of
from backtrail.queries.runs import found_by_audits
from backtrail.reading.asker import NotAllowedError
from backtrail.reading.lists import RUNS_A_PAGE, Figures, Found, Wanted, every_found, find_anything
from backtrail.reading.opened_runs import OpenedRun, OpenedRuns
from backtrail.reading.service import Reading, no_match
from backtrail.replay.plan import Report
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.sinks.clickhouse.warehouse import Row

_SCORE_WAIT_S: Final = 5


@dataclass(frozen=True)
class Browsing(Reading):
    _cache: OpenedRuns = field(kw_only=True)  # shared by all who ask one server

    def resolve_pasted(self, tenant: str, typed: str, kind: StreamKind = StreamKind.RUN) -> StreamKey:
        """An id as people paste it: whole or its start, in either letter case."""
        self.asker.require("metadata")
        for spelling in dict.fromkeys((typed.strip(), typed.strip().lower())):
            if StreamKey.of(tenant, kind, spelling).is_valid:
                with suppress(NoMatchError):
                    return self.within(tenant).resolve(f"{tenant}/{spelling}", kind)
        raise no_match()

    @contextmanager
    def _whole(self, key: StreamKey) -> Iterator[OpenedRun]:
        with ExitStack() as stack:
            try:
                run = stack.enter_context(self._cache.open(key))
            except EvidenceMissingError:
                raise no_match() from None
            yield run

    @contextmanager
    def opened(self, key: StreamKey, *, payloads: bool) -> Iterator[OpenedRun]:
        """A run or a record, which other readers wait for until the block ends. `payloads` says whether any is shown."""
        self._require("payloads" if payloads else "metadata", key)
        with self._whole(key) as run:
            if payloads:
                self._log([key.owning_run or key])
            yield run if self.asker.may_read_payloads else run.without_payloads

    def history(self, run: OpenedRun) -> History:
        finder = self.finder(run.key.tenant)
        check_values_can_be_followed(run.verified)
        if run.history is None or not run.history.is_alone:  # another run may have been erased since
            run.history = history_with_earlier_turns(finder, run.graph)
        return run.history

    def add_score_and_wait(self, key: StreamKey, spool: Spool, **score: Any) -> None:
        """A score travels through the log, and a person expects to see it on the next page."""
        self._require("scores", key)
        before = scores_of(self._deployment, key, with_comments=False)
        self.add_score(key, spool, **score)
        self._wait_for_a_change(key, before)

    def withdraw_score(self, key: StreamKey, spool: Spool | None, *, name: str, author: str, time: str) -> None:
        """One of the asker's own, or of an assistant's on their behalf."""
        self._require("scores", key)
        if author != self.asker.name and not author.endswith(f" for {self.asker.name}"):
            raise NotAllowedError("only a score's author can withdraw it")
        before = scores_of(self._deployment, key, with_comments=False)
        if named := next(
            (each for each in before if (each.name, each.author, each.time) == (name, author, time)), None
        ):
            withdraw_score(self._deployment, key, named, spool)
            self._wait_for_a_change(key, before)

    def _wait_for_a_change(self, key: StreamKey, before: Sequence[ScoreModel]) -> None:
        deadline = time.monotonic() + _SCORE_WAIT_S
        while time.monotonic() < deadline:
            self._deployment.catch_up()
            if scores_of(self._deployment, key, with_comments=False) != before:
                return
            time.sleep(0.2)

    def audits(self, key: StreamKey) -> list[Row] | None:
        """What audits have found about a run. None if ClickHouse is down: the evidence can be read without it."""
        self._require("metadata", key)
        with suppress(ServiceError, MissingExtraError), self._deployment.warehouse() as warehouse:
            return found_by_audits(warehouse, key)
        return None

    def replay(self, key: StreamKey) -> Report:
        with self.opened(key, payloads=True) as record:
            kept = kept_replay(record.graph)
        if kept is None or kept.report is None:
            raise EvidenceMissingError("that replay's report is not kept")
        return kept.report

    def gate(self, key: StreamKey) -> KeptGate:
        """The record's payloads are run ids and figures, which are metadata."""
        self._require("metadata", key)
        with self._whole(key) as record:
            gate = kept_gate(record.graph)
        if gate is None:
            raise no_match()
        return gate

    def gate_rows(self, gate: StreamKey, run_ids: Sequence[str]) -> list[KeptRows]:
        """How each run compared. What it did before and after needs the role `payloads`."""
        self._require("metadata", gate)
        kept = list(kept_rows(self._deployment, gate, run_ids))
        if not self.asker.may_read_payloads:
            return [each._replace(rows=(), why="", conversations=()) for each in kept]
        self._log([StreamKey(gate.tenant, run_id) for run_id in run_ids])
        return kept

    def _as_a_page(self, rows: list[Row]) -> tuple[list[Row], str]:
        page, cursor = rows[:RUNS_A_PAGE], cursor_of(rows[RUNS_A_PAGE - 1]) if rows[RUNS_A_PAGE:] else ""
        return self.with_tasks(page) if self.asker.may_read_payloads else page, cursor

    def page_of_runs(self, wanted: RunFilter) -> tuple[list[Row], str]:
        """A page, and the cursor of the next."""
        return self._as_a_page(self.runs(wanted, RUNS_A_PAGE + 1))

    def find(self, wanted: Wanted) -> Found:
        """As `page_of_runs`, but `q` may be anything that the asker knows about a run."""
        found = find_anything(self._narrowed(wanted)._finder("metadata"), wanted, in_words=self.asker.may_read_payloads)
        page, cursor = self._as_a_page(found.runs)
        return found._replace(runs=page, cursor=cursor)

    def _narrowed(self, wanted: Wanted) -> Reading:
        return self.within(wanted.tenant) if wanted.tenant else self

    def export_found(self, wanted: Wanted, form: str, *, sessions: bool = False) -> Dataset:
        """Every run that `find` lists."""
        return self._dataset(every_found(self._narrowed(wanted)._finder("payloads"), wanted), form, sessions)

    @contextmanager
    def figures(self) -> Iterator[Figures]:
        """Holds ClickHouse for the length of a block, in which no other list may be read."""
        finder = self._finder("metadata")
        with self._deployment.warehouse() as warehouse:
            yield Figures(warehouse, finder)
