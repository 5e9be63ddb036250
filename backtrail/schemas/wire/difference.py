"""Difference encoding: a payload as parts copied from an earlier one.

A conversation grows at one place and is resent whole, so a common prefix and suffix capture nearly all of the
repetition at the speed of `memcmp`. The bundle's compression finds the rest.
"""

from hashlib import sha256
from typing import Final

from backtrail.schemas.events import Part

MAX_DEPTH: Final = 64  # a full copy follows, so one lost event cannot cost the rest of a long run
MIN_SHARED_BYTES: Final = 128
_CLOSING_BYTES: Final = 31


def payload_digest(salt: bytes, data: bytes) -> bytes:
    digest = sha256(salt)
    digest.update(data)
    return digest.digest()


class HashedStart:
    """The salted hash of a payload's first bytes, from which that of a payload with the same start goes on."""

    __slots__ = ("_hash", "size")

    def __init__(self, salt: bytes) -> None:
        self._hash, self.size = sha256(salt), 0

    def extended(self, data: bytes, size: int) -> "HashedStart":
        longer = object.__new__(HashedStart)
        longer._hash, longer.size = self._hash.copy(), size
        longer._hash.update(memoryview(data)[self.size : size])
        return longer

    def digest_of(self, data: bytes) -> bytes:
        """As `payload_digest`."""
        whole = self._hash.copy()
        whole.update(data[self.size :])
        return whole.digest()


def shared_ends(base: bytes, data: bytes) -> tuple[int, int]:
    """The lengths of the longest common prefix, and of the longest common suffix of what remains."""
    if base is data:
        return len(data), 0
    view, limit = memoryview(base), min(len(base), len(data))
    # A conversation's last turn is often followed by no more than some closing brackets.
    low, high = limit - _CLOSING_BYTES, limit
    if low < 0 or not data.startswith(view[:low]):
        low = 0
    while low < high:
        middle = (low + high + 1) // 2
        if data.startswith(view[low:middle], low):
            low = middle
        else:
            high = middle - 1
    prefix, low, high = low, 0, limit - low
    while low < high:
        middle = (low + high + 1) // 2
        if data.startswith(view[len(base) - middle : len(base) - low], len(data) - middle):
            low = middle
        else:
            high = middle - 1
    return prefix, low


def literal(data: bytes) -> Part:
    return {"base_seq": -1, "base_name": "", "offset": 0, "length": 0, "literal": data}


def copy(seq: int, name: str, offset: int, length: int, then: bytes = b"") -> Part:
    return {"base_seq": seq, "base_name": name, "offset": offset, "length": length, "literal": then}
