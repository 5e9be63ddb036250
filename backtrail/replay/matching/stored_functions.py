"""Says whether a query of PostgreSQL's may write all the same: through a stored function, or by `SELECT INTO`.

Its text cannot show what a function does, so any but the common built-in ones may write.
"""

import re
from typing import Final

from backtrail.producers.capture.statements import verb_of, words_of

_QUERIES: Final = ("select", "with", "values")
_CALL: Final = re.compile(r"(?<!\w)(\w++)\"? ?\(")
_NAMED_COLUMNS: Final = re.compile(r"(?<!\w)(?:as|with|recursive) \w++(?= ?\()")  # of an alias, which is no function
_HARMLESS_FAMILY: Final = re.compile(
    r"(?:jsonb?|array|string|regexp|to|date|make|ts|st|percentile|bool|bit|stddev|var|generate|vector|current|has|pg_get)_\w+"
    r"|\w+_(?:distance|length|similarity|to_tsquery|agg|value|rank)|\w*(?:trim|range)"
)
_HARMLESS: Final = frozenset(
    """
    all and any array as between by case cast distinct else except exists filter from group having ilike in intersect
    is join lateral like limit materialized not offset on or over row select some then union using values when where
    cube rollup sets char character decimal float interval numeric time timestamp timestamptz varchar vector
    abs age avg cardinality ceil ceiling coalesce concat concat_ws count date decode encode every exp extract floor
    format gen_random_uuid greatest initcap lag lead least left length ln log lower lpad max md5 min mod now ntile nullif
    pg_typeof plainto_tsquery position power random rank repeat replace reverse right round row_number row_to_json rpad
    setweight sign similarity split_part sqrt starts_with strpos substr substring sum timezone translate trunc unaccent
    unnest upper version
    """.split()  # noqa: SIM905 - a list would take a line for each name
)


def hidden_write_in(system: str, sql: str) -> str:
    """In words, what of the query may write. Empty if nothing may."""
    if system != "postgresql" or verb_of(sql) not in _QUERIES:
        return ""
    words = words_of(sql)
    called = _CALL.findall(_NAMED_COLUMNS.sub("as", words))
    if other := next((name for name in called if not (name in _HARMLESS or _HARMLESS_FAMILY.fullmatch(name))), ""):
        return f"a query that calls {other}, which may write"
    return "a SELECT INTO, which makes a table" if " into " in words else ""
