"""Holds a judge to its cap in dollars a day."""

import threading
import time
from collections.abc import Callable
from typing import Final

_DAY_S: Final = 24 * 3600
_RECOUNT_S: Final = 30


class Budget:
    """A call's likely cost is set aside before it is made, so that calls in flight cannot pass the cap together.

    `stored_since` gives what the stored scores have cost since a time. That is how other processes' spending counts.
    """

    def __init__(
        self, cap_usd: float, stored_since: Callable[[float], float], clock: Callable[[], float] = time.time
    ) -> None:
        self._cap_usd, self._stored_since, self._clock = cap_usd, stored_since, clock
        self._lock = threading.Lock()
        self._day_s = self._counted_s = -1.0
        self._own_usd = self._others_usd = self._reserved_usd = 0.0

    def _recount(self) -> None:
        now_s = self._clock()
        if (day_s := now_s - now_s % _DAY_S) != self._day_s:
            self._day_s, self._counted_s, self._own_usd, self._others_usd = day_s, -_RECOUNT_S, 0.0, 0.0
        if now_s - self._counted_s >= _RECOUNT_S:
            self._others_usd = max(self._others_usd, self._stored_since(day_s) - self._own_usd)
            self._counted_s = now_s

    def reserve(self, usd: float) -> bool:
        with self._lock:
            self._recount()
            fits = self._others_usd + self._own_usd + self._reserved_usd + usd <= self._cap_usd
            self._reserved_usd += usd if fits else 0
            return fits

    def settle(self, reserved_usd: float, paid_usd: float) -> None:
        with self._lock:
            self._reserved_usd -= reserved_usd
            self._own_usd += paid_usd
