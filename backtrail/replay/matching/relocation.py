"""Lets a program replay from another checkout, home folder or environment.

Paths in what the code asks are spelled as the original would have spelled them, and paths in the recorded answers are
spelled as they are here.
"""

import json
import re
from collections.abc import Mapping

from backtrail.providers.deltas import Cut, is_a_stream, replace_across_deltas, with_cuts


class _Respelling:
    def __init__(self) -> None:
        self._folders: dict[bytes, bytes] = {}
        self._pattern: re.Pattern[bytes] | None = None

    def add(self, folder: str, becomes: str) -> None:
        for is_escaped in (False, True):  # JSON may spell other scripts' letters either way
            old, new = (
                json.dumps(path, ensure_ascii=is_escaped)[1:-1].encode(errors="replace") for path in (folder, becomes)
            )
            self._folders.setdefault(old, new)
        self._pattern = None

    def _cuts_in(self, text: bytes) -> list[Cut]:
        if self._pattern is None:
            longest_first = b"|".join(map(re.escape, sorted(self._folders, key=len, reverse=True)))
            # Not the middle of another path or of a URL, nor the start of a longer name. `\n` may stand in front.
            self._pattern = re.compile(rb"(?:(?<![\w.~-])|(?<=\\[nrt]))(?:%s)(?![\w-]|\.\w)" % longest_first)
        return [(*found.span(), self._folders[found[0]]) for found in self._pattern.finditer(text)]

    def of(self, data: bytes) -> bytes:
        moved = [folder for folder, becomes in self._folders.items() if folder != becomes]
        if moved and is_a_stream(data):
            data = replace_across_deltas(data, self._gathering)
        return with_cuts(data, self._cuts_in(data)) if any(folder in data for folder in moved) else data

    def _gathering(self, joined: bytes) -> list[Cut]:
        """Gathers each path into one piece, as it is."""
        return [(start, end, joined[start:end]) for start, end, _ in self._cuts_in(joined)]


class Relocation:
    def __init__(self) -> None:
        self._to_the_original, self._to_here = _Respelling(), _Respelling()

    def add(self, places: Mapping[str, str], *, in_answers: bool = True) -> None:
        """`places` gives today's folder for each of the original's. Where two are one folder, the first counts."""
        for then, now in places.items():
            if then.startswith("/") and "/" not in (then, now):
                self._to_the_original.add(now, then)
                if in_answers:
                    self._to_here.add(then, now)

    def as_recorded(self, request: bytes) -> bytes:
        return self._to_the_original.of(request)

    def as_here(self, answer: bytes) -> bytes:
        return self._to_here.of(answer)
