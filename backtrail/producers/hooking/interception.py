"""Takes over a Python function in place, so that every reference to it is caught, however early it was taken.

The function's code is replaced by a stub with the same name, parameters, kind and free variables, so that frameworks
which inspect it see no difference. The stub hands the original function and the call's arguments to a handler.
"""

import ctypes
import inspect
from collections.abc import Callable
from itertools import islice
from types import CodeType, FunctionType
from typing import Any, Final

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # the original, args and kwargs

_MARK: Final = "backtrail: the handler goes here"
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

    def __init__(self, code: CodeType, handler: Handler) -> None:
        self.code, self.handler = code, handler

    def enter(self, carrier: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`carrier` is a lambda of the stub's, which brings the globals and the closure of the function that was called."""
        original = FunctionType(self.code, carrier.__globals__, None, None, carrier.__closure__)
        return self.handler(original, args, kwargs)


def original_code(code: CodeType) -> CodeType:
    """The code that a stub stands for. Any other code stands for itself."""
    return next((constant.code for constant in code.co_consts if isinstance(constant, _Entry)), code)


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


def stub_for(code: CodeType, handler: Handler) -> CodeType:
    """For a coroutine function the handler must return an awaitable, and for a generator a generator of that kind."""
    declared, args, kwargs = _parameters(code)
    free, kind = ", ".join(code.co_freevars), code.co_flags & _KINDS
    call = f"{_MARK!r}.enter(lambda: [{free}], {args}, {kwargs})"
    keyword = "async def" if kind in (inspect.CO_COROUTINE, inspect.CO_ASYNC_GENERATOR) else "def"
    source = f"def outer({free}):\n    {keyword} stub({declared}):\n        {_BODIES[kind].format(call=call)}"
    stub = compile(source, code.co_filename, "exec")
    for _ in ("outer", "stub"):
        stub = next(constant for constant in stub.co_consts if isinstance(constant, CodeType))
    return stub.replace(
        co_consts=tuple(_Entry(code, handler) if constant == _MARK else constant for constant in stub.co_consts),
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
        function.__code__ = stub_for(function.__code__, handler)


def replace_constant(parent: CodeType, old: CodeType, new: CodeType) -> None:
    """Make the functions that `parent` defines from now on use `new`, even in a frame that is already running.

    Such a frame reads its constants from this very tuple, so it is changed in place. `old` is never freed.
    """
    constants = parent.co_consts
    slots: Any = (ctypes.py_object * len(constants)).from_address(id(constants) + tuple.__basicsize__)
    for position, constant in enumerate(constants):
        if constant is old and ctypes.c_void_p.from_buffer(slots, position * tuple.__itemsize__).value == id(old):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
            slots[position] = new
