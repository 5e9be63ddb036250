"""Turns a run's words into keyed hashes, so that the run can be found although ClickHouse holds no payload.

A hash has 32 bits, so a hit is only a candidate, and is confirmed in the run's bundle.
"""

import hmac
import struct
from collections.abc import Iterable
from hashlib import blake2s
from typing import Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.phrases import RULES_VERSION, words_of

MAX_WORDS: Final = 100_000  # different ones. A run with more has no entry, and every search reads it.
_MAX_KNOWN_TENANTS, _MAX_KNOWN_WORDS, _MAX_KNOWN_WORD_BYTES = 100, 30_000, 32
_MAX_INDEXED_BYTES: Final = 32 * 1024**2  # likewise, since splitting a text takes over ten times its size


class HashedWords(NamedTuple):
    key_id: str  # names the key and the word rules. A run that was hashed under another id counts as not indexed.
    hashes: bytes  # four bytes each, little-endian, sorted so that their order says nothing

    def numbers(self) -> list[int]:
        return list(struct.unpack(f"<{len(self.hashes) // 4}I", self.hashes))


class _Hashes(dict[bytes, bytes]):
    """One tenant's, by word. Most of a run's words were in the runs before it."""

    def __init__(self, secret: bytes, tenant: str) -> None:
        self._keyed = blake2s(key=hmac.digest(secret, b"search\0" + tenant.encode(), "sha256"), digest_size=4)

    def __missing__(self, word: bytes) -> bytes:
        state = self._keyed.copy()
        state.update(word)
        return self.setdefault(word, state.digest()) if len(word) <= _MAX_KNOWN_WORD_BYTES else state.digest()


class WordHasher:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._known: dict[str, _Hashes] = {}  # by tenant
        self.key_id = hmac.digest(secret, b"search key id %d" % RULES_VERSION, "sha256")[:4].hex()

    def hashed(self, tenant: str, words: Iterable[bytes]) -> HashedWords:
        if len(self._known) > _MAX_KNOWN_TENANTS or sum(map(len, self._known.values())) > _MAX_KNOWN_WORDS:
            self._known = {}
        hashes = self._known.get(tenant) or self._known.setdefault(tenant, _Hashes(self._secret, tenant))
        return HashedWords(self.key_id, b"".join(sorted(map(hashes.__getitem__, words))))

    def index(self, graph: Lineage) -> HashedWords | None:
        if sum(len(event.raw) for event in graph.events) > _MAX_INDEXED_BYTES:
            return None
        words = words_of(graph)
        return self.hashed(graph.key.tenant, words) if len(words) <= MAX_WORDS else None
