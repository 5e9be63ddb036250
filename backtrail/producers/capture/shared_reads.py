"""Gathers the small queries of a loop into one step, where each would otherwise cost two events.

The step is written before the run's next call of any other kind, so no side effect is on disk without the reads that led to it.
"""

import math
import os
import threading
from collections.abc import Sequence
from itertools import chain
from time import monotonic
from typing import Any, Final

import orjson

from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.gateway import Lane, Live, Scope, ToolCall
from backtrail.producers.port.scope import current, current_lane
from backtrail.producers.values.encoding import Encoded
from backtrail.schemas.bodies import RETURNED, SHARED_READS

ALONE: Final = 20  # so many runs of one statement are steps of their own
QUICK_S: Final = 0.01  # a slower query stays a step of its own, which can be seen while it is under way
_MAX_READS: Final = 1000
_MAX_BYTES: Final = 256 * 1024
_MAX_WAIT_S: Final = 1.0
_PLAIN: Final = frozenset((str, int, float, bool, type(None)))
_MAX_STATEMENTS: Final = 1000  # that one run counts


def _is_plain(values: Sequence[Any]) -> bool:
    """Whether JSON gives them back as they are, and nobody can change them meanwhile."""
    kinds = set(map(type, values))
    return kinds <= _PLAIN and (float not in kinds or all(math.isfinite(v) for v in values if type(v) is float))


def _as_json(parameters: Any) -> bytes | None:
    """In `value.v1`, as a statement that is recorded alone has them."""
    kind = type(parameters)
    if not parameters:
        return b"null"
    if kind is tuple and _is_plain(parameters):
        return b'{"$":"tuple","v":%s}' % orjson.dumps(parameters)
    is_a_table = kind is dict and "$" not in parameters and _is_plain(list(parameters.values()))
    return orjson.dumps(parameters) if is_a_table or (kind is list and _is_plain(parameters)) else None


class SharedReads:
    """Those of one thread or task, within one call."""

    def __init__(self, scope: Scope, lane: Lane, system: str) -> None:
        self.scope, self._lane, self._system = scope, lane, system
        self.pid, self._mutex = os.getpid(), threading.RLock()
        self._begin()

    def _begin(self) -> None:
        self._shapes: dict[tuple[Any, ...], int] = {}  # each statement with its columns and facts, numbered
        self._asked: list[bytes] = []
        self._rows: list[bytes] = []
        self._size, self._due_s = 0, math.inf

    def add(self, sql: str, parameters: Any, columns: Sequence[str], rows: Sequence[Any], facts: Any) -> bool:
        """False if this read must be a step of its own."""
        try:
            given = _as_json(parameters)
            if given is None or "$" in columns or not _is_plain(rows[0] if len(rows) == 1 else list(chain(*rows))):
                return False
            named = [dict(zip(columns, row, strict=True)) for row in rows]
            found = orjson.dumps(named)
        except TypeError:  # a lone surrogate, or an integer past 64 bits
            return False
        if (named and len(named[0]) < len(columns)) or len(found) > _MAX_BYTES:
            return False
        with self._mutex:
            if not self._asked:
                self.scope.gateway.memo.unwritten[self], self._due_s = self.write, monotonic() + _MAX_WAIT_S
            shape = self._shapes.setdefault((sql, tuple(columns), *facts.items()), len(self._shapes))
            self._asked.append(b"[%d,%s]" % (shape, given))
            self._rows.append(found)
            self._size += len(given) + len(found)
            is_due = len(self._asked) >= _MAX_READS or self._size > _MAX_BYTES or monotonic() > self._due_s
        if is_due:
            self.write()
        return True

    def write(self) -> None:
        gateway = self.scope.gateway
        if self.pid != os.getpid():  # these are a parent's reads, and it writes them
            gateway.memo.unwritten.pop(self, None)
            return
        with self._mutex:
            gateway.memo.unwritten.pop(self, None)
            shapes, asked, rows = list(self._shapes), self._asked, self._rows
            self._begin()
        with contained("a loop of queries", gateway):
            if asked:
                arguments = {"statements": [sql for sql, *_ in shapes], SHARED_READS: _listed(asked)}
                tables = [{"columns": list(columns), **dict(facts)} for _, columns, *facts in shapes]
                ticket = gateway.call(self.scope, ToolCall(self._system, arguments, role="database", lane=self._lane))
                if isinstance(ticket, Live):
                    ticket.end(RETURNED, {"tables": tables, SHARED_READS: _listed(rows)})


def _listed(items: Sequence[bytes]) -> Encoded:
    return Encoded(b"[%s]" % b",".join(items), lossy=False)


def count_quick_read(sql: str) -> None:
    """The user's own code has run this query, and it was recorded alone."""
    if (scope := current()) and not scope.gateway.replay:
        counts = scope.gateway.memo.quick_reads
        if sql in counts or len(counts) < _MAX_STATEMENTS:
            counts[sql] = counts.get(sql, 0) + 1


def reads_to_join(system: str, sql: str) -> SharedReads | None:
    """None unless this query has often been quick in this run."""
    scope = current()
    if scope is None or scope.gateway.memo.quick_reads.get(sql, 0) < ALONE or scope.gateway.closed:
        return None
    lane = current_lane(scope)
    shared: SharedReads | None = lane.shared_reads
    if shared is None or shared.scope is not scope or shared.pid != os.getpid():
        shared = lane.shared_reads = SharedReads(scope, lane, system)
    return shared
