"""Finds the statements, in any of the user's modules, that configure something which a tool uses.

`decimal.getcontext().rounding = ...`, `templates.filters["money"] = money` and `billing.configure(fee=10)` all decide what
a tool does, although its own source does not lead to them.
"""

import ast
import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import is_users, is_users_class
from backtrail.producers.release.attachments import last_name, value_of
from backtrail.producers.release.bindings import FUNCTIONS, locals_of, tree_of

_CONFIGURES: Final = re.compile(
    r"(?i)(?:set|register|config|init|use|install|enable|disable|add|update|mount|patch|append|extend|insert|clear|remove)\w*"
)
_CHANGES_NO_RESULT: Final = ("logging", "warnings", "sys", "loguru", "structlog")


class Statement(NamedTuple):
    """An assignment, or a call whose result is not used."""

    node: ast.stmt
    scope: ast.AST  # the function or the module that it stands in
    subject: ast.AST  # what is assigned to, or called
    values: list[ast.AST]  # what it gives to that


def _start_of(node: ast.AST) -> ast.AST:
    """The `a.b` of `a.b().c[d]`."""
    start = node
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        inner = node.func if isinstance(node, ast.Call) else node.value
        node, start = inner, start if isinstance(node, ast.Attribute) else inner
    return start


def statements_of(scope: ast.AST) -> Iterator[Statement]:
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:  # the list grows
        if isinstance(node, ast.Expr) and isinstance(call := getattr(node.value, "value", node.value), ast.Call):
            yield Statement(node, scope, call.func, [*call.args, *call.keywords])
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (Statement(node, scope, target, [node.value]) for target in targets)
        elif not isinstance(node, (*FUNCTIONS, ast.expr)):
            pending += ast.iter_child_nodes(node)


@lru_cache(maxsize=1024)
def statements_in(file: str) -> list[Statement]:
    """Those that begin with one of the module's own names."""
    found = []
    for scope in (node for node in ast.walk(tree_of(file)) if isinstance(node, (*FUNCTIONS, ast.Module))):
        own = locals_of(scope) if isinstance(scope, FUNCTIONS) else set()
        for statement in statements_of(scope):
            names = (node.id for node in ast.walk(_start_of(statement.subject)) if isinstance(node, ast.Name))
            found += [statement] if own.isdisjoint(names) else []
    return found


def calls_in(file: str, names: Collection[str]) -> Iterator[tuple[ast.Call, ast.AST]]:
    """Each call of a function or a class with one of these names, with the function or the module that it stands in."""
    pending: list[tuple[ast.AST, ast.AST]] = [(tree_of(file), tree_of(file))]
    for node, scope in pending:  # the list grows
        if isinstance(node, ast.Call) and last_name(node) in names:
            yield node, scope
        pending += [(inner, node if isinstance(node, FUNCTIONS) else scope) for inner in ast.iter_child_nodes(node)]


def marks_of(value: Any) -> Iterator[object]:
    """What a statement and a tool's code may have in common: a library's name, or else one object."""
    if inspect.ismodule(value):
        name = "" if is_users(str(vars(value).get("__file__", "<frozen"))) else value.__name__
    elif type in type(value).__mro__:
        name = "" if is_users_class(value) else value.__module__
    else:
        name = value.__module__ if inspect.isroutine(value) and not _is_users_function(value) else ""
    if name:
        yield name.partition(".")[0].lstrip("_")
    elif not inspect.ismodule(value) and type(value) not in (str, int, float, bool, type(None), tuple):
        yield id(value)


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users(value.__code__.co_filename)


def _holder_of(members: Mapping[str, Any], subject: ast.AST) -> tuple[Any, str]:
    """The innermost module or object on the way to the subject that is known without running any code, and what follows."""
    node, name = _start_of(subject), ""
    while isinstance(node, ast.Attribute) and (node is subject or value_of(members, node) is None):
        name = node.attr
        node = node.value
    return value_of(members, node), name


def configured_by(module: str, statement: Statement, *, follows_calls: bool = True) -> Iterator[object]:
    """As `marks_of`. A variable of one of the user's modules is the pair of their names."""
    members, subject = vars(sys.modules[module]), statement.subject
    is_a_call = isinstance(statement.node, ast.Expr)
    if is_a_call and _is_users_function(called := value_of(members, subject)):
        owner, code = str(called.__globals__.get("__name__")), called.__code__
        for inner in statements_in(code.co_filename) if follows_calls and owner in sys.modules else ():
            if getattr(inner.scope, "name", "") == code.co_name:
                yield from configured_by(owner, inner, follows_calls=False)
    elif isinstance(subject, ast.Name) and not is_a_call:
        yield from [] if follows_calls else [(module, subject.id)]  # its own module's assignments are followed already
    elif not is_a_call or _CONFIGURES.fullmatch(last_name(subject)):
        holder, name = (members.get(subject.id), "") if isinstance(subject, ast.Name) else _holder_of(members, subject)
        if type(holder).__module__.partition(".")[0] not in _CHANGES_NO_RESULT:
            yield from (mark for mark in marks_of(holder) if mark not in _CHANGES_NO_RESULT)
            yield from [(holder.__name__, name)] if inspect.ismodule(holder) else []
