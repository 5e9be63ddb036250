"""Finds the user's code that a tool can get at through objects: handlers in a registry, a template's filters, a client's hooks.

The objects are followed as the collector follows them, so a container of any kind is entered, and none of their code runs.
"""

import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Final

from cachetools import TTLCache

from backtrail.common.ownership import is_users, is_users_class
from backtrail.producers.release.helpers import Reach, is_an_agent, reach_of, reach_of_members

_MAX_OBJECTS: Final = 3000
_MAX_DEPTH: Final = 8
_MAX_ITEMS: Final = 500  # a larger container is data
_LEAVES: Final = (str, bytes, int, float, type(None), ModuleType, CodeType, FrameType)
# These lead to everything in the process, and to nothing that a tool calls.
_NOT_ENTERED: Final = frozenset(("backtrail", "logging", "asyncio", "_asyncio", "threading", "concurrent", "uvloop"))
_found: TTLCache[Reach, dict[str, str]] = TTLCache(1024, 60)
_mutex: Final = threading.RLock()


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:  # a decorator's wrapper holds what it wraps in its closure
        return [*(value.__closure__ or ()), *(value.__defaults__ or ())]
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    is_data = any(issubclass(kind, base) and base.__len__(value) > _MAX_ITEMS for base in (dict, list, tuple, set))
    is_entered = not is_data and str(kind.__module__).partition(".")[0] not in _NOT_ENTERED
    return gc.get_referents(value) if is_entered and not issubclass(kind, type) else []


def _objects_from(roots: Iterable[Any]) -> Iterator[Any]:
    pending, seen = [(root, 0) for root in roots], set[int]()
    for value, depth in islice(pending, _MAX_OBJECTS):  # the list grows
        if id(value) not in seen and not (type(value) is FunctionType and is_an_agent(value)):
            seen.add(id(value))
            yield value
            held = _held_by(value) if depth < _MAX_DEPTH else ()
            pending += [(each, depth + 1) for each in held if not issubclass(type(each), _LEAVES)]


def _roots(reach: Reach) -> Iterator[Any]:
    """The modules' variables that the tool's code names, and the containers that it names on their classes."""
    variables: list[Any] = [vars(sys.modules[module]).get(name) for module, name in sorted(reach.named)]
    for value in variables:
        if not issubclass(type(value), (FunctionType, type)):
            yield value
        elif issubclass(type(value), type):
            owners = filter(is_users_class, (*value.__mro__, type(value)))
            members = (vars(owner).get(name) for owner in owners for name in sorted(reach.attributes))
            yield from (each for each in members if issubclass(type(each), dict | list | set | tuple))


def _hashes(reach: Reach) -> Iterator[tuple[str, str]]:
    for value in _objects_from(_roots(reach)):
        if type(value) is FunctionType and is_users(file := value.__code__.co_filename):
            found = reach_of(value)
        elif issubclass(type(value), type) and is_users_class(value):
            found = reach_of_members(value.__module__, value.__name__, reach.attributes)
            file = inspect.getfile(value) if found else ""
        else:
            continue
        if found:
            yield f"{file.rpartition('/')[2]}:{value.__qualname__}", found.version


def code_within(reach: Reach) -> dict[str, str]:
    """Hashes, by each function's or class's file and name, from the modules' variables that the tool's code names."""
    with _mutex:
        if (hashes := _found.get(reach)) is None:
            hashes = _found[reach] = {}
            for name, version in sorted(set(_hashes(reach))):
                hashes[name] = hashes.get(name, "") + version  # lambdas share a name
        return hashes
