"""Says whether one release is doing worse than another, or whether chance could explain the difference."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple

Figures = Mapping[str, Any]

_SURE_AT: Final = 2.0  # standard errors: chance alone goes this far about one time in twenty
_MIN_RUNS: Final = 5  # on each side
_MIN_CHANGE: Final = 0.1  # of a cost or a duration; among many runs, any difference at all is beyond chance


class Sample(NamedTuple):
    runs: int
    mean: float | None
    variance: float | None = None
    hits: int | None = None  # if it is a share: the runs that it counts


class Change(NamedTuple):
    measure: Literal["failed", "violation", "cost", "duration", "score"]
    name: str  # of a score
    before: Sample
    after: Sample

    @property
    def direction(self) -> Literal["higher", "lower", "no clear change", "too few runs"]:
        before, after = self.before, self.after
        if min(before.runs, after.runs) < _MIN_RUNS or before.mean is None or after.mean is None:
            return "too few runs"
        if before.hits is not None and after.hits is not None:
            pooled = (before.hits + after.hits) / (before.runs + after.runs)
            error = math.sqrt(pooled * (1 - pooled) * (1 / before.runs + 1 / after.runs))
        elif before.variance is None or after.variance is None:  # it overflowed, so chance cannot be ruled out
            return "no clear change"
        else:
            error = math.sqrt(max(before.variance, 0) / before.runs + max(after.variance, 0) / after.runs)
        least = _MIN_CHANGE * before.mean if self.measure in ("cost", "duration") else 0
        if abs(after.mean - before.mean) <= max(_SURE_AT * error, least):
            return "no clear change"
        return "higher" if after.mean > before.mean else "lower"

    @property
    def verdict(self) -> str:
        """Only its owner knows whether a score is better high or low."""
        words = {} if self.measure == "score" else {"higher": "worse", "lower": "better"}
        return words.get(self.direction, self.direction)


def _share(hits: int, runs: int) -> Sample:
    return Sample(runs, hits / runs if runs else None, hits=hits)


def changes_between(before: Figures, after: Figures, scores: Sequence[Sequence[Figures]]) -> Iterator[Change]:
    """Each side is as `Overview.total` gives it, and `scores` holds each side's `Overview.scores`."""
    sides = (before, after)
    yield Change("failed", "", *(_share(side["failed"], side["runs"]) for side in sides))
    yield Change("violation", "", *(_share(side["violated"], side["runs"]) for side in sides))
    yield Change("cost", "", *(Sample(s["priced"], s["mean_dollars"], s["dollars_variance"]) for s in sides))
    yield Change("duration", "", *(Sample(s["timed"], s["mean_s"], s["s_variance"]) for s in sides))
    named = [{row["name"]: Sample(row["runs"], row["mean"], row["variance"]) for row in side} for side in scores]
    for name in sorted({name for side in named for name in side}):
        yield Change("score", name, *(side.get(name, Sample(0, None)) for side in named))
