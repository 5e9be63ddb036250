"""A run as one HTML file, which needs no server and no script."""

from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.console.rendering import page_of, render
from backtrail.console.views import RunViews
from backtrail.errors import EvidenceMissingError
from backtrail.evidence.verification import Verification
from backtrail.forensics.investigation.context import check_values_can_be_followed, history_without_earlier_turns
from backtrail.forensics.investigation.diagnosis import Diagnosis, diagnose
from backtrail.forensics.reports.replays import KeptReplay
from backtrail.forensics.scores import ScoreModel
from backtrail.reading.opened_runs import OpenedRun
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event
from backtrail.settings import Price

MAX_EXPORTED_EVENTS: Final = 10_000
MAX_EXPORTED_BYTES: Final = 256 * 1024**2  # of payloads; a browser opens little more


def _that_fit(views: RunViews) -> Iterator[Event[Body]]:
    """Each step, and each other event that is drawn or that a finding names."""
    graph, room = views.graph, MAX_EXPORTED_BYTES
    named = [graph.by_id[each] for finding in views.findings for each in finding["events"] if each in graph.by_id]
    firsts = {first.id: first for first in map(views.first_of, (*views.run.drawn, *named))}
    for event in list(firsts.values())[:MAX_EXPORTED_EVENTS]:
        room -= sum(ref["size"] for each in views.events_of(event) for ref in each.refs.values())
        if room < 0:
            return
        yield event


def report_of(
    verified: Verification,
    *,
    replays: Sequence[KeptReplay],
    scores: Sequence[ScoreModel],
    prices: Sequence[Price],
    diagnosis: Diagnosis | None = None,
) -> str:
    """Unless it is given a diagnosis, it makes one from this run alone, so that the file quotes no other."""
    run = OpenedRun(verified, prices)
    details = list(_that_fit(RunViews(run, has_payloads=True)))
    exported = {event.id for event in details}
    views = RunViews(run, has_payloads=True, exported=exported)
    try:
        check_values_can_be_followed(verified)
        history, refusal = history_without_earlier_turns(run.graph), ""
    except EvidenceMissingError as error:
        history, refusal = None, str(error)
    return render(
        "report",
        standalone=True,
        views=views,
        details=details,
        is_whole=all(views.first_of(event).id in exported for event in run.drawn),
        first=lambda items: page_of(items, 1, MAX_EXPORTED_EVENTS),
        history=history,
        refusal=refusal,
        diagnosis=diagnosis or (history and diagnose(history, verified.findings)),
        replays=replays,
        scores=scores,
    )
