"""The thread that ships a recording process's spool."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from backtrail.common.kafka import Sender
from backtrail.errors import BacktrailError
from backtrail.producers.log.shipping import Shipping, parked_owners
from backtrail.producers.log.spool import Spool, unsent_bytes
from backtrail.settings import Settings

_INTERVAL_S: Final = 0.25
_RETRY_S: Final = 1.0
_ADOPT_EVERY_S: Final = 10

log = logging.getLogger("backtrail")


class Shipper(threading.Thread):
    """The agent never waits for it: the two share only files."""

    def __init__(self, settings: Settings, spool: Spool, each_pass: Callable[[], object] = lambda: None) -> None:
        super().__init__(name="backtrail-shipper", daemon=True)
        self._settings, self._spool, self._owner = settings, spool, spool.owner
        self._each_pass = each_pass
        self._wake = threading.Event()
        self._passed = threading.Condition()
        self._begun = self._shipped = 0
        self._failing = self._leaving = False
        self._refusal = ""

    def run(self) -> None:
        shipping, adopted_at = None, -float("inf")
        while True:
            self._wake.wait(_RETRY_S if self._failing else _INTERVAL_S)
            self._wake.clear()
            self._begun += 1
            try:
                self._each_pass()
                shipping = shipping or Shipping(self._settings, Sender(self._settings, timeout_s=10))
                if self._leaving:
                    shipping.ship_orphans()
                shipping.ship(self._owner, orphaned=False)
                with self._passed:
                    self._shipped, self._failing = self._begun, False
                    self._passed.notify_all()
                if time.monotonic() - adopted_at > _ADOPT_EVERY_S:
                    adopted_at = time.monotonic()
                    shipping.ship_orphans()
                    self._spool.retire()
                if shipping.refusal and str(shipping.refusal) != self._refusal:
                    self._refusal = str(shipping.refusal)
                    log.warning("some events stay in the spool: %s", self._refusal)
            except (BacktrailError, OSError) as error:
                if not self._failing:
                    log.warning("events stay in the spool for now: %s", error)
                self._failing = True

    def say_what_is_unsent(self) -> None:
        folder = self._settings.spool_folder
        if unsent := sum(unsent_bytes(folder, owner) for owner in (self._owner, *parked_owners(folder))):
            log.warning(
                "%s bytes of events did not reach Kafka. They are in %s; `backtrail ship` sends them",
                f"{unsent:,}",
                folder,
            )

    def flush(self, timeout_s: float, *, leaving: bool = False) -> bool:
        """A process that is `leaving` has let go of its spool, which is shipped and removed like any orphan's."""
        self._leaving |= leaving
        wanted = self._begun + 1  # a pass that is under way may have read the spool before the last event
        self._wake.set()
        with self._passed:
            is_shipped = self._passed.wait_for(lambda: self._shipped >= wanted, timeout_s)
        return is_shipped and not parked_owners(self._settings.spool_folder)
