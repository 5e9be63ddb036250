"""Where each value of a step first appeared."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Final

from backtrail.evidence.contents import Path, Scalar, leaves, spelled
from backtrail.evidence.steps import Step
from backtrail.forensics.causes.arithmetic import Working, working_of
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import Cause, History, Sighting
from backtrail.forensics.causes.matching import Needle, is_distinctive, tokens_in

MAX_VALUES: Final = 500  # of one step


@dataclass(frozen=True)
class Origin:
    path: Path  # among the step's values
    value: Scalar
    first: Sighting  # if nothing earlier holds the value, this is the step itself
    is_sure: bool = True  # else it may have matched by chance
    instead_of: Scalar | None = None  # what the model asked for, if the code did otherwise
    working: Working | None = None  # how a model or the code may have worked it out

    @property
    def cause(self) -> Cause:
        return self.first.cause

    @property
    def name(self) -> str:
        """Its path as a person would write it. A value found in joined text has none."""
        return "" if self.path[:1] == ("joined",) else spelled(self.path).removeprefix("$").removeprefix(".")

    @property
    def sources(self) -> list[Sighting]:
        return [operand.sighting for operand in self.working.operands] if self.working else [self.first]

    def describe(self) -> dict[str, Any]:
        def place(sighting: Sighting) -> dict[str, Any]:
            where = {"run_id": sighting.run_id, "event": sighting.event.id, "step": sighting.step}
            return where | {"source_path": spelled(sighting.path)}

        operands = self.working.operands if self.working else ()
        return {
            "path": spelled(self.path),
            "value": self.value,
            "origin": self.cause if self.is_sure else "unsure",
            **place(self.first),
            "instead_of": self.instead_of,
            "worked_out": self.working and str(self.working),
            "operands": [{"value": str(o), "origin": o.sighting.cause, **place(o.sighting)} for o in operands],
        }


def _asked_instead(call: Call | None, path: Path, needle: Needle) -> Scalar | None:
    """What the model gave for this very argument, if that is not what the code passed on."""
    asked = {place: value for place, value in leaves(call.asked_arguments if call else None) if place}
    counterpart = next((asked[path[start:]] for start in range(len(path)) if path[start:] in asked), None)
    return None if counterpart is None or needle.equals(counterpart) else counterpart


def _likeliest(matches: Sequence[Sighting], needle: Needle, key: str) -> Sighting:
    """Of a value that may match by chance: a field of the same name, else what the user said, else any field."""

    def merit(sighting: Sighting) -> tuple[bool, bool, bool]:
        is_whole, is_given = needle.equals(sighting.value), sighting.cause in ("input", "data")
        return (
            is_given and is_whole and sighting.key == key,
            sighting.cause == "input" or (is_given and is_whole),
            is_given,
        )

    return max(matches, key=merit)


def trace(known: Sequence[Sighting], here: Sighting, call: Call | None = None) -> Origin:
    """`here` is the value where it is being asked about, and `known` all that came before."""
    needle = Needle(here.value)
    if (asked := _asked_instead(call, here.path, needle)) is not None:
        return Origin(here.path, here.value, here, instead_of=asked)
    places = [at for at, sighting in enumerate(known) if needle.span_in(sighting.value)]
    first, is_sure = known[places[0]] if places else here, is_distinctive(here.value) or not places
    if not is_sure:
        first = _likeliest([known[at] for at in places], needle, here.key)
    is_given = first.cause not in ("model", "code") and (
        is_sure or needle.equals(first.value) or first.cause == "input"
    )
    if needle.number is None or is_given:
        return Origin(here.path, here.value, first, is_sure)
    made_at = next((at for at in places if known[at].cause in ("model", "code")), len(known))
    if working := working_of(needle.number, known[:made_at]):
        return Origin(here.path, here.value, known[made_at] if known[made_at:] else here, working=working)
    return Origin(here.path, here.value, first, is_sure)


def _with_their_parts(sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """A text is traced whole, and so is each id and amount in it."""
    for sighting in sightings:
        is_a_text = isinstance(sighting.value, str) and bool(re.search(r"[\s/]", sighting.value.strip()))
        is_prose = sighting.source != "arguments" and (sighting.path == () or sighting.key in ("text", "joined"))
        if not (is_a_text and is_prose):
            yield sighting
        if is_a_text:
            yield from (sighting._replace(value=token) for token in tokens_in(str(sighting.value)))


def values_of(history: History, step: Step) -> list[Sighting]:
    """A call's arguments, or what a model answered."""
    if call := history.call_at.get(step.number):
        given = leaves(call.arguments)
        found = [Sighting(history.run_id, step.start, step.number, "code", "arguments", *leaf) for leaf in given]
    else:
        found = [s for s in history.at(step.start) if s.source == "answer" and s.path[2:] != ("name",)]
    return list(_with_their_parts(found))


def origins_of(history: History, step: Step) -> list[Origin]:
    known, call = history.before(step.start), history.call_at.get(step.number)
    whole = dict(leaves(call.arguments)) if call else {}
    values = values_of(history, step)[:MAX_VALUES]
    return [trace(known, here, call if whole.get(here.path) == here.value else None) for here in values]


def origins_of_the_outcome(history: History) -> list[Origin]:
    """Of the ids and amounts that the run ended with. A stream's pieces are taken together."""
    outcome = history.graph.outcome
    said = history.at(outcome) if outcome else []
    said = [sighting for sighting in said if sighting.key == "joined"] or said
    values = (here for here in _with_their_parts(said) if len(str(here.value)) <= 80)
    known = history.before(outcome)
    return [trace(known, here) for here in islice(values, MAX_VALUES)]
