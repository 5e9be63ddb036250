"""Looks for a regular expression of ours whose time grows faster than its text.

Such a pattern is slow on a text that nearly matches, over and over. So each is tried on the pieces of its own matches,
repeated. This finds the usual flaws, and proves nothing about the others.
"""

import ast
import gc
import importlib
import re
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Final, NamedTuple

from hypothesis import HealthCheck, Phase, given, settings, strategies

from benchmarks.harness import ROOT, Bench, say

_SHORT, _LONG = 3000, 24_000  # characters. Linear time grows 8 times between them, and quadratic time 64 times
_TOO_STEEP: Final = 30
_NEGLIGIBLE_S: Final = 0.0005  # on the short text
_ANCHORED: Final = {"match", "fullmatch"}
_SEARCHING: Final = {"search", "sub", "subn", "split", "findall", "finditer"}
_FILLERS: Final = (*"a0 \n\t\"'\\/.-_:=,;<[{(*@", "a ", "a.", "a-", "a_", "0.", "0,", "0 ", "aA", "a/", '\\"')


class _Use(NamedTuple):
    place: str
    pattern: re.Pattern[Any]
    is_anchored: bool


def _patterns_in(value: object, depth: int = 3) -> Iterator[re.Pattern[Any]]:
    if isinstance(value, re.Pattern):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _patterns_in(member, depth - 1)


def _uses() -> Iterator[_Use]:
    """Patterns that a module holds, and those that are written out where they are used."""
    for file in sorted((ROOT / "backtrail").rglob("*.py")):
        if not re.search(r"^import re$", source := file.read_text(), re.MULTILINE):
            continue
        place = str(file.relative_to(ROOT))
        names = vars(importlib.import_module(place.removesuffix(".py").replace("/", ".")))
        for name, value in names.items():
            methods = set(re.findall(rf"\b{name}\.(\w+)", source))
            is_anchored = bool(methods & _ANCHORED) and not methods & _SEARCHING
            yield from (_Use(f"{place}: {name}", pattern, is_anchored) for pattern in _patterns_in(value))
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Call(ast.Attribute(ast.Name("re"), method), [ast.Constant(str() | bytes() as text), *_]):
                    if method in _ANCHORED | _SEARCHING:
                        yield _Use(f"{place}:{node.lineno}", re.compile(text), method in _ANCHORED)


def _matches_of(pattern: re.Pattern[Any]) -> list[str]:
    found: list[str] = []
    text = pattern.pattern if isinstance(pattern.pattern, str) else pattern.pattern.decode("latin-1")

    @settings(
        max_examples=6,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        deadline=None,
        database=None,
    )
    @given(strategies.from_regex(re.compile(text, pattern.flags & ~re.UNICODE | re.ASCII), fullmatch=True))
    def keep(match: str) -> None:
        found.append(match[:40])

    try:
        with warnings.catch_warnings(action="ignore"):
            keep()
    except Exception:  # Hypothesis knows no possessive repeats, and cannot satisfy every look-around
        return re.findall(r"[\w:=<\"' -]{2,}", text)[:12]
    return found


def _texts_for(pattern: re.Pattern[Any]) -> Iterator[tuple[str, str]]:
    """A start, and what is repeated after it."""
    matches = _matches_of(pattern)
    starts = {match[: len(match) * quarters // 4] for match in matches for quarters in (1, 2, 3)}
    starts |= {match[:-1] for match in matches}
    yield from (("", start) for start in sorted(starts) if start)
    yield from ((start, filler) for start in sorted(starts | {""}) for filler in (*_FILLERS, start[-1:] or "a"))


def _give_up(*_: object) -> None:
    raise TimeoutError


def _seconds(use: _Use, start: str, repeated: str, length: int, at_most_s: float = 1) -> float:
    text = start + repeated * (length // len(repeated)) + "\x00"
    given_text = text if isinstance(use.pattern.pattern, str) else text.encode()
    run: Callable[[Any], object] = use.pattern.fullmatch if use.is_anchored else use.pattern.findall
    started = time.thread_time()
    with suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, at_most_s)
        run(given_text)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return time.thread_time() - started


def _steep_text(use: _Use) -> str:
    for start, repeated in _texts_for(use.pattern):
        if (short_s := _seconds(use, start, repeated, _SHORT)) > _NEGLIGIBLE_S:
            limit_s = _TOO_STEEP * min(short_s, _seconds(use, start, repeated, _SHORT))
            if short_s > 0.2 or all(_seconds(use, start, repeated, _LONG, 1.2 * limit_s) > limit_s for _ in range(2)):
                return f"{start!r}, then {repeated!r} repeated"
    return ""


def growth(_: Bench) -> None:
    signal.signal(signal.SIGALRM, _give_up)
    gc.disable()  # Hypothesis times the collector in a callback, in which the alarm would be lost
    uses, steep = list({(use.pattern, use.is_anchored): use for use in _uses()}.values()), 0
    for use in uses:
        if text := _steep_text(use):
            steep += 1
            print(f"  {use.place} is slow on {text}", flush=True)
    gc.enable()
    say("patterns that grow faster than their text", f"{steep} of {len(uses)}")
