"""Notices that a library's own statements, which are no steps, now store or ask for other data."""

import os
import re
import sys
from itertools import zip_longest
from typing import Any, Final

from backtrail.evidence.contents import leaves
from backtrail.evidence.steps import Step
from backtrail.producers.capture.statements import verb_of
from backtrail.producers.port.gateway import ToolCall
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.requests import Request, normalised, recorded_request
from backtrail.replay.plan import Why
from backtrail.schemas.loose_json import members, text_of

_TIME: Final = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:")
_SINCE_THE_EPOCH: Final = re.compile(r"1[7-9]\d{8}(?:\d{3}){0,3}")  # in seconds, or any thousandth of them


def _is_a_time(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_TIME.match(value))
    return isinstance(value, float) or (isinstance(value, int) and bool(_SINCE_THE_EPOCH.fullmatch(str(value))))


def _keys_in(statement: Request) -> list[bytes]:
    values = (value for _, value in leaves(members(statement.tree).get("parameters")))
    return [normalised(value) for value in values if not _is_a_time(value)]


class LibraryStatements:
    def __init__(self, replay: ReplayState) -> None:
        self._replay = replay
        self._keys_made_up: set[tuple[bytes | None, bytes | None]] = set()  # as the original stored each, and as now

    def library_wrote(self, call: ToolCall, *, as_recorded: bool) -> None:
        """A library's own statements are no steps, but it may be storing the agent's data, as pandas does."""
        if self._replay.has_circumstances and call.circumstances and call.role == "database" and not as_recorded:
            statement = " ".join(str(call.arguments.get("statement", "")).split())[:60]
            self._replay.doubt(
                f"a library wrote other rows to {call.name} than it did in the original, with `{statement}`"
            )

    def _found_nothing(self, query: Step) -> bool:
        """It gave no row, or a count of none."""
        rows = members(self._replay.graph.value(query.end, "result")).get("rows") if query.end else None
        return not any(value for _, value in leaves(rows))

    def library_asked_otherwise(self, request: Request, answered_by: Step) -> None:
        """A library's statements may hold another time, or an id that this run has made up, and still mean the same.
        With another key they do not, as when a cache is asked for the answer to a new prompt."""
        if (
            not self._replay.has_circumstances
            or (recorded := recorded_request(self._replay.graph, answered_by)) is None
        ):
            return
        changes = {pair for pair in zip_longest(_keys_in(recorded), _keys_in(request)) if pair[0] != pair[1]}
        if not changes:  # as when only a time differs, which is the usual case
            return
        given = set(map(normalised, (*sys.argv, *os.environ.values())))
        is_a_query = verb_of(text_of(members(request.tree).get("statement"))) == "select"
        if not is_a_query or self._found_nothing(answered_by):
            self._keys_made_up |= {(old, new) for old, new in changes if new not in given}
        if is_a_query and changes - self._keys_made_up:
            what = f"a library asked {request.name} for other keys than it did, and got the original's rows"
            self._replay.note_reason(Why.OTHER_ROWS, what)
