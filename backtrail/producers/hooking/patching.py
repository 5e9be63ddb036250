"""The ways in which hooks are put in place. `interception` has one more, for a function that others may hold."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from backtrail.common.ownership import users_modules

Function = Callable[..., Any]


def replace(owner: Any, name: str) -> Callable[[Callable[[Function], Function]], None]:
    """Decorates a function that takes the original and returns its replacement. Raises if there is no original."""

    def apply(make: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        if not getattr(original, "_backtrail", False):  # one library may be imported under two names
            replacement: Any = functools.wraps(original)(make(original))
            replacement._backtrail = True
            setattr(owner, name, replacement)

    return apply


class Unbound:
    """Stands in for a built-in function. As a class's attribute (`timer = time.time`) it must not become a method."""

    def __init__(self, module: Any, name: str, function: Function) -> None:
        functools.update_wrapper(self, getattr(module, name))
        self._function = function
        self.__module__, self.__qualname__ = module.__name__, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__qualname__


def replace_builtin(module: Any, name: str, make: Callable[[Function], Function]) -> None:
    """Also rebinds the names that the user's modules took earlier, by `from os import listdir` and the like."""
    original = getattr(module, name)
    replacement = Unbound(module, name, make(original))
    setattr(module, name, replacement)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in abilities:
            abilities.add(replacement)
    for members in (vars(each) for each in users_modules()):
        members.update({alias: replacement for alias, value in list(members.items()) if value is original})


def make_mutable(cls: type) -> None:
    """Let attributes be set on a class of native code, so that instances which exist already are patched too."""
    heap_type, immutable_type = 1 << 9, 1 << 8
    if not cls.__flags__ & heap_type:
        raise TypeError(f"{cls.__name__} is a static type")
    words = (ctypes.c_ulong * 32).from_address(id(cls))
    (position,) = (at for at, word in enumerate(words) if word == cls.__flags__)
    words[position] &= ~immutable_type
