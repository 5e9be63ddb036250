"""Splits text into words in any script, and finds phrases. The index and the look into a run share these rules."""

import re
import string
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Final, NamedTuple

from backtrail.errors import InputError
from backtrail.evidence.contents import leaves, passages, texts_in
from backtrail.evidence.description import description_of
from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event

RULES_VERSION: Final = 1  # raise it whenever a text would give other words; runs are then scanned until a rebuild
MAX_PHRASES: Final = 20
MAX_PHRASE_CHARS: Final = 500
_CHARS_BEFORE: Final = 20
_CHARS_AFTER: Final = 80
# Scripts that put no space between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han. Korean adds its particles.
_UNSPACED: Final = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_LETTER: Final = rf"[^\W_{_UNSPACED}]"
_SPACED_WORD: Final = re.compile(f"{_LETTER}+")
_UNSPACED_RUN: Final = re.compile(f"[{_UNSPACED}]+")
_TO_SPACES: Final = bytes(byte if chr(byte) in string.ascii_lowercase + string.digits else 32 for byte in range(256))


def folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


def words_in(text: str) -> set[bytes]:
    """Of folded text. Where words are not spaced, each character counts, and each pair of neighbours."""
    if text.isascii():
        return set(text.encode().translate(_TO_SPACES).split())
    words = set(_SPACED_WORD.findall(text))
    for run in _UNSPACED_RUN.findall(text):
        words.update(run, (run[at : at + 2] for at in range(len(run) - 1)))
    return {word.encode() for word in words}


def _texts_of(graph: Lineage) -> Iterator[tuple[Event[Body], str]]:
    for passage in passages(graph):
        yield from ((passage.event, str(value)) for _, value in leaves(passage.value, with_keys=True))
    about = description_of(graph)
    if graph.task:
        yield from ((graph.task, text) for text in (about.session, *about.labels.values()))


def words_of(graph: Lineage) -> set[bytes]:
    about = description_of(graph)
    texts = texts_in(passage.value for passage in passages(graph)) | {about.session, *about.labels.values()}
    plain = words_in(" ".join(filter(str.isascii, texts)).lower())
    return plain | words_in(folded(" ".join(filterfalse(str.isascii, texts))))


class Phrase:
    """Whole words in this order, in any letter case. A space stands for any separator, and other signs for themselves."""

    def __init__(self, given: str) -> None:
        text = folded(given).strip()
        self.words = words_in(text)
        if not self.words or len(text) > MAX_PHRASE_CHARS:
            raise InputError(f"a search term needs a letter or a digit, and at most {MAX_PHRASE_CHARS} characters")
        is_an_address = "@" in text[1:] and " " not in text
        before = r"(?<![a-z0-9_.+-])" if is_an_address else ""
        before += f"(?<!{_LETTER})" if _SPACED_WORD.match(text[0]) else ""
        after = f"(?!{_LETTER})" if _SPACED_WORD.match(text[-1]) else ""
        after += r"(?![.-][a-z0-9])" if is_an_address else ""
        self._pattern = re.compile(before + r"[\W_]+".join(map(re.escape, text.split())) + after)

    def span_in(self, text: str) -> tuple[int, int] | None:
        match = self._pattern.search(simple := folded(text))
        if match is None or len(simple) == len(text):
            return match and match.span()
        # Folding changed the length, so find the places in the text itself that fold to the match's ends.
        start, end = (bisect_left(range(len(text)), at, key=lambda n: len(folded(text[:n]))) for at in match.span())
        return start, end


def phrases_of(terms: Sequence[str]) -> list[Phrase]:
    if not 0 < len(terms) <= MAX_PHRASES:
        raise InputError(f"give 1 to {MAX_PHRASES} words or phrases to search for")
    return list(map(Phrase, terms))


class Match(NamedTuple):
    event: Event[Body]
    snippet: str


def snippet_of(text: str, start: int, end: int) -> str:
    low, high = max(start - _CHARS_BEFORE, 0), end + _CHARS_AFTER
    return "…" * (low > 0) + " ".join(text[low:high].split()) + "…" * (high < len(text))


def find(graph: Lineage, phrases: Sequence[Phrase]) -> Match | None:
    """Where the first phrase first stands, if the run holds them all."""
    wanted, first = list(phrases), None
    for event, text in _texts_of(graph):
        for phrase in list(wanted):
            if span := phrase.span_in(text):
                wanted.remove(phrase)
                first = Match(event, snippet_of(text, *span)) if phrase is phrases[0] else first
        if not wanted:
            return first
    return None
