"""What can be known of a function, or of a framework's tool, without calling it."""

import functools
import inspect
import linecache
import sys
import tokenize
from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import PurePath
from typing import Any

from backtrail.producers.hooking.interception import original_code, unwrapped
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.values.identity import content_sha256


def framework_call(name: str, arguments: Any, call_id: Any, *, function: Any = None, schema: Any = None) -> ToolCall:
    """Its version is that of the tool's function or, where the framework hides that, of its schema.

    Leave out of `arguments` what the framework injects (state, context, dependencies): the model did not ask for that.
    """
    version = source_version(function) if function else content_sha256(schema)[:16] if schema else ""
    named = arguments if isinstance(arguments, dict) else {"input": arguments}
    return ToolCall(name, named, version=version, call_id=str(call_id or ""), is_found=True, function=function)


@functools.lru_cache(maxsize=4096)
def code_version(code: Any) -> str:
    """Of the text that `inspect.getsource` gives. That function first resolves the path of every module that is loaded."""
    try:
        lines = inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :])
    except (tokenize.TokenError, SyntaxError):
        return ""
    return sha256("".join(lines).encode("utf-8", "replace")).hexdigest()[:16] if lines else ""


def source_version(function: Any) -> str:
    """A hash of the function's own source, or "" if there is none to read."""
    code = getattr(unwrapped(function), "__code__", None)
    return code_version(original_code(code)) if code else ""


def name_of(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


def import_name(function: Any) -> str:
    """MODULE:FUNCTION, or "" if it cannot be imported by a name."""
    module, name = (str(getattr(function, attribute, "")) for attribute in ("__module__", "__qualname__"))
    if module == "__main__":
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec else PurePath(source_file(function)).stem
    return f"{module}:{name}" if name.isidentifier() and all(map(str.isidentifier, module.split("."))) else ""


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def source_file(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return str(code.co_filename) if code else ""


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _if_each_is_given_once(signature: inspect.Signature, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The usual call of a plain function, for which `bind` is many times as slow."""
    parameters = signature.parameters
    if len(args) + len(kwargs) != len(parameters) or "self" in parameters or "cls" in parameters:
        return None
    named = dict(zip(parameters, args, strict=False))
    for name, parameter in parameters.items():
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or (name in named) == (name in kwargs):
            return None
        if name in kwargs:
            named[name] = kwargs[name]
    return named


def named_arguments(signature: inspect.Signature | None, args: Any, kwargs: Any) -> dict[str, Any]:
    """Arguments by name, so that position or keyword makes no difference and redaction rules can name them."""
    if signature and (plain := _if_each_is_given_once(signature, args, kwargs)) is not None:
        return plain
    try:
        bound = signature.bind(*args, **kwargs).arguments if signature else None
    except TypeError:
        bound = None  # the call itself is about to raise this
    if signature is None or bound is None:
        return {**({"*": list(args)} if args else {}), **kwargs}
    named: dict[str, Any] = {}
    for position, (name, value) in enumerate(bound.items()):
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            named.update(value)
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            named["*"] = list(value)
        elif position or name not in ("self", "cls"):
            named[name] = value
    return named


def call_with(function: Callable[..., Any], named: Mapping[str, Any]) -> Any:
    """The reverse of `named_arguments`. A function whose parameters have other names gets the values in order."""
    names = list(named)
    if "*" in named:
        star = names.index("*")
        return function(*(named[n] for n in names[:star]), *named["*"], **{n: named[n] for n in names[star + 1 :]})
    try:
        if signature := signature_of(function):
            signature.bind(**named)
    except TypeError:
        return function(*named.values())
    return function(**named)
