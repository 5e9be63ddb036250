"""Bar charts over time, in which each bar leads to the runs that it counts."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Final, NamedTuple

from backtrail.console.rendering import address

_MINUTE_US: Final = 60_000_000
_WIDTHS: Final = {
    "minute": 1,
    "10 minutes": 10,
    "hour": 60,
    "6 hours": 360,
    "day": 1440,
    "week": 10_080,
    "30 days": 43_200,
    "90 days": 129_600,
    "365 days": 525_600,
    "10,000 days": 14_400_000,
}
_MAX_BARS: Final = 48
_MIN_BARS: Final = 12


def _minute(time_us: int) -> str:
    return f"{datetime.fromtimestamp(min(max(time_us, 0), 9 * 10**15) / 1e6, UTC):%Y-%m-%d %H:%M}"


class Stretches(NamedTuple):
    """Equal stretches of time, numbered from 1970."""

    name: str
    width_us: int
    numbers: range
    earliest_us: int  # the start of the period, which may lie within the first stretch

    @classmethod
    def covering(cls, first_us: int, last_us: int, earliest_us: int) -> "Stretches":
        for name, minutes in _WIDTHS.items():  # noqa: B007 - the name of the one that fits
            width_us = minutes * _MINUTE_US
            if last_us // width_us - first_us // width_us < _MAX_BARS:
                break
        last = last_us // width_us
        first = max(min(first_us // width_us, last - _MIN_BARS + 1), earliest_us // width_us)
        return cls(name, width_us, range(first, last + 1), earliest_us)

    def label(self, number: int) -> str:
        return _minute(number * self.width_us)[: 10 if self.width_us >= _WIDTHS["day"] * _MINUTE_US else None]

    def runs_of(self, number: int, **filters: str) -> str:
        since, until = max(number * self.width_us, self.earliest_us), (number + 1) * self.width_us - 1
        return address("runs", since=_minute(since), until=_minute(until), **filters)


class Bar(NamedTuple):
    label: str
    value: float | None
    text: str
    link: str


class Chart(NamedTuple):
    title: str
    bars: Sequence[Bar]
    style: str = ""

    @classmethod
    def over(
        cls,
        stretches: Stretches,
        title: str,
        values: Mapping[int, float | None],
        in_words: Callable[[float], str],
        **filters: str,
    ) -> "Chart":
        def bar(number: int) -> Bar:
            value = values.get(number)
            text = "" if value is None else in_words(value)
            return Bar(stretches.label(number), value, text, stretches.runs_of(number, **filters))

        return cls(title, list(map(bar, stretches.numbers)), filters.get("having", ""))

    @property
    def highest(self) -> Bar | None:
        return max((bar for bar in self.bars if bar.value is not None), key=lambda bar: bar.value or 0, default=None)

    def box(self, bar: Bar) -> tuple[float, float]:
        """Its top and its height, in per cent of the chart's. A score may lie below zero."""
        unit = max(abs(each.value or 0) for each in self.bars) or 1  # in this unit, no difference overflows
        values = [0.0, *((each.value or 0) / unit for each in self.bars)]
        scale, value = 98 / (max(values) - min(values) or 1), (bar.value or 0) / unit
        height = max(abs(value) * scale, 1.5)
        base = 100 + min(values) * scale
        return round(base - height if value >= 0 else base, 2), round(height, 2)
