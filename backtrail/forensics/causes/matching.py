"""Says whether a value stands in another, however either is spelled, and whether that could be by chance."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Final

from backtrail.evidence.contents import Scalar, leaves
from backtrail.evidence.words import WholeWords, folded, words_in

_NUMBER: Final = re.compile(r"(?<![\w.,/:-])-?(?:\d{1,3}(?:,\d{3}){1,5}|\d{1,18})(?:\.\d{1,12})?(?![\w/]|[.,:-]\d)")
_DATE: Final = re.compile(r"(\d{4})-(0[1-9]|1[0-2])-(\d\d)")
_MONTHS: Final = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MAY_BE_A_DATE: Final = re.compile(rf"\d{{4}}-\d\d-\d\d|{'|'.join(_MONTHS)}")  # of folded text
_TOKEN: Final = re.compile(
    r"[\w.+-]{1,64}@[\w-]{1,64}(?:\.[\w-]{1,64})+"
    r"|(?<!/)\d{1,4}/\d\d?(?:/\d{1,4})?(?![\w/])|\d\d?:\d\d(?::\d\d)?(?![\w:])"  # a date or a time is one value
    r"|\w(?:[\w-]|[.,](?=\d))*"
)
_MAX_NEEDLE_CHARS: Final = 2000
_NO_AMOUNT: Final = re.compile(r"(?i)(?:^|_|(?-i:(?<=[a-z])(?=[A-Z])))(?:id|no|number|code|zip|limit|page|offset|k)$")
_SPACED_DIGITS: Final = re.compile(r"\d(?:[ ()-]{0,2}\d){8,40}+")


def number_of(value: Scalar) -> float | None:
    """Also of text that is only a number, with any sign of a currency or a percentage. `007` is an id."""
    if not isinstance(value, str):
        return None if isinstance(value, bool) or (isinstance(value, int) and abs(value) >= 10**15) else float(value)
    text = value.strip(" $€£¥%") if len(value) < 40 else ""
    is_an_id = len(text) > 15 or re.match(r"0\d", text)
    return float(text.replace(",", "")) if _NUMBER.fullmatch(text) and not is_an_id else None


def numbers_in(text: str) -> Iterator[tuple[float, tuple[int, int]]]:
    """Each with its place. The digits of an id, a date or a time are no numbers."""
    return ((float(found[0].replace(",", "")), found.span()) for found in _NUMBER.finditer(text))


def long_numbers_in(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """The digits of each account or telephone number, however they are grouped, with its place."""
    return ((re.sub(r"\D", "", found[0]), found.span()) for found in _SPACED_DIGITS.finditer(text))


def is_distinctive(value: Scalar) -> bool:
    """Whether it is unlikely to turn up by chance. Small numbers, round ones, years and common words do."""
    if (number := number_of(value)) is not None:
        size = abs(number)
        if not size.is_integer():
            return size > 10 or round(size, 1) != size
        return not 1990 <= size <= 2050 if size >= 1000 else size > 100 and size % 100 != 0
    if not isinstance(value, str):
        return not isinstance(value, bool)  # a long id
    is_a_code = len(value) >= 4 and any(character.isdigit() or character == "@" for character in value)
    return is_a_code or len(value) >= 16 or (len(value) >= 5 and value.isupper()) or value.count(" ") >= 2


def is_an_amount(key: str, value: Scalar) -> bool:
    """Or a date: something to calculate with. A number under a key such as `order_id` is none."""
    return (number_of(value) is not None or bool(_DATE.fullmatch(str(value)))) and not _NO_AMOUNT.search(key)


def tokens_in(text: str) -> list[str]:
    """The ids, addresses, dates and amounts in a text."""

    def is_a_value(token: str) -> bool:
        if (number := number_of(token)) is not None:
            return abs(number) >= 10 or not number.is_integer()
        return is_distinctive(token) and (token.isupper() or bool(re.search(r"[\d@]", token)))

    return list(dict.fromkeys(filter(is_a_value, _TOKEN.findall(text))))


def shape_of(value: Scalar) -> tuple[int, str]:
    """Ids of one kind have the same length, and the same signs."""
    return len(text := str(value)), re.sub(r"[^\W_]", "", text)


class Needle:
    """A value to look for."""

    def __init__(self, value: Scalar) -> None:
        self.value, self.number = value, number_of(value)
        self._text = folded(str(value)).strip()

    @cached_property
    def _words(self) -> WholeWords:
        spellings = []
        if date := _DATE.fullmatch(self._text):
            month, day = rf"{_MONTHS[int(date[2]) - 1]}[a-z]*\.?", rf"0?{int(date[3])}(?:st|nd|rd|th)?"
            spellings += [rf"{self._text}t[\d:.]+z?", rf"{month} {day}", rf"{day} (?:of )?{month}"]
        text = self._text[:_MAX_NEEDLE_CHARS]
        text = text if "@" in text else text.replace("_", " ")  # `gift_card` is also written `gift card`
        return WholeWords(text, gap=r"[\s_]+", spellings=spellings, is_cut=len(self._text) > _MAX_NEEDLE_CHARS)

    @cached_property
    def digits(self) -> str:
        """If it is little more than one long number, which others may group otherwise."""
        found = [digits for digits, _ in long_numbers_in(self._text[:80])]
        is_little_more = len(found) == 1 and len(re.sub(r"\W", "", self._text)) <= len(found[0]) + 8
        return found[0] if is_little_more and not MAY_BE_A_DATE.match(self._text) and "." not in self._text else ""

    @property
    def is_a_date(self) -> bool:
        """Then it is also found in other words."""
        return bool(_DATE.fullmatch(self._text))

    @property
    def whole_words(self) -> set[bytes]:
        """Each of these is in any text that holds the value, unless that is a date or a number."""
        is_cut = len(self._text) > _MAX_NEEDLE_CHARS
        return words_in(self._text[:_MAX_NEEDLE_CHARS].rpartition(" ")[0] if is_cut else self._text)

    def equals(self, other: Scalar) -> bool:
        if self.number is not None:
            return self.number == number_of(other)
        if isinstance(other, float) and abs(other) >= 2**63 and re.fullmatch(r"-?[0-9]{19,40}", self._text):
            return float(self._text) == other  # a long id in a model's JSON is read as a float
        return self._text == folded(str(other)).strip()

    def span_in(self, other: Scalar) -> tuple[int, int] | None:
        """Where it stands in the other's text, as a whole word or number."""
        if self.equals(other):
            return 0, len(str(other))
        if not isinstance(other, str) or isinstance(self.value, bool) or not self._text:
            return None
        if self.number is not None:
            span = next((span for number, span in numbers_in(other) if number == self.number), None)
        else:
            span = self._words.span_in(other)
        if span is None and self.digits:
            regrouped = (at for digits, at in long_numbers_in(other) if digits == self.digits)
            return next((at for at in regrouped if other[at[0] : at[1]] not in self._text), None)
        return span

    def is_in(self, value: Any) -> bool:
        return any(self.span_in(leaf) for _, leaf in leaves(value))


def sentence_at(text: str, span: tuple[int, int]) -> str:
    """The sentence or line of a text that holds this place."""
    ends = [found.end() for found in re.finditer(r"[.!?。](?=\s)|\n", text)]
    start = max((end for end in ends if end <= span[0]), default=0)
    return text[start : min((end for end in ends if end >= span[1]), default=len(text))].strip()
