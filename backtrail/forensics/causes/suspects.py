"""Names the steps at which a run may have gone wrong, from its own values, failures and findings.

These are observations. A suspect's weight only orders it among the others, and is no probability.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import Cause, History, Sighting


class Weight(IntEnum):
    """How strongly each kind of sign points at a step."""

    TESTED = 100
    PLAIN_FAULT = 90  # an error was hidden, or the code did not do what it was asked
    CONTRAST = 80
    LIKELY = 70
    SOURCE = 60  # the wrong value first appeared here
    DOUBTFUL = 50
    DECISION = 40  # nothing is known against it, but it changed something
    UNSUPPORTED = 30  # it is odd, but no side effect is known to rest on it
    PASSED_ON = 20
    CLEARED = 10  # good runs did the same


@dataclass(frozen=True)
class Suspect:
    run_id: str
    event: str
    step: int | None
    cause: Cause
    reason: str
    weight: Weight
    effect_step: int | None = None  # of the side effect that it led to
    tested: bool = False

    @classmethod
    def at(cls, sighting: Sighting, reason: str, weight: Weight) -> "Suspect":
        return cls(sighting.run_id, sighting.event.id, sighting.step, sighting.cause, reason, weight)

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "weight"}


def ranked(suspects: Iterable[Suspect]) -> list[Suspect]:
    """The weightiest first, each event once. Equals stay in the order in which they were found."""
    best: dict[tuple[str, str], Suspect] = {}
    for suspect in sorted(suspects, key=lambda suspect: -suspect.weight):
        best.setdefault((suspect.run_id, suspect.event), suspect)
    return list(best.values())


def decision_behind(history: History, call: Call, reason: str, weight: Weight) -> Suspect:
    """The model call that asked for this one or, if none did, the code that made it."""
    step = call.asker or call.step
    cause: Cause = "model" if call.asker else "code"
    effect = call.step.number if call.is_effect else None
    return Suspect(history.run_id, step.start.id, step.number, cause, reason, weight, effect)
