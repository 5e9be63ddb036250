"""Follows generators and streamed responses, which go on running after the function that made them has returned."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from backtrail.producers.hooking.guard import contained
from backtrail.producers.integration import streamed_bodies
from backtrail.producers.port.gateway import Scope, ending_of
from backtrail.producers.port.scope import CURRENT, entered
from backtrail.producers.values.encoding import encode_value
from backtrail.schemas.bodies import RETURNED
from backtrail.schemas.events import MAX_PAYLOAD_BYTES

Ended = Callable[[str, Any, list[Any]], None]


class Yielded(list[Any]):
    """What a generator yielded, each item as it was at that moment, up to the size of a payload."""

    def __init__(self, scope: Scope | None) -> None:
        self._scope, self._room = scope, MAX_PAYLOAD_BYTES // 2

    def add(self, item: Any) -> None:
        if self._scope and self._room >= 0:
            with contained("what a generator yielded", self._scope.gateway):
                encoded = encode_value(item, self._scope.gateway.redactor.scrub)
                self._room -= len(encoded.data) + 100
                self.append(encoded if self._room >= 0 else object())  # which has no encoding, so the cut shows


def _body_attribute(value: Any) -> str | None:
    names = [streamed_bodies().get(base.__module__) for base in type(value).__mro__]
    return next((name for name in names if name and _is_stream(vars(value).get(name))), None)


def _is_stream(value: Any) -> bool:
    return type(value) in (GeneratorType, AsyncGeneratorType)


def stream_of(value: Any) -> Any:
    """The generator that a function returned, bare or as the body of a web framework's response; or None."""
    if _is_stream(value):
        return value
    return vars(value)[name] if (name := _body_attribute(value)) else None


def with_stream_followed(value: Any, scope: Scope | None, ended: Ended) -> Any:
    """`value`, whose `stream_of` now runs in `scope`."""
    stream = stream_of(value)
    followed = (step_through if inspect.isgenerator(stream) else step_through_async)(stream, scope, ended)
    if name := _body_attribute(value):
        vars(value)[name] = followed
        return value
    return followed


def step_through(generator: Generator[Any, Any, Any], scope: Scope | None, ended: Ended) -> Generator[Any, Any, Any]:
    """Run a generator in `scope`, which its consumer never sees, and report how it ended and what it yielded."""
    items = Yielded(scope)
    advance: Callable[[Any], Any] = generator.send
    given: Any = None
    while True:
        try:
            with entered(scope):
                try:
                    item = advance(given)
                finally:
                    scope = CURRENT.get(scope)  # it may have yielded inside a branch or an attempt
        except StopIteration as stop:
            ended(RETURNED, stop.value, items)
            return stop.value
        except BaseException as error:
            ended(ending_of(error), error, items)
            raise
        items.add(item)
        try:
            advance, given = generator.send, (yield item)
        except BaseException as error:
            advance, given = generator.throw, error


async def step_through_async(
    generator: AsyncGenerator[Any, Any], scope: Scope | None, ended: Ended
) -> AsyncGenerator[Any, Any]:
    items = Yielded(scope)
    advance: Callable[[Any], Awaitable[Any]] = generator.asend
    given: Any = None
    while True:
        try:
            with entered(scope):
                try:
                    item = await advance(given)
                finally:
                    scope = CURRENT.get(scope)
        except StopAsyncIteration:
            ended(RETURNED, None, items)
            return
        except BaseException as error:
            ended(ending_of(error), error, items)
            raise
        items.add(item)
        try:
            advance, given = generator.asend, (yield item)
        except BaseException as error:
            advance, given = generator.athrow, error


def delegating(make: Callable[..., AsyncGenerator[Any, Any]]) -> Callable[..., AsyncGenerator[Any, Any]]:
    """An async generator function over `make`, since frameworks inspect functions to learn how to call them."""

    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = make(*args, **kwargs)
        advance: Callable[[Any], Awaitable[Any]] = generator.asend
        given: Any = None
        while True:
            try:
                item = await advance(given)
            except StopAsyncIteration:
                return
            try:
                advance, given = generator.asend, (yield item)
            except BaseException as error:
                advance, given = generator.athrow, error

    return wrapper
