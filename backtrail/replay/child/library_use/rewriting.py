"""Rewrites a module so that it tells the tracer of each call, attribute and `with` block.

No frame of Backtrail's lies between the code and what it calls: `f(x)` becomes `made(call(f, x)())`, where `call`
returns a `partial`. Lines, columns and the order of evaluation stay as they were.
"""

import ast
from typing import Any, Final

TRACER: Final = "__backtrail__"  # among the built-in names
# Annotations may be kept as their text, and a pattern allows only dotted names.
_LEFT_ALONE: Final = frozenset(("annotation", "returns", "type_params", "pattern"))
_PURE_BUILTINS: Final = frozenset(
    "abs all any bool dict enumerate float int isinstance len list max min range round set sorted str sum super tuple zip".split()  # noqa: SIM905
)


def _told(method: str, at: ast.AST, *arguments: ast.expr | str) -> ast.Call:
    given = [ast.Constant(each) if isinstance(each, str) else each for each in arguments]
    return ast.copy_location(ast.Call(ast.Attribute(ast.Name(TRACER, ast.Load()), method, ast.Load()), given, []), at)


def _invoked(prepared: ast.Call) -> ast.Call:
    return ast.copy_location(ast.Call(prepared, [], []), prepared)


def _is_a_plain_key(key: ast.expr) -> bool:
    return not any(isinstance(each, ast.Slice | ast.Starred) for each in ast.walk(key))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, file: str) -> None:
        self._file = file
        plain = (each for each in tree.body if isinstance(each, ast.FunctionDef) and not each.decorator_list)
        self._not_libraries = _PURE_BUILTINS | {each.name for each in plain}

    def generic_visit(self, node: ast.AST) -> Any:
        kept = {name: value for name, value in ast.iter_fields(node) if name in _LEFT_ALONE}
        for name in kept:
            setattr(node, name, None)
        super().generic_visit(node)
        for name, value in kept.items():
            setattr(node, name, value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if isinstance(node.func, ast.Attribute):  # a method's call says more than the read of its name
            node.func.value = self.visit(node.func.value)
            node.args, node.keywords = list(map(self.visit, node.args)), list(map(self.visit, node.keywords))
        else:
            self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in self._not_libraries:
            return node
        prepared = _told("call", node, node.func, *node.args)
        prepared.keywords = node.keywords
        return _told("made", node, _invoked(prepared))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _told("changing", node, node.value, node.attr)
        elif not (isinstance(node.value, ast.Name) and node.value.id == "self"):
            node.value = _told("reading", node, node.value, node.attr)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _told("changing", node, node.value, "__setitem__")
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        """The usual assignment also tells its value."""
        match node.targets:
            case [ast.Attribute(owner, name)] if not name.startswith("__"):  # which a class would mangle
                prepared = _told("setting", node, self.visit(node.value), self.visit(owner), name)
            case [ast.Subscript(owner, key)] if _is_a_plain_key(key):
                prepared = _told("putting", node, self.visit(node.value), self.visit(owner), self.visit(key))
            case _:
                self.generic_visit(node)
                return node
        return ast.copy_location(ast.Expr(_invoked(prepared)), node)

    def visit_With(self, node: ast.With | ast.AsyncWith) -> ast.stmt:
        self.generic_visit(node)
        ends: list[ast.stmt] = []
        for number, item in enumerate(node.items):
            block = f"{self._file} {node.lineno} {number}"
            item.context_expr = _told("entering", item.context_expr, item.context_expr, block)
            ends.insert(0, ast.Expr(_told("leaving", item.context_expr, block)))
        node.body = [ast.Try(node.body, [], [], ends)]
        return node

    def visit_AsyncWith(self, node: ast.AsyncWith) -> ast.stmt:
        return self.visit_With(node)


def rewritten(source: bytes, file: str) -> ast.Module:
    tree = ast.parse(source, file)
    return ast.fix_missing_locations(_Rewriter(tree, file).generic_visit(tree))  # type: ignore[no-any-return]
