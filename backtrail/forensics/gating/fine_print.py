"""Compares what matching ignores, such as credentials and a connection's settings, with a replay on the run's own source.

Every run is compared, since an edit may show in one tenant's runs alone. Like a probe, this can only take a verdict away.
"""

import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Final

from pydantic import TypeAdapter

from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Restored, Term
from backtrail.schemas.keys import StreamKey

FinePrint = dict[str, dict[str, Term]]  # as `Observed` has it
Difference = tuple[str, str, Term | None, Term | None]  # the place, the part, and its terms now and then
_AS_JSON: Final = TypeAdapter(FinePrint)


def _differences(now: FinePrint, then: FinePrint, *, with_secrets: bool) -> Iterator[Difference]:
    """Only calls that both replays made are compared."""
    for place in (place for place in now if place in then):
        for what in sorted(now[place].keys() | then[place].keys()):
            new, old = now[place].get(what), then[place].get(what)
            if new != old and (with_secrets or new is None or old is None or not new.is_secret):
                yield place, what, new, old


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
    """A signature or a nonce differs in every replay. So the stored source is replayed between two replays of the new
    code, and a piece counts only if those two agree on it."""

    def __init__(self) -> None:
        self._first: dict[StreamKey, bytes] = {}  # compressed, since a gate may have many runs
        self._suspected: dict[StreamKey, list[Difference]] = {}
        self._at_fault: dict[StreamKey, str] = {}

    def add(self, replayed: Replayed) -> None:
        """A replay of the new code."""
        key = replayed.verified.graph.key
        self._first[key] = zlib.compress(_AS_JSON.dump_json(replayed.experiment.observed.fine_print))

    def compare(self, own: Replayed, source: Restored) -> None:
        """With the same run on its stored source."""
        key, then = own.verified.graph.key, own.experiment.observed.fine_print
        now = _AS_JSON.validate_json(zlib.decompress(self._first.pop(key)))
        if source.with_other_secrets:
            self._at_fault[key] = f"a secret that is written in {source.with_other_secrets[0]}"
        elif found := list(_differences(now, then, with_secrets=not source.original_hashes)):
            self._suspected[key] = found

    @property
    def suspected(self) -> Collection[StreamKey]:
        return self._suspected.keys()

    def confirm(self, again: Replayed) -> None:
        """With the second replay of the new code. A call's parts come before the process's, and say more."""
        key, after = again.verified.graph.key, again.experiment.observed.fine_print
        for place, what, new, old in self._suspected.get(key, ()):
            if place in after and _holds(new, old, after[place].get(what)):
                self._at_fault.setdefault(key, what)

    def doubts(self) -> dict[StreamKey, str]:
        advice = "is not as in the recorded release; check that, and then pass --trust-tools"
        return {key: f"{what} {advice}" for key, what in self._at_fault.items()}
