"""Finds the code that tests or reshapes a value which may have been redacted.

In a replay such code works on a placeholder, so an edit to it may well change nothing there.
"""

import ast
from collections.abc import Collection

from backtrail.producers.redaction.rules import SECRET_FIELDS
from backtrail.producers.redaction.secret_names import is_secret_name

_LOOKS_UP = ("get", "pop")


def _name_read_by(node: ast.AST) -> str:
    """Of `token`, `card.token`, `card["token"]` and `card.get("token")`. Any cookie is named `cookies`."""
    holder, key = None, None
    if isinstance(node, ast.Subscript):
        holder, key = node.value, node.slice
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _LOOKS_UP:
        holder, key = node.func.value, next(iter(node.args), None)
    if getattr(holder, "attr", "") == "cookies":
        return "cookies"
    return str(key.value) if isinstance(key, ast.Constant) else getattr(node, "attr", "") or getattr(node, "id", "")


def _operands_of(node: ast.AST) -> list[ast.expr]:
    """What it looks into. Passing a value on, or putting it into a longer text, shows in what is then sent."""
    if isinstance(node, ast.Compare):
        return [] if isinstance(node.ops[0], ast.Is | ast.IsNot) else [node.left, *node.comparators]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        is_a_pattern = ast.unparse(node.func.value) == "re"
        return node.args if is_a_pattern else [] if node.func.attr in _LOOKS_UP else [node.func.value]
    return []


def uses_of_secrets(fields: Collection[str], node: ast.AST) -> list[ast.AST]:
    """Within `node`, if it is a module or a function. `fields` are the user's own that are redacted."""
    if not isinstance(node, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef):
        return []
    names, nodes = {"cookies", *SECRET_FIELDS, *fields}, list(ast.iter_child_nodes(node))
    for each in nodes:  # the list grows
        nodes += () if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) else ast.iter_child_nodes(each)

    def is_one(value: ast.AST) -> bool:
        return (name := _name_read_by(value)) in names or is_secret_name(name)

    for each in nodes:
        if isinstance(each, ast.Assign) and is_one(each.value):
            names.update(filter(None, map(_name_read_by, each.targets)))
    return [each for each in nodes if any(map(is_one, _operands_of(each)))]
