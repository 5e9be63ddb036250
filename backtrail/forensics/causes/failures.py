"""Calls that failed, after which the run went on."""

from collections.abc import Iterator
from typing import Final

from backtrail.evidence.call_failures import Failure, failure_of
from backtrail.evidence.steps import Step
from backtrail.forensics.causes.calls import Call
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.suspects import Suspect, Weight
from backtrail.forensics.causes.wording import quoted, step_in_words
from backtrail.schemas.loose_json import text_of

_COMPARED_CHARS: Final = 40


def _was_made_good(history: History, call: Call) -> bool:
    """Whether a later try of a failed call worked. A call that the callee refused may be tried again with other arguments."""
    was_refused = not (call.failure and call.failure.was_raised)
    later = (other for other in history.calls if other.step.number > call.step.number and not other.failure)
    return any(other.intent == call.intent or (was_refused and other.name == call.name) for other in later)


def was_hidden(history: History, call: Call, failure: Failure) -> bool:
    """Whether neither a model nor the run's caller was told of the failure."""
    words = failure.text.partition(": ")[2] or failure.text
    signs = (words[:_COMPARED_CHARS], failure.text.partition(":")[0], text_of(call.result)[:_COMPARED_CHARS])
    later = history.before()[len(history.before(failure.event)) :]
    told = [str(sighting.value) for sighting in later if sighting.source in ("message", "outcome")]
    return failure.was_raised and not any(sign and sign in text for sign in signs for text in told)


def failed_calls(history: History) -> Iterator[tuple[Call, Failure]]:
    """The failed calls that were never made good. A file that is absent is an answer, and no failure."""
    for call in history.calls:
        if call.failure and call.step.role != "file" and not _was_made_good(history, call):
            yield call, call.failure


def failure_inside(history: History, call: Call) -> tuple[Step, Failure] | None:
    """A failure that a tool kept to itself: its last call of that name failed, and it answered all the same."""
    last = {step.name: step for step in history.steps_inside.get(call.step.start.id, ())}
    failures = ((step, failure_of(history.graph, step)) for step in last.values() if step.role != "file")
    return next(
        ((step, failure) for step, failure in failures if failure and failure.was_raised and not call.failure), None
    )


def suspect_failure(
    history: History, call: Call, failure: Failure, weight: Weight, sequel: str = "", *, shown: bool = False
) -> Suspect:
    went_on = (
        "the run went on without passing the error on" if was_hidden(history, call, failure) else "the run went on"
    )
    reason = f"{call.title} failed with {quoted(failure.text)} at {step_in_words(history, call.step.number)}, and {went_on}. {sequel}".strip()
    effect = call.step.number if call.is_effect else None
    return Suspect(history, failure.event.id, call.step.number, "tool", reason, weight, effect, shown=shown)
