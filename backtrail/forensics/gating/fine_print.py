"""Compares what matching ignores, such as credentials and a connection's settings, with a replay on the run's own source.

Like a probe, this can only take a verdict away.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Final

from backtrail.forensics.gating.own_source import OwnSource
from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import OF_THE_PROCESS, Term
from backtrail.schemas.keys import StreamKey

FinePrint = Mapping[str, Mapping[str, Term]]  # as `Observed` has it
_MAX_VALUES: Final = 12  # a part with more than this many is taken to be each run's own data, as a user's token is


def _differences(now: FinePrint, then: FinePrint, *, with_secrets: bool) -> Iterator[tuple[str, str]]:
    """The place and the part. Only calls that both replays made are compared."""
    for place in (place for place in now if place in then):
        for what in sorted(now[place].keys() | then[place].keys()):
            new, old = now[place].get(what), then[place].get(what)
            if new != old and (with_secrets or new is None or old is None or not new.is_secret):
                yield place, what


def _holds(before: Term | None, then: Term | None, after: Term | None) -> bool:
    """Whether a difference from `then` lies in something on which the two replays of the new code agree."""
    if before == after or not (before and after):
        return before == after
    if then is None:
        return True
    first, old, second = (each.pieces.split() for each in (before, then, after))
    if len(first) == len(old) == len(second):
        return any(piece == again != was for piece, was, again in zip(first, old, second, strict=True))
    return bool((Counter(first) & Counter(second)) - Counter(old))


class FinePrints:
    """A run is replayed on its own source only if it has a trait that no run before it has had."""

    def __init__(self, own_source: OwnSource, replay_again: Callable[[StreamKey, Sequence[str]], FinePrint]) -> None:
        self._own_source, self._replay_again = own_source, replay_again
        self._values = defaultdict[tuple[str, str], set[str]](set)  # by the release and the part
        self._traits: dict[StreamKey, frozenset[Hashable]] = {}
        self._seen = set[Hashable]()
        self._examples: dict[StreamKey, tuple[str, FinePrint, Sequence[str]]] = {}

    def _traits_of_a_call(self, release: str, terms: Mapping[str, Term]) -> dict[str, Hashable]:
        """By the part. The empty one stands for which parts the call has."""
        found: dict[str, Hashable] = {"": (release, frozenset(terms))}
        for what, term in terms.items():
            values = self._values[release, what]
            values.update([term.shape] if len(values) < _MAX_VALUES else [])
            found[what] = (release, what, term.shape if term.shape in values else "")
        return found

    def add(self, replayed: Replayed, tools: Sequence[str] = ()) -> None:
        """`tools` were run in that replay, beyond those that the plan names."""
        key, release = replayed.verified.graph.key, replayed.experiment.report.release
        found = replayed.experiment.observed.fine_print
        traits = frozenset(each for terms in found.values() for each in self._traits_of_a_call(release, terms).values())
        self._traits[key] = traits
        if not traits <= self._seen:
            self._seen |= traits
            self._examples[key] = release, found, tools

    def _confirmed(self, key: StreamKey, first: FinePrint, tools: Sequence[str]) -> list[tuple[str, str]]:
        """A signature or a nonce differs in every replay. So the stored source is replayed between two replays of the
        new code, and a piece counts only if those two agree on it."""
        restored = self._own_source.restored(key)
        if restored and restored.with_other_secrets:
            return [(OF_THE_PROCESS, f"a secret that is written in {restored.with_other_secrets[0]}")]
        with_secrets = not (restored and restored.original_hashes)
        then = self._own_source.observed_anew(key, tools) if tools else self._own_source.observed(key)
        if then is None or not any(_differences(first, then.fine_print, with_secrets=with_secrets)):
            return []
        before, then = self._replay_again(key, tools), self._own_source.observed_anew(key, tools)
        after = self._replay_again(key, tools)
        found = _differences(before, then.fine_print if then else {}, with_secrets=with_secrets)
        return [
            (place, what)
            for place, what in found
            if then and place in after and _holds(*(each[place].get(what) for each in (before, then.fine_print, after)))
        ]

    def doubts(self) -> dict[StreamKey, str]:
        at_fault: dict[Hashable, str] = {}
        for key, (release, first, tools) in self._examples.items():
            for place, what in self._confirmed(key, first, tools):
                traits = self._traits_of_a_call(release, first.get(place, {}))
                at_fault.setdefault(traits.get(what, traits[""]), what)
        doubts: dict[StreamKey, str] = {}
        for trait, what in at_fault.items():  # a call's parts come before the process's, and say more
            for key in (key for key, traits in self._traits.items() if trait in traits):
                doubts.setdefault(
                    key, f"{what} is not as in the recorded release; check that, and then pass --trust-tools"
                )
        return doubts
