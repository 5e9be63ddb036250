"""Gathers the checks that a run must still pass once its replay has come out the same. Each can only add a doubt."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final

from backtrail.deployment.base import Deployment
from backtrail.forensics.gating.fine_print import FinePrints
from backtrail.forensics.gating.leftovers import Leftovers, doubt_from, leftovers_of, results_changed_otherwise
from backtrail.forensics.gating.library_use import LibraryUses
from backtrail.forensics.gating.moved_clocks import doubts_from_moved_clocks
from backtrail.forensics.gating.own_source import OwnSource
from backtrail.forensics.gating.probes import doubts_from_probes, results_count, tools_to_probe, with_tools_run
from backtrail.forensics.gating.real_results import RealResults, RunsTools, tools_to_run
from backtrail.forensics.gating.timing import Edit, TimedEdits, doubt_from_durations, doubts_from_timing
from backtrail.replay.child.sandbox import NETWORK, PROGRAMS, WRITES
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Durations, Plan
from backtrail.replay.verdicts import Verdict
from backtrail.schemas.keys import StreamKey

_NO_CONTROL: Final = (
    "its stored source no longer repeats the run here, so the new code cannot be compared with it; give the gate the "
    "variables and packages that it needs (`replay --as-released` shows what fails), or pass --trust-tools"
)


def _needs_its_own_source(replayed: Replayed, plan: Plan) -> bool:
    """False if the code is the recorded one, or if stored code could not be run safely.

    A live replay is left its network. The filter that barred it from programs would bar the stored source from both.
    """
    experiment, bars = replayed.experiment, {PROGRAMS if plan.live else NETWORK, WRITES}
    return bool(experiment.report.release_changes) and bars <= set(experiment.observed.sandbox)


class _Traces:
    """What is kept of replays of the new code, to compare with replays on the stored source."""

    def __init__(self) -> None:
        self.tools: dict[StreamKey, Sequence[str]] = {}  # that were run in each replay, beyond those of the plan
        self.fine_prints, self.library_uses = FinePrints(), LibraryUses()
        self.durations: dict[StreamKey, Durations] = {}

    def add(self, replayed: Replayed, tools: Sequence[str] = ()) -> None:
        self.tools[replayed.verified.graph.key] = tools
        self.fine_prints.add(replayed)
        self.library_uses.add(replayed)
        if not replayed.experiment.observed.live_called:
            self.durations[replayed.verified.graph.key] = replayed.experiment.observed.durations


class SecondLooks:
    def __init__(
        self,
        deployment: Deployment,
        plan: Plan,
        verdict_of: Callable[[Replayed], Verdict],
        scratch: Path,
        *,
        at_tools: bool,
        at_timing: bool,
    ) -> None:
        self._deployment, self._plan, self._verdict_of = deployment, plan, verdict_of
        self._at_tools, self._at_timing, self._timed_edits = at_tools, at_timing, TimedEdits(deployment)
        self._own_source = OwnSource(deployment, plan, scratch)
        self._traces, self._from_libraries = _Traces(), dict[StreamKey, str]()
        self.without_their_source = set[StreamKey]()  # the runs of another release that could not be replayed on it
        self._owe_a_comparison = set[StreamKey]()  # those of them that are unknown without one
        self._releases: dict[StreamKey, str] = {}  # as they were recorded
        self._to_run: dict[StreamKey, RunsTools] = {}
        self._to_probe: dict[StreamKey, list[str]] = {}
        self._results_count: set[StreamKey] = set()
        self._left: dict[StreamKey, Leftovers] = {}
        self._retimed: dict[StreamKey, list[Edit]] = {}
        self._clock_shifts: dict[StreamKey, Mapping[str, float]] = {}

    def _is_the_same(self, replayed: Replayed) -> bool:
        return self._verdict_of(replayed) == "same"

    def _repeats_the_run(self, own: Replayed) -> bool:
        then = own.experiment.observed
        return bool(then.ending) and not (then.stopped or then.missing) and self._verdict_of(own) != "changed"

    def _must_repeat_the_run(self, replayed: Replayed) -> bool:
        """The stored source is given none of the liberties that the new code may have needed."""
        plan, went_live = self._plan, replayed.experiment.observed.live_called
        has_liberties = went_live or plan.doubles or plan.overrides or plan.allow_exec or plan.allow_write
        return not has_liberties and self._own_source.is_stored(replayed.verified)

    def add(self, replayed: Replayed) -> None:
        """Keeps only what the checks need, since a gate may have many runs."""
        key = replayed.verified.graph.key
        self._releases[key] = replayed.experiment.report.release
        if self._at_tools:
            if tools := tools_to_run(replayed, self._plan):
                self._to_run[key] = tools
            if names := tools_to_probe(replayed, self._plan):
                self._to_probe[key] = names
            if results_count(replayed):
                self._results_count.add(key)
        if self._at_tools and replayed.experiment.report.release_changes:
            self.without_their_source.add(key)
        if self._at_tools and _needs_its_own_source(replayed, self._plan):
            self._traces.add(replayed)
            self._left[key] = leftovers_of(replayed)
            self._owe_a_comparison.update([key] if self._must_repeat_the_run(replayed) else [])
        if self._at_timing:
            if edits := self._timed_edits.bearing_on(replayed):
                self._retimed[key] = edits
            if shifts := replayed.experiment.observed.moved_clock_reads:
                self._clock_shifts[key] = shifts

    def _on_their_own_source(self, traces: _Traces, jobs: int) -> Iterator[Replayed]:
        for own in self._own_source.each(traces.tools, self._releases, jobs):
            traces.fine_prints.compare(own, source := self._own_source.restored(own.verified))
            traces.library_uses.compare(own, source)
            now = traces.durations.pop(key := own.verified.graph.key, None)
            if now and self._at_timing and self._repeats_the_run(own) and (doubt := doubt_from_durations(now, own)):
                self._from_libraries[key] = doubt
            yield own

    def _doubts_from(self, traces: _Traces, jobs: int) -> dict[StreamKey, str]:
        fine_prints, uses = traces.fine_prints, traces.library_uses
        again = {
            key: tools for key, tools in traces.tools.items() if key in fine_prints.suspected or key in uses.suspected
        }
        for replayed in with_tools_run(self._deployment, again, self._plan, jobs) if again else ():
            fine_prints.confirm(replayed)
            uses.confirm(replayed, is_of_the_new_code=True)
        from_fine_print = fine_prints.doubts()
        again = {key: traces.tools[key] for key in uses.suspected if key not in from_fine_print}
        for own in self._own_source.each(again, self._releases, jobs):
            uses.confirm(own, is_of_the_new_code=False)
        self._from_libraries |= uses.doubts()
        return from_fine_print

    def _doubts_from_own_source(self, real_results: RealResults, jobs: int) -> dict[StreamKey, str]:
        """Of the replays in which no more tools were run than the plan names."""
        from_leftovers, changed_results = {}, {}
        for own in self._on_their_own_source(self._traces, jobs):
            key, then = own.verified.graph.key, own.experiment.observed
            if self._repeats_the_run(own):
                self.without_their_source.discard(key)
            if doubt := doubt_from(self._left[key], then):
                from_leftovers[key] = doubt
            elif tools := results_changed_otherwise(self._left[key], then):
                changed_results[key] = tools
        in_place = real_results.doubts_from_changes_in_place(changed_results)
        return in_place | self._doubts_from(self._traces, jobs) | from_leftovers

    def doubts(self, jobs: int) -> dict[StreamKey, str]:
        """Where a run has several, the one that says most is given."""
        deployment, own_source, plan = self._deployment, self._own_source, self._plan
        real_results, within_tools = RealResults(deployment, own_source, plan, self._is_the_same, jobs), _Traces()
        checked = real_results.check(self._to_run, within_tools.add)
        deque(self._on_their_own_source(within_tools, jobs), maxlen=0)
        # A probe would learn nothing more of a run that was the same with those very tools run.
        to_probe = {
            key: names
            for key, names in self._to_probe.items()
            if key in self._results_count or not set(names).issubset(checked.cleared.get(key, ()))
        }
        found = (
            checked.doubts
            | self._doubts_from(within_tools, jobs)
            | self._doubts_from_own_source(real_results, jobs)
            | doubts_from_moved_clocks(deployment, self._clock_shifts, plan, self._is_the_same, jobs=jobs)
            | doubts_from_timing(deployment, self._retimed, plan, jobs=jobs)
            | doubts_from_probes(deployment, own_source, to_probe, plan, jobs=jobs)
        )
        uncompared = dict.fromkeys(self.without_their_source & self._owe_a_comparison, _NO_CONTROL)
        return self._from_libraries | uncompared | found
