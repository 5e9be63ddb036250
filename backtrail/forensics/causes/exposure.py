"""The kinds of fault that other runs can share: where a run met one, and whether a later call rests on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

from backtrail.errors import InputError
from backtrail.evidence.contents import Path, Scalar, leaves
from backtrail.evidence.steps import Step
from backtrail.forensics.causes.by_values import suspects_for_value
from backtrail.forensics.causes.calls import Call, has_unreadable_arguments
from backtrail.forensics.causes.failures import failed_calls, failure_inside
from backtrail.forensics.causes.following import Encounter, Encounters, Follower, is_among, sources_of
from backtrail.forensics.causes.harm_rules import OTHER_SOURCES, Reason, Verdict, gravest
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, is_distinctive, number_of, sentence_at
from backtrail.forensics.causes.origins import Origin, is_a_copy, origins_of, origins_of_value
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.forensics.causes.suspects import ranked
from backtrail.forensics.causes.wording import origin_in_words, place_of, quoted

_DOCUMENT_CHARS: Final = 40  # a text of this length is the same thing wherever it stands

Linker = Callable[[Call], Verdict]  # says whether a call's arguments rest on the fault


class Exposure(Protocol):
    @property
    def title(self) -> str:
        """Completes "12 runs met …"."""

    @property
    def tool(self) -> str:
        """Only runs that called this tool can have met the fault. If it is empty, every run of `release` has."""

    @property
    def release(self) -> str: ...

    @property
    def telling_values(self) -> Sequence[Scalar]:
        """The wrong values that would seldom turn up by chance, so that a run which holds one may have got it from there."""

    def encounters_in(self, history: History) -> list[Encounter]:
        """The calls in which this turn is seen to have met the fault."""

    def linker(self, history: History, encounters: Encounters) -> Linker:
        """For the later calls of this turn. `encounters` include the earlier turns', and those that cannot be read."""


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


class _WrongPart(NamedTuple):
    """The part of a result that is wrong."""

    sighting: Sighting
    sentence: str  # if the part is within a text


@dataclass(frozen=True)
class WrongResult:
    """A tool returned something wrong. Other runs are exposed if the tool gave them the same."""

    call: Call
    parts: Sequence[_WrongPart]
    named: Sequence[Scalar]  # the values in those parts that are known to be wrong; none means any
    release: str = ""

    @property
    def title(self) -> str:
        shown = [part.sentence or f"{part.sighting.key or 'result'} = {part.sighting.value}" for part in self.parts]
        return f"{quoted(shown[0]) if len(shown) == 1 else 'the same result'} from {self.call.title}"

    @property
    def tool(self) -> str:
        return self.call.step.name

    @property
    def _wrong_values(self) -> Sequence[Scalar]:
        return self.named or [part.sentence or part.sighting.value for part in self.parts]

    @property
    def telling_values(self) -> Sequence[Scalar]:
        return list(filter(is_distinctive, self._wrong_values))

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

    def encounters_in(self, history: History) -> list[Encounter]:
        encounters = []
        for call in history.calls:
            inner = [each for each in history.calls_within(call) if each.name == self.call.name]
            result = history.at(call.step.end) if inner or call.name == self.call.name else []
            if call.name == self.call.name and (wrong := [s for s in result if self._is_wrong(call, s.path, s.value)]):
                is_whole = _is_the_whole_answer(call, wrong, result)
                encounters.append(
                    Encounter(history.run_id, call, wrong, is_rest_sound=bool(self.named), is_the_whole_answer=is_whole)
                )
            elif any(self._is_wrong(each, *leaf) for each in inner for leaf in leaves(each.result)):
                passed_on = [s for s in result if any(Needle(each).span_in(s.value) for each in self._wrong_values)]
                encounters.append(Encounter(history.run_id, call, passed_on))
        return encounters

    def linker(self, history: History, encounters: Encounters) -> Linker:
        follower = Follower(history, encounters, original=self.call, wrong=self._wrong_values, named=bool(self.named))
        return follower.link_to


@dataclass(frozen=True)
class ToolFailure:
    """A tool failed and the run went on. Any side effect after that may rest on what is missing."""

    name: str
    tool: str
    release: str = ""
    telling_values: Sequence[Scalar] = ()

    @property
    def title(self) -> str:
        return f"a failure of {self.name}"

    def encounters_in(self, history: History) -> list[Encounter]:
        never_made_good = {call.step.number for call, _ in failed_calls(history)}

        def met_it(call: Call) -> bool:
            if call.name == self.name:
                return call.step.number in never_made_good or failure_inside(history, call) is not None
            tries = [each for each in history.calls_within(call) if each.name == self.name]
            return bool(tries and tries[-1].failure)

        return [Encounter(history.run_id, call) for call in history.calls if met_it(call)]

    def linker(self, history: History, encounters: Encounters) -> Linker:
        if encounters.is_any_seen:
            return lambda _: Verdict(Reason.RESTS_ON_FAULT, f"it was made after {self.name} had failed")
        return lambda _: Verdict(Reason.PAYLOAD_NOT_KEPT, f"whether {self.name} had failed is not known")


@dataclass(frozen=True)
class SuppliedArgument:
    """The model or the code supplied a wrong argument by itself. Every run of the same release is exposed."""

    release: str
    name: str  # of the side effect
    origin: Origin
    tool: str = ""
    telling_values: Sequence[Scalar] = ()

    @property
    def title(self) -> str:
        argument = key_of(self.origin.path) or "value"
        return f"the same release, in which the {self.origin.cause} itself supplied the {argument} of {self.name}"

    def encounters_in(self, history: History) -> list[Encounter]:
        """There is no such call: the fault is in the run from its start."""
        return []

    def linker(self, history: History, encounters: Encounters) -> Linker:
        return lambda call: gravest(list(self._verdicts_on(history, call))) or OTHER_SOURCES

    def _verdicts_on(self, history: History, call: Call) -> Iterator[Verdict]:
        if call.name != self.name:
            return
        if call.arguments is None:
            yield Verdict(Reason.PAYLOAD_NOT_KEPT, f"the arguments of {call.name} are not kept")
        elif has_unreadable_arguments(history.graph, call):
            yield Verdict(Reason.VALUE_NOT_FOLLOWED, f"not all the arguments of {call.name} could be read")
        needle = Needle(self.origin.value)
        for origin in (*origins_of_value(history, call, needle), *origins_of(history, call.step, call)):
            words = f"{quoted(origin.value)}: {origin_in_words(history, origin)}"
            is_the_argument = key_of(origin.path) == key_of(self.origin.path)
            both_altered = origin.instead_of is not None and self.origin.instead_of is not None
            is_supplied = origin.cause == self.origin.cause
            if is_the_argument and is_supplied and (both_altered or needle.equals(origin.value)):
                yield Verdict(Reason.RESTS_ON_FAULT, words)
            elif needle.equals(origin.value) and (is_supplied or not origin.is_sure):
                yield Verdict(Reason.VALUE_AMBIGUOUS, words)
            elif is_the_argument and is_supplied:
                yield Verdict(Reason.VALUE_NOT_FOLLOWED, f"the {origin.cause} supplied another value, {words}")


def _part_at(sighting: Sighting, needle: Needle | None) -> _WrongPart:
    text, span = str(sighting.value), needle and needle.span_in(sighting.value)
    if span and span != (0, len(text)):
        return _WrongPart(sighting, sentence_at(text, span))
    return _WrongPart(sighting, text if len(text) >= _DOCUMENT_CHARS else "")


def _of_a_result(history: History, call: Call, value: str | None, later: Sequence[Origin]) -> Exposure:
    """`later` holds the origins of the values that this run's side effects used."""
    if value is None and (call.failure or failure_inside(history, call)):
        return ToolFailure(call.name, call.step.name)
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
        return WrongResult(call, [_part_at(sighting, None) for sighting in distinct.values()], ())
    needle = Needle(value)
    wrong = [(sighting, needle) for sighting in held if needle.span_in(sighting.value)]
    wrong = wrong or [(sighting, Needle(part)) for origin, _, sighting, part in used if needle.equals(origin.value)]
    if not wrong:
        raise InputError(
            f"the result of step {call.step.number} does not hold {value!r}, and nothing in it led to that"
        )
    return WrongResult(call, [_part_at(*each) for each in wrong], [each.value for _, each in wrong])


def exposure_at(history: History, step: Step, value: str | None) -> Exposure:
    """What is wrong at this step. From a side effect or a model's answer, the value is first followed to its source."""
    if value is not None and not value.strip():
        raise InputError("the value is empty")
    call, task = history.call_at.get(step.number), history.graph.task
    effects = [each for each in history.calls if each.is_effect and each.step.number >= step.number]
    if call and not call.is_effect:
        return _of_a_result(history, call, value, [o for each in effects for o in origins_of(history, each.step)])
    if call and call.failure and value is None:
        return ToolFailure(call.name, step.name)
    if value is None:
        raise InputError(
            f"say which value of step {step.number} is wrong, with --value; `backtrail why --step` lists them"
        )
    for effect in effects:
        for origin in origins_of_value(history, effect, Needle(value)):
            best = ranked(suspects_for_value(history, origin, effect))[0]
            turn = history.turn_named(best.run_id)
            if best.cause in ("data", "tool") and (source := turn.call_at.get(best.step or 0)):
                return _of_a_result(turn, source, value if best.cause == "data" else None, [origin])
            if origin.cause in ("input", "data"):
                raise InputError(f"{value!r} came from {place_of(history, origin.first)}, which other runs did not see")
            return SuppliedArgument(task.body.release if task else "", effect.name, origin)
    raise InputError(
        f"no side effect from step {step.number} on holds {value!r}; `backtrail why --step` lists a step's values"
    )
