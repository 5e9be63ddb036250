"""Says which fault a step or a suspect stands for. The commonest kind is here too: a tool's wrong result."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from backtrail.errors import InputError
from backtrail.evidence.contents import Path, Scalar, leaves
from backtrail.evidence.steps import Step
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.chains import Tracer
from backtrail.forensics.causes.dates import reading_behind
from backtrail.forensics.causes.encounters import Encounter, Encounters, Exposure, Linker, Reach, is_among
from backtrail.forensics.causes.failures import failure_inside
from backtrail.forensics.causes.following import Follower
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, is_an_amount, is_distinctive, number_of, sentence_at
from backtrail.forensics.causes.misreadings import MisreadDate, MisreadName
from backtrail.forensics.causes.namesakes import namesake_behind
from backtrail.forensics.causes.origins import Origin, is_a_copy, origins_of, origins_of_value, sources_of
from backtrail.forensics.causes.repeats import RepeatedEffect, suspect_repeats
from backtrail.forensics.causes.shared_faults import (
    ChosenValue,
    InstructedValue,
    LostContext,
    Omission,
    SuppliedValue,
    ToolFailure,
    WholeRelease,
)
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.forensics.causes.suspects import Suspect, ranked
from backtrail.forensics.causes.wording import quoted
from backtrail.schemas.keys import short_hash
from backtrail.schemas.loose_json import text_of

_IS_A_SEARCH: Final = re.compile(r"(?i)^q$|query|question|topic|search|keyword")
_STAMP_S: Final = 60
_DOCUMENT_CHARS: Final = 40  # a text of this length is the same thing wherever it stands


def _record_around(call: Call, path: Path) -> list[tuple[Path, Scalar]]:
    parent = path[:-1]
    return [(place[len(parent) :], value) for place, value in leaves(call.result) if place[: len(parent)] == parent]


def _is_the_whole_answer(call: Call, wrong: Sequence[Sighting], result: Sequence[Sighting]) -> bool:
    """Whether the result holds no other amount or flag than the wrong ones, beyond what the call was given."""
    asked = [Needle(argument) for _, argument in leaves(call.arguments)]
    facts = [
        sighting
        for sighting in result
        if (isinstance(sighting.value, bool) or number_of(sighting.value) is not None)
        and not any(each.equals(sighting.value) for each in asked)
    ]
    return bool(facts) and all(is_among(sighting, wrong) for sighting in facts)


def _subject_of(call: Call) -> list[tuple[Path, Scalar]]:
    """The arguments that say what a call is about, and not how much or when. A search's words do not count."""
    given = ((path, value) for path, value in leaves(call.meant) if not _IS_A_SEARCH.search(key_of(path)))
    return [
        (path, value) for path, value in given if not is_an_amount(key_of(path), value) and len(str(value).split()) < 5
    ]


def _is_its_own_time(call: Call, value: Scalar) -> bool:
    """Whether it is the Unix time of the call, in seconds or in milliseconds."""
    number, called_s = number_of(value), call.step.start.time_us / 1e6
    return number is not None and any(abs(number / unit - called_s) < _STAMP_S for unit in (1, 1000))


class _WrongPart(NamedTuple):
    """The part of a result that is wrong."""

    sighting: Sighting
    sentence: str  # if the part is within a text


class WrongResult(Exposure):
    """A tool returned something wrong. Other runs are exposed if the tool gave them the same."""

    def __init__(
        self, history: History, call: Call, parts: Sequence[_WrongPart], named: Sequence[Scalar], since_us: int = 0
    ) -> None:
        """`named` are the values in those parts that are known to be wrong; none means any. Before `since_us` they were right."""
        self._since_us = since_us
        if not named:  # two results that were made in one moment share nothing by that
            parts = [part for part in parts if not _is_its_own_time(call, part.sighting.value)] or parts
        self.call, self.parts, self.named = call, parts, named
        shown = [part.sentence or f"{part.sighting.key or 'result'} = {part.sighting.value}" for part in parts]
        self.title = f"{quoted(shown[0]) if len(shown) == 1 else 'the same result'} from {call.title}"
        self.reach, self._asked_onwards = Reach(tool=call.step.name), bool(history.calls_within(call))
        self.may_miss = (
            f"Runs that got another answer from {call.title} are not listed. If the tool itself is at fault, fix it "
            "and gate with --rerun."
        )
        self._may_be_right_for: set[tuple[str, bytes]] = set()  # requests
        self._wrong_values = named or [part.sentence or part.sighting.value for part in parts]
        self._is_telling = any(map(is_distinctive, self._wrong_values))
        self.telling_values = [] if since_us else list(filter(is_distinctive, self._wrong_values))

    def _is_wrong(self, call: Call, path: Path, value: Scalar) -> bool:
        """Whether this value, in the result of another call of the tool, is the same fault."""

        def is_the_same(part: _WrongPart) -> bool:
            if (
                part.sentence
            ):  # another customer's sentence differs in its name or its order, but not in the named value
                holds_a_named_value = any(is_distinctive(each) and Needle(each).span_in(value) for each in self.named)
                return part.sentence in str(value) or holds_a_named_value
            if key_of(path) != part.sighting.key or not Needle(part.sighting.value).equals(value):
                return False
            is_the_same_record = _record_around(call, path) == _record_around(self.call, part.sighting.path)
            return bool(self.named) or call.intent == self.call.intent or is_the_same_record

        return any(map(is_the_same, self.parts))

    def _may_be_right(self, history: History, call: Call) -> bool:
        """The same answer may be right about something else: if it is a common one, or if a cache took it from there."""
        if _subject_of(call) == _subject_of(self.call) or all(part.sentence for part in self.parts):
            return False
        if history.calls_within(call) and not self._asked_onwards:
            self._may_be_right_for.add(call.intent)
        return not self._is_telling or call.intent in self._may_be_right_for

    def encounters_in(self, history: History) -> list[Encounter]:
        encounters = []
        for call in (call for call in history.calls if call.step.start.time_us >= self._since_us):
            inner = [each for each in history.calls_within(call) if each.name == self.call.name]
            result = history.at(call.step.end) if inner or call.name == self.call.name else []
            if call.name == self.call.name and (wrong := [s for s in result if self._is_wrong(call, s.path, s.value)]):
                if self._may_be_right(history, call):
                    sound = [each for each in result if not is_among(each, wrong)] if self.named else []
                    encounters.append(Encounter(history.run_id, call, sound=sound))
                    continue
                is_whole = _is_the_whole_answer(call, wrong, result)
                encounters.append(
                    Encounter(history.run_id, call, wrong, is_rest_sound=bool(self.named), is_the_whole_answer=is_whole)
                )
            elif any(self._is_wrong(each, *leaf) for each in inner for leaf in leaves(each.result)):
                passed_on = [s for s in result if any(Needle(each).span_in(s.value) for each in self._wrong_values)]
                encounters.append(Encounter(history.run_id, call, passed_on))
        return encounters

    def linker(self, encounters: Encounters) -> Linker:
        return Follower(encounters, original=self.call, wrong=self._wrong_values, is_named=bool(self.named)).link_to


class AnothersAnswer(WrongResult):
    """A cache seems to have answered with what it kept for another request. Its other such answers are then in doubt."""

    def __init__(
        self, history: History, call: Call, parts: Sequence[_WrongPart], named: Sequence[Scalar], since_us: int = 0
    ) -> None:
        super().__init__(history, call, parts, named, since_us)
        self.may_miss = ""
        self._fetched: set[object] = set()  # each request that the tool took to its store, with the answer

    def encounters_in(self, history: History) -> list[Encounter]:
        encounters = super().encounters_in(history)
        known = {each.call.step.number for each in encounters}
        for call in (call for call in history.calls if call.name == self.call.name and not call.failure):
            exchange = (call.intent, short_hash(text_of(call.result)))
            if history.calls_within(call):
                self._fetched.add(exchange)
            elif exchange not in self._fetched and call.step.number not in known:
                encounters.append(Encounter(history.run_id, call))
        return encounters


def _part_at(sighting: Sighting, needle: Needle | None) -> _WrongPart:
    text, span = str(sighting.value), needle and needle.span_in(sighting.value)
    if span and span != (0, len(text)):
        return _WrongPart(sighting, sentence_at(text, span))
    return _WrongPart(sighting, text if len(text) >= _DOCUMENT_CHARS else "")


def _misreading(history: History, call: Call, wrong: Sighting, value: Scalar) -> Exposure | None:
    if reading := reading_behind(value, call.arguments):
        return MisreadDate(call, reading)
    return MisreadName(call) if namesake_behind(call, history.at(call.step.end), wrong, value) else None


def _of_a_result(history: History, call: Call, value: str | None, later: Sequence[Origin]) -> Exposure:
    """`later` holds the origins of the values that this run's side effects used."""
    if value is None and (call.failure or failure_inside(history, call)):
        return ToolFailure(history, call)
    held = [sighting for sighting in history.at(call.step.end) if not sighting.is_a_name]
    if not held:
        raise InputError(f"the result of step {call.step.number} is empty or not kept, so it has no value to follow")
    used = [
        (origin, each, sighting, part)
        for origin in later
        for each in (origin, *origin.parts)
        for sighting, part in sources_of(each)
        if is_among(sighting, held)
    ]
    if value is None:
        asked = [Needle(argument) for _, argument in leaves(call.arguments)]
        answered = [sighting for sighting in held if not any(each.equals(sighting.value) for each in asked)]
        acted_on = [sighting for _, each, sighting, _ in used if is_a_copy(each)]
        documents = [sighting for sighting in answered if len(str(sighting.value)) >= _DOCUMENT_CHARS]
        distinct = {sighting.path: sighting for sighting in acted_on or documents or answered or held}
        return WrongResult(history, call, [_part_at(sighting, None) for sighting in distinct.values()], ())
    needle = Needle(value)
    wrong = [(sighting, needle) for sighting in held if needle.span_in(sighting.value)]
    if wrong and (misread := _misreading(history, call, wrong[0][0], value)):
        return misread
    wrong = wrong or [(sighting, Needle(part)) for origin, _, sighting, part in used if needle.equals(origin.value)]
    if not wrong:
        raise InputError(
            f"the result of step {call.step.number} does not hold {value!r}, and nothing in it led to that"
        )
    return WrongResult(history, call, [_part_at(*each) for each in wrong], [each.value for _, each in wrong])


def _later_origins(history: History, step: int) -> list[Origin]:
    effects = (call for call in history.calls if call.is_effect and call.step.number >= step)
    return [origin for effect in effects for origin in origins_of(history, effect.step)]


def exposure_of(suspect: Suspect) -> Exposure:
    """The fault that a suspect names."""
    turn, use, source = suspect.turn, suspect.use, suspect.source
    call = turn.call_at.get(suspect.step or 0)
    if suspect.repeated:
        return RepeatedEffect(turn, suspect.repeated)
    if suspect.cause == "context":
        return LostContext(turn, suspect.choices)
    if suspect.cause == "omission" and suspect.effect:
        return Omission(suspect.name, suspect.effect)
    if suspect.cause == "tool" and call:
        return ToolFailure(turn, call)
    if suspect.cause == "data" and call and source and (misread := _misreading(turn, call, *source[:2])):
        return misread
    if suspect.cause == "data" and call and source:
        kind = AnothersAnswer if suspect.is_anothers_answer else WrongResult
        return kind(turn, call, [_part_at(source.sighting, Needle(source.value))], [source.value], suspect.since_us)
    if suspect.cause == "data" and call:
        return _of_a_result(turn, call, None, _later_origins(turn, call.step.number))
    if suspect.cause == "release" and source:
        return InstructedValue(turn, source.sighting, source.value)
    if use and use.call and use.origin.cause in ("input", "data"):
        return ChosenValue(use.turn, use.call, use.origin.value, is_misfiled=suspect.is_misfiled)
    if use and use.call and suspect.cause == "input" and source:  # a number in a sum, which is not itself at fault
        return ChosenValue(use.turn, use.call, source.value)
    if use and use.origin.cause not in ("input", "data"):
        return SuppliedValue(*use)
    if suspect.cause == "release":
        return WholeRelease(turn, suspect.change)
    raise InputError(
        "the first suspect names no fault that other runs could share; say what is wrong with --step and --value"
    )


def names_a_fault(suspect: Suspect) -> bool:
    """Whether other runs could share it. They cannot share a model's decision."""
    try:
        exposure_of(suspect)
    except InputError:
        return False
    return True


def exposure_at(history: History, step: Step, value: str | None, tracer: Tracer | None = None) -> Exposure:
    """What is wrong at this step. From a side effect or a model's answer, the value is first followed to its source."""
    if value is not None and not value.strip():
        raise InputError("the value is empty")
    call, needle = history.call_at.get(step.number), Needle(value or "")
    is_sent_on = (
        value is not None and call is not None and bool(history.called_by(call)) and needle.is_in(call.arguments)
    )
    for repeat in suspect_repeats(history) if value is None else ():
        if repeat.turn is history and repeat.step == step.number:
            return exposure_of(repeat)
    if call and not (call.is_effect or is_sent_on):
        return _of_a_result(history, call, value, _later_origins(history, step.number))
    if call and call.failure and value is None:
        return ToolFailure(history, call)
    if value is None:
        raise InputError(
            f"say which value of step {step.number} is wrong, with --value; `backtrail why --step` lists them"
        )
    later = (each for each in history.calls if each.step.number >= step.number and (each.is_effect or each is call))
    for effect in later:
        if origins := origins_of_value(history, effect, needle):
            first = ranked((tracer or Tracer()).suspects(history, origins[:1], effect))[0]
            exposure = exposure_of(first)
            exposure.is_a_guess = not first.shown
            return exposure
    if call and needle.is_in(call.result):  # a read that is sent as a POST is taken for a side effect
        return _of_a_result(history, call, value, ())
    for told in (each for each in history.at(step.start) if each.cause == "release" and needle.span_in(each.value)):
        return InstructedValue(history, told, value)
    raise InputError(
        f"no side effect from step {step.number} on holds {value!r}; `backtrail why --step` lists a step's values"
    )
