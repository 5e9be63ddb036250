"""The texts of a run that search looks at: their words for the index, and the place where a phrase stands."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import filterfalse
from typing import Any, Final, NamedTuple

from backtrail.errors import InputError
from backtrail.evidence.contents import leaves, passages, texts_in
from backtrail.evidence.description import description_of
from backtrail.evidence.escapes import may_be_escaped, readings_of, without_code_points
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.model_texts import texts_of_response
from backtrail.evidence.words import WholeWords, folded, words_in
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event

# Raise it, and the embedded INDEX_VERSION, whenever a run would give other words. Until a rebuild, every search then
# reads the runs that were indexed under the earlier rules.
RULES_VERSION: Final = 3
MAX_PHRASES: Final = 20
MAX_PHRASE_CHARS: Final = 500
_CHARS_OF_A_PROMPT: Final = range(2000, 64_000)
_CHARS_BEFORE: Final = 20
_CHARS_AFTER: Final = 80
_IN_BRACKETS: Final = re.compile(r"<([^\s@]+@\S+)>")  # an address, as a mail program copies it


@cache
def _plain_letters() -> dict[int, str]:
    latin = (
        (code, unicodedata.normalize("NFD", chr(code))[0]) for code in (*range(0xC0, 0x250), *range(0x1E00, 0x1F00))
    )
    return {code: letter for code, letter in latin if letter.isascii()}


def _unaccented(text: str) -> str:
    """People type `cafe` for "café". In other scripts a mark makes another letter, and stays."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(_plain_letters())


def _values_of(graph: Lineage) -> Iterator[tuple[Event[Body], Any]]:
    for passage in passages(graph):
        yield passage.event, passage.value
        if passage.source == "answer":
            yield passage.event, texts_of_response(graph.payloads.get(passage.event, "response") or b"")
    if graph.task:
        about = description_of(graph)
        yield graph.task, [about.session, *about.labels.values()]


def _words_of_texts(stored: set[str]) -> set[bytes]:
    escaped = set(filter(may_be_escaped, stored))
    texts = [*(stored - escaped), *(reading for text in escaped for reading in readings_of(text))]
    plain = words_in(" ".join(filter(str.isascii, texts)).lower())
    return plain | words_in(folded(_unaccented(" ".join(filterfalse(str.isascii, texts)))))


@lru_cache(maxsize=32)
def _words_of_a_prompt(text: str) -> frozenset[bytes]:
    return frozenset(_words_of_texts({text}))


def words_of(graph: Lineage) -> set[bytes]:
    """A long text is most often a prompt, which every run of its agent repeats."""
    texts = texts_in(value for _, value in _values_of(graph))
    prompts = {text for text in texts if len(text) in _CHARS_OF_A_PROMPT}
    return _words_of_texts(texts - prompts).union(*map(_words_of_a_prompt, prompts))


class Phrase(WholeWords):
    """A search term. A space in it stands for any separator, and other signs for themselves."""

    def __init__(self, given: str) -> None:
        text = folded(_unaccented(without_code_points(given))).strip()
        text = bracketed[1] if (bracketed := _IN_BRACKETS.fullmatch(text)) else text
        self.words = words_in(text)
        if not is_searchable(given):
            raise InputError(f"a search term needs a letter or a digit, and at most {MAX_PHRASE_CHARS} characters")
        super().__init__(text)


def is_searchable(term: str) -> bool:
    text = folded(without_code_points(term)).strip()
    return bool(words_in(text)) and len(text) <= MAX_PHRASE_CHARS


def phrases_of(terms: Sequence[str]) -> list[Phrase]:
    if not 0 < len(terms) <= MAX_PHRASES:
        raise InputError(f"give 1 to {MAX_PHRASES} words or phrases to search for")
    return [Phrase(term[1:-1] if re.fullmatch(r'"[^"]+"', term) else term) for term in terms]  # quoted twice over


class Match(NamedTuple):
    event: Event[Body]
    snippet: str


def _snippet_of(text: str, start: int, end: int) -> str:
    low, high = max(start - _CHARS_BEFORE, 0), end + _CHARS_AFTER
    return "…" * (low > 0) + " ".join(text[low:high].split()) + "…" * (high < len(text))


def _texts_of(graph: Lineage) -> Iterator[tuple[Event[Body], str]]:
    for event, value in _values_of(graph):
        for _, leaf in leaves(value, with_keys=True):
            yield from ((event, reading) for reading in readings_of(str(leaf)))


def lacks_payloads(graph: Lineage) -> bool:
    """Whether a phrase that `find` does not find may still have been in the run."""
    return any(graph.payloads.get(event, name) is None for event in graph.events for name in event.refs)


def find(graph: Lineage, phrases: Sequence[Phrase]) -> Match | None:
    """Where the first phrase first stands, if the run holds them all."""
    wanted, first = list(phrases), None
    for event, text in _texts_of(graph):
        text = text if text.isascii() else unicodedata.normalize("NFC", text)  # so that both have the same length
        plain = _unaccented(text)
        for phrase in list(wanted):
            if span := phrase.span_in(plain):
                wanted.remove(phrase)
                first = Match(event, _snippet_of(text, *span)) if phrase is phrases[0] else first
        if not wanted:
            return first
    return None


def snippet_holding(text: str, phrases: Sequence[Phrase]) -> str | None:
    """As `find`, in one text."""
    text = unicodedata.normalize("NFC", text)
    spans = [phrase.span_in(_unaccented(text)) for phrase in phrases]
    return _snippet_of(text, *spans[0]) if all(spans) and spans[0] else None
