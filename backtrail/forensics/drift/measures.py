"""Turns one agent's runs into the series that are compared, and says which differences are large enough to matter."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, Literal, NamedTuple

import numpy as np

from backtrail.forensics.drift.chance import Floats, Integers
from backtrail.forensics.scores import NOTE
from backtrail.schemas.bodies import RETURNED
from backtrail.sinks.clickhouse.warehouse import Row

Kind = Literal["share", "mean", "median"]

_MAX_NAMES: Final = 200  # of each measure; the commonest are taken
_LEAST_RATIO: Final = {"cost": 1.25, "latency": 1.5}
_LEAST_SECONDS: Final = 0.25
_LEAST_DEVIATIONS: Final = 0.25


class Series(NamedTuple):
    measure: str
    name: str
    kind: Kind
    values: Floats  # one for each run; NaN where it does not apply

    def figure(self, runs: Integers, weights: Floats) -> float:
        if self.kind == "median":
            return float(np.median(self.values[runs]))
        return float(self.values[runs] @ weights[runs] / weights[runs].sum())

    def matters(self, before: float, after: float) -> bool:
        """Among a million runs any difference is beyond chance."""
        low, high = sorted((before, after))
        if self.kind == "median":
            return high >= low * _LEAST_RATIO[self.measure] and (self.measure == "cost" or high - low >= _LEAST_SECONDS)
        if self.kind == "mean":
            return high - low >= _LEAST_DEVIATIONS * float(np.nanstd(self.values))
        rare_low, rare_high = (low, high) if low + high <= 1 else (1 - high, 1 - low)
        gap = high - low
        return (
            gap >= 0.15 or (gap >= 0.05 and rare_high >= 1.5 * rare_low) or (gap >= 0.005 and rare_high >= 3 * rare_low)
        )


def _marks(names_of_each: Sequence[Sequence[str]]) -> dict[str, Floats]:
    """For each name, 1 for the runs that have it and 0 for the rest."""
    places: defaultdict[str, list[int]] = defaultdict(list)
    for at, names in enumerate(names_of_each):
        for name in names:
            places[name].append(at)
    marks = {}
    for name in sorted(places, key=lambda name: (-len(places[name]), name))[:_MAX_NAMES]:
        marks[name] = np.zeros(len(names_of_each))
        marks[name][places[name]] = 1
    return marks


def _ways_of_ending(run: Row) -> list[str]:
    ways = (run["ending"] != RETURNED and run["ending"], run["state"] != "sealed" and run["state"])
    return [way for way in (*ways, run["verdict"] == "FAIL" and "FAIL") if way]


def _of_scores(runs: Sequence[Row], scores: Mapping[str, Sequence[Row]]) -> Iterator[Series]:
    """Only an evaluator's latest version counts, since another may score the same run otherwise."""
    given: defaultdict[str, list[tuple[int, Row]]] = defaultdict(list)
    for at, run in enumerate(runs):
        for score in scores.get(run["run_id"], ()):
            given[score["score"]].append((at, score))
    for name, _ in Counter({name: len(each) for name, each in given.items() if name != NOTE}).most_common(_MAX_NAMES):
        version = max((score for _, score in given[name]), key=lambda score: score["scored_us"])["its_version"]
        values = np.full(len(runs), np.nan)
        for at, score in given[name]:
            if score["its_version"] == version and score["mean"] is not None and abs(score["mean"]) < 1e100:
                values[at] = score["mean"]
        is_a_share = np.isin(values[~np.isnan(values)], (0, 1)).all()
        yield Series("score", name, "share" if is_a_share else "mean", values)


def series_of(runs: Sequence[Row], scores: Mapping[str, Sequence[Row]]) -> Iterator[Series]:
    """`scores` has each run's, by its id."""
    called = _marks([run["tools_called"] for run in runs])
    yield from (Series("calls", name, "share", marks) for name, marks in called.items())
    has_results = np.array([run["tier"] > 0 for run in runs])  # a refusal is known only by its words
    for measure, column, is_known in (("fails", "tools_failed", True), ("refused", "tools_refused", has_results)):
        for name, marks in _marks([run[column] for run in runs]).items():
            if name in called:
                yield Series(measure, name, "share", np.where((called[name] > 0) & is_known, marks, np.nan))
    for name, marks in _marks(list(map(_ways_of_ending, runs))).items():
        yield Series("endings", name, "share", marks)
    has_a_model = np.array([bool(run["models"]) for run in runs])
    for name, marks in _marks([run["models"] for run in runs]).items():
        yield Series("model", name, "share", np.where(has_a_model, marks, np.nan))
    yield from _of_scores(runs, scores)
    yield Series("cost", "", "median", np.array([run["cost_usd"] or np.nan for run in runs]))
    seconds = np.array([(run["ended_us"] - run["started_us"]) / 1e6 * (run["state"] == "sealed") for run in runs])
    yield Series("latency", "", "median", np.where(seconds > 0, seconds, np.nan))
