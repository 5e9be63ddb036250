"""Keeps an evaluator's results as scores.

A record's id follows from the run, the evaluator, its version and how much it was shown. So a run that is delivered
again is seen to have its score, and two processes that score it at once write to one record.
"""

from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.evidence.lineage import Lineage
from backtrail.forensics.evaluating.definition import Result, Terms, digest_of
from backtrail.forensics.evaluating.subjects import Subject
from backtrail.producers.log.writer import Sink, Writer, value_content
from backtrail.queries.scoring import EVALUATOR, EndedRun
from backtrail.schemas.bodies import Score
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import text_of
from backtrail.schemas.unscored import Unscored

_FAILED: Final = "failed"


class ScoreRecords:
    def __init__(self, deployment: Deployment, terms: Terms) -> None:
        self._deployment, self._terms = deployment, terms
        self._prefix = digest_of(terms.name.lower()) + "."

    def _key(self, run: StreamKey, suffix: str) -> StreamKey:
        return StreamKey.of(run.tenant, StreamKind.SCORE, run.run_id, self._prefix + suffix)

    def key_of(self, subject: Subject) -> StreamKey:
        return self._key(subject.key, digest_of(self._terms.version, [turn.events for turn in subject.turns]))

    def _superseding(self, run: StreamKey) -> StreamKey:
        return self._key(run, Unscored.SUPERSEDED.value)

    def stored(self, run: StreamKey) -> list[StreamKey]:
        """This evaluator's records on a run, of any version."""
        keys = self._deployment.store.keys(run.tenant, StreamKind.SCORE, run.run_id)
        return [key for key in keys if key.names[-1].startswith(self._prefix)]

    def read(self, key: StreamKey) -> Result | None:
        graph = Lineage(key, self._deployment.store.load(key).events)
        if (event := max(graph.of(Score), key=lambda event: event.time_us, default=None)) is None:
            return None
        score, comment = event.body, text_of(graph.value(event, "comment"))
        return Result(None if score.unscored else score.value, comment, score.flagged, score.unscored)

    def _write(self, sink: Sink, key: StreamKey, run: EndedRun, result: Result, tier: int) -> None:
        redactor = self._deployment.journal.redactor
        score = Score(
            name=run.key.run_id,
            score=redactor.label(self._terms.name),
            value=result.value or 0.0,
            author=EVALUATOR,
            version=redactor.label(self._terms.version),
            flagged=result.flagged,
            unscored=result.unscored,
            cost_usd=result.cost_usd,
        )
        writer = Writer(key, sink, redactor, tier=tier)
        writer.emit(score, [value_content("comment", result.comment, redactor)] if result.comment else [])
        writer.close()

    def write(self, sink: Sink, subject: Subject, result: Result) -> None:
        """A failure has a record of its own, so that the run still counts as one to be scored."""
        key = self._key(subject.key, _FAILED) if result.has_failed else self.key_of(subject)
        self._write(sink, key, subject.turns[-1], result, self._deployment.settings.tier)

    def supersede(self, sink: Sink, run: EndedRun) -> None:
        """Hides the session's score on a run that is no longer its latest turn, even one that is still on its way."""
        if not self._deployment.store.holds(key := self._superseding(run.key)):
            self._write(sink, key, run, Result.without_a_value(Unscored.SUPERSEDED), tier=0)
