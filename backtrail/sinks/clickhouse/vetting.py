"""Decides whether a query reads the views and nothing else, so that people with only a token may run it.

ClickHouse itself parses the query. Every kind of node and every function must be on a list here, so what a later
version of ClickHouse adds is refused.
"""

import re
from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from backtrail.errors import InputError

_NODES: Final = frozenset(
    """SelectWithUnionQuery SelectIntersectExceptQuery SelectQuery ExpressionList TablesInSelectQuery
    TablesInSelectQueryElement TableExpression TableIdentifier TableJoin ArrayJoin Subquery WithElement Identifier Literal
    Function Asterisk QualifiedAsterisk OrderByElement WindowDefinition WindowListElement""".split()  # noqa: SIM905
)
_FUNCTIONS: Final = re.compile(
    r"""and|or|not|xor|if|multiIf|caseWithExpression|transform|(not)?(Equals|In|I?Like|Empty)|(less|greater)(OrEquals)?
    |plus|minus|multiply|divide|modulo|negate|intDiv|abs|round|floor|ceil|sqrt|pow|exp|log|log2|log10|least|greatest
    |is(Not)?Null|isNaN|isFinite|ifNull|nullIf|coalesce|assumeNotNull|_?cast|exists|lambda|tuple|tupleElement|untuple
    |array|array(Element|Join|Map|Filter|Exists|All|Count|Sum|Avg|Min|Max|Sort|Distinct|Uniq|Slice|Concat|StringConcat
    |First|Last|Intersect|Flatten|Enumerate|Zip|Compact|Reverse)|has|hasAny|hasAll|indexOf|countEqual|length|lengthUTF8
    |map|map(Keys|Values|Contains)|JSON(Has|Length|Type|Extract\w*)|to(U?Int|Float|Decimal)\d+(OrNull|OrZero)?
    |to(String|Bool|JSONString|Date|DateTime|DateTime64|Year|Month|Monday|Hour|Minute|Second|UnixTimestamp|TimeZone)
    |to(StartOf|Interval|DayOf)\w+|now|now64|today|yesterday|date_?(Diff|Trunc|Add|Sub)|formatDateTime
    |parseDateTime\w*|(add|subtract)(Seconds|Minutes|Hours|Days|Weeks|Months)|(lower|upper|substring|left|right)(UTF8)?
    |concat|concatWithSeparator|trim(Both|Left|Right)?|startsWith|endsWith|position(CaseInsensitive)?(UTF8)?|match
    |extract(All)?|replace(One|All|RegexpOne|RegexpAll)?|splitBy(Char|String)|hex|row_number|rank|dense_rank|lag|lead
    |(lag|lead)InFrame|(first|last)_value|(count|sum|avg|min|max|any|anyLast|argMin|argMax|uniq|uniqExact|median|topK
    |quantiles?(Exact)?|groupArray|groupUniqArray|sumMap|stddevPop|stddevSamp|varPop|varSamp|corr)(Array)?(Distinct)?(If)?""",
    re.VERBOSE | re.IGNORECASE,
)
_NODE: Final = re.compile(r" *(\w+) ?(.*?)(?: \(alias .*)?(?: \(children \d+\))?")


class Catalogue(NamedTuple):
    views: Collection[str]  # that may be read
    others: Collection[str]  # the database's other tables and views
    databases: Collection[str]


def check_text(sql: str) -> None:
    """The tree is read line by line, so no name in it may hold a line break."""
    if re.search(r"`[^`]*\\", sql):
        raise InputError("a query may not have a backslash after a quoted name; use plain names")


def check_tree(lines: Sequence[str], catalogue: Catalogue) -> None:
    """`lines` are those of EXPLAIN AST."""
    readable, before = f"it can read only the views: {', '.join(sorted(catalogue.views))}", ""
    for line in lines:
        found = _NODE.fullmatch(line)
        kind, name = found.groups() if found else (line.strip()[:40], "")
        if kind not in _NODES:
            what = "SETTINGS" if kind == "Set" else kind
            raise InputError(f"the query may only be a plain SELECT, without {what}")
        if kind == "Function" and before == "TableExpression":
            raise InputError(f"the query uses the table function {name}, but {readable}")
        if kind == "Function" and not _FUNCTIONS.fullmatch(name):
            raise InputError(f"the function {name} is not among the common ones that this query may use")
        # `x IN name` reads a table too. A name that no table has belongs to a WITH, or ClickHouse refuses it.
        first, dot, _ = name.partition(".")
        is_elsewhere = dot and (kind == "TableIdentifier" or first in catalogue.databases)
        if kind.endswith("Identifier") and (name in catalogue.others or is_elsewhere):
            raise InputError(f"the query names {name}, but {readable}")
        before = kind
