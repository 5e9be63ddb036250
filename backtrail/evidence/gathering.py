"""Everything known about one run, gathered from its bundles: the union of their events, manifests and markers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from backtrail.errors import FormatError
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.manifests import Marker, SignedMarker, SignedSeal, read_marker, read_seal
from backtrail.schemas.wire.bundle import Bundle
from backtrail.schemas.wire.codec import decode, keep_payloads

_MAX_DAMAGE = 100


@dataclass(frozen=True, kw_only=True)
class Marked:
    """What retention has decreed about a stream."""

    key: StreamKey
    markers: Sequence[SignedMarker] = ()
    tier_limit: int | None = None  # of a score whose run keeps no payloads; it counts as a lowering to that tier

    def latest(self, *actions: str) -> Marker | None:
        found = [signed.marker for signed in self.markers if signed.marker.action in actions]
        return max(found, key=lambda marker: marker.time_us, default=None)

    @property
    def erased(self) -> bool:
        return self.latest("erase") is not None

    @property
    def held(self) -> bool:
        marker = self.latest("hold", "unhold")
        return marker is not None and marker.action == "hold"

    @property
    def lowered_to(self) -> int | None:
        tiers = [self.tier_limit, *(s.marker.tier for s in self.markers if s.marker.action == "lower")]
        return min((tier for tier in tiers if tier is not None), default=None)

    def obey_markers(self, events: Iterable[Event[Body]]) -> list[Event[Body]]:
        """What may be kept of `events`."""
        tier = self.lowered_to
        if self.erased:
            return []
        if tier is None:
            return list(events)
        return [decode(keep_payloads(event, lambda ref: ref["tier"] <= tier)) for event in events]


@dataclass(frozen=True, kw_only=True)
class StreamStatus(Marked):
    """What a store can say of a stream without reading its events."""

    is_absent: bool


@dataclass(frozen=True, kw_only=True)
class Evidence(Marked):
    events: Sequence[Event[Body]] = ()
    seals: Sequence[SignedSeal] = ()
    documents: Mapping[str, bytes] = field(default_factory=dict)  # by SHA-256
    damage: Sequence[Finding] = ()
    objects: int = 0  # in which the store holds it
    unread: int = 0  # events left in the store because the reader had no room for them
    unarchived: int = 0  # of `events`, those that were read from the log, and that no worker has yet signed for

    @property
    def seal(self) -> SignedSeal | None:
        return max(self.seals, key=lambda signed: signed.rank, default=None)

    def bundle(self) -> Bundle:
        return Bundle(
            key=self.key,
            events=stored_order(self.events),
            manifests=[signed.raw for signed in self.seals],
            markers=[signed.raw for signed in self.markers],
            documents=list(self.documents.values()),
        )


def stored_order(events: Iterable[Event[Body]]) -> list[bytes]:
    return [event.raw for event in sorted(events, key=lambda event: (event.writer, event.seq, event.raw))]


def gather(key: StreamKey, bundles: Iterable[Bundle], damage: Iterable[Finding] = ()) -> Evidence:
    """Decode and unite bundles. What does not decode becomes a finding, and the rest is kept."""
    events: dict[bytes, Event[Body]] = {}
    seals: dict[bytes, SignedSeal] = {}
    markers: dict[bytes, SignedMarker] = {}
    documents: dict[str, bytes] = {}
    found = list(damage)
    for bundle in bundles:
        _read_events(key, bundle, events, found)
        documents.update((sha256(document).hexdigest(), document) for document in bundle.documents)
        for raw, is_seal in [(raw, True) for raw in bundle.manifests] + [(raw, False) for raw in bundle.markers]:
            try:
                if not is_seal:
                    markers[raw] = read_marker(raw, key)
                elif raw not in seals:
                    seals[raw] = read_seal(raw, key)
            except FormatError as error:
                found.append(Finding(Code.SIGNATURE_INVALID, f"a manifest or marker is unreadable: {error}"))
                break
    marked = Marked(key=key, markers=list(markers.values()))
    return Evidence(
        key=key,
        markers=marked.markers,
        events=marked.obey_markers(events.values()),
        seals=[] if marked.erased else list(seals.values()),
        documents=documents,
        damage=found,
    )


def _read_events(key: StreamKey, bundle: Bundle, events: dict[bytes, Event[Body]], found: list[Finding]) -> None:
    last = ("", 0)
    for position, raw in enumerate(bundle.events):
        if len(found) >= _MAX_DAMAGE:
            return
        try:
            event = events.get(raw) or decode(raw)
        except FormatError as error:
            found.append(Finding(Code.HASH_MISMATCH, f"entry {position} of a bundle: {error}", about=str(position)))
            continue
        if event.key != key:
            found.append(Finding(Code.FOREIGN_EVENT, f"event {event.id} belongs to another run", at=event))
            continue
        if (event.writer, event.seq) < last:
            found.append(Finding(Code.CHAIN_REORDERED, f"event {event.id} is stored out of order", at=event))
        last = (event.writer, event.seq)
        events[raw] = event
