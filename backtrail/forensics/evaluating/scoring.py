"""Scores runs or sessions with one evaluator. `evaluate` and `watch` both go through here."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError, InputError
from backtrail.forensics.evaluating.definition import Result
from backtrail.forensics.evaluating.records import ScoreRecords
from backtrail.forensics.evaluating.runners import Runner
from backtrail.forensics.evaluating.subjects import Subject
from backtrail.forensics.evaluating.views import TooLongError, Views
from backtrail.producers.log.writer import Sink
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.unscored import Unscored


class Task(NamedTuple):
    subject: Subject
    stored: Sequence[StreamKey]  # the evaluator's records on the subject's latest turn


class Scorer:
    def __init__(self, deployment: Deployment, runner: Runner, views: Views) -> None:
        self.terms, self.records = runner.terms, ScoreRecords(deployment, runner.terms)
        self._runner, self._views = runner, views
        self.least_batch = runner.concurrency
        self.batch_size = 2 * runner.concurrency if runner.sends_to else 200  # a judge's batch may be paid for twice

    def is_sampled(self, subject: Subject) -> bool:
        by_session = self.terms.of == "session" and subject.session
        return self.terms.takes(subject.session if by_session else subject.key.run_id)

    def tasks_of(self, subjects: Sequence[Subject]) -> list[Task]:
        return [Task(subject, self.records.stored(subject.key)) for subject in subjects]

    def is_done(self, task: Task) -> bool:
        return self.records.key_of(task.subject) in task.stored

    def _is_paid_for(self, task: Task) -> bool:
        return bool(self._runner.sends_to) and self.is_done(task)

    def _result(self, task: Task) -> Result:
        if self._is_paid_for(task) and (stored := self.records.read(self.records.key_of(task.subject))):
            return stored
        try:
            turns = self._views.of(task.subject.turns)
        except TooLongError as error:
            return Result.without_a_value(Unscored.TOO_LONG, str(error))
        except (EvidenceMissingError, InputError) as error:  # as when this reader lacks the tenant's key
            return Result.without_a_value(Unscored.NOT_KEPT, str(error))
        return self._runner.evaluate(turns)

    def results(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Result]]:
        """In order. A judge's stored verdict is used again."""
        for is_paid_for in (False, True):
            keys = [turn.key for task in tasks if self._is_paid_for(task) is is_paid_for for turn in task.subject.turns]
            self._views.log(keys, "" if is_paid_for else self._runner.sends_to)
        if self._runner.concurrency == 1:
            yield from zip(tasks, map(self._result, tasks), strict=True)
            return
        with ThreadPoolExecutor(self._runner.concurrency) as pool:
            yield from zip(tasks, pool.map(self._result, tasks), strict=True)

    def save(self, sink: Sink, task: Task, result: Result) -> None:
        """Most evaluators apply to few runs, so that one does not apply is written only to hide an earlier score.

        A score outlives the payloads that it was made from.
        """
        if result.unscored == (Unscored.NOT_KEPT if task.stored else Unscored.NOT_APPLICABLE):
            return
        own = self.records.key_of(task.subject)
        if list(task.stored) != [own] or self.records.read(own) != result:
            self.records.write(sink, task.subject, result)
