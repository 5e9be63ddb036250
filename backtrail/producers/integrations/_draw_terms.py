"""Notes what decides a random draw besides chance: the seed, and a choice's weights and size.

A replay serves the recorded draw whatever these now are. So if they have changed, a gate must not vouch for the run.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from backtrail.producers.hooking.patching import Function
from backtrail.producers.port.gateway import Scope
from backtrail.schemas.keys import short_hash

_MAX_TERMS: Final = 20  # different ones of each kind, in one run
_MAX_WEIGHTS: Final = 1000
_DRAWS: Final = "the sequence of its draws from a seed"
_seed = ""  # the hash of the last one that the process was given


def noting_the_seed(seed: Function) -> Function:
    def captured(*args: Any, **kwargs: Any) -> None:
        global _seed
        seed(*args, **kwargs)
        given = args[0] if args else kwargs.get("a")
        _seed = short_hash(repr(given)) if type(given) in (int, float, str, bytes) else ""

    return captured


def _numbers_in(value: Any) -> Any:
    """Only plain data is read, since reading any other object could run the agent's code."""
    if type(value) in (list, tuple):
        return [item for item in value[:_MAX_WEIGHTS] if type(item) in (int, float)]
    return value if type(value) is int else None


def _compare(scope: Scope, what: str, terms: str) -> None:
    gateway, counts = scope.gateway, scope.gateway.memo.counts
    if counts[what + terms] or counts[what] >= _MAX_TERMS:
        return
    counts.update((what, what + terms))
    if gateway.library_read(scope, what, "", lambda: terms) != terms and gateway.replay:
        gateway.replay.cannot_compare(f"what is drawn with the new {what}")


def note_terms(scope: Scope, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """The user's code is about to call this function of `random`."""
    if _seed:
        _compare(scope, "random.seed", _seed)
    if _seed and (replay := scope.gateway.replay):  # each draw decides the later ones
        scope.gateway.memo.counts[_DRAWS] += 1
        replay.passed_over(_DRAWS, f"{scope.gateway.memo.counts[_DRAWS]:09}", [name, _seed])
    if name in ("random.choices", "random.sample"):
        given = [*args[1:], *(value for key, value in sorted(kwargs.items()) if key != "population")]
        _compare(scope, f"weights or size of {name}", short_hash(repr(list(map(_numbers_in, given)))))
