"""The only code that knows how streams lie in a blob store.

    <tenant>/run/<run id>/<events>-<bytes>-<sha256>.bundle
    <tenant>/run/<run id>/first.bundle
    <tenant>/run/<run id>/marker-<sha256>.bundle
    <tenant>/<kind of record>/<subject>[/<suffix>]/...

A stream is the union of the objects in its folder, and each object is named by its content. So writers need no lock,
and writing the same thing twice changes nothing.

`first.bundle` is the exception. It lets a worker store a whole run without first listing its folder, because the
write is refused if the name is taken. Whoever else writes to a run's folder first takes that name with an empty object,
and erasing or lowering the run empties the object instead of deleting it. So the write succeeds only for a run of which
nothing was ever stored, and that has no marker.
"""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import filterfalse, groupby
from typing import Final, TypeVar

from backtrail.errors import FormatError, ServiceError
from backtrail.evidence.gathering import Evidence, Marked, StreamStatus, gather
from backtrail.schemas.bodies import Body, Document, Task
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import KEEPING, StreamKey, StreamKind, is_name, is_sha256
from backtrail.schemas.manifests import SignedMarker
from backtrail.schemas.wire.bundle import MAX_BUNDLE_BYTES, Bundle, pack, unpack
from backtrail.schemas.wire.payloads import Absent, PayloadReader
from backtrail.sinks.store.blobs import FIRST, PARALLEL_REQUESTS, BlobStore
from backtrail.sinks.store.encryption import decrypt, encrypt, is_under_the_present_key
from backtrail.sinks.store.keyring import Keyring

_SIZES: Final = re.compile(r"/(\d+)-(\d+)-[0-9a-f]{32}\.bundle$")
_DELETING: Final = ("lower", "erase")
_MAX_RELISTINGS: Final = 3
_SMALL_BYTES: Final = 4 * 1024**2  # of events; a larger object is not merged
_SMALL_EVENTS: Final = 5000
_LISTED_AHEAD: Final = 128
_MAX_TIERS_KEPT: Final = 10_000

T = TypeVar("T")
R = TypeVar("R")
Fits = Callable[[int, int], bool]  # whether the caller has room for so many events, of so many bytes


def _overlapped(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """One request after another would hold a worker to the store's latency. The first failure cancels the rest."""
    if len(items) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(request, items))


def folder_of(key: StreamKey) -> str:
    return "/".join((key.tenant, key.kind, *key.names, ""))


def _key_of(name: str) -> StreamKey | None:
    """None for an object that is not ours."""
    parts = name.split("/")
    if len(parts) < 4 or parts[1] not in KEEPING:
        return None
    key = StreamKey.of(parts[0], StreamKind(parts[1]), *parts[2:-1])
    return key if key.is_valid else None


def _is_marker(name: str) -> bool:
    return name.rpartition("/")[2].startswith("marker-")


def _size_of(names: Sequence[str]) -> tuple[int, int]:
    """In events and in bytes. `first.bundle` is always small, and is not counted."""
    sizes = [(int(match[1]), int(match[2])) for name in names if (match := _SIZES.search(name))]
    return sum(count for count, _ in sizes), sum(size for _, size in sizes)


def _small_groups(names: Sequence[str]) -> Iterator[list[str]]:
    group: list[str] = []
    room = 2 * _SMALL_BYTES
    for name in names:
        if (match := _SIZES.search(name)) and int(match[1]) < _SMALL_EVENTS and int(match[2]) < _SMALL_BYTES:
            group.append(name)
            if (room := room - int(match[2])) < 0:
                yield group
                group, room = [], 2 * _SMALL_BYTES
    if len(group) > 1:
        yield group


def _content_hash(packed: bytes) -> str:
    return sha256(packed).hexdigest()[:32]


class RunStore:
    """Every method raises ServiceError if the blob store cannot be reached, and may then be called again."""

    def __init__(self, blobs: BlobStore, keyring: Keyring) -> None:
        self._blobs, self._keyring = blobs, keyring
        self._may_delete = True
        self._refuses_taken_names: bool | None = None  # not known until a name has been claimed
        self._tiers: dict[StreamKey, int] = {}  # at which runs were recorded, which never changes

    def tenants(self) -> list[str]:
        return list(filter(is_name, self._blobs.folders("")))

    def keys(self, tenant: str, kind: StreamKind | None = None, subject: str = "") -> Iterator[StreamKey]:
        """A tenant's streams: all, those of one kind, or those of one kind about one subject."""
        folder = "/".join(filter(None, (tenant, kind, subject))) + "/"
        return (key for key, _ in groupby(self._blobs.objects(folder), _key_of) if key)

    def keys_starting_with(self, tenant: str, kind: StreamKind, start: str) -> Iterator[StreamKey]:
        """The runs or documents whose ids begin so."""
        return (StreamKey.of(tenant, kind, name) for name in self._blobs.folders(f"{tenant}/{kind}/{start}"))

    def holds(self, key: StreamKey) -> bool:
        return key.is_valid and bool(self._names(key))

    def holds_content(self, key: StreamKey) -> bool:
        """Whether anything of a stream but its markers is stored, even where a marker hides it from readers."""
        return not all(map(_is_marker, self._names(key)))

    def version_of(self, key: StreamKey) -> Sequence[str]:
        """A value that changes whenever evidence or a marker is added to a stream, or taken from it."""
        return self._names(key)

    def status(self, keys: Sequence[StreamKey]) -> list[StreamStatus]:
        """In the order of `keys`. Reads markers, and no events."""
        return [
            StreamStatus(key=key, markers=self._markers(key, names), is_absent=not names)
            for key, names in self._listings(keys)
        ]

    def load(self, key: StreamKey) -> Evidence:
        """All that is stored of a stream, less what its markers forbid. Damage is reported in the result, not raised."""
        return self._load(key, self._names(key), fits=None)

    def load_each(self, keys: Sequence[StreamKey], fits: Fits) -> Iterator[Evidence]:
        """In order, one at a time. Of a stream that does not fit, only the markers are read; `unread` counts the rest."""
        return (self._load(key, names, fits) for key, names in self._listings(keys))

    def beginnings(self, keys: Sequence[StreamKey], fits: Fits, count: int) -> Iterator[Evidence]:
        """As `load_each`, but with no seal, and only the first `count` events of each object."""
        for key, names in self._listings(keys):
            yield self._read(key, names, count)[0] if fits(*_size_of(names)) else Evidence(key=key)

    def document(self, tenant: str, kind: StreamKind, digest: str) -> bytes | None:
        """A release or an environment, if it is there and has the hash that names it."""
        if not is_sha256(digest):
            return None
        events = self.load(StreamKey.of(tenant, kind, digest)).events
        reader = PayloadReader({event.id: event for event in events})
        found = (reader.get(event, "document") for event in events if isinstance(event.body, Document))
        return next((data for data in found if data is not None and sha256(data).hexdigest() == digest), None)

    def holds_damaged(self, tenant: str, kind: StreamKind, digest: str) -> bool:
        """Whether something else stands in the place of a document that `document` does not give."""
        if not is_sha256(digest):
            return False
        stored = self.load(StreamKey.of(tenant, kind, digest))
        reader = PayloadReader({event.id: event for event in stored.events})
        found = (reader.read(event, "document") for event in stored.events if isinstance(event.body, Document))
        return bool(stored.damage) or any(
            data.reason == "mismatch" if isinstance(data, Absent) else sha256(data).hexdigest() != digest
            for data in found
        )

    def append(self, bundles: Sequence[Bundle]) -> None:
        """Add evidence, and replace none. A marker must come in a bundle of its own."""
        marked = [bundle.key for bundle in bundles if bundle.markers and not bundle.key.is_record]
        self.claim([key for key, names in self._listings(marked) if folder_of(key) + FIRST not in names])
        _overlapped(lambda item: self._blobs.put(*item), [self._object_of(bundle) for bundle in bundles])

    def claim(self, keys: Sequence[StreamKey]) -> None:
        """From now on `append_first` refuses these runs. The caller has just seen that it has stored none of them."""
        names = [folder_of(key) + FIRST for key in keys]
        _overlapped(lambda name: self._blobs.put_new(name, b""), names)
        if names and self._refuses_taken_names is None:
            self._refuses_taken_names = self._blobs.put_new(names[0], b"") is False

    @property
    def can_append_first(self) -> bool:
        """Only once this store has been seen to refuse a name that was taken."""
        return bool(self._refuses_taken_names)

    def append_first(self, bundles: Sequence[Bundle]) -> list[bool]:
        """Store each small run with one request, unless it has been stored, claimed or marked. Says which were stored."""
        objects = [(folder_of(bundle.key) + FIRST, self._object_of(bundle)[1]) for bundle in bundles]
        return _overlapped(lambda item: bool(self._blobs.put_new(*item)), objects)

    def _remove(self, name: str) -> None:
        if name.endswith(FIRST):
            self._blobs.put(name, b"")
        else:
            self._blobs.delete(name)

    def merge(self, key: StreamKey) -> None:
        """Put a stream's small objects together. It never raises ServiceError, since nothing depends on it.

        Each new object is written before the ones that it holds are removed, so others may read or merge meanwhile.
        """
        try:
            names = self._names(key) if self._may_delete else []
            for group in _small_groups(names):
                stored, all_were_there = self._read(key, group)
                if all_were_there and not stored.damage:
                    bundle = stored.bundle()
                    name, data = self._object_of(dataclasses.replace(bundle, manifests=sorted(bundle.manifests)))
                    self._blobs.put(name, data)
                    self._may_delete = False  # until it has worked: where deleting is not allowed, merging only adds
                    _overlapped(self._blobs.delete, [old for old in group if old != name])
                    self._may_delete = True
            self._obey_new_markers(key, names)
        except ServiceError as error:
            logging.getLogger("backtrail").warning("the objects of %s were not merged: %s", key, error)

    def reencrypt(self, key: StreamKey) -> int:
        """Write a stream's objects again, under its tenant's present key. Returns how many needed it."""
        names, folder, count = self._names(key), folder_of(key), 0
        for name in names:
            data = self._blobs.get(name, MAX_BUNDLE_BYTES + 1024**2)
            if data and not is_under_the_present_key(self._keyring, key, data):
                self._blobs.put(name, encrypt(self._keyring, key, folder, decrypt(self._keyring, key, folder, data)))
                count += 1
        self._obey_new_markers(key, names if count else ())
        return count

    def _obey_new_markers(self, key: StreamKey, names: Sequence[str]) -> None:
        """A run may have been erased or lowered while its objects were being written again."""
        marked = Marked(
            key=key, markers=self._markers(key, [n for n in self._names(key) if n not in names]) if names else ()
        )
        if marked.erased:
            self.erase(key)
        elif marked.lowered_to is not None:
            self.rewrite(key, marked.obey_markers)

    def rewrite(self, key: StreamKey, change: Callable[[Sequence[Event[Body]]], Sequence[Event[Body]]]) -> bool:
        """Replace a stream's events by what `change` makes of them, and say whether any changed.

        The new evidence is written before the old is removed. What is damaged stays as it is, to show the damage.
        """
        changed = False
        for name in filterfalse(_is_marker, self._names(key)):
            stored = self._read(key, [name])[0]
            replacement = dataclasses.replace(stored, events=change(stored.events)).bundle()
            if not stored.damage and replacement != stored.bundle():
                self.append([replacement])
                self._remove(name)
                changed = True
        return changed

    def apply_tier_limit(self, key: StreamKey) -> bool:
        """Remove the comment of a score that was stored before its run, if that run turned out to keep no payloads.

        Says whether there was one. Readers never see such a comment. A legal hold on the run keeps it in the store.
        """
        run = key.owning_run
        if run is None or (limit := self._tier_limit(key)) is None or self.status([run])[0].held:
            return False
        return self.rewrite(key, Marked(key=key, tier_limit=limit).obey_markers)

    def _tier_limit(self, key: StreamKey, names_of_run: Sequence[str] | None = None) -> int | None:
        """0 for a score of a run that was recorded at tier 0, and otherwise None. Whoever scores a run may not know its tier."""
        if key.kind is not StreamKind.SCORE or (run := key.owning_run) is None:
            return None
        if (tier := self._tiers.get(run)) is None:
            names = list(filterfalse(_is_marker, self._names(run) if names_of_run is None else names_of_run))
            # The task is nearly always an object's first event, so the whole objects are read only if it is not.
            events = (e for count in (1, None) for name in names for e in self._read(run, [name], count)[0].events)
            tier = next((event.body.tier for event in events if isinstance(event.body, Task)), None)
            if tier is not None:
                if len(self._tiers) >= _MAX_TIERS_KEPT:
                    self._tiers = {}
                self._tiers[run] = tier
        return 0 if tier == 0 else None

    def erase(self, key: StreamKey) -> bool:
        """Remove everything of a stream but its markers, and say whether there was anything."""
        names = list(filterfalse(_is_marker, self._names(key)))
        for name in names:
            self._remove(name)
        return bool(names)

    def _names(self, key: StreamKey) -> list[str]:
        return list(self._blobs.objects(folder_of(key)))

    def _listings(self, keys: Sequence[StreamKey]) -> Iterator[tuple[StreamKey, list[str]]]:
        for start in range(0, len(keys), _LISTED_AHEAD):
            chunk = keys[start : start + _LISTED_AHEAD]
            yield from zip(chunk, _overlapped(self._names, chunk), strict=True)

    def _object_of(self, bundle: Bundle) -> tuple[str, bytes]:
        packed, folder = pack(bundle), folder_of(bundle.key)
        label = "marker" if bundle.markers else f"{len(bundle.events)}-{sum(map(len, bundle.events))}"
        return f"{folder}{label}-{_content_hash(packed)}.bundle", encrypt(self._keyring, bundle.key, folder, packed)

    def _markers(self, key: StreamKey, names: Sequence[str]) -> Sequence[SignedMarker]:
        return self._read(key, list(filter(_is_marker, names)))[0].markers

    def _load(self, key: StreamKey, names: Sequence[str], fits: Fits | None) -> Evidence:
        evidence = self._load_own(key, names, fits)
        if run := key.owning_run:  # a score may come, or be read again from the log, after its run was erased
            names_of_run = self._names(run)
            inherited = [signed for signed in self._markers(run, names_of_run) if signed.marker.action in _DELETING]
            limit = self._tier_limit(key, names_of_run)
            evidence = dataclasses.replace(evidence, markers=[*evidence.markers, *inherited], tier_limit=limit)
            evidence = dataclasses.replace(evidence, events=evidence.obey_markers(evidence.events))
        return evidence

    def _load_own(self, key: StreamKey, names: Sequence[str], fits: Fits | None) -> Evidence:
        for _ in range(_MAX_RELISTINGS):
            events, size = _size_of(names)
            if fits and not fits(events, size):
                return Evidence(key=key, markers=self._markers(key, names), unread=events)
            evidence, all_were_there = self._read(key, names)
            if all_were_there:
                break
            names = self._names(key)  # retention replaced an object between the listing and the read
        return evidence

    def _read(self, key: StreamKey, names: Sequence[str], count: int | None = None) -> tuple[Evidence, bool]:
        """The evidence in these objects, and whether they were all still there."""
        bundles, damage, all_were_there = [], [], True
        for name in names:
            data, short = self._blobs.get(name, MAX_BUNDLE_BYTES + 1024**2), name.rpartition("/")[2]
            if data is None or (short == FIRST and not data):
                all_were_there = False
                continue
            try:
                packed = decrypt(self._keyring, key, folder_of(key), data)
                bundles.append(unpack(packed))
                if short != FIRST and not short.endswith(f"-{_content_hash(packed)}.bundle"):
                    raise FormatError("its content does not match its name")
            except FormatError as error:
                damage.append(Finding(Code.HASH_MISMATCH, f"object {short}: {error}", about=short, artifact="bundle"))
        if count is not None:
            bundles = [Bundle(each.key, each.events[:count], markers=each.markers) for each in bundles]
        return dataclasses.replace(gather(key, bundles, damage), objects=len(names)), all_were_there
