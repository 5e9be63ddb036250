"""Finds, by its name alone, what a tool uses on an object that its source does not lead to.

Such an object may come from a library's stand-in, as `current_app.extensions["billing"]` does, or from any call at all.
Code that only shares the name counts too, which errs towards "unknown".
"""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from backtrail.common.ownership import is_users_class
from backtrail.producers.release.attachments import value_of
from backtrail.producers.release.bindings import FUNCTIONS, tree_of
from backtrail.producers.release.set_up import Statement, statements_of


class Sought(NamedTuple):
    methods: frozenset[str] = frozenset()
    settings: frozenset[str] = frozenset()  # the attributes and keys that are read from a stand-in


def _is_a_stand_in(value: Any) -> bool:
    """A library's object that answers for another, such as the current application, request or session."""
    kind = type(value)
    is_a_librarys = str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names and not is_users_class(kind)
    is_named_so = kind.__name__.endswith("Proxy") or "Lazy" in kind.__name__
    return is_a_librarys and is_named_so and not issubclass(kind, type)


def _last_key(node: ast.AST) -> str:
    """The `b` of `a.b`, `a["b"]` and `a.get("b")`."""
    key = node.args[0] if isinstance(node, ast.Call) and node.args else getattr(node, "slice", None)
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else getattr(node, "attr", "")


def _starts_at_a_stand_in(members: Mapping[str, Any], node: ast.AST) -> bool:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
        if _is_a_stand_in(value_of(members, node)):
            return True
    return False


def _calls_on_objects(members: Mapping[str, Any], code: ast.AST) -> Iterator[str]:
    for call in ast.walk(code):
        if isinstance(call, ast.Call) and isinstance(method := call.func, ast.Attribute):
            is_its_own = isinstance(method.value, ast.Name) and method.value.id in ("self", "cls")
            if not (is_its_own or method.attr.startswith("__") or inspect.ismodule(value_of(members, method.value))):
                yield method.attr


def sought_by(pieces: Mapping[ast.AST, str]) -> Sought:
    """`pieces` is a tool's code, each with its module. Away from a stand-in, a name of one word, like `get`, is too common to go by."""
    methods, settings = set[str](), set[str]()
    for code, module in pieces.items():
        members = vars(sys.modules[module])
        read = {_last_key(node) for node in ast.walk(code) if _starts_at_a_stand_in(members, node)} - {""}
        methods.update(name for name in _calls_on_objects(members, code) if read or "_" in name)
        settings |= read
    return Sought(frozenset(methods), frozenset(settings))


def methods_in(file: str, sought: Sought) -> Iterator[tuple[ast.AST, ast.ClassDef]]:
    """Each with its class."""
    classes = (node for node in ast.walk(tree_of(file)) if isinstance(node, ast.ClassDef)) if sought.methods else ()
    for owner in classes:
        yield from ((each, owner) for each in owner.body if isinstance(each, FUNCTIONS) and each.name in sought.methods)


def _names_given_values(statement: Statement) -> Iterator[str]:
    if not isinstance(statement.node, ast.Expr):
        yield _last_key(statement.subject) or getattr(statement.subject, "id", "")
    for node in (node for value in statement.values for node in ast.walk(value)):
        if isinstance(node, ast.keyword):
            yield node.arg or ""
        elif isinstance(node, ast.Dict):
            yield from (str(key.value) for key in node.keys if isinstance(key, ast.Constant))


def settings_in(file: str, sought: Sought) -> Iterator[Statement]:
    """The statements that give a value to one of those names: as a target, a keyword, or a dictionary's key."""
    scopes = ast.walk(tree_of(file)) if sought.settings else ()
    for scope in (node for node in scopes if isinstance(node, (*FUNCTIONS, ast.Module))):
        for statement in statements_of(scope):
            if not sought.settings.isdisjoint(_names_given_values(statement)):
                yield statement
