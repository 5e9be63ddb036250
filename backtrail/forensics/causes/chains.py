"""Follows a wrong value back to where it entered: into the runs that were called, up to a caller, and through stores.

Each link of the chain is one sentence. The last link is `shown` only if every link before it is sure.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Final

from backtrail.evidence.contents import Scalar
from backtrail.forensics.causes.by_values import suspects_for_value
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.dates import reading_behind
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.lost_context import no_texts, suspects_in_context
from backtrail.forensics.causes.matching import Needle, is_an_amount, is_distinctive, number_of, numbers_in
from backtrail.forensics.causes.namesakes import namesake_behind
from backtrail.forensics.causes.origins import Origin, origins_in_a_request, origins_in_called_runs, origins_of
from backtrail.forensics.causes.sightings import Sighting, key_of
from backtrail.forensics.causes.suspects import Link, Source, Suspect, Use, Weight, decision_behind
from backtrail.forensics.causes.usual import Usual
from backtrail.forensics.causes.wording import named, quoted, run_in_words, step_in_words
from backtrail.schemas.loose_json import text_of

_MAX_LINKS: Final = 16
_MAX_VALUES: Final = 300  # that one question may follow
_MAX_ARGUMENTS: Final = 10  # of one read


class Store:
    """Finds what other sessions wrote. This one finds nothing, and is for a run that is read alone."""

    def writer_of(self, turn: History, read: Call, value: Scalar) -> tuple[History, Call, bool] | None:
        """The side effect that stored a value in the read's result, and whether that is sure."""
        return None

    def overwriter_of(self, turn: History, read: Call, field: Sighting) -> tuple[History, Call, Scalar] | None:
        """The last side effect before the read that set this field of the same item, if it set another value."""
        return None

    def fetcher_of(self, turn: History, read: Call, value: Scalar) -> tuple[History, Call] | None:
        """An earlier call of the same tool that fetched this very answer, if each that did so had asked something else."""
        return None


NO_STORE: Final = Store()


def _is_a_sign(suspect: Suspect) -> bool:
    """Whether something speaks against the step, beyond the value's having passed through it."""
    return suspect.weight > Weight.SOURCE


def _after(suspect: Suspect, bridge: Sequence[Link], deeper: Iterable[Suspect], *, is_sure: bool) -> Iterator[Suspect]:
    """The suspects that lie behind `suspect`. A mere source is shown only if `suspect` was the one way to it."""
    for each in deeper:
        shown = each.shown and is_sure and (_is_a_sign(each) or suspect.shown)
        weight = each.weight if is_sure and _is_a_sign(each) else min(each.weight, suspect.weight)
        yield replace(each, links=[*suspect.chain, *bridge, *each.links], shown=shown, weight=weight)


def _of_a_write(suspects: Sequence[Suspect], write: Call) -> Iterator[Suspect]:
    """Words that the user gave, and that are wrong in a later session, were more likely misfiled than misspoken."""
    said = next((each for each in suspects if each.cause == "input"), None)
    for each in suspects if said and write.asker else ():
        if said and each.cause == "model" and each.weight == Weight.DOUBTFUL and each.name == write.name:
            reason = f"The model stored it with {write.title}, and may have misread what it was for."
            yield replace(each, links=said.chain, reason=reason, weight=said.weight, is_misfiled=True)
    yield from (replace(each, name=write.name) if each.cause == "input" else each for each in suspects)


def _stored_another_number(suspect: Suspect) -> bool:
    """Whether a model stored a number that nobody gave, and left out one that the user did give in that turn."""
    use = suspect.use
    if not (use and use.call and use.call.is_effect and suspect.cause == use.origin.cause == "model"):
        return False
    said = (number for each in use.turn.said for number, _ in numbers_in(str(each.value)))
    is_made_up = number_of(use.origin.value) is not None and not use.origin.working and suspect.weight >= Weight.SOURCE
    return is_made_up and any(not Needle(number).is_in(use.call.arguments) for number in said)


class Tracer:
    def __init__(self, store: Store = NO_STORE, usual: Usual | None = None) -> None:
        self._store, self._usual = store, usual
        self._values_left = _MAX_VALUES
        self._under_way: set[tuple[str, str, Scalar]] = set()

    def suspects(self, turn: History, origins: Sequence[Origin], call: Call | None) -> list[Suspect]:
        """For the origins of one wrong value, which `call` used."""
        found = [each for origin in origins for each in self._follow(turn, origin, call)]
        has_a_sign = any(_is_a_sign(each) and (each.shown or each.cause in ("context", "model")) for each in found)
        runs_that_gave_data = {each.run_id for each in found if each.cause == "data" and each.weight >= Weight.DOUBTFUL}
        ways = {each.is_behind_a_store for each in found if each.shown or each.is_behind_a_store}
        if has_a_sign or len(runs_that_gave_data) > 1 or len(ways) > 1:
            return [each if _is_a_sign(each) else each.as_a_guess() for each in found]
        return found

    def _follow(self, turn: History, origin: Origin, call: Call | None) -> list[Suspect]:
        slot = (turn.run_id, call.step.start.id if call else "", origin.value)
        if slot in self._under_way or len(self._under_way) >= _MAX_LINKS or self._values_left <= 0:
            return []
        self._under_way.add(slot)
        self._values_left -= 1
        use = Use(turn, origin, call)
        near = (
            *suspects_for_value(turn, origin, call),
            *suspects_in_context(turn, origin, call, self._usual.texts_under if self._usual else no_texts),
        )
        found = [each for suspect in near for each in self._with_what_lies_behind(replace(suspect, use=use))]
        self._under_way.remove(slot)
        return found

    def _with_what_lies_behind(self, suspect: Suspect) -> Iterator[Suspect]:
        source, turn = suspect.source, suspect.turn
        read = turn.call_at.get(suspect.step or 0) if source and source.sighting.source == "result" else None
        if source is None:
            deeper = []
        elif read and suspect.cause == "data":
            deeper = list(self._in_called_runs(suspect, source, read))
            if stale := not deeper and self._as_stale(suspect, source, read):
                yield stale
                return
            deeper = deeper or list(self._in_a_store(suspect, source, read))
        else:
            deeper = list(self._in_the_caller(suspect, source)) if suspect.cause == "input" else []
        yield from deeper
        if any(each.weight > Weight.DECISION for each in deeper):
            yield suspect.as_a_guess(Weight.PASSED_ON)
        elif source and read and suspect.cause == "data":
            yield from self._at_a_read(suspect, source, read)
        else:
            yield suspect.as_a_guess() if self._usual and self._usual.are_good and source else suspect

    def _at_a_read(self, suspect: Suspect, source: Source, read: Call) -> Iterator[Suspect]:
        """A tool that is given amounts may only have worked with them, above all if it made no call of its own."""
        if reading := reading_behind(source.value, read.arguments):
            yield replace(suspect, reason=f"{suspect.reason} That is {reading}.", weight=Weight.LIKELY, shown=False)
            return
        if namesake := namesake_behind(read, suspect.turn.at(read.step.end), source.sighting, source.value):
            reason = f"{suspect.reason} {read.title} {namesake}."
            yield replace(suspect, reason=reason, weight=Weight.LIKELY, shown=False)
            return
        suspect = self._as_cached(suspect, source, read)
        origins = origins_of(suspect.turn, read.step)[:_MAX_ARGUMENTS]
        amounts = [
            each
            for each in origins
            if is_an_amount(key_of(each.path), each.value) and each.cause not in ("input", "release")
        ]
        checked = self._usual.checked(suspect, source, read) if self._usual else suspect
        in_the_question = list(self._in_the_question(suspect, source, read, origins))
        if in_the_question and not _is_a_sign(checked):  # it may be the right answer to a wrong question
            checked = checked.as_a_guess(Weight.SOURCE)
        if amounts and is_an_amount("", source.value) and not _is_a_sign(checked):
            says = f"{read.title} was given {', '.join(map(named, amounts))}, and may only have worked with that."
            at_most = Weight.SOURCE if suspect.turn.calls_within(read) else Weight.DOUBTFUL
            yield replace(checked.as_a_guess(at_most), reason=f"{checked.reason} {says}")
            yield from self._in_the_amounts(suspect, source, read, amounts)
        else:
            yield checked
        yield from in_the_question

    def _in_the_amounts(
        self, suspect: Suspect, source: Source, read: Call, amounts: Sequence[Origin]
    ) -> Iterator[Suspect]:
        for origin in amounts:
            bridge = Link(
                suspect.run_id, read.step.start.id, read.step.number, f"{read.title} was given {named(origin)}."
            )
            deeper = self._follow(suspect.turn, origin, read)
            # Nobody said that this amount is the wrong one.
            deeper = [
                each
                if each.cause in ("data", "context") and each.weight > Weight.LIKELY
                else each.as_a_guess(Weight.LIKELY)
                for each in deeper
            ]
            yield from _after(suspect.as_a_guess(), [bridge], deeper, is_sure=source.is_sure)
        if read.asker:
            reason = f"The model chose what to give {read.title}, at {step_in_words(suspect.turn, read.asker.number)}."
            yield replace(decision_behind(suspect.turn, read, reason, Weight.DOUBTFUL), links=suspect.chain)

    def _as_stale(self, suspect: Suspect, source: Source, read: Call) -> Suspect | None:
        if (found := self._store.overwriter_of(suspect.turn, read, source.sighting)) is None:
            return None
        writer, write, value = found
        where = f"{write.title} at {step_in_words(writer, write.step.number)}"
        reason = f"{suspect.reason} Before that, {where} had set it to {quoted(value)}."
        is_from_a_cache = (
            bool(writer.calls_within(write)) and read.step.role == "tool" and not suspect.turn.calls_within(read)
        )
        reason += f" {read.title} asked no store, so it seems to answer from a cache." if is_from_a_cache else ""
        since_us, shown = (write.step.end or write.step.start).time_us, is_from_a_cache and source.is_sure
        return replace(suspect, reason=reason, weight=Weight.CONTRAST, shown=shown, since_us=since_us)

    def _as_cached(self, suspect: Suspect, source: Source, read: Call) -> Suspect:
        """It weighs no more for that, since a cache may rightly ignore some arguments."""
        asked_no_store = read.step.role == "tool" and not suspect.turn.calls_within(read)
        if (found := self._store.fetcher_of(suspect.turn, read, source.value) if asked_no_store else None) is None:
            return suspect
        other, fetch = found
        reason = (
            f"{suspect.reason} {read.title} asked no store, and gave just what it had fetched for "
            f"{quoted(text_of(fetch.meant))} at {step_in_words(other, fetch.step.number)}. A cache may mix the two up."
        )
        return replace(suspect, reason=reason, is_anothers_answer=True)

    def _in_called_runs(self, suspect: Suspect, source: Source, read: Call) -> Iterator[Suspect]:
        for called, origin in origins_in_called_runs(suspect.turn, read, source.value):
            bridge = Link(called.run_id, called.ending.id, None, f"{read.title} had it from {run_in_words(called)}.")
            yield from _after(suspect, [bridge], self._follow(called, origin, None), is_sure=source.is_sure)

    def _in_the_caller(self, suspect: Suspect, source: Source) -> Iterator[Suspect]:
        if suspect.turn.caller is None:
            return
        caller, call = suspect.turn.caller
        says = f"That run was called by {call.title} at {step_in_words(caller, call.step.number)}."
        bridge = Link(caller.run_id, call.step.start.id, call.step.number, says)
        for origin in origins_in_a_request(caller, call, Needle(source.value))[:1]:
            yield from _after(suspect, [bridge], self._follow(caller, origin, call), is_sure=source.is_sure)

    def _in_a_store(self, suspect: Suspect, source: Source, read: Call) -> Iterator[Suspect]:
        if (found := self._store.writer_of(suspect.turn, read, source.value)) is None:
            return
        writer, write, is_sure = found
        session = f", in the session {writer.session}" if writer.session else ""
        where = f"{write.title} at {step_in_words(writer, write.step.number)}{session}"
        says = f"{quoted(source.value)} {'was' if is_sure else 'may have been'} stored earlier by {where}."
        bridge = Link(writer.run_id, write.step.start.id, write.step.number, says)
        for origin in origins_in_a_request(writer, write, Needle(source.value))[:1]:
            deeper = self._follow(writer, origin, write)
            deeper = [each if is_sure else each.as_a_guess(Weight.DECISION) for each in deeper]
            by_the_write = [replace(each, is_behind_a_store=True) for each in _of_a_write(deeper, write)]
            yield from _after(suspect, [bridge], by_the_write, is_sure=is_sure and source.is_sure)

    def _in_the_question(
        self, suspect: Suspect, source: Source, read: Call, origins: Sequence[Origin]
    ) -> Iterator[Suspect]:
        """A right answer to a wrong question: only what speaks against one of the read's own arguments is kept."""
        for origin in origins:
            says = f"{read.title} was asked about {quoted(origin.value)}."
            bridge = Link(suspect.run_id, read.step.start.id, read.step.number, says)
            behind = self._follow(suspect.turn, origin, read)
            is_telling = (
                origin.is_altered or (origin.cause != "data" and origin.is_sure) or is_distinctive(origin.value)
            )
            signs = [each for each in behind if each.weight > Weight.LIKELY and (is_telling or each.shown)]
            signs += [replace(each, weight=Weight.LIKELY) for each in behind if _stored_another_number(each)]
            # The argument is not known to be wrong, so only a value that the model lacked is more than a guess.
            signs = [each if each.cause == "context" else each.as_a_guess(Weight.LIKELY) for each in signs]
            yield from _after(suspect, [bridge], signs, is_sure=source.is_sure)
