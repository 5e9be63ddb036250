"""Sends spools to Kafka, and trims them only after `acks=all`. A repeat after a crash is absorbed downstream."""

import logging
import threading
import time
from typing import Final

from backtrail.common.kafka import Outgoing, Sender, topics_of
from backtrail.errors import BacktrailError, TopicError
from backtrail.producers.log.spool import Spool, SpoolReader, adopted, owners
from backtrail.settings import Settings

_INTERVAL_S: Final = 0.25
_RETRY_S: Final = 1.0
_ADOPT_EVERY_S: Final = 10

log = logging.getLogger("backtrail")


def ship_spool(settings: Settings, sender: Sender, owner: str, orphaned: bool) -> int:
    reader, topics, sent = SpoolReader(settings.spool_folder, owner), topics_of(settings), 0
    for frames in reader.batches(orphaned):
        named = {key: topics.events(key.partition(b"/")[0].decode(errors="replace")) for key in {f.key for f in frames}}
        sender.require(named.values())
        sender.send(Outgoing(named[key], key, value) for key, value in frames)
        reader.commit()
        sent += len(frames)
    if orphaned or reader.has_moved_on:
        reader.commit(everything=orphaned)
    return sent


def ship_orphans(settings: Settings, sender: Sender, *, live_too: bool = False) -> int:
    """Ship the spools of processes that are gone; with `live_too`, also what frozen or busy ones have not yet sent."""
    sent, refusal = 0, None
    for owner in owners(settings.spool_folder):
        with adopted(settings.spool_folder, owner) as orphaned:
            try:
                sent += ship_spool(settings, sender, owner, orphaned) if orphaned or live_too else 0
            except TopicError as error:  # one such spool must not hold up the others
                refusal = error
    if refusal:
        raise refusal
    return sent


class Shipper(threading.Thread):
    """The agent never waits for it: the two share only files."""

    def __init__(self, settings: Settings, spool: Spool) -> None:
        super().__init__(name="backtrail-shipper", daemon=True)
        self._settings, self._spool, self._owner = settings, spool, spool.owner
        self._wake = threading.Event()
        self._passed = threading.Condition()
        self._begun = self._shipped = 0
        self._failing = self._leaving = False
        self._refusal = ""

    def run(self) -> None:
        sender, adopted_at = None, -float("inf")
        while True:
            self._wake.wait(_RETRY_S if self._failing else _INTERVAL_S)
            self._wake.clear()
            self._begun += 1
            try:
                sender = sender or Sender(self._settings, timeout_s=10)
                if self._leaving:
                    self._adopt(sender)
                ship_spool(self._settings, sender, self._owner, orphaned=False)
                with self._passed:
                    self._shipped, self._failing = self._begun, False
                    self._passed.notify_all()
                if time.monotonic() - adopted_at > _ADOPT_EVERY_S:
                    adopted_at = time.monotonic()
                    self._adopt(sender)
                    self._spool.retire()
            except (BacktrailError, OSError) as error:
                if not self._failing:
                    log.warning("events stay in the spool for now: %s", error)
                self._failing = True

    def _adopt(self, sender: Sender) -> None:
        try:
            ship_orphans(self._settings, sender)
        except TopicError as error:
            if str(error) != self._refusal:
                log.warning("a spool stays on disk: %s", error)
            self._refusal = str(error)

    def flush(self, timeout_s: float, *, leaving: bool = False) -> bool:
        """A process that is `leaving` has let go of its spool, which is shipped and removed like any orphan's."""
        self._leaving |= leaving
        wanted = self._begun + 1  # a pass that is under way may have read the spool before the last event
        self._wake.set()
        with self._passed:
            return self._passed.wait_for(lambda: self._shipped >= wanted, timeout_s)
