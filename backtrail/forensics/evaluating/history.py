"""Tries an evaluator on stored runs."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from backtrail.common.progress import progress
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.forensics.evaluating.agreement import Agreement, agreement_of
from backtrail.forensics.evaluating.definition import Result, Terms
from backtrail.forensics.evaluating.runners import load_runner
from backtrail.forensics.evaluating.scoring import Scorer
from backtrail.forensics.evaluating.subjects import Subject, sessions_among
from backtrail.forensics.evaluating.views import Views
from backtrail.queries.filters import ScoreTest
from backtrail.queries.scoring import ended_runs, keys_meeting, peoples_verdicts, runs_scored_by, with_their_sessions
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import Warehouse


@dataclass(frozen=True, kw_only=True)
class Question:
    spec: str
    where: str = ""
    limit: int | None = None  # of runs or sessions; the newest are taken
    against: str = ""  # a score that people gave, or a test of it such as rating>=4
    save: bool = False


class Evaluated(NamedTuple):
    subject: Subject
    result: Result
    people: bool | None  # whether people were content, if they said

    def describe(self, with_people: bool) -> dict[str, Any]:
        key, result = self.subject.key, self.result
        return {
            "run_id": key.run_id,
            "tenant": key.tenant,
            "session": self.subject.session,
            "value": result.value,
            "comment": result.comment,
            "flagged": result.flagged,
            "unscored": result.unscored,
            "cost_usd": result.cost_usd,
            **({"against": self.people} if with_people else {}),
        }


class Evaluation(NamedTuple):
    terms: Terms
    rows: Sequence[Evaluated]
    left_out: int  # by the evaluator's `sample`, or by the limit

    @property
    def agreement(self) -> Agreement:
        both = (row for row in self.rows if row.people is not None and row.result.value is not None)
        return agreement_of((row.result.flagged, not row.people) for row in both)


def _subjects(warehouse: Warehouse, tenant: str | None, terms: Terms, where: str) -> list[Subject]:
    """A session is taken whole if any of its runs meets the conditions."""
    runs = ended_runs(warehouse, keys_meeting(warehouse, tenant, [where, terms.where]))
    if terms.of == "session":
        return list(sessions_among(with_their_sessions(warehouse, runs)))
    return [Subject([run]) for run in runs]


def _what_people_said(warehouse: Warehouse, tenant: str | None, against: str) -> dict[StreamKey, bool]:
    test = ScoreTest.parse(against)
    verdicts = peoples_verdicts(
        warehouse, tenant, ScoreTest(test.name, ">", 0) if test.name == against.strip() else test
    )
    if not verdicts:
        raise InputError(f"nobody has given a run the score in {against!r}")
    return verdicts


def _results(
    deployment: Deployment, scorer: Scorer, subjects: Sequence[Subject], outdated: set[StreamKey] | None
) -> Iterator[Result]:
    """They are saved unless `outdated` is None. It has the runs that hold a score of this evaluator's already."""
    with progress(scorer.terms.name, f"{scorer.terms.of}s", len(subjects)) as advance:
        for start in range(0, len(subjects), scorer.batch_size):
            tasks = scorer.tasks_of(subjects[start : start + scorer.batch_size])
            with deployment.journal.spooling() as sink:
                for task, result in scorer.results(tasks):
                    if outdated is not None:
                        scorer.save(sink, task, result)
                        for run in (*task.subject.turns[:-1], *task.subject.called):
                            if run.key in outdated:
                                scorer.records.supersede(sink, run)
                    advance(1)
                    yield result


def evaluate_history(deployment: Deployment, tenant: str | None, views: Views, question: Question) -> Evaluation:
    with closing(load_runner(question.spec, deployment)) as runner:
        scorer, terms = Scorer(deployment, runner, views), runner.terms
        with deployment.warehouse() as warehouse:
            subjects = _subjects(warehouse, tenant, terms, question.where)
            said = _what_people_said(warehouse, tenant, question.against) if question.against else {}
            outdated = runs_scored_by(warehouse, terms.name) if question.save else None
        if not subjects:
            raise InputError(
                "no run that has ended meets the condition"
                if question.where or terms.where
                else "there are no runs yet"
            )
        taken = list(filter(scorer.is_sampled, subjects))[-(question.limit or len(subjects)) :]
        results = list(_results(deployment, scorer, taken, outdated))

    def people_on(subject: Subject) -> bool | None:
        verdicts = [said[turn.key] for turn in subject.turns if turn.key in said]
        return all(verdicts) if verdicts else None

    rows = [Evaluated(subject, result, people_on(subject)) for subject, result in zip(taken, results, strict=True)]
    return Evaluation(terms, rows, len(subjects) - len(taken))
