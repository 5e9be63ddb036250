"""Finds the code whose effect depends on how long calls take: time limits, deadlines, work at once, and waits for it.

A replay answers each call at once and in the recorded order, so it runs such code without testing it.
"""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Final, NamedTuple

MODULE: Final = "<module>"
_MAX_DEPTH: Final = 4  # of names that are defined by other names
_MAX_DEFINITIONS: Final = 4  # of one name
_IS_A_LIMIT: Final = re.compile(r"(?i)time_?out|deadline|time_?limit|^(?:move_on|fail)_(?:after|at)$|^alarm$")
_LIMIT_BY_POSITION: Final = {"wait_for": 1, "setitimer": 1, "wait": 0, "join": 0, "result": 0, "acquire": 1}
# A limit on one of these spans any number of calls. Any other is on one call.
_SPANS_CALLS: Final = frozenset(
    (*_LIMIT_BY_POSITION, "timeout", "timeout_at", "alarm", "as_completed", "map", "move_on_after", "fail_after")
)
_STARTS_WORK: Final = frozenset(
    (
        "create_task", "ensure_future", "gather", "start_soon", "submit", "run_in_executor", "spawn", "Thread", "Timer",
        "Process", "ThreadPoolExecutor", "ProcessPoolExecutor", "ThreadPool", "Pool", "as_completed", "imap_unordered",
    )
)  # fmt: skip
_OF_A_POOL: Final = ("stream", "max_connections", "pool_block", "limit_per_host", "max_overflow")
_WAITS: Final = frozenset(("join", "result", "wait", "acquire", "gather"))
_IS_A_LOCK: Final = re.compile(r"(?i)(?<![bc])lock|mutex|semaphore|_sem$")
_IS_A_CLOCK: Final = re.compile(r"(?:time|monotonic|perf_counter)(?:_ns)?|now|utcnow")
_FUNCTIONS: Final = (ast.FunctionDef, ast.AsyncFunctionDef)

Definitions = Mapping[str, Sequence[ast.expr]]


class Kind(Enum):
    LIMIT_ON_A_CALL = "the time limit"
    LIMIT_ON_WORK = "the limit on a wait"
    DEADLINE = "the deadline"
    UNRECORDED_DEADLINE = "the test of the time"  # by an event loop's clock or a response's `elapsed`
    CONCURRENCY = "work at once"
    WAIT = "the wait"
    POOL = "a use or a limit of connections"
    PAUSE = "the pause"


class Timed(NamedTuple):
    kind: Kind
    meaning: str  # the same for code that differs only in its variables' names, or in its place
    seconds: float | None  # of a limit or a pause, if the source says how many
    function: str
    code: str


def _name_of(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _own_nodes(scope: ast.AST) -> list[ast.AST]:
    """Those of a module or a function, without the bodies of the functions within it."""
    nodes = list(ast.iter_child_nodes(scope))
    for node in nodes:  # the list grows
        if isinstance(node, _FUNCTIONS):
            nodes += node.decorator_list
        elif not (isinstance(scope, _FUNCTIONS) and node in scope.decorator_list):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.AST, ast.expr]]:
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                is_paired = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                yield from zip(target.elts, node.value.elts, strict=False) if is_paired else [(target, node.value)]  # type: ignore[attr-defined]
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr | ast.AugAssign) and node.value:
            yield node.target, node.value
        elif isinstance(node, ast.arguments):
            defaults = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
            given = (*defaults, *zip(node.kwonlyargs, node.kw_defaults, strict=True))
            yield from ((ast.Name(parameter.arg), default) for parameter, default in given if default)


class _Scope:
    """What the names in one function may stand for. A name that is not its own is looked up in every file."""

    def __init__(self, own: Definitions, shared: Definitions) -> None:
        self._own, self._shared = own, shared

    def _definitions_of(self, node: ast.AST) -> Sequence[ast.expr]:
        own = self._own.get(node.id) if isinstance(node, ast.Name) else None
        return (own or self._shared.get(_name_of(node), ()))[:_MAX_DEFINITIONS]

    def meaning_of(self, node: ast.AST, depth: int = 0) -> str:
        if depth < _MAX_DEPTH and (definitions := self._definitions_of(node)):
            return "|".join(sorted(self.meaning_of(each, depth + 1) for each in definitions))
        if isinstance(node, ast.Constant):
            return repr(float(node.value) if type(node.value) is int and abs(node.value) < 2**53 else node.value)
        parts = (self.meaning_of(each, depth) for each in ast.iter_child_nodes(node))
        return _name_of(node) or f"{type(node).__name__}({','.join(parts)})"

    def seconds_in(self, node: ast.AST, depth: int = 0) -> float | None:
        """The least that it may be. Infinite for None, and None if the source does not say."""
        if isinstance(node, ast.Constant):
            is_a_number = isinstance(node.value, int | float) and abs(node.value) < 2**53
            return float("inf") if node.value is None else float(node.value) if is_a_number else None  # type: ignore[arg-type]
        parts = self._definitions_of(node) if depth < _MAX_DEPTH else ()
        if isinstance(node, ast.Tuple):
            parts = node.elts
        elif isinstance(node, ast.Call) and _IS_A_LIMIT.search(_name_of(node.func)):
            parts = [*node.args, *(each.value for each in node.keywords)]
        found = [self.seconds_in(part, depth + 1) for part in parts]
        return None if None in found else min((each for each in found if each is not None), default=None)

    def _is_a_responses_time(self, node: ast.Attribute) -> bool:
        return node.attr == "elapsed" and not self._definitions_of(node)

    def reads_a_clock(self, node: ast.AST, depth: int = 0) -> bool:
        """Whether it is a reading of a clock, or arithmetic on one."""
        if isinstance(node, ast.Call):
            parts = [node.func.value] if isinstance(node.func, ast.Attribute) else node.args
            return bool(_IS_A_CLOCK.fullmatch(_name_of(node.func))) or (
                _name_of(node.func) in ("total_seconds", "int", "round", "max", "min")
                and any(self.reads_a_clock(part, depth) for part in parts)
            )
        if isinstance(node, ast.Attribute) and self._is_a_responses_time(node):
            return True
        if isinstance(node, ast.BinOp):
            return self.reads_a_clock(node.left, depth) or self.reads_a_clock(node.right, depth)
        if isinstance(node, ast.NamedExpr):
            return self.reads_a_clock(node.value, depth)
        return depth < _MAX_DEPTH and any(self.reads_a_clock(each, depth + 1) for each in self._definitions_of(node))

    def reads_an_unrecorded_clock(self, node: ast.AST, depth: int = 0) -> bool:
        for part in ast.walk(node):
            if isinstance(part, ast.Attribute) and (self._is_a_responses_time(part) or _is_a_loops_clock(part)):
                return True
            definitions = self._definitions_of(part) if depth < _MAX_DEPTH and isinstance(part, ast.Name) else ()
            if any(
                self.reads_a_clock(each) and self.reads_an_unrecorded_clock(each, depth + 1) for each in definitions
            ):
                return True
        return False


def _is_a_loops_clock(node: ast.Attribute) -> bool:
    owner = node.value.func if isinstance(node.value, ast.Call) else node.value
    return node.attr == "time" and "loop" in _name_of(owner).lower()


def _limits_of(call: ast.Call, scope: _Scope) -> list[ast.expr]:
    name = _name_of(call.func)
    limits = [each.value for each in call.keywords if _IS_A_LIMIT.search(each.arg or "")]
    if _IS_A_LIMIT.search(name) and not name.endswith(("Error", "Exception", "Expired")):
        limits += [*call.args, *(each.value for each in call.keywords if each.value not in limits)]
    for given in call.args[_LIMIT_BY_POSITION.get(name, len(call.args)) :][:1]:
        # `join` and `wait` are also given texts and tasks.
        is_one = name not in _WAITS or scope.seconds_in(given) is not None or _IS_A_LIMIT.search(_name_of(given))
        limits += [given] if is_one else []
    return [limit for limit in limits if scope.seconds_in(limit) != float("inf")]


def _timed_in(node: ast.AST, scope: _Scope) -> Iterator[tuple[Kind, str, float | None]]:
    if isinstance(node, ast.Call):
        name = _name_of(node.func)
        for limit in _limits_of(node, scope):
            kind = Kind.LIMIT_ON_WORK if name in _SPANS_CALLS else Kind.LIMIT_ON_A_CALL
            yield kind, scope.meaning_of(limit), scope.seconds_in(limit)
        if name == "sleep" and node.args:
            yield Kind.PAUSE, scope.meaning_of(node.args[0]), scope.seconds_in(node.args[0])
        if name in _STARTS_WORK:
            yield Kind.CONCURRENCY, name, None
        for option in (each.value for each in node.keywords if each.arg == "return_when"):
            yield Kind.CONCURRENCY, scope.meaning_of(option), None
        # A response that is left open holds one of its pool's connections, and a replay has no pool.
        for given in (each for each in node.keywords if each.arg in _OF_A_POOL):
            yield Kind.POOL, f"{given.arg} {scope.meaning_of(given.value)}", None
        if name in _WAITS and (name != "join" or not node.args or _limits_of(node, scope)):
            yield Kind.WAIT, "work", None
    elif isinstance(node, ast.Await) and not isinstance(node.value, ast.Call):
        yield Kind.WAIT, "work", None
    elif isinstance(node, ast.withitem):
        held = node.context_expr.value if isinstance(node.context_expr, ast.Subscript) else node.context_expr
        if _IS_A_LOCK.search(_name_of(held.func if isinstance(held, ast.Call) else held)):
            yield Kind.WAIT, "lock", None
    elif isinstance(node, ast.Compare) and any(map(scope.reads_a_clock, (node.left, *node.comparators))):
        kind = Kind.UNRECORDED_DEADLINE if scope.reads_an_unrecorded_clock(node) else Kind.DEADLINE
        yield kind, scope.meaning_of(node), None


class Source:
    """The timed code in some Python files, by their contents. One that cannot be parsed has none."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        scopes: list[tuple[str, str, list[ast.AST]]] = []
        for path, text in files.items():
            with suppress(SyntaxError, ValueError, RecursionError):
                tree = ast.parse(text)
                scopes.append((path, MODULE, _own_nodes(tree)))
                scopes += ((path, f.name, _own_nodes(f)) for f in ast.walk(tree) if isinstance(f, _FUNCTIONS))
        shared, own = defaultdict[str, list[ast.expr]](list), [defaultdict[str, list[ast.expr]](list) for _ in scopes]
        for (_, function, nodes), names in zip(scopes, own, strict=True):
            for target, value in _assignments(nodes):
                is_shared = function == MODULE or isinstance(target, ast.Attribute)
                if name := _name_of(target):
                    (shared if is_shared else names)[name].append(value)
        self.functions = {function for _, function, _ in scopes}
        self.by_file = defaultdict[str, list[Timed]](list)
        for (path, function, nodes), names in zip(scopes, own, strict=True):
            scope = _Scope(names, shared)
            for node in nodes:
                with suppress(RecursionError):
                    found = list(_timed_in(node, scope))
                    self.by_file[path] += (Timed(*each, function, ast.unparse(node)) for each in found)

    @property
    def timed(self) -> list[Timed]:
        return [each for found in self.by_file.values() for each in found]


def beyond(some: Sequence[Timed], others: Sequence[Timed]) -> list[Timed]:
    """Those that `others` has fewer of. Code that has only moved to another function is not among them."""
    more = Counter(each[:2] for each in some) - Counter(each[:2] for each in others)
    more_here = Counter((*each[:2], each.function) for each in some)
    more_here -= Counter((*each[:2], each.function) for each in others)
    return [each for each in some if more[each[:2]] and more_here[*each[:2], each.function]]
