"""Splits text into words in any script, and matches whole words. Search, its index and diagnosis share these rules."""

import re
import string
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import chain, groupby
from typing import Final, NamedTuple

# Scripts that put no space between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han. Korean adds its particles.
_UNSPACED: Final = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_LETTER: Final = rf"[^\W_{_UNSPACED}]"  # or a digit
_UNSPACED_RUN: Final = re.compile(f"[{_UNSPACED}]+")
# Soft hyphens, joiners, direction marks and variation selectors, which may stand inside a word and are never seen.
_INVISIBLE: Final = re.compile(
    "[\U000e0100-\U000e01ef\u00ad\u034f\u061c\u200c-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
)
_TO_SPACES: Final = bytes(byte if chr(byte) in string.ascii_lowercase + string.digits else 32 for byte in range(256))


class _Marks(NamedTuple):
    """Patterns that count a combining mark, such as a Hindi vowel sign, as part of its word. `\\w` does not."""

    any_mark: re.Pattern[str]
    stray: re.Pattern[str]  # marks that follow no letter
    word: re.Pattern[str]
    in_a_word: re.Pattern[str]  # one character


@cache
def _marks() -> _Marks:
    codes = chain(range(0x300, 0x3400), range(0xA000, 0xAC00), range(0xFB00, 0x1F000))  # the other ranges have none
    marks = [c for c in codes if unicodedata.category(chr(c)) in ("Mn", "Mc") and not _UNSPACED_RUN.match(chr(c))]
    runs = ([code for _, code in run] for _, run in groupby(enumerate(marks), lambda pair: pair[1] - pair[0]))
    mark = "[" + "".join(f"{chr(run[0])}-{chr(run[-1])}" for run in runs) + "]"
    return _Marks(
        any_mark=re.compile(mark),
        stray=re.compile(f"(?<!{_LETTER})(?<!{mark}){mark}+"),
        word=re.compile(f"(?:{_LETTER}+|{mark}+)++"),
        in_a_word=re.compile(f"{_LETTER}|{mark}"),
    )


def folded(text: str) -> str:
    """Without letter case and other differences that a reader would not notice. Every Turkish i becomes a plain one."""
    if text.isascii():
        return text.lower()
    lower = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()
    # Case folding takes some letters apart, so they are composed again.
    text = unicodedata.normalize("NFKC", lower.replace("i\u0307", "i").replace("ı", "i")).replace("’", "'")
    return _marks().stray.sub("", text) if _marks().any_mark.search(text) else text


def words_in(text: str) -> set[bytes]:
    """Of folded text. Where words are not spaced, each character counts, and each pair of neighbours."""
    if text.isascii():
        return set(text.encode().translate(_TO_SPACES).split())
    words = set(_marks().word.findall(text))
    for run in _UNSPACED_RUN.findall(text):
        words.update(run, (run[at : at + 2] for at in range(len(run) - 1)))
    return {word.encode() for word in words}


def _is_in_a_word(text: str, at: int) -> bool:
    character = text[at : at + 1] if at >= 0 else ""
    return character.isalnum() if character.isascii() else bool(_marks().in_a_word.match(character))


def _splits_a_word(text: str, at: int) -> bool:
    return _is_in_a_word(text, at - 1) and _is_in_a_word(text, at)


class WholeWords:
    """Matches a text in any letter case, but never as part of a longer word or a longer email address.

    A space in the text stands for the pattern `gap`. `spellings` are patterns, on folded text, for other ways to write it.
    With `is_cut`, the text is only a beginning, so its last word may go on.
    """

    def __init__(self, text: str, *, gap: str = r"[\W_]+", spellings: Sequence[str] = (), is_cut: bool = False) -> None:
        words = folded(text).split() or [""]
        either = "|".join((f"({gap})".join(map(re.escape, words)), *spellings))
        # The pattern itself refuses an ASCII neighbour, which is quick. `_is_whole` then looks at other scripts.
        before = "(?<![a-z0-9])" if _is_in_a_word(words[0], 0) else ""
        after = "(?![a-z0-9])" if _is_in_a_word(words[-1], len(words[-1]) - 1) and not is_cut else ""
        pattern = f"{before}(?:{either}){after}" if words[0] else "(?!)"
        if len(words) == 1 and "@" in words[0][1:]:
            pattern = rf"(?<![a-z0-9_.+-]){pattern}(?![.-][a-z0-9])"
        self._pattern, self._gaps, self._is_cut = re.compile(pattern), range(1, len(words)), is_cut

    def _is_whole(self, match: re.Match[str]) -> bool:
        edges = [match.start(), *(match.start(gap) for gap in self._gaps), *([] if self._is_cut else [match.end()])]
        return not any(_splits_a_word(match.string, at) for at in edges)

    def span_in(self, text: str) -> tuple[int, int] | None:
        """Where it first stands."""
        simple = folded(text)
        match = self._pattern.search(simple)
        while match and not self._is_whole(match):
            match = self._pattern.search(simple, match.start() + 1)
        if match is None or len(simple) == len(text):
            return match and match.span()
        # Folding changed the length, so find the places in the text itself that fold to the match's ends.
        start, end = (bisect_left(range(len(text)), at, key=lambda n: len(folded(text[:n]))) for at in match.span())
        return start, end
