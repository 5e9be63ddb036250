"""What a tool changes in the program's own state: its object, its arguments, its closure and its module's variables.

A replay does not run the tool, so those changes are recorded with its result and made again. Only small, plain state is
followed. A tool that was declared is its author's to keep free of such changes, so this is for tools that were found.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import is_users_class
from backtrail.producers.hooking.guard import contained
from backtrail.producers.port.boundary import through_async
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.producers.redaction.secret_names import is_secret_name
from backtrail.producers.values.encoding import Encoded, encode_value

_MAX_NODES: Final = 2000  # of one variable
_CONTAINERS: Final = (list, dict, set, deque, defaultdict, Counter)
_UNSET: Final = object()


class _Variable(NamedTuple):
    value: Any
    assign: Callable[[Any], None] | None  # None if it can be changed only in place


def _variables(function: Any, arguments: Mapping[str, Any]) -> dict[str, _Variable]:
    code, names = function.__code__, function.__globals__
    found = {f"argument {name}": _Variable(value, None) for name, value in arguments.items()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            found[f"closure {name}"] = _Variable(cell.cell_contents, partial(setattr, cell, "cell_contents"))
    for name in code.co_names:
        if name in names and not callable(names[name]) and not isinstance(names[name], ModuleType):
            found[f"global {name}"] = _Variable(names[name], partial(names.__setitem__, name))
    for path, (value, _) in list(found.items()):
        if hasattr(type(value), "__dict__") and is_users_class(type(value)) and hasattr(value, "__dict__"):
            del found[path]
            for name in {*vars(value), *code.co_names}:
                found[f"{path}.{name}"] = _Variable(
                    vars(value).get(name, _UNSET), partial(vars(value).__setitem__, name)
                )
    return {
        path: variable
        for path, variable in found.items()
        if (variable.assign or type(variable.value) in _CONTAINERS) and not is_secret_name(re.split("[ .]", path)[-1])
    }


def snapshot_state(function: Any, arguments: Mapping[str, Any]) -> dict[str, Encoded]:
    values = ((path, v.value) for path, v in _variables(function, arguments).items() if v.value is not _UNSET)
    return {path: encode_value(value, max_nodes=_MAX_NODES) for path, value in values}


def changes_since(before: Mapping[str, Encoded], function: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    after = snapshot_state(function, arguments)
    changed = [path for path, encoded in after.items() if not encoded.lossy and encoded != before.get(path)]
    return {path: _variables(function, arguments)[path].value for path in changed}


def apply_changes(changes: Mapping[str, Any], function: Any, arguments: Mapping[str, Any]) -> None:
    """A container is changed in place, since other code may hold it too."""
    variables = _variables(function, arguments) if changes else {}
    for path in changes.keys() & variables.keys():
        (old, assign), new = variables[path], changes[path]
        if type(old) is type(new) and type(old) in _CONTAINERS:
            old.clear()
            (old.extend if isinstance(old, list | deque) else old.update)(new)
        elif assign:
            assign(new)


@contextmanager
def watching_state(ticket: Live, name: str, function: Any, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Gives the ticket what the tool changes within the block."""
    before = None
    with contained(f"what {name} changes"):
        before = snapshot_state(function, arguments)
    try:
        yield
    finally:
        with contained(f"what {name} changes"):
            ticket.changes = None if before is None else changes_since(before, function, arguments)


def _names_nothing() -> None:
    """Stands for a framework's tool, of whose state only the context is followed."""


async def through_with_context(scope: Scope, call: ToolCall, start: Callable[[], Awaitable[Any]]) -> Any:
    """Call a framework's tool. What it changes in the context that the framework gives it is replayed too."""
    reachable = {"context": call.context}

    async def run(ticket: Live) -> Any:
        with watching_state(ticket, call.name, _names_nothing, reachable):
            return await start()

    crossed = await through_async(scope, call, run)
    with contained(f"what {call.name} changes"):
        apply_changes(crossed.changes, _names_nothing, reachable)
    return crossed.value
