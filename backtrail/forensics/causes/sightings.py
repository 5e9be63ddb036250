"""One place where a run met a value, and the amounts that stand there."""

import re
from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

from backtrail.evidence.contents import Path, Scalar, Source
from backtrail.forensics.causes.matching import number_of, numbers_in
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event

Cause = Literal["input", "data", "tool", "model", "code", "release", "context", "omission"]

_PERCENT_KEY: Final = re.compile(r"(?i)percent|pct|rate\b|share|ratio|fraction|discount")
_NO_AMOUNTS: Final = ("lastrowid", "rowcount", "id", "status_code")
_PERCENT_SIGN: Final = re.compile(r"(?i)\s?(?:%|per ?cent)")


class Sighting(NamedTuple):
    run_id: str
    event: Event[Body]
    step: int | None
    cause: Cause
    source: Source
    path: Path  # within the event's payload
    value: Scalar
    is_a_name: bool = False  # the value is the name of an object's member, where ids often stand

    @property
    def key(self) -> str:
        return key_of(self.path)


def key_of(path: Path) -> str:
    """The name that a value stands under."""
    return next((part for part in reversed(path) if isinstance(part, str)), "")


class Operand(NamedTuple):
    number: float
    is_percentage: bool
    sighting: Sighting
    span: tuple[int, int] | None = None  # if it stands within a text

    def __str__(self) -> str:
        return f"{self.number:.12g}{'%' * self.is_percentage}"

    @property
    def as_given(self) -> Scalar:
        return str(self.sighting.value)[self.span[0] : self.span[1]] if self.span else self.sighting.value

    def is_read_from(self, other: "Operand") -> bool:
        """Whether both are the same number of the same text, which can be read as a share and as a factor."""
        return self.sighting is other.sighting and self.span == other.span


def operands_in(sighting: Sighting) -> Iterator[Operand]:
    """The amounts there that somebody gave, and from which another could be worked out."""
    if sighting.cause not in ("input", "data", "release") or sighting.is_a_name or sighting.key in _NO_AMOUNTS:
        return
    if "usage" in sighting.path and any(isinstance(part, int) for part in sighting.path):  # a saved message's tokens
        return
    text = str(sighting.value)
    if (number := number_of(sighting.value)) is not None:
        is_percentage = text.endswith("%") or bool(_PERCENT_KEY.search(sighting.key) and 0 < number <= 100)
        scaled = number * 100 if is_percentage and number <= 1 and not text.endswith("%") else number
        is_a_factor = is_percentage and not text.endswith("%")  # as an exchange rate is
        is_a_share = is_percentage and (not is_a_factor or round(scaled, 1) == round(scaled, 6) or scaled < 30)
        found = [Operand(scaled, True, sighting)] * is_a_share
        found += [Operand(number, False, sighting)] * (is_a_factor or not is_percentage)
    else:
        found = [Operand(n, bool(_PERCENT_SIGN.match(text, span[1])), sighting, span) for n, span in numbers_in(text)]
    yield from (operand for operand in found if operand.number > 0)
