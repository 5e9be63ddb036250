"""Why an evaluator gave a run no value. The names are stored with scores, so they are permanent."""

from enum import StrEnum
from typing import Final


class Unscored(StrEnum):
    NOT_APPLICABLE = "not_applicable"
    SUPERSEDED = "superseded"
    UNCLEAR = "unclear"
    NOT_KEPT = "not_kept"
    TOO_LONG = "too_long"
    RAISED = "raised"
    TIMED_OUT = "timed_out"
    UNANSWERED = "unanswered"
    CAPPED = "capped"


IN_WORDS: Final[dict[str, str]] = {
    Unscored.NOT_APPLICABLE: "it does not apply",
    Unscored.SUPERSEDED: "the session has a later turn",
    Unscored.UNCLEAR: "the judge could not tell",
    Unscored.NOT_KEPT: "what it needs was not kept",
    Unscored.TOO_LONG: "there is too much to read",
    Unscored.RAISED: "it raised",
    Unscored.TIMED_OUT: "it ran out of time",
    Unscored.UNANSWERED: "the judge's model gave no usable answer",
    Unscored.CAPPED: "the judge's cap was reached",
}
# The evaluator itself went wrong, so somebody is told, and `evaluate` tries the run again.
FAILURES: Final = (Unscored.RAISED, Unscored.TIMED_OUT, Unscored.UNANSWERED, Unscored.CAPPED)
