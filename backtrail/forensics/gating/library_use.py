"""Compares what the code asks of libraries with what the run's own source asks. Like a probe, it only takes a verdict away."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Final, NamedTuple

from pydantic import TypeAdapter

from backtrail.replay.host.cohorts import Replayed
from backtrail.replay.plan import Restored, Use
from backtrail.schemas.keys import StreamKey

Uses = dict[str, Use]  # as `Observed` has them
_AS_JSON: Final = TypeAdapter(Uses)


class _Difference(NamedTuple):
    """In the use of one function or attribute."""

    title: str
    library: str
    site: str
    added: frozenset[str]
    dropped: frozenset[str]
    is_whole: bool  # only one side uses it at all


def _facts(use: Use | None, *, with_data: bool = True) -> frozenset[str]:
    return frozenset(f"{use.of_form} {use.of_data if with_data else ''}".split() if use else ())


def _differences(now: Uses, then: Uses, *, with_data: bool) -> Iterator[_Difference]:
    for title, use in (then | now).items():
        new, old = (_facts(side.get(title), with_data=with_data) for side in (now, then))
        added, dropped = new - old, frozenset() if use.may_be_left_out else old - new
        yield _Difference(title, use.library, use.site, added, dropped, is_whole=not (new and old))


def _in_words(found: list[_Difference]) -> str:
    """A use that is new or gone also moves the next one, so it is named first."""
    named = [each for each in found if each.is_whole] or found
    first = next((each for each in named if each.added), named[0])
    if not first.is_whole:
        what = f"its use of {first.title} is not as in the recorded release"
    else:
        what = f"it {'now uses' if first.added else 'no longer uses'} {first.title}"
    flags = " ".join(f"--trust-library {name}" for name in sorted({each.library for each in named}))
    return (
        f"{what} (see {first.site}), and a replay does not show all that this does; check that, and then pass {flags}"
    )


class LibraryUses:
    """A drawn id or a race makes replays differ. So a fact counts only if two replays of one side have it, and neither
    of the other's does."""

    def __init__(self) -> None:
        self._first: dict[StreamKey, bytes] = {}  # compressed, since a gate may have many runs
        self._went_live = set[StreamKey]()
        self._suspected: dict[StreamKey, list[_Difference]] = {}
        self._untraced: dict[StreamKey, str] = {}

    def add(self, replayed: Replayed) -> None:
        """A replay of the new code."""
        key, observed = replayed.verified.graph.key, replayed.experiment.observed
        self._first[key] = zlib.compress(_AS_JSON.dump_json(observed.library_uses))
        self._went_live.update([key] if observed.live_called else [])
        if observed.untraced_files:
            self._untraced[key] = observed.untraced_files[0]

    def compare(self, own: Replayed, source: Restored) -> None:
        """With the same run on its stored source. Its data differs where it lacks a secret, or a live call's answer."""
        key, then = own.verified.graph.key, own.experiment.observed
        now = _AS_JSON.validate_json(zlib.decompress(self._first.pop(key)))
        if then.ending and not (then.stopped or then.missing or then.blocked):
            with_data = not (source.original_hashes or key in self._went_live)
            self._keep(key, _differences(now, then.library_uses, with_data=with_data))

    @property
    def suspected(self) -> Collection[StreamKey]:
        return self._suspected.keys()

    def _keep(self, key: StreamKey, found: Iterable[_Difference]) -> None:
        if left := [each for each in found if each.added or each.dropped]:
            self._suspected[key] = left
        else:
            self._suspected.pop(key, None)

    def confirm(self, again: Replayed, *, is_of_the_new_code: bool) -> None:
        """A second replay that stopped, as at what was a live call, bears out only what came before."""
        key, observed = again.verified.graph.key, again.experiment.observed
        left = []
        for each in self._suspected.get(key, ()):
            facts = _facts(observed.library_uses.get(each.title))
            if is_of_the_new_code:
                dropped = frozenset() if observed.stopped else each.dropped - facts
                left.append(each._replace(added=each.added & facts, dropped=dropped))
            else:
                left.append(each._replace(added=each.added - facts, dropped=each.dropped & facts))
        self._keep(key, left)

    def doubts(self) -> dict[StreamKey, str]:
        untraced = (
            "{} is nested too deeply for its use of libraries to be compared; check it, and then pass --trust-tools"
        )
        return {key: untraced.format(name) for key, name in self._untraced.items()} | {
            key: _in_words(found) for key, found in self._suspected.items()
        }
