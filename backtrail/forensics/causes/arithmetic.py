"""Explains an amount that nobody gave as one step of arithmetic on amounts that somebody did.

With enough numbers some sum always fits, so an explanation counts only if few others would come as near by chance.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations, product
from typing import Final, NamedTuple

from backtrail.forensics.causes.knowledge import Known
from backtrail.forensics.causes.sightings import Operand

_MAX_OPERANDS: Final = 150  # the latest
_UNITS: Final = (1, 100, 0.01)  # the same, cents for dollars, and dollars for cents


class Working(NamedTuple):
    result: float
    template: str
    operands: tuple[Operand, ...]

    def __str__(self) -> str:
        return self.template.format(*self.operands)


def _percentages(operands: Sequence[Operand]) -> Iterator[Working]:
    amounts = sorted((o for o in operands if not o.is_percentage), key=lambda operand: operand.span is not None)
    shares = [operand for operand in operands if operand.is_percentage and operand.number != 100]
    for unit, amount, (template, factor) in product(_UNITS, amounts, _USES_OF_A_SHARE):
        for share in shares:
            yield Working(amount.number * factor(share.number / 100) * unit, template, (share, amount))


_USES_OF_A_SHARE: Final[Sequence[tuple[str, Callable[[float], float]]]] = (
    ("{0} of {1}", lambda share: share),
    ("{1} less {0}", lambda share: 1 - share),
    ("{1} plus {0}", lambda share: 1 + share),
)


def _conversions(operands: Sequence[Operand]) -> Iterator[Working]:
    for amount in (operand for operand in operands if not operand.is_percentage and operand.number >= 5):
        yield Working(amount.number * 100, "{0} in cents", (amount,))
        yield Working(amount.number / 100, "{0} cents", (amount,))


def _sums(operands: Sequence[Operand]) -> Iterator[Working]:
    for one, other in permutations([operand for operand in operands if not operand.is_percentage], 2):
        yield Working(one.number - other.number, "{1} less {0}", (other, one))
        if other.span and not one.span:  # a policy gives a fee in dollars, and a record gives a price in cents
            yield Working(one.number - 100 * other.number, "{1} less {0} in cents", (other, one))
        if one.number > other.number:
            yield Working(one.number + other.number, "{1} plus {0}", (other, one))
            if other.number.is_integer() and 1 < other.number <= 100:
                yield Working(one.number * other.number, "{0} times {1}", (one, other))


def working_of(amount: float, known: Known) -> Working | None:
    if amount <= 0:
        return None
    operands, grain = known.latest_operands(_MAX_OPERANDS), 1 if amount.is_integer() else 0.01
    for workings, max_chance in ((_percentages, 0.5), (_conversions, 0.1), (_sums, 0.25)):
        near = [working for working in workings(operands) if amount / 2 < working.result < amount * 1.5]
        rounding = grain * 0.99 if workings is _percentages and amount >= 100 * grain else 0.0051
        fitting = [working for working in near if abs(working.result - amount) < rounding]
        if fitting and len({round(working.result, 2) for working in near}) * grain / amount <= max_chance:
            return min(fitting, key=lambda working: round(abs(working.result - amount), 6))
    return None
