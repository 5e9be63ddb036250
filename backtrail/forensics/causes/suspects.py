"""Names the steps at which a run may have gone wrong, from its own values, failures and findings.

A suspect is a guess unless it is `shown`: then a chain of evidence leads from what is wrong to that step.
A suspect's weight only orders it among the others, and is no probability.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from backtrail.evidence.contents import Scalar
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.instructions import Change
from backtrail.forensics.causes.origins import Origin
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


class Link(NamedTuple):
    """One sentence of a chain of evidence, and the event that bears it out."""

    run_id: str
    event: str
    step: int | None
    says: str


class Source(NamedTuple):
    """Where a value stood before it was used. It may be followed further from there."""

    sighting: Sighting
    value: Scalar
    is_sure: bool  # that what was used rests on this


class Use(NamedTuple):
    """A wrong value, and the call that was given it. With no call, the run answered with it."""

    turn: History
    origin: Origin
    call: Call | None


@dataclass(frozen=True)
class Suspect:
    turn: History  # the run in which the fault entered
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
    links: Sequence[Link] = ()  # that lead from what is wrong up to `reason`
    source: Source | None = None
    use: Use | None = None  # the one nearest to the suspect
    effect: Call | None = None  # of an omission, the side effect that was made without the call
    change: Change | None = None  # of a release, what its instructions lack and add
    is_behind_a_store: bool = False  # the chain passes through what an earlier run stored
    is_misfiled: bool = False  # the value was right where it was given, and wrong where a later session read it
    is_anothers_answer: bool = False  # a cache seems to have kept it from another request
    repeated: str = ""  # the name of a side effect that was made twice
    since_us: int = 0  # of stale data, when it became wrong
    choices: Collection[
        str
    ] = ()  # of a word that the model used in place of one that it was not sent, its possible values

    @classmethod
    def at(cls, history: History, sighting: Sighting, reason: str, weight: Weight, **more: Any) -> "Suspect":
        return cls(history.turn_of(sighting), sighting.event.id, sighting.step, sighting.cause, reason, weight, **more)

    @property
    def run_id(self) -> str:
        return self.turn.run_id

    @property
    def chain(self) -> list[Link]:
        return [*self.links, Link(self.run_id, self.event, self.step, self.reason)]

    def as_a_guess(self, at_most: Weight = Weight.TESTED) -> "Suspect":
        return replace(self, shown=False, weight=min(self.weight, at_most))

    def describe(self) -> dict[str, Any]:
        names = ("run_id", "event", "step", "cause", "effect_step", "tested", "shown", "name")
        return {
            **{name: getattr(self, name) for name in names},
            "reason": " ".join(link.says for link in self.chain),
            "chain": [link._asdict() for link in self.chain],
        }


def ranked(suspects: Iterable[Suspect]) -> list[Suspect]:
    """The weightiest first, and each event once for each cause. Equals stay in the order in which they were found.

    Where a guess outweighs a chain of evidence for the same event and cause, the suspect gives both.
    """
    best: dict[tuple[str, str, str], Suspect] = {}
    for suspect in sorted(suspects, key=lambda suspect: -suspect.weight):
        # What is absent has no event of its own, and is put at one that may be suspect for other reasons too.
        absent = f"{suspect.cause} {suspect.name}" if suspect.cause in ("omission", "context", "release") else ""
        known = best.setdefault(slot := (suspect.run_id, suspect.event, absent), suspect)
        if suspect.shown and not known.shown and suspect.cause == known.cause:
            reason = suspect.reason if known.reason in suspect.reason else f"{suspect.reason} {known.reason}"
            best[slot] = replace(suspect, reason=reason, weight=known.weight)
    return list(best.values())


def decision_behind(history: History, call: Call, reason: str, weight: Weight, *, shown: bool = False) -> Suspect:
    """Suspects the model call that asked for `call` or, if none did, the code that made it."""
    asker = history.asker_of(call)
    turn, step = asker or (history, call.step)
    cause: Cause = "model" if asker else "code"
    effect = call.step.number if call.is_effect else None
    return Suspect(turn, step.start.id, step.number, cause, reason, weight, effect, shown=shown, name=call.name)
