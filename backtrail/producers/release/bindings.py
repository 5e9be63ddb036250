"""Reads from a module's source which code gives each of its names a value."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Final

from backtrail.producers.release.attachments import last_name
from backtrail.producers.release.manifest import parsed

FUNCTIONS: Final = (ast.FunctionDef, ast.AsyncFunctionDef)
_RUN_BY_THE_RUN: Final = frozenset(("agent", "tool"))  # the names of decorators
_ONLY_READS: Final = frozenset(
    ("get", "items", "keys", "values", "copy", "count", "index", "format", "join", "split", "strip", "lower", "upper")
)


def root_of(node: ast.AST) -> str:
    """The variable with which an expression such as `a.b[c]` begins. An attribute of `self` counts as one."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            return f"self.{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def changed_in(tree: ast.AST) -> set[str]:
    """The variables that this code assigns, fills or calls a method of."""
    changed = set()
    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            changed.add(root_of(node))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr not in _ONLY_READS:
            changed.add(root_of(node.func.value))
    return changed


@lru_cache(maxsize=256)
def tree_of(file: str) -> ast.AST:
    return parsed("".join(linecache.getlines(file)))


def names_set_by(statement: ast.AST) -> Iterator[str]:
    """The module's names that one simple statement, or the head of a `with` or a `for`, gives a value or fills."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):  # as in `RATES.update(...)`
        if isinstance(method := statement.value.func, ast.Attribute):
            yield root_of(method)
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        yield from {name for target in targets for name in changed_in(target)}
    elif isinstance(getattr(statement, "ctx", None), ast.Store):
        yield root_of(statement)


def _heads_of(block: ast.AST) -> list[ast.AST]:
    """The expressions that decide whether a block's statements run, and on what."""
    heads = [getattr(block, name, None) for name in ("test", "iter", "subject", "pattern", "guard")]
    return [*filter(None, heads), *getattr(block, "items", ())]


@lru_cache(maxsize=256)
def bindings_in(file: str) -> Mapping[str, list[ast.AST]]:
    """The code that gives each of a module's names its value. What only the main program runs is left out.

    That is each statement that sets the name, the heads of the blocks around it, and each call at import of a function
    that sets it.
    """
    bindings, calls = defaultdict[str, list[ast.AST]](list), list[tuple[str, list[ast.AST]]]()
    pending: list[tuple[ast.AST, list[ast.AST]]] = [(tree_of(file), [])]
    for node, heads in pending:  # the list grows
        names = list(names_set_by(node))
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            names = [node.name]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and not names:
            calls.append((root_of(node.value.func), [node, *heads]))
        elif not (names or is_for_the_main_program(node)):
            pending += [(inner, heads + _heads_of(node)) for inner in ast.iter_child_nodes(node)]
        for name in names:
            bindings[name] += [node, *heads]
    for called, code in calls:
        for function in [node for node in bindings.get(called, ()) if isinstance(node, FUNCTIONS)]:
            for name in changed_in(function) - locals_of(function):
                bindings[name] += code
    return bindings


def locals_of(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    assigned = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    parameters = {each.arg for each in nodes if isinstance(each, ast.arg)}
    return (assigned | parameters) - {name for each in nodes if isinstance(each, ast.Global) for name in each.names}


@lru_cache(maxsize=256)
def assignments_in_functions(file: str) -> Mapping[str, list[ast.AST]]:
    """By each of a module's names, the simple statements in its functions that set or fill it."""
    statements = defaultdict[str, list[ast.AST]](list)
    for function in (node for node in ast.walk(tree_of(file)) if isinstance(node, FUNCTIONS)):
        own = locals_of(function)
        for statement in (node for node in ast.walk(function) if isinstance(node, ast.stmt)):
            for name in set(names_set_by(statement)) - own:
                statements[name].append(statement)
    return statements


def is_for_the_main_program(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def with_what_leads_to(setters: list[ast.AST], scope: ast.AST) -> list[ast.AST]:
    """These statements, the heads of the blocks around them, and the statements of the scope that set what they read."""
    found, blocks = list(setters), [node for node in ast.walk(scope) if node is not scope and _heads_of(node)]
    statements = [(node, set(names_set_by(node))) for node in ast.walk(scope) if isinstance(node, ast.stmt)]
    for node in found:  # the list grows
        read = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
        around = (head for block in blocks if node in ast.walk(block) for head in _heads_of(block))
        found += [each for each in (*around, *(s for s, names in statements if names & read)) if each not in found]
    return found


@lru_cache(maxsize=256)
def _start_up_setters(file: str) -> Mapping[str, Mapping[ast.AST, list[ast.AST]]]:
    """By a module's variable, and then by the main program or the function that they stand in."""
    setters = defaultdict[str, dict[ast.AST, list[ast.AST]]](dict)
    for scope in ast.walk(tree_of(file)):
        is_a_helper = isinstance(scope, FUNCTIONS) and _RUN_BY_THE_RUN.isdisjoint(map(last_name, scope.decorator_list))
        if is_a_helper or is_for_the_main_program(scope):
            own = locals_of(scope) if is_a_helper else set()
            for statement in (node for node in ast.walk(scope) if isinstance(node, ast.stmt)):
                for name in set(names_set_by(statement)) - own:
                    setters[name].setdefault(scope, []).append(statement)
    return setters


def start_up_code_of(file: str, name: str) -> Iterator[ast.AST]:
    """The code by which the main program, or a function that is neither an agent nor a tool, sets a module's variable."""
    for scope, setters in _start_up_setters(file).get(name, {}).items():
        yield from with_what_leads_to(setters, scope)
