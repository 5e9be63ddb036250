"""A look-up that answers about somebody else, whose name only begins as the one that was asked for."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from backtrail.evidence.contents import Scalar, leaves
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.matching import is_an_amount, is_distinctive
from backtrail.forensics.causes.sightings import Sighting
from backtrail.forensics.causes.wording import quoted

_NAME: Final = re.compile(r".{3,79}\w")


class Namesake(NamedTuple):
    asked: str
    name: Sighting  # the longer one, in the result

    def is_about(self, sighting: Sighting) -> bool:
        """Whether this part of the result is in the namesake's own record."""
        return sighting.path[: len(self.name.path) - 1] == self.name.path[:-1]

    def __str__(self) -> str:
        return f"was asked for {quoted(self.asked)}, and answered about {quoted(self.name.value)}"


def namesakes_in(read: Call, result: Sequence[Sighting]) -> list[Namesake]:
    """The names that run on past an argument, within its last word. There are none if the result holds the argument too."""
    texts = [(each, each.value.casefold()) for each in result if isinstance(each.value, str) and not each.is_a_name]
    found: list[Namesake] = []
    for asked in (value for _, value in leaves(read.meant) if isinstance(value, str) and _NAME.fullmatch(value)):
        start = asked.casefold()
        if not is_an_amount("", asked) and all(text != start for _, text in texts):
            longer = (each for each, text in texts if text.startswith(start) and text[len(start)].isalnum())
            found += [Namesake(asked, each) for each in longer if _NAME.fullmatch(str(each.value))]
    return found


def namesake_behind(read: Call, result: Sequence[Sighting], wrong: Sighting, value: Scalar) -> Namesake | None:
    """If the wrong value says who was meant. A wrong price in the record of "apples" is no fault of a search for "apple"."""
    is_an_identity = is_distinctive(value) and not is_an_amount(wrong.key, value)
    about_it = (each for each in namesakes_in(read, result) if each.is_about(wrong))
    return next((each for each in about_it if is_an_identity or each.name.path == wrong.path), None)
