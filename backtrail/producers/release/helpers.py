"""Hashes the user's code that a tool rests on: the functions, classes and constants that its source names, and theirs.

A replay does not run a tool, so this is how it learns that one may now do something else. Only source is hashed, never
a value, so the hash is the same on every machine.
"""

import ast
import inspect
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from hashlib import sha256
from importlib.util import resolve_name
from types import CodeType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import is_users
from backtrail.producers.hooking.interception import original_code
from backtrail.producers.release.manifest import parsed

_MAX_DEFINITIONS: Final = 2000
_FUNCTIONS: Final = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Definition(NamedTuple):
    module: str
    node: ast.AST
    owner: ast.ClassDef | None = None  # if it is a method


def _file_of(module: str) -> str:
    """Empty unless the module is loaded, and is the user's."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return file if isinstance(file, str) and file.endswith(".py") and is_users(file) else ""


@lru_cache(maxsize=256)
def _tree_of(file: str) -> ast.AST:
    return parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=256)
def _bindings_in(file: str) -> Mapping[str, list[ast.AST]]:
    """The statements that give each of a module's names its value. What only the main program runs is left out."""
    bindings, pending = defaultdict[str, list[ast.AST]](list), [_tree_of(file)]
    for node in pending:  # the list grows
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            bindings[node.name].append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                bindings[alias.asname or alias.name.partition(".")[0]].append(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for name in (each for each in ast.walk(node) if isinstance(each, ast.Name)):
                bindings[name.id] += [node] if isinstance(name.ctx, ast.Store) else []
        elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
            pending += ast.iter_child_nodes(node)
    return bindings


def _named(module: str, name: str, attributes: set[str], depth: int = 0) -> Iterator[_Definition]:
    """The definitions behind a module's name. If that is another module, they are those of its `attributes`."""
    if depth > 10 or not (file := _file_of(module)):
        return
    members = vars(sys.modules[module])
    if inspect.ismodule(value := members.get(name)):
        for attribute in sorted(attributes):
            yield from _named(value.__name__, attribute, attributes - {attribute}, depth + 1)
        return
    for node in _bindings_in(file).get(name, ()):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), members.get("__package__"))
            original = next(alias.name for alias in node.names if (alias.asname or alias.name) == name)
            yield from _named(source, original, attributes, depth + 1)
        elif not isinstance(node, ast.Import):
            yield _Definition(module, node)


def _used_by(definition: _Definition) -> Iterator[_Definition]:
    """A function's decorators and annotations say how it is offered, and not what it does."""
    node = definition.node
    parts = [*node.body, *node.args.defaults] if isinstance(node, _FUNCTIONS) else [node]
    nodes = [each for part in parts for each in ast.walk(part)]
    attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
    own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    for name in sorted({each.id for each in nodes if isinstance(each, ast.Name)} - own):
        yield from _named(definition.module, name, attributes)
    for method in definition.owner.body if definition.owner else ():
        if isinstance(method, _FUNCTIONS) and method.name in attributes:
            yield definition._replace(node=method)


def _definition_of(module: str, code: CodeType) -> _Definition | None:
    for parent in ast.walk(_tree_of(code.co_filename)):
        for node in (each for each in ast.iter_child_nodes(parent) if isinstance(each, _FUNCTIONS)):
            if min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno:
                return _Definition(module, node, parent if isinstance(parent, ast.ClassDef) else None)
    return None


@lru_cache(maxsize=4096)
def _version(module: str, code: CodeType) -> str | None:
    if not (_file_of(module) and (tool := _definition_of(module, code))):
        return None
    found, seen = [tool], {tool.node}
    for definition in found:  # the list grows
        for used in _used_by(definition):
            if used.node not in seen and len(found) < _MAX_DEFINITIONS:
                seen.add(used.node)
                found.append(used)
    texts = sorted(ast.unparse(definition.node) for definition in found[1:])
    return sha256("\n".join(texts).encode("utf-8", "replace")).hexdigest()[:16]


def helpers_version(function: Any) -> str | None:
    """None if the function is not the user's, or has no source. Its own source is left out: that is its version."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code, members = getattr(function, "__code__", None), getattr(function, "__globals__", {})
    return _version(members.get("__name__", ""), original_code(code)) if code else None
