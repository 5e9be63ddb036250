"""Takes a call across the gateway. The same code runs when recording and when replaying."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Final, NamedTuple

from backtrail.producers.gateway import Live, Served, ToolCall, ending_of
from backtrail.producers.scope import CURRENT, Scope, current, entered, process
from backtrail.schemas.bodies import RETURNED
from backtrail.schemas.events import MAX_PAYLOAD_BYTES
from backtrail.schemas.values import encode_value

Call = Callable[[], Any]
_STREAMED_BODIES: Final = {
    "starlette.responses": "body_iterator",
    "werkzeug.wrappers.response": "response",
    "django.http.response": "_iterator",
}


class Answer(NamedTuple):
    value: Any
    event: str
    pending: bool = False  # then `value` is a coroutine that gives the real answer


def tool_scope() -> Scope | None:
    """In a replay's process no tool simply runs, not even on a thread that belongs to no run."""
    return current() or process.replay


def named_arguments(signature: inspect.Signature | None, args: Any, kwargs: Any) -> dict[str, Any]:
    """Arguments by name, so that position or keyword makes no difference and redaction rules can name them."""
    try:
        bound = signature.bind(*args, **kwargs).arguments if signature else None
    except TypeError:
        bound = None  # the call itself is about to raise this
    if signature is None or bound is None:
        return {**({"*": list(args)} if args else {}), **kwargs}
    named: dict[str, Any] = {}
    for position, (name, value) in enumerate(bound.items()):
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named.update(value)
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            named["*"] = list(value)
        elif position or name not in ("self", "cls"):
            named[name] = value
    return named


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def call_with(function: Callable[..., Any], named: Mapping[str, Any]) -> Any:
    """The reverse of `named_arguments`. A function whose parameters have other names gets the values in order."""
    names = list(named)
    if "*" in named:
        star = names.index("*")
        return function(*(named[n] for n in names[:star]), *named["*"], **{n: named[n] for n in names[star + 1 :]})
    try:
        if signature := signature_of(function):
            signature.bind(**named)
    except TypeError:
        return function(*named.values())
    return function(**named)


def _target(ticket: Live, call: ToolCall, run: Callable[[Live], Any]) -> Any:
    return call_with(ticket.double, call.arguments) if ticket.double else run(ticket)


def through(scope: Scope, call: ToolCall, run: Callable[[Live], Any]) -> Answer:
    ticket = scope.gateway.call(scope, call)
    if isinstance(ticket, Served):
        if ticket.awaited:
            return Answer(_settle(ticket, None), "", pending=True)
        ticket.wait()
        return Answer(ticket.result(), ticket.event)
    CURRENT.set(ticket.inner)
    try:
        value = _target(ticket, call, run)
    except BaseException as error:
        ticket.fail(error)
        raise
    finally:
        CURRENT.set(scope)
    if inspect.iscoroutine(value):  # an async function behind a plain wrapper: the call has yet to be made
        ticket.awaited = True
        return Answer(_settle(ticket, lambda: value), "", pending=True)
    ticket.end(RETURNED, value)
    return Answer(value, ticket.event)


async def through_async(scope: Scope, call: ToolCall, run: Callable[[Live], Awaitable[Any]]) -> Answer:
    ticket = scope.gateway.call(scope, call)
    return await _settle(ticket, None if isinstance(ticket, Served) else partial(_target, ticket, call, run))


async def _settle(ticket: Live | Served, start: Call | None) -> Answer:
    if isinstance(ticket, Served):
        await ticket.turn()
        return Answer(ticket.result(), ticket.event)
    try:
        with entered(ticket.inner):
            value = start() if start else None
            value = await value if inspect.isawaitable(value) else value
    except BaseException as error:
        ticket.fail(error)
        raise
    ticket.end(RETURNED, value)
    return Answer(value, ticket.event)


Ended = Callable[[str, Any, list[Any]], None]


class Yielded(list[Any]):
    """What a generator yielded, each item as it was at that moment, up to the size of a payload."""

    def __init__(self, scope: Scope | None) -> None:
        self._scope, self._room = scope, MAX_PAYLOAD_BYTES // 2

    def add(self, item: Any) -> None:
        if self._scope and self._room >= 0:
            encoded = encode_value(item, self._scope.gateway.redactor.scrub)
            self._room -= len(encoded.data) + 100
            self.append(encoded if self._room >= 0 else object())  # which has no encoding, so the cut shows


def _body_attribute(value: Any) -> str | None:
    names = [_STREAMED_BODIES.get(base.__module__) for base in type(value).__mro__]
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


def through_generator(scope: Scope, call: ToolCall, start: Call) -> Generator[Any, Any, Any]:
    ticket = scope.gateway.call(scope, call)
    if isinstance(ticket, Served):
        yield from ticket.items()
        ticket.wait()
        return ticket.result()
    return (yield from step_through(_target(ticket, call, lambda _: start()), ticket.inner, ticket.end))


def through_async_generator(scope: Scope, call: ToolCall, start: Call) -> AsyncGenerator[Any, Any]:
    ticket = scope.gateway.call(scope, call)
    if isinstance(ticket, Served):
        return _served_items(ticket)
    return step_through_async(_target(ticket, call, lambda _: start()), ticket.inner, ticket.end)


async def _served_items(ticket: Served) -> AsyncGenerator[Any, Any]:
    for item in ticket.items():
        yield item
    await ticket.turn()
    ticket.result()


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
