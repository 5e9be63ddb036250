"""The pipes to a program that the agent talks to. Each read and each write is a call."""

import asyncio
import errno
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Final, NoReturn, Self

from backtrail.producers.capture.uncaptured import notice
from backtrail.producers.hooking.guard import Function, Hook, raise_to_agent
from backtrail.producers.port.boundary import cross, cross_async, outermost_scope
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current_replay

PIPES: Final = ("stdin", "stdout", "stderr")
_PIPE_METHODS: Final = (
    "read",
    "read1",
    "readline",
    "readlines",
    "readexactly",
    "readuntil",
    "at_eof",
    "write",
    "writelines",
)
_ASYNC_PIPE_METHODS: Final = ("read", "readline", "readexactly", "readuntil")


def program_operation(program: str, what: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolCall:
    """How long the agent was willing to wait often depends on the clock, and is no part of what it asked."""
    given = [] if what == "wait" else [*args[:1], *(value for name, value in kwargs.items() if name != "timeout")]
    given = [value for value in given if value is not None]
    return ToolCall(f"{program} {what}", {"given": given} if given else {}, role="program")


def _gone(what: str) -> NoReturn:
    raise_to_agent(ProcessLookupError(errno.ESRCH, f"a replay started no program, so it has no {what}"))


class Pipe:
    """One of a program's pipes. In a replay there is no real one behind it."""

    def __init__(self, real: Any, program: str, name: str, *, is_async: bool) -> None:
        self._real, self._program, self._name, self._is_async = real, program, name, is_async
        self._is_closed = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries choose how to read an object by `isinstance`."""
        return Pipe if self._real is None else type(self._real)

    def __getattr__(self, name: str) -> Any:
        if name in _PIPE_METHODS:
            return partial(
                self._operate_async if self._is_async and name in _ASYNC_PIPE_METHODS else self._operate, name
            )
        if name in ("fileno", "buffer", "raw", "readinto"):
            notice("a program's pipe, read through its descriptor or buffer")
        if self._real is not None:
            return getattr(self._real, name)
        if name in ("close", "flush", "write_eof"):
            return lambda: setattr(self, "_is_closed", self._is_closed or name != "flush")
        if name in ("drain", "wait_closed"):
            return partial(asyncio.sleep, 0)
        if name == "closed":
            return self._is_closed
        if (replay := current_replay()) and not name.startswith("_"):
            replay.lack(f"the {name} of a pipe to {self._program}, which cannot be recorded")
        raise AttributeError(name)

    def _real_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._real, name)(*args, **kwargs) if self._real is not None else _gone(self._name)

    def _operate(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return _USING.run(partial(self._real_method, name), args, kwargs, self, name, cross)

    async def _operate_async(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return await _USING.run_async(partial(self._real_method, name), args, kwargs, self, name, cross_async)

    def _use(self, name: str, crossing: Function, method: Function, args: Any, kwargs: Any) -> Any:
        real, scope = partial(method, *args, **kwargs), outermost_scope()
        if scope is None:
            return real()
        return crossing(scope, program_operation(self._program, f"{self._name}.{name}", args, kwargs), real)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if line := await self.readline():
            return line
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_USING: Final = Hook("a program's pipe", Pipe._use)


@contextmanager
def with_real_pipes(child: Any) -> Iterator[None]:
    watched = {name: pipe for name in PIPES if isinstance(pipe := getattr(child, name), Pipe)}
    vars(child).update({name: pipe._real for name, pipe in watched.items()})
    try:
        yield
    finally:
        vars(child).update(watched)
