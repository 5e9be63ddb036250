"""Looks among the user's own functions for those that a tool's name stands for."""

import gc
import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, Final, TypeGuard, cast

from backtrail.common.ownership import is_users, users_modules
from backtrail.producers.hooking.interception import docstring_of, original_code
from backtrail.producers.port.origins import callers, is_users_frame, is_users_globals

_ENTRY_METHODS: Final = re.compile(r"forward|_?a?run|run_async|execute|_?call|__call__|a?invoke")
_NAME_ATTRIBUTES: Final = ("name", "tool_name", "NAME")
_MAX_FITTING: Final = 50
_MAX_REGISTRY: Final = 1000


def simplified(name: str) -> str:
    """`getOrder`, `get_order` and `Get Order` are one name."""
    return re.sub(r"[\W_]", "", name).casefold()


@dataclass
class Definition:
    """One `def` or `lambda` of the user's, and the functions that it has made so far."""

    code: CodeType
    functions: list[weakref.ref[FunctionType]] = field(default_factory=list)
    parent: CodeType | None = None  # the code that makes them, if it can make more
    docstring: str = ""


def _is_users_function(value: object) -> TypeGuard[FunctionType]:
    return type(value) is FunctionType and is_users(value.__code__.co_filename) and is_users_globals(value.__globals__)


class Definitions:
    """The user's code as it is loaded now. Making one walks the whole heap, since frameworks hide what they are given."""

    def __init__(self) -> None:
        self._by_code: dict[int, Definition] = {}
        self.by_name: defaultdict[str, list[Definition]] = defaultdict(list)
        self._spellings: set[str] = set()
        in_modules = [value for module in users_modules() for value in list(vars(module).values())]
        heap = [*(value for value in gc.get_objects() if type(value) is FunctionType), *in_modules]
        for function in filter(_is_users_function, heap):
            definition = self._define(function.__code__)
            definition.functions.append(weakref.ref(function))
            definition.docstring = function.__doc__ if isinstance(function.__doc__, str) else ""
        for frame in filter(is_users_frame, callers()):
            self._define(frame.f_code)
        for value in in_modules:
            if isinstance(value, type):
                self._name_methods(value, [value.__name__, *_declared_names(value)])
            elif type(value) is dict and len(value) <= _MAX_REGISTRY:
                self._name_entries(value)

    def _define(self, code: CodeType) -> Definition:
        code = original_code(code)
        if id(code) not in self._by_code:
            self._by_code[id(code)] = Definition(code, docstring=docstring_of(code) or "")
            if code.co_flags & inspect.CO_OPTIMIZED and code.co_name.isidentifier():  # not a module or a class's body
                self._name(code.co_name, self._by_code[id(code)])
            for inner in code.co_consts:
                if isinstance(inner, CodeType):
                    self._define(inner).parent = code
        return self._by_code[id(code)]

    def knows(self, code: CodeType) -> bool:
        return id(original_code(code)) in self._by_code

    def _name(self, name: str, definition: Definition) -> None:
        self._spellings.add(name)
        if all(known is not definition for known in self.by_name[simplified(name)]):
            self.by_name[simplified(name)].append(definition)

    def _name_methods(self, cls: type, names: Iterable[str]) -> None:
        """A tool may be a class, whose work is done by one of a few customary methods."""
        for method in (member for name, member in list(vars(cls).items()) if _ENTRY_METHODS.fullmatch(name)):
            function = inspect.unwrap(method) if isinstance(method, FunctionType | staticmethod) else None
            for name in names if _is_users_function(function) else ():
                self._name(name, self._define(cast(FunctionType, function).__code__))

    def _name_entries(self, registry: dict[Any, Any]) -> None:
        """A table from tools' names to functions that are called something else."""
        for name, value in list(registry.items()):
            if isinstance(name, str) and _is_users_function(value):
                self._name(name, self._define(value.__code__))

    def named(self, name: str) -> list[Definition]:
        """Frameworks often put a plugin's or a server's name in front of a tool's own."""
        own = re.split(r"__|[-.:/]", name)[-1]
        return self.by_name.get(simplified(name)) or self.by_name.get(simplified(own), [])

    def fitting(self, fits: Callable[[CodeType], bool]) -> list[Definition]:
        """None at all if so many fit that the test says nothing."""
        named = (each for each in self._by_code.values() if each.code.co_flags & inspect.CO_OPTIMIZED)
        found = [each for each in named if fits(each.code)]
        return found if len(found) <= _MAX_FITTING else []

    def described_in(self, prompt: str) -> dict[str, list[Definition]]:
        """The functions that a prompt lists as tools. Being mentioned is not enough, since many are named by plain words."""
        found = {}
        for name in sorted(self._spellings.intersection(re.findall(r"[^\W\d]\w+", prompt))):
            if matching := [d for d in self.by_name.get(simplified(name), ()) if _is_listed(name, d, prompt)]:
                found[name] = matching
        return found


def _declared_names(cls: type) -> list[str]:
    fields = vars(cls).get("__pydantic_fields__") or {}
    values = (getattr(fields.get(name), "default", vars(cls).get(name)) for name in _NAME_ATTRIBUTES)
    return [value for value in values if isinstance(value, str)]


def _is_listed(name: str, definition: Definition, prompt: str) -> bool:
    summary = definition.docstring.strip().partition("\n")[0]
    if len(summary) >= 8 and summary in prompt:
        return True
    start, label = r"^[\s*`>#\d.)-]*", r"(?i:\bname)[\"']?: ?[\"']?"
    with_parameters = rf"(?:{start}|\bdef ){name}[(\[]"
    # In a list such as "summary: three lines", only a name that is no plain word counts.
    in_a_list = rf"{start}{name}[`*]*(?::| -)" if "_" in name.strip("_") else with_parameters
    return bool(re.search(rf"{with_parameters}|{in_a_list}|{label}{name}\b", prompt, re.MULTILINE))
