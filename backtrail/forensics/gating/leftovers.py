"""Compares what a function's replay does outside its run: its start-up's writes, the state that it leaves behind, and
what it exchanges with its caller.

No recording holds these, so the run is replayed once more, on its own source. Like a probe, that can only take a
verdict away.
"""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.forensics.gating.own_source import on_its_own_source
from backtrail.forensics.gating.rehearsing.sides import ReleasedCode
from backtrail.forensics.gating.times import without_times
from backtrail.replay.child.sandbox import NETWORK, WRITES
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Edge, Observed, Plan
from backtrail.schemas.keys import StreamKey


class Leftovers(NamedTuple):
    release: str
    start_up_writes: tuple[str, ...]
    state_left: tuple[str, ...]
    edges: Mapping[str, Edge]

    @property
    def shape(self) -> Hashable:
        return (*self[:3], *((what, edge.shape) for what, edge in self.edges.items()))


def leftovers_of(replayed: Replayed) -> Leftovers | None:
    """None if there are none, if the code is the recorded one, or if stored code could not be run safely."""
    report, observed = replayed.experiment.report, replayed.experiment.observed
    is_safe = {NETWORK, WRITES} <= set(observed.sandbox)
    if not (report.release_changes and is_safe and (observed.start_up_writes or observed.state_left or observed.edges)):
        return None
    writes = tuple(map(without_times, observed.start_up_writes))
    return Leftovers(report.release, writes, tuple(observed.state_left), observed.edges)


def _differences(now: Leftovers, then: Observed) -> Iterator[str]:
    writes = list(map(without_times, then.start_up_writes))
    yield from (f"its start-up makes a new write: {each[:200]}" for each in now.start_up_writes if each not in writes)
    yield from (f"its start-up no longer writes: {each[:200]}" for each in writes if each not in now.start_up_writes)
    for name in now.state_left if then.ending else ():
        if name not in then.state_left:
            yield f"it now leaves {name} changed, which the next run in the same process would see"
    for what, edge in now.edges.items() if then.ending else ():
        if then.edges.get(what, edge).digest != edge.digest:
            yield f"{what} is not as in the recorded release"


def doubts_from_leftovers(
    deployment: Deployment, found: Sequence[tuple[StreamKey, Leftovers]], plan: Plan
) -> dict[StreamKey, str]:
    """One run stands for all of its release that left the same, but for their data."""
    groups, doubts = defaultdict[Hashable, list[tuple[StreamKey, Leftovers]]](list), dict[StreamKey, str]()
    for key, leftovers in found:
        groups[leftovers.shape].append((key, leftovers))
    with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        code = ReleasedCode(deployment, Path(scratch))
        for group in groups.values():
            first, leftovers = group[0]
            then = on_its_own_source(deployment, code, first, plan)
            if then and (what := next(_differences(leftovers, then), "")):
                doubts |= {key: f"{what}; check that, and then pass --trust-tools" for key, _ in group}
    return doubts
