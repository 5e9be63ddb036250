"""`@tool`: makes a function a boundary, whose calls are recorded and, in a replay, answered from the recording."""

import functools
import inspect
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final, TypeVar, cast, overload

from backtrail.common.interruptions import pass_on_interruption
from backtrail.producers.hooking.guard import Function, Hook, contained
from backtrail.producers.port import boundary
from backtrail.producers.port.functions import is_async, name_of, named_arguments, signature_of, source_version
from backtrail.producers.port.gateway import Live, Scope, ToolCall, is_cancellation
from backtrail.producers.port.scope import CURRENT, context_scope, current_replay
from backtrail.producers.port.streams import delegating
from backtrail.producers.values.identity import marked
from backtrail.schemas.bodies import DECLARED

F = TypeVar("F", bound=Callable[..., Any])
Derived = str | Callable[..., object] | None  # a constant, or a function of the call's own arguments
Annotate = Callable[[Scope, Mapping[str, Any], boundary.Crossed], None]

log = logging.getLogger("backtrail")


def derive(value: Derived, args: Any, kwargs: Any) -> str:
    if value is None:
        return ""
    try:
        return marked(value(*args, **kwargs) if callable(value) else value)
    except Exception as error:
        pass_on_interruption(error)
        log.warning("%s raised %s, so what it derives is recorded as unknown", name_of(value), type(error).__name__)
        return ""


@contextmanager
def _as_evidence_only() -> Iterator[None]:
    """A probe is no guard, so its error is recorded and the effect goes ahead. A time limit must still stop the effect."""
    try:
        yield
    except Exception as error:
        pass_on_interruption(error)


def _is_method(function: Any) -> bool:
    signature = signature_of(function)
    return inspect.ismethod(function) or next(iter(signature.parameters if signature else ()), "") == "self"


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any]
    template: ToolCall
    version: str | None = None
    operation: Derived = None
    idempotency_key: Derived = None
    snapshot: Derived = None
    precondition: Callable[..., Any] | None = None
    postcondition: Callable[..., Any] | None = None
    annotate: Annotate | None = None  # notes what the answer means, in a replay too

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        return signature_of(self.function)

    @functools.cached_property
    def resolved_version(self) -> str:
        return source_version(self.function) if self.version is None else marked(self.version)

    def _call(self, args: Any, kwargs: Any) -> ToolCall:
        with contained(f"the arguments of {self.template.name}"):
            return self.template._replace(
                arguments=named_arguments(self._signature, args, kwargs),
                version=self.resolved_version,
                function=self.function,
                holder=getattr(self.function, "__self__", args[0] if args else None)
                if self.template.is_method
                else None,
                operation_id=None if self.operation is None else derive(self.operation, args, kwargs),
                idempotency_key=derive(self.idempotency_key, args, kwargs),
                snapshot=derive(self.snapshot, args, kwargs),
            )
        return self.template  # the call itself is still recorded, and a side effect's intent goes to disk first

    def _answer(self, scope: Scope, call: ToolCall, answer: boundary.Crossed) -> Any:
        if answer.pending:

            async def later() -> Any:
                return self._answer(scope, call, await answer.value)

            return later()
        if self.annotate:
            with contained(f"what the result of {call.name} means", scope.gateway):
                self.annotate(scope, call.arguments, answer)
        return answer.value

    def _probe_call(self, probe: Callable[..., Any], call: ToolCall, part: str) -> ToolCall:
        probing = ToolCall(f"{call.name} {part}", call.arguments)
        with contained(f"the version of {probing.name}"):
            return probing._replace(version=source_version(probe))
        return probing

    def _run(self, scope: Scope, function: Function, args: Any, kwargs: Any) -> Any:
        call = self._call(args, kwargs)
        if not (self.precondition or self.postcondition):
            return self._answer(scope, call, boundary.through(scope, call, lambda _: function(*args, **kwargs)))

        def observe(part: str, inner: Scope | None) -> str:
            if (probe := getattr(self, part)) and inner:
                with _as_evidence_only():
                    return boundary.through(
                        inner, self._probe_call(probe, call, part), lambda _: probe(*args, **kwargs)
                    ).event
            return ""

        def run(ticket: Live) -> Any:
            ticket.precondition = observe("precondition", ticket.inner)
            try:
                return function(*args, **kwargs)
            finally:
                ticket.postcondition = observe("postcondition", ticket.inner)

        return self._answer(scope, call, boundary.through(scope, call, run))

    async def _run_async(self, scope: Scope, function: Function, args: Any, kwargs: Any) -> Any:
        call = self._call(args, kwargs)

        async def observe(part: str, inner: Scope | None) -> str:
            if (probe := getattr(self, part)) and inner:
                with _as_evidence_only():
                    probed = self._probe_call(probe, call, part)
                    return (await boundary.through_async(inner, probed, lambda _: probe(*args, **kwargs))).event
            return ""

        async def run(ticket: Live) -> Any:
            ticket.precondition = await observe("precondition", ticket.inner)
            try:
                return await function(*args, **kwargs)
            finally:
                if not is_cancellation(sys.exception()):  # it must not hold up a cancellation
                    ticket.postcondition = await observe("postcondition", ticket.inner)

        return self._answer(scope, call, await boundary.through_async(scope, call, run))

    def wrapped(self) -> Any:
        function = self.function
        if replay := current_replay():
            replay.tool_declared(self.template.name, lambda: self.resolved_version)

        def plain(*args: Any, **kwargs: Any) -> Any:
            if not (scope := boundary.tool_scope()):
                return function(*args, **kwargs)
            outer = context_scope()
            try:
                return _TOOL.run(function, args, kwargs, self, scope)
            except BaseException:
                CURRENT.set(outer)  # a signal's handler may have raised while the scope was another
                raise

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            scope = boundary.tool_scope()
            return await (
                _ASYNC_TOOL.run_async(function, args, kwargs, self, scope) if scope else function(*args, **kwargs)
            )

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            scope, start = boundary.tool_scope(), functools.partial(function, *args, **kwargs)
            return (yield from boundary.through_generator(scope, self._call(args, kwargs), start) if scope else start())

        def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            scope, start = boundary.tool_scope(), functools.partial(function, *args, **kwargs)
            return boundary.through_async_generator(scope, self._call(args, kwargs), start) if scope else start()

        return choose_wrapper(function, plain, coroutine, generator, async_generator)


_TOOL: Final = Hook("a tool", Tool._run)
_ASYNC_TOOL: Final = Hook("an async tool", Tool._run_async)


def choose_wrapper(function: Any, plain: Any, coroutine: Any, generator: Any, async_generator: Any) -> Any:
    """The wrapper of the same kind as `function`, carrying its name and signature."""
    if not callable(function):
        raise TypeError(f"expected a function, got {type(function).__name__}; options go by keyword")
    if inspect.isasyncgenfunction(function):
        return functools.wraps(function)(delegating(async_generator))
    chosen = coroutine if is_async(function) else generator if inspect.isgeneratorfunction(function) else plain
    for name in ("cache_clear", "cache_info", "cache_parameters"):  # which `wraps` does not copy from a cache
        if hasattr(function, name):
            setattr(chosen, name, getattr(function, name))
    return functools.wraps(function)(chosen)


@overload
def tool(function: F, /, **options: Any) -> F: ...
@overload
def tool(
    *,
    effect: bool = ...,
    name: str | None = ...,
    version: str | None = ...,
    source: str = ...,
    snapshot: Derived = ...,
    freshness: str = ...,
    authority: str = ...,
    scope: str = ...,
    operation: Derived = ...,
    idempotency_key: Derived = ...,
    precondition: Callable[..., Any] | None = ...,
    postcondition: Callable[..., Any] | None = ...,
) -> Callable[[F], F]: ...
def tool(  # type: ignore[misc]
    function: F | None = None,
    /,
    *,
    effect: bool = False,
    name: str | None = None,
    version: str | None = None,
    source: str = "",
    snapshot: Derived = None,
    freshness: str = "live",
    authority: str = "",
    scope: str = "",
    operation: Derived = None,
    idempotency_key: Derived = None,
    precondition: Callable[..., Any] | None = None,
    postcondition: Callable[..., Any] | None = None,
) -> F | Callable[[F], F]:
    """Record each call as an observation or, with `effect=True`, as a side effect whose intent is on disk first.

    `snapshot`, `operation` and `idempotency_key` are constants or functions of the call's arguments. `precondition`
    and `postcondition` take those arguments too, and what they return is kept as evidence. Outside a run, the function
    simply runs.
    """

    def decorate(function: F) -> F:
        if isinstance(function, staticmethod):
            return cast(F, staticmethod(decorate(cast(F, function.__func__))))
        template = ToolCall(
            str(name or name_of(function)),
            {},
            effect=DECLARED if effect else "",
            source=str(source),
            freshness=str(freshness),
            authority=str(authority),
            scope=str(scope),
            is_method=_is_method(function),
        )
        described = Tool(
            function=function,
            template=template,
            version=version,
            operation=operation,
            idempotency_key=idempotency_key,
            snapshot=snapshot,
            precondition=precondition,
            postcondition=postcondition,
        )
        return cast(F, described.wrapped())

    return decorate if function is None else decorate(function)
