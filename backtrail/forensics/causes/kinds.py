"""Finds, in a text, other values of the same kind as a given one: another amount of the same unit, or another such id."""

import re
from typing import Final

from backtrail.evidence.contents import Scalar
from backtrail.forensics.causes.matching import Needle, number_of, numbers_in
from backtrail.forensics.causes.sightings import Sighting

_MAX_CHARS: Final = 120  # of a value that has a kind
_MAX_SEARCHED_CHARS: Final = 20_000
_MONTH: Final = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DAY: Final = r"\d\d?(?:st|nd|rd|th)?"
_DATE: Final = rf"\d{{4}}-\d\d-\d\d|{_MONTH} {_DAY}|{_DAY} (?:of )?{_MONTH}"
_ADDRESS: Final = r"[\w.+-]{1,64}@[\w-]{1,64}(?:\.[\w-]{1,64})+"
_NO_UNITS: Final = frozenset(
    ("a", "an", "and", "at", "for", "from", "in", "i", "of", "on", "or", "the", "to", "please")
)


def _stem(word: str) -> str:
    return word.casefold().removesuffix("s")


def _units_at(text: str, span: tuple[int, int]) -> set[str]:
    """The sign before a number, and the word or sign after it."""
    before, after = text[max(span[0] - 1, 0) : span[0]], re.match(r" ?([^\W\d]{1,30}|%)", text[span[1] : span[1] + 32])
    return ({before} & set("$€£¥")) | ({_stem(after[1])} - _NO_UNITS if after else set())


def _other_numbers(number: float, source: Sighting, key: str, text: str) -> list[Scalar]:
    own = str(source.value)
    span = Needle(number).span_in(source.value) or (0, 0)
    units = _units_at(own, span) | {_stem(word) for word in re.findall(r"[A-Za-z]{3,}", f"{key} {source.key}")}
    decimals = len(own[span[0] : span[1]].partition(".")[2]) if source.cause == "input" else 0

    def is_alike(place: tuple[int, int]) -> bool:
        has_as_many_decimals = len(text[place[0] : place[1]].partition(".")[2]) == decimals > 0
        return has_as_many_decimals or not units.isdisjoint(_units_at(text, place))

    return [text[place[0] : place[1]] for other, place in numbers_in(text) if other != number and is_alike(place)]


def _pattern_of(value: str) -> str:
    """Empty if the value has no form by which another could be told, as a plain word has none."""
    if re.fullmatch(_ADDRESS, value):
        return _ADDRESS
    if re.fullmatch(_DATE, value):
        return _DATE
    if " " in value:  # as an address, or a person's name
        if not (re.search(r"\d", value) or re.fullmatch(r"(?:[A-Z][a-z]+ ?){2,4}", value)):
            return ""
        forms = {"number": r"\d{1,12}", "name": r"[A-Z][^\W\d]{0,30}(?: [A-Z][^\W\d]{0,30}){0,3}"}
        pieces = re.finditer(r"(?P<number>\d+)|(?P<name>[A-Z][^\W\d]*(?: [A-Z][^\W\d]*)*)|.", value)
        pattern = "".join(forms.get(piece.lastgroup or "") or re.escape(piece[0]) for piece in pieces)
        return pattern if re.search(r"\d", value) else r"(?<=[a-z,] )[A-Z][a-z]{1,30}(?: [A-Z][a-z]{1,30}){1,3}"
    if not re.search(r"\d", value):
        return ""
    prefix = re.match(r"#?[A-Za-z]+[-_]|", value)
    rest = value[prefix.end() :] if prefix else value
    return re.escape(value.removesuffix(rest)) + "".join("[A-Za-z0-9]" if c.isalnum() else re.escape(c) for c in rest)


def others_like(value: Scalar, source: Sighting, key: str, text: str) -> list[Scalar]:
    """`source` is where the value stood, and `key` is the name under which it was used."""
    text, needle = text[:_MAX_SEARCHED_CHARS], Needle(value)
    if (number := number_of(value)) is not None:
        return _other_numbers(number, source, key, text)
    if not (pattern := len(own := str(value).strip()) <= _MAX_CHARS and _pattern_of(own)):
        return []
    found = re.findall(rf"(?<![\w-])(?:{pattern})(?![\w-])", text)
    has_a_digit = bool(re.search(r"\d", own)) and "@" not in own
    return [each for each in found if not needle.span_in(each) and (not has_a_digit or re.search(r"\d", each))]
