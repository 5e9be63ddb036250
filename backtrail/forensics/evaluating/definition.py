"""`@backtrail.evaluator`, and what one call of an evaluator comes to. A user's module imports this, so it stays light."""

import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from hashlib import sha256
from typing import Any, Final, Literal, NamedTuple, overload

from backtrail.errors import InputError
from backtrail.recorded_run import RecordedRun
from backtrail.schemas.unscored import FAILURES, Unscored

DEFAULT_TIMEOUT_S: Final = 30
MAX_TIMEOUT_S: Final = 3600
_MAX_COMMENT_CHARS: Final = 10_000
_KNOWN_WITHOUT_PAYLOADS: Final = frozenset(
    ("id", "run_id", "tenant", "agent", "state", "release", "session", "labels", "ending", "is_whole", "scores", "findings")
)  # fmt: skip

Unit = Literal["run", "session"]
Function = Callable[[Any], Any]


def digest_of(*parts: object) -> str:
    return sha256(repr(parts).encode("utf-8", "replace")).hexdigest()[:12]


def is_a_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


class Result(NamedTuple):
    value: float | None = None
    comment: str = ""
    flagged: bool = False
    unscored: str = ""  # an `Unscored`, if there is no value
    cost_usd: float | None = None

    @classmethod
    def without_a_value(cls, why: Unscored, comment: str = "") -> "Result":
        return cls(comment=comment[:_MAX_COMMENT_CHARS], unscored=why.value)

    @property
    def has_failed(self) -> bool:
        return self.unscored in FAILURES


@dataclass(frozen=True, kw_only=True)
class Terms:
    """All that is known of an evaluator without its code."""

    name: str
    version: str
    of: Unit = "run"
    where: str = ""
    sample: float = 1.0
    timeout: float = DEFAULT_TIMEOUT_S
    flag_below: float | None = None

    def __post_init__(self) -> None:
        if self.of not in ("run", "session"):
            raise InputError(f'an evaluator is of="run" or of="session", not {self.of!r}')
        if not (is_a_number(self.sample) and 0 < self.sample <= 1):
            raise InputError("`sample` is a share above 0 and at most 1, such as 0.1")
        if not (is_a_number(self.timeout) and 0 < self.timeout <= MAX_TIMEOUT_S):
            raise InputError(f"`timeout` is a number of seconds, above 0 and at most {MAX_TIMEOUT_S}")
        if not (self.flag_below is None or is_a_number(self.flag_below)):
            raise InputError("`flag_below` is a number")
        if not all(isinstance(text, str) for text in (self.name, self.version, self.where)):
            raise InputError("an evaluator's `name`, `version` and `where` are text")

    def takes(self, run_or_session: str) -> bool:
        """Whether it is in the sample. Every process, at any time, draws the same one."""
        return int(digest_of(self.name, run_or_session), 16) < self.sample * 16**12

    def result_of(self, returned: Any) -> Result:
        """Raises TypeError for what no evaluator may return."""
        is_a_pair = isinstance(returned, tuple) and len(returned) == 2
        value, comment = returned if is_a_pair else (returned, "")
        comment = "" if comment is None else str(comment)[:_MAX_COMMENT_CHARS]
        if value is None:
            return Result.without_a_value(Unscored.NOT_APPLICABLE, comment)
        if not hasattr(value, "__float__") or not math.isfinite(number := float(value)):
            allowed = "a finite number, a bool, (value, comment) or None"
            raise TypeError(f"an evaluator returns {allowed}, and this one returned a {type(value).__name__}")
        return Result(number, comment, number <= 0 if self.flag_below is None else number < self.flag_below)


class _NotKept(BaseException):
    """No `except Exception` in an evaluator may turn missing evidence into a pass."""


class _WithoutContent:
    """Stands for a run that is not whole. An empty conversation would pass most checks."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._run, name)
        if name not in _KNOWN_WITHOUT_PAYLOADS:
            raise _NotKept(f"run {self._run.id} lacks events or payloads, so its `{name}` cannot be relied on")
        return value


def _described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    place = f" (line {frames[-1].lineno}, in {frames[-1].name})" if frames else ""
    return f"{type(error).__name__}: {error}{place if frames and frames[-1].filename != __file__ else ''}"


class Evaluator:
    """Calling it calls the function, so that it can be tested like any other."""

    def __init__(self, function: Function, terms: Terms) -> None:
        update_wrapper(self, function)
        self._function, self.terms = function, terms

    def __call__(self, run: Any) -> Any:
        return self._function(run)

    def _evaluate(self, turns: Sequence[RecordedRun]) -> Result:
        given = [run if run.is_whole else _WithoutContent(run) for run in turns]
        try:
            returned = self._function(given if self.terms.of == "session" else given[0])
            if inspect.iscoroutine(returned):
                import asyncio

                returned = asyncio.run(returned)
            return self.terms.result_of(returned)
        except _NotKept as missing:
            return Result.without_a_value(Unscored.NOT_KEPT, str(missing))
        except (Exception, SystemExit) as error:
            return Result.without_a_value(Unscored.RAISED, _described(error))


def evaluated(function: Evaluator, turns: Sequence[RecordedRun]) -> Result:
    """Whatever the function raises or returns, this gives a result."""
    return function._evaluate(turns)


def _source_of(function: Function) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


@overload
def evaluator(function: Function, /) -> Evaluator: ...
@overload
def evaluator(
    *,
    name: str = "",
    of: Unit = "run",
    where: str = "",
    sample: float = 1.0,
    version: str = "",
    timeout: float = DEFAULT_TIMEOUT_S,
    flag_below: float | None = None,
) -> Callable[[Function], Evaluator]: ...
def evaluator(
    function: Function | None = None,
    /,
    *,
    name: str = "",
    of: Unit = "run",
    where: str = "",
    sample: float = 1.0,
    version: str = "",
    timeout: float = DEFAULT_TIMEOUT_S,
    flag_below: float | None = None,
) -> Evaluator | Callable[[Function], Evaluator]:
    """Marks a function of a run, or of a session's turns, that returns a number, a bool, (value, comment) or None.

    False, and a number that is 0 or less, flags the run. `where` is a condition on the `runs` view.
    """

    def marked(function: Function) -> Evaluator:
        if not callable(function):
            raise InputError('an evaluator\'s options need their names, as in @backtrail.evaluator(name="polite")')
        terms = Terms(
            name=name or getattr(function, "__name__", type(function).__name__),
            version=str(version) or digest_of(_source_of(function)),
            of=of,
            where=where,
            sample=sample,
            timeout=timeout,
            flag_below=flag_below,
        )
        return Evaluator(function, terms)

    return marked if function is None else marked(function)
