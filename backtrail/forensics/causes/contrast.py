"""Suspects from comparing a run's side effects with those of the good runs that are most like it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from backtrail.evidence.contents import Path, leaves
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import is_distinctive
from backtrail.forensics.causes.stores import is_bookkeeping
from backtrail.forensics.causes.suspects import Suspect, Weight, decision_behind
from backtrail.forensics.causes.usual import Profile, is_a_change
from backtrail.replay.matching.comparison import difference

MAX_PEERS: Final = 5
_MIN_LIKENESS: Final = 0.3
_NEARLY_AS_LIKE: Final = 0.6  # of the likeness of the best


def nearest(own: Profile, good: Sequence[Profile]) -> list[Profile]:
    """The good runs most like `own`, by the words that they share, where a rare word, such as an id, counts for most."""
    counts = Counter(word for profile in (own, *good) for word in profile.words)

    def mass(words: Iterable[bytes]) -> float:
        return sum(math.log((len(good) + 2) / counts[word]) ** 2 for word in words if counts[word] > 1)

    likeness = {p.run_id: mass(own.words & p.words) / (math.sqrt(mass(own.words) * mass(p.words)) or 1) for p in good}
    least = max(_MIN_LIKENESS, _NEARLY_AS_LIKE * max(likeness.values(), default=0))
    return sorted((p for p in good if likeness[p.run_id] >= least), key=lambda p: -likeness[p.run_id])[:MAX_PEERS]


def _is_free_text(text: str) -> bool:
    return text.count(" ") >= (5 if any(map(str.isdigit, text)) else 1)


def _gist(arguments: Any) -> list[tuple[Path, str]]:
    """The arguments without free text such as a summary, which is never the same twice."""
    return sorted(((path, str(value)) for path, value in leaves(arguments) if not _is_free_text(str(value))), key=str)


def other_effects(history: History, peers: Sequence[Profile]) -> Iterator[Suspect]:
    effects, example = (
        [call for call in history.calls if is_a_change(call) and not is_bookkeeping(history, call)],
        peers[0].run_id[:12],
    )
    for call in effects:
        what, own = f"{call.title} at step {call.step.number}", _gist(call.meant)
        theirs = [arguments for peer in peers for name, arguments in peer.effects if name == call.name]
        if any(_gist(arguments) == own for arguments in theirs):
            yield decision_behind(
                history, call, f"Similar good runs made the very same call as {what}.", Weight.CLEARED
            )
            continue
        closest = max(theirs, key=lambda arguments: len({*_gist(arguments)} & {*own}), default=None)
        is_about_the_same = any(is_distinctive(value) for _, value in {*_gist(closest)} & {*own})
        if is_about_the_same and (found := difference(closest, call.meant)):
            reason = f"A similar good run made {what} with another {found.path}: {found.marked()}"
        elif caller := next((peer for peer in peers if any(name == call.name for name, _ in peer.effects)), None):
            reason = f"Similar good runs, such as {caller.run_id[:12]}, called {call.name} too, but never with the arguments of step {call.step.number}."
        else:
            reason = f"This run called {what}. In similar good runs, such as {example}, no such call went through."
        yield decision_behind(history, call, reason, Weight.LIKELY)
