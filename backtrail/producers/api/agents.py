"""`@agent`, `run`, `handoff` and `resume`: where a run begins and ends.

The recorder is imported when the first agent is defined or the first run begins, and not with these names.
"""

import inspect
import logging
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

from backtrail.common.interruptions import pass_on_interruption
from backtrail.errors import BacktrailError, InputError
from backtrail.producers.api.tools import choose_wrapper
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.boundary import tool_scope
from backtrail.producers.port.functions import import_name, name_of, named_arguments, signature_of, source_file
from backtrail.producers.port.gateway import NO_VALUE, RunOptions, Scope, ending_of
from backtrail.producers.port.scope import (
    CURRENT,
    context_scope,
    current,
    current_replay,
    entered,
)
from backtrail.producers.port.streams import step_through, step_through_async, stream_of, with_stream_followed
from backtrail.schemas.bodies import RETURNED
from backtrail.schemas.keys import is_name

if TYPE_CHECKING:
    from backtrail.producers.release.manifest import Release

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("backtrail")


class Run:
    """One run, as a `with` or `async with` block. `id` names it; set `outcome` to record what it came to."""

    def __init__(self, options: RunOptions, task: Any) -> None:
        self.id = ""
        self.outcome: Any = NO_VALUE
        self._options, self._task = options, task
        self._scope: Scope | None = None
        self._outer: Scope | None = None
        self._finish: Callable[[str, Any], None] = lambda ending, value: None

    def _begin(self) -> Scope | None:
        outer = tool_scope()
        if outer and (outer.gateway.replay or self._is_part_of(outer)):
            with contained(f"the start of {self._options.name}", outer.gateway):
                self.id, self._finish = outer.gateway.key.run_id, outer.gateway.inner_run(self._task, self._options)
            return outer
        try:
            from backtrail.producers.recording.installation import prepare

            recorder = prepare()
            recording = recorder.start(self._options, self._task) if recorder else None
        except Exception as error:
            pass_on_interruption(error)
            log.error("this run is not recorded: %s", error if isinstance(error, BacktrailError) else type(error))
            return None
        if recording is None:
            return None
        self.id, self._finish = recording.key.run_id, recording.finish
        return Scope(recording)

    def _is_part_of(self, outer: Scope) -> bool:
        """An agent called by an agent is part of its run, unless it works for another tenant."""
        return not outer.gateway.closed and self._options.tenant in (None, outer.gateway.key.tenant)

    def _ended(self, ending: str, value: Any, items: list[Any]) -> None:
        self._finish(ending, list(items) if ending == RETURNED else value)

    def _returning(self, value: Any) -> Any:
        """Called inside the block. If `value` is work that has yet to be done, the run stays open until it is."""
        scope, self.outcome = CURRENT.get(None), value
        with contained("the run's outcome"):
            if scope and (inspect.iscoroutine(value) or stream_of(value)):
                return self._continuing(value, scope)
        return value

    def _continuing(self, value: Any, scope: Scope) -> Any:
        rest = Run(self._options, self._task)
        if inspect.iscoroutine(value):  # an async function behind a plain wrapper
            followed = rest._awaiting(value, scope)
        else:
            followed = with_stream_followed(value, scope, rest._ended)
        rest._finish, self._finish = self._finish, rest._finish
        return followed

    async def _awaiting(self, work: Awaitable[Any], scope: Scope) -> Any:
        try:
            with entered(scope):
                outcome = self._returning(await work)
        except BaseException as error:
            self._finish(ending_of(error), error)
            raise
        self._finish(RETURNED, outcome)
        return outcome

    def __enter__(self) -> Self:
        self._outer = context_scope()
        CURRENT.set(self._begin())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        CURRENT.set(self._outer)
        if error is None:  # an exception can be false, as one that holds an empty list of causes often is
            self._finish(RETURNED, self.outcome)
        else:
            self._finish(ending_of(error), error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.__exit__(kind, error, traceback)


def run(
    task: Any = None,
    *,
    name: str | None = None,
    release: "str | Release | None" = None,
    tenant: str | None = None,
    tier: int | None = None,
    subjects: Sequence[str] = (),
    session: str | None = None,
    labels: Mapping[str, object] | None = None,
) -> Run:
    """Record a block as one run.

    `subjects` names the people whose data it holds, so that it can be found and erased for them. Runs with the same
    `session` are the turns of one conversation. `labels` are for filters and SQL.
    """
    caller = sys._getframe(1).f_code
    return Run(
        RunOptions(
            name=str(name or caller.co_name),
            entry="block",
            file=caller.co_filename,
            release=release,
            tenant=tenant,
            tier=tier,
            subjects=subjects,
            session=session,
            labels=labels,
        ),
        task,
    )


def _value_of(option: Any, agents: inspect.Signature | None, args: Any, kwargs: Any) -> Any:
    """A function whose parameters have other names than the agent's gets the arguments by position."""
    if not callable(option):
        return option
    if kwargs and agents and (own := signature_of(option)):
        try:
            own.bind(*args, **kwargs)
        except TypeError:
            bound = agents.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
    return option(*args, **kwargs)


def _derived(option: Any, agents: inspect.Signature | None, args: Any, kwargs: Any) -> Any:
    try:
        return _value_of(option, agents, args, kwargs)
    except Exception as error:
        pass_on_interruption(error)
        log.warning("a session or labels function raised %s, so the run is recorded without", type(error).__name__)
        return None


@overload
def agent(function: F, /, **options: Any) -> F: ...
@overload
def agent(
    *,
    name: str | None = ...,
    release: "str | Release | None" = ...,
    tenant: str | Callable[..., str] | None = ...,
    tier: int | Callable[..., int] | None = ...,
    subjects: Sequence[str] | Callable[..., Sequence[str]] = ...,
    session: str | Callable[..., object] | None = ...,
    labels: Mapping[str, object] | Callable[..., Mapping[str, object]] | None = ...,
) -> Callable[[F], F]: ...
def agent(  # type: ignore[misc]
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    release: "str | Release | None" = None,
    tenant: str | Callable[..., str] | None = None,
    tier: int | Callable[..., int] | None = None,
    subjects: Sequence[str] | Callable[..., Sequence[str]] = (),
    session: str | Callable[..., object] | None = None,
    labels: Mapping[str, object] | Callable[..., Mapping[str, object]] | None = None,
) -> F | Callable[[F], F]:
    """Record each call as one run: the arguments are its task, and the result is its outcome.

    `tenant`, `tier`, `subjects`, `session` and `labels` are constants, or functions of the call's arguments.
    """
    if isinstance(tenant, str) and not is_name(tenant):
        raise InputError(f"tenant {tenant!r} must be 1 to 128 letters, digits and _.@-")
    if not (tier is None or callable(tier) or tier in (0, 1, 2, 3)):
        raise InputError(f"tier must be 0, 1, 2 or 3, not {tier!r}")

    def decorate(function: F) -> F:
        from backtrail.producers.recording.installation import prepare_early

        signature, file = signature_of(function), source_file(function)
        title, importable = str(name or name_of(function)), import_name(function)
        with contained("the definition of an agent"):
            prepare_early()

        def new_run(args: Any, kwargs: Any) -> Run:
            try:
                chosen: list[Any] = [_value_of(each, signature, args, kwargs) for each in (tenant, tier, subjects)]
            except Exception as error:  # a run under a guessed tenant, tier or subject would be worse than none
                pass_on_interruption(error)
                log.error("the tenant, tier or subjects function of %s raised %s", title, type(error).__name__)
                chosen = ["", None, ()]
            options = RunOptions(title, "function", file, release, *chosen)._replace(
                session=_derived(session, signature, args, kwargs),
                labels=_derived(labels, signature, args, kwargs),
                function=importable,
            )
            return Run(options, named_arguments(signature, args, kwargs))

        def plain(*args: Any, **kwargs: Any) -> Any:
            with new_run(args, kwargs) as started:
                return started._returning(function(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with new_run(args, kwargs) as started:
                value = await function(*args, **kwargs)
                return value if inspect.iscoroutine(value) else started._returning(value)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            steps, started = function(*args, **kwargs), new_run(args, kwargs)
            return (yield from step_through(steps, started._begin(), started._ended))

        def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            steps, started = function(*args, **kwargs), new_run(args, kwargs)
            return step_through_async(steps, started._begin(), started._ended)

        return cast(F, choose_wrapper(function, plain, coroutine, generator, async_generator))

    return decorate if function is None else decorate(function)


def current_run_id() -> str | None:
    """The id of the run that this code belongs to, for logs and tickets."""
    scope = current()
    return scope.gateway.key.run_id if scope else None


def label(**labels: object) -> None:
    """Add labels to the current run, or change them. Outside a run it does nothing."""
    if scope := current():
        scope.gateway.label(labels=labels)


def is_replaying() -> bool:
    """Whether this process is a replay. It is a last resort, for skipping what Backtrail can neither capture nor absorb."""
    return current_replay() is not None


def handoff() -> str:
    """A token with which one other process continues this run. The run is not sealed until that process has closed.

    Outside a run the token is empty, and `resume` does nothing with it.
    """
    if scope := current():
        with contained("a hand-off"):
            return scope.gateway.hand_off(scope)
    return ""


@contextmanager
def resume(token: str | None) -> Iterator[None]:
    """Record a block as part of the run that `token` came from. Use each token once."""
    from backtrail.producers.recording.installation import prepare
    from backtrail.producers.recording.lifecycle import resumed

    if token:
        with contained("a hand-off"):
            prepare()
    with resumed(token):
        yield
