"""Cells of CSV that a spreadsheet will open."""

import re
from typing import Final

from backtrail.schemas.loose_json import text_of

_BEGINS_A_FORMULA: Final = re.compile(r"\s*[=+@＝＋－＠-]|[\t\r]")


def text_cell(value: object) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    text = text_of(value)
    return f"'{text}" if _BEGINS_A_FORMULA.match(text) else text
