"""Finds the user's code that runs although nobody names it: listeners, overloads, validators and subclasses."""

import ast
import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final

from backtrail.common.ownership import is_users_class

# Decorators that leave a method to be called by its name. Any other may hand it to a library, as a validator's does.
_PLAIN_DECORATORS: Final = re.compile(
    r"(?:static|class|abstract)method|\w*property|\w*cache|override|tool|agent|setter"
)
# The functions by which code is attached to something, so that using that thing runs it.
_ATTACHES: Final = re.compile(
    r"register\w*|listens?(?:_for)?|receiver|connect|subscribe|on|add_(?:\w+_)?(?:listener|handler|hook)"
)


def last_name(node: ast.AST) -> str:
    """Of a name, an attribute, or a call of either."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", "") or getattr(node, "id", "")


def runs_unnamed(method: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    is_special = method.name.startswith("__") and method.name.endswith("__")
    return is_special or not all(_PLAIN_DECORATORS.fullmatch(last_name(each)) for each in method.decorator_list)


def wrappers_in(decorator: ast.AST) -> Iterator[ast.AST]:
    """The inner functions that a decorator puts in the place of what it decorates, as opposed to those that take it."""
    for node in ast.walk(decorator):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) and node is not decorator:
            own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
            outer = {each.arg for each in ast.walk(decorator) if isinstance(each, ast.arg)} - own
            given = (part for call in ast.walk(node) if isinstance(call, ast.Call) for part in (call.func, *call.args))
            if any(isinstance(part, ast.Name) and part.id in outer for part in given):
                yield node


@lru_cache(maxsize=256)
def attachments_in(module: ast.AST) -> list[tuple[list[ast.AST], ast.AST]]:
    """Each comes after the expressions that say what it is attached to."""
    found: list[tuple[list[ast.AST], ast.AST]] = []
    for node in ast.walk(module):
        ways = node.decorator_list if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
        ways = [node.value] if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else ways
        targets: list[ast.AST] = [way for way in ways if _ATTACHES.fullmatch(last_name(way))]
        targets += node.bases if isinstance(node, ast.ClassDef) else ()
        if targets:
            found.append((targets, node))
    return found


def value_of(members: Mapping[str, Any], node: ast.AST) -> Any:
    """Of a module's name, or of a path through modules. No object's own code is run."""
    if isinstance(node, ast.Attribute) and inspect.ismodule(module := value_of(members, node.value)):
        return vars(module).get(node.attr)
    return members.get(node.id) if isinstance(node, ast.Name) else None


def _objects_in(members: Mapping[str, Any], tree: ast.AST) -> Iterator[Any]:
    values = (value_of(members, node) for node in ast.walk(tree))
    return (value for value in values if value is not None and not inspect.ismodule(value))


def _library_of(cls: type) -> str:
    package = str(cls.__module__).partition(".")[0]
    return "" if package in sys.stdlib_module_names or is_users_class(cls) else package


def marks_of_use(members: Mapping[str, Any], tree: ast.AST, name: str) -> Iterator[object]:
    """For each object that this code names: its id, and the ids and libraries of its classes."""
    for value in (*_objects_in(members, tree), *_objects_in(members, ast.Name(name))):
        classes = value.__mro__ if type in type(value).__mro__ else type(value).__mro__
        yield from (id(value), *map(id, classes[:-1]), *filter(None, map(_library_of, classes)))


def marks_of_targets(members: Mapping[str, Any], targets: Sequence[ast.AST]) -> Iterator[object]:
    """A listener on a library's own class hears whatever is done with that library."""
    for value in (value for target in targets for value in _objects_in(members, target)):
        is_a_class = type in type(value).__mro__
        if not (is_a_class and value.__module__ == "builtins"):
            yield (is_a_class and _library_of(value)) or id(value)
