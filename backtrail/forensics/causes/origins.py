"""Where each value of a step first appeared."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice, takewhile
from typing import Any, Final

from backtrail.evidence.contents import Path, Scalar, leaves, spelled
from backtrail.evidence.steps import Step
from backtrail.evidence.words import folded
from backtrail.forensics.causes.arithmetic import Working, working_of
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.knowledge import Known
from backtrail.forensics.causes.matching import Needle, is_distinctive, number_of, tokens_in
from backtrail.forensics.causes.sightings import Cause, Sighting

MAX_VALUES: Final = 500  # of one step
_MAX_PARTS: Final = 20  # of one text
_MIN_PART_CHARS: Final = 4


@dataclass(frozen=True)
class Origin:
    path: Path  # among the step's values
    value: Scalar
    first: Sighting  # if nothing earlier holds the value, this is the step itself
    is_sure: bool = True  # False if the value may have matched by chance
    instead_of: Scalar | None = None  # what the model asked for, if the code did otherwise
    working: Working | None = None  # how a model or the code may have worked it out
    parts: Sequence["Origin"] = ()  # of a text that a model or the code put together: what it took from elsewhere

    @property
    def cause(self) -> Cause:
        return self.first.cause

    @property
    def is_altered(self) -> bool:
        """Whether the code passed on something else than the model asked for, and did not only add words to it."""
        if self.instead_of is None:
            return False
        return not (self.parts and Needle(self.instead_of).span_in(self.value))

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


def is_a_copy(origin: Origin) -> bool:
    """Whether a value was taken from where it first stood. A whole field seldom matches by chance, unless it is tiny."""
    if origin.is_sure or isinstance(origin.value, bool):
        return origin.is_sure
    number = number_of(origin.value)
    is_tiny = len(str(origin.value)) < 4 if number is None else abs(number) < 5
    return not is_tiny and Needle(origin.value).equals(origin.first.value)


def sources_of(origin: Origin) -> list[tuple[Sighting, Scalar]]:
    """What a value rests on, and where that stood: the value itself, or the numbers that it was worked out from."""
    if origin.working is None:
        return [(origin.first, origin.value)]
    return [(operand.sighting, operand.as_given) for operand in origin.working.operands]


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


def _as_read_again(known: Known, first: Sighting, here: Sighting) -> Sighting:
    """If this turn asked the same tool and got the same value, it did not need the earlier turn's answer."""
    if first.cause != "data" or first.run_id == here.run_id:
        return first
    own = takewhile(lambda sighting: sighting.run_id == here.run_id, reversed(known))
    place = (first.event.body.name, first.path, first.value)
    return next((each for each in own if (each.event.body.name, each.path, each.value) == place), first)


def trace(known: Known, here: Sighting, call: Call | None = None) -> Origin:
    """`here` is the value where it is being asked about, and `known` all that came before."""
    needle = Needle(here.value)
    if (asked := _asked_instead(call, here.path, needle)) is not None:
        return Origin(here.path, here.value, here, instead_of=asked)
    place = next(known.places_of(needle), None)  # a value may stand in every step, so no more are sought than needed
    first, is_sure = here if place is None else known[place], is_distinctive(here.value) or place is None
    if not is_sure:
        first = _likeliest([known[at] for at in known.places_of(needle)], needle, here.key)
    is_given = first.cause not in ("model", "code") and (
        is_sure or needle.equals(first.value) or first.cause == "input"
    )
    if needle.number is None or is_given:
        return Origin(here.path, here.value, _as_read_again(known, first, here), is_sure)
    made_at = next((at for at in known.places_of(needle) if known[at].cause in ("model", "code")), len(known))
    if working := working_of(needle.number, known.until(made_at)):
        made = known[made_at] if made_at < len(known) else here
        if made.cause == "code" or made.run_id == here.run_id:  # a model may be repeating what it said before
            again = tuple(
                each._replace(sighting=_as_read_again(known, each.sighting, here)) for each in working.operands
            )
            made = here if again != working.operands and made.run_id != here.run_id else made
            working = working._replace(operands=again)
        return Origin(here.path, here.value, made, working=working)
    return Origin(here.path, here.value, first, is_sure)


def _with_their_parts(sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """A text is traced whole, and so is each id and amount in it."""
    for sighting in sightings:
        is_a_text = isinstance(sighting.value, str) and bool(re.search(r"[\s/]", sighting.value.strip()))
        is_prose = sighting.source != "arguments" and (sighting.path == () or sighting.key in ("text", "joined"))
        if not (is_a_text and is_prose):
            yield sighting
        if is_a_text:
            tokens = tokens_in(str(sighting.value))
            yield from (sighting._replace(value=token) for token in tokens if is_prose or token != sighting.value)


def _arguments_of(history: History, call: Call) -> list[Sighting]:
    """An argument's own name is no value, but an id may be a key of a table within it."""
    step, found = call.step, leaves(call.arguments, with_keys=True)
    values = ((path, leaf) for path, leaf in found if path[-1:] != (leaf,) or (path[1:] and _may_be_an_id(leaf)))
    return [Sighting(history.run_id, step.start, step.number, "code", "arguments", *value) for value in values]


def _may_be_an_id(key: Scalar) -> bool:
    return is_distinctive(key) and not re.fullmatch(r"[A-Za-z_-]+\d?", str(key))


def values_of(history: History, step: Step, call: Call | None = None) -> list[Sighting]:
    """A call's arguments, or what a model answered. `call` is needed only for a call made inside the step."""
    if call := call or history.call_at.get(step.number):
        found = _arguments_of(history, call)
    else:
        found = [s for s in history.at(step.start) if s.source == "answer" and s.path[2:] != ("name",)]
    return list(_with_their_parts(found))


def _quotations_in(text: str, known: Known) -> list[str]:
    """The texts that the user or a tool gave, and that stand whole within this longer one. The longest come first."""
    given = known.given_texts_near(text)
    simple, found = folded(text), list[str]()
    for part in sorted((part for part in given if _MIN_PART_CHARS <= len(part) < len(text)), key=len, reverse=True):
        # An id often begins with the name of its kind, which says nothing of where the id came from.
        is_telling = is_distinctive(part) or (2 * len(part) >= len(text) and not text.isidentifier())
        is_new = is_telling and folded(part) in simple and not any(part in longer for longer in found)
        if is_new and Needle(part).span_in(text) and len(found) < _MAX_PARTS:
            found.append(part)
    return found


def _with_parts(whole: Origin, others: Sequence[Origin], known: Known) -> Origin:
    """A text that appears nowhere before may still be built around values that do. `others` hold its ids and amounts."""
    if not isinstance(whole.value, str) or whole.cause not in ("model", "code"):
        return whole
    here = whole.first._replace(path=whole.path)
    quotations = [trace(known, here._replace(value=part)) for part in _quotations_in(whole.value, known)]
    tokens = [
        token
        for token in others
        if token.path == whole.path
        and token is not whole
        and (token.working or (token.is_sure and token.cause in ("input", "data")))
        and not any(str(token.value) in str(quotation.value) for quotation in quotations)
    ]
    return replace(whole, parts=(*quotations, *tokens))


def origins_of(history: History, step: Step, call: Call | None = None) -> list[Origin]:
    """Of each value of the step and, after a text, of each value within that text."""
    known, call = history.before(step.start), call or history.call_at.get(step.number)
    arguments = dict(leaves(call.arguments)) if call else {}
    values = values_of(history, step, call)[:MAX_VALUES]
    traced = [trace(known, here, call if arguments.get(here.path) == here.value else None) for here in values]
    origins = []
    for origin in traced:
        whole = _with_parts(origin, traced, known) if arguments.get(origin.path) == origin.value else origin
        origins += [whole, *(part for part in whole.parts if not any(part is each for each in traced))]
    given = (each for each in origins if each.is_sure and each.cause in ("input", "data"))
    quotations = [each for each in given if isinstance(each.value, str) and " " in each.value]
    return [each for each in origins if not _is_only_part_of(each, quotations, arguments.get(each.path))]


def _is_only_part_of(origin: Origin, quotations: Sequence[Origin], argument: Scalar | None) -> bool:
    """Whether a common value, such as a house's number, stands in the argument only within texts that somebody gave."""
    texts = [str(each.value) for each in quotations if each.path == origin.path and each.value != origin.value]
    if not texts or is_distinctive(origin.value) or not isinstance(argument, str):
        return False
    rest = reduce(lambda text, quotation: text.replace(quotation, "_"), texts, argument)
    return any(map(Needle(origin.value).span_in, texts)) and not Needle(origin.value).span_in(rest)


def origins_of_value(history: History, call: Call, needle: Needle) -> list[Origin]:
    """Of one value, wherever it stands among a call's arguments: as a whole argument, or inside a longer one."""
    holders = [here for here in _arguments_of(history, call) if needle.span_in(here.value)][:MAX_VALUES]
    if not holders:
        return []
    listed = [origin for origin in origins_of(history, call.step, call) if needle.equals(origin.value)]
    known, paths = history.before(call.step.start), {origin.path for origin in listed}
    return listed + [trace(known, here._replace(value=needle.value)) for here in holders if here.path not in paths]


def origins_in_a_request(history: History, call: Call, needle: Needle) -> list[Origin]:
    """As `origins_of_value`. A value that is no argument of the call may be one that the tool's own code sent or stored."""
    for each in (call, *history.calls_within(call)):
        if origins := origins_of_value(history, each, needle):
            return origins
    is_in_a_file = call.is_effect and needle.is_in(history.file_contents)
    here = Sighting(history.run_id, call.step.start, call.step.number, "code", "arguments", (), needle.value)
    return [trace(history.before(call.step.start), here)] if is_in_a_file else []


def origins_in_called_runs(history: History, call: Call, value: Scalar) -> list[tuple[History, Origin]]:
    """Of a value in the result of `call`. Empty if no called run answered with it, and so the tool's own code made it."""
    needle, runs, found = Needle(value), history.called_by(call), list[tuple[History, Origin]]()
    # A handler may add to what its agent returned. Of several runs, it is not known whose handler did.
    answers = [each.result for each in (call, *history.calls_within(call)) if each.step.role == "http"]
    is_the_handlers = len(runs) == 1 and needle.is_in(answers)
    for called in runs:
        said = [each for each in called.at(called.ending) if needle.span_in(each.value)]
        here = Sighting(called.run_id, called.ending, None, "code", "outcome", said[0].path if said else (), value)
        origin = trace(called.before(called.ending), here)
        if said or is_the_handlers or origin.cause == "data" or (origin.working and origin.working.is_sure):
            found.append((called, _with_parts(origin, (), called.before(called.ending))))
    return found


def origins_of_the_outcome(history: History) -> list[Origin]:
    """Of the ids and amounts that the run ended with. A stream's pieces are taken together."""
    outcome = history.graph.outcome
    said = history.at(outcome) if outcome else []
    said = [sighting for sighting in said if sighting.key == "joined"] or said
    values = (here for here in _with_their_parts(said) if len(str(here.value)) <= 80)
    known = history.before(outcome)
    return [trace(known, here) for here in islice(values, MAX_VALUES)]
