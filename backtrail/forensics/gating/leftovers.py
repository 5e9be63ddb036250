"""Compares what a function's replay does outside its run: its start-up's writes, the state that it leaves behind, what
it exchanges with its caller, and what it changes in its tools' results.

No recording holds these, so the run is replayed once more, on its own source. Like a probe, that can only take a
verdict away.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.forensics.gating.own_source import on_its_own_source
from backtrail.forensics.gating.rehearsing.sides import ReleasedCode
from backtrail.forensics.gating.times import without_times
from backtrail.replay.child.sandbox import NETWORK, WRITES
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Edge, Observed, Plan
from backtrail.schemas.keys import StreamKey

_NUMBERED_NAME: Final = re.compile(r"(?<![^/])[^/\d]*+\d[^/]*+")  # such as a folder for each day, or for each order


class Leftovers(NamedTuple):
    release: str
    start_up_writes: tuple[str, ...]
    state_left: tuple[str, ...]
    edges: Mapping[str, Edge]
    changed_results: Mapping[str, str]
    remarks: Mapping[str, str]
    folders_relied_on: frozenset[str]  # that it writes into, and does not make

    @property
    def shape(self) -> Hashable:
        edges = tuple((what, edge.shape) for what, edge in self.edges.items())
        folders = frozenset(_NUMBERED_NAME.sub("", folder) for folder in self.folders_relied_on)
        return (*self[:3], edges, frozenset(self.changed_results), frozenset(self.remarks), folders)


class Doubts(NamedTuple):
    reasons: dict[StreamKey, str]
    changed_results: dict[StreamKey, list[str]]  # of other runs, the tools whose results are now changed otherwise


def leftovers_of(replayed: Replayed) -> Leftovers | None:
    """None if there are none, if the code is the recorded one, or if stored code could not be run safely."""
    report, observed = replayed.experiment.report, replayed.experiment.observed
    is_safe = {NETWORK, WRITES} <= set(observed.sandbox)
    # A move into a folder that is not there makes a file of its name, so a written path counts beside its folder.
    places = {place for path in observed.absorbed_writes for place in (path, os.path.dirname(path))}
    folders = frozenset(filter(None, places)).difference(observed.folders_made)
    writes, state_left = tuple(map(without_times, observed.start_up_writes)), tuple(observed.state_left)
    found = Leftovers(
        report.release, writes, state_left, observed.edges, observed.changed_results, observed.remarks, folders
    )
    return found if report.release_changes and is_safe and any(found[1:]) else None


def _differences(now: Leftovers, then: Observed) -> Iterator[str]:
    writes = list(map(without_times, then.start_up_writes))
    yield from (f"its start-up makes a new write: {each[:200]}" for each in now.start_up_writes if each not in writes)
    yield from (f"its start-up no longer writes: {each[:200]}" for each in writes if each not in now.start_up_writes)
    for name in now.state_left if then.ending else ():
        if name not in then.state_left:
            yield f"it now leaves {name} changed, which the next run in the same process would see"
    for folder in sorted(now.folders_relied_on.intersection(then.folders_made)):
        yield f"it no longer makes the folder {folder}, which it writes into"
    for what, remark in now.remarks.items() if then.ending else ():
        if then.remarks.get(what) != remark:
            yield f"{what} is not as in the recorded release"
    for what, edge in now.edges.items() if then.ending else ():
        if then.edges.get(what, edge).digest != edge.digest:
            yield f"{what} is not as in the recorded release"


def doubts_from_leftovers(deployment: Deployment, found: Sequence[tuple[StreamKey, Leftovers]], plan: Plan) -> Doubts:
    """One run stands for all of its release that left the same, but for their data."""
    groups, doubts = defaultdict[Hashable, list[tuple[StreamKey, Leftovers]]](list), Doubts({}, {})
    for key, leftovers in found:
        groups[leftovers.shape].append((key, leftovers))
    with tempfile.TemporaryDirectory(prefix="backtrail-") as scratch:
        code = ReleasedCode(deployment, Path(scratch))
        for group in groups.values():
            first, leftovers = group[0]
            then = on_its_own_source(deployment, code, first, plan)
            if then and (what := next(_differences(leftovers, then), "")):
                doubts.reasons.update({key: f"{what}; check that, and then pass --trust-tools" for key, _ in group})
            elif then and then.ending:
                now = leftovers.changed_results
                if tools := sorted(tool for tool in now if then.changed_results.get(tool) != now[tool]):
                    doubts.changed_results.update({key: tools for key, _ in group})
    return doubts
