"""All that a session has met, indexed, so that looking a value up does not cost more as the session grows."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Final, overload

from backtrail.evidence.contents import Scalar
from backtrail.evidence.words import folded, words_in
from backtrail.forensics.causes.matching import MAY_BE_A_DATE, Needle, long_numbers_in, number_of, numbers_in
from backtrail.forensics.causes.sightings import Operand, Sighting, operands_in

_ANY: Final = "any value"
_DATE: Final = "a date"
_LONG_NUMBER: Final = "a long number"
_HAS_A_DIGIT: Final = re.compile(r"\d")


def _terms_of(value: Scalar) -> set[Hashable]:
    text = folded(str(value))
    terms: set[Hashable] = {_ANY, *words_in(text)}
    if _HAS_A_DIGIT.search(text):
        terms |= {number_of(value), *(number for number, _ in numbers_in(str(value)))}
        terms |= {(_LONG_NUMBER, digits) for digits, _ in long_numbers_in(text)}
        terms |= {_DATE} if MAY_BE_A_DATE.search(text) else set()
    return terms


class Ledger:
    """Only the first sighting of a value from one cause and under one name is indexed: no later one says more."""

    def __init__(self) -> None:
        self.sightings: list[Sighting] = []
        self.places: defaultdict[Hashable, list[int]] = defaultdict(list)  # by a word or a number that stands there
        self.operands: list[tuple[int, Operand]] = []  # each amount, at the place where it first stood
        self.given_texts: defaultdict[bytes, list[int]] = defaultdict(list)  # each under one of its words
        self._seen: set[Hashable] = set()
        self._indexed = 0

    def _is_first(self, *what: Hashable) -> bool:
        known = len(self._seen)
        self._seen.add(what)
        return len(self._seen) > known

    def index_up_to(self, end: int) -> "Ledger":
        for place in range(self._indexed, end):
            sighting, self._indexed = self.sightings[place], place + 1
            value = sighting.value
            if not self._is_first(type(value).__name__, value, sighting.cause, sighting.key, sighting.is_a_name):
                continue
            for term in _terms_of(value):
                self.places[term].append(place)
            self.operands += [(place, each) for each in operands_in(sighting) if self._is_first(*each[:2])]
            if sighting.cause in ("input", "data") and isinstance(value, str) and self._is_first(value):
                words = sorted(words_in(folded(value)))
                self.given_texts[min(words, key=lambda word: len(self.places[word]), default=b"")].append(place)
        return self


class Known(Sequence[Sighting]):
    """What was known at one moment, oldest first."""

    def __init__(self, ledger: Ledger, end: int) -> None:
        self._ledger, self._end = ledger, end

    @classmethod
    def of(cls, sightings: Iterable[Sighting]) -> "Known":
        (ledger := Ledger()).sightings.extend(sightings)
        return cls(ledger, len(ledger.sightings))

    def __len__(self) -> int:
        return self._end

    def __iter__(self) -> Iterator[Sighting]:
        return islice(self._ledger.sightings, self._end)

    @overload
    def __getitem__(self, place: int) -> Sighting: ...

    @overload
    def __getitem__(self, place: slice) -> Sequence[Sighting]: ...

    def __getitem__(self, place: int | slice) -> Sighting | Sequence[Sighting]:
        places = range(self._end)[place]
        return self._ledger.sightings[places] if isinstance(places, int) else [self[each] for each in places]

    def until(self, place: int) -> "Known":
        return Known(self._ledger, place)

    def places_of(self, needle: Needle) -> Iterator[int]:
        """In order. A later sighting that differs from an earlier one only in its place is left out."""
        index = self._ledger.index_up_to(self._end).places
        terms: set[Hashable] = {needle.number} if needle.number is not None else {*needle.whole_words, _ANY}
        candidates = min((index.get(term, []) for term in ({_DATE} if needle.is_a_date else terms)), key=len)
        if needle.digits:
            candidates = sorted({*candidates, *index.get((_LONG_NUMBER, needle.digits), ())})
        earlier = takewhile(lambda place: place < self._end, candidates)
        return (place for place in earlier if needle.span_in(self._ledger.sightings[place].value))

    def latest_operands(self, count: int) -> list[Operand]:
        operands = self._ledger.index_up_to(self._end).operands
        end = bisect_left(operands, self._end, key=lambda each: each[0])
        return [operand for _, operand in operands[max(end - count, 0) : end]]

    def given_texts_near(self, text: str) -> list[str]:
        """Among them is every text that the user or a tool gave, and that stands whole within this one."""
        index = self._ledger.index_up_to(self._end).given_texts
        places = (place for word in (b"", *words_in(folded(text))) for place in index.get(word, ()))
        return [str(self._ledger.sightings[place].value) for place in sorted(places) if place < self._end]
