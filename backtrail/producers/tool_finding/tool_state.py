"""What a tool changes in the program's own state: its object, its arguments, its closure and its module's variables.

A replay does not run the tool, so those changes are recorded with its result and made again. Only small, plain state is
followed. A tool that was declared is its author's to keep free of such changes, so this is for tools that were found.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import is_users_class
from backtrail.producers.hooking.guard import contained
from backtrail.producers.hooking.interception import unwrapped
from backtrail.producers.port.boundary import through_async
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.producers.port.scope import process
from backtrail.producers.redaction.secret_names import is_secret_name
from backtrail.producers.values.encoding import Encoded, encode_value

_MAX_NODES: Final = 2000  # of one variable
_MAX_VARIABLES: Final = 500
_MAX_DEPTH: Final = 3  # of objects within objects
_CONTAINERS: Final = (list, dict, set, deque, defaultdict, Counter)
_UNSET: Final = object()


class _Variable(NamedTuple):
    value: Any
    assign: Callable[[Any], None] | None  # None if it can be changed only in place
    is_entered: bool = False  # its attributes are variables too


def _is_followed(cls: type, function: Any) -> bool:
    """The user's own classes are. Where the whole process is the agent, so are those of the tool's own package."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return is_users_class(cls) or (process.is_the_agent and cls.__module__.partition(".")[0] == package)


def _attributes_of(value: Any) -> dict[str, Any] | None:
    """Without running any of the object's own code."""
    with suppress(AttributeError):
        fields = object.__getattribute__(value, "__dict__")
        return fields if type(fields) is dict and not issubclass(type(value), (Enum, *_CONTAINERS)) else None
    return None


def _roots(function: Any, arguments: Mapping[str, Any]) -> Iterator[tuple[str, _Variable]]:
    code, names = function.__code__, function.__globals__
    yield from ((f"argument {name}", _Variable(value, None)) for name, value in arguments.items())
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            yield f"closure {name}", _Variable(cell.cell_contents, partial(setattr, cell, "cell_contents"))
    for name in code.co_names:
        if name in names and not callable(names[name]) and not isinstance(names[name], ModuleType):
            yield f"global {name}", _Variable(names[name], partial(names.__setitem__, name))


def _variables(function: Any, arguments: Mapping[str, Any]) -> dict[str, _Variable]:
    """By the path that leads to each. An object that is followed stands for its attributes."""
    found: dict[str, _Variable] = {}
    pending, entered_objects = list(_roots(function, arguments)), set[int]()
    for path, variable in islice(pending, _MAX_VARIABLES):  # the list grows
        value, depth = variable.value, path.count(".")
        if is_secret_name(re.split("[ .]", path)[-1]):
            continue
        fields = _attributes_of(value) if depth < _MAX_DEPTH and _is_followed(type(value), function) else None
        # An inner object is a variable too, so that putting another in its place is replayed.
        if (variable.assign or type(value) in _CONTAINERS) and (depth or fields is None):
            found[path] = variable._replace(is_entered=fields is not None)
        if fields is not None and id(value) not in entered_objects:
            entered_objects.add(id(value))
            for name in sorted({*fields, *(() if depth else function.__code__.co_names)}, key=str):
                pending.append(
                    (f"{path}.{name}", _Variable(fields.get(name, _UNSET), partial(fields.__setitem__, name)))
                )
    return found


class _Seen(NamedTuple):
    value: Any
    encoded: Encoded | None  # None for an object whose attributes are seen one by one


def snapshot_state(function: Any, arguments: Mapping[str, Any]) -> dict[str, _Seen]:
    return {
        path: _Seen(each.value, None if each.is_entered else encode_value(each.value, max_nodes=_MAX_NODES))
        for path, each in _variables(function, arguments).items()
        if each.value is not _UNSET
    }


def changes_since(before: Mapping[str, _Seen], function: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for path, (value, encoded) in snapshot_state(function, arguments).items():
        old = before.get(path, _Seen(_UNSET, None))
        has_changed = encoded != old.encoded if encoded else value is not old.value
        if not has_changed or any(path.startswith(f"{replaced}.") for replaced in changes):
            continue
        if not (encoded or encode_value(value, max_nodes=_MAX_NODES)).lossy:
            changes[path] = value
    return changes


def apply_changes(changes: Mapping[str, Any], function: Any, arguments: Mapping[str, Any]) -> None:
    """A container is changed in place, since other code may hold it too."""
    variables = _variables(function, arguments) if changes else {}
    for path in changes.keys() & variables.keys():
        (old, assign, _), new = variables[path], changes[path]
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
    """Call a framework's tool. What it changes in the context that the framework gives it is replayed too.

    So is what it changes in its object, closure and module, in a whole program. In a service other runs share those.
    """
    own = unwrapped(getattr(call.function, "__func__", call.function)) if process.is_the_agent else None
    function, reachable = own if type(own) is FunctionType else _names_nothing, {"context": call.context}
    if function is own and type(call.function) is MethodType:
        reachable["self"] = call.function.__self__

    async def run(ticket: Live) -> Any:
        with watching_state(ticket, call.name, function, reachable):
            return await start()

    crossed = await through_async(scope, call, run)
    with contained(f"what {call.name} changes"):
        apply_changes(crossed.changes, function, reachable)
    return crossed.value
