"""Says whether a run met the same fault as another did, and which of its side effects rest on that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol

from backtrail.errors import InputError
from backtrail.evidence.contents import Path, Scalar, leaves
from backtrail.evidence.steps import Step
from backtrail.forensics.causes.by_values import suspects_for_value
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.failures import failed_calls, failure_inside
from backtrail.forensics.causes.history import History, Sighting, key_of
from backtrail.forensics.causes.matching import Needle, number_of, sentence_at
from backtrail.forensics.causes.origins import Origin, origins_of
from backtrail.forensics.causes.suspects import ranked
from backtrail.forensics.causes.wording import origin_in_words, place_of, quoted
from backtrail.schemas.loose_json import text_of

_DOCUMENT_CHARS: Final = 40  # a text of this length is the same thing wherever it stands


class Encounter(NamedTuple):
    """Where a run met the fault."""

    step: int
    sightings: Sequence[Sighting] = ()


class Harm(NamedTuple):
    call: Call
    value: Scalar | None
    because: str


class Exposure(Protocol):
    @property
    def title(self) -> str:
        """Completes "Runs were exposed to …"."""

    @property
    def tool(self) -> str:
        """Only runs that recorded a call of this name can have met it; any run of the agent, if this is empty."""

    def encounters_in(self, history: History) -> list[Encounter]:
        """Where this turn met it."""

    def harm_to(self, history: History, call: Call, encounters: Sequence[Encounter]) -> Harm | None:
        """`call` is a side effect that came later, in that turn or another."""


def _record_around(call: Call, sighting: Sighting) -> list[tuple[Path, Scalar]]:
    parent = sighting.path[:-1]
    return [(path[len(parent) :], value) for path, value in leaves(call.result) if path[: len(parent)] == parent]


class _Piece(NamedTuple):
    """The part of a result that is wrong."""

    sighting: Sighting
    sentence: str  # if it is within a text


@dataclass(frozen=True)
class WrongResult:
    call: Call
    pieces: Sequence[_Piece]
    needles: Sequence[Needle]  # the values in those pieces that are known to be wrong; none means any

    @property
    def title(self) -> str:
        shown = [piece.sentence or f"{piece.sighting.key} = {piece.sighting.value}" for piece in self.pieces]
        return f"{quoted(shown[0]) if len(shown) == 1 else 'the same result'} from {self.call.title}"

    @property
    def tool(self) -> str:
        return self.call.step.name

    def _is_the_same(self, piece: _Piece, call: Call, other: Sighting) -> bool:
        if piece.sentence:
            return piece.sentence in str(other.value)
        if other.key != piece.sighting.key or not Needle(piece.sighting.value).equals(other.value):
            return False
        is_the_same_record = _record_around(call, other) == _record_around(self.call, piece.sighting)
        return bool(self.needles) or call.intent == self.call.intent or is_the_same_record

    def encounters_in(self, history: History) -> list[Encounter]:
        encounters = []
        for call in (call for call in history.calls if call.name == self.call.name):
            same = [s for s in history.at(call.step.end) if any(self._is_the_same(p, call, s) for p in self.pieces)]
            encounters += [Encounter(call.step.number, same)] if same else []
        return encounters

    def _other_question(self, history: History, sighting: Sighting) -> str:
        """The same answer may be right where something else was asked, so the reader is shown what was."""
        source = next(
            (call for turn in history.turns() for call in turn.calls if call.step.end is sighting.event), None
        )
        if source is None or source.intent == self.call.intent:
            return ""
        return f", though {source.name} was asked {quoted(text_of(source.meant))}"

    def harm_to(self, history: History, call: Call, encounters: Sequence[Encounter]) -> Harm | None:
        wrong = [sighting for each in encounters for sighting in each.sightings]
        for origin in origins_of(history, call.step):
            for sighting, value in _uses(origin):
                is_named = any(needle.equals(value) for needle in self.needles)
                if is_among(sighting, wrong) and (is_named if self.needles else origin.is_sure or _is_a_field(origin)):
                    how = f"is {origin.working}" if origin.working else f"came from {self.call.title}"
                    how += self._other_question(history, sighting)
                    return Harm(
                        call, origin.value, f"{key_of(origin.path) or 'its value'} {quoted(origin.value)} {how}"
                    )
        return None


def is_among(sighting: Sighting, others: Sequence[Sighting]) -> bool:
    return any(other.event is sighting.event and other.path == sighting.path for other in others)


def _is_a_field(origin: Origin) -> bool:
    """A small amount that is a whole field of a result was more likely copied than met by chance."""
    return abs(number_of(origin.value) or 0) >= 5 and Needle(origin.value).equals(origin.first.value)


def _uses(origin: Origin) -> list[tuple[Sighting, Scalar]]:
    """What a value rests on: itself, or the numbers that it was worked out from."""
    if origin.working is None:
        return [(origin.first, origin.value)]
    return [(o.sighting, o.number if o.span else o.sighting.value) for o in origin.working.operands]


@dataclass(frozen=True)
class SameFailure:
    """Any side effect after it may rest on what is missing."""

    name: str
    tool: str

    @property
    def title(self) -> str:
        return f"a failure of {self.name}"

    def encounters_in(self, history: History) -> list[Encounter]:
        failed = {call.step.number for call, _ in failed_calls(history)}
        calls = (call for call in history.calls if call.name == self.name)
        return [Encounter(c.step.number) for c in calls if c.step.number in failed or failure_inside(history, c)]

    def harm_to(self, history: History, call: Call, encounters: Sequence[Encounter]) -> Harm | None:
        return Harm(call, None, f"it was made after {self.name} had failed")


@dataclass(frozen=True)
class SameSuppliedArgument:
    """The model or the code supplied an argument by itself. Other runs of that release are looked at for the same."""

    release: str
    name: str
    origin: Origin
    tool: str = ""

    @property
    def title(self) -> str:
        return f"the release whose {self.origin.cause} gave {self.name} its {key_of(self.origin.path) or 'value'}"

    def encounters_in(self, history: History) -> list[Encounter]:
        return [Encounter(0)] if history.graph.task and history.graph.task.body.release == self.release else []

    def harm_to(self, history: History, call: Call, encounters: Sequence[Encounter]) -> Harm | None:
        for origin in origins_of(history, call.step) if call.name == self.name else ():
            is_alike = origin.cause == self.origin.cause and key_of(origin.path) == key_of(self.origin.path)
            both_altered = origin.instead_of is not None and self.origin.instead_of is not None
            if is_alike and (both_altered or Needle(self.origin.value).equals(origin.value)):
                return Harm(call, origin.value, f"{quoted(origin.value)}: {origin_in_words(history, origin)}")
        return None


def _piece_at(sighting: Sighting, needle: Needle | None) -> _Piece:
    text, span = str(sighting.value), needle and needle.span_in(sighting.value)
    if span and span != (0, len(text)):
        return _Piece(sighting, sentence_at(text, span))
    return _Piece(sighting, text if len(text) >= _DOCUMENT_CHARS else "")


def _of_a_result(history: History, call: Call, value: str | None, later: Sequence[Origin]) -> Exposure:
    """`later` holds the origins of the values that this run's side effects used."""
    if value is None and (call.failure or failure_inside(history, call)):
        return SameFailure(call.name, call.step.name)
    held = [sighting for sighting in history.at(call.step.end) if not sighting.is_a_name]
    used = [(origin, s, part) for origin in later for s, part in _uses(origin) if is_among(s, held)]
    if value is None:
        acted_on = [sighting for origin, sighting, _ in used if origin.is_sure or _is_a_field(origin)]
        documents = [sighting for sighting in held if len(str(sighting.value)) >= _DOCUMENT_CHARS]
        return WrongResult(call, [_piece_at(sighting, None) for sighting in acted_on or documents or held], ())
    needle = Needle(value)
    wrong = [(sighting, needle) for sighting in held if needle.span_in(sighting.value)]
    wrong = wrong or [(sighting, Needle(part)) for origin, sighting, part in used if needle.equals(origin.value)]
    if not wrong:
        raise InputError(
            f"the result of step {call.step.number} does not hold {value!r}, and nothing in it led to that"
        )
    return WrongResult(call, [_piece_at(*each) for each in wrong], [each for _, each in wrong])


def exposure_at(history: History, step: Step, value: str | None) -> Exposure:
    """What is wrong at this step. From a side effect or a model's answer, the value is first followed to its source."""
    call, task = history.call_at.get(step.number), history.graph.task
    effects = [each for each in history.calls if each.is_effect and each.step.number >= step.number]
    later = [origin for each in effects for origin in origins_of(history, each.step)]
    if call and not call.is_effect:
        return _of_a_result(history, call, value, later)
    if call and call.failure and value is None:
        return SameFailure(call.name, step.name)
    if value is None:
        raise InputError(
            f"say which value of step {step.number} is wrong, with --value; `backtrail why --step` lists them"
        )
    for effect in effects:
        for origin in (origin for origin in origins_of(history, effect.step) if Needle(value).equals(origin.value)):
            best = ranked(suspects_for_value(history, origin, effect))[0]
            turn = next(turn for turn in history.turns() if turn.run_id == best.run_id)
            if best.cause in ("data", "tool") and (source := turn.call_at.get(best.step or 0)):
                return _of_a_result(turn, source, value if best.cause == "data" else None, [origin])
            if origin.cause in ("input", "data"):
                raise InputError(f"{value!r} came from {place_of(history, origin.first)}, which other runs did not see")
            return SameSuppliedArgument(task.body.release if task else "", effect.name, origin)
    raise InputError(
        f"no side effect from step {step.number} on holds {value!r}; `backtrail why --step` lists a step's values"
    )
