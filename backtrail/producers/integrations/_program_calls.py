"""Captures a program that the agent talks to as one call to start it, and one for each read, write, wait and signal.

Backtrail 2.0.0 recorded every program so, and its runs must replay so. Today only uvloop's programs are, since it
reads their pipes in native code.
"""

import errno
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final, NoReturn

from backtrail.producers.capture.commands import described as described_start
from backtrail.producers.capture.pipes import PIPES, Pipe, program_operation, with_real_pipes
from backtrail.producers.capture.program_output import note_unrecorded_output
from backtrail.producers.hooking.guard import hooks_caller, raise_to_agent
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.port.boundary import cross, cross_async, outermost_scope
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.producers.port.origins import module_of
from backtrail.producers.port.scope import current_replay, entered, outside_run, process

_NAME: Final = "_backtrail_program"  # the attribute that marks a process whose start was recorded


def not_found(call: ToolCall) -> NoReturn:
    raise_to_agent(FileNotFoundError(errno.ENOENT, "a replay starts no program", call.name))


def _cross(scope: Scope, call: ToolCall, real: Callable[[], Any]) -> Any:
    return cross(scope, call, real, partial(not_found, call) if call.incidental else None)


def _started(child: Any) -> dict[str, Any]:
    return {"pid": child.pid, "pipes": [name for name in PIPES if getattr(child, name) is not None]}


def _watch(child: Any, program: str, started: Mapping[str, Any], *, is_async: bool) -> None:
    vars(child).update({_NAME: program, "pid": started["pid"]})
    for name in PIPES:
        real = vars(child).get(name)
        vars(child)[name] = Pipe(real, program, name, is_async=is_async) if name in started["pipes"] else None


def _patch_start(start: Function) -> Function:
    def captured(self: Any, *args: Any, **kwargs: Any) -> None:
        # An event loop reads the pipes by their descriptors. The audit hook reports such a start as not captured.
        is_for_a_loop = module_of(hooks_caller()).startswith(("asyncio", "trio"))
        described = None if is_for_a_loop else described_start(args, kwargs)
        if described is None:
            start(self, *args, **kwargs)
            return

        def real() -> dict[str, Any]:
            outside_run(start, self, *args, **kwargs)
            return _started(self)

        scope, call = described
        note_unrecorded_output(scope, call, kwargs)
        started = _cross(scope, call, real)
        if "args" not in vars(self):
            vars(self).update(args=args[0] if args else kwargs["args"], returncode=None, _sigint_wait_secs=0)
        if not (scope.parent or (current_replay() and self._child_created)):
            _watch(self, call.name, started, is_async=False)

    return captured


def _patch_method(what: str, method: Function) -> Function:
    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        program, scope = vars(self).get(_NAME), outermost_scope()
        if program and current_replay() and (scope is None or (self.returncode is not None and what != "communicate")):
            return self.returncode if what in ("wait", "poll") else None
        if not program or scope is None or (self.returncode is not None and what != "communicate"):
            return method(self, *args, **kwargs)

        def real() -> dict[str, Any]:
            with with_real_pipes(self):
                return {"result": method(self, *args, **kwargs), "status": self.returncode}

        answer = cross(scope, program_operation(program, what, args, kwargs), real)
        self.returncode = answer["status"]
        return answer["result"]

    return captured


class _NoTransport:
    """Stands behind an asyncio process in a replay."""

    status: int | None = None

    def get_returncode(self) -> int | None:
        return self.status

    def close(self, *_: Any) -> None:
        """No program is running."""

    send_signal = terminate = kill = close


def _start_async(module: Any, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    library = sys.modules["asyncio"]
    if not process.replays_an_older_run and isinstance(library._get_running_loop(), library.BaseEventLoop):
        return real(*args, **kwargs)
    described = described_start([args[0] if real.__name__.endswith("shell") else args], kwargs)

    async def start(scope: Scope, call: ToolCall) -> Any:
        children = []
        note_unrecorded_output(scope, call, kwargs)

        async def really() -> dict[str, Any]:
            with entered(None):
                children.append(await real(*args, **kwargs))
            return _started(children[0])

        started = await cross_async(scope, call, really, partial(not_found, call) if call.incidental else None)
        if children and (scope.parent or current_replay()):
            return children[0]
        child = children[0] if children else object.__new__(module.Process)
        vars(child).setdefault("_transport", _NoTransport())
        _watch(child, call.name, started, is_async=True)
        return child

    return start(*described) if described else real(*args, **kwargs)


def _patch_async_method(what: str, method: Function) -> Function:
    async def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        program, scope = vars(self).get(_NAME), outermost_scope()
        if not program or scope is None:
            return await method(self, *args, **kwargs)

        async def real() -> dict[str, Any]:
            return {"result": await method(self, *args, **kwargs), "status": self.returncode}

        answer = await cross_async(scope, program_operation(program, what, args, kwargs), real)
        if isinstance(self._transport, _NoTransport):
            self._transport.status = answer["status"]
        return answer["result"]

    return captured


def patch_popen(popen: Any) -> None:
    replace(popen, "__init__")(_patch_start)
    for name in ("communicate", "wait", "poll", "send_signal"):
        replace(popen, name)(partial(_patch_method, name))


def patch_asyncio(module: Any) -> None:
    for function in (module.create_subprocess_exec, module.create_subprocess_shell):
        intercept(function, partial(_start_async, module))
    for name in ("communicate", "wait"):
        replace(module.Process, name)(partial(_patch_async_method, name))
