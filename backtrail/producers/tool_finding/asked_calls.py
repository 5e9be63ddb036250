"""Tells a tool from a helper by what the model asked for: the names of its arguments, and their values."""

import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from types import CodeType
from typing import Any, Final

from backtrail.schemas.loose_json import members, objects, parse, text_of

_NAME: Final = re.compile(r"(?:tool|function|fn)?_?name|tool")
_ARGUMENTS: Final = re.compile(r"(?:tool_|function_|fn_)?(?:arg(?:ument)?s|inputs?|param(?:eter)?s)")


def parameters_of(code: CodeType) -> set[str]:
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self", "cls"}


def offered_parameters(tools: Any) -> Iterator[tuple[str, set[str]]]:
    """The names in each offered tool's schema, where it has one."""
    for tool in objects(tools):
        described = members(tool.get("function")) or tool
        schema = members(described.get("parameters") or described.get("input_schema"))
        if names := set(members(schema.get("properties"))):
            yield text_of(described.get("name")), names


def takes_any_of(code: CodeType, names: Collection[str]) -> bool:
    return bool(code.co_flags & inspect.CO_VARKEYWORDS) or not parameters_of(code).isdisjoint(names)


def could_take(code: CodeType, asked: Mapping[str, Any]) -> bool:
    """Whether a function of any name could be the one that is given just these arguments, one by one or together."""
    own = parameters_of(code)
    is_a_dispatcher = any(map(_NAME.fullmatch, own)) and any(map(_ARGUMENTS.fullmatch, own))
    return not code.co_name.startswith("__") and (is_a_dispatcher or (bool(asked) and own >= asked.keys()))


def _is_same(given: Any, asked: Any) -> bool:
    """Only plain data is compared, since comparing any other object could run the agent's code."""
    if type(given) is str and isinstance(asked, dict):
        given = parse(given.encode("utf-8", "replace"))
    if type(given) is dict and isinstance(asked, dict):
        return given.keys() == asked.keys() and all(_is_same(given[name], value) for name, value in asked.items())
    if type(given) is list and isinstance(asked, list):
        return len(given) == len(asked) and all(map(_is_same, given, asked))
    return type(given) in (str, int, float, bool, type(None)) and bool(given == asked)


def is_the_very_call(given: Mapping[str, Any], name: str, asked: Mapping[str, Any]) -> bool:
    if asked and all(key in given and _is_same(given[key], value) for key, value in asked.items()):
        return True
    return all(any(_is_same(value, wanted) for value in given.values()) for wanted in (name, asked))


def shares_a_value(given: Mapping[str, Any], asked: Mapping[str, Any]) -> bool:
    return any(_is_same(value, wanted) for value in given.values() for wanted in (asked, *asked.values()))
