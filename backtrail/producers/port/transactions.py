"""Follows what each connection's open transaction holds, so that a rollback can say how much it undoes.

Savepoints are no steps, and neither is a rollback that undoes nothing. A replay would otherwise not notice when one goes.
"""

from dataclasses import dataclass, field
from typing import Final

UNDONE: Final = "number of writes that it undoes"
AFTER_A_FAILURE: Final = "failure before it, which only a rollback clears"
BESIDE_ANOTHER: Final = "open transaction on another connection, whose writes it cannot see and may wait for"
AUTOCOMMIT: Final = "autocommit"
NEVER_COMMITTED: Final = "the number of writes that it never commits"
COUNT_OF_CHANGES: Final = "sqlite3.total_changes"
_MAX_SAVEPOINTS: Final = 1000


@dataclass
class Transaction:
    writes: int = 0
    lane: str = ""  # the thread or task that made the last of them
    begun_by: str = ""  # "begin" or "savepoint", if the run's own statement began it
    has_failed: bool = False  # PostgreSQL then refuses every statement but a rollback
    savepoints: list[tuple[str, int]] = field(default_factory=list)  # each name, and the writes before it

    def set_savepoint(self, name: str) -> None:
        self.savepoints = [*self.savepoints[-_MAX_SAVEPOINTS:], (name, self.writes)]

    def release(self, name: str) -> None:
        if (place := self._place_of(name)) is not None:
            del self.savepoints[place:]
            if self.begun_by == "savepoint" and not self.savepoints:  # which SQLite takes for a commit
                self.begun_by, self.writes = "", 0

    def roll_back_to(self, name: str) -> int:
        """Returns the number of writes that are undone. A savepoint from before the run precedes them all."""
        place, held = self._place_of(name), self.writes
        self.savepoints = [] if place is None else self.savepoints[: place + 1]
        self.writes, self.has_failed = self.savepoints[-1][1] if self.savepoints else 0, False
        return held - self.writes

    def _place_of(self, name: str) -> int | None:
        return max((place for place, (each, _) in enumerate(self.savepoints) if each == name), default=None)
