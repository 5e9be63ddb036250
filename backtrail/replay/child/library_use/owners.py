"""Says which library a function, a class or an object belongs to, without running any of its code."""

import dataclasses
import sys
from contextlib import suppress
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple

from backtrail.producers.port.origins import is_users_globals
from backtrail.remembering import remembered
from backtrail.replay.child.library_use.known import BUT_NOT, COMPARED, PUBLIC_NAMES, RUN_FOR_REAL

_METHODS: Final = (MethodType, BuiltinFunctionType)


class Callee(NamedTuple):
    library: str
    name: str
    receiver: Any = None


def attributes_of(value: Any) -> dict[str, Any]:
    with suppress(AttributeError, TypeError):
        if type(found := object.__getattribute__(value, "__dict__")) is dict:
            return found
    return {}


@remembered(8192)
def _is_the_users(module: str) -> bool:
    """A module that was loaded by its path may be listed nowhere."""
    top = module.partition(".")[0]
    if module in sys.modules:
        return is_users_globals(attributes_of(sys.modules[module]))
    return not (top in sys.modules or top in sys.stdlib_module_names)


@remembered(8192)
def library_of_a_module(module: str) -> str:
    """Empty for the user's own, and for one that a replay really runs."""
    if _is_the_users(module):
        return ""
    top, *rest = module.lstrip("_").split(".")
    parts = [*PUBLIC_NAMES.get(top, top).split("."), *rest]
    for package in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
        if package in RUN_FOR_REAL:
            return ""
        if package in COMPARED or package in BUT_NOT:
            return package
    return parts[0]


def _module_of(cls: type) -> str:
    return name if isinstance(name := cls.__module__, str) else "builtins"


@remembered(8192)
def library_of_a_class(cls: type) -> str:
    """One of the user's belongs to the library from which it inherits."""
    theirs = (
        name for name in map(_module_of, cls.__mro__) if not (_is_the_users(name) or name.startswith("backtrail."))
    )
    return library_of_a_module(next(theirs))


@remembered(8192)
def is_data(cls: type) -> bool:
    """Whether its attributes are only read as they were set."""
    is_a_record = dataclasses.is_dataclass(cls) or any(_module_of(base) == "pydantic.main" for base in cls.__mro__)
    return is_a_record or issubclass(cls, tuple | Enum) or _is_the_users(_module_of(cls))


def is_the_users(value: Any) -> bool:
    return _is_the_users(_module_of(type(value)))


def is_the_users_function(function: Any) -> bool:
    is_one = type(function) in (FunctionType, MethodType) or issubclass(type(function), type)
    return is_one and _is_the_users(str(function.__module__))


def library_of(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return library_of_a_module(str(attributes_of(value).get("__name__")))
    return library_of_a_class(value if issubclass(kind, type) else kind)


def name_of_a_class(cls: type) -> str:
    """The user may rename a class, so the library's own name is taken."""
    return next(base.__name__ for base in cls.__mro__ if not _is_the_users(_module_of(base)))


def callee_of(function: Any) -> Callee:
    kind = type(function)
    if kind in _METHODS and not (function.__self__ is None or type(function.__self__) is ModuleType):
        is_users = kind is MethodType and _is_the_users(str(getattr(function.__func__, "__module__", "")))
        library = "" if is_users else library_of(function.__self__)
        return Callee(library, getattr(function, "__name__", "") if library else "", function.__self__)
    if kind is FunctionType or kind is BuiltinFunctionType:
        return Callee(library_of_a_module(function.__module__ or "builtins"), function.__name__)
    if issubclass(kind, type):
        library = "" if issubclass(function, BaseException) else library_of_a_class(function)
        return Callee(library, name_of_a_class(function) if library else "")
    if "__wrapped__" in (wrapper := attributes_of(function)):
        return Callee(library_of_a_module(str(wrapper.get("__module__"))), str(wrapper.get("__name__")))
    return Callee(library_of_a_class(kind), "__call__", function)
