"""Runs one evaluator on runs as they end. Each has a thread of its own, and its own place in the feed."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from cachetools import LRUCache

from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError, ServiceError
from backtrail.forensics.evaluating.definition import Result
from backtrail.forensics.evaluating.scoring import Scorer, Task
from backtrail.forensics.evaluating.subjects import Subject, sessions_among
from backtrail.queries.scoring import EndedRun, ended_runs, keys_meeting, with_their_sessions
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.unscored import IN_WORDS
from backtrail.watching.feeds import Feed

_VISIBLE_WITHIN_S: Final = 60
_BATCH_S: Final = 2  # a batch is sized to take about this long, since a crash repeats it
_RETRY_S: Final = 2
_COMPLAINTS_APART_S: Final = 60
_REMEMBERED: Final = 50_000

log = logging.getLogger("backtrail")


class _StoppedError(Exception):
    """The batch is left unfinished, and is not committed."""


def _outgrown_by(run: EndedRun, session: Subject) -> Iterator[EndedRun]:
    """The runs that may have been scored as the session's latest turn before this one was known."""
    before = [turn for turn in session.turns if (turn.started_us, turn.key) <= (run.started_us, run.key)]
    yield from (turn for turn in before[-2:] if turn.key != session.key)
    yield from (each for each in session.called if each.key == run.key or set(each.called_by) & set(run.links))


class Lane:
    def __init__(self, deployment: Deployment, scorer: Scorer, feed: Feed, stopping: threading.Event) -> None:
        self.name, self.feed, self.totals = scorer.terms.name, feed, Counter[str]()
        self.problem = ""  # why it cannot go on just now
        self.error: BacktrailError | None = None  # what ended it
        self._deployment, self._scorer, self._stopping = deployment, scorer, stopping
        self._written: LRUCache[object, bool] = LRUCache(_REMEMBERED)  # the store has a record only a moment later
        self._complained_s: dict[str, float] = {}

    def _complain(self, about: str, message: str) -> None:
        if time.monotonic() - self._complained_s.get(about, -_COMPLAINTS_APART_S) >= _COMPLAINTS_APART_S:
            self._complained_s[about] = time.monotonic()
            log.warning("%s %s", self.name, message)

    def _listed(self, runs: Sequence[EndedRun]) -> list[EndedRun]:
        """As ClickHouse has them. A worker publishes a run's manifest just before its row; an erased run never gets one."""
        events, deadline = {run.key: run.events for run in runs}, time.monotonic() + _VISIBLE_WITHIN_S
        while True:
            with self._deployment.warehouse() as warehouse:
                listed = ended_runs(warehouse, list(events))
            lacking = events.keys() - {run.key for run in listed if run.events >= events[run.key]}
            lacking -= {run.key for run in listed} if time.monotonic() > deadline else set()
            if all(each.erased or each.is_absent for each in self._deployment.store.status(list(lacking))):
                return listed
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"ClickHouse still has no row for run {min(lacking).run_id}; `backtrail doctor` may say why"
                )
            if self._stopping.wait(0.3):
                raise _StoppedError

    def _meeting_the_condition(self, keys: Sequence[StreamKey]) -> set[StreamKey]:
        if not (self._scorer.terms.where and keys):
            return set(keys)
        with self._deployment.warehouse() as warehouse:
            return set(keys_meeting(warehouse, self._deployment.settings.tenant, [self._scorer.terms.where], keys))

    def _tasks_of_runs(self, runs: Sequence[EndedRun]) -> list[Task]:
        runs = [run for run in runs if self._scorer.is_sampled(Subject([run]))]
        runs = self._listed(runs) if self._scorer.terms.where and runs else runs
        wanted = self._meeting_the_condition([run.key for run in runs])
        return self._scorer.tasks_of([Subject([run]) for run in runs if run.key in wanted])

    def _tasks_of_sessions(self, runs: Sequence[EndedRun]) -> tuple[list[Task], list[EndedRun]]:
        """Also the runs whose score is out of date.

        A session is scored by whoever is given its latest turn. A turn that comes late has it scored again.
        """
        listed = {run.key: run for run in self._listed(runs)}
        with self._deployment.warehouse() as warehouse:
            sessions = list(
                filter(self._scorer.is_sampled, sessions_among(with_their_sessions(warehouse, [*listed.values()])))
            )
        wanted = self._meeting_the_condition([run.key for each in sessions for run in (*each.turns, *each.called)])
        tasks, outgrown = [], list[EndedRun]()
        for session in (each for each in sessions if any(run.key in wanted for run in (*each.turns, *each.called))):
            arrived = [run for run in (*session.turns, *session.called) if run.key in listed]
            outgrown += (each for run in arrived for each in _outgrown_by(run, session))
            [task] = self._scorer.tasks_of([session])
            if session.key in listed or task.stored or session.key in self._written:
                tasks.append(task)
        return tasks, list({run.key: run for run in outgrown}.values())

    def _count(self, task: Task, result: Result) -> None:
        self.totals.update(seen=1, scored=result.value is not None, flagged=result.flagged, failed=result.has_failed)
        if result.has_failed:  # its comment may quote a payload, so it stays out of the log
            run = task.subject.key.run_id[:12]
            self._complain(result.unscored, f"did not score run {run}: {IN_WORDS[result.unscored]}")

    def _score(self, runs: Sequence[EndedRun]) -> float:
        """Gives the seconds that the evaluator took. Asking ClickHouse takes as long for one run as for many."""
        is_of_sessions, scorer = self._scorer.terms.of == "session", self._scorer
        tasks, outgrown = self._tasks_of_sessions(runs) if is_of_sessions else (self._tasks_of_runs(runs), [])
        due = {scorer.records.key_of(task.subject): task for task in tasks if not scorer.is_done(task)}
        began_s = time.monotonic()
        with self._deployment.journal.spooling() as sink:
            for run in outgrown:
                scorer.records.supersede(sink, run)
            for task, result in scorer.results([task for key, task in due.items() if key not in self._written]):
                if self._stopping.is_set() and result.has_failed:  # its process was ended by the stop
                    raise _StoppedError
                scorer.save(sink, task, result)
                self._written.update({scorer.records.key_of(task.subject): True, task.subject.key: True})
                self._count(task, result)
        taken_s = time.monotonic() - began_s
        if (due or outgrown) and not self._deployment.deliver():
            raise ServiceError("its scores could not be sent to Kafka")
        return taken_s

    def _step(self, pending: list[EndedRun], limit: int) -> int:
        """Gives the size of the next batch."""
        pending[:] = pending or self.feed.take(limit)
        count, taken_s = len(pending), self._score(pending) if pending else 0
        self.feed.commit()
        pending.clear()
        if not count:
            return limit
        each_s = taken_s / count
        if each_s * (self.feed.lag or 0) > _COMPLAINTS_APART_S and each_s > 0.5:
            self._complain("slow", f"is slow: it takes {each_s:.1f} s a run, and {self.feed.lag:,} wait")
        return max(
            min(int(_BATCH_S / max(each_s, 1e-4)), 16 * limit, self._scorer.batch_size), self._scorer.least_batch
        )

    def run(self, *, once: bool) -> None:
        """An outage is waited out. With `once`, it ends the lane, as does having caught up."""
        pending, limit = list[EndedRun](), self._scorer.least_batch
        while not (self._stopping.is_set() or (once and self.feed.lag == 0)):
            try:
                limit, self.problem = self._step(pending, limit), ""
            except _StoppedError:
                return
            except BacktrailError as error:
                self.problem = str(error)
                if once:
                    self.error = error
                    return
                self._complain("waiting", f"is waiting: {error}")
                self._stopping.wait(_RETRY_S)
