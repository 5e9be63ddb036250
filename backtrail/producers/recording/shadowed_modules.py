"""Lets a program import its own `secrets.py` or `calendar.py`, although Backtrail has already loaded the module of that name.

Backtrail starts before Python puts the program's folder on the path, so it got the library's module, and keeps that.
"""

import builtins
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from backtrail.producers.port.origins import is_users_globals


def modules_beside_the_program(loaded_by_python: Collection[str]) -> dict[str, str]:
    """The file of each, by its name. Ask before the hooks are in place, which would record this."""
    is_a_script = sys.argv[0] not in ("-m", "-c", "-", "")
    found = {}
    with suppress(OSError):
        folder = os.path.dirname(os.path.realpath(sys.argv[0])) if is_a_script else os.getcwd()
        for entry in () if sys.flags.safe_path else list(os.scandir(folder)):
            file = os.path.join(entry.path, "__init__.py") if entry.is_dir() else entry.path
            if file.endswith(".py") and os.path.isfile(file):
                found[entry.name.removesuffix(".py")] = file
    return {name: file for name, file in found.items() if name not in loaded_by_python}


def _is_shadowed(name: str, file: str) -> bool:
    """Python's built-in and frozen modules come before any folder."""
    origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
    return origin not in (None, "built-in", "frozen", file)


def give_way_to(own_modules: Mapping[str, str]) -> None:
    """Only as the program asks for each, so that no later import of Backtrail's runs a file which nothing else would."""
    shadowed, real = {name for name, file in own_modules.items() if _is_shadowed(name, file)}, builtins.__import__

    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        package = name.partition(".")[0]
        if not level and package in shadowed and is_users_globals(sys._getframe(1).f_globals):
            shadowed.discard(package)
            for each in [each for each in list(sys.modules) if each.partition(".")[0] == package]:
                del sys.modules[each]
        return real(name, globals, locals, fromlist, level)

    if shadowed:
        builtins.__import__ = importing
