"""Records the programs that a run starts. A replay starts none.

A program that is run to its end is one call. One that the agent talks to, over pipes or on a terminal, is one call too,
which opens a channel. What it writes to the agent's own terminal is not recorded.
"""

import os
import termios
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any, Final

from backtrail.producers.capture.commands import described
from backtrail.producers.capture.program_output import note_unrecorded_output, output_into_files
from backtrail.producers.capture.transcript import Transcript
from backtrail.producers.hooking.guard import contained
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function, replace, replace_builtin
from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.integrations import _program_calls, _program_lives, _program_streams
from backtrail.producers.integrations._program_calls import not_found
from backtrail.producers.integrations._program_models import with_models_relayed
from backtrail.producers.port.boundary import Crossed, open_call, through
from backtrail.producers.port.channel import Channel
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.producers.port.origins import Party, callers, party_of
from backtrail.producers.port.scope import CURRENT, current, current_replay, entered, make_default, process
from backtrail.schemas.bodies import RETURNED

_TERMINAL: Final = "terminal"
# The places of these among the arguments of `Popen._execute_child`.
_COMMAND, _PASSED, _VARIABLES, _ENDS = 0, 4, 6, slice(10, 16)

_asked: ContextVar[tuple[tuple[Any, ...], Mapping[str, Any]] | None] = ContextVar("backtrail.popen", default=None)
_inside: ContextVar[Scope | None] = ContextVar("backtrail.program", default=None)  # the call that is starting one


def _make_process(subprocess: Any, fields: Fields) -> Any:
    return subprocess.CompletedProcess(*(fields[name] for name in ("args", "returncode", "stdout", "stderr")))


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _start(scope: Scope, call: ToolCall, real: Callable[[], Any]) -> tuple[Crossed, Live | None]:
    """The ticket is None if a replay answered, and nothing was started."""
    tickets = []

    def run(ticket: Live) -> Any:
        if ticket.is_unanswered and call.incidental:
            not_found(call)
        tickets.append(ticket)
        with entered(None), _holding(_inside, ticket.inner if call.effect and not scope.gateway.replay else None):
            return real()

    return through(scope, call, run), next(iter(tickets), None)


def _run_to_its_end(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (found := described(args, kwargs)) is None:
        return real(*args, **kwargs)
    with output_into_files(*found, kwargs):
        return _start(*found, partial(real, *args, **kwargs))[0].value


def _channel(scope: Scope, call: ToolCall, started: Crossed, ticket: Live | None) -> Channel | None:
    """None for a program that a tool starts, since the tool's own result is all that a replay needs."""
    replay = scope.gateway.replay
    if scope.parent or (ticket and (replay or not ticket.inner)):
        return None
    if replay:
        return replay.play(started.event)
    return Transcript(ticket.inner, changes_nothing=not call.effect) if ticket and ticket.inner else None


def _without_echo(terminal: int) -> None:
    """The recording holds what the terminal showed, with its echo and its line endings."""
    modes = termios.tcgetattr(terminal)
    modes[1], modes[3] = modes[1] & ~termios.OPOST, modes[3] & ~termios.ECHO
    termios.tcsetattr(terminal, termios.TCSANOW, modes)


def _constructing(start: Function) -> Function:
    def captured(self: Any, *args: Any, **kwargs: Any) -> None:
        with _holding(_asked, (args, kwargs)):
            start(self, *args, **kwargs)

    return captured


def _executing(execute: Function) -> Function:
    """Here `Popen` has made its pipes, and is about to start the program."""

    def really(self: Any, args: tuple[Any, ...]) -> dict[str, Any]:
        if inside := _inside.get():
            with contained("a program's model calls"):
                is_a_driver = -1 not in args[_ENDS][1:3]
                variables = with_models_relayed(inside, args[_COMMAND], args[_VARIABLES], is_a_driver=is_a_driver)
                args = (*args[:_VARIABLES], variables, *args[_VARIABLES + 1 :])
        execute(self, *args)
        return {"pid": self.pid}

    def captured(self: Any, *args: Any) -> None:
        asked = _asked.get()
        if asked is None or (found := described(*asked)) is None:
            really(self, args)
            return
        scope, call = found
        given = dict(zip(("stdin", "stdout", "stderr"), (args[_ENDS][at] for at in (0, 3, 5)), strict=True))
        given |= {f"passed {number}": descriptor for number, descriptor in enumerate(args[_PASSED], 1)}
        streams: dict[Any, tuple[str, int]] = {}
        for name, descriptor in given.items():
            if near_end := _program_streams.near_end_of(descriptor):
                streams.setdefault(near_end, (_TERMINAL if os.isatty(descriptor) else name, descriptor))
        note_unrecorded_output(scope, call, asked[1])
        started, ticket = _start(scope, call, partial(really, self, args))
        if channel := _channel(scope, call, started, ticket):
            _program_lives.follow(started.value["pid"], channel)
            for near_end, (name, descriptor) in streams.items():
                _program_streams.tap(near_end, channel, name, is_played=ticket is None)
                if ticket is None:
                    _attach(channel, name, os.dup(descriptor))
        if ticket is None:
            self.pid = started.value["pid"]
            self._close_pipe_fds(*args[_ENDS])

    return captured


def _attach(channel: Any, stream: str, far_end: int) -> None:
    if stream == _TERMINAL:
        _without_echo(far_end)
    channel.attach(stream, far_end)


def _command_of_the_caller() -> list[str]:
    """The parent of a terminal's fork is never told what it will run, but `pty` and its kin all call that `argv`."""
    outside = (frame for frame in callers() if party_of(frame) is not Party.BACKTRAIL)
    candidates = (frame.f_locals.get("argv") for frame in islice(outside, 3))
    return next((list(argv) for argv in candidates if type(argv) in (list, tuple) and argv), [])


def _forking_a_terminal(fork: Function) -> Function:
    def captured() -> Any:
        command = _command_of_the_caller() if current() else []
        if (found := described([command or [_TERMINAL]], {"stdout": 1})) is None:
            return fork()
        scope, call = found
        _program_streams.ask_for_a_terminal()
        if (replay := current_replay()) and not command:
            replay.assume("what the program on a terminal was told to run was not compared", degrades=True)
        return _fork_a_terminal(scope, call, fork)

    return captured


def _fork_a_terminal(scope: Scope, call: ToolCall, fork: Function) -> tuple[int, int]:
    ticket = open_call(scope, call)
    if isinstance(ticket, Live):
        try:
            with entered(None):
                pid, terminal = fork()
        except BaseException as error:
            ticket.fail(error)
            raise
        if pid == 0:  # this process is now the program, and no part of the run
            CURRENT.set(None)
            if not scope.gateway.replay:
                make_default(None)
            return pid, terminal
        ticket.end(RETURNED, {"pid": pid})
        channel = _channel(scope, call, Crossed(None, ticket.event), ticket)
    else:
        ticket.wait()
        pid, channel = ticket.result()["pid"], _channel(scope, call, Crossed(None, ticket.event), None)
        terminal, far_end = os.openpty()
        _attach(channel, _TERMINAL, far_end)
    if channel:
        _program_lives.follow(pid, channel)
        _program_streams.tap_terminal(terminal, channel, _TERMINAL, is_played=not isinstance(ticket, Live))
    return pid, terminal


def _patch_subprocess(module: Any) -> None:
    intercept(module.run, _run_to_its_end)
    intercept(module.call, _run_to_its_end)
    replace_builtin(os, "system", lambda real: lambda command: _run_to_its_end(real, (command,), {}))
    if process.replays_an_older_run:
        _program_calls.patch_popen(module.Popen)
        return
    replace(module.Popen, "__init__")(_constructing)
    replace(module.Popen, "_execute_child")(_executing)
    _program_lives.patch_polling(module.Popen)


def _patch_os(module: Any) -> None:
    if not process.replays_an_older_run:
        _program_streams.patch_descriptors(module)
        _program_lives.patch_processes(module)
        replace_builtin(os, "forkpty", _forking_a_terminal)


INTEGRATION: Final = Integration(
    name="programs",
    versions="the standard library",
    patches={
        "os": _patch_os,
        "socket": _program_streams.patch_socket_pairs,
        "subprocess": _patch_subprocess,
        "asyncio.subprocess": _program_calls.patch_asyncio,
    },
    forms={"subprocess:CompletedProcess": Form(vars, _make_process)},
)
