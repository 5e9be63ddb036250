"""How well an evaluator's flags agree with what people thought."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Agreement(NamedTuple):
    """The runs that were found bad by both, by one alone, and by neither."""

    both: int
    only_flagged: int
    only_people: int
    neither: int

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def agreed(self) -> int:
        return self.both + self.neither

    @property
    def baseline(self) -> int:
        """How many would agree with an evaluator that always gave people's commoner answer."""
        return max(self.both + self.only_people, self.neither + self.only_flagged)

    @property
    def kappa(self) -> float | None:
        """Cohen's: 0 is chance and 1 is perfect. None if both always gave one and the same answer."""
        flagged, bad = self.both + self.only_flagged, self.both + self.only_people
        room = flagged * (self.total - bad) + bad * (self.total - flagged)
        return 2 * (self.both * self.neither - self.only_flagged * self.only_people) / room if room else None


def agreement_of(pairs: Iterable[tuple[bool, bool]]) -> Agreement:
    """Each pair says whether the evaluator flagged a run, and whether people found it bad."""
    counts = Counter(pairs)
    return Agreement(counts[True, True], counts[True, False], counts[False, True], counts[False, False])
