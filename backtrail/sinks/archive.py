"""Runs in a blob store. A run is the union of the objects under its prefix, and each object is named by its content.

    <tenant>/run/<run id>/<events>-<bytes>-<sha256>.bundle
    <tenant>/run/<run id>/marker-<sha256>.bundle

An encrypted object is "BTSEALED", a version byte, a 4-byte key id, a 12-byte nonce, and the bundle under AES-256-GCM
with the prefix as associated data.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import groupby
from typing import Final, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from backtrail.errors import FormatError, InputError
from backtrail.schemas.bodies import Document
from backtrail.schemas.bundle import MAX_BUNDLE_BYTES, Bundle, pack, unpack
from backtrail.schemas.evidence import Evidence, gather
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import RunKey, is_sha256
from backtrail.schemas.payloads import PayloadReader
from backtrail.sinks.blobs import PARALLEL_REQUESTS, BlobStore
from backtrail.sinks.keyring import Keyring

_SEALED: Final = b"BTSEALED\x01"
_NAME: Final = re.compile(r"/(?:(\d+)-(\d+)|marker)-([0-9a-f]{32})\.bundle$")
_MAX_RELISTINGS: Final = 3
_LISTED_AHEAD: Final = 128

T = TypeVar("T")
R = TypeVar("R")


def _overlapped(request: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """One request after another would hold a worker to the store's latency. The first failure cancels the rest."""
    if len(items) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(request, items))


def _key_id(key: bytes) -> bytes:
    return sha256(b"backtrail.key-id" + key).digest()[:4]


def is_marker(name: str) -> bool:
    return name.rpartition("/")[2].startswith("marker-")


class Archive:
    def __init__(self, blobs: BlobStore, keyring: Keyring) -> None:
        self.blobs, self._keyring = blobs, keyring

    def add(self, bundle: Bundle) -> str:
        name, data = self._object_of(bundle)
        self.blobs.put(name, data)
        return name

    def add_all(self, bundles: Sequence[Bundle]) -> None:
        _overlapped(lambda item: self.blobs.put(*item), [self._object_of(bundle) for bundle in bundles])

    def _object_of(self, bundle: Bundle) -> tuple[str, bytes]:
        data = pack(bundle)
        kind = "marker" if bundle.markers else f"{len(bundle.events)}-{sum(map(len, bundle.events))}"
        name = f"{bundle.key.prefix}{kind}-{sha256(data).hexdigest()[:32]}.bundle"
        if key := self._keyring.tenant_key(bundle.key.tenant):
            nonce = os.urandom(12)
            data = _SEALED + _key_id(key) + nonce + AESGCM(key).encrypt(nonce, data, bundle.key.prefix.encode())
        return name, data

    def names(self, key: RunKey) -> list[str]:
        return list(self.blobs.objects(key.prefix))

    def keys(self, folder: str = "") -> Iterator[RunKey]:
        named = (name for name in self.blobs.objects(folder) if name.count("/") >= 3)
        return (key for key, _ in groupby(named, RunKey.of_object) if key.is_valid)

    def load(self, key: RunKey, fits: Callable[[int, int], bool] | None = None) -> Evidence:
        return self._load(key, self.names(key), fits)

    def load_each(self, keys: Sequence[RunKey], fits: Callable[[int, int], bool]) -> Iterator[Evidence]:
        """Only the listings are fetched ahead, so one run's objects are in memory at a time."""
        for start in range(0, len(keys), _LISTED_AHEAD):
            chunk = keys[start : start + _LISTED_AHEAD]
            for key, names in zip(chunk, _overlapped(self.names, chunk), strict=True):
                yield self._load(key, names, fits)

    def _load(self, key: RunKey, names: Sequence[str], fits: Callable[[int, int], bool] | None) -> Evidence:
        for _ in range(_MAX_RELISTINGS):
            sizes = [(int(m[1]), int(m[2])) for name in names if (m := _NAME.search(name)) and m[1]]
            events, size = sum(count for count, _ in sizes), sum(size for _, size in sizes)
            if fits and not fits(events, size):
                return dataclasses.replace(self.read(key, list(filter(is_marker, names)))[0], unread=events)
            evidence, whole = self.read(key, names)
            if whole:
                break
            names = self.names(key)  # retention replaced an object between the listing and the read
        return evidence

    def read(self, key: RunKey, names: Sequence[str]) -> tuple[Evidence, bool]:
        """The evidence in these objects, and whether they were all still there."""
        bundles, damage, whole = [], [], True
        for name in names:
            data, short = self.blobs.get(name, MAX_BUNDLE_BYTES + 1024**2), name.rpartition("/")[2]
            if data is None:
                whole = False
                continue
            try:
                data = self._decrypt(key, data)
                bundles.append(unpack(data))
                if not short.endswith(f"-{sha256(data).hexdigest()[:32]}.bundle"):
                    raise FormatError("its content does not match its name")
            except FormatError as error:
                damage.append(Finding(Code.HASH_MISMATCH, f"object {short}: {error}", about=short, artifact="bundle"))
        return gather(key, bundles, damage), whole

    def _decrypt(self, run: RunKey, data: bytes) -> bytes:
        if not data.startswith(_SEALED):
            return data
        key, start = self._keyring.tenant_key(run.tenant), len(_SEALED)
        if key is None:
            raise InputError(f"tenant {run.tenant}'s evidence is encrypted, and its key is not in the keys folder")
        try:
            return AESGCM(key).decrypt(data[start + 4 : start + 16], data[start + 16 :], run.prefix.encode())
        except (InvalidTag, ValueError):
            if len(data) > start + 16 and data[start : start + 4] != _key_id(key):
                raise InputError(
                    f"{run} is encrypted under another key than this tenant's in the keys folder"
                ) from None
            raise FormatError("it fails authentication under its tenant's key") from None

    def document(self, tenant: str, kind: str, digest: str) -> bytes | None:
        """A release or an environment, if it is there and has the hash that names it."""
        if not is_sha256(digest):
            return None
        events = self.load(RunKey(tenant, f"{kind}:{digest}")).events
        reader = PayloadReader({event.id: event for event in events})
        found = (reader.get(event, "document") for event in events if isinstance(event.body, Document))
        return next((data for data in found if data is not None and sha256(data).hexdigest() == digest), None)
