"""Decides whether a run was harmed by a fault, from what following the wrong value found. It takes values only.

- A run is harmed if a side effect that went through rests on the fault.
- A run is cleared only if all of it was read, and every later side effect failed or has other sources.
- Everything else is unknown, with the reason.
"""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Final, NamedTuple
from urllib.parse import unquote_plus

from backtrail.evidence.contents import Scalar
from backtrail.evidence.words import folded, words_in
from backtrail.forensics.causes.matching import is_distinctive, number_of

_MIN_PROSE_WORDS: Final = 4
_MIN_SHARED_WORD_BYTES: Final = 3
_LONG_WORD: Final = re.compile(r"[A-Za-z0-9=]{8,}")  # with the padding of base64
_DATE: Final = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{2,4}")
_PART_OF_A_DATE: Final = re.compile(
    r"(?i)\d|day\b|tomorrow|week|\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)"
)
_NO_TEXT: Final = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")  # as in a compressed body, which may hold anything
_LOOKS_ENCODED: Final = re.compile(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]{2}")


class Reason(StrEnum):
    """Why a run or a side effect has its verdict. The values are given in JSON."""

    RESTS_ON_FAULT = "rests_on_fault"

    NO_SIDE_EFFECT = "no_side_effect"
    EFFECT_NOT_MADE = "effect_not_made"
    OTHER_SOURCES = "other_sources"

    RUN_NOT_STORED = "run_not_stored"
    RUN_ALTERED = "run_altered"
    RUN_INCOMPLETE = "run_incomplete"
    PAYLOAD_NOT_KEPT = "payload_not_kept"
    EFFECT_NOT_DECLARED = "effect_not_declared"
    EFFECT_OUTCOME_UNKNOWN = "effect_outcome_unknown"
    VALUE_AMBIGUOUS = "value_ambiguous"
    VALUE_NOT_FOLLOWED = "value_not_followed"
    MAY_HAVE_DECIDED = "may_have_decided"


_CLEARING: Final = (Reason.NO_SIDE_EFFECT, Reason.EFFECT_NOT_MADE, Reason.OTHER_SOURCES)
_STATES_THAT_CHANGED_NOTHING: Final = ("failed", "paused", "rolled back")


class Verdict(NamedTuple):
    reason: Reason
    because: str  # for people; nothing is decided by it
    carried: Sequence[Scalar] = ()  # of a call that rests on the fault, the values in its arguments that do

    @property
    def harmed(self) -> bool | None:
        if self.reason is Reason.RESTS_ON_FAULT:
            return True
        return False if self.reason in _CLEARING else None


OTHER_SOURCES: Final = Verdict(Reason.OTHER_SOURCES, "its values came from elsewhere")


def gravest(verdicts: Sequence[Verdict]) -> Verdict | None:
    """The first that shows harm, else the first that is unknown. None if they all clear."""
    harmful = (verdict for verdict in verdicts if verdict.harmed)
    return next(harmful, None) or next((verdict for verdict in verdicts if verdict.harmed is None), None)


def effect_verdict(link: Verdict, state: str, *, fault_is_traceable: bool) -> Verdict:
    """`link` is the verdict on the side effect's arguments, and `state` says whether the change was made.

    A fault is traceable if some run's side effect was seen to rest on it. Otherwise it may be the kind of value that
    only decides what a run does, such as a status, and finding it in no argument shows nothing.
    """
    if state in _STATES_THAT_CHANGED_NOTHING:
        return Verdict(Reason.EFFECT_NOT_MADE, f"it changed nothing: its state is {state}")
    if link.harmed and state != "committed":
        return Verdict(Reason.EFFECT_OUTCOME_UNKNOWN, f"{link.because}, and whether it took effect is not known")
    if link.harmed is False and not fault_is_traceable:
        return Verdict(Reason.MAY_HAVE_DECIDED, "the value is not in its arguments, but may have led to this call")
    return link


def run_verdict(effects: Sequence[Verdict], gaps: Sequence[Verdict]) -> Verdict:
    """`effects` are the side effects after the fault, and `gaps` whatever of the run could not be read."""
    if grave := gravest([*gaps, *effects]):
        return grave
    if not effects:
        return Verdict(Reason.NO_SIDE_EFFECT, "it made no side effect afterwards")
    if any(effect.reason is Reason.EFFECT_NOT_MADE for effect in effects):
        return Verdict(Reason.EFFECT_NOT_MADE, "no side effect that went through rests on the fault")
    return Verdict(Reason.OTHER_SOURCES, "the values of its side effects came from elsewhere")


class Counts(NamedTuple):
    harmed: int
    unknown: int
    cleared: int


def counts_of(harmed: Iterable[bool | None]) -> Counts:
    verdicts = list(harmed)
    return Counts(harmed=verdicts.count(True), unknown=verdicts.count(None), cleared=verdicts.count(False))


def _telling_words(value: Scalar) -> set[bytes]:
    words = words_in(folded(unquote_plus(str(value))))
    return {word for word in words if len(word) >= _MIN_SHARED_WORD_BYTES or word.isdigit()}


def _shares_a_word(value: Scalar, wrong: Sequence[Scalar]) -> bool:
    """Whether the value holds a word of a wrong value: whole, cut short, or run together with other letters."""
    wrong_words = {word for each in wrong for word in _telling_words(each)}
    words, joined = _telling_words(value), b" " + b" ".join(wrong_words)
    if not words.isdisjoint(wrong_words):
        return True
    text = b" ".join(words)
    is_cut_short = any(b" " + word in joined for word in words if len(word) >= _MIN_SHARED_WORD_BYTES)
    return is_cut_short or any(word in text for word in wrong_words if len(word) > _MIN_SHARED_WORD_BYTES)


def may_be_derived(value: Scalar, wrong: Sequence[Scalar], *, is_from_a_model: bool) -> bool:
    """Whether a value that nobody gave could have been made from a wrong one, by arithmetic, rewording or encoding.

    It is false only for a small number or a short plain text that has nothing in common with the wrong values.
    """
    if isinstance(value, bool) or _NO_TEXT.search(str(value)) or _shares_a_word(value, wrong):
        return True
    number, wrong_is_an_amount = number_of(value), any(number_of(each) is not None for each in wrong)
    if number is not None:
        return wrong_is_an_amount or is_distinctive(value)
    if wrong_is_an_amount and re.search(r"\b\d", str(value)):
        return True
    if any(_DATE.search(str(each)) for each in wrong) and _PART_OF_A_DATE.search(str(value)):
        return True
    if is_from_a_model and len(str(value).split()) >= _MIN_PROSE_WORDS:
        return True
    return any(_LOOKS_ENCODED.search(word) for word in _LONG_WORD.findall(str(value)))
