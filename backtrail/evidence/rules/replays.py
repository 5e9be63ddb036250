"""A replay touches nothing live unless it was allowed to, and hides nothing that was missing."""

from collections.abc import Iterator
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import (
    Replay,
)
from backtrail.schemas.findings import Code, Finding


def replays_are_honest(graph: Lineage) -> Iterator[Finding]:
    for event in graph.of(Replay):
        body = event.body
        if body.blocked or set(body.live_called) - set(body.live_allowed):
            detail = f"a replay of {body.name} reached for something live that it was not allowed"
            yield Finding(Code.LIVE_CALL_IN_REPLAY, detail, at=event)
        if body.missing and body.status == "FULL_REPLAY":
            detail = f"a replay of {body.name} is marked full with {body.missing} artifacts missing"
            yield Finding(Code.MISSING_ARTIFACT_CONCEALED, detail, at=event)


RULES: Final = [replays_are_honest]
