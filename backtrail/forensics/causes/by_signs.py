"""Suspects in a run of which it is known only that it ended badly."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.evidence.call_failures import failure_of
from backtrail.evidence.results import result_of
from backtrail.evidence.steps import step_numbers
from backtrail.forensics.causes.by_values import hidden_failures, suspects_for_value, swallowed_failures
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.failures import failed_calls, suspect_failure
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.matching import is_distinctive
from backtrail.forensics.causes.origins import Origin, origins_of, origins_of_the_outcome
from backtrail.forensics.causes.sightings import Cause
from backtrail.forensics.causes.stores import is_bookkeeping
from backtrail.forensics.causes.suspects import Source, Suspect, Use, Weight, decision_behind
from backtrail.forensics.causes.usual import is_a_read
from backtrail.forensics.causes.wording import quoted, step_in_words
from backtrail.schemas.bodies import RAISED
from backtrail.schemas.findings import Finding, Severity
from backtrail.schemas.loose_json import text_of

_MAX_EFFECTS: Final = 100
_MAX_READS: Final = 3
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
        use = Use(history, origin, call)
        for suspect in (
            dataclasses.replace(s, shown=False, use=use) for s in suspects_for_value(history, origin, call)
        ):
            if suspect.weight >= Weight.LIKELY:
                yield suspect
            elif suspect.weight == Weight.SOURCE and is_invented:
                yield dataclasses.replace(suspect, weight=Weight.DOUBTFUL)
            elif suspect.weight == Weight.SOURCE and suspect.cause in ("data", "model"):
                yield dataclasses.replace(suspect, weight=Weight.PASSED_ON)


def _decision(history: History, call: Call) -> Suspect:
    """A call that was refused changed nothing, so it counts for less than one that went through."""
    who = "The model asked for" if history.asker_of(call) else "The code called"
    asked = f"{who} {call.title} at {step_in_words(history, call.step.number)}"
    if call.failure:
        return decision_behind(history, call, f"{asked}, which failed: {quoted(call.failure.text)}", Weight.UNSUPPORTED)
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
            yield Suspect(history, event.id, numbers.get(event.id), cause, reason, Weight.LIKELY, shown=True)


def _the_ending(history: History) -> Iterator[Suspect]:
    """Where the answer's values came from, and the last word itself."""
    outcome, last = history.graph.outcome, history.steps[-1] if history.steps else None
    if outcome and outcome.body.ending == RAISED:
        error = text_of(result_of(history.graph, outcome))
        reason = f"The run ended with {quoted(error)}"
        if last and (failure := failure_of(history.graph, last)):
            yield Suspect(
                history,
                failure.event.id,
                last.number,
                "tool",
                f"{reason}, after {last.title} failed with {quoted(failure.text)}.",
                Weight.PLAIN_FAULT,
                shown=failure.was_raised and (failure.text.partition(": ")[2] or failure.text) in error,
            )
        yield Suspect(history, outcome.id, None, "code", f"{reason}.", Weight.LIKELY)
    for suspect in odd_values(history, origins_of_the_outcome(history), None):
        yield dataclasses.replace(suspect, weight=min(suspect.weight, Weight.UNSUPPORTED))
    for step in [step for step in history.steps if step.kind == "model"][-1:]:
        reason = "The model gave its last answer here. Nothing in the run itself speaks against it."
        yield Suspect(history, step.start.id, step.number, "model", reason, Weight.PASSED_ON)


def _last_reads(history: History) -> Iterator[Suspect]:
    """A run that changed nothing went wrong in its answer, which rests on what it read, and most often on prose."""
    reads = [(run, call) for run, call in history.every_call() if is_a_read(run, call) and not run.called_by(call)]
    for run, call in reversed(reads[-_MAX_READS:]):
        held = [each for each in run.at(call.step.end) if not each.is_a_name]
        if first := next((each for each in held if len(str(each.value).split()) > 3), held[0] if held else None):
            reason = f"The answer may rest on {quoted(first.value)}, which {call.title} gave at {step_in_words(run, call.step.number)}."
            weight = Weight.UNSUPPORTED if " " in str(first.value) else Weight.PASSED_ON
            yield Suspect.at(run, first, reason, weight, source=Source(first, first.value, is_sure=False))


def suspects_in_run(history: History, findings: Sequence[Finding]) -> Iterator[Suspect]:
    for run in history.with_called_runs():
        yield from hidden_failures(run, None)
        yield from swallowed_failures(run, Weight.CONTRAST)
    yield from _violations(history, findings)
    effects = [(run, call) for run, call in history.every_call() if call.is_effect and not is_bookkeeping(run, call)]
    for run, call in effects[:_MAX_EFFECTS]:
        yield from suspects_for_call(run, call)
    yield from () if effects else _last_reads(history)
    for call, failure in failed_calls(history):
        if not call.is_effect:
            yield suspect_failure(history, call, failure, Weight.UNSUPPORTED)
    yield from _the_ending(history)
