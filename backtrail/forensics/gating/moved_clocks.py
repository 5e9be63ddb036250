"""Checks whether it matters that the code now reads the clock on the other side of a call. For a log it does not."""

from collections.abc import Callable, Mapping
from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.replay.host.cohorts import Replayed, replay_each
from backtrail.replay.plan import Plan
from backtrail.schemas.keys import StreamKey

_DOUBT: Final = (
    "it now reads the clock on the other side of a call, and is not the same with the time that it would get there; "
    "check that, and then pass --trust-timing"
)


def doubts_from_moved_clocks(
    deployment: Deployment,
    shifts: Mapping[StreamKey, Mapping[str, float]],
    plan: Plan,
    is_the_same: Callable[[Replayed], bool],
    *,
    jobs: int,
) -> dict[StreamKey, str]:
    """Each run is replayed with those readings shifted. Nothing is done live a second time, so such a run keeps the doubt."""
    results = replay_each(
        deployment,
        list(shifts),
        lambda verified: plan.harmless(clock_shifts=shifts[verified.graph.key]),
        jobs=jobs,
        keeps=False,
    )
    again = results if shifts else ()
    cleared = {each.verified.graph.key for each in again if isinstance(each, Replayed) and is_the_same(each)}
    return {key: _DOUBT for key in shifts if key not in cleared}
