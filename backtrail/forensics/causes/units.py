"""Notices an amount that was said in one unit, and given to an argument that is named for another."""

import re
from typing import Final

# Each quantity's units, and the ways in which each is written.
_QUANTITIES: Final = (
    ("mm", "cm", "m metre metres meter meters", "km", "inch inches", "ft foot feet", "yd yards", "mi mile miles"),
    ("mg", "g gram grams", "kg kilo kilos", "tonne tonnes", "oz ounces", "lb lbs pounds"),
    ("ml", "l litre litres liter liters", "gal gallon gallons"),
    ("ms", "s seconds", "min mins minutes", "h hour hours", "day days", "week weeks", "month months"),
    ("celsius", "fahrenheit"),
    ("usd dollars", "eur euros", "gbp", "jpy yen", "chf"),
)
_UNITS: Final = {
    word: (quantity, unit) for quantity, units in enumerate(_QUANTITIES) for unit in units for word in unit.split()
}


def other_unit(text: str, span: tuple[int, int], argument: str) -> str:
    """The unit that follows the number in `text`, if the argument's name ends in another of the same quantity."""
    said = re.match(r"[ -]?([A-Za-z]{1,12})\b", text[span[1] : span[1] + 16])
    named = _UNITS.get(re.split(r"_|(?<=[a-z])(?=[A-Z])", argument)[-1].lower())
    unit = _UNITS.get(said[1].lower()) if said else None
    return said[1] if said and unit and named and unit[0] == named[0] and unit != named else ""
