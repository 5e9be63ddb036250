"""Finds, from samples, the model call after which a run's failure is settled.

A run that is forked at or before that call sometimes passes, and one that is forked after it hardly ever does. Samples
are noisy, so no half is ever thrown away: each sample shifts the odds of every account, including "there is no such call".
"""

import math
from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate, product
from typing import Final, NamedTuple

_RATES: Final = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95)  # of passing
_HARDLY_EVER: Final = 0.01
_RECOVERS: Final = 0.2  # a model may still put its mistake right
CONFIDENCE: Final = 0.98
_MIN_SAMPLES: Final = 3  # on each side, right beside the call


class Account(NamedTuple):
    """Forks up to the `last` pass at one rate, and later ones at another. With no `last`, all pass alike."""

    last: int | None
    before: float
    after: float

    def rate(self, fork: int) -> float:
        return self.before if self.last is None or fork <= self.last else self.after


class Tally(NamedTuple):
    passed: int = 0
    samples: int = 0

    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%, for the rate of passing."""
        if not self.samples:
            return 0.0, 1.0
        z, rate, n = 1.96, self.passed / self.samples, self.samples
        spread = z * math.sqrt(rate * (1 - rate) / n + z**2 / (4 * n**2))
        low, high = ((rate + z**2 / (2 * n) + sign * spread) / (1 + z**2 / n) for sign in (-1, 1))
        return round(max(low, 0.0), 3), round(min(high, 1.0), 3)


def _entropy(rate: float) -> float:
    return -rate * math.log(rate) - (1 - rate) * math.log(1 - rate)


class Bisection:
    """Forks are numbered from 0, one for each model call. Fork number `calls` is the recording, with nothing live."""

    def __init__(self, calls: int) -> None:
        self.calls = calls
        self.tallies: dict[int, Tally] = {}
        flat = [Account(None, rate, rate) for rate in (_HARDLY_EVER, *_RATES, 1 - _HARDLY_EVER)]
        self._odds = {account: 0.5 / len(flat) for account in flat}
        for last, rate in product(range(calls), _RATES):
            self._odds[Account(last, rate, _HARDLY_EVER)] = 0.5 / calls / len(_RATES)
            if rate >= 0.65:
                self._odds[Account(last, rate, _RECOVERS)] = 0.05 / calls / len(_RATES)

    def add(self, fork: int, passed: bool) -> None:
        tally = self.tallies.get(fork, Tally())
        self.tallies[fork] = Tally(tally.passed + passed, tally.samples + 1)
        odds = {a: p * (a.rate(fork) if passed else 1 - a.rate(fork)) for a, p in self._odds.items()}
        total = sum(odds.values())
        self._odds = {account: p / total for account, p in odds.items()}

    def _by_call(self) -> dict[int | None, float]:
        found: defaultdict[int | None, float] = defaultdict(float)
        for account, p in self._odds.items():
            found[account.last] += p
        return found

    def leader(self) -> tuple[int | None, float]:
        """The likeliest call, or None for "there is none", and the odds of that."""
        return max(self._by_call().items(), key=lambda pair: pair[1])

    def pooled(self, forks: range) -> Tally:
        tallies = [tally for fork, tally in self.tallies.items() if fork in forks]
        return Tally(sum(tally.passed for tally in tallies), sum(tally.samples for tally in tallies))

    def _gain(self, fork: int) -> float:
        """How much a sample there would tell about which call it is."""
        passing: defaultdict[int | None, float] = defaultdict(float)
        for account, p in self._odds.items():
            passing[account.last] += p * account.rate(fork)
        given_the_call = sum(p * _entropy(passing[call] / p) for call, p in self._by_call().items() if p > 1e-12)
        return _entropy(sum(passing.values()) / sum(self._odds.values())) - given_the_call

    def next_fork(self) -> int | None:
        """None once the answer is clear."""
        call, odds = self.leader()
        if odds >= CONFIDENCE:
            beside = () if call is None else (call, call + 1)
            return next((fork for fork in beside if self.tallies.get(fork, Tally()).samples < _MIN_SAMPLES), None)
        by_call = self._by_call()
        running = list(accumulate(by_call[each] for each in range(self.calls)))
        marks = {bisect_left(running, running[-1] * share / 10) for share in range(1, 10)}
        likeliest = max(range(self.calls), key=by_call.__getitem__)
        forks = {0, self.calls, *marks, *(mark + 1 for mark in marks), likeliest, likeliest + 1}
        return max(sorted(forks), key=self._gain)
