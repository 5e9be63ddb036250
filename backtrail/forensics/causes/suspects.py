"""Names the steps at which a run may have gone wrong, from its own values, failures and findings.

A suspect is a guess unless it is `shown`: then its reason gives a chain of evidence from what is wrong to that step.
A suspect's weight only orders it among the others, and is no probability.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.sightings import Cause, Sighting


class Weight(IntEnum):
    """How strongly each kind of sign points at a step."""

    TESTED = 100
    PLAIN_FAULT = 90  # an error was hidden, or the code did not do what it was asked
    CONTRAST = 80
    LIKELY = 70
    SOURCE = 60  # the wrong value first appeared here
    DOUBTFUL = 50
    DECISION = 40  # nothing is known against the step, but it changed something
    UNSUPPORTED = 30  # the step is odd, but no side effect is known to rest on it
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
    effect_step: int | None = None  # the step of the side effect that the suspect led to
    tested: bool = False
    shown: bool = False
    name: str = ""  # the tool that the suspect concerns, if any
    place: str = ""  # what the event is, in words, if it belongs to no step

    @classmethod
    def at(cls, sighting: Sighting, reason: str, weight: Weight, *, shown: bool = False) -> "Suspect":
        return cls(sighting.run_id, sighting.event.id, sighting.step, sighting.cause, reason, weight, shown=shown)

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("weight", "place")}


def ranked(suspects: Iterable[Suspect]) -> list[Suspect]:
    """The weightiest first, each event once. Equals stay in the order in which they were found.

    Where a guess outweighs a chain of evidence for the same event and cause, the suspect gives both.
    """
    best: dict[tuple[str, str], Suspect] = {}
    for suspect in sorted(suspects, key=lambda suspect: -suspect.weight):
        known = best.setdefault(slot := (suspect.run_id, suspect.event), suspect)
        if suspect.shown and not known.shown and suspect.cause == known.cause:
            reason = suspect.reason if known.reason in suspect.reason else f"{suspect.reason} {known.reason}"
            best[slot] = replace(known, reason=reason, shown=True)
    return list(best.values())


def decision_behind(history: History, call: Call, reason: str, weight: Weight, *, shown: bool = False) -> Suspect:
    """Suspects the model call that asked for `call` or, if none did, the code that made it."""
    step = call.asker or call.step
    cause: Cause = "model" if call.asker else "code"
    effect = call.step.number if call.is_effect else None
    return Suspect(
        history.run_id, step.start.id, step.number, cause, reason, weight, effect, shown=shown, name=call.name
    )
