"""Gathers the checks that a run must still pass once its replay has come out the same. Each can only add a doubt."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from backtrail.deployment.base import Deployment
from backtrail.forensics.gating.fine_print import FinePrint, FinePrints
from backtrail.forensics.gating.leftovers import Leftovers, doubts_from_leftovers, leftovers_of
from backtrail.forensics.gating.moved_clocks import doubts_from_moved_clocks
from backtrail.forensics.gating.own_source import OwnSource
from backtrail.forensics.gating.probes import doubts_from_probes, results_count, tools_to_probe, with_tools_run
from backtrail.forensics.gating.real_results import RealResults, RunsTools, tools_to_run
from backtrail.forensics.gating.timing import Edit, TimedEdits, doubts_from_timing
from backtrail.replay.child.sandbox import NETWORK, WRITES
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Plan
from backtrail.schemas.keys import StreamKey


def _needs_its_own_source(replayed: Replayed) -> bool:
    """False if the code is the recorded one, or if stored code could not be run safely."""
    experiment = replayed.experiment
    return bool(experiment.report.release_changes) and {NETWORK, WRITES} <= set(experiment.observed.sandbox)


class SecondLooks:
    def __init__(
        self,
        deployment: Deployment,
        plan: Plan,
        is_the_same: Callable[[Replayed], bool],
        scratch: Path,
        *,
        at_tools: bool,
        at_timing: bool,
    ) -> None:
        self._deployment, self._plan, self._is_the_same = deployment, plan, is_the_same
        self._at_tools, self._at_timing, self._timed_edits = at_tools, at_timing, TimedEdits(deployment)
        self._own_source = OwnSource(deployment, plan, scratch)
        self._fine_prints = FinePrints(self._own_source, self._fine_print_of)
        self._to_run: dict[StreamKey, RunsTools] = {}
        self._to_probe: dict[StreamKey, list[str]] = {}
        self._results_count: set[StreamKey] = set()
        self._left: list[tuple[StreamKey, Leftovers]] = []
        self._retimed: dict[StreamKey, list[Edit]] = {}
        self._clock_shifts: dict[StreamKey, Mapping[str, float]] = {}

    def add(self, replayed: Replayed) -> None:
        """Keeps only what the checks need, since a gate may have many runs."""
        key = replayed.verified.graph.key
        if self._at_tools:
            if tools := tools_to_run(replayed, self._plan):
                self._to_run[key] = tools
            if names := tools_to_probe(replayed, self._plan):
                self._to_probe[key] = names
            if results_count(replayed):
                self._results_count.add(key)
        if self._at_tools and _needs_its_own_source(replayed):
            self._fine_prints.add(replayed)
            self._left.append((key, leftovers_of(replayed)))
        if self._at_timing:
            if edits := self._timed_edits.bearing_on(replayed):
                self._retimed[key] = edits
            if shifts := replayed.experiment.observed.moved_clock_reads:
                self._clock_shifts[key] = shifts

    def _fine_print_of(self, key: StreamKey, tools: Sequence[str]) -> FinePrint:
        replayed = next(with_tools_run(self._deployment, {key: tools}, self._plan, jobs=1), None)
        return replayed.experiment.observed.fine_print if replayed else {}

    def doubts(self, jobs: int) -> dict[StreamKey, str]:
        """Where a run has several, the one that says most is given."""
        deployment, own_source, plan = self._deployment, self._own_source, self._plan
        within_tools = FinePrints(own_source, self._fine_print_of)
        real_results = RealResults(deployment, own_source, plan, self._is_the_same, jobs)
        checked, from_leftovers = (
            real_results.check(self._to_run, within_tools.add),
            doubts_from_leftovers(own_source, self._left),
        )
        # A probe would learn nothing more of a run that was the same with those very tools run.
        to_probe = {
            key: names
            for key, names in self._to_probe.items()
            if key in self._results_count or not set(names).issubset(checked.cleared.get(key, ()))
        }
        return (
            checked.doubts
            | doubts_from_moved_clocks(deployment, self._clock_shifts, plan, self._is_the_same, jobs=jobs)
            | doubts_from_timing(deployment, self._retimed, plan, jobs=jobs)
            | real_results.doubts_from_changes_in_place(from_leftovers.changed_results)
            | within_tools.doubts()
            | self._fine_prints.doubts()
            | from_leftovers.reasons
            | doubts_from_probes(deployment, own_source, to_probe, plan, jobs=jobs)
        )
