"""Tells a time that has only moved with the clock from one that the code has changed.

A tool that is run again reads today's clock. So a date that was 30 days after the original should now be 30 days after today.
"""

import calendar
import re
from datetime import UTC, datetime
from typing import Final, NamedTuple

_DAY_S: Final = 86_400
_SUMMER_TIME_S: Final = 3600
_SLACK_S: Final = 600
_NEAR_S: Final = 400 * _DAY_S  # a number that is further than this from the original's time is taken for an id
_MONTHS: Final = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:]])
_WEEKDAYS: Final = "|".join([*calendar.day_name, *calendar.day_abbr])
_TIME: Final = re.compile(
    r"(?<!\d)(?:(?P<year>20\d\d)[-/]?(?P<month>[01]\d)[-/]?(?P<day>[0-3]\d)(?:[T _-]?(?P<hour>\d\d):?(?P<minute>\d\d)(?::?\d\d(?:[.,]\d{1,9})?)?)?"
    r"|(?P<seconds>[12]\d{9})(?:\d{3}){0,3}(?:\.\d{1,9})?"
    r"|\d\d?[/.]\d\d?[/.]20\d\d|\d\d?:\d\d(?::\d\d)?)(?!\d)"
    rf"|\b(?:\d\d? )?(?:{_MONTHS})(?: \d\d?)?(?:,? 20\d\d)?\b|\b(?:{_WEEKDAYS})\b"
)


class Clock(NamedTuple):
    began_s: float  # when the original began
    lasted_s: float
    now_s: float

    def explains(self, then: str, now: str) -> bool:
        """Whether the texts differ in nothing but times that have moved as far as the clock has."""
        if without_times(then) != without_times(now):
            return False
        olds, news = list(_TIME.finditer(then)), list(_TIME.finditer(now))
        return len(olds) == len(news) and all(map(self._has_moved_with_it, olds, news))

    def _has_moved_with_it(self, old: re.Match[str], new: re.Match[str]) -> bool:
        if old[0] == new[0]:
            return True
        then_s, now_s = _moment_of(old), _moment_of(new)
        if then_s is None or now_s is None:  # a weekday, a time of day, or a date whose order of parts is not known
            return not any(each["year"] or each["seconds"] for each in (old, new))
        # A time of day that stays as it was was set by the code, and then only the date follows the clock.
        is_a_date = old["year"] and old.group("hour", "minute") == new.group("hour", "minute")
        slack_s = self.lasted_s + (_DAY_S if is_a_date else _SUMMER_TIME_S + _SLACK_S if old["year"] else _SLACK_S)
        is_near = bool(old["year"]) or abs(then_s - self.began_s) < _NEAR_S
        return is_near and abs((now_s - then_s) - (self.now_s - self.began_s)) <= slack_s


def _moment_of(found: re.Match[str]) -> float | None:
    if found["seconds"]:
        return float(found["seconds"])
    try:
        day = datetime(int(found["year"]), int(found["month"]), int(found["day"]), tzinfo=UTC)
        return day.timestamp() + 3600 * int(found["hour"] or 0) + 60 * int(found["minute"] or 0)
    except (TypeError, ValueError):
        return None


def without_times(text: str) -> str:
    return _TIME.sub("", text)
