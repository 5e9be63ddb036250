"""Takes a call across the gateway. The same code runs when recording and when replaying."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from functools import partial
from typing import Any, NamedTuple

from backtrail.producers.hooking.guard import contained, for_the_agent, for_the_agent_async
from backtrail.producers.port.functions import call_with
from backtrail.producers.port.gateway import Live, Scope, Served, ToolCall, Unrecorded
from backtrail.producers.port.scope import CURRENT, context_scope, current, current_replay, default_scope, entered
from backtrail.producers.port.streams import step_through, step_through_async
from backtrail.schemas.bodies import RETURNED

Call = Callable[[], Any]


class Crossed(NamedTuple):
    value: Any
    event: str
    pending: bool = False  # then `value` is a coroutine that gives the real answer
    changes: Mapping[str, Any] = {}  # in a replay, what the original changed in the program's own state


def tool_scope() -> Scope | None:
    """In a replay's process no tool simply runs, not even on a thread that belongs to no run."""
    return current() or (default_scope() if current_replay() else None)


def open_call(scope: Scope, call: ToolCall) -> Live | Served:
    with contained(f"the call to {call.name}", scope.gateway):
        if call.role != "file":
            scope.gateway.memo.own_files.clear()
        return scope.gateway.call(scope, call)
    return Unrecorded(scope)


def _target(ticket: Live, call: ToolCall, run: Callable[[Live], Any]) -> Any:
    return for_the_agent(call_with, ticket.double, call.arguments) if ticket.double else run(ticket)


def through(scope: Scope, call: ToolCall, run: Callable[[Live], Any]) -> Crossed:
    ticket = open_call(scope, call)
    if isinstance(ticket, Served):
        if ticket.awaited:
            return Crossed(_settle(ticket, None), "", pending=True)
        ticket.wait()
        return Crossed(ticket.result(), ticket.event, changes=ticket.changes())
    outer = context_scope()
    try:
        CURRENT.set(ticket.inner)  # in here, since a signal's handler may raise just after it
        value = _target(ticket, call, run)
    except BaseException as error:
        ticket.fail(error)
        raise
    finally:
        CURRENT.set(outer)
    if inspect.iscoroutine(value):  # an async function behind a plain wrapper: the call has yet to be made
        ticket.awaited = True
        return Crossed(_settle(ticket, lambda: value), "", pending=True)
    ticket.end(RETURNED, value)
    return Crossed(value, ticket.event)


async def through_async(scope: Scope, call: ToolCall, run: Callable[[Live], Awaitable[Any]]) -> Crossed:
    ticket = open_call(scope, call)
    return await _settle(ticket, None if isinstance(ticket, Served) else partial(_target, ticket, call, run))


async def _settle(ticket: Live | Served, start: Call | None) -> Crossed:
    if isinstance(ticket, Served):
        await ticket.turn()
        return Crossed(ticket.result(), ticket.event, changes=ticket.changes())
    try:
        with entered(ticket.inner):
            value = start() if start else None
            if inspect.isawaitable(work := value):
                value = await (for_the_agent_async(lambda: work) if ticket.double else work)
    except BaseException as error:
        ticket.fail(error)
        raise
    ticket.end(RETURNED, value)
    return Crossed(value, ticket.event)


def _note_sent(scope: Scope, call: ToolCall, value: Any) -> None:
    if value is not None and (replay := scope.gateway.replay):
        replay.cannot_compare(f"what was sent into the generator {call.name}")


def through_generator(scope: Scope, call: ToolCall, start: Call) -> Generator[Any, Any, Any]:
    ticket = open_call(scope, call)
    if isinstance(ticket, Served):
        for item in ticket.items():
            _note_sent(scope, call, (yield item))
        ticket.wait()
        return ticket.result()
    return (yield from step_through(_target(ticket, call, lambda _: start()), ticket.inner, ticket.end))


def through_async_generator(scope: Scope, call: ToolCall, start: Call) -> AsyncGenerator[Any, Any]:
    ticket = open_call(scope, call)
    if isinstance(ticket, Served):
        return _served_items(scope, call, ticket)
    return step_through_async(_target(ticket, call, lambda _: start()), ticket.inner, ticket.end)


async def _served_items(scope: Scope, call: ToolCall, ticket: Served) -> AsyncGenerator[Any, Any]:
    for item in ticket.items():
        _note_sent(scope, call, (yield item))
    await ticket.turn()
    ticket.result()


def cross(scope: Scope, call: ToolCall, real: Call, unanswered: Call | None = None) -> Any:
    """Make an integration's own call. If it is incidental and a replay has no answer, `unanswered` stands in for it."""
    return through(scope, call, lambda ticket: unanswered() if ticket.is_unanswered and unanswered else real()).value


async def cross_async(scope: Scope, call: ToolCall, real: Call, unanswered: Call | None = None) -> Any:
    """`real` returns an awaitable."""
    crossed = await through_async(scope, call, lambda t: unanswered() if t.is_unanswered and unanswered else real())
    return crossed.value


def outermost_scope() -> Scope | None:
    """The run's scope, unless this code is inside a call."""
    return scope if (scope := current()) and not scope.parent else None
