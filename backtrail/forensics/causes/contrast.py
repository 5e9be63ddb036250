"""Suspects from comparing a run with the good runs that are most like it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from backtrail.evidence.contents import Path, leaves
from backtrail.evidence.words import folded, words_in
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import is_distinctive
from backtrail.forensics.causes.suspects import Suspect, Weight, decision_behind
from backtrail.replay.matching.comparison import difference
from backtrail.schemas.bodies import ModelOutput

MAX_PEERS: Final = 5
_MIN_LIKENESS: Final = 0.3
_NEARLY_AS_LIKE: Final = 0.6  # of the likeness of the best


class Profile(NamedTuple):
    """What is compared of a run. It holds no events, so that many can be kept at once."""

    run_id: str
    words: frozenset[bytes]  # of what the run was asked
    results: Mapping[tuple[str, bytes], Any]  # of the run's reads, by their intent
    effects: Sequence[tuple[str, Any]]  # the name and arguments of each side effect that went through
    release: str
    instructions: frozenset[str]

    @classmethod
    def of(cls, history: History) -> "Profile":
        known, task = history.before(), history.graph.task
        asked = [str(sighting.value) for sighting in known if sighting.cause == "input"]
        reads = [call for call in history.calls if not (call.is_effect or call.failure)]
        asked += [str(value) for call in reads for _, value in leaves(call.meant)]
        heard = {sighting.step for sighting in known if sighting.cause == "input" and sighting.source == "result"}
        return cls(
            run_id=history.run_id,
            words=frozenset(words_in(folded(" ".join(asked)))),
            results={call.intent: call.result for call in reversed(reads) if call.step.number not in heard},
            effects=[(call.name, call.meant) for call in history.calls if call.is_effect and not call.failure],
            release=task.body.release if task else "",
            instructions=frozenset(call.body.system_sha256 for call in history.graph.of(ModelOutput)),
        )


def nearest(own: Profile, good: Sequence[Profile]) -> list[Profile]:
    """The good runs most like `own`, by the words that they share, where a rare word, such as an id, counts for most."""
    counts = Counter(word for profile in (own, *good) for word in profile.words)

    def mass(words: Iterable[bytes]) -> float:
        return sum(math.log((len(good) + 2) / counts[word]) ** 2 for word in words if counts[word] > 1)

    likeness = {p.run_id: mass(own.words & p.words) / (math.sqrt(mass(own.words) * mass(p.words)) or 1) for p in good}
    least = max(_MIN_LIKENESS, _NEARLY_AS_LIKE * max(likeness.values(), default=0))
    return sorted((p for p in good if likeness[p.run_id] >= least), key=lambda p: -likeness[p.run_id])[:MAX_PEERS]


def _other_results(history: History, own: Profile, good: Sequence[Profile]) -> Iterator[Suspect]:
    """A result that differs among the good runs too, as a clock's does, says nothing."""
    for call in (call for call in history.calls if call.intent in own.results and not call.failure):
        theirs = [profile for profile in good if call.intent in profile.results]
        usual = theirs[0].results[call.intent] if theirs else None
        is_steady = all(difference(usual, profile.results[call.intent]) is None for profile in theirs)
        if theirs and is_steady and call.step.end and (found := difference(usual, call.result)):
            reason = f"{call.title} gave the same request another result in good runs, such as {theirs[0].run_id[:12]}: {found.marked()}"
            yield Suspect(history.run_id, call.step.end.id, call.step.number, "data", reason, Weight.CONTRAST)


def _gist(arguments: Any) -> list[tuple[Path, str]]:
    """The arguments without free text such as a summary, which is never the same twice."""
    return sorted(((path, str(value)) for path, value in leaves(arguments) if str(value).count(" ") < 5), key=str)


def _other_effects(history: History, peers: Sequence[Profile]) -> Iterator[Suspect]:
    effects, example = [call for call in history.calls if call.is_effect and not call.failure], peers[0].run_id[:12]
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
        yield decision_behind(history, call, reason, Weight.CONTRAST)
    always = set.intersection(*({name for name, _ in peer.effects} for peer in peers))
    for step in [step for step in history.steps if step.kind == "model"][-1:]:
        for name in sorted(always - {call.name for call in effects}):
            reason = f"Every similar good run, such as {example}, called {name}. This run ended without that."
            yield Suspect(history.run_id, step.start.id, step.number, "model", reason, Weight.UNSUPPORTED)


def contrast(history: History, good: Sequence[Profile]) -> tuple[list[Profile], list[Suspect]]:
    """The good runs that are most like this one, and what the comparison shows."""
    own, task = Profile.of(history), history.graph.task
    peers = nearest(own, good)
    suspects = list(_other_results(history, own, good))
    suspects += _other_effects(history, peers) if peers else ()
    if task and good and all(profile.release != own.release for profile in good):
        has_new_prompt = not any(own.instructions & profile.instructions for profile in good)
        reason = f"No good run had this release{', or its instructions' * has_new_prompt}; see `backtrail diff {good[0].run_id[:12]} {own.run_id[:12]}`."
        suspects.append(
            Suspect(own.run_id, task.id, None, "release", reason, Weight.LIKELY if has_new_prompt else Weight.DOUBTFUL)
        )
    return peers, suspects
