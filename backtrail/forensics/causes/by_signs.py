"""Suspects in a run of which it is known only that it ended badly."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.evidence.contents import Scalar, leaves
from backtrail.evidence.results import result_of
from backtrail.evidence.steps import step_numbers
from backtrail.forensics.causes.by_values import hidden_failures, suspects_for_value
from backtrail.forensics.causes.calls import Call, failure_of
from backtrail.forensics.causes.failures import failed_calls, suspect_failure
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import is_distinctive
from backtrail.forensics.causes.origins import Origin, origins_of, origins_of_the_outcome
from backtrail.forensics.causes.sightings import Cause
from backtrail.forensics.causes.suspects import Suspect, Weight, decision_behind
from backtrail.forensics.causes.wording import quoted
from backtrail.schemas.bodies import RAISED
from backtrail.schemas.findings import Finding, Severity
from backtrail.schemas.loose_json import text_of

_MAX_EFFECTS: Final = 100
_CAUSE_OF_A_FINDING: Final[dict[str, Cause]] = {"MEMORY": "data", "OBSERVATION": "data", "RETRIEVAL": "data"}


def odd_values(history: History, origins: Sequence[Origin], call: Call | None) -> Iterator[Suspect]:
    """Values that are suspect in themselves: ones that the code changed, and ids that nobody gave.

    Nobody has said that these values are wrong, so a chain to the source of one shows nothing, and all are guesses.
    """
    for origin in origins:
        is_an_id = (
            is_distinctive(origin.value) and isinstance(origin.value, str) and not re.search(r"[\s/]", origin.value)
        )
        is_invented = is_an_id and origin.cause == "model" and any(map(str.isalpha, str(origin.value)))  # not a date
        rests_on_a_rule = origin.working and any(
            o.is_percentage or o.span for o in origin.working.operands if o.sighting.cause == "data"
        )
        for suspect in (dataclasses.replace(s, shown=False) for s in suspects_for_value(history, origin, call)):
            if suspect.weight >= Weight.LIKELY:
                yield suspect
            elif suspect.weight == Weight.SOURCE and (is_invented or rests_on_a_rule):
                yield dataclasses.replace(suspect, weight=Weight.DOUBTFUL)
            elif suspect.weight == Weight.SOURCE and suspect.cause in ("data", "model"):
                yield dataclasses.replace(suspect, weight=Weight.PASSED_ON)


def _ids_in(call: Call) -> set[Scalar]:
    return {value for _, value in leaves(call.meant) if isinstance(value, str) and is_distinctive(value)}


def _decision(history: History, call: Call) -> Suspect:
    """A call that was refused changed nothing, so it counts for less than one that went through."""
    asked = f"{'The model asked for' if call.asker else 'The code called'} {call.title} at step {call.step.number}"
    alike = [other for other in history.calls if other.name == call.name and _ids_in(other) & _ids_in(call)]
    refused = [other.failure for other in alike if other.failure and other.step.number < call.step.number]
    later = (other for other in alike if other.step.number > call.step.number and not other.failure)
    redone = next((other for other in later if _ids_in(other) == _ids_in(call)), None)
    if call.failure:
        return decision_behind(history, call, f"{asked}, which failed: {quoted(call.failure.text)}", Weight.UNSUPPORTED)
    if refused:
        reason = f"{asked}, with other values after a refusal: {quoted(refused[0].text)}"
        return decision_behind(history, call, reason, Weight.DECISION)
    if redone and call.is_effect:
        return decision_behind(
            history, call, f"{asked}, and did it again at step {redone.step.number}.", Weight.DOUBTFUL
        )
    return decision_behind(history, call, f"{asked}. Nothing in the run itself speaks against it.", Weight.DECISION)


def suspects_for_call(history: History, call: Call) -> Iterator[Suspect]:
    yield _decision(history, call)
    for suspect in odd_values(history, origins_of(history, call.step), call):
        weight = min(suspect.weight, Weight.UNSUPPORTED) if call.failure else suspect.weight
        yield dataclasses.replace(suspect, weight=weight, effect_step=call.step.number if call.is_effect else None)


def _violations(history: History, findings: Sequence[Finding]) -> Iterator[Suspect]:
    numbers = step_numbers(history.graph)
    for finding in (finding for finding in findings if finding.severity is Severity.VIOLATION):
        described = finding.describe(history.graph.key)
        for event in [history.graph.by_id[each] for each in described["events"] if each in history.graph.by_id][:1]:
            cause, reason = _CAUSE_OF_A_FINDING.get(event.kind, "code"), f"{finding.code}: {finding.detail}."
            yield Suspect(history.run_id, event.id, numbers.get(event.id), cause, reason, Weight.LIKELY, shown=True)


def _the_ending(history: History) -> Iterator[Suspect]:
    """Where the answer's values came from, and the last word itself."""
    outcome, last = history.graph.outcome, history.steps[-1] if history.steps else None
    if outcome and outcome.body.ending == RAISED:
        error = text_of(result_of(history.graph, outcome))
        reason = f"The run ended with {quoted(error)}"
        if last and (failure := failure_of(history.graph, last)):
            yield Suspect(
                history.run_id,
                failure.event.id,
                last.number,
                "tool",
                f"{reason}, after {last.title} failed with {quoted(failure.text)}.",
                Weight.PLAIN_FAULT,
                shown=failure.was_raised and (failure.text.partition(": ")[2] or failure.text) in error,
            )
        yield Suspect(history.run_id, outcome.id, None, "code", f"{reason}.", Weight.LIKELY)
    for suspect in odd_values(history, origins_of_the_outcome(history), None):
        yield dataclasses.replace(suspect, weight=min(suspect.weight, Weight.UNSUPPORTED))
    for step in [step for step in history.steps if step.kind == "model"][-1:]:
        reason = "The model gave its last answer here. Nothing in the run itself speaks against it."
        yield Suspect(history.run_id, step.start.id, step.number, "model", reason, Weight.PASSED_ON)


def suspects_in_run(history: History, findings: Sequence[Finding]) -> Iterator[Suspect]:
    yield from hidden_failures(history, None)
    yield from _violations(history, findings)
    for call in [call for call in history.calls if call.is_effect][:_MAX_EFFECTS]:
        yield from suspects_for_call(history, call)
    for call, failure in failed_calls(history):
        if not call.is_effect:
            yield suspect_failure(history, call, failure, Weight.UNSUPPORTED)
    yield from _the_ending(history)
