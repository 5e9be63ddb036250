"""Says whether a replay asked for its side effects in the order in which the original made them.

Side effects that were under way together in the original may come in any order. One that had ended before another
began must still come first.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from backtrail.evidence.steps import Step


class Span(NamedTuple):
    """When a side effect was made, by any count that only grows, and in which thread or task."""

    lane: str
    began: float
    ended: float


def span_of(step: Step) -> Span:
    """A call that never ended was under way until the end of the run."""
    return Span(step.start.lane, step.began_at, step.end.seq if step.end else math.inf)


class Repeated(NamedTuple):
    """A side effect that both the original and the replay made."""

    title: str
    recorded: Span
    replayed: Span
    # Whether a replay holds its answer back until its turn. Otherwise only its own lane keeps it in order.
    waits_its_turn: bool = True


class Disorder(NamedTuple):
    earlier: str  # the title of the side effect that came first in the original
    later: str
    is_certain: bool  # else the two only overlap now, and may have been free to do so in the original too


def _reversals(effects: Sequence[Repeated]) -> Iterator[Disorder]:
    by_ending, position = sorted(effects, key=lambda effect: effect.recorded.ended), 0
    last: Repeated | None = None  # of the side effects that had ended by now, the one that the replay began last
    for later in sorted(effects, key=lambda effect: effect.recorded.began):
        while by_ending[position].recorded.ended < later.recorded.began:
            if last is None or by_ending[position].replayed.began > last.replayed.began:
                last = by_ending[position]
            position += 1
        if last and last.replayed.began > later.replayed.ended:
            yield Disorder(last.title, later.title, is_certain=True)


def _new_overlaps(effects: Sequence[Repeated]) -> Iterator[Disorder]:
    """Two threads that happened to follow each other may overlap in a replay, so that counts only if the lanes changed."""
    under_way: list[Repeated] = []
    for effect in sorted(effects, key=lambda effect: effect.replayed.began):
        under_way = [other for other in under_way if other.replayed.ended > effect.replayed.began]
        for other in under_way:
            earlier, later = sorted((other, effect), key=lambda each: each.recorded.began)
            has_moved = any(each.recorded.lane != each.replayed.lane for each in (earlier, later))
            if earlier.recorded.ended < later.recorded.began and has_moved:
                yield Disorder(earlier.title, later.title, is_certain=earlier.recorded.lane == later.recorded.lane)
        under_way.append(effect)


def _reversals_with_the_root(
    effects: Sequence[Repeated], by_lane: Mapping[str, Sequence[Repeated]]
) -> Iterator[Disorder]:
    """The run's own thread mostly waits for the work that it starts, but a background thread may overtake it by chance."""
    root = by_lane.get("", ())
    groups = [[effect for effect in effects if effect.waits_its_turn or not effect.recorded.lane]]
    groups += [[*root, *own] for lane, own in by_lane.items() if lane and not all(each.waits_its_turn for each in own)]
    return (found._replace(is_certain=False) for group in groups for found in _reversals(group))


def _disorders(effects: Sequence[Repeated]) -> Iterator[Disorder]:
    """Those that are certain come first."""
    in_turn = [effect for effect in effects if effect.waits_its_turn]
    by_lane: defaultdict[str, list[Repeated]] = defaultdict(list)
    for effect in effects:
        by_lane[effect.recorded.lane].append(effect)
    for group in (in_turn, *by_lane.values()):
        yield from _reversals(group)
    yield from sorted(_new_overlaps(in_turn), key=lambda found: not found.is_certain)
    yield from _reversals_with_the_root(effects, by_lane)


def first_disorder(effects: Sequence[Repeated]) -> Disorder | None:
    return next(_disorders(effects), None)
