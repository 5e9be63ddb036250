"""Reads a fleet's runs: from the store, the compacted topics and, while a run is open, the log itself."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Final

from backtrail.common.kafka import topics_of
from backtrail.deployment.reader import RunReader
from backtrail.errors import ServiceError
from backtrail.evidence.gathering import Evidence, gather
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.wire.bundle import Bundle
from backtrail.settings import Settings
from backtrail.sinks.store.keyring import Keyring
from backtrail.sinks.store.run_store import RunStore

_CLOCK_SKEW_MS: Final = 5000
_WHOLE_ID_CHARS: Final = 32  # Kafka is searched only for full ids

log = logging.getLogger("backtrail")


class FleetReader(RunReader):
    def __init__(
        self,
        settings: Settings,
        store: RunStore,
        keyring: Keyring,
        *,
        newest: Callable[[], StreamKey | None],
        published: Callable[[str, StreamKey, int | None], Collection[bytes]],
        tail: Callable[[StreamKey], Sequence[bytes]],
        listed: Callable[[str], Sequence[StreamKey]],
    ) -> None:
        """`published` reads a compacted topic, which holds a second copy of every manifest or release.

        `tail` gives a run's events that may not be archived yet, and `listed` the open runs whose ids have a prefix.
        """
        self._tail, self._listed = tail, listed
        super().__init__(settings, store, keyring, newest=newest, is_known=self._has_a_manifest)
        self._topics, self._published = topics_of(settings), published

    def _manifests(self, key: StreamKey, near_ms: int | None = None) -> list[bytes]:
        return [] if key.is_record else list(self._published(self._topics.manifests(key.tenant), key, near_ms))

    def _has_a_manifest(self, key: StreamKey) -> bool:
        return len(key.run_id) >= _WHOLE_ID_CHARS and bool(self._manifests(key))

    def _load(self, key: StreamKey) -> Evidence:
        """A manifest is published after its bundle. So if the topic is ahead of the store, the store is read again."""
        stored = super()._load(key)
        near_ms = max((event.time_us // 1000 - _CLOCK_SKEW_MS for event in stored.events), default=None)
        published = gather(key, [Bundle(key, manifests=self._manifests(key, near_ms))])
        if published.seal and (stored.seal is None or published.seal.rank > stored.seal.rank):
            stored = super()._load(key)
        if stored.erased:  # a slow reader can miss a tombstone, but never the marker
            return stored
        seals = {signed.raw: signed for signed in (*stored.seals, *published.seals)}
        return dataclasses.replace(stored, seals=list(seals.values()), damage=[*stored.damage, *published.damage])

    def document(self, tenant: str, kind: StreamKind, digest: str) -> bytes | None:
        key, stored = StreamKey.of(tenant, kind, digest), super().document(tenant, kind, digest)
        if stored is None and kind is StreamKind.RELEASE and key.is_valid:
            copies = self._published(self._topics.releases(tenant), key, None)
            return next((document for document in copies if sha256(document).hexdigest() == digest), None)
        return stored

    def _not_yet_stored(self, tenant: str, start: str) -> list[StreamKey]:
        with suppress(ServiceError):  # reading an archived run must need no ClickHouse
            if found := [key for key in self._listed(start) if tenant in ("", key.tenant)]:
                return found
        whole = (
            StreamKey(name, start) for name in ([tenant] if tenant else {self._settings.own_tenant, *self.tenants()})
        )
        visible = [key for key in whole if key.is_valid and self.is_visible(key) and len(start) >= _WHOLE_ID_CHARS]
        return [key for key in visible if self._unarchived(key)]

    def _unarchived(self, key: StreamKey) -> Sequence[bytes]:
        try:
            return self._tail(key)
        except ServiceError as error:
            log.warning("only the archived part of an open run can be read: %s", error)
            return []

    def load_so_far(self, key: StreamKey) -> Evidence:
        """The store is read again after the log, since a worker may archive events and move on in between."""
        stored = self._load(key)
        if key.is_record or stored.erased or (stored.seal and stored.seal.seal.state == "sealed"):
            return stored
        recent = gather(key, [Bundle(key, [raw]) for raw in self._unarchived(key)]).events
        stored = self._load(key)
        known = {event.hash for event in stored.events}
        fresh = stored.obey_markers(event for event in recent if event.hash not in known)
        return dataclasses.replace(stored, events=[*stored.events, *fresh], unarchived=len(fresh))
