"""Puts hooks in place, each behind the guard. `interception` has one more way, for a function that others may hold."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from backtrail.common.ownership import users_modules
from backtrail.producers.hooking.guard import guarded

Function = Callable[..., Any]


def _name_of(owner: Any, name: str) -> str:
    if isinstance(owner, ModuleType):
        return f"{owner.__name__}.{name}"
    return f"{owner.__module__}.{owner.__qualname__}.{name}"


def replace(owner: Any, name: str, *, on_top: bool = False) -> Callable[[Callable[[Function], Function]], None]:
    """Decorates a function that takes the original and returns the hook. Raises if there is no original.

    That function is called again for each call, so it must be cheap and must keep no state of its own. `on_top` puts the
    hook in place even where another of Backtrail's already is.
    """

    def apply(make: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        if on_top or not getattr(original, "_backtrail", False):  # one library may be imported under two names
            hook = guarded(_name_of(owner, name), make, original)
            is_bound_as_a_method = hasattr(type(original), "__get__")
            replacement: Any = functools.wraps(original)(hook) if is_bound_as_a_method else Unbound(owner, name, hook)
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
    """As `replace`. It also rebinds the names that the user's modules took earlier, by `from os import listdir`."""
    original = getattr(module, name)
    replacement = Unbound(module, name, guarded(_name_of(module, name), make, original))
    setattr(module, name, replacement)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in abilities:
            abilities.add(replacement)
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)  # through which Python 3.13's pathlib lists
    if getattr(globber, name, None) is original:
        setattr(globber, name, staticmethod(replacement))
    for members in (vars(each) for each in users_modules()):
        members.update({alias: replacement for alias, value in list(members.items()) if value is original})
