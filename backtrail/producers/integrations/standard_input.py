"""Records what a whole program reads from its standard input, and whether that was a terminal."""

import io
import os
import sys
from functools import partial
from itertools import count
from typing import Any, Final

from backtrail.producers.hooking.guard import Hook
from backtrail.producers.hooking.patching import Function, replace_builtin
from backtrail.producers.integration import Integration
from backtrail.producers.integrations._program_streams import ask_for_a_terminal
from backtrail.producers.port.boundary import cross, outermost_scope
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current_replay, outside_run, process
from backtrail.schemas.bodies import STANDARD_INPUT

_reads = count(1)


def _cross(arguments: dict[str, Any], real: Function) -> Any:
    """If a replay has no answer, it reads the operator's own."""
    if (scope := outermost_scope()) is None:
        return real()
    unanswered = []
    call = ToolCall(STANDARD_INPUT, arguments, role="file", incidental=True)
    answer = cross(scope, call, partial(outside_run, real), lambda: unanswered.append(True))
    if scope.gateway.replay and answer and not unanswered and "read" in arguments:
        scope.gateway.replay.assume("the standard input was served as it was")
    return real() if unanswered else answer


def _read(real: Function, args: tuple[Any, ...], _: object) -> Any:
    if real.__name__ == "isatty":
        return _cross({"is": "a terminal"}, real)
    number = next(_reads) if outermost_scope() else 0
    if number and (replay := current_replay()):
        replay.took_input(number)
    elif number == 1 and _cross({"is": "a terminal"}, partial(os.isatty, 0)):
        ask_for_a_terminal()
    if real.__name__ != "readinto":
        return _cross({"read": number}, partial(real, *args))
    buffer = memoryview(args[-1]).cast("B")
    data = _cross({"read": number}, lambda: None if (size := real(*args)) is None else bytes(buffer[:size]))
    if data is not None:
        # Redaction may have made it longer. What does not fit is lost, and the replay then diverges.
        buffer[: len(data := data[: len(buffer)])] = data
    return None if data is None else len(data)


_READING: Final = Hook("the standard input", _read)


def _by_descriptor(real: Function) -> Function:
    return lambda *args: _read(real, args, {}) if args[:1] == (0,) else real(*args)


def _patch(_: Any) -> None:
    raw = getattr(getattr(sys.__stdin__, "buffer", None), "raw", None)
    if process.is_the_agent and type(raw) is io.FileIO:
        for name in ("read", "readall", "readinto", "isatty"):
            vars(raw)[name] = partial(lambda real, *args: _READING.run(real, args, {}), getattr(raw, name))
        replace_builtin(os, "read", _by_descriptor)


INTEGRATION: Final = Integration(name="standard_input", versions="the standard library", patches={"os": _patch})
