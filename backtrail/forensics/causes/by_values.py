"""Suspects for a value that is known, or feared, to be wrong."""

import math
from collections.abc import Iterator

from backtrail.evidence.contents import Scalar, leaves
from backtrail.forensics.causes.arithmetic import Working
from backtrail.forensics.causes.calls import Call, Failure
from backtrail.forensics.causes.failures import failed_calls, failure_inside, suspect_failure, was_hidden
from backtrail.forensics.causes.history import History, Sighting
from backtrail.forensics.causes.matching import Needle, is_distinctive, shape_of
from backtrail.forensics.causes.origins import Origin
from backtrail.forensics.causes.suspects import Suspect, Weight, decision_behind
from backtrail.forensics.causes.wording import context_of, place_of, quoted


def _failures_before(history: History, sighting: Sighting) -> list[tuple[Call, Failure]]:
    """Of reads, the latest first."""
    failed = failed_calls(history.turn_of(sighting))
    earlier = [pair for pair in failed if not pair[0].is_effect and pair[0].step.number < (sighting.step or math.inf)]
    return earlier[::-1]


def _passed_over(history: History, origin: Origin) -> Scalar | None:
    """Another id from the same list, which the user named and nothing was done to, while they never named this one."""
    first, known = origin.first, history.before()
    said = [sighting.value for sighting in known if sighting.cause == "input"]
    if not isinstance(origin.value, str) or Needle(origin.value).is_in(said):
        return None

    def place(sighting: Sighting) -> list[object]:
        return [part if isinstance(part, str) and not is_distinctive(part) else None for part in sighting.path]

    changed = [call.arguments for call in history.calls if call.is_effect]
    for rival in (s.value for s in known if s.event is first.event and place(s) == place(first)):
        if shape_of(rival) == shape_of(origin.value) and Needle(rival).is_in(said) and not Needle(rival).is_in(changed):
            return rival
    return None


def _from_a_tool(history: History, origin: Origin, call: Call | None) -> Iterator[Suspect]:
    first, value, turn = origin.first, quoted(origin.value), history.turn_of(origin.first)
    source = turn.call_at.get(first.step or 0)
    if source and (inside := failure_inside(turn, source)):
        reason = f"Inside {source.title}, {inside[0].title} failed with {quoted(inside[1].text)}, and it answered {value} all the same."
        yield Suspect(turn.run_id, inside[1].event.id, first.step, "tool", reason, Weight.PLAIN_FAULT)
    if first.source == "message":
        for failed, failure in _failures_before(history, first)[:1]:
            yield suspect_failure(turn, failed, failure, Weight.PLAIN_FAULT, f"The model was given {value} instead.")
    if call and call.asker and origin.is_sure and (rival := _passed_over(history, origin)) is not None:
        reason = (
            f"The model chose {value} from {place_of(history, first)}, although the user had named {quoted(rival)}."
        )
        yield decision_behind(history, call, reason, Weight.LIKELY)


def _made_up(history: History, origin: Origin) -> Iterator[Suspect]:
    first, value = origin.first, quoted(origin.value)
    for failed, failure in _failures_before(history, first):
        weight = Weight.PLAIN_FAULT if failure.was_raised else Weight.LIKELY
        sequel = f"The {first.cause} then came up with {value}, which appears nowhere before."
        yield suspect_failure(history.turn_of(first), failed, failure, weight, sequel)
    yield Suspect.at(
        first, f"The {first.cause} came up with {value}. Nobody said it, and no tool returned it.", Weight.SOURCE
    )


def _worked_out(history: History, origin: Origin, working: Working) -> Iterator[Suspect]:
    """A rule, such as a rate or a fee in a document, is suspected before the amount that it was applied to."""
    for operand in sorted(working.operands, key=lambda operand: not (operand.is_percentage or operand.span)):
        context = context_of(operand.sighting, operand.span)
        reason = f"{quoted(origin.value)} is {working}, and {operand} comes from {place_of(history, operand.sighting)}"
        weight = Weight.SOURCE if operand.sighting.cause == "data" else Weight.DOUBTFUL
        yield Suspect.at(operand.sighting, f"{reason}: {context}" if context else f"{reason}.", weight)
    reason = f"The {origin.cause} worked out {quoted(origin.value)}, it seems as {working}, which may be the wrong sum."
    yield Suspect.at(origin.first, reason, Weight.DOUBTFUL)


def suspects_for_value(history: History, origin: Origin, call: Call | None) -> Iterator[Suspect]:
    """`call` is the one that used the value."""
    value, first = quoted(origin.value), origin.first
    if origin.instead_of is not None:
        reason = f"The model asked for {quoted(origin.instead_of)}, but the code passed {value}."
        yield Suspect.at(first, reason, Weight.PLAIN_FAULT)
        return
    if origin.working:
        yield from _worked_out(history, origin, origin.working)
    elif origin.cause in ("model", "code"):
        yield from _made_up(history, origin)
    else:
        yield from _from_a_tool(history, origin, call) if origin.cause == "data" else ()
        context = context_of(first, Needle(origin.value).span_in(first.value))
        doubt = "" if origin.is_sure else " Such a value can match by chance."
        reason = f"{value} first appears in {place_of(history, first)}{f', at {context}' if context else ''}.{doubt}"
        yield Suspect.at(first, reason, Weight.SOURCE if origin.is_sure else Weight.DOUBTFUL)
    if call and call.asker:
        yield decision_behind(history, call, f"The model passed {value} on to {call.title}.", Weight.PASSED_ON)


def hidden_failures(history: History, call: Call | None) -> Iterator[Suspect]:
    """Up to this call. One that is about the same thing counts for more than where a value came from."""
    ids = [Needle(value) for _, value in leaves(call.meant if call else None) if is_distinctive(value)]
    for failed, failure in failed_calls(history):
        if (call is None or failed.step.number <= call.step.number) and was_hidden(history, failed, failure):
            is_related = call is None or failed is call or any(needle.is_in(failed.meant) for needle in ids)
            yield suspect_failure(history, failed, failure, Weight.PLAIN_FAULT if is_related else Weight.DOUBTFUL)
