"""Writes a score: a record of its own that points at a run, and so never changes that run's seal.

`backtrail.score`, the command, the console and its API all call `write_score`.
"""

import dataclasses
import math
from typing import Any, Final

from backtrail.errors import InputError
from backtrail.producers.log.documents import new_record_key
from backtrail.producers.log.writer import Sink, Writer, value_content
from backtrail.producers.redaction.redactor import Redactor
from backtrail.schemas.bodies import Score
from backtrail.schemas.keys import StreamKey, StreamKind, is_name

MAX_NAME_CHARS: Final = 64
MAX_COMMENT_CHARS: Final = 100_000
OPERATOR_SIGNS: Final = "<>=!"  # a filter such as `thumbs<1` must be able to tell the name from the rest


def checked_score(run_id: str, name: str, value: Any, *, author: str, step: int | None = None) -> Score:
    if not (isinstance(run_id, str) and is_name(run_id)):
        raise InputError("a score needs a run's whole id, as `backtrail.current_run_id()` gives it")
    name = name.strip() if isinstance(name, str) else ""
    if not 0 < len(name) <= MAX_NAME_CHARS or set(name) & set(OPERATOR_SIGNS):
        raise InputError(f"a score's name is 1 to {MAX_NAME_CHARS} characters, without any of {OPERATOR_SIGNS}")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError("a score's value is a finite number, or true or false; words go in its comment")
    if not (step is None or (type(step) is int and 0 < step < 2**40)):
        raise InputError("a score's step is its number, as `backtrail show` gives it")
    return Score(name=run_id, score=name, value=number, author=str(author), step=step)


def write_score(
    sink: Sink,
    redactor: Redactor,
    run: StreamKey,
    *,
    name: str,
    value: Any,
    author: str,
    comment: str,
    step: int | None,
    tier: int,
) -> Score:
    """`tier` is the run's, as far as the caller knows it. The store also holds the comment to the run's true tier."""
    if not (isinstance(run.tenant, str) and is_name(run.tenant)):
        raise InputError(f"tenant {run.tenant!r} must be 1 to 128 letters, digits and _.@-")
    score = checked_score(run.run_id, name, value, author=author, step=step)
    if len(comment) > MAX_COMMENT_CHARS:
        raise InputError(f"a score's comment may have {MAX_COMMENT_CHARS:,} characters")
    writer = Writer(new_record_key(run.tenant, StreamKind.SCORE, score.name), sink, redactor, tier=tier)
    labelled = dataclasses.replace(score, score=redactor.label(score.score), author=redactor.label(score.author))
    writer.emit(labelled, [value_content("comment", comment, redactor)] if comment else [])
    writer.close()
    return labelled
