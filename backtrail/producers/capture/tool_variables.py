"""The values that a tool is not given, and reads all the same: from its closure, its object, or a variable that was set for it.

Only plain data counts, and not what differs from one machine to the next, such as addresses and keys.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Final

from backtrail.common.ownership import is_users_class
from backtrail.producers.port.origins import callers, is_users_frame, module_of
from backtrail.producers.port.scope import process
from backtrail.producers.redaction.secret_names import is_secret_name
from backtrail.producers.release.helpers import Reach, changed_by, modules_that_assign, set_from_elsewhere

_MAX_DEPTH: Final = 4
_MAX_ITEMS: Final = 50  # of one container
_MAX_CHARS: Final = 1000


def plain_data_in(value: Any, depth: int = 0, *, with_fields: bool = False) -> Any:
    """None stands for whatever does not count. `with_fields` takes an object of the user's for its attributes."""
    if type(value) is ContextVar:
        value = value.get(None)
    elif type(value) is threading.local:
        value = vars(value)
    kind = type(value)
    if kind is str:
        return None if "://" in value or value.startswith("/") else value[:_MAX_CHARS]
    if kind in (int, float, bool):
        return value
    if with_fields and (is_users_class(kind) or kind.__name__ in ("Namespace", "SimpleNamespace")):
        value, kind = getattr(value, "__dict__", None), dict
    if value is None or depth == _MAX_DEPTH or kind not in (dict, list, tuple) or len(value) > _MAX_ITEMS:
        return None
    if kind is not dict:
        return [plain_data_in(item, depth + 1) for item in value]
    named = ((name, item) for name, item in list(value.items()) if type(name) is str and not is_secret_name(name))
    return {name: plain_data_in(item, depth + 1) for name, item in named}


def _fields_named(holder: Any, reach: Reach) -> Iterator[tuple[str, Any]]:
    fields = ((f"self.{name}", value) for name, value in list(getattr(holder, "__dict__", {}).items()))
    return ((name, value) for name, value in fields if name in reach.own_names)


def _variables(function: Any, holder: Any, reach: Reach) -> Iterator[tuple[str, Any]]:
    if hasattr(function, "__self__"):
        yield from _fields_named(function.__self__, reach)
    elif is_users_class(type(holder)):  # its containers may hold what other tools put there, and a replay runs none
        yield from ((name, value) for name, value in _fields_named(holder, reach) if type(value) not in (dict, list))
    function = inspect.unwrap(getattr(function, "__func__", function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=False):
        with suppress(ValueError):  # the cell is empty
            yield from [(name, cell.cell_contents)] if name in reach.own_names else ()
    for module, name in sorted(set_from_elsewhere(reach.variables)):
        yield name, vars(sys.modules[module]).get(name)
    # Any other variable of a module may hold what earlier runs left there, which a replay's process lacks.
    modules = modules_that_assign(reach.variables)
    for frame in callers() if modules else ():
        if (module := module_of(frame)) in modules and is_users_frame(frame):
            for name in _assigned_by(module, frame.f_code):
                if (module, name) in reach.variables:
                    yield name, vars(sys.modules[module]).get(name)


@lru_cache(maxsize=4096)
def _assigned_by(module: str, code: CodeType) -> frozenset[str]:
    return changed_by(module, code) - {*code.co_varnames, *code.co_cellvars}


def variables_read_by(function: Any, holder: Any, reach: Reach) -> dict[str, Any]:
    is_plain = type(function) is FunctionType and not (function.__closure__ or hasattr(function, "__wrapped__"))
    if (
        is_plain
        and holder is None
        and not (set_from_elsewhere(reach.variables) or modules_that_assign(reach.variables))
    ):
        return {}
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return {}
    # In a service an object's fields may hold what earlier runs left there.
    named = ((name, value) for name, value in _variables(function, holder, reach) if not is_secret_name(name))
    plain = ((name, plain_data_in(value, with_fields=process.is_the_agent)) for name, value in named)
    return {name: value for name, value in plain if value is not None}
