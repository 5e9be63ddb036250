"""Says whether a query may call a function of the program's, which must run just as often as it would unrecorded."""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Final

from backtrail.producers.capture.statements import words_of
from backtrail.producers.port.scope import entered

_CALL: Final = re.compile(r"(?<!\w)(\w++)[\"`\]]? ?\(")
_CALLING_OPCODES: Final = ("Function", "PureFunc", "AggStep")
_DRAWING: Final = frozenset({"random", "randomblob"})
_AFTER_A_NAME: Final = re.compile(r"(?<!\w)(?:into|with|recursive) [\w\"`.]++")  # a table's columns may follow these
_BEFORE_A_BRACKET: Final = frozenset(
    """
    all and as between by case cast distinct else escape except exists filter from having in intersect is join
    json_each json_tree limit materialized not offset on or over returning select set then union using values when where
    conflict table_info table_xinfo index_list index_info foreign_key_list
    """.split()  # noqa: SIM905 - a list would take a line for each name
)


class Functions:
    """A program may have made its functions before the recorder was loaded, so any that SQLite lacks is taken for one."""

    def __init__(self, module: Any) -> None:
        self._connect = module.Connection

    @cached_property
    def _known(self) -> frozenset[str]:
        with entered(None), closing(self._connect(":memory:")) as empty:
            return _BEFORE_A_BRACKET | {name for name, *_ in empty.execute("PRAGMA function_list")}

    def may_call_python(self, sql: str) -> bool:
        if "(" not in sql:
            return False
        return not self._known.issuperset(_CALL.findall(_AFTER_A_NAME.sub("", words_of(sql))))

    def are_repeatable(self, program: Iterable[Sequence[Any]]) -> bool:
        """`program` is what EXPLAIN gives for a query, so it also shows the functions that a view calls."""
        names = {str(row[5]).partition("(")[0].lower() for row in program if row[1] in _CALLING_OPCODES}
        return names <= self._known - _DRAWING
