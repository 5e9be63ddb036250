"""Follows a wrong result forwards: says whether a later call's arguments rest on it, and by which way."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Final, NamedTuple

from backtrail.evidence.contents import Scalar, leaves
from backtrail.forensics.causes.arithmetic import Working, working_of
from backtrail.forensics.causes.calls import Call, has_unreadable_arguments
from backtrail.forensics.causes.harm_rules import OTHER_SOURCES, Reason, Verdict, gravest, may_be_derived
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, is_distinctive, number_of, numbers_in
from backtrail.forensics.causes.origins import MAX_VALUES, Origin, is_a_copy, origins_of, origins_of_value, values_of
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.forensics.causes.wording import place_of, quoted
from backtrail.schemas.bodies import CIRCUMSTANCES, SHARED_READS
from backtrail.schemas.keys import short_hash
from backtrail.schemas.loose_json import members, text_of

_MAX_HOPS: Final = 20  # calls through which a value is followed
_SAYS_HOW_IT_IS_SENT: Final = re.compile(r"content-type|idempotency|version|accept|beta")  # of a header


class Encounter(NamedTuple):
    """A call in which a run met the fault."""

    run_id: str
    call: Call
    wrong: Sequence[Sighting] = ()  # the parts of the call's result that are wrong
    is_rest_sound: bool = False  # whether the other parts of the result are known not to be affected
    is_the_whole_answer: bool = False  # the run asked for just this amount or flag, so it must have had a use for it


class Encounters:
    """Those of one session so far, in order. A long session has many, so each question has its own index."""

    def __init__(self) -> None:
        self.first: Encounter | None = None
        self.first_for_a_whole_answer: Encounter | None = None
        self.is_any_seen = False  # else they are only calls that cannot be read
        self._by_run: defaultdict[str, list[Encounter]] = defaultdict(list)

    def __bool__(self) -> bool:
        return self.first is not None

    def add(self, encounter: Encounter) -> None:
        self.first = self.first or encounter
        if encounter.is_the_whole_answer and self.first_for_a_whole_answer is None:
            self.first_for_a_whole_answer = encounter
        self._by_run[encounter.run_id].append(encounter)

    def in_run(self, run_id: str) -> Sequence[Encounter]:
        return self._by_run.get(run_id, ())


def is_among(sighting: Sighting, others: Sequence[Sighting]) -> bool:
    return any(other.event is sighting.event and other.path == sighting.path for other in others)


def sources_of(origin: Origin) -> list[tuple[Sighting, Scalar]]:
    """What a value rests on, and where that stood: the value itself, or the numbers that it was worked out from."""
    if origin.working is None:
        return [(origin.first, origin.value)]
    return [(o.sighting, o.number if o.span else o.sighting.value) for o in origin.working.operands]


def _named(origin: Origin) -> str:
    return f"{key_of(origin.path) or 'its value'} {quoted(origin.value)}"


class Follower:
    """Follows one fault through one turn."""

    def __init__(
        self, history: History, encounters: Encounters, *, original: Call, wrong: Sequence[Scalar], named: bool
    ) -> None:
        """`original` is the call that was complained of. With `named`, only these very values are wrong, and not the
        rest of the texts that they stand in."""
        self._history, self._encounters, self._original, self._is_named = history, encounters, original, named
        self._needles = [Needle(value) for value in wrong]
        amounts = [] if named else [number for value in wrong for number, _ in numbers_in(str(value))]
        self._wrong_values = [*wrong, *amounts]
        self._links: dict[tuple[str, str], Verdict] = {}

    def link_to(self, call: Call, turn: History | None = None, hops: int = 0) -> Verdict:
        """Whether the call's arguments rest on the fault. `turn` is the call's own, if that is an earlier one."""
        turn = turn or self._history
        if (slot := (turn.run_id, call.step.start.id)) not in self._links:
            self._links[slot] = gravest(list(self._verdicts_on(turn, call, hops))) or OTHER_SOURCES
        return self._links[slot]

    def _verdicts_on(self, turn: History, call: Call, hops: int) -> Iterator[Verdict]:
        if call.arguments is None:
            yield Verdict(Reason.PAYLOAD_NOT_KEPT, f"the arguments of {call.name} are not kept")
        origins, count = origins_of(turn, call.step, call), len(values_of(turn, call.step, call))
        for each in (call, *turn.calls_within(call)):
            for needle in self._needles:
                origins += origins_of_value(turn, each, needle)
        for origin in origins:
            yield self._verdict_on(origin, origins, hops)
            if (working := _other_working(turn, call, origin)) and self._uses_the_fault(working):
                yield Verdict(Reason.VALUE_AMBIGUOUS, f"{_named(origin)} was given as it is, but is also {working}")
        if count > MAX_VALUES or has_unreadable_arguments(turn.graph, call):
            yield Verdict(Reason.VALUE_NOT_FOLLOWED, f"not all the arguments of {call.name} could be read")
        for request in (each for each in (call, *turn.calls_within(call)) if each.step.kind == "http"):
            yield from self._verdicts_on_headers(turn, request)
        if call.is_effect:
            yield from self._verdicts_on_what_it_had_besides(turn, call)
        if call.is_effect and call.step.role == "file":
            yield self._verdict_on_a_file(turn, call)
        if call.is_effect and (asked := self._encounters.first_for_a_whole_answer):
            yield Verdict(Reason.MAY_HAVE_DECIDED, f"it asked {asked.call.title} for just that value, and then acted")
        if call.is_effect and not count:
            yield Verdict(Reason.VALUE_NOT_FOLLOWED, f"{call.name} has no arguments, so what it acted on is not known")

    def _verdicts_on_what_it_had_besides(self, turn: History, effect: Call) -> Iterator[Verdict]:
        """A side effect can get the wrong value by other ways than its arguments."""
        inner, faulty = turn.calls_within(effect), self._original.name
        askers = [each.call for each in self._encounters.in_run(turn.run_id) if each.call.name != faulty]
        for asker in (each for each in askers if each.step.number == effect.step.number):
            made = [each for each in inner or [effect] if each.is_effect and each is not asker]
            for needle, call in product(self._needles, made):
                if is_distinctive(needle.value) and needle.is_in(call.arguments):
                    how = f"asked {faulty} itself, and passed {quoted(needle.value)} to {call.title}"
                    yield Verdict(Reason.RESTS_ON_FAULT, f"{asker.name} {how}")
            yield Verdict(Reason.VALUE_NOT_FOLLOWED, f"{asker.name} asked {faulty} itself")
        for program in (each for each in (effect, *inner) if each.is_effect and each.step.role == "program"):
            what = f"{program.name} is a program, which may have got the value by its variables, its input or a file"
            yield Verdict(Reason.VALUE_NOT_FOLLOWED, what)

    def _uses_the_fault(self, working: Working) -> bool:
        used = (operand.sighting for operand in working.operands)
        return any(is_among(each, met.wrong) for each in used for met in self._encounters.in_run(each.run_id))

    def _verdicts_on_headers(self, turn: History, request: Call) -> Iterator[Verdict]:
        """Only a hash of each header is stored, so a value is seen there only if it is the whole of one."""
        start = request.step.start
        hashes = members(turn.graph.value(start, CIRCUMSTANCES)) if CIRCUMSTANCES in start.refs else {}
        for name, digest in hashes.items():
            if copied := [each.value for each in self._needles if digest == short_hash(str(each.value))]:
                yield Verdict(Reason.RESTS_ON_FAULT, f"{quoted(copied[0])} was sent in the {name}")
            elif not _SAYS_HOW_IT_IS_SENT.search(name):
                yield Verdict(Reason.VALUE_NOT_FOLLOWED, f"the {name} is not stored, and may stem from the wrong value")

    def _verdict_on_a_file(self, turn: History, write: Call) -> Verdict:
        """What went into a file is no argument of the step that opened it."""
        path = members(write.arguments).get("path")
        written = [text for each in turn.file_contents if each.get("path") == path for _, text in leaves(each)]
        for needle in (needle for needle in self._needles if is_distinctive(needle.value)):
            if needle.is_in(written):
                return Verdict(Reason.RESTS_ON_FAULT, f"{quoted(needle.value)} was written into {path}")
        return Verdict(Reason.VALUE_NOT_FOLLOWED, f"what was written into {path} may stem from the wrong value")

    def _verdict_on(self, origin: Origin, siblings: Sequence[Origin], hops: int) -> Verdict:
        """On one value of a call. `siblings` are all the call's values, the parts of its texts among them."""
        verdicts = [self._verdict_on_source(origin, *source, hops) for source in sources_of(origin)]
        if grave := gravest([verdict for verdict in verdicts if verdict]):
            return grave
        for sighting, value in sources_of(origin):
            if any(needle.equals(value) for needle in self._needles):
                where = place_of(self._history, sighting)
                return Verdict(
                    Reason.VALUE_AMBIGUOUS, f"{_named(origin)} matches the wrong value, but was traced to {where}"
                )
        if all(verdicts):
            return OTHER_SOURCES
        if may_be_derived(_own_words(origin, siblings), self._wrong_values, is_from_a_model=origin.cause == "model"):
            return Verdict(
                Reason.VALUE_NOT_FOLLOWED, f"{_named(origin)} has no known source, and may stem from the wrong value"
            )
        return OTHER_SOURCES

    def _verdict_on_source(self, origin: Origin, sighting: Sighting, value: Scalar, hops: int) -> Verdict | None:
        """None if this place does not account for the value: the model or the code made it, or it matches by chance."""
        is_sure = bool(origin.working) or is_a_copy(origin)
        for encounter in self._encounters.in_run(sighting.run_id):
            if sighting.event is encounter.call.step.end and (
                found := self._from_the_fault(origin, encounter, sighting, value)
            ):
                return found
        if not (is_sure or sighting.cause == "input" or sighting.key == key_of(origin.path) != ""):
            return None
        if sighting.cause == "input" or self._came_before_the_fault(sighting):
            return OTHER_SOURCES
        if sighting.source not in ("result", "error"):
            return None
        turn = self._history.turn_of(sighting)
        if (source := turn.call_at.get(sighting.step or 0)) is None:
            return OTHER_SOURCES if sighting.step is None else None  # a clock or an id; else a model's error
        return self._through(origin, turn, source, hops, is_sure)

    def _from_the_fault(
        self, origin: Origin, encounter: Encounter, sighting: Sighting, value: Scalar
    ) -> Verdict | None:
        """For a value that first stood in the faulty call's result. None if it is a sound part of that result."""
        title, is_sure = encounter.call.title, bool(origin.working) or is_a_copy(origin)
        in_doubt = Verdict(Reason.VALUE_AMBIGUOUS, f"{_named(origin)} may have come from {title}")
        is_the_value = any(needle.equals(value) for needle in self._needles)
        overlaps = any(needle.span_in(value) or Needle(value).span_in(needle.value) for needle in self._needles)
        if not (is_among(sighting, encounter.wrong) and (overlaps or not self._is_named)):
            return None if encounter.is_rest_sound else in_doubt
        if not (is_sure or (is_the_value and self._is_named)):
            return in_doubt
        how = f"is {origin.working}" if origin.working else f"came from {title}"
        if encounter.call.name == self._original.name and encounter.call.intent != self._original.intent:
            # The same answer may be right where something else was asked, so the reader is shown the question.
            how += f", though {encounter.call.name} was asked {quoted(text_of(encounter.call.meant))}"
        return Verdict(Reason.RESTS_ON_FAULT, f"{_named(origin)} {how}")

    def _through(self, origin: Origin, turn: History, source: Call, hops: int, is_sure: bool) -> Verdict:
        """For a value that another call returned after the fault: that call may have been given the wrong value."""
        if hops >= _MAX_HOPS:
            return Verdict(Reason.VALUE_NOT_FOLLOWED, f"{_named(origin)} passed through over {_MAX_HOPS} calls")
        link = self.link_to(source, turn, hops + 1)
        if link.harmed is False:
            return OTHER_SOURCES
        is_one_of_many = source.step.role == "database" and SHARED_READS in members(source.arguments)
        reason = link.reason if is_sure and not is_one_of_many else Reason.VALUE_AMBIGUOUS
        return Verdict(reason, f"{_named(origin)} came from {source.title}, where {link.because}")

    def _came_before_the_fault(self, sighting: Sighting) -> bool:
        if (first := self._encounters.first) is None:
            return True
        if sighting.run_id != first.run_id:
            return self._history.turn_of(sighting).number < self._history.turn_named(first.run_id).number
        start = first.call.step.start
        return sighting.event.writer == start.writer and sighting.event.seq <= start.seq


def _other_working(turn: History, call: Call, origin: Origin) -> Working | None:
    """An amount that stands in the data may have been worked out all the same, and match by chance."""
    number = None if origin.working or isinstance(origin.value, bool) else number_of(origin.value)
    return working_of(number, turn.before(call.step.start)) if number and call.is_effect else None


def _own_words(origin: Origin, siblings: Sequence[Origin]) -> Scalar:
    """A text without its ids, amounts and quotations, each of which is followed by itself."""
    if not (isinstance(text := origin.value, str) and (origin.parts or re.search(r"[\s/]", text))):
        return origin.value
    parts = {str(each.value) for each in siblings if each.path == origin.path and each.value != origin.value}
    for part in sorted(parts, key=len, reverse=True):
        text = re.sub(re.escape(part), "_", text, flags=re.IGNORECASE)
    return text
