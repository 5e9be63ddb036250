"""Remembers the pieces of JSON in which the rules found nothing, so that a prompt or a history is scanned only once.

A piece ends where one string closes and the next opens, which no secret of a known format can straddle.
"""

from collections.abc import Callable
from typing import Final

_BETWEEN_STRINGS: Final = b'","'
# A name at the end of a piece may be followed by its value, so each piece is scanned before text that passes for a secret.
_WITH_A_VALUE_BETWEEN: Final = b'","' + b"a1" * 10 + b'","'
_MAX_BYTES: Final = 1024**2
_MAX_KEPT_BYTES: Final = 8 * 1024**2
_BYTES_A_PIECE: Final = 100  # in memory, beyond its own


class CleanPieces:
    def __init__(self, is_suspect: Callable[[bytes], bool]) -> None:
        self._is_suspect = is_suspect
        self._known: set[bytes] = set()
        self._size = 0

    def cover(self, data: bytes) -> bool:
        """Whether the rules are known to find nothing in it. False says nothing."""
        if not (len(data) < _MAX_BYTES and data.startswith((b"{", b"["))):
            return False
        new = set(data.split(_BETWEEN_STRINGS)) - self._known
        if not new:
            return True
        scanned = _WITH_A_VALUE_BETWEEN.join((b"", *new, b""))
        if self._is_suspect(scanned):
            return False
        self._size += len(scanned) + _BYTES_A_PIECE * len(new)
        if self._size > _MAX_KEPT_BYTES:
            self._known, self._size = set(), 0
        self._known |= new
        return True
