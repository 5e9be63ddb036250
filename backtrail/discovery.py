"""Finds the modules of a package that is extended by adding a file: providers, integrations and rules."""

import importlib
import pkgutil
from typing import Any


def members_named(package: str, name: str) -> list[Any]:
    """What each of the package's modules holds under `name`, in the order of the modules' names."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    modules = (importlib.import_module(module.name) for module in found)
    return [getattr(module, name) for module in modules if hasattr(module, name)]
