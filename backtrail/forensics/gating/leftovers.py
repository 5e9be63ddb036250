"""Compares what a function's replay does outside its run: its start-up's writes, the state that it leaves behind, what
it exchanges with its caller, and what it changes in its tools' results.

No recording holds these, so the run is replayed once more, on its own source. Like a probe, that can only take a
verdict away.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from backtrail.forensics.gating.own_source import OwnSource
from backtrail.forensics.gating.times import without_times
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Edge, Folder, Observed
from backtrail.schemas.keys import StreamKey

_NUMBERED_NAME: Final = re.compile(r"(?<![^/])[^/\d]*+\d[^/]*+")  # such as a folder for each day, or for each order


class Leftovers(NamedTuple):
    release: str
    start_up_writes: tuple[str, ...]
    state_left: tuple[str, ...]
    edges: Mapping[str, Edge]
    changed_results: Mapping[str, str]
    remarks: Mapping[str, str]
    folders_made: Mapping[str, Folder]
    folders_written_into: frozenset[str]

    @property
    def shape(self) -> Hashable:
        edges = tuple((what, edge.shape) for what, edge in self.edges.items())
        folders = frozenset(
            _NUMBERED_NAME.sub("", folder) for folder in (*self.folders_made, *self.folders_written_into)
        )
        return (*self[:3], edges, frozenset(self.changed_results), frozenset(self.remarks), folders)


class Doubts(NamedTuple):
    reasons: dict[StreamKey, str]
    changed_results: dict[StreamKey, list[str]]  # of other runs, the tools whose results are now changed otherwise


def leftovers_of(replayed: Replayed) -> Leftovers:
    observed = replayed.experiment.observed
    return Leftovers(
        replayed.experiment.report.release,
        tuple(map(without_times, observed.start_up_writes)),
        tuple(observed.state_left),
        observed.edges,
        observed.changed_results,
        observed.remarks,
        observed.folders_made,
        frozenset(map(os.path.dirname, observed.absorbed_writes)),
    )


def _other_folders(now: Mapping[str, Folder], then: Mapping[str, Folder]) -> Iterator[str]:
    """One that is named for the time of start-up has another name in each replay."""
    made = {without_times(name): folder for name, folder in now.items()}
    for name, old in then.items():
        within = (
            new for other, new in made.items() if new.with_parents and other.startswith(f"{without_times(name)}/")
        )
        new = made.get(without_times(name)) or next(within, None)
        if new is None:
            yield f"it no longer makes the folder {name}"
        elif old.with_parents and not (new.with_parents or without_times(os.path.dirname(name)) in made):
            yield f"it no longer makes the parents of the folder {name}"
        elif new.after_use > old.after_use or new.after_calls > old.after_calls:
            yield f"it makes the folder {name} later than it did, when it may already have been needed"


def _differences(now: Leftovers, then: Observed) -> Iterator[str]:
    writes = list(map(without_times, then.start_up_writes))
    yield from (f"its start-up makes a new write: {each[:200]}" for each in now.start_up_writes if each not in writes)
    yield from (f"its start-up no longer writes: {each[:200]}" for each in writes if each not in now.start_up_writes)
    for name in now.state_left if then.ending else ():
        if name not in then.state_left:
            yield f"it now leaves {name} changed, which the next run in the same process would see"
    yield from _other_folders(now.folders_made, then.folders_made)
    for what, remark in now.remarks.items() if then.ending else ():
        if then.remarks.get(what) != remark:
            yield f"{what} is not as in the recorded release"
    for what, edge in now.edges.items() if then.ending else ():
        if then.edges.get(what, edge).digest != edge.digest:
            yield f"{what} is not as in the recorded release"


def doubts_from_leftovers(own_source: OwnSource, found: Sequence[tuple[StreamKey, Leftovers]]) -> Doubts:
    """One run stands for all of its release that left the same, but for their data."""
    groups, doubts = defaultdict[Hashable, list[tuple[StreamKey, Leftovers]]](list), Doubts({}, {})
    for key, leftovers in found:
        groups[leftovers.shape].append((key, leftovers))
    for group in groups.values():
        first, leftovers = group[0]
        then = own_source.observed(first)
        if then and (what := next(_differences(leftovers, then), "")):
            doubts.reasons.update({key: f"{what}; check that, and then pass --trust-tools" for key, _ in group})
        elif then and then.ending:
            now = leftovers.changed_results
            if tools := sorted(tool for tool in now if then.changed_results.get(tool) != now[tool]):
                doubts.changed_results.update({key: tools for key, _ in group})
    return doubts
