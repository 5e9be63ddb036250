"""Compares what a replay printed with what the original did, by their words alone.

Numbers, ids, paths, colours, the order of lines and how they were wrapped all differ between two runs of one program.
"""

import re
from itertools import islice
from typing import Final

_TERMINAL_CODES: Final = re.compile(r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b]{0,4096})")
_OF_A_NUMBER_OR_A_PATH: Final = re.compile(r"[\d/]|\btmp")
_LETTERS: Final = re.compile(r"[^\W\d_]+")
_MIN_LETTERS: Final = 4  # shorter words include the names of days and months, and units
_MAX_SEARCHED: Final = 1000
_MAX_NAMED: Final = 6


class Words:
    """Those of one text."""

    def __init__(self, text: str) -> None:
        words = _LETTERS.findall(text)
        self._known, self._unbroken = set(words), "".join(words)  # a long word may have been broken across two lines

    def lacking(self, text: str) -> list[str]:
        """The words that only this other text has."""
        chunks = (chunk for chunk in text.split() if not _OF_A_NUMBER_OR_A_PATH.search(chunk))
        words = dict.fromkeys(word for chunk in chunks for word in _LETTERS.findall(chunk) if len(word) >= _MIN_LETTERS)
        unknown = islice((word for word in words if word not in self._known), _MAX_SEARCHED)
        return [word for word in unknown if word not in self._unbroken]


def _listed(words: list[str]) -> str:
    more = f" and {len(words) - _MAX_NAMED} more" if words[_MAX_NAMED:] else ""
    return ", ".join(word[:40] for word in words[:_MAX_NAMED]) + more


def printed_otherwise(recorded: str, replayed: str) -> str:
    """The difference in a sentence, or "" if there is none."""
    old, new = (_TERMINAL_CODES.sub("", text) for text in (recorded, replayed))
    sides = (("the original", Words(new).lacking(old)), ("this replay", Words(old).lacking(new)))
    return "; ".join(f"only {who} printed the words {_listed(words)}" for who, words in sides if words)


def no_longer_prints(answer: str, recorded: str, replayed: str) -> bool:
    """Whether the original printed the whole of this text and the replay did not, however their lines were wrapped."""
    wanted, old, new = ("".join(_TERMINAL_CODES.sub("", text).split()) for text in (answer, recorded, replayed))
    return wanted in old and wanted not in new
