"""Follows a wrong result forwards: says whether a later call's arguments rest on it, and by which way."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Final, NamedTuple

from backtrail.evidence.contents import Scalar, leaves
from backtrail.forensics.causes.arithmetic import Working, working_of
from backtrail.forensics.causes.calls import Call, has_unreadable_arguments
from backtrail.forensics.causes.encounters import Encounter, Encounters, is_among
from backtrail.forensics.causes.harm_rules import OTHER_SOURCES, Reason, Verdict, gravest, may_be_derived
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import Needle, is_distinctive, number_of, numbers_in
from backtrail.forensics.causes.origins import (
    MAX_VALUES,
    Origin,
    is_a_copy,
    origins_in_a_request,
    origins_in_called_runs,
    origins_of,
    origins_of_value,
    sources_of,
    values_of,
)
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.forensics.causes.wording import named, place_of, quoted, run_in_words
from backtrail.schemas.bodies import CIRCUMSTANCES, SHARED_READS
from backtrail.schemas.keys import short_hash
from backtrail.schemas.loose_json import members, text_of

_MAX_HOPS: Final = 20  # calls through which a value is followed
_SAYS_HOW_IT_IS_SENT: Final = re.compile(r"content-type|idempotency|version|accept|beta")  # of a header


# For a fault that is in no call's result: says of one value of a call, or of a run's answer, whether it is the fault.
Judge = Callable[[History, Origin, Call | None], Verdict | None]


class _Asked(NamedTuple):
    """One value, and where it was used."""

    turn: History
    origin: Origin
    call: Call | None  # None if the run answered its caller with the value
    hops: int


class Follower:
    """Follows one fault through one turn, and through the runs that the turn called."""

    def __init__(
        self,
        encounters: Encounters,
        *,
        wrong: Sequence[Scalar],
        original: Call | None = None,
        is_named: bool = True,
        judge: Judge | None = None,
    ) -> None:
        """`original` is the call that was complained of. With `is_named`, only these very values are wrong, and not the
        rest of the texts that they stand in."""
        self._encounters, self._original, self._is_named, self._judge = encounters, original, is_named, judge
        self._needles = [Needle(value) for value in wrong]
        amounts = [] if is_named else [number for value in wrong for number, _ in numbers_in(str(value))]
        self._wrong_values = [*wrong, *amounts]
        self._links: dict[tuple[str, str], Verdict] = {}

    def link_to(self, turn: History, call: Call, hops: int = 0) -> Verdict:
        """Whether the call's arguments rest on the fault."""
        if (slot := (turn.run_id, call.step.start.id)) not in self._links:
            verdicts = list(self._verdicts_on(turn, call, hops))
            carried = dict.fromkeys(value for verdict in verdicts for value in verdict.carried)
            self._links[slot] = (gravest(verdicts) or OTHER_SOURCES)._replace(carried=tuple(carried))
        return self._links[slot]

    def _verdicts_on(self, turn: History, call: Call, hops: int) -> Iterator[Verdict]:
        if call.arguments is None:
            yield Verdict(Reason.PAYLOAD_NOT_KEPT, f"the arguments of {call.name} are not kept")
        origins, count = origins_of(turn, call.step, call), len(values_of(turn, call.step, call))
        for each in (call, *turn.calls_within(call)):
            for needle in self._needles:
                origins += origins_of_value(turn, each, needle)
        for origin in origins:
            verdict = self._verdict_on(_Asked(turn, origin, call, hops), origins)
            yield verdict._replace(carried=[origin.value] if verdict.harmed else ())
            if (working := _other_working(turn, call, origin)) and self._uses_the_fault(working):
                yield Verdict(Reason.VALUE_AMBIGUOUS, f"{named(origin)} was given as it is, but is also {working}")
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
        if call.is_effect and turn.caller and self.link_to(*turn.caller, hops + 1).harmed:
            yield Verdict(Reason.MAY_HAVE_DECIDED, "its caller sent it the wrong value, and it then acted")
        if call.is_effect and not count:
            yield Verdict(Reason.VALUE_NOT_FOLLOWED, f"{call.name} has no arguments, so what it acted on is not known")

    def _verdicts_on_what_it_had_besides(self, turn: History, effect: Call) -> Iterator[Verdict]:
        """A side effect can get the wrong value by other ways than its arguments."""
        inner, faulty = turn.calls_within(effect), self._original.name if self._original else ""
        met = self._encounters.in_step(turn.run_id, effect.step.number) if faulty else ()
        for asker in (each.call for each in met if each.is_in_the_result and each.call.name != faulty):
            made = [each for each in inner or [effect] if each.is_effect and each is not asker]
            for needle, call in product(self._needles, made):
                if is_distinctive(needle.value) and needle.is_in(call.arguments):
                    how = f"asked {faulty} itself, and passed {quoted(needle.value)} to {call.title}"
                    yield Verdict(Reason.RESTS_ON_FAULT, f"{asker.name} {how}", [needle.value])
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
                return Verdict(Reason.RESTS_ON_FAULT, f"{quoted(needle.value)} was written into {path}", [needle.value])
        return Verdict(Reason.VALUE_NOT_FOLLOWED, f"what was written into {path} may stem from the wrong value")

    def _verdict_on(self, asked: _Asked, siblings: Sequence[Origin] = ()) -> Verdict:
        """On one value. `siblings` are all the values of its call, the parts of its texts among them."""
        turn, origin = asked.turn, asked.origin
        judged = self._judge(turn, origin, asked.call) if self._judge else None
        verdicts = [self._verdict_on_source(asked, *source) for source in sources_of(origin)]
        if grave := gravest([verdict for verdict in (judged, *verdicts) if verdict]):
            return grave
        for sighting, value in sources_of(origin):
            if any(needle.equals(value) for needle in self._needles):
                where = place_of(turn, sighting)
                return Verdict(
                    Reason.VALUE_AMBIGUOUS, f"{named(origin)} matches the wrong value, but was traced to {where}"
                )
        if all(verdicts):
            return OTHER_SOURCES
        if may_be_derived(_own_words(origin, siblings), self._wrong_values, is_from_a_model=origin.cause == "model"):
            return Verdict(
                Reason.VALUE_NOT_FOLLOWED, f"{named(origin)} has no known source, and may stem from the wrong value"
            )
        return OTHER_SOURCES

    def _verdict_on_source(self, asked: _Asked, sighting: Sighting, value: Scalar) -> Verdict | None:
        """None if this place does not account for the value: the model or the code made it, or it matches by chance."""
        origin, turn = asked.origin, asked.turn.turn_of(sighting)
        for encounter in (each for each in self._encounters.in_run(sighting.run_id) if each.is_in_the_result):
            if sighting.event is encounter.call.step.end and (
                found := self._from_the_fault(origin, encounter, sighting, value)
            ):
                return found
        if not (_is_sure(origin) or sighting.cause == "input" or sighting.key == key_of(origin.path) != ""):
            return None
        if asked.hops >= _MAX_HOPS:
            return Verdict(Reason.VALUE_NOT_FOLLOWED, f"{named(origin)} passed through over {_MAX_HOPS} calls")
        if sighting.cause == "input":
            return self._from_the_caller(asked, *turn.caller, value) if turn.caller else OTHER_SOURCES
        if self._came_before_the_fault(turn, sighting):
            return OTHER_SOURCES
        if sighting.source not in ("result", "error"):
            return None
        if (source := turn.call_at.get(sighting.step or 0)) is None:
            return OTHER_SOURCES if sighting.step is None else None  # a clock or an id; else a model's error
        return self._through(asked, turn, source, value)

    def _from_the_fault(
        self, origin: Origin, encounter: Encounter, sighting: Sighting, value: Scalar
    ) -> Verdict | None:
        """For a value that first stood in the faulty call's result. None if it is a sound part of that result."""
        title, original = encounter.call.title, self._original
        in_doubt = Verdict(Reason.VALUE_AMBIGUOUS, f"{named(origin)} may have come from {title}")
        is_the_value = any(needle.equals(value) for needle in self._needles)
        overlaps = any(needle.span_in(value) or Needle(value).span_in(needle.value) for needle in self._needles)
        if not (is_among(sighting, encounter.wrong) and (overlaps or not self._is_named)):
            return None if encounter.is_rest_sound or is_among(sighting, encounter.sound) else in_doubt
        if not (_is_sure(origin) or (is_the_value and self._is_named)):
            return in_doubt
        how = f"is {origin.working}" if origin.working else f"came from {title}"
        if original and encounter.call.name == original.name and encounter.call.intent != original.intent:
            # The same answer may be right where something else was asked, so the reader is shown the question.
            how += f", though {encounter.call.name} was asked {quoted(text_of(encounter.call.meant))}"
        return Verdict(Reason.RESTS_ON_FAULT, f"{named(origin)} {how}")

    def _passed_on(self, origin: Origin, link: Verdict | None, how: str, *, is_sure: bool) -> Verdict:
        if link is None or link.harmed is False:
            return OTHER_SOURCES
        return Verdict(
            link.reason if is_sure else Reason.VALUE_AMBIGUOUS, f"{named(origin)} {how}, where {link.because}"
        )

    def _from_the_caller(self, asked: _Asked, caller: History, call: Call, value: Scalar) -> Verdict:
        """For a value that a called run was sent."""
        origins = origins_in_a_request(caller, call, Needle(value))
        verdicts = [self._verdict_on(_Asked(caller, each, call, asked.hops + 1)) for each in origins]
        link = gravest(verdicts) if origins else self.link_to(caller, call, asked.hops + 1)
        is_sure = bool(origins) and (asked.origin.working is None or asked.origin.working.is_sure)
        return self._passed_on(asked.origin, link, f"came from its caller's {call.title}", is_sure=is_sure)

    def _through(self, asked: _Asked, turn: History, source: Call, value: Scalar) -> Verdict:
        """For a value that another call returned after the fault: that call may have been given the wrong value."""
        origin, hops, called = asked.origin, asked.hops + 1, turn.called_by(source)
        if inner := origins_in_called_runs(turn, source, value):
            parts = ((run, part, whole.parts) for run, whole in inner for part in (whole, *whole.parts))
            link = gravest([self._verdict_on(_Asked(run, part, None, hops), others) for run, part, others in parts])
            return self._passed_on(origin, link, f"came from {run_in_words(inner[0][0])}", is_sure=_is_sure(origin))
        link = self.link_to(turn, source, hops)
        if not link.harmed and any(self._encounters.in_run(run.run_id) for run in called):
            because = f"{named(origin)} came from {source.title}, whose called run met the fault"
            return Verdict(Reason.VALUE_NOT_FOLLOWED, because)
        is_one_of_many = source.step.role == "database" and SHARED_READS in members(source.arguments)
        is_sure = _is_sure(origin) and not is_one_of_many
        return self._passed_on(origin, link, f"came from {source.title}", is_sure=is_sure)

    def _came_before_the_fault(self, turn: History, sighting: Sighting) -> bool:
        if self._judge or turn.caller:
            return False
        if (first := self._encounters.first) is None:
            return True
        if sighting.run_id != first.run_id:
            return turn.number < turn.turn_named(first.run_id).number
        start = first.call.step.start
        return sighting.event.writer == start.writer and sighting.event.seq <= start.seq


def _is_sure(origin: Origin) -> bool:
    return origin.working.is_sure if origin.working else is_a_copy(origin)


def _other_working(turn: History, call: Call, origin: Origin) -> Working | None:
    """An amount that stands in the data may have been worked out all the same, and match by chance."""
    number = None if origin.working or isinstance(origin.value, bool) else number_of(origin.value)
    return working_of(number, turn.before(call.step.start), only_simple=True) if number and call.is_effect else None


def _own_words(origin: Origin, siblings: Sequence[Origin]) -> Scalar:
    """A text without its ids, amounts and quotations, each of which is followed by itself."""
    if not (isinstance(text := origin.value, str) and (origin.parts or re.search(r"[\s/]", text))):
        return origin.value
    parts = {str(each.value) for each in siblings if each.path == origin.path and each.value != origin.value}
    for part in sorted(parts, key=len, reverse=True):
        text = re.sub(re.escape(part), "_", text, flags=re.IGNORECASE)
    return text
