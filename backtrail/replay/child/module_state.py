"""Tells what a run has changed in the user's modules and in its process, and so left changed for the next run there."""

import gc
import io
import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from enum import Enum
from functools import _lru_cache_wrapper
from itertools import count, islice
from types import CellType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, Final

from backtrail.common.ownership import users_modules

_MAX_DEPTH: Final = 16
_MAX_LIBRARY_DEPTH: Final = 2  # of one library's object within another, such as a client and its headers
_MAX_ITEMS: Final = 30  # of one container; its length counts too
_MAX_ATTRIBUTES: Final = 100
_MAX_NODES: Final = 2000  # of one variable
_NOT_ENTERED: Final = ("backtrail", "logging", "typing", "re", "pathlib", "weakref", "wrapt")  # they only keep caches
SCALARS: Final = (type(None), bool, int, float, str, bytes)
_ITEMS: Final = ""  # in place of a name, for what a container holds

State = dict[str, list[object]]
Members = list[tuple[str, Any]]


def _attributes(value: Any) -> Members:
    kind = type(value)
    found = list(object.__getattribute__(value, "__dict__").items()) if kind.__dictoffset__ else []
    for name, slot in (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items()):
        with suppress(AttributeError):  # it is not set
            found += [(name, slot.__get__(value))] if type(slot) is MemberDescriptorType else []
    return [(name, each) for name, each in found if not name.startswith("__") or type(each) is FunctionType]


def _native_state(value: Any) -> list[Any] | None:
    """Of the standard library's objects that keep it where no attribute shows it. None for any other."""
    kind = type(value)
    if issubclass(kind, _lru_cache_wrapper):
        return [value.cache_info().currsize]
    if kind is CellType:
        return gc.get_referents(value)
    if kind is GeneratorType:
        return [value.gi_frame and value.gi_frame.f_lasti, *gc.get_referents(value)]
    if kind is threading.local:
        return [vars(value)]
    if kind is count:
        return [repr(value)]
    if issubclass(kind, Enum):
        return [value._name_]
    if kind.__module__ == "_io":
        return [value.closed or (kind in (io.StringIO, io.BytesIO) and value.tell())]
    if (kind.__module__, kind.__name__) == ("sqlite3", "Connection"):
        return [_is_open(value)]
    if kind.__module__ in ("builtins", "itertools", "_csv") and hasattr(kind, "__next__"):
        return [value.__length_hint__()] if hasattr(kind, "__length_hint__") else gc.get_referents(value)
    return None


def _values_of(variable: ContextVar[Any]) -> Iterator[tuple[str, Any]]:
    """Its default is shared by every run that does not set it."""
    with suppress(LookupError):
        yield "default", Context().run(variable.get)
    yield _ITEMS, variable.get(None)


def _is_open(connection: Any) -> bool:
    with suppress(sys.modules["sqlite3"].Error):
        return connection.total_changes is not None
    return False


class _Walk:
    """None of the user's code is called."""

    def __init__(self, own_modules: set[str], *, enters_libraries: bool) -> None:
        self._own_modules, self._library_depth = own_modules, _MAX_LIBRARY_DEPTH if enters_libraries else 0

    def _members(self, value: Any, libraries: int) -> tuple[Members, int]:
        """Also how many libraries' objects lie on the way to them."""
        kind = type(value)
        if issubclass(kind, dict):
            items = [dict.__len__(value), *list(islice(dict.items(value), _MAX_ITEMS))]
        elif kind in (list, tuple, set, deque):
            items = [len(value), *list(islice(value, _MAX_ITEMS))]
        elif kind is FunctionType:
            is_own = value.__globals__.get("__name__") in self._own_modules
            own = [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())] if is_own else []
            items = [*own, vars(value) if is_own else vars(value).get("__wrapped__")]
        elif kind is ContextVar:
            return list(_values_of(value)), libraries
        elif (native := _native_state(value)) is not None:
            items = native
        elif (value if issubclass(kind, type) else kind).__module__ in self._own_modules:
            attributes = _attributes(value)
            return [(_ITEMS, len(attributes)), *attributes[:_MAX_ATTRIBUTES]], libraries
        elif libraries < self._library_depth and not self._is_passed_over(kind):
            return [each for each in _attributes(value) if "cache" not in each[0]][:_MAX_ATTRIBUTES], libraries + 1
        else:
            items = []
        return [(_ITEMS, each) for each in items], libraries

    @staticmethod
    def _is_passed_over(kind: type) -> bool:
        return issubclass(kind, type | ModuleType) or kind.__module__.partition(".")[0] in _NOT_ENTERED

    def parts(self, name: str, value: Any) -> Iterator[tuple[str, object]]:
        """Each with the path of attributes that leads to it."""
        pending, seen = deque([(name, value, 0, 0)]), dict[int, Any]()  # which keeps each id from being used again
        while pending:
            path, value, depth, libraries = pending.popleft()
            if type(value) in SCALARS:
                yield path, repr(value) if type(value) is float else value
                continue
            yield path, type(value)
            if id(value) in seen:
                continue
            seen[id(value)] = value
            members, libraries = self._members(value, libraries) if depth < _MAX_DEPTH else ([], libraries)
            depth += type(value) not in (tuple, CellType)  # a pair of a name and its value is no level of its own
            pending += ((f"{path}.{each}" if each else path, member, depth, libraries) for each, member in members)


def _of_the_process() -> State:
    found: State = {"os.environ": [os.environ.copy()]}
    with suppress(OSError):
        found["the current folder"] = [os.getcwd()]
    if decimal := sys.modules.get("decimal"):
        found["the context of decimal"] = [decimal.getcontext().prec, decimal.getcontext().rounding]
    if locale := sys.modules.get("_locale"):
        found["the locale"] = [locale.setlocale(locale.LC_ALL)]
    if socket := sys.modules.get("socket"):
        found["the default time limit of sockets"] = [socket.getdefaulttimeout()]
    return found


def module_state(*, in_depth: bool) -> State:
    """By MODULE.NAME and any attributes after it, something that differs once that has been changed.

    `in_depth` takes in the libraries' objects and the process, and is for a gate.
    """
    modules, state = users_modules(), defaultdict[str, list[object]](list)
    walk = _Walk({module.__name__ for module in modules}, enters_libraries=in_depth)
    for module in modules:
        for name, value in (each for each in list(vars(module).items()) if not each[0].startswith("__")):
            # A thread is changing it, or it is not what it seems.
            with suppress(RuntimeError, AttributeError, TypeError, ValueError):
                for path, part in list(islice(walk.parts(f"{module.__name__}.{name}", value), _MAX_NODES)):
                    state[path].append(part)
    return {**state, **(_of_the_process() if in_depth else {})}


def changed_since(earlier: State, *, in_depth: bool) -> list[str]:
    """A new attribute counts only on the user's own object, since a library makes many on first use."""
    now = module_state(in_depth=in_depth)
    return sorted(name for name, parts in earlier.items() if now.get(name, parts) != parts)
