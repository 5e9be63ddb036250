"""Finds the user's code that a tool rests on: the functions, classes, constants and files that its source names, and theirs.

A replay does not run a tool, so this is how it learns that one may now do something else. Only source is hashed, never
a value, so the hash is the same on every machine.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from hashlib import sha256
from importlib.util import resolve_name
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Final, NamedTuple

from backtrail.common.ownership import file_of_module, is_users, is_users_class, users_modules
from backtrail.producers.hooking.interception import original_code, unwrapped
from backtrail.producers.release.attachments import (
    attachments_in,
    last_name,
    marks_of_targets,
    marks_of_use,
    runs_unnamed,
    value_of,
    wrappers_in,
)
from backtrail.producers.release.bindings import (
    FUNCTIONS,
    assignments_in_functions,
    bindings_in,
    changed_in,
    is_for_the_main_program,
    names_set_by,
    root_of,
    start_up_code_of,
    tree_of,
    with_what_leads_to,
)
from backtrail.producers.release.by_name import Sought, methods_in, settings_in, sought_by
from backtrail.producers.release.manifest import Entry, package_root, sources_of, users_files_imported_by
from backtrail.producers.release.named_files import hashes_of_named_files, hashes_of_other_files, names_of_files
from backtrail.producers.release.set_up import calls_in, configured_by, marks_of, statements_in

_MAX_DEFINITIONS: Final = 2000
_BY_ATTRIBUTE: Final = ("getattr", "methodcaller", "attrgetter")
_BY_VARIABLE: Final = ("globals", "eval")
_LOADERS: Final = frozenset(
    (
        *("import_module", "__import__", "import_string", "resolve_name", "entry_points"),
        *("spec_from_file_location", "run_path", "run_module"),
    )
)


class _Definition(NamedTuple):
    module: str
    node: ast.AST
    owner: ast.ClassDef | None = None  # if it is a method
    name: str = ""  # if it is found by a name of its module's
    is_followed: bool = True  # else only its own text counts


class Reach(NamedTuple):
    """What a tool's code rests on. The variables are those that it reads, and does not itself change."""

    version: str  # a hash of all that code, and of the files that it names
    variables: frozenset[tuple[str, str]]  # of modules, each as the module's name and its own
    own_names: frozenset[str]  # in the tool's own body, which includes its closure; `self.name` for an attribute
    named: frozenset[tuple[str, str]]  # as `variables`, with those that it changes
    attributes: frozenset[str]  # the names that follow a dot anywhere in that code
    marks: frozenset[object]  # of the libraries and objects that it names; see `set_up.marks_of`
    loads_code_by_name: bool  # so its source does not say which modules it rests on
    texts: frozenset[str]  # that stand in it, each from its last slash, so that a path gives a file's name
    sought: Sought  # what it uses on objects that its source does not lead to
    makers: frozenset[str] = frozenset()  # the names of the class or the functions that the tool is defined in
    files: tuple[tuple[str, str], ...] = ()  # the name and the hash of each file of data that it names


def _file_of(module: str) -> str:
    """Empty unless the module is loaded, and is the user's."""
    file = file_of_module(getattr(sys.modules.get(module), "__dict__", {}))
    return file if isinstance(file, str) and file.endswith(".py") and is_users(file) else ""


def _put_in_later(module: str, name: str, depth: int) -> Iterator[_Definition]:
    """Start-up code that sets a variable, which a replay of one function never runs; and what a run's code puts there."""
    yield from (_Definition(module, statement) for statement in start_up_code_of(_file_of(module), name))
    nodes = [node for each in assignments_in_functions(_file_of(module)).get(name, ()) for node in ast.walk(each)]
    called = {ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for other in sorted({node.id for node in nodes if isinstance(node, ast.Name)} - {name}):
        for found in _named(module, other, attributes, depth + 1, later=False):
            is_handed_over = isinstance(found.node, FUNCTIONS) and found.node.name not in called
            if is_handed_over or isinstance(found.node, ast.ClassDef):
                yield found


@lru_cache(maxsize=4096)
def _as_a_node(text: str) -> ast.AST:
    return ast.Constant(text)


def _from_a_library(module: str, source: str, statement: str) -> Iterator[_Definition]:
    """Which library a name comes from is part of the code. Which of the user's modules is not, so code can be moved."""
    if not _file_of(source):
        yield _Definition(module, _as_a_node(statement), is_followed=False)


def _named(
    module: str, name: str, attributes: set[str], depth: int = 0, *, later: bool = True
) -> Iterator[_Definition]:
    """The definitions behind a module's name. If that is another module, they are those of its `attributes`."""
    if depth > 10 or not (file := _file_of(module)):
        return
    members = vars(sys.modules[module])
    if inspect.ismodule(value := members.get(name)):
        yield from _from_a_library(module, value.__name__, f"import {value.__name__} as {name}")
        for attribute in sorted(attributes):
            yield from _named(value.__name__, attribute, attributes - {attribute}, depth + 1, later=later)
        return
    for node in bindings_in(file).get(name, ()):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), members.get("__package__"))
            original = next(alias.name for alias in node.names if (alias.asname or alias.name) == name)
            yield from _from_a_library(module, source, f"from {source} import {original} as {name}")
            yield from _named(source, original, attributes, depth + 1, later=later)
        elif not isinstance(node, ast.Import):
            yield _Definition(module, node, name=name)
    for node in bindings_in(file).get("*", ()) if name in members and name not in bindings_in(file) else ():
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), members.get("__package__"))
            yield from _from_a_library(module, source, f"from {source} import *")
            yield from _named(source, name, attributes, depth + 1, later=later)
    if later:
        yield from _put_in_later(module, name, depth)
    if type(value) in (dict, list, tuple):  # a registry, which decorators in any module may have filled
        members_of_it: Any = value.values() if isinstance(value, dict) else value
        for function in list(islice(members_of_it, _MAX_DEFINITIONS)):
            if isinstance(function, FunctionType) and (found := _definition_of(*_module_and_code(function))):
                yield found


@lru_cache(maxsize=256)
def _functions_in(file: str) -> frozenset[str]:
    functions = (node for node in ast.walk(tree_of(file)) if isinstance(node, FUNCTIONS))
    return frozenset(function.name for function in functions if not _defines_an_agent(function))


def _defines_an_agent(node: ast.AST) -> bool:
    """No tool calls the agent that has called it, so that is no part of the tool's code."""
    return isinstance(node, FUNCTIONS) and (node.name == "main" or "agent" in map(last_name, node.decorator_list))


def is_an_agent(function: FunctionType) -> bool:
    definition = _definition_of(*_module_and_code(function))
    return definition is not None and _defines_an_agent(definition.node)


def _names_looked_up(nodes: Sequence[ast.AST], ways: Collection[str]) -> set[str]:
    """Those that this code may reach in one of these ways. A name that is worked out may be any function's."""
    names, starts = set(), set()
    for call in (node for node in nodes if isinstance(node, ast.Call) and last_name(node) in ways):
        given = call.args[1] if last_name(call) == "getattr" and call.args[1:] else None
        if isinstance(given, ast.Constant):
            names.add(str(given.value))
        else:
            first = given.values[0] if isinstance(given, ast.JoinedStr) else getattr(given, "left", None)
            starts.add(str(first.value).partition("%")[0] if isinstance(first, ast.Constant) else "")
    files = filter(None, (_file_of(module.__name__) for module in users_modules())) if starts else ()
    return names | {name for file in files for name in _functions_in(file) if name.startswith(tuple(starts))}


def _behind_a_decorator(module: str, decorator: ast.AST) -> Iterator[_Definition]:
    """Only its wrappers are followed. The rest may fill a registry of every tool, and the object whose method it is may
    be the agent, whose prompt is no part of the tool."""
    named = decorator.func if isinstance(decorator, ast.Call) else decorator
    found = list(_named(module, root_of(named), {getattr(n, "attr", "") for n in ast.walk(named)}, later=False))
    if isinstance(named, ast.Attribute):
        kind = type(value_of(vars(sys.modules[module]), named.value))
        method = inspect.getattr_static(kind, named.attr, None)
        if kind is not ModuleType:
            own = _definition_of(*_module_and_code(method)) if type(method) is FunctionType else None
            found = [own] if own else []
    for each in found:
        yield each._replace(is_followed=not isinstance(each.node, FUNCTIONS))
        yield from (each._replace(node=wrapper) for wrapper in wrappers_in(each.node))


def _used_by(definition: _Definition) -> Iterator[_Definition]:
    """A decorator's arguments and the parameters' types count, since a framework validates a call with those."""
    node, parts = definition.node, [definition.node]
    if isinstance(node, FUNCTIONS):
        for decorator in node.decorator_list:
            yield from _behind_a_decorator(definition.module, decorator)
        calls = [each for each in node.decorator_list if isinstance(each, ast.Call)]
        parts = [*node.body, node.args, *(given for call in calls for given in (*call.args, *call.keywords))]
    nodes = [each for part in parts for each in ast.walk(part)]
    attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
    own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    read = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
    attributes |= _names_looked_up(nodes, _BY_ATTRIBUTE)
    read |= _names_looked_up(nodes, _BY_VARIABLE)
    for name in sorted(read - own):
        yield from _named(definition.module, name, attributes)
    if definition.owner:
        yield from _members_in_use(definition.module, definition.owner, attributes)


def _attached_to(found: Iterable[_Definition], *, with_subclasses: bool) -> Iterator[_Definition]:
    """The code, in any of the user's modules, that is attached to an object which these definitions name."""
    used = {mark for each in found for mark in marks_of_use(vars(sys.modules[each.module]), each.node, each.name)}
    for module in sorted(filter(_file_of, (module.__name__ for module in users_modules()))):
        for targets, node in attachments_in(tree_of(_file_of(module))):
            is_wanted = with_subclasses or not isinstance(node, ast.ClassDef)
            if is_wanted and not used.isdisjoint(marks_of_targets(vars(sys.modules[module]), targets)):
                yield _Definition(module, node)


def _members_in_use(module: str, owner: ast.ClassDef, attributes: Set[str], depth: int = 0) -> Iterator[_Definition]:
    """Of a class and of those that it inherits from."""
    for member in owner.body:
        is_a_method_in_use = isinstance(member, FUNCTIONS) and (member.name in attributes or runs_unnamed(member))
        is_a_field = last_name(getattr(member, "value", None) or member) in ("Field", "ConfigDict")  # as for an alias
        if is_a_method_in_use or is_a_field or not attributes.isdisjoint(names_set_by(member)):
            yield _Definition(module, member, owner)
    for base in owner.bases if depth < 10 else ():
        path = {each.attr for each in ast.walk(base) if isinstance(each, ast.Attribute)}
        for found in _named(module, root_of(base), path):
            if isinstance(found.node, ast.ClassDef) and found.node is not owner:
                yield from _members_in_use(found.module, found.node, attributes, depth + 1)


def _module_and_code(function: Any) -> tuple[str, CodeType | None]:
    function = unwrapped(function)
    code = getattr(function, "__code__", None)
    return getattr(function, "__globals__", {}).get("__name__", ""), code and original_code(code)


@lru_cache(maxsize=4096)
def _definition_of(module: str, code: CodeType | None) -> _Definition | None:
    for parent in ast.walk(tree_of(code.co_filename)) if code and _file_of(module) else ():
        for node in (each for each in ast.iter_child_nodes(parent) if isinstance(each, FUNCTIONS)):
            if code and min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno:
                return _Definition(module, node, parent if isinstance(parent, ast.ClassDef) else None)
    return None


def _hashes_of_late_imports(functions: Iterable[_Definition]) -> Iterator[str]:
    """A replay never loads a module that only a tool's body imports, so the whole of that module's source counts."""
    for function in (each for each in functions if isinstance(each.node, FUNCTIONS)):
        package = str(vars(sys.modules[function.module]).get("__package__") or "")
        for file in users_files_imported_by(function.node, package, Path(_file_of(function.module))):
            yield from (module.sha256 for module in sources_of(Entry(str(file))).modules)


@lru_cache(maxsize=4096)
def _reach(module: str, code: CodeType | None, schema: tuple[str, str]) -> Reach | None:
    if not (tool := _definition_of(module, code)):
        return None
    own_names = frozenset(map(root_of, ast.walk(tool.node))) - changed_in(tool.node)
    around = set(code.co_qualname.split(".")[:-1]) if code else set()
    makers = around & (_functions_in(_file_of(module)) | ({tool.owner.name} if tool.owner else set()))
    return _reach_from([tool, *_named(*schema, set())], own_names)._replace(makers=frozenset(makers))


def _reach_from(found: list[_Definition], own_names: frozenset[str] = frozenset()) -> Reach:
    seen = {each.node for each in found}
    taken, followed = {(node, True) for node in seen}, 0

    def add(definitions: Iterable[_Definition]) -> None:
        for used in list(definitions):
            if (used.node, used.is_followed) not in taken and len(found) < _MAX_DEFINITIONS:
                taken.add((used.node, used.is_followed))
                seen.add(used.node)
                found.append(used)

    while followed < len(found):
        add(_used_by(found[followed]) if found[followed].is_followed else ())
        followed += 1
        if followed == len(found):
            asks_for_subclasses = any(last_name(node) == "__subclasses__" for each in seen for node in ast.walk(each))
            add(_attached_to(found, with_subclasses=asks_for_subclasses))
    nodes = [each for node in seen for each in ast.walk(node)]
    files = hashes_of_named_files(nodes, {_file_of(each.module) for each in found})
    texts = sorted([*map(ast.unparse, seen), *files, *_hashes_of_late_imports(found)])
    changed = {name for each in found if isinstance(each.node, FUNCTIONS) for name in changed_in(each.node)}
    return Reach(
        version=sha256("\n".join(texts).encode("utf-8", "replace")).hexdigest()[:16],
        variables=frozenset((each.module, each.name) for each in found if each.name and each.name not in changed),
        own_names=own_names,
        named=frozenset((each.module, each.name) for each in found if each.name),
        attributes=frozenset(each.attr for each in nodes if isinstance(each, ast.Attribute)).union(
            _names_looked_up(nodes, _BY_ATTRIBUTE)
        ),
        marks=frozenset(
            mark
            for each in found
            for node in (ast.Name(each.name), *ast.walk(each.node))
            if not isinstance(getattr(node, "ctx", None), ast.Store)
            for mark in marks_of(value_of(vars(sys.modules[each.module]), node))
        ),
        texts=names_of_files(nodes),
        files=hashes_of_other_files(nodes, {_file_of(each.module) for each in found}),
        sought=sought_by({each.node: each.module for each in found if each.is_followed}),
        loads_code_by_name=any(
            last_name(each) in _LOADERS
            for definition in found
            if isinstance(definition.node, FUNCTIONS)
            for each in ast.walk(definition.node)
        ),
    )


@lru_cache(maxsize=4096)
def reach_of_members(module: str, name: str, attributes: frozenset[str]) -> Reach | None:
    """Of those members of one of the user's classes that have these names. None if its source cannot be found."""
    classes = ast.walk(tree_of(file)) if (file := _file_of(module)) else ()
    owners = [node for node in classes if isinstance(node, ast.ClassDef) and node.name == name]
    members = [member for owner in owners for member in _members_in_use(module, owner, attributes)]
    return _reach_from(members) if owners else None


def reach_of(function: Any, schema: Any = None) -> Reach | None:
    """None if the function is not the user's, or has no source. `schema` is a class that validates its arguments."""
    return _reach(*_module_and_code(function), (schema.__module__, schema.__name__) if schema else ("", ""))


def version_of_parts(function: Any, choose: Callable[[Any, Mapping[str, Any]], Sequence[ast.AST]]) -> str:
    """A hash of those parts of a function's source, and of all that they name. `choose` also gets its module's names."""
    definition = _definition_of(*_module_and_code(function))
    if definition and (parts := choose(definition.node, vars(sys.modules[definition.module]))):
        return _reach_from([_Definition(definition.module, part) for part in parts]).version
    return ""


@lru_cache(maxsize=256)
def _chosen_in(module: str, choose: Callable[[ast.AST], Sequence[ast.AST]]) -> tuple[_Definition, ...]:
    return tuple(_Definition(module, part) for node in ast.walk(tree_of(_file_of(module))) for part in choose(node))


@lru_cache(maxsize=16)
def _version_of(found: tuple[_Definition, ...]) -> str:
    return _reach_from(list(found)).version if found else ""


def version_of_all(choose: Callable[[ast.AST], Sequence[ast.AST]]) -> str:
    """A hash of the parts that are chosen from each node, in any of the user's modules that is loaded, and of all that it names."""
    modules = sorted(filter(_file_of, (each.__name__ for each in users_modules())))
    return _version_of(tuple(each for module in modules for each in _chosen_in(module, choose)))


@lru_cache(maxsize=4096)
def _set_up_in(module: str, marks: frozenset[object], makers: frozenset[str], sought: Sought) -> str:
    """A hash of the module's code that configures any of these things, calls a maker, or is sought. Empty if it has none."""
    methods = methods_in(_file_of(module), sought)
    found = [_Definition(module, method, owner) for method, owner in methods if not _defines_an_agent(method)]
    for call, scope in calls_in(_file_of(module), makers) if makers else ():
        given: list[ast.AST] = [*call.args, *call.keywords]
        for node in with_what_leads_to(given, scope):
            # Of an object, only the members that the tool uses count. Those are found from the object itself.
            used = (each for each in _used_by(_Definition(module, node)) if not isinstance(each.node, ast.ClassDef))
            found += [_Definition(module, node, is_followed=False), *used]
    configuring = [each for each in statements_in(_file_of(module)) if marks & set(configured_by(module, each))]
    for each in (*configuring, *settings_in(_file_of(module), sought)):
        found += [_Definition(module, each.node, is_followed=False)]
        found += [_Definition(module, node) for node in with_what_leads_to(each.values, each.scope)]
        found += [_Definition(module, node, is_followed=False) for node in with_what_leads_to([each.node], each.scope)]
    return _reach_from(found).version if found else ""


def set_up_for(reach: Reach, context: Any = None) -> dict[str, str]:
    """By the name of each of the user's files that is loaded. A server loads more of them than a replay of its agent does.

    `context` is the object that a framework hands to the tool.
    """
    used, modules = reach.marks | reach.named, sorted(filter(_file_of, (each.__name__ for each in users_modules())))
    makers = reach.makers | ({type(context).__name__} if is_users_class(type(context)) else set())
    return {_name_of_file(_file_of(module)): _set_up_in(module, used, makers, reach.sought) for module in modules}


@lru_cache(maxsize=4096)
def _name_of_file(file: str) -> str:
    return Path(file).absolute().relative_to(package_root(Path(file).absolute())).as_posix()


@lru_cache(maxsize=256)
def _set_at_import_of(module: str) -> frozenset[tuple[str, str]]:
    """The variables of other modules that this one sets as it is imported, by itself or through their functions."""
    members, found = vars(sys.modules[module]), set()
    pending = [tree_of(_file_of(module))]
    for node in pending:  # the list grows
        if not (isinstance(node, FUNCTIONS) or is_for_the_main_program(node)):
            pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Call) and isinstance(called := value_of(members, node.func), FunctionType):
            owner, code = _module_and_code(called)
            found |= {(owner, name) for name in (changed_by(owner, code) if code else ())}
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and inspect.ismodule(other := value_of(members, node.value))
        ):
            found.add((other.__name__, node.attr))
    return frozenset(each for each in found if each[0] != module)


@lru_cache(maxsize=4096)
def set_from_elsewhere(variables: frozenset[tuple[str, str]]) -> frozenset[tuple[str, str]]:
    """Of these variables, the ones that another module of the user's sets as it is imported."""
    modules = filter(_file_of, (module.__name__ for module in users_modules()))
    return variables & {each for module in modules for each in _set_at_import_of(module)}


@lru_cache(maxsize=4096)
def changed_by(module: str, code: CodeType) -> frozenset[str]:
    """The variables that one of the user's functions assigns or fills."""
    definition = _definition_of(module, original_code(code))
    return frozenset(changed_in(definition.node) if definition else ())


@lru_cache(maxsize=4096)
def modules_that_assign(variables: frozenset[tuple[str, str]]) -> frozenset[str]:
    """The modules in which some function assigns or fills one of these variables of theirs."""

    def assigned_in(module: str) -> set[str]:
        nodes = ast.walk(tree_of(_file_of(module)))
        return {name for node in nodes if isinstance(node, FUNCTIONS) for name in changed_in(node)}

    assigned = {module: assigned_in(module) for module in {module for module, _ in variables}}
    return frozenset(module for module, name in variables if name in assigned[module])
