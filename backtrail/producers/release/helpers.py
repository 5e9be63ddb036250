"""Finds the user's code that a tool rests on: the functions, classes, constants and files that its source names, and theirs.

A replay does not run a tool, so this is how it learns that one may now do something else. Only source is hashed, never
a value, so the hash is the same on every machine.
"""

import ast
import inspect
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import is_users
from backtrail.producers.hooking.interception import original_code
from backtrail.producers.release.manifest import data_files_in_use, parsed

_MAX_DEFINITIONS: Final = 2000
_FUNCTIONS: Final = (ast.FunctionDef, ast.AsyncFunctionDef)
_ONLY_READS: Final = frozenset(
    ("get", "items", "keys", "values", "copy", "count", "index", "format", "join", "split", "strip", "lower", "upper")
)


class _Definition(NamedTuple):
    module: str
    node: ast.AST
    owner: ast.ClassDef | None = None  # if it is a method
    name: str = ""  # if it is found by a name of its module's


class Reach(NamedTuple):
    """What a tool's code rests on. The variables are those that it reads, and does not itself change."""

    version: str  # a hash of all that but the tool's own source, which has a hash of its own
    variables: frozenset[tuple[str, str]]  # of modules, each as the module's name and its own
    own_names: frozenset[str]  # in the tool's own body, which includes its closure; `self.name` for an attribute


def _root_of(node: ast.AST) -> str:
    """The variable with which an expression such as `a.b[c]` begins. An attribute of `self` counts as one."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            return f"self.{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _changed_in(tree: ast.AST) -> set[str]:
    """The variables that this code assigns, fills or calls a method of."""
    changed = set()
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            changed.add(_root_of(node))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr not in _ONLY_READS:
            changed.add(_root_of(node.func.value))
    return changed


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
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in {name for target in targets for name in _changed_in(target)}:
                bindings[name].append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):  # as in `RATES.update(...)`
            if isinstance(method := node.value.func, ast.Attribute):
                bindings[_root_of(method)].append(node)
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
            yield _Definition(module, node, name=name)
    if type(value) in (dict, list, tuple):  # a registry, which decorators in any module may have filled
        members_of_it: Any = value.values() if isinstance(value, dict) else value
        for function in list(islice(members_of_it, _MAX_DEFINITIONS)):
            if isinstance(function, FunctionType) and (found := _definition_of(*_module_and_code(function))):
                yield found


def _used_by(definition: _Definition) -> Iterator[_Definition]:
    """A function's decorators and annotations say how it is offered, and not what it does."""
    node = definition.node
    parts = [*node.body, *node.args.defaults] if isinstance(node, _FUNCTIONS) else [node]
    nodes = [each for part in parts for each in ast.walk(part)]
    attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
    own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    read = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
    for name in sorted(read - own):
        yield from _named(definition.module, name, attributes)
    for method in definition.owner.body if definition.owner else ():
        if isinstance(method, _FUNCTIONS) and method.name in attributes:
            yield definition._replace(node=method, name="")


def _module_and_code(function: Any) -> tuple[str, CodeType | None]:
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(function, "__code__", None)
    return getattr(function, "__globals__", {}).get("__name__", ""), code and original_code(code)


@lru_cache(maxsize=4096)
def _definition_of(module: str, code: CodeType | None) -> _Definition | None:
    for parent in ast.walk(_tree_of(code.co_filename)) if code and _file_of(module) else ():
        for node in (each for each in ast.iter_child_nodes(parent) if isinstance(each, _FUNCTIONS)):
            if code and min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno:
                return _Definition(module, node, parent if isinstance(parent, ast.ClassDef) else None)
    return None


def _hashes_of_named_files(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Of the release's prompts and settings whose names stand in this code."""
    texts = (each.value for node in nodes for each in ast.walk(node) if isinstance(each, ast.Constant))
    names = {os.path.basename(text) for text in texts if isinstance(text, str)}
    for path in sorted(path for path in data_files_in_use if os.path.basename(path) in names):
        with suppress(OSError):
            yield sha256(Path(path).read_bytes()).hexdigest()


@lru_cache(maxsize=4096)
def _reach(module: str, code: CodeType | None) -> Reach | None:
    if not (tool := _definition_of(module, code)):
        return None
    found, seen = [tool], {tool.node}
    for definition in found:  # the list grows
        for used in _used_by(definition):
            if used.node not in seen and len(found) < _MAX_DEFINITIONS:
                seen.add(used.node)
                found.append(used)
    texts = sorted([*(ast.unparse(each.node) for each in found[1:]), *_hashes_of_named_files(seen)])
    changed = {name for each in found if isinstance(each.node, _FUNCTIONS) for name in _changed_in(each.node)}
    return Reach(
        version=sha256("\n".join(texts).encode("utf-8", "replace")).hexdigest()[:16],
        variables=frozenset((each.module, each.name) for each in found if each.name and each.name not in changed),
        own_names=frozenset(map(_root_of, ast.walk(tool.node))) - _changed_in(tool.node),
    )


def reach_of(function: Any) -> Reach | None:
    """None if the function is not the user's, or has no source."""
    return _reach(*_module_and_code(function))


@lru_cache(maxsize=4096)
def changed_by(module: str, code: CodeType) -> frozenset[str]:
    """The variables that one of the user's functions assigns or fills."""
    definition = _definition_of(module, original_code(code))
    return frozenset(_changed_in(definition.node) if definition else ())
