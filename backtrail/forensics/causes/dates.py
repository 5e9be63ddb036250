"""Dates such as 09/06/2027, whose day and month a reader can take the wrong way round."""

import re
from typing import Any, Final, NamedTuple

from backtrail.evidence.contents import Scalar, leaves

_IN_NUMBERS: Final = re.compile(r"(?<![\d./-])(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?![\d/-]|\.\d)")
_ISO: Final = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:[T ][\d:.+Z-]+)?")


class Reading(NamedTuple):
    written: str
    is_month_first: bool
    otherwise: str  # the date that it is in the other order

    def __str__(self) -> str:
        order = "month" if self.is_month_first else "day"
        return f"{self.written} read with the {order} first; in the other order it is {self.otherwise}"


def reading_behind(value: Scalar, given: Any) -> Reading | None:
    """If `value` is an ISO date that stands in `given` in numbers, and those would be another date in the other order."""
    if not (date := _ISO.fullmatch(str(value))) or date[2] == date[3] or int(date[3]) > 12:
        return None
    month, day = int(date[2]), int(date[3])
    for found in (found for _, leaf in leaves(given) for found in _IN_NUMBERS.finditer(str(leaf))):
        if {int(found[1]), int(found[3])} == {month, day} and date[1].endswith(found[4]):
            return Reading(found[0], int(found[1]) == month, f"{date[1]}-{date[3]}-{date[2]}")
    return None
