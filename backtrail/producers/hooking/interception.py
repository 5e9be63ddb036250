"""Takes over a Python function in place, so that every reference to it is caught, however early it was taken.

The function's code is replaced by a stub with the same name, docstring, parameters, kind and free variables, so that
frameworks which inspect it see no difference. The stub hands the original function and the call's arguments to a hook.
"""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, Final

from backtrail.producers.hooking.guard import Hook

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # the original, args and kwargs

_MARK: Final = "backtrail: the handler goes here"
_DOCSTRING_MARK: Final = "backtrail: the docstring goes here"
_HAS_DOCSTRING: Final = getattr(inspect, "CO_HAS_DOCSTRING", 0)  # before 3.14, a first constant that is text is one
_BODIES: Final = {
    0: "return {call}",
    inspect.CO_COROUTINE: "return await {call}",
    inspect.CO_GENERATOR: "return (yield from {call})",
    inspect.CO_ASYNC_GENERATOR: """_bt_inner = {call}
        _bt_advance, _bt_given = _bt_inner.asend, None
        while True:
            try:
                _bt_item = await _bt_advance(_bt_given)
            except StopAsyncIteration:
                return
            try:
                _bt_advance, _bt_given = _bt_inner.asend, (yield _bt_item)
            except BaseException as _bt_error:
                _bt_advance, _bt_given = _bt_inner.athrow, _bt_error""",
}
_KINDS: Final = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class _Entry:
    """Stands among a stub's constants."""

    def __init__(self, code: CodeType, hook: Hook) -> None:
        self.code, self.hook = code, hook

    def enter(self, carrier: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`carrier` is a lambda of the stub's, which brings the globals and the closure of the function that was called."""
        original = FunctionType(self.code, carrier.__globals__, None, None, carrier.__closure__)
        run = self.hook.run_async if self.code.co_flags & inspect.CO_COROUTINE else self.hook.run
        return run(original, args, kwargs)


def unwrapped(function: Any) -> Any:
    """What lies within a `partial` and its decorators."""
    function = function.func if isinstance(function, partial) else function
    return inspect.unwrap(function) if hasattr(function, "__wrapped__") else function


def original_code(code: CodeType) -> CodeType:
    """The code that a stub stands for. Any other code stands for itself."""
    for constant in code.co_consts:
        if isinstance(constant, _Entry):
            return constant.code
    return code


def _parameters(code: CodeType) -> tuple[str, str, str]:
    """As source: the parameter list, and the expressions that pass them all on as args and as kwargs."""
    names = iter(code.co_varnames)
    positional, keywords = list(islice(names, code.co_argcount)), list(islice(names, code.co_kwonlyargcount))
    rest = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    options = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    only = code.co_posonlyargcount
    declared = [*positional[:only], *(["/"] if only else []), *positional[only:]]
    declared += [*(rest or (["*"] if keywords else [])), *keywords, *options]
    args = "".join(f"{name}, " for name in positional + rest)
    kwargs = ", ".join([*(f"{name!r}: {name}" for name in keywords), *options])
    return ", ".join(declared), f"({args})", f"{{{kwargs}}}"


def docstring_of(code: CodeType) -> str | None:
    """What a function that is made from this code gets as its `__doc__`."""
    first = code.co_consts[0] if code.co_consts else None
    return first if isinstance(first, str) and (not _HAS_DOCSTRING or code.co_flags & _HAS_DOCSTRING) else None


def stub_for(code: CodeType, hook: Hook) -> CodeType:
    """For a coroutine function the hook must return an awaitable, and for a generator a generator of that kind."""
    declared, args, kwargs = _parameters(code)
    free, kind = ", ".join(code.co_freevars), code.co_flags & _KINDS
    call = f"{_MARK!r}.enter(lambda: [{free}], {args}, {kwargs})"
    keyword = "async def" if kind in (inspect.CO_COROUTINE, inspect.CO_ASYNC_GENERATOR) else "def"
    docstring = docstring_of(code)
    body = ("" if docstring is None else f"{_DOCSTRING_MARK!r}\n        ") + _BODIES[kind].format(call=call)
    source = f"def outer({free}):\n    {keyword} stub({declared}):\n        {body}"
    stub = compile(source, code.co_filename, "exec", optimize=0)
    for _ in ("outer", "stub"):
        stub = next(constant for constant in stub.co_consts if isinstance(constant, CodeType))
    marks = {_MARK: _Entry(code, hook), _DOCSTRING_MARK: docstring}
    return stub.replace(
        co_consts=tuple(marks.get(each, each) if isinstance(each, str) else each for each in stub.co_consts),
        co_flags=stub.co_flags | code.co_flags & inspect.CO_ITERABLE_COROUTINE,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=code.co_firstlineno,
        co_linetable=_all_on_first_line(stub),
    )


def _all_on_first_line(code: CodeType) -> bytes:
    """A location table that puts the whole stub on the function's first line, which is what a traceback should show."""
    units, same_line_no_columns = len(code.co_code) // 2, 0x80 | 13 << 3
    return b"".join(bytes((same_line_no_columns | min(units - at, 8) - 1, 0)) for at in range(0, units, 8))


def intercept(function: Any, handler: Handler) -> None:
    if original_code(function.__code__) is function.__code__:
        hook = Hook(f"{function.__module__}.{function.__qualname__}", handler)
        function.__code__ = stub_for(function.__code__, hook)
