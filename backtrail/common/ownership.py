"""Tells the user's own files and classes from those of libraries."""

import abc
import os
import sys
import sysconfig
from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any, Final, Generic

_PACKAGE: Final = __file__.rsplit("/", 2)[0] + "/"
_DEMO: Final = _PACKAGE + "demo/"
_STANDARD: Final = (sysconfig.get_path("stdlib") + "/", sysconfig.__file__.partition("/sysconfig")[0] + "/", "<frozen")
_NOT_PLAIN: Final = frozenset(("__del__", "__getattr__", "__getattribute__", "__slots__"))

installed_agents: set[str] = set()  # folders of agents that were themselves installed as packages


@lru_cache(maxsize=8192)
def is_users(file: str) -> bool:
    if file.startswith((_DEMO, *installed_agents)):
        return True
    return not (file.startswith((_PACKAGE, *_STANDARD)) or "site-packages" in file or "dist-packages" in file)


def is_backtrails(file: str) -> bool:
    return os.path.join(file, "").startswith(_PACKAGE)


def is_users_plain_class(cls: type) -> bool:
    """Whether an instance is no more than its attributes, so that making one runs none of anybody's code."""
    bases = [base for base in cls.__mro__[:-1] if base not in (abc.ABC, Generic)]
    return bool(bases) and all(is_users_class(base) and _NOT_PLAIN.isdisjoint(vars(base)) for base in bases)


def is_users_class(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__")
    return file.endswith(".py") and is_users(file) if isinstance(file, str) else cls.__module__ == "__main__"


def file_of_module(members: Mapping[str, Any]) -> object:
    """Python takes `__file__` from the main module as the program ends, but leaves its loader."""
    is_main = members.get("__name__") == "__main__"
    return members.get("__file__") or (getattr(members.get("__loader__"), "path", None) if is_main else None)


def users_modules() -> list[ModuleType]:
    names = _names_of_users_modules(len(sys.modules), len(installed_agents))
    return list(filter(None, map(sys.modules.get, names)))


@lru_cache(maxsize=1)
def _names_of_users_modules(*_counts: int) -> list[str]:
    """There are thousands of modules, so they are looked through again only when these counts change."""

    def is_theirs(name: str, module: Any) -> bool:
        file = getattr(module, "__dict__", {}).get("__file__")
        return file.endswith(".py") and is_users(file) if isinstance(file, str) else name == "__main__"

    return [name for name, module in list(sys.modules.items()) if is_theirs(name, module)]
