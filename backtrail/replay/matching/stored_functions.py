"""Says whether a query of PostgreSQL's may write all the same: through a stored function, or by `SELECT INTO`.

Its text cannot show what a function does, so any but the common built-in ones may write.
"""

import re
from typing import Final

from backtrail.producers.capture.statements import verb_of, words_of

_QUERIES: Final = ("select", "with", "values")
_CALL: Final = re.compile(r"(?<!\w)(\w++)\"? ?\(")
_NAMED_COLUMNS: Final = re.compile(r"(?<!\w)(?:as|with|recursive) \w++(?= ?\()")  # of an alias, which is no function
# Only beginnings that no name of a user's would have. `make_` and `generate_` also begin functions that write.
_HARMLESS_FAMILY: Final = re.compile(r"(?:jsonb?|array|regexp|percentile|stddev|pg_get)_\w+")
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
    bit_length bool_and bool_or btrim char_length cosine_distance current_database current_schema current_setting
    date_bin date_part date_trunc daterange dense_rank first_value generate_series int4range l2_distance last_value
    ltrim make_date make_interval make_timestamp numrange octet_length percent_rank rtrim string_agg string_to_array
    to_char to_date to_json to_jsonb to_number to_regclass to_regtype to_timestamp to_tsquery to_tsvector trim
    ts_headline ts_rank ts_rank_cd tsrange tstzrange websearch_to_tsquery word_similarity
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
