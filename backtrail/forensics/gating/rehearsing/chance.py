"""Tells a change from chance, and decides which sessions get further samples.

Samples are drawn in rounds. After each, the sessions in which the sides look different are the suspects, and only they are
sampled again. Each round's own samples then test whether the suspects differ as they seemed to: an exact test within each
session, summed over the sessions. Fresh samples make that sound however the suspects were chosen.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean, median
from typing import Any, Final, NamedTuple

import numpy as np
from scipy import stats

# Over all rounds, unchanged code fails by its side effects 2.5% of the time at most, and by its scores 2%.
BY_BEHAVIOUR: Final = 0.025
BY_SCORES: Final = 0.02
SINGLED_OUT: Final = 0.01  # the chance below which one session is named, once the sides are known to differ
_SUSPECT_GAP: Final = 0.35  # between the two sides' shares

Test = Callable[[Any], bool]


def round_sizes(samples: int) -> list[int]:
    return [samples, max(samples, 5), max(samples, 6), max(samples, 12)]


class Table(NamedTuple):
    """How many of each side's samples met a test."""

    hits: int
    total: int
    control_hits: int
    control_total: int

    @classmethod
    def of(cls, test: Test, candidate: Sequence[Any], control: Sequence[Any]) -> "Table":
        return cls(sum(map(test, candidate)), len(candidate), sum(map(test, control)), len(control))

    @property
    def gap(self) -> float:
        return (
            self.hits / self.total - self.control_hits / self.control_total if self.total and self.control_total else 0
        )


def chance_of_so_many(tables: Iterable[Table]) -> float:
    """That the candidate has at least these hits in all, if within each session the sides are alike."""
    chances, hits = np.ones(1), 0
    for table in (table for table in tables if table.total and table.control_total):
        everyone, both = table.total + table.control_total, table.hits + table.control_hits
        if 0 < both < everyone:
            chances = np.convolve(chances, stats.hypergeom.pmf(np.arange(table.total + 1), everyone, both, table.total))
            hits += table.hits
    return float(chances[hits:].sum())


class Suspicion(NamedTuple):
    test: Test  # which the candidate's samples meet more often
    table: Table
    tries: int = 1  # how many tests it was chosen from

    @property
    def is_strong(self) -> bool:
        return self.table.gap >= _SUSPECT_GAP

    @property
    def is_singled_out(self) -> bool:
        return self.is_strong and chance_of_so_many([self.table]) * self.tries <= SINGLED_OUT


def unlike_behaviour(candidate: Sequence[Hashable], control: Sequence[Hashable]) -> Suspicion:
    """Either the candidate has a habit that the control lacks, or it lacks one that the control has."""
    own, others = Counter(candidate), Counter(control)
    tests: list[Test] = [
        *(lambda each, habit=habit: each == habit for habit in own),
        *(lambda each, habit=habit: each != habit for habit in others),
    ]
    suspicions = (Suspicion(test, Table.of(test, candidate, control), len(own | others)) for test in tests)
    return max(suspicions, key=lambda each: each.table.gap, default=Suspicion(bool, Table(0, 0, 0, 0)))


def is_low_among(values: Sequence[float]) -> Test:
    """Parts the values as evenly as can be, without regard to their sides."""
    middle = median(values) if values else 0
    tests: list[Test] = [lambda value: value < middle, lambda value: value <= middle]
    return min(tests, key=lambda test: abs(sum(map(test, values)) - len(values) / 2))


def lower_scores(candidate: Sequence[float], control: Sequence[float]) -> Suspicion:
    test = is_low_among([*candidate, *control])
    return Suspicion(test, Table.of(test, candidate, control))


def share_with_interval(hits: int, total: int) -> tuple[float, float, float]:
    """Wilson's 95% interval."""
    interval = stats.binomtest(hits, total).proportion_ci(method="wilson")
    return hits / total, float(interval.low), float(interval.high)


def interval_of_the_mean(differences: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval. None for a single difference."""
    if len(differences) < 2:
        return None
    if np.ptp(differences) < 1e-12:
        return fmean(differences), fmean(differences)
    interval = stats.ttest_1samp(differences, 0).confidence_interval()
    return float(interval.low), float(interval.high)
