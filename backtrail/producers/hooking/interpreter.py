"""The three writes that Backtrail makes into CPython's own objects, which Python itself would refuse.

Each is first tried on a scratch object, once in a process, and reads the memory that it is about to change. On an
interpreter where the trial fails it raises `UnfitInterpreter` and writes nothing, and the patch is reported as unfit.
"""

import ctypes
import gc
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, Final

_HEAP_TYPE: Final = 1 << 9
_IMMUTABLE_TYPE: Final = 1 << 8
_WORDS_SEARCHED: Final = 32  # a type's flags are its 22nd word, or a little later in a free-threaded build

_displaced: list[object] = []  # kept alive, since compiled code may have cached them without a reference


class UnfitInterpreter(Exception):
    """This Python does not lay out its objects as CPython 3.11 to 3.14 do."""


@cache
def _passes(self_test: Callable[[], bool]) -> bool:
    try:
        return sys.implementation.name == "cpython" and self_test()
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return False


def _require(self_test: Callable[[], bool]) -> None:
    if not _passes(self_test):
        raise UnfitInterpreter(f"the self-test {self_test.__name__.strip('_')} failed on this interpreter")


def _set_flags(cls: type, flags: int) -> None:
    words = (ctypes.c_ulong * _WORDS_SEARCHED).from_address(id(cls))
    (position,) = (at for at, word in enumerate(words) if word == cls.__flags__)
    words[position] = flags


def _accepts_attributes(cls: Any) -> bool:
    try:
        cls.probe = None
    except TypeError:
        return False
    return True


def _flags_can_be_set() -> bool:
    scratch = type("Scratch", (), {})
    _set_flags(scratch, scratch.__flags__ | _IMMUTABLE_TYPE)
    was_immutable = not _accepts_attributes(scratch)
    _set_flags(scratch, scratch.__flags__ & ~_IMMUTABLE_TYPE)
    return was_immutable and _accepts_attributes(scratch)


def make_mutable(cls: type) -> None:
    """Let attributes be set on a class of native code, so that instances which exist already are patched too."""
    _require(_flags_can_be_set)
    if not cls.__flags__ & _HEAP_TYPE:
        raise TypeError(f"{cls.__name__} is a static type")
    _set_flags(cls, cls.__flags__ & ~_IMMUTABLE_TYPE)


def _set_member(cls: type, name: str, value: object) -> None:
    (members,) = gc.get_referents(vars(cls))
    if type(members) is not dict or members[name] is not vars(cls)[name]:
        raise TypeError(f"the dictionary of {cls.__name__} was not found")
    members[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


def _members_can_be_set() -> bool:
    scratch: Any = type("Scratch", (), {"member": "old"})
    before = scratch.member  # this fills the interpreter's cache of attributes, which the write must empty
    _set_member(scratch, "member", "new")
    return (before, scratch.member) == ("old", "new")


def set_member(cls: type, name: str, value: object) -> None:
    """Change an attribute of a built-in class, such as `datetime`, which cannot be assigned to."""
    _require(_members_can_be_set)
    if all(each is not vars(cls)[name] for each in _displaced):
        _displaced.append(vars(cls)[name])
    # From 3.13 such a class is cleared after the collector has shut down. Freeing a hook then, and all that it leads to,
    # corrupts the collector's lists and can crash the process as it exits. So a hook is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _set_member(cls, name, value)


def _set_constant(parent: CodeType, old: CodeType, new: CodeType) -> None:
    constants = parent.co_consts
    slots: Any = (ctypes.py_object * len(constants)).from_address(id(constants) + tuple.__basicsize__)
    for position, constant in enumerate(constants):
        if constant is old and ctypes.c_void_p.from_buffer(slots, position * tuple.__itemsize__).value == id(old):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
            slots[position] = new


def _constants_can_be_set() -> bool:
    outer = eval("lambda: lambda: 'old'", {})  # compiled afresh, so that no other code shares its constants
    _set_constant(outer.__code__, outer().__code__, (lambda: "new").__code__)
    return bool(outer()() == "new")


def replace_constant(parent: CodeType, old: CodeType, new: CodeType) -> None:
    """Make the functions that `parent` defines from now on use `new`, even in a frame that is already running.

    Such a frame reads its constants from this very tuple, so the tuple is changed in place. `old` is never freed.
    """
    _require(_constants_can_be_set)
    _set_constant(parent, old, new)
