"""Explains an amount that nobody gave as one or two steps of arithmetic on amounts that somebody did.

With enough numbers some sum always fits, so an explanation counts only if few others would come as near by chance.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import combinations, permutations, product
from typing import Final, NamedTuple

from backtrail.forensics.causes.knowledge import Known
from backtrail.forensics.causes.sightings import Operand

_MAX_OPERANDS: Final = 150  # the latest
_MAX_FACTORS: Final = 50
_OPERANDS_OF_TWO_STEPS: Final = (5, 8, 11)  # each in turn, since the chance of a false fit grows fast
_UNITS: Final = (1, 100, 0.01)  # the same, cents for dollars, and dollars for cents
_SMALL_CHANCE: Final = 0.1
_EXACTLY: Final = 0.0051  # to the cent


class Working(NamedTuple):
    result: float
    template: str
    operands: tuple[Operand, ...]
    chance: float = 0.0  # that some sum of this kind would fit an amount of this size

    def __str__(self) -> str:
        return self.template.format(*self.operands)

    @property
    def is_sure(self) -> bool:
        return self.chance <= _SMALL_CHANCE


_USES_OF_A_SHARE: Final[Sequence[tuple[str, Callable[[float], float]]]] = (
    ("{0} of {1}", lambda share: share),
    ("{1} less {0}", lambda share: 1 - share),
    ("{1} plus {0}", lambda share: 1 + share),
)


def _range_near(amount: float) -> tuple[float, float]:
    return amount / 2, amount * 1.5


def _amounts(operands: Sequence[Operand]) -> list[Operand]:
    return [operand for operand in operands if not operand.is_percentage]


def _percentages(operands: Sequence[Operand]) -> Iterator[Working]:
    amounts = sorted(_amounts(operands), key=lambda operand: operand.span is not None)
    shares = [operand for operand in operands if operand.is_percentage and operand.number != 100]
    for unit, amount, (template, factor) in product(_UNITS, amounts, _USES_OF_A_SHARE):
        for share in (share for share in shares if not share.is_read_from(amount)):
            yield Working(amount.number * factor(share.number / 100) * unit, template, (share, amount))


def _conversions(operands: Sequence[Operand]) -> Iterator[Working]:
    for amount in (operand for operand in _amounts(operands) if operand.number >= 5):
        yield Working(amount.number * 100, "{0} in cents", (amount,))
        yield Working(amount.number / 100, "{0} cents", (amount,))


def _sums(operands: Sequence[Operand], amount: float) -> Iterator[Working]:
    """There are some 20,000, so only those that `_fitting` would look at are made."""
    low, high = _range_near(amount)
    for (x, one), (y, other) in permutations([(each.number, each) for each in _amounts(operands)], 2):
        if low < x - y < high:
            yield Working(x - y, "{1} less {0}", (other, one))
        # A policy gives a fee in dollars, and a record gives a price in cents.
        if low < x - 100 * y < high and other.span and not one.span:
            yield Working(x - 100 * y, "{1} less {0} in cents", (other, one))
        if x > y:
            if low < x + y < high:
                yield Working(x + y, "{1} plus {0}", (other, one))
            if low < x * y < high and y.is_integer() and 1 < y <= 100:
                yield Working(x * y, "{0} times {1}", (one, other))


def _in_each_unit(workings: Iterable[Working]) -> Iterator[Working]:
    for working in workings:
        yield working
        yield Working(working.result * 100, f"{working.template}, in cents", working.operands)
        yield Working(working.result / 100, f"{working.template}, in hundreds", working.operands)


def _products(operands: Sequence[Operand]) -> Iterator[Working]:
    """With a rate, a weight or a price for each unit."""
    factors = [operand for operand in _amounts(operands)[-_MAX_FACTORS:] if operand.number not in (1, 100)]
    for pair in combinations(factors, 2):
        small, large = sorted(pair, key=lambda operand: operand.number)
        yield Working(large.number * small.number, "{0} times {1}", (large, small))
        yield Working(large.number / small.number, "{0} divided by {1}", (large, small))


def _carried_on(working: Working, operands: Sequence[Operand]) -> Iterator[Working]:
    """One more step, with an operand that has not been used."""
    so_far, number = working.result, f"{{{len(working.operands)}}}"
    said = f"{working.template}{',' * (len(working.operands) > 1)}"
    for operand in (each for each in operands if not any(each.is_read_from(used) for used in working.operands)):
        if operand.is_percentage:
            share = operand.number / 100
            ways = [("times", so_far * share), ("less", so_far * (1 - share)), ("plus", so_far * (1 + share))]
        else:
            ways = [("plus", so_far + operand.number), ("less", so_far - operand.number)]
            ways += [("times", so_far * operand.number)] * (operand.number != 1)
        for word, result in ways:
            yield Working(result, f"{said} {word} {number}", (*working.operands, operand))


def _two_steps(operands: Sequence[Operand]) -> Iterator[Working]:
    for start in (Working(amount.number, "{0}", (amount,)) for amount in _amounts(operands)):
        for halfway in (each for each in _carried_on(start, operands) if each.result > 0):
            yield from _carried_on(halfway, operands)


def _bills(operands: Sequence[Operand]) -> Iterator[Working]:
    """A count times a price, and two fees. Or a count times a price that is itself a rate and a fee."""
    amounts = _amounts(operands)
    for count, price in permutations(amounts, 2):
        fees = [each for each in amounts if not (each.is_read_from(count) or each.is_read_from(price))]
        for one, other in permutations(fees, 2) if count.number.is_integer() and count.number > 1 else ():
            if one.number < other.number:
                total = count.number * price.number + one.number + other.number
                yield Working(total, "{0} times {1}, plus {2}, plus {3}", (count, price, one, other))
            if one.number > price.number:
                total = (one.number * price.number + other.number) * count.number
                yield Working(total, "{0} times {1}, plus {2}, times {3}", (one, price, other, count))


def _oddness(working: Working) -> int:
    """Of two sums that fit, one that multiplies by a count is likelier than one that multiplies two prices."""
    fractions = sum(not (each.is_percentage or each.number.is_integer()) for each in working.operands)
    return int("times" in working.template and fractions == len(working.operands))


def _chance_of_an_exact_fit(amount: float, results: Collection[float]) -> float:
    """A round amount is fitted only by the results that are as round."""
    grain = next((each for each in (100, 10, 1) if amount % each == 0), 0.01)
    return sum(grain < 1 or result % grain == 0 for result in results) * grain / amount


def _fitting(amount: float, workings: Iterable[Working], max_chance: float, *, may_be_cut: bool) -> Working | None:
    """With `may_be_cut`, the amount may have been rounded either way."""
    grain = 1 if amount.is_integer() else 0.01
    low, high = _range_near(amount)
    near = [working for working in workings if low < working.result < high]
    rounding = grain * 0.99 if may_be_cut and amount >= 100 * grain else _EXACTLY
    near = [each for each in near if all(abs(each.result - operand.number) >= rounding for operand in each.operands)]
    best = min(near, key=lambda working: (round(abs(working.result - amount), 6), _oddness(working)), default=None)
    if best is None or abs(best.result - amount) >= rounding:
        return None
    results = {round(working.result, 2) for working in near}
    is_exact = len(best.operands) > 2 and abs(best.result - amount) < _EXACTLY
    chance = _chance_of_an_exact_fit(amount, results) if is_exact else len(results) * grain / amount
    return best._replace(chance=chance) if chance <= max_chance else None


def working_of(amount: float, known: Known, *, only_simple: bool = False) -> Working | None:
    """`only_simple` is for an amount that has a source already, and leaves out products and second steps."""
    if amount <= 0:
        return None
    # Round amounts are made from round amounts far more often than their size suggests.
    operands, is_round = known.latest_operands(_MAX_OPERANDS), amount < 1000 and amount % 10 == 0
    kinds = (
        (_conversions(operands), _SMALL_CHANCE, False),
        (_percentages(operands), 0.5, True),
        (_sums(operands, amount), 0.25, False),
        (() if only_simple or is_round else _in_each_unit(_products(operands)), _SMALL_CHANCE, True),
    )
    doubtful = None
    for workings, max_chance, may_be_cut in kinds:
        if (found := _fitting(amount, workings, max_chance, may_be_cut=may_be_cut)) and found.is_sure:
            return found
        doubtful = doubtful or found
    odd = None
    for count in () if only_simple else dict.fromkeys(min(each, len(operands)) for each in _OPERANDS_OF_TWO_STEPS):
        found = _fitting(amount, _in_each_unit(_two_steps(operands[-count:])), _SMALL_CHANCE, may_be_cut=not is_round)
        if found and not _oddness(found):
            return found
        odd = odd or found
    bills = () if only_simple else _bills(operands[-_OPERANDS_OF_TWO_STEPS[-1] :])
    return odd or _fitting(amount, bills, _SMALL_CHANCE, may_be_cut=False) or doubtful
