"""Suspects for a value that is known, or feared, to be wrong."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

from backtrail.evidence.call_failures import Failure
from backtrail.evidence.contents import Scalar, leaves
from backtrail.evidence.words import folded
from backtrail.forensics.causes.arithmetic import Working, working_of
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.failures import failed_calls, failure_inside, suspect_failure, was_hidden
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.knowledge import Known
from backtrail.forensics.causes.matching import Needle, is_distinctive, number_of, numbers_in, shape_of
from backtrail.forensics.causes.origins import Origin, is_a_copy, origins_of
from backtrail.forensics.causes.sightings import Operand, Sighting, key_of, operands_in
from backtrail.forensics.causes.suspects import Source, Suspect, Weight, decision_behind
from backtrail.forensics.causes.units import other_unit
from backtrail.forensics.causes.wording import context_of, ending_with, place_of, quoted, run_in_words, step_in_words
from backtrail.schemas.loose_json import members, text_of

_MAX_REWORDED: Final = 1000  # the latest values, among which the source of a rewording is looked for
_AN_ID: Final = re.compile(r"(?=.*[A-Za-z])(?=.*\d{3})[\w-]{4,}")


def _failures_before(history: History, sighting: Sighting) -> list[tuple[Call, Failure]]:
    """The reads that failed before the sighting, in its turn, the latest first."""
    failed = failed_calls(history.turn_of(sighting))
    earlier = [pair for pair in failed if not pair[0].is_effect and pair[0].step.number < (sighting.step or math.inf)]
    return earlier[::-1]


def _shares_an_id(one: Call, other: Call) -> bool:
    ids = (Needle(value) for _, value in leaves(one.meant) if is_distinctive(value))
    return any(needle.is_in(other.meant) for needle in ids)


def _led_to(history: History, failed: Call, sighting: Sighting, call: Call | None) -> bool:
    """Whether a failed read is tied to a value: it was the last read before it, or was about the same id as `call`."""
    turn, until = history.turn_of(sighting), sighting.step or math.inf
    answered = {s.step for s in turn.before() if s.cause == "data" and s.source == "result" and s.step}
    was_the_last_read = not any(failed.step.number < step < until for step in answered)
    return was_the_last_read or (call is not None and _shares_an_id(call, failed))


def _words_of(name: str) -> set[str]:
    return {word.casefold().removesuffix("s") for word in re.findall(r"[A-Za-z][a-z]{2,}", name)}


def _was_to_give(failed: Call, origin: Origin, call: Call | None) -> bool:
    """Whether a read is named for what the value is used as, as `get_rate` is for `rate`. Order alone shows no cause."""
    return not _words_of(failed.name).isdisjoint(_words_of(f"{key_of(origin.path)} {call.name if call else ''}"))


def _converts_its_unit_wrongly(origin: Origin, working: Working) -> bool:
    """Whether a hundredfold change may itself be the fault: only a field that is named for cents calls for one."""
    if len(working.operands) > 1:
        return False
    if origin.first.source in ("answer", "outcome") and origin.first.path[:1] != ("tool_calls",):  # people read dollars
        return working.result > working.operands[0].number or "cent" not in working.operands[0].sighting.key.casefold()
    source, target = ("cent" in key.casefold() for key in (working.operands[0].sighting.key, key_of(origin.path)))
    return (source, target) != ((False, True) if working.result > working.operands[0].number else (True, False))


def _could_be_worked_out(history: History, origin: Origin) -> bool:
    """Whether a value that appears nowhere may still come from what a tool returned, by sums or by rewording."""
    data = [
        sighting.value
        for sighting in history.turn_of(origin.first).before(origin.first.event)
        if sighting.cause == "data"
    ]
    if number_of(origin.value) is not None:
        return any(number_of(value) is not None or any(numbers_in(str(value))) for value in data)
    return bool(data) and len(str(origin.value).split()) > 1


def _place_in_a_list(sighting: Sighting) -> list[object]:
    """Its path, without the positions and ids by which the items of a list differ."""
    return [part if isinstance(part, str) and not is_distinctive(part) else None for part in sighting.path]


def _passed_over(history: History, origin: Origin) -> Scalar | None:
    """Another id from the same list, which the user named and nothing was done to, while they never named this one."""
    first, known = origin.first, history.before()
    said = [sighting.value for sighting in known if sighting.cause == "input"]
    if not isinstance(origin.value, str) or Needle(origin.value).is_in(said):
        return None

    changed = [call.arguments for call in history.calls if call.is_effect]
    for rival in (s.value for s in known if s.event is first.event and _place_in_a_list(s) == _place_in_a_list(first)):
        is_alike = is_distinctive(rival) and shape_of(rival) == shape_of(origin.value)
        if is_alike and Needle(rival).is_in(said) and not Needle(rival).is_in(changed):
            return rival
    return None


def _from_a_tool(history: History, origin: Origin, call: Call | None) -> Iterator[Suspect]:
    first, value, turn = origin.first, quoted(origin.value), history.turn_of(origin.first)
    source = turn.call_at.get(first.step or 0)
    if source and (inside := failure_inside(turn, source)):
        reason = f"Inside {source.title}, {inside[0].title} failed with {quoted(inside[1].text)}, and it answered {value} all the same."
        yield Suspect(turn, inside[1].event.id, first.step, "tool", reason, Weight.PLAIN_FAULT, shown=is_a_copy(origin))
    if first.source == "message":
        for failed, failure in _failures_before(history, first)[:1]:
            sequel, is_tied = f"The model was given {value} instead.", _led_to(history, failed, first, call)
            yield suspect_failure(turn, failed, failure, Weight.PLAIN_FAULT, sequel, shown=is_tied and origin.is_sure)
    if call and call.asker and origin.is_sure and (rival := _passed_over(history, origin)) is not None:
        reason = (
            f"The model chose {value} from {place_of(history, first)}, although the user had named {quoted(rival)}."
        )
        yield decision_behind(history, call, reason, Weight.LIKELY, shown=True)


def _reworded_from(history: History, origin: Origin) -> tuple[Sighting, str] | None:
    """The sentence that somebody gave, and that holds most of the longer words of a text which nobody gave."""

    def stems(text: str) -> set[str]:
        return {word[:5] for word in re.findall(r"\w{4,}", folded(text))}

    own = stems(str(origin.value)) if isinstance(origin.value, str) and " " in origin.value else set()
    known = history.turn_of(origin.first).before(origin.first.event)[-_MAX_REWORDED:] if len(own) > 1 else ()
    given = (each for each in known if each.cause in ("input", "data") and isinstance(each.value, str))
    sentences = ((each, text) for each in given for text in re.split(r"(?<=[.!?])\s|\n", str(each.value)[:20_000]))
    best = max(sentences, key=lambda pair: len(own & stems(pair[1])), default=None)
    return best if best and len(own & stems(best[1])) >= max(2, len(own) / 2) else None


def _made_up(history: History, origin: Origin, call: Call | None) -> Iterator[Suspect]:
    first, value, is_all_known = origin.first, quoted(origin.value), history.holds_all_that_was_known
    is_sure = is_all_known and origin.is_sure
    may_be_worked_out = _could_be_worked_out(history, origin)
    for failed, failure in _failures_before(history, first):
        weight = Weight.PLAIN_FAULT if failure.was_raised else Weight.LIKELY
        sequel = f"The {first.cause} then came up with {value}, which appears nowhere before."
        is_tied = is_sure and _led_to(history, failed, first, call) and _was_to_give(failed, origin, call)
        yield suspect_failure(history.turn_of(first), failed, failure, weight, sequel, shown=is_tied)
    if reworded := _reworded_from(history, origin):
        sighting, sentence = reworded
        reason = f"{value} may be a rewording of {quoted(sentence)}, from {place_of(history, sighting)}."
        yield Suspect.at(history, sighting, reason, Weight.SOURCE, source=Source(sighting, sentence, is_sure=False))
        is_sure = False
    where = "" if history.turn_of(first).is_in_question else f", in {run_in_words(history.turn_of(first))}"
    reason = f"The {first.cause} came up with {value}{where}. Nobody said it, and no tool returned it."
    if not is_all_known:
        reason = f"It seems that the {first.cause} came up with {value}, but part of the run or its session is missing."
    elif may_be_worked_out:
        reason += " It may have been worked out from a tool's result."
    yield Suspect.at(history, first, reason, Weight.SOURCE, shown=is_sure and not may_be_worked_out)


def _tool_behind(history: History, sighting: Sighting) -> str:
    call = history.turn_of(sighting).call_at.get(sighting.step or 0)
    return call.name if call else ""


def _rivals_of(history: History, origin: Origin, operand: Operand) -> list[Operand]:
    """The same number in other tools' results. The value may as well have been worked out from one of those."""
    results = (s for s in history.turn_of(origin.first).before(origin.first.event) if s.source == "result")
    same = (each for sighting in results for each in operands_in(sighting) if each[:2] == operand[:2])
    by_tool = {_tool_behind(history, each.sighting): each for each in same}
    return [each for tool, each in by_tool.items() if tool != _tool_behind(history, operand.sighting)]


def _is_open_to_a_model(history: History, sighting: Sighting) -> bool:
    """Whether a model read the user's words, or chose from a list. The source may then be right, and the model wrong."""
    turn, place = history.turn_of(sighting), _place_in_a_list(sighting)
    if not any(step.kind == "model" for each in (turn, history) for step in each.steps):
        return False
    if sighting.cause == "input":
        return turn.caller is None
    alike = {each.value for each in turn.at(sighting.event) if _place_in_a_list(each) == place and not each.is_a_name}
    return sighting.source == "result" and len(alike) > 1


def _worked_out(history: History, origin: Origin, working: Working) -> Iterator[Suspect]:
    """A rule, such as a rate or a fee in a document, is suspected before the amount that it was applied to."""
    from_tools = [operand for operand in working.operands if operand.sighting.cause == "data"]
    leading = [operand for operand in from_tools if operand.is_percentage or operand.span] or from_tools
    leading = leading or list(working.operands[: len(working.operands) == 1])
    for operand in sorted(working.operands, key=lambda operand: not (operand.is_percentage or operand.span)):
        rivals = _rivals_of(history, origin, operand) if operand in leading and from_tools else []
        for each in (operand, *rivals):
            context, place = context_of(each.sighting, each.span), place_of(history, each.sighting)
            reason = f"{quoted(origin.value)} is {working}, and {each} {'may come' if rivals else 'comes'} from {place}"
            weight = Weight.SOURCE if each.sighting.cause == "data" or each in leading else Weight.DOUBTFUL
            reason += ending_with(context)
            is_sure = working.is_sure and not (rivals or _converts_its_unit_wrongly(origin, working))
            is_shown = is_sure and leading == [operand] and not _is_open_to_a_model(history, each.sighting)
            source = Source(each.sighting, each.as_given, is_sure)
            yield Suspect.at(history, each.sighting, reason, weight, shown=is_shown, source=source)
    if origin.cause in ("model", "code"):
        reason = f"The {origin.cause} seems to have worked out {quoted(origin.value)} as {working}. That may be the wrong sum to do."
        is_only_a_unit = len(working.operands) == 1 and not _converts_its_unit_wrongly(origin, working)
        yield Suspect.at(history, origin.first, reason, Weight.PASSED_ON if is_only_a_unit else Weight.DOUBTFUL)


def _other_working(history: History, origin: Origin, call: Call | None) -> Working | None:
    """For an amount that somebody gave: a sum of other results that gives it too, so that it may not be a copy."""
    number, needle = number_of(origin.value), Needle(origin.value)
    if number is None or call is None:
        return None
    known = history.before(call.step.start)
    others = Known.of(s for s in known if s.event is not origin.first.event and not needle.equals(s.value))
    working = working_of(number, others, only_simple=True)
    return working if working and any(operand.sighting.cause == "data" for operand in working.operands) else None


def _invented_ids(turn: History, read: Call) -> list[Origin]:
    """Those among a call's arguments. Its result may then be the right answer to a wrong question."""
    ids = (each for each in origins_of(turn, read.step) if each.cause == "model" and isinstance(each.value, str))
    return [each for each in ids if _AN_ID.fullmatch(str(each.value)) and turn.holds_all_that_was_known]


def _given(history: History, origin: Origin, call: Call | None) -> Iterator[Suspect]:
    """For a value that the user, a tool or the release gave."""
    first, working = origin.first, _other_working(history, origin, call)
    source = history.turn_of(first).call_at.get(first.step or 0) if first.source == "result" else None
    if working and source and all(Needle(each.number).is_in(source.arguments) for each in working.operands):
        yield from _worked_out(history, origin, working)
        reason = f"{source.title} gave {quoted(origin.value)}, but that is only {working}, which it was given."
        yield Suspect.at(history, first, reason, Weight.DOUBTFUL)
        return
    if origin.cause == "data":
        yield from _from_a_tool(history, origin, call)
    span, key = Needle(origin.value).span_in(first.value), key_of(origin.path)
    if call and span and (unit := other_unit(str(first.value), span, key)):
        reason = (
            f"{call.title} was given {quoted(origin.value)} as {key}, but that was in {unit}: {quoted(first.value)}"
        )
        yield decision_behind(history, call, reason, Weight.CONTRAST)
    invented = _invented_ids(history.turn_of(first), source) if source and source.asker else []
    for each in invented:
        reason = f"The model asked {source and source.title} about {quoted(each.value)}, which nobody had given it."
        yield Suspect.at(history, each.first, reason, Weight.LIKELY)
    is_in_doubt = working is not None and first.key != key
    is_the_same_field = first.key == key != "" and Needle(origin.value).equals(first.value)
    was_sent = first.cause == "input" and history.caller is not None  # a called run is told little else
    is_traced = origin.is_sure or was_sent or _is_its_only_source(history, origin, call)
    context = context_of(first, span)
    reason = f"{quoted(origin.value)} first appears in {place_of(history, first)}{ending_with(context)}"
    if is_in_doubt or not (is_traced or is_the_same_field):
        reason += f" But it is also {working}." if is_in_doubt else " Such a value can match by chance."
    yield Suspect.at(
        history,
        first,
        reason,
        Weight.SOURCE if is_traced or is_the_same_field else Weight.DOUBTFUL,
        shown=is_traced and not (is_in_doubt or invented or _is_open_to_a_model(history, first)),
        source=Source(
            first, origin.value, is_sure=(is_traced or is_the_same_field or is_a_copy(origin)) and not is_in_doubt
        ),
    )
    if working and is_in_doubt:
        for suspect in _worked_out(history, origin, working):
            yield replace(suspect, weight=Weight.DOUBTFUL, shown=False)


def _put_together(history: History, origin: Origin) -> Iterator[Suspect]:
    """A text is traced to a tool only if one call gave all that the text took from tools."""
    from_tools = {s.event.id for part in origin.parts for s in part.sources if s.cause == "data"}
    built = f"The {origin.cause} built {quoted(origin.value)} around"
    for part in origin.parts:
        for suspect in suspects_for_value(history, part, None):
            is_from_a_tool = suspect.cause in ("data", "tool")
            yield replace(
                suspect,
                reason=f"{built} {quoted(part.value)}. {suspect.reason}",
                weight=suspect.weight if is_from_a_tool else min(suspect.weight, Weight.DOUBTFUL),
                shown=suspect.shown and is_from_a_tool and len(from_tools) == 1,
            )
    reason = f"{built} {quoted(origin.parts[0].value)}, and what it added may be the wrong part."
    yield Suspect.at(history, origin.first, reason, Weight.DOUBTFUL if from_tools else Weight.SOURCE)


def _is_its_only_source(history: History, origin: Origin, call: Call | None) -> bool:
    """Whether a common value, such as 500, is a whole field of one result, and nobody else gave it."""
    needle, known = Needle(origin.value), history.before(call.step.start if call else None)
    givers = {
        s.event.id
        for s in known
        if s.source in ("task", "result", "instructions") or s.cause == "input"
        if needle.span_in(s.value)
    }
    return is_a_copy(origin) and givers == {origin.first.event.id}


def suspects_for_value(history: History, origin: Origin, call: Call | None) -> Iterator[Suspect]:
    """`call` is the call that used the value. What is `shown` here holds only if the value is indeed wrong."""
    value, first = quoted(origin.value), origin.first
    if origin.is_altered:
        where = f" at {step_in_words(history, first.step)}" if first.step and not history.is_in_question else ""
        reason = f"The model asked for {quoted(origin.instead_of)}, but the code passed {value}{where}."
        yield Suspect.at(history, first, reason, Weight.PLAIN_FAULT, shown=True)
        return
    if origin.working:
        yield from _worked_out(history, origin, origin.working)
    elif origin.parts:
        yield from _put_together(history, origin)
    elif origin.cause in ("model", "code"):
        yield from _made_up(history, origin, call)
    else:
        yield from _given(history, origin, call)
    if call and history.asker_of(call) and not (first.step == call.step.number and first.source == "result"):
        had_a_choice = origin.cause in ("input", "data") and _is_open_to_a_model(history, first)
        weight = Weight.DOUBTFUL if had_a_choice else Weight.PASSED_ON
        yield decision_behind(history, call, f"The model passed {value} on to {call.title}.", weight)


def swallowed_failures(history: History, weight: Weight) -> Iterator[Suspect]:
    """The tools that answered although a call inside them had failed. What they answered is then most often a default."""
    for call in history.calls:
        if call.step.end and (inside := failure_inside(history, call)):
            reason = (
                f"Inside {call.title}, at {step_in_words(history, call.step.number)}, {inside[0].title} failed with "
                f"{quoted(inside[1].text)}. It answered {quoted(text_of(members(call.result).get('content', call.result)))} all the same."
            )
            yield Suspect(history, inside[1].event.id, call.step.number, "tool", reason, weight)


def hidden_failures(history: History, call: Call | None) -> Iterator[Suspect]:
    """The failures up to `call` of which nobody was told. Each is a guess, unless it is the call's own failure."""
    for failed, failure in failed_calls(history):
        if (call is None or failed.step.number <= call.step.number) and was_hidden(history, failed, failure):
            is_related = call is None or failed is call or _shares_an_id(call, failed)
            weight = Weight.PLAIN_FAULT if is_related else Weight.DOUBTFUL
            yield suspect_failure(history, failed, failure, weight, shown=failed is call)
