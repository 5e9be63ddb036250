"""Which runs someone wants: first as they typed it, and then as a query can use it."""

import math
import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Final, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from backtrail.errors import InputError
from backtrail.queries.moments import read_period
from backtrail.sinks.clickhouse.warehouse import Row
from backtrail.stream_processors.word_index import HashedWords

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_SCORE_TEST: Final = re.compile(r"([^<>=!]*[^<>=!\s])\s*+(?:(<=|>=|!=|==?|<|>)\s*+(\S++))?")
_TRUTH_VALUES: Final = {"true": "1", "false": "0"}

Condition = tuple[str, dict[str, Any]]  # SQL on `run_rows`, with its parameters


class RunFilter(BaseModel):
    """Letter case and outer spaces never matter."""

    model_config = ConfigDict(str_strip_whitespace=True, str_max_length=300, defer_build=True)

    q: str = Field(default="", description="The start of a run id or trace id, or part of an agent's name")
    agent: str = ""
    state: Literal["", "open", "sealed", "abandoned"] = ""
    release: str = Field(default="", description="A release's name, or the start of its id")
    code: str = Field(default="", description="A finding's code, or `violation` for any violation")
    session: str = ""
    subject: str = ""
    label: list[str] = Field(default=[], max_length=20, description="NAME=VALUE, or NAME for any value")
    score: list[str] = Field(default=[], max_length=20, description="Such as thumbs<1, or NAME for any value")
    since: str = Field(default="", description="Such as 2026-12-01, yesterday or 3d")
    until: str = ""
    before: str = Field(default="", pattern=r"^(-?\d{1,18}\.\S{1,128})?$", description="The `next` of the page before")


class ScoreTest(NamedTuple):
    name: str
    operator: str  # one of SQL's own, never the user's text
    value: float

    @classmethod
    def parse(cls, text: str) -> "ScoreTest":
        parts = _SCORE_TEST.fullmatch(text.strip())
        if parts and not parts[2]:
            return cls(parts[1], ">=", -sys.float_info.max)
        number = _TRUTH_VALUES.get(parts[3].lower(), parts[3]) if parts else ""
        if not (parts and re.fullmatch(r"[-+]?(\d++\.?\d*+|\.\d+)(e[-+]?\d+)?", number, re.ASCII | re.IGNORECASE)):
            raise InputError(f"a score's filter is a name, a comparison and a number, such as 'thumbs<1'; not {text!r}")
        if not math.isfinite(float(number)):
            raise InputError(f"the number in the filter {text!r} is larger than any score can be")
        return cls(parts[1], "=" if parts[2] == "==" else parts[2], float(number))


def _micros(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


class Selection(NamedTuple):
    tenant: str | None
    wanted: RunFilter
    labels: Sequence[tuple[str, str | None]] = ()
    scores: Sequence[ScoreTest] = ()
    started_us: tuple[int, int] = (0, 2**62)  # the earliest and the latest
    subject_prints: Sequence[str] = ()
    words: HashedWords | None = None  # leaves the runs that are indexed with all these words, and those not indexed
    also: Sequence[Condition] = ()  # further SQL; the embedded index knows only the columns that `local_runs` lists

    @classmethod
    def of(
        cls, tenant: str | None, wanted: RunFilter, now: datetime, subject_prints: Sequence[str] = ()
    ) -> "Selection":
        earliest = _micros(read_period(wanted.since, now).first) if wanted.since else 0
        latest = _micros(read_period(wanted.until, now).last) if wanted.until else 2**62
        if earliest > latest:
            raise InputError(f"no time is both since {wanted.since!r} and until {wanted.until!r}")
        pairs = (label.partition("=") for label in filter(None, wanted.label))
        return cls(
            tenant=tenant,
            wanted=wanted,
            labels=[(name.strip(), value.strip() if sign else None) for name, sign, value in pairs],
            scores=list(map(ScoreTest.parse, filter(None, wanted.score))),
            started_us=(max(earliest, 1) if wanted.since or wanted.until else 0, latest),  # an erased run has no time
            subject_prints=subject_prints,
        )

    @property
    def code(self) -> str:
        return re.sub(r"[\s-]+", "_", self.wanted.code)

    @property
    def cursor(self) -> tuple[int, str]:
        started, _, run_id = self.wanted.before.partition(".")
        return (int(started), run_id) if run_id else (2**62, "")

    def after(self, row: Row) -> "Selection":
        """The next page."""
        return self._replace(wanted=self.wanted.model_copy(update={"before": cursor_of(row)}))


def cursor_of(row: Row) -> str:
    return f"{_micros(datetime.fromisoformat(row['started']).replace(tzinfo=UTC))}.{row['run_id']}"


def checked_filter(**given: Any) -> RunFilter:
    """A filter that is given empty, as an unset shell variable is, must not pass for no filter."""
    for name, value in given.items():
        if name not in RunFilter.model_fields:
            raise InputError(f"{name!r} is no filter; they are {', '.join(RunFilter.model_fields)}")
        if any(isinstance(each, str) and not each.strip() for each in (value if isinstance(value, list) else [value])):
            raise InputError(f"the filter `{name}` is empty")
    try:
        return RunFilter(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise InputError("; ".join(f"the filter `{e['loc'][0]}`: {e['msg']}" for e in error.errors())) from None
