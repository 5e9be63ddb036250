"""How likely a difference between two sets of runs is by chance.

Every test here is Fisher's exact one, which holds for few runs and for rare events. The turns of a session are alike,
so they count for less than as many separate runs. `scipy.stats` has these too, but takes a second to import.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.intp]

_ALIKE_IN_LENGTH: Final = 0.8


class Side(NamedTuple):
    """For each session: how many of its runs had the property, and how many runs it has."""

    hits: Floats
    runs: Floats

    @classmethod
    def of(cls, has_it: NDArray[np.bool_], sessions: Integers) -> "Side":
        runs = np.bincount(sessions).astype(float)
        return cls(np.bincount(sessions, has_it.astype(float))[runs > 0].astype(float), runs[runs > 0])

    @property
    def share(self) -> float:
        return float(self.hits.sum() / self.runs.sum())

    @property
    def length(self) -> float:
        return float(self.runs.mean())


def fisher(hits: int, total: int, other_hits: int, other_total: int) -> float:
    """The two-sided p-value of two shares."""
    both = hits + other_hits
    own = np.arange(max(0, both - other_total), min(both, total) + 1)
    # Each table's chance follows from that of the table with one hit fewer.
    steps = (total - own[1:] + 1) * (both - own[1:] + 1) / (own[1:] * (other_total - both + own[1:]))
    logs = np.concatenate(([0.0], np.cumsum(np.log(steps))))
    chances = np.exp(logs - np.max(logs))
    return float(chances[chances <= chances[hits - own[0]] * (1 + 1e-7)].sum() / chances.sum())


def _runs_worth_one(sides: Sequence[Side]) -> float:
    """Rao and Scott's design effect, and at least 1. Where no side varies, each session counts as one run."""
    if_independent = sum(side.runs.sum() * side.share * (1 - side.share) for side in sides)
    if not if_independent:
        return max(side.length for side in sides)
    seen = sum(((side.hits - side.share * side.runs) ** 2).sum() / (1 - 1 / len(side.runs)) for side in sides)
    return max(float(seen / if_independent), 1.0)


def _by_runs(before: Side, after: Side) -> float:
    """A side that never varies shows nothing of how alike its turns are, so its sessions count as one run each."""
    effect, counts = _runs_worth_one((before, after)), list[int]()
    for side in (before, after):
        total = side.runs.sum() / effect
        if side is after and side.share in (0, 1) and before.share * (1 - before.share) < 0.05:
            total = min(total, len(side.runs))
        counts += [round(side.share * round(total)), round(total)]
    return fisher(*counts)


def _by_sessions(before: Side, after: Side) -> float:
    """A tool that each session calls once is seen to go much sooner by sessions than by runs.

    Sessions that are still under way, or that straddle a release, have had less chance to call it, and show nothing.
    """
    had, has = (float((side.hits > 0).mean()) for side in (before, after))
    rarer, commoner = (after, before) if has < had else (before, after)
    if rarer.length < _ALIKE_IN_LENGTH * commoner.length or rarer.share >= commoner.share:
        return 1.0
    return fisher(*(count for side in (before, after) for count in (int((side.hits > 0).sum()), len(side.runs))))


def chance_of(before: Side, after: Side, *, has_whole_sessions: bool) -> float:
    """Each side has at least two sessions."""
    if has_whole_sessions and max(before.length, after.length) > 1:
        return min(2 * min(_by_runs(before, after), _by_sessions(before, after)), 1.0)
    return _by_runs(before, after)


def false_discovery_rates(chances: Sequence[float]) -> list[float]:
    """Benjamini and Hochberg's adjustment: the least rate at which each test would be reported."""
    order = np.argsort(chances)
    scaled = np.asarray(chances)[order] * len(order) / np.arange(1, len(order) + 1)
    rates = np.empty(len(order))
    rates[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return [float(rate) for rate in rates]
