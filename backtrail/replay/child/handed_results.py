"""Tells which tools' results the code has changed in place.

A replay makes each result anew. The real one may hold one object twice, or be what the tool keeps, so that such a
change reaches further than the replay shows.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, Final

import orjson

from backtrail.producers.integration import stamped_types
from backtrail.replay.child.module_state import SCALARS
from backtrail.replay.matching.comparison import without_stamps
from backtrail.replay.matching.requests import normalised
from backtrail.schemas.keys import short_hash

_MAX_BYTES: Final = 32 * 1024**2  # of all the results that are watched


def digest_of(encoded: bytes) -> str:
    """Without the ids and times that a framework stamps on its objects."""
    return short_hash(normalised(without_stamps(orjson.loads(encoded), stamped_types())).decode())


class HandedResults:
    def __init__(self, encoded: Callable[[Any], bytes]) -> None:
        self._encoded, self._bytes_left = encoded, _MAX_BYTES
        self._handed: list[tuple[str, Any, bytes]] = []

    def note(self, tool: str, result: Any) -> None:
        if type(result) not in SCALARS and self._bytes_left > 0:
            self._handed.append((tool, result, data := self._encoded(result)))
            self._bytes_left -= len(data)

    def changed(self) -> dict[str, str]:
        """By the tool's name, a digest of what its changed results now hold."""
        digests = defaultdict(list)
        for tool, result, before in list(self._handed):
            if (now := self._encoded(result)) != before:
                digests[tool].append(digest_of(now))
        return {tool: short_hash(" ".join(sorted(each))) for tool, each in digests.items()}
