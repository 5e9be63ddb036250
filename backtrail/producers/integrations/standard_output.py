"""Records what a whole program prints outside its tools, so that a replay can tell if it prints something else.

On a terminal it is left alone: spinners and redrawn frames there go by the clock, and differ on every run.
"""

import io
import sys
from functools import partial
from typing import Any, Final

from backtrail.producers.hooking.guard import Hook, contained
from backtrail.producers.hooking.patching import Function
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross, outermost_scope
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.producers.port.scope import process

_NAME: Final = "standard output"
_MAX_CHARS: Final = 200_000
_pieces: list[str] = []


def _note(scope: Scope) -> None:
    """An output that is too long is left out whole, since a cut could leave a secret that redaction does not know."""
    with contained("what the program printed", scope.gateway):
        text = "".join(_pieces) if scope.gateway.memo.counts[_NAME] <= _MAX_CHARS else None
        recorded = cross(scope, ToolCall(_NAME, {}, role="file", incidental=True), lambda: text, lambda: None)
        if scope.gateway.replay and text is not None and isinstance(recorded, str):
            scope.gateway.replay.compare_printing(recorded, text)


def _watch(scope: Scope) -> None:
    scope.gateway.memo.at_end[_NAME] = partial(_note, scope)


def _write(write: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = write(*args, **kwargs)
    if scope := outermost_scope():
        scope.gateway.memo.counts[_NAME] += written
        if written and scope.gateway.memo.counts[_NAME] <= _MAX_CHARS:
            _pieces.append(args[0])
    return written


_WRITING: Final = Hook("the standard output", _write)


def _patch(_: Any) -> None:
    stream = sys.__stdout__
    if process.is_the_agent and type(stream) is io.TextIOWrapper and not stream.isatty():
        real = stream.write
        vars(stream)["write"] = lambda *args, **kwargs: _WRITING.run(real, args, kwargs)
        process.as_the_program_begins.append(_watch)


INTEGRATION: Final = Integration(name="standard_output", versions="the standard library", patches={"os": _patch})
