"""Makes the rows of stored streams again, as the processor made them or would make them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from backtrail.common.progress import tracked
from backtrail.evidence.assessment import Invariant, assess
from backtrail.evidence.gathering import Evidence
from backtrail.evidence.verification import state_of
from backtrail.schemas.keys import StreamKey
from backtrail.settings import Settings
from backtrail.sinks.store.run_store import RunStore
from backtrail.stream_processors.judgement import is_reportable, project
from backtrail.stream_processors.policy import extras_of, invariants_of
from backtrail.stream_processors.rows import Extras, Judged, erased_row

_BATCH_ROWS: Final = 20_000


def rejudge(evidence: Evidence, invariants: Sequence[Invariant], extras: Extras) -> Judged | None:
    """None if nothing is stored."""
    if evidence.erased:
        return Judged(evidence.key, erased_row(evidence.key))
    if not (evidence.events or evidence.damage):
        return None
    assessment = assess(evidence.key, evidence.events, invariants, evidence.lowered_to)
    state = state_of(evidence, assessment)
    findings = [f for f in (*evidence.damage, *assessment.findings) if is_reportable(f, state)]
    return project(assessment, evidence, state, findings, extras)


class Projector:
    def __init__(self, settings: Settings, store: RunStore) -> None:
        self._settings, self._store, self._invariants = settings, store, invariants_of(settings)

    def project(
        self,
        keys: Iterable[StreamKey],
        write: Callable[[Sequence[Judged]], None],
        *,
        doing: str,
        with_words: bool = True,
    ) -> None:
        """Give `write` the rows of these streams, in batches. `doing` labels the progress bar."""
        batch: list[Judged] = []
        extras, rows = extras_of(self._settings), 0
        if not with_words:
            extras = Extras(price=extras.price)
        for key in tracked(keys, doing):
            if judged := rejudge(self._store.load(key), self._invariants, extras):
                batch.append(judged)
                rows += len(judged.events) + 1
            if rows >= _BATCH_ROWS:
                write(batch)
                batch, rows = [], 0
        write(batch)
