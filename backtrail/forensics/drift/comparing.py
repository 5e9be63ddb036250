"""Compares one agent's runs: each release with those before it, and a release's recent runs with its earlier ones."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Final, NamedTuple

import numpy as np

from backtrail.forensics.drift.chance import Integers, Side, chance_of
from backtrail.forensics.drift.measures import Series
from backtrail.sinks.clickhouse.warehouse import Row

LEAST_SESSIONS: Final = 3  # on each side
_LEAST_EVENTS: Final = 4  # with fewer, no test could show anything, and it would only dilute the others
_ENOUGH_TO_COMPARE_WITH: Final = 30  # sessions; earlier releases are added until there are as many
_MAX_BASELINE: Final = 2000
_SHORTEST_STRETCH: Final = 15  # runs
_MISSED_TO_HAVE_STOPPED: Final = 10  # runs
_CLEAR_TURN: Final = 0.002  # the chance below which a release counts as two stretches
_SMALL_RELEASE: Final = 100  # sessions
_CLEARING_ODDS: Final = 20  # by which a release's runs must favour the old behaviour, to clear it
_ENOUGH_TO_END_A_CHANGE: Final = 8  # runs


class Comparison(NamedTuple):
    series: Series
    release: str
    before: Integers  # the places of runs, oldest first
    after: Integers
    chance: float
    is_by_release: bool
    is_pooled: bool = False  # `after` has the runs of several small releases, of which `release` is the first


def _parting(series: Series, runs: Integers) -> np.ndarray:
    """For each place between two runs, how well it parts them into an earlier and a later kind."""
    values = series.values[runs]
    ranks = values if series.kind == "share" else np.searchsorted(np.sort(values), values).astype(float)
    counts = np.arange(1, len(runs))
    return np.cumsum(ranks - ranks.mean())[:-1] ** 2 / (counts * (len(runs) - counts))


class AgentRuns:
    def __init__(self, runs: Sequence[Row]) -> None:
        """They are one agent's, oldest first."""
        self.runs, self.weights = runs, np.array([float(run["weight"]) for run in runs])
        self._sessions = np.unique([run["cluster"] for run in runs], return_inverse=True)[1]
        self._turns: dict[tuple[str, str, str], int] = {}  # by measure, name and release: the run at which it changed
        named = np.array([run["release"] for run in runs])
        self.releases: dict[str, Integers] = {
            release: np.flatnonzero(named == release) for release in dict.fromkeys(run["release"] for run in runs)
        }

    def count_sessions(self, runs: Integers) -> int:
        return int(np.count_nonzero(np.bincount(self._sessions[runs])))

    @property
    def can_be_compared(self) -> bool:
        """Whether even a change in every run could be told from chance."""
        sizes = sorted(map(self.count_sessions, self.releases.values()))
        return len(self.runs) >= 2 * _SHORTEST_STRETCH or (len(sizes) > 1 and sizes[-2] >= 2 * LEAST_SESSIONS)

    def _is_running(self, release: str) -> bool:
        """It has stopped if, at its share of the traffic, it would have had several runs since its last."""
        own = self.releases[release]
        share = self.weights[own].sum() / self.weights[own[0] : own[-1] + 1].sum()
        return bool(share * (len(self.runs) - 1 - own[-1]) < _MISSED_TO_HAVE_STOPPED)

    def baseline_of(self, release: str) -> Integers:
        """The latest runs of the release that ran just before it. A short-lived one is joined by those before that."""
        first, taken = self.releases[release][0], np.array([], dtype=np.intp)
        earlier = [own for own in self.releases.values() if own[0] < first]
        for own in sorted(earlier, key=lambda own: -own[own < first][-1]):
            taken = np.union1d(taken, own)
            if self.count_sessions(taken) >= _ENOUGH_TO_COMPARE_WITH:
                break
        return np.sort(taken[np.argsort(np.abs(taken - first), kind="stable")[:_MAX_BASELINE]])

    def _chance(self, series: Series, before: Integers, after: Integers, *, is_by_release: bool) -> float | None:
        """None if there is too little to test. A number is tested by whether it lies above the median of both sides."""
        values = series.values[np.concatenate((before, after))]
        if min(len(before), len(after)) < LEAST_SESSIONS:
            return None
        has_it = values > 0
        if series.kind != "share":
            middle = np.median(values)
            has_it = min((values > middle, values >= middle), key=lambda above: abs(above.mean() - 0.5))
        if min(count := int(has_it.sum()), len(values) - count) < _LEAST_EVENTS:
            return None
        if not series.matters(series.figure(before, self.weights), series.figure(after, self.weights)):
            return 1.0
        old, new = (
            Side.of(has_it[: len(before)], self._sessions[before]),
            Side.of(has_it[len(before) :], self._sessions[after]),
        )
        if min(len(old.runs), len(new.runs)) < LEAST_SESSIONS:
            return None
        return chance_of(old, new, has_whole_sessions=is_by_release and series.kind == "share")

    def _turning_point(self, series: Series, runs: Integers) -> int:
        """Where the runs part best into an earlier and a later kind."""
        parting = _parting(series, runs)
        return int(np.argmax(parting[LEAST_SESSIONS - 1 : 1 - LEAST_SESSIONS])) + LEAST_SESSIONS

    def _over_time(self, series: Series, release: str, runs: Integers) -> Comparison | None:
        """The latest 15, 30, 60 … runs are each tested against the rest, and the chance allows for that many tries."""
        cuts = [len(runs) - (_SHORTEST_STRETCH << n) for n in range((len(runs) // _SHORTEST_STRETCH).bit_length())]
        tried = {
            cut: self._chance(series, runs[:cut], runs[cut:], is_by_release=False)
            for cut in cuts
            if cut >= _SHORTEST_STRETCH
        }
        if not (chances := {cut: chance for cut, chance in tried.items() if chance is not None}):
            return None
        cut = min(chances, key=chances.__getitem__)
        chance = min(chances[cut] * len(chances), 1.0)
        if chance < 1:
            turn = self._turning_point(series, runs)
            is_as_clear = (self._chance(series, runs[:turn], runs[turn:], is_by_release=False) or 0) <= chances[cut]
            figures = (series.figure(side, self.weights) for side in (runs[:turn], runs[turn:]))
            cut = turn if is_as_clear and series.matters(*figures) else cut
        return Comparison(series, release, runs[:cut], runs[cut:], chance, is_by_release=False)

    def _streaks(self) -> list[list[str]]:
        """Of small releases, one after another. A team that deploys often has no others."""
        groups = groupby(self.releases, lambda release: self.count_sessions(self.releases[release]) < _SMALL_RELEASE)
        return [streak for is_small, group in groups if is_small and len(streak := list(group)) > 1]

    def _undoes(self, series: Series, before: Integers, after: Integers, rest: Integers) -> bool:
        """Whether the rest of the runs clearly differ from those after a change, and are more like those before it."""
        if (chance := self._chance(series, after, rest, is_by_release=True)) is None or chance > _CLEAR_TURN:
            return False
        old, new, now = (series.figure(runs, self.weights) for runs in (before, after, rest))
        return abs(now - old) < abs(now - new)

    def _pooled(self, series: Series, streak: Sequence[str], baseline: Integers) -> Comparison | None:
        """The streak is parted at the release where that fits best, and the chance allows for the choice."""
        parts = [runs[~np.isnan(series.values[runs])] for runs in (baseline, *map(self.releases.__getitem__, streak))]
        runs, starts = np.concatenate(parts), np.cumsum(list(map(len, parts)))
        cuts = {int(cut): at for at, cut in enumerate(starts[:-1]) if 0 < cut < starts[at + 1]}
        if not cuts:
            return None
        parting = _parting(series, runs)
        cut = max(cuts, key=lambda cut: parting[cut - 1])
        before, later = np.sort(runs[:cut]), [each for each in cuts if each > cut]
        end = next((each for each in later if self._undoes(series, before, runs[cut:each], runs[each:])), len(runs))
        after, is_one_release = np.sort(runs[cut:end]), min(later, default=end) == end
        if is_one_release or (chance := self._chance(series, before, after, is_by_release=True)) is None:
            return None
        return Comparison(series, streak[cuts[cut]], before, after, min(chance * len(cuts), 1.0), True, is_pooled=True)

    def not_cleared(self, found: Comparison) -> list[str]:
        """The releases just before the one that shows a change, whose few runs could as well have had it."""
        series, names = found.series, list(self.releases)
        middle = np.mean([series.figure(side, self.weights) for side in (found.before, found.after)])
        has_it = series.values > (0 if series.kind == "share" else middle)
        old, new = ((has_it[side].sum() + 0.5) / (len(side) + 1) for side in (found.before, found.after))

        def is_in_doubt(release: str) -> bool:
            own = has_it[self.releases[release][~np.isnan(series.values[self.releases[release]])]]
            odds = own.sum() * np.log(old / new) + (~own).sum() * np.log((1 - old) / (1 - new))
            return bool(odds < np.log(_CLEARING_ODDS)) and len(own) < len(found.before) / 2

        return (
            list(takewhile(is_in_doubt, reversed(names[1 : names.index(found.release)]))) if found.is_by_release else []
        )

    def successors(self, release: str) -> list[str]:
        """The later releases, if this one has stopped."""
        names = list(self.releases)
        return [] if self._is_running(release) else names[names.index(release) + 1 :]

    def _stretches(self, series: Series, release: str) -> list[Integers]:
        """The release's runs to which the series applies: in two parts if it changed while it ran, and else in one."""
        runs = self.releases[release][~np.isnan(series.values[self.releases[release]])]
        turn = self._turns.get((series.measure, series.name, release))
        return [runs] if turn is None else [runs[runs < turn], runs[runs >= turn]]

    def comparisons(self, all_series: Sequence[Series], since_us: int) -> Iterator[Comparison]:
        """A release's first stretch is compared with the last stretch before it, so it is not blamed for what came
        earlier or later."""
        baselines = {release: self.baseline_of(release) for release in self.releases}
        streaks = self._streaks()
        for series in all_series:
            is_current = ~np.isnan(series.values)
            for release, own in self.releases.items():
                if found := self._over_time(series, release, own[is_current[own]]):
                    yield found
                    if found.chance <= _CLEAR_TURN:
                        self._turns[series.measure, series.name, release] = found.after[0]
                        is_current[found.before] = False
                before, after = baselines[release][is_current[baselines[release]]], self._stretches(series, release)[0]
                is_new = self.runs[own[0]]["started_us"] >= since_us
                if is_new and (chance := self._chance(series, before, after, is_by_release=True)) is not None:
                    yield Comparison(series, release, before, after, chance, is_by_release=True)
            for streak in streaks:
                if found := self._pooled(series, streak, baselines[streak[0]][is_current[baselines[streak[0]]]]):
                    yield found

    def goes_on(self, found: Comparison) -> bool:
        """While its release runs, that release's latest runs decide. After that, any later stretch that is as it used to
        be ends the change for good, and so does a return to an earlier release."""
        series, first = found.series, self.releases[found.release][0]
        before, after = (series.figure(side, self.weights) for side in (found.before, found.after))

        def is_still_so(runs: Integers) -> bool:
            now = series.figure(runs, self.weights)
            return abs(now - after) < abs(now - before)

        if found.is_pooled:
            since = np.arange(found.after[0], len(self.runs))
            since = since[~np.isnan(series.values[since])]
            if self._undoes(series, found.before, found.after, since[since > found.after[-1]]):
                return False
            return is_still_so(since[-max(len(found.after) // 4, 4 * _SHORTEST_STRETCH) :])
        own = self._stretches(series, found.release)[-1]
        latest = own[own >= found.after[0]][-max(len(own) // 4, 2 * _SHORTEST_STRETCH) :]
        if self._is_running(found.release):
            return is_still_so(latest)
        later = [release for release, runs in self.releases.items() if runs[0] > first]
        stretches = (latest, *(runs for release in later for runs in self._stretches(series, release)))
        telling = (runs for runs in stretches if len(runs) >= _ENOUGH_TO_END_A_CHANGE)
        return any(map(self._is_running, later)) and all(map(is_still_so, telling))
