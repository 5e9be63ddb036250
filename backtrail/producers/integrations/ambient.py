"""Records the clock, random and uuid reads of the user's own code, and `input`.

Libraries get the real `time.time` and its kin, since a frozen clock hangs their retries. What they read from `datetime`
and `uuid` can reach a prompt, so that is recorded by the function that read it. Where the whole process is the agent,
so is what they read from `random`, `os.urandom` and `input`, and the time as text. A reading of `time.time` is then recorded
if its digits are sent anywhere, as they are in a name or a marker.
"""

import builtins
import datetime
import functools
import os
import random
import sys
import time
import uuid
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from operator import getitem
from types import FrameType
from typing import Any, Final

from backtrail.common.ownership import users_modules
from backtrail.producers.hooking.guard import Hook, for_the_agent, hooks_caller, raise_to_agent, unremembered
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import replace_builtin
from backtrail.producers.integration import Integration
from backtrail.producers.integrations._clock_sharing import SharedClock, Swap, rebind
from backtrail.producers.integrations._draw_terms import note_terms, noting_the_seed
from backtrail.producers.integrations._stopwatches import as_it_ran, is_the_applications
from backtrail.producers.port.boundary import outermost_scope
from backtrail.producers.port.gateway import ROUNDED_TIME, Scope
from backtrail.producers.port.origins import Party, callers, is_importing, is_users_frame, module_of, origin, party_of
from backtrail.producers.port.scope import current_lane, current_replay, entered, named_scope, process

_CLOCKS: Final = ("time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns")
_DRAWS: Final = (
    "random", "uniform", "randint", "randrange", "getrandbits", "randbytes", "gauss", "normalvariate", "expovariate",
    "betavariate", "triangular", "lognormvariate",
)  # fmt: skip
_IMPLICIT_CLOCKS: Final = ("localtime", "gmtime", "ctime", "asctime", "strftime")

# By one function, in one thread or task.
_MAX_LIBRARY_READS: Final = 100
_MAX_APPLICATION_READS: Final = 2000  # where the whole process is the agent
# A library's reads of these are stored only if they turn up in a payload, so they need no limit.
_IDS: Final = ("uuid.", "os.urandom", "time.time", "time.time_ns")
_DATES: Final = ("date", "time.strftime")
_MAKES_OBJECTS: Final = "pydantic.main"
_ID_BYTES: Final = range(4, 33)


def _reader(frame: FrameType | None) -> FrameType | None:
    """The code that wanted the value. A field's or a column's default is read for whoever makes the object."""
    while frame and frame.f_globals.get("__name__") == _MAKES_OBJECTS:
        frame = frame.f_back
    return frame


def _read_by_library(scope: Scope, frame: FrameType, name: str, read: Callable[[], Any]) -> Any:
    if (party := party_of(frame)) is Party.BACKTRAIL or "library_reads" not in process.integrations:
        return read()
    # What an application's module reads as it is imported, as for a default argument, can reach a prompt too.
    is_a_modules_own = process.is_the_agent and name.startswith(_DATES) and party is Party.LIBRARY
    if origin(frame).is_housekeeping and not (is_a_modules_own and is_importing()):
        return read()
    reader = f"{module_of(frame)}:{frame.f_code.co_name}"
    if name == "time.time" and not {"int", "round"}.isdisjoint(frame.f_code.co_names):
        name = ROUNDED_TIME
    slot, counts = f"{reader} {name} {current_lane(scope).name}", scope.gateway.memo.counts
    counts[slot] += 1
    limit = _MAX_APPLICATION_READS if process.is_the_agent else _MAX_LIBRARY_READS
    if counts[slot] > limit and not name.startswith(_IDS):
        return read()
    return scope.gateway.library_read(scope, f"{name}#{counts[slot]}", reader, read)


def _read_for_anyone(caller: FrameType | None, name: str, read: Callable[[], Any]) -> Any:
    scope, frame = outermost_scope(), _reader(caller)
    if scope is None or frame is None:
        return read()
    return (
        scope.gateway.ambient(scope, name, read)
        if is_users_frame(frame)
        else _read_by_library(scope, frame, name, read)
    )


def _scope_of(caller: FrameType | None) -> Scope | None:
    scope, frame = named_scope(), _reader(caller)
    return scope if scope and not scope.parent and frame and is_users_frame(frame) else None


def _draw_id(name: str, real: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not named_scope():
        return real(*args, **kwargs)
    caller = hooks_caller().f_back  # beyond the stub
    return _read_for_anyone(caller, name, lambda: real(*args, **kwargs))


def _may_be_recorded(caller: FrameType) -> bool:
    """Runs outside the guard, and so does no I/O. Whether a library is the launched application is asked in the hook."""
    if caller.f_globals.get("__name__") == _MAKES_OBJECTS:
        return True
    return is_users_frame(caller) or (process.is_the_agent and party_of(caller) is Party.LIBRARY)


class _Read:
    """An object, not a function: as a class attribute (`timer = time.time`) it must not become a method."""

    def __init__(self, module: Any, name: str, how: Callable[..., Any]) -> None:
        self._real, label = getattr(module, name), f"{module.__name__}.{name}"
        functools.update_wrapper(self, self._real)
        self._hook = Hook(label, partial(_read_for_the_user, label, how))
        self.__module__, self.__qualname__ = module.__name__, name
        self.__self__ = getattr(self._real, "__self__", module)
        self._is_a_running_clock = name in _CLOCKS and label not in _IDS

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if named_scope():
            caller = sys._getframe().f_back
            # An event loop reads a running clock at every turn, and few readings of one are recorded.
            if not self._is_a_running_clock or (caller and _may_be_recorded(caller)):
                return self._hook.run(self._real, args, kwargs, caller)
        return self._real(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__


def _read_for_the_user(name: str, how: Any, caller: FrameType | None, real: Any, args: Any, kwargs: Any) -> Any:
    if scope := _scope_of(caller):
        if name.startswith("random."):
            note_terms(scope, name, args, kwargs)
        return how(partial(scope.gateway.ambient, scope), name, real, *args, **kwargs)
    scope = outermost_scope() if process.is_the_agent else None
    if not (scope and caller and party_of(caller) is Party.LIBRARY):
        return real(*args, **kwargs)
    through = partial(_read_by_library, scope, caller)
    is_a_clock = name.removeprefix("time.") in _CLOCKS
    is_the_applications_clock = is_a_clock and is_the_applications(caller)
    if is_a_clock and name not in _IDS and not is_the_applications_clock:
        return real(*args, **kwargs)  # a library's running clock, whose readings a replay could not repeat in number
    if not (is_the_applications_clock and "library_reads" in process.integrations):
        return how(through, name, real, *args, **kwargs)
    fresh: list[Any] = []

    def read() -> Any:
        fresh.append(real(*args, **kwargs))
        return fresh[0]

    reading = through(name, read) if name in _IDS else read()
    return as_it_ran(scope, caller, name, reading, is_recorded=not fresh)


def _drawing_bytes(real: Callable[..., Any]) -> Callable[..., Any]:
    def captured(size: Any, /) -> Any:
        scope = outermost_scope() if process.is_the_agent and type(size) is int and size in _ID_BYTES else None
        if scope is None:
            return real(size)
        frame = next((f for f in callers(hooks_caller()) if module_of(f) not in ("random", "secrets")), None)
        if frame is None or party_of(frame) not in (Party.USER, Party.LIBRARY):
            return real(size)
        return _read_by_library(scope, frame, f"os.urandom/{size}", lambda: real(size))

    return captured


Through = Callable[[str, Callable[[], Any]], Any]


def _plain(through: Through, name: str, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    bounds = [*args, *kwargs.values()] if name.startswith("random.") else []  # another range is another read
    return through(
        "/".join([name, *(repr(n) for n in bounds if isinstance(n, int | float) and abs(n) < 1e30)]),
        lambda: real(*args, **kwargs),
    )


def _input(through: Through, name: str, real: Callable[..., Any], /, *args: Any) -> Any:
    if process.is_the_agent and "standard_input" in process.integrations and not (sys.stdin and sys.stdin.isatty()):
        return real(*args)  # which reads through `sys.stdin`, where it is recorded

    def read() -> Any:
        with suppress(EOFError), entered(None):
            return real(*args)
        return None

    if (line := through(name, read)) is None:
        raise_to_agent(EOFError("EOF when reading a line"))
    return line


def _implicit(through: Through, name: str, real: Callable[..., Any], /, *args: Any) -> Any:
    """`time.localtime()` and its kin read the clock only when they are given no time."""
    if len(args) > (name == "time.strftime"):
        return real(*args)
    now = through(name, time.time)
    return real(*args, time.localtime(now) if name in ("time.strftime", "time.asctime") else now)


# Positions are recorded, not elements, which may be any object. Drawing from a range uses the same random numbers.
def _choice(through: Through, name: str, real: Callable[..., Any], /, seq: Sequence[Any]) -> Any:
    return for_the_agent(getitem, seq, through(f"{name}/{len(seq)}", lambda: unremembered(real)(range(len(seq)))))


def _several(through: Through, name: str, real: Any, /, population: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if not isinstance(population, Sequence):
        return real(population, *args, **kwargs)
    draw = partial(unremembered(real), range(len(population)), *args, **kwargs)
    drawn = through(f"{name}/{len(population)}", draw)
    return [for_the_agent(getitem, population, position) for position in drawn]


def _shuffle(through: Through, name: str, real: Callable[..., Any], /, x: MutableSequence[Any]) -> None:
    def draw() -> list[int]:
        order = list(range(len(x)))
        unremembered(real)(order)
        return order

    if not isinstance(x, list):
        real(x)
    else:
        x[:] = [x[position] for position in through(f"{name}/{len(x)}", draw)]


def _read_by_class(label: str, caller: FrameType | None, real: Any, args: Any, kwargs: Any) -> Any:
    value = _read_for_anyone(caller, label, lambda: real(*args, **kwargs))
    if label == "datetime.now" and current_replay():
        return _in_the_zone(value, args[1] if args[1:] else kwargs.get("tz"))
    return value


def _in_the_zone(moment: datetime.datetime, zone: datetime.tzinfo | None) -> datetime.datetime:
    """The recorded moment, as it is asked for now. New code may ask in another time zone than the original did."""
    if zone is None:
        return moment if moment.tzinfo is None else moment.astimezone().replace(tzinfo=None)
    asked: datetime.datetime = for_the_agent(moment.astimezone, zone)
    return moment if asked.utcoffset() == moment.utcoffset() else asked


def _class_method_swap(cls: type, name: str) -> Swap:
    """A subclass in the place of `datetime` breaks pydantic, so the hook goes into the class's own dictionary."""
    real, label = vars(cls)[name], f"{cls.__name__}.{name}"
    hook = Hook(label, partial(_read_by_class, label))

    def read(owner: type, /, *args: Any, **kwargs: Any) -> Any:
        if not named_scope() or owner not in (datetime.date, datetime.datetime):
            return real(owner, *args, **kwargs)
        return hook.run(real, (owner, *args), kwargs, sys._getframe().f_back)

    read.__name__, read.__qualname__, read.__doc__ = name, label, real.__doc__
    return Swap(cls, name, real, classmethod(read))


def _function_swaps(module: Any, ways: Mapping[str, Callable[..., Any]]) -> list[Swap]:
    return [Swap(module, name, getattr(module, name), _Read(module, name, how)) for name, how in ways.items()]


def _clock_swaps() -> list[Swap]:
    ways = {**dict.fromkeys(_CLOCKS, _plain), **dict.fromkeys(_IMPLICIT_CLOCKS, _implicit)}
    methods = ((datetime.datetime, "now"), (datetime.datetime, "utcnow"), (datetime.date, "today"))
    return _function_swaps(time, ways) + [_class_method_swap(cls, name) for cls, name in methods if name in vars(cls)]


def _patch_random_sources(_: Any) -> None:
    picks = {"choice": _choice, "shuffle": _shuffle, "choices": _several, "sample": _several}
    swaps = _function_swaps(random, {**dict.fromkeys(_DRAWS, _plain), **picks})
    swaps += _function_swaps(builtins, {"input": _input})
    for swap in swaps:
        swap.exchange(swap.real, swap.hook)
    rebind(users_modules(), ((swap.real, swap.hook) for swap in swaps))
    replace_builtin(random, "seed", noting_the_seed)
    if process.is_the_agent:
        replace_builtin(os, "urandom", _drawing_bytes)
        vars(random)["_urandom"] = os.urandom  # which `secrets` draws from
    for name in ("uuid1", "uuid4", "uuid7"):
        if hasattr(uuid, name):
            intercept(getattr(uuid, name), partial(_draw_id, f"uuid.{name}"))


_clock: Final = SharedClock(_clock_swaps)

INTEGRATION: Final = Integration(
    name="ambient",
    versions="CPython, time-machine 3 and freezegun 1",
    is_in_version_1=True,
    patches={
        "random": _patch_random_sources,
        # These two come before `time`, since either may have the clock already.
        "_time_machine": _clock.share_with_time_machine,
        "freezegun.api": _clock.share_with_freezegun,
        "time": _clock.patch,
    },
)
