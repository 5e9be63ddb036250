"""Checks a run with its tools really run in the sandbox, since a recorded result leaves much out.

It lacks an exception's cause, most of a library's object, what it shared with other objects, what the tool did to its
arguments, and all the state that the tool read. Like a probe, this can only take a verdict away.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Final, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.evidence.steps import steps_of
from backtrail.forensics.gating.own_source import OwnSource, Tools
from backtrail.forensics.gating.probes import tools_that_can_be_run, with_tools_run
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Plan
from backtrail.schemas.keys import StreamKey

OnSame = Callable[[Replayed, Sequence[str]], None]  # is given a replay that is the same, and the tools that it ran
_MAX_BATCH: Final = 256  # of runs. The first are small, since they show which tools are not worth running


class RunsTools(NamedTuple):
    release: str  # that was recorded
    names: Sequence[str]


class Checked(NamedTuple):
    doubts: dict[StreamKey, str]
    cleared: dict[StreamKey, Sequence[str]]  # the runs that are the same with these tools run


def tools_to_run(replayed: Replayed, plan: Plan) -> RunsTools | None:
    """None if the candidate was given liberties that this check would have to withhold."""
    names = [] if plan.live or plan.allow_exec or plan.allow_write else tools_that_can_be_run(replayed, plan)
    return RunsTools(replayed.experiment.report.release, names) if names else None


def _tools_that_went_otherwise(replayed: Replayed) -> set[str]:
    observed = replayed.experiment.observed
    numbers = {*observed.tools_that_failed, *(each.step for each in observed.differences if each.kind == "observation")}
    steps = steps_of(replayed.verified.graph)
    return {step.name for step in steps if step.number in numbers or step.name == observed.stopped_inside}


def _advice(tools: Sequence[str]) -> str:
    return f"pass {' '.join(f'--rerun {name}' for name in tools)} to see it, or --trust-tools"


class RealResults:
    def __init__(
        self,
        deployment: Deployment,
        own_source: OwnSource,
        plan: Plan,
        is_the_same: Callable[[Replayed], bool],
        jobs: int,
    ) -> None:
        self._deployment, self._plan, self._is_the_same, self._jobs = deployment, plan, is_the_same, jobs
        self._own_source = own_source
        # By release, the tools that do not repeat themselves even on its own source, as for want of production's state.
        self._unrepeatable = defaultdict[str, set[str]](set)
        self._confirmed = set[str]()  # the releases in which a difference has been seen twice

    def _not_the_same(self, tools: Tools, on_same: OnSame = lambda *_: None) -> list[StreamKey]:
        cleared = set()
        for each in with_tools_run(self._deployment, tools, self._plan, self._jobs) if tools else ():
            if self._is_the_same(each):
                cleared.add(key := each.verified.graph.key)
                on_same(each, tools[key])
        return [key for key in tools if key not in cleared]

    def doubts_from_changes_in_place(self, tools: Tools) -> dict[StreamKey, str]:
        """`tools` are those whose results the code changes otherwise than the recorded release did."""
        return {
            key: f"it now changes the result of {tools[key][0]} in place, which may be shared, and the run is not the "
            f"same when that tool is run; {_advice(tools[key])}"
            for key in self._not_the_same(tools)
        }

    def _repeatable(self, tools: RunsTools) -> list[str]:
        return [name for name in tools.names if name not in self._unrepeatable[tools.release]]

    def _is_the_candidates_doing(self, key: StreamKey, tools: RunsTools) -> bool:
        """Of a run that has just differed. If it is not, at least one more of its tools is known to be unrepeatable."""
        names = self._repeatable(tools)
        for _ in range(1 if tools.release in self._confirmed else 2):  # a tool may go by chance
            then = self._own_source.replayed(key, names)
            if not (then and self._is_the_same(then)):
                culprits = _tools_that_went_otherwise(then).intersection(names) if then else None
                self._unrepeatable[tools.release].update(culprits or names)
                return False
        if tools.release not in self._confirmed and not self._not_the_same({key: names}):
            self._unrepeatable[tools.release].update(names)
            return False
        self._confirmed.add(tools.release)
        return True

    def check(self, runs: Mapping[StreamKey, RunsTools], on_same: OnSame) -> Checked:
        """Nothing points to the edit here, so a difference counts only if the recorded release shows none."""
        checked, pending, size = Checked({}, {}), deque(runs), 2
        while pending:
            keys = [pending.popleft() for _ in range(min(size, len(pending)))]
            batch = {key: names for key in keys if (names := self._repeatable(runs[key]))}
            differing, size = self._not_the_same(batch, on_same), min(4 * size, _MAX_BATCH)
            checked.cleared.update({key: names for key, names in batch.items() if key not in differing})
            for key in differing:
                if self._repeatable(runs[key]) == batch[key] and self._is_the_candidates_doing(key, runs[key]):
                    what = "it is not the same when its tools are run, though in the recorded release it is"
                    checked.doubts[key] = f"{what}; {_advice(batch[key])}"
                else:
                    pending.append(key)  # with fewer tools
        return checked
