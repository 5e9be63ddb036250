"""The one guard around every hook, which keeps a failure of Backtrail's own away from the agent.

A hook is given the function that it stands in for, as an `Original`. When the hook raises, the guard decides whose
error it is:

- It is the agent's if it came out of the original, `for_the_agent` or `raise_to_agent`, or out of one of the program's
  signal handlers. It passes.
- Any other is Backtrail's, and is reported. In a replay the report stops the replay, so the original is never reached.
  A recording notes a gap. The agent then gets what the original returned or raised, and the original is called now if
  the hook had not yet called it.

So a hook must make the agent's call through the original that it was given, and at most once unless the call only
reads. If it changes the arguments so that the result is of another kind, the code after the call must be `contained`,
or the call `unremembered`.
"""

import copy
import functools
import inspect
import logging
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any, ClassVar, Final, NoReturn, Protocol, TypeVar, cast
from weakref import WeakSet

from backtrail.common.interruptions import is_interruption

F = TypeVar("F", bound=Callable[..., Any])
Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_NOT_CALLED: Final = object()
_MAX_WARNINGS: Final = 100
_warned: set[str] = set()

log = logging.getLogger("backtrail")


class Run(Protocol):
    def hook_failed(self, hook: str, error: Exception) -> None:
        """A recording notes a gap, and never raises. A replay stops as incomplete, and so never returns."""


class Failures:
    """Where failures go. The port lies above this package, and fills these in when it is imported."""

    replay: ClassVar[Callable[[], Run | None]] = staticmethod(lambda: None)
    current_run: ClassVar[Callable[[], Run | None]] = staticmethod(lambda: None)

    @classmethod
    def report(cls, hook: str, error: Exception, run: Run | None = None) -> None:
        if replay := cls.replay():
            replay.hook_failed(hook, error)
        with suppress(Exception):  # the program's log handlers can raise too
            if run := run or cls.current_run():
                run.hook_failed(hook, error)
            if hook not in _warned and len(_warned) < _MAX_WARNINGS:
                _warned.add(hook)
                # The error's text may hold a payload, so it is left for whoever asks for the debug log.
                log.warning("recording %s failed (%s); the agent goes on", hook, type(error).__name__)
                log.debug("where recording %s failed", hook, exc_info=error)


def for_the_agent(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Do something that the agent would have done without Backtrail, so that an error in it reaches the agent."""
    return function(*args, **kwargs)


async def for_the_agent_async(function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    return await function(*args, **kwargs)


def raise_to_agent(error: BaseException) -> NoReturn:
    """Raise an error that the agent is meant to get, such as a recorded one."""
    raise error


class Original:
    """The function that a hook stands in for, during one call. It remembers how it ended."""

    __slots__ = ("__wrapped__", "error", "result", "unread")

    def __init__(self, function: Function) -> None:
        self.__wrapped__ = function
        self.result: Any = _NOT_CALLED
        self.error: BaseException | None = None
        self.unread: tuple[
            tuple[object, Iterator[Any]], ...
        ] = ()  # iterators that the hook read, each with its stand-in

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.error, self.result = None, (result := self.__wrapped__(*args, **kwargs))
        except BaseException as error:
            self.error = error
            raise
        return result

    def restored(self, value: Any) -> Any:
        return next((stand_in for iterator, stand_in in self.unread if iterator is value), value)


class _AsyncOriginal(Original):
    __slots__ = ()

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.error, self.result = None, (result := await self.__wrapped__(*args, **kwargs))
        except BaseException as error:
            self.error = error
            raise
        return result


def unremembered(original: Function) -> Function:
    """For a call that only reads, and whose result is not what the agent asked for. The guard must not hand that on."""
    return functools.partial(for_the_agent, original.__wrapped__) if isinstance(original, Original) else original


def as_it_is_now(item: Any) -> Any:
    """A generator may yield one dictionary or list again and again, and change it in between."""
    return copy.copy(item) if isinstance(item, dict | list) else item


def read_ahead(original: Function, iterator: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
    """The items of an argument that can be read only once, and an iterator to give the original in its place.

    If the agent's iterator raised, the new one raises that error after the same items.
    """
    items: list[Any] = []
    errors: list[Exception] = []

    def again() -> Iterator[Any]:
        yield from items
        if errors:
            raise errors.pop()

    stand_in = again()
    if isinstance(original, Original):
        original.unread += ((iterator, stand_in),)
    try:
        items.extend(map(as_it_is_now, iterator))
    except Exception as error:
        if is_interruption(error):
            raise
        errors.append(error)
    return items, stand_in


class Hook:
    """Code of Backtrail's that runs in place of a function of the program's.

    `body` takes the `context` that `run` is given, then the original, and then the call's args and kwargs.
    """

    registry: ClassVar["WeakSet[Hook]"] = WeakSet()

    def __init__(self, name: str, body: Function) -> None:
        self.name, self.body = name, body
        self.registry.add(self)

    def run(self, function: Function, args: Arguments, kwargs: Keywords, *context: Any) -> Any:
        original = Original(function)
        try:
            try:
                return self.body(*context, original, args, kwargs)
            except Exception as error:
                if not _is_ours(error):
                    raise
                Failures.report(self.name, error)
            if original.error is not None:
                raise original.error
            if original.result is not _NOT_CALLED:
                return original.result
            return function(*map(original.restored, args), **{n: original.restored(v) for n, v in kwargs.items()})
        finally:
            original.error = None  # its traceback leads back here, and that cycle would keep the agent's frames alive

    async def run_async(self, function: Function, args: Arguments, kwargs: Keywords, *context: Any) -> Any:
        """Here both the body and the original return awaitables."""
        original = _AsyncOriginal(function)
        try:
            try:
                return await self.body(*context, original, args, kwargs)
            except Exception as error:
                if not _is_ours(error):
                    raise
                Failures.report(self.name, error)
            if original.error is not None:
                raise original.error
            if original.result is not _NOT_CALLED:
                return original.result
            return await function(*map(original.restored, args), **{n: original.restored(v) for n, v in kwargs.items()})
        finally:
            original.error = None


_AGENTS_CODE: Final = tuple(
    function.__code__
    for function in (for_the_agent, for_the_agent_async, raise_to_agent, Original.__call__, _AsyncOriginal.__call__)
)
_GUARDS_CODE: Final = (Hook.run.__code__, Hook.run_async.__code__)


def _is_ours(error: Exception) -> bool:
    """The traceback shows what the error came out of. Below another guard, it is of a call that a hook made for itself."""
    for frame, _ in walk_tb(error.__traceback__ and error.__traceback__.tb_next):
        if frame.f_code in _AGENTS_CODE:
            return False
        if frame.f_code in _GUARDS_CODE:
            break
    return not is_interruption(error)


class contained:
    """The same guard for a block that only takes notes. If the block fails, the code after it runs.

    `run` is the one to report to, where that may not be the current run.
    """

    __slots__ = ("_name", "_run")

    def __init__(self, name: str, run: Run | None = None) -> None:
        self._name, self._run = name, run

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or not _is_ours(error):
            return False
        Failures.report(self._name, error, self._run)
        return True


def callback(name: str) -> Callable[[F], F]:
    """Decorates a function that Python or a library calls to tell Backtrail something, and whose result it ignores."""

    def decorate(function: F) -> F:
        hook = Hook(name, lambda _original, args, kwargs: function(*args, **kwargs))
        return cast(F, functools.wraps(function)(lambda *args, **kwargs: hook.run(_nothing, args, kwargs)))

    return decorate


def records_only(otherwise: Any = None) -> Callable[[F], F]:
    """Decorates a public function that does nothing but record. If it fails, its caller gets `otherwise`."""

    def decorate(function: F) -> F:
        hook = Hook(f"backtrail.{function.__qualname__}", lambda _original, args, kwargs: function(*args, **kwargs))

        def failed(*args: Any, **kwargs: Any) -> Any:
            inspect.signature(function).bind(*args, **kwargs)  # a call with the wrong arguments is the caller's error
            return otherwise

        return cast(F, functools.wraps(function)(lambda *args, **kwargs: hook.run(failed, args, kwargs)))

    return decorate


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    """What would have happened without a callback."""


def guarded(name: str, make: Callable[[Function], Function], function: Function) -> Function:
    """What stands in for `function`. `make` takes the original and gives the hook; it is called anew for each call."""
    hook = Hook(name, functools.partial(_make_and_call, make))

    def plain(*args: Any, **kwargs: Any) -> Any:
        return hook.run(function, args, kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await hook.run_async(function, args, kwargs)

    is_async = any(map(inspect.iscoroutinefunction, (make(function), function)))
    return coroutine if is_async else plain


def _make_and_call(make: Callable[[Function], Function], original: Function, args: Arguments, kwargs: Keywords) -> Any:
    return make(original)(*args, **kwargs)


def guard_methods(cls: type, names: Iterable[str], run_of: Callable[[Any], Run | None]) -> None:
    """Make each of these methods that `cls` itself defines `contained`. It then returns None if it fails."""

    def guard(method: Function) -> Function:
        def plain(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:  # as `contained`, at no cost to a call that succeeds
                return method(self, *args, **kwargs)
            except Exception as error:
                if not _is_ours(error):
                    raise
                Failures.report("a call's result", error, run_of(self))

        async def coroutine(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            with contained("a call's result", run_of(self)):
                return await method(self, *args, **kwargs)

        return functools.wraps(method)(coroutine if inspect.iscoroutinefunction(method) else plain)

    for name in vars(cls).keys() & names:
        setattr(cls, name, guard(vars(cls)[name]))


def hooks_caller() -> FrameType:
    """Called in a hook: the frame that called the patched function. The guard's own frames lie between the two."""
    frame = sys._getframe(2)
    while str(frame.f_globals.get("__name__")).startswith("backtrail.producers.hooking.") and (outer := frame.f_back):
        frame = outer
    return frame
