"""Reads a time as people type it. One that names no zone is in UTC, as the lists are."""

import re
import warnings
from datetime import UTC, datetime, timedelta
from typing import Final, NamedTuple

from backtrail.errors import InputError

_UNITS: Final = {
    "seconds": "s|secs?|seconds?",
    "minutes": "m|mins?|minutes?",
    "hours": "h|hrs?|hours?",
    "days": "d|days?",
    "weeks": "w|wks?|weeks?",
}
_DAYS_AGO: Final = {"today": 0, "yesterday": 1}
_WEEKDAYS: Final = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_EXAMPLES: Final = "write it as 2026-12-01, 2026-12-01 14:30, 1 Dec, yesterday, tuesday, last week, 3d or 2h"


class Period(NamedTuple):
    """What a person means by a time: "1 Dec" is all of that day. Both ends belong to it."""

    first: datetime
    last: datetime


def _of_the_calendar(unit: str, now: datetime, *, is_last: bool) -> Period:
    """A week begins on Monday."""

    def start_of(moment: datetime) -> datetime:
        day = moment.replace(hour=0, minute=0, second=0, microsecond=0)
        return (
            day - timedelta(days=day.weekday())
            if unit == "week"
            else day.replace(day=1, month=1 if unit == "year" else day.month)
        )

    end = start_of(now) - timedelta(microseconds=1) if is_last else now
    return Period(start_of(end), end)


def _relative(text: str, now: datetime) -> Period | None:
    for unit, spellings in _UNITS.items():
        if counted := re.fullmatch(rf"-?(\d{{1,4}}(?:\.\d+)?) ?(?:{spellings})(?: ago)?", text):
            then = now - timedelta(**{unit: float(counted[1])})
            return Period(then, then)
    if named := re.fullmatch(r"(last|this) (week|month|year)", text):
        return _of_the_calendar(named[2], now, is_last=named[1] == "last")
    name, _, clock = text.removeprefix("last ").partition(" ")
    weekday = next((at for at, day in enumerate(_WEEKDAYS) if name in (day, day[:3])), None)
    if text == "now":
        return Period(now, now)
    if not (name in _DAYS_AGO or weekday is not None) or (clock and not re.search(r":|[ap]m", clock)):
        return None
    days = _DAYS_AGO[name] if weekday is None else (now.weekday() - weekday) % 7 or 7 * text.startswith("last ")
    return _absolute(f"{now - timedelta(days=days):%Y-%m-%d} {clock}", now)


def _absolute(text: str, now: datetime) -> Period:
    from dateutil import parser

    def read(default: datetime, day_first: bool = False) -> datetime:
        with warnings.catch_warnings(action="error"):  # it only warns of a zone that it does not know
            moment = parser.parse(text.upper(), default=default, dayfirst=day_first)
        return moment.replace(tzinfo=moment.tzinfo or UTC)

    # What the text leaves out comes from the default, so two defaults show both ends of the period.
    first = read(datetime(now.year, 1, 1))
    last = read(datetime(now.year, 12, 31, 23, 59, 59, 999_999))
    starts_with_its_year = re.match(r"\d{4}", text)
    if not starts_with_its_year and (other := read(datetime(now.year, 1, 1), day_first=True)) != first:
        readings = " or ".join(f"{moment:%Y-%m-%d} ({moment.day} {moment:%B})" for moment in (other, first))
        raise InputError(f"{text!r} is ambiguous, since the day or the month may come first: write {readings}")
    is_a_time_of_day = first.month != last.month and first.hour == last.hour
    if is_a_time_of_day:
        return _absolute(f"{now:%Y-%m-%d} {text}", now)
    if first.month != last.month and not starts_with_its_year:
        raise ValueError("a bare number")
    if first > now and read(datetime(now.year - 4, 1, 1)) != first:  # no year was given, and runs lie in the past
        return Period(first.replace(year=now.year - 1), last.replace(year=now.year - 1))
    return Period(first, last)


def read_period(given: str, now: datetime) -> Period:
    text = " ".join(given.lower().split())
    try:
        return _relative(text, now) or _absolute(text, now)
    except (ValueError, OverflowError, Warning):
        raise InputError(f"{given!r} is no time that Backtrail can read; {_EXAMPLES}") from None
