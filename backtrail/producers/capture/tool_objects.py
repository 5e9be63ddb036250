"""The user's code that a tool is handed: the classes of the objects that it uses, and the functions that those hold.

A tool's source does not name these, so they are found from the objects themselves.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType, MethodType
from typing import Any, Final

from backtrail.common.ownership import is_users_class
from backtrail.producers.hooking.interception import unwrapped
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.release.helpers import Reach, reach_of, reach_of_members

HANDED_CODE: Final = "code of "  # begins the name of such a circumstance
_MAX_OBJECTS: Final = 200
_MAX_ITEMS: Final = 50  # of one container
_PLAIN: Final = (str, bytes, int, float, bool, type(None))


def _roots(call: ToolCall, reach: Reach) -> Iterator[tuple[str, Any]]:
    yield "self", call.holder
    yield "its context", call.context
    yield from call.arguments.items()
    if type(function := unwrapped(getattr(call.function, "__func__", call.function))) is FunctionType:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=False):
            with suppress(ValueError):  # the cell is empty
                yield name, cell.cell_contents
    for module, name in sorted(reach.named):
        if type(value := vars(sys.modules[module]).get(name)) is not FunctionType:  # the tool's own hash covers those
            yield name, value


def _fields_of(value: Any) -> dict[str, Any]:
    """Without running any of the object's own code. pydantic keeps private attributes apart."""
    fields: dict[str, Any] = {}
    for place in ("__dict__", "__pydantic_private__"):
        with suppress(AttributeError):
            fields |= object.__getattribute__(value, place) or {}
    return fields


def code_handed_to(call: ToolCall, reach: Reach) -> dict[str, str]:
    """A hash for each object, by the way in which the tool reaches it. Only members that the code names count."""
    hashes, seen = {}, set[int]()
    pending = [(name, value, reach.attributes) for name, value in _roots(call, reach)]
    for name, value, attributes in islice(pending, _MAX_OBJECTS):  # the list grows
        kind, found, inner = type(value), None, dict[str, Any]()
        if kind in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if kind in (dict, list, tuple) and len(value) <= _MAX_ITEMS:
            items = list(value.items() if kind is dict else enumerate(value))
            inner = {f"{name}[{key!r}]": item for key, item in items if type(key) in _PLAIN}
        elif kind in (FunctionType, MethodType):
            found = reach_of(value)
        elif is_users_class(kind) and (found := reach_of_members(kind.__module__, kind.__name__, attributes)):
            # An inherited method may call one that this class overrides.
            found = reach_of_members(kind.__module__, kind.__name__, attributes | found.attributes) or found
            attributes |= found.attributes
            inner = {f"{name}.{field}": item for field, item in _fields_of(value).items() if field in attributes}
        if found:
            hashes[HANDED_CODE + name] = found.version
        pending += [(path, item, attributes) for path, item in inner.items() if type(item) not in _PLAIN]
    return hashes
