"""Sends spools to Kafka, and trims them only after `acks=all`. A repeat after a crash is absorbed downstream."""

from collections.abc import Sequence
from pathlib import Path
from typing import Final

from backtrail.common.kafka import Outgoing, Sender, topics_of
from backtrail.errors import TopicError
from backtrail.producers.log.spool import Frame, Spool, SpoolReader, adopted, owners
from backtrail.settings import Settings

PARKED: Final = "parked"  # begins the name of a spool that holds only events for one topic, which Kafka refused


def parked_owners(folder: Path) -> list[str]:
    return [owner for owner in owners(folder) if owner.startswith(PARKED)]


class Shipping:
    """Events for a topic that Kafka refuses are moved to a spool of their own, so that they hold up no others."""

    def __init__(self, settings: Settings, sender: Sender) -> None:
        self._folder, self._topics, self._sender = settings.spool_folder, topics_of(settings), sender
        self._max_bytes = 2 * settings.max_spool_mb * 1024**2  # an event that is being moved counts twice
        self._parking: dict[str, Spool] = {}
        self.refusal: TopicError | None = None

    def _send(self, topic: str, frames: Sequence[Frame]) -> None:
        self._sender.require([topic])
        self._sender.send([Outgoing(topic, key, self._sender.framing.framed(topic, value)) for key, value in frames])

    def _park(self, topic: str, frames: Sequence[Frame]) -> None:
        spool = self._parking.setdefault(topic, Spool(self._folder, self._max_bytes, durable=True, prefix=PARKED))
        for frame in frames:
            spool.append(*frame)
        spool.sync()

    def ship(self, owner: str, *, orphaned: bool) -> int:
        reader, sent = SpoolReader(self._folder, owner), 0
        for frames in reader.batches(orphaned):
            named = {
                key: self._topics.events(key.partition(b"/")[0].decode(errors="replace"))
                for key in {f.key for f in frames}
            }
            for topic in set(named.values()):
                own = [frame for frame in frames if named[frame.key] == topic]
                try:
                    self._send(topic, own)
                    sent += len(own)
                except TopicError as error:
                    self.refusal = error
                    if owner.startswith(PARKED):
                        return sent
                    self._park(topic, own)
            reader.commit()
        if orphaned or reader.has_moved_on:
            reader.commit(everything=orphaned)
        return sent

    def ship_orphans(self, *, live_too: bool = False) -> int:
        """Ship the spools of processes that are gone; with `live_too`, also what frozen or busy ones have not yet sent."""
        self.refusal, sent = None, 0
        self._let_go()
        try:
            for owner in owners(self._folder):
                with adopted(self._folder, owner) as orphaned:
                    sent += self.ship(owner, orphaned=orphaned) if orphaned or live_too else 0
        finally:
            self._let_go()
        return sent

    def _let_go(self) -> None:
        while self._parking:
            self._parking.popitem()[1].release()


def ship_orphans(settings: Settings, sender: Sender, *, live_too: bool = False) -> int:
    """Raises TopicError, once all else is sent, if some events were refused."""
    shipping = Shipping(settings, sender)
    sent = shipping.ship_orphans(live_too=live_too)
    if shipping.refusal:
        raise shipping.refusal
    return sent
