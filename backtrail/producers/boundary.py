"""Takes a call across the gateway. The same code runs when recording and when replaying."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from typing import Any, NamedTuple

from backtrail.producers.gateway import Live, Served, ToolCall, ending_of
from backtrail.producers.scope import CURRENT, Scope, current, entered, process
from backtrail.schemas.bodies import RETURNED

Call = Callable[[], Any]


class Answer(NamedTuple):
    value: Any
    event: str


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
    ticket.end(RETURNED, value)
    return Answer(value, ticket.event)


async def through_async(scope: Scope, call: ToolCall, run: Callable[[Live], Awaitable[Any]]) -> Answer:
    ticket = scope.gateway.call(scope, call)
    if isinstance(ticket, Served):
        await ticket.turn()
        return Answer(ticket.result(), ticket.event)
    try:
        with entered(ticket.inner):
            value = _target(ticket, call, run)
            value = await value if inspect.isawaitable(value) else value
    except BaseException as error:
        ticket.fail(error)
        raise
    ticket.end(RETURNED, value)
    return Answer(value, ticket.event)


Ended = Callable[[str, Any, list[Any]], None]


def step_through(generator: Generator[Any, Any, Any], scope: Scope | None, ended: Ended) -> Generator[Any, Any, Any]:
    """Run a generator in `scope`, which its consumer never sees, and report how it ended and what it yielded."""
    items: list[Any] = []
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
        items.append(item)
        try:
            advance, given = generator.send, (yield item)
        except BaseException as error:
            advance, given = generator.throw, error


async def step_through_async(
    generator: AsyncGenerator[Any, Any], scope: Scope | None, ended: Ended
) -> AsyncGenerator[Any, Any]:
    items: list[Any] = []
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
        items.append(item)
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
