"""Compares what a function's replay does outside its run: its start-up's writes, the state that it leaves behind, what
it exchanges with its caller, and what it changes in its tools' results.

No recording holds these, so the run is replayed once more, on its own source. Like a probe, that can only take a
verdict away.
"""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from backtrail.forensics.gating.times import without_times
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Folder, Observed


class Leftovers(NamedTuple):
    start_up_writes: tuple[str, ...]
    state_left: tuple[str, ...]
    edges: Mapping[str, str]
    changed_results: Mapping[str, str]
    remarks: Mapping[str, str]
    folders_made: Mapping[str, Folder]


def leftovers_of(replayed: Replayed) -> Leftovers:
    observed = replayed.experiment.observed
    return Leftovers(
        tuple(map(without_times, observed.start_up_writes)),
        tuple(observed.state_left),
        observed.edges,
        observed.changed_results,
        observed.remarks,
        observed.folders_made,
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
        if then.edges.get(what, edge) != edge:
            yield f"{what} is not as in the recorded release"


def doubt_from(now: Leftovers, then: Observed) -> str:
    """Empty if there is none."""
    what = next(_differences(now, then), "")
    return what and f"{what}; check that, and then pass --trust-tools"


def results_changed_otherwise(now: Leftovers, then: Observed) -> list[str]:
    """The tools whose results the code now changes in place, and not as the recorded release did."""
    changed = now.changed_results.items() if then.ending else ()
    return sorted(tool for tool, digest in changed if then.changed_results.get(tool) != digest)
