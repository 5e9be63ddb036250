"""A cache for small pure functions that run for every event."""

from collections.abc import Callable, Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Results(dict[K, V]):
    def __init__(self, function: Callable[[K], V], limit: int) -> None:
        self._function, self._limit = function, limit

    def __missing__(self, key: K) -> V:
        if len(self) >= self._limit:
            self.clear()
        result = self[key] = self._function(key)
        return result


def remembered(limit: int) -> Callable[[Callable[[K], V]], Callable[[K], V]]:
    """As `lru_cache`, for one argument, but it forgets everything when it is full.

    A hit is then one look into a dictionary. Keeping the order of use touches several more places in memory, which
    have left the processor's cache while the agent waited for its model.
    """
    return lambda function: _Results(function, limit).__getitem__
