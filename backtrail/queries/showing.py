"""Short names for the runs that show something, such as `no calls:check_window` or `flagged:no_loop`. Links carry them."""

from typing import Final

from backtrail.queries.conditions import among
from backtrail.queries.filters import Condition

# Each holds both on `run_rows` and on the `runs` view. `%s` stands for the name.
_TESTS: Final = {
    "calls": "has(tools_called, %s)",
    "fails": "has(tools_failed, %s)",
    "refused": "has(tools_refused, %s)",
    "endings": "has([ending, state, verdict], %s)",
    "model": "has(models, %s)",
    "score": among("scores", "lowerUTF8(name) = lowerUTF8(%s)"),
    "zero": among("scores", "value = 0 AND lowerUTF8(name) = lowerUTF8(%s)"),
    "flagged": among("scores", "flagged AND name = %s"),
    "error": "ending = 'raised' AND error = %s",
}


def showing(measure: str, name: str, *, has_it: bool = True) -> str:
    """Empty if every run shows it, as for cost."""
    return f"{'' if has_it else 'no '}{measure}:{name}" if measure in _TESTS else ""


def _test_of(shown: str, stand_in: str) -> str:
    measure = shown.partition(":")[0]
    test = _TESTS.get(measure.removeprefix("no "), "%s = '' AND false") % stand_in
    return f"NOT ({test})" if measure.startswith("no ") else test


def condition_showing(shown: str) -> Condition:
    return f"state != 'open' AND {_test_of(shown, '{shown:String}')}", {"shown": shown.partition(":")[2]}


def _literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def where_showing(shown: str, agent: str, release: str | None, since: str) -> str:
    """For `--where` and for SQL on the `runs` view."""
    of_release = [] if release is None else [f"release = {_literal(release)}"]
    tests = [f"agent = {_literal(agent)}", *of_release, f"started >= {_literal(since)}"]
    return " AND ".join([*tests, _test_of(shown, _literal(shown.partition(":")[2]))] if shown else tests)
