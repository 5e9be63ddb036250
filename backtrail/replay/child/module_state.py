"""Tells which variables of the user's modules a run has changed, and so left changed for the next run in its process."""

from collections import deque
from collections.abc import Iterator
from functools import _lru_cache_wrapper
from itertools import islice
from types import FunctionType
from typing import Any, Final

from backtrail.common.ownership import users_modules

_MAX_DEPTH: Final = 4
_MAX_ITEMS: Final = 30  # of one container; its length counts too
_MAX_NODES: Final = 2000  # of one variable
SCALARS: Final = (type(None), bool, int, float, str, bytes)


def _members(value: Any, own_modules: set[str]) -> list[Any]:
    """None of the user's code is called."""
    kind = type(value)
    if issubclass(kind, dict):
        return [dict.__len__(value), *list(islice(dict.items(value), _MAX_ITEMS))]
    if kind in (list, tuple, set, deque):
        return [len(value), *list(islice(value, _MAX_ITEMS))]
    if issubclass(kind, _lru_cache_wrapper):
        return [value.cache_info().currsize]
    if kind is FunctionType:
        return [value.__defaults__, value.__kwdefaults__]
    if (value if issubclass(kind, type) else kind).__module__ in own_modules and kind.__dictoffset__:
        attributes = list(object.__getattribute__(value, "__dict__").items())
        return [each for each in attributes if not each[0].startswith("__")][:_MAX_ITEMS]
    return []


def _parts(value: Any, own_modules: set[str]) -> Iterator[object]:
    pending = deque([(value, 0)])
    while pending:
        value, depth = pending.popleft()
        yield repr(value) if type(value) is float else value if type(value) in SCALARS else type(value)
        if depth < _MAX_DEPTH:
            # A pair of a name and its value is no level of its own.
            pending += ((each, depth + (type(value) is not tuple)) for each in _members(value, own_modules))


def module_state() -> dict[str, list[object]]:
    """By MODULE.NAME, something that differs once the variable has been changed."""
    modules, state = users_modules(), {}
    own_modules = {module.__name__ for module in modules}
    for module in modules:
        for name, value in list(vars(module).items()):
            try:
                if not name.startswith("__"):
                    state[f"{module.__name__}.{name}"] = list(islice(_parts(value, own_modules), _MAX_NODES))
            except (RuntimeError, AttributeError, TypeError):  # a thread is changing it, or it is not what it seems
                continue
    return state


def changed_since(earlier: dict[str, list[object]]) -> list[str]:
    now = module_state()
    return sorted(name for name, parts in earlier.items() if now.get(name, parts) != parts)
