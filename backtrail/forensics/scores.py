"""Adds a score to a run that is known, and reads a run's scores with their comments."""

import math
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Final

from pydantic import BaseModel

from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import step_named
from backtrail.producers.log.scores import write_score
from backtrail.producers.log.spool import Spool
from backtrail.schemas.bodies import Score
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.loose_json import text_of
from backtrail.schemas.unscored import Unscored

NOTE: Final = "(note)"  # a score of this name is only its comment, and a later one does not replace it
MAX_SCORES_READ: Final = 10_000  # of one run


class ScoreModel(BaseModel):
    name: str
    value: float
    author: str
    step: int | None
    time: str
    flagged: bool  # by an evaluator
    comment: str | None  # None if there is none, it is no longer kept, or the reader may not see it


def add_score(
    deployment: Deployment,
    key: StreamKey,
    *,
    name: str,
    value: Any,
    author: str,
    comment: str = "",
    step: int | str | None = None,
    spool: Spool | None = None,
) -> dict[str, Any]:
    """`step` is a step's number, or the id of one of its events."""
    evidence = deployment.reader.load_so_far(key)
    if not evidence.events:
        why = "was erased" if evidence.erased else "is not known; one that has only just begun may take a few seconds"
        raise EvidenceMissingError(f"run {key.run_id} {why}")
    graph = Lineage(key, evidence.events)
    number = None if step is None else step_named(graph, str(step)).number
    tier = graph.task.body.tier if graph.task else deployment.settings.tier
    with deployment.journal.spooling(spool) as sink:
        score = write_score(
            sink,
            deployment.journal.redactor,
            key,
            name=name,
            value=value,
            author=author,
            comment=comment,
            step=number,
            tier=tier,
        )
    return {**key._asdict(), "name": score.score, "value": score.value, "author": score.author, "step": score.step}


def withdraw_score(deployment: Deployment, key: StreamKey, score: ScoreModel, spool: Spool | None = None) -> None:
    """A later record with no value hides it. A note is told from its author's other notes by its time."""
    which = score.time if score.name == NOTE else ""
    body = Score(
        key.run_id, score.name, author=score.author, step=score.step, version=which, unscored=Unscored.NOT_APPLICABLE
    )
    with deployment.journal.spooling(spool) as sink:
        deployment.journal.record(sink, key.tenant, StreamKind.SCORE, body)


def _precedence(given: tuple[Event[Score], Lineage]) -> tuple[bool, int, StreamKey]:
    """As in the `scores` view."""
    event, graph = given
    return event.body.unscored == Unscored.SUPERSEDED, event.time_us, graph.key


def scores_of(deployment: Deployment, key: StreamKey, *, with_comments: bool) -> list[ScoreModel]:
    """Those that count: the latest of each name, author and step, unless that has no value."""
    records = list(islice(deployment.store.keys(key.tenant, StreamKind.SCORE, key.run_id), MAX_SCORES_READ))
    graphs = [Lineage(stored.key, stored.events) for stored in deployment.store.load_each(records, lambda *_: True)]
    given = [(event, graph) for graph in graphs for event in graph.of(Score) if math.isfinite(event.body.value)]
    latest: dict[object, ScoreModel] = {}
    for event, graph in sorted(given, key=_precedence):
        score, seconds = event.body, min(max(event.time_us / 1e6, 0), 9e9)
        time = datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
        slot = (score.score.lower(), score.author, score.step, score.version or time if score.score == NOTE else "")
        if score.unscored:
            latest.pop(slot, None)
            continue
        latest[slot] = ScoreModel(
            flagged=score.flagged,
            name=score.score,
            value=score.value,
            author=score.author,
            step=score.step,
            time=time,
            comment=text_of(graph.value(event, "comment")) or None if with_comments else None,
        )
    return list(latest.values())
