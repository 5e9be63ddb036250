"""Makes a function of the user's into a tool once a model has been offered a tool of that name, or once it is
entered with the very arguments that a model has asked a tool for.

The function is taken over for the life of the process, but it is a tool only in a run that has made such an offer. So
a run is recorded alike whatever ran before it, and its replay, in a new process, finds the same tools.
"""

import gc
import inspect
import logging
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final

import wrapt

from backtrail.common.ownership import is_users_class, users_modules
from backtrail.producers.hooking.guard import Hook, contained
from backtrail.producers.hooking.interception import intercept, original_code, stub_for
from backtrail.producers.hooking.interpreter import replace_constant
from backtrail.producers.integration import library_forms
from backtrail.producers.port import boundary
from backtrail.producers.port.functions import code_version, named_arguments, signature_of
from backtrail.producers.port.gateway import Live, Memo, Scope, ToolCall
from backtrail.producers.port.origins import callers, is_users_frame
from backtrail.producers.port.scope import current, entered, process
from backtrail.producers.tool_finding.asked_calls import (
    could_take,
    is_the_very_call,
    offered_parameters,
    shares_a_value,
    takes_any_of,
)
from backtrail.producers.tool_finding.tool_search import Definition, Definitions
from backtrail.producers.tool_finding.tool_state import apply_changes, watching_state
from backtrail.producers.values.class_names import type_name
from backtrail.producers.values.encoding import encode_value
from backtrail.providers.base import Prompt, RequestedCall
from backtrail.providers.reading import content_text
from backtrail.schemas.loose_json import members, parse

_MAX_PROMPT_CHARS: Final = 200_000
_MAX_NAMES: Final = 4096

log = logging.getLogger("backtrail")


class _Finder:
    def __init__(self) -> None:
        self.named_in_settings: dict[str, str] = {}
        self._mutex = threading.RLock()
        self._definitions: Definitions | None = None
        self._module_counts = (0, 0)
        self._taken_over: dict[int, CodeType] = {}
        self._codes: dict[str, CodeType] = {}  # the same, by their identities
        self._found: dict[str, dict[str, str]] = {}

    def _forget_if_code_was_loaded(self) -> None:
        if len(sys.modules) != self._module_counts[0]:
            before, self._module_counts = self._module_counts, (len(sys.modules), len(users_modules()))
            if before[1] != self._module_counts[1]:
                self._definitions = None
                self._found.clear()

    def _take_over(self, definition: Definition) -> str:
        code = definition.code
        if id(code) not in self._taken_over:
            stub = stub_for(code, _FOUND_TOOL)
            # The search may be older than some of the functions that this definition has made.
            is_late = not (definition.functions or process.replays_an_older_run)
            made = gc.get_referrers(code) if "<locals>" in code.co_qualname or is_late else []
            for function in [*made, *(reference() for reference in definition.functions)]:
                if type(function) is FunctionType and function.__code__ is code:
                    function.__code__ = stub
            if definition.parent:
                replace_constant(definition.parent, code, stub)
            self._taken_over[id(code)] = self._codes[_identity(code)] = code
        return _identity(code)

    def tools(self, question: str, search: Callable[[Definitions], Mapping[str, list[Definition]]]) -> dict[str, str]:
        """The names of the tools that `search` finds, by their functions' identities. Answers are kept by `question`."""
        if len(sys.modules) == self._module_counts[0] and (known := self._found.get(question)) is not None:
            return known
        with self._mutex, entered(None):
            self._forget_if_code_was_loaded()
            if question not in self._found:
                if len(self._found) >= _MAX_NAMES:
                    self._found.clear()
                self._definitions = self._definitions or Definitions()
                found = search(self._definitions).items()
                self._found[question] = {self._take_over(d): name for name, definitions in found for d in definitions}
            return self._found[question]

    def code_of(self, identity: str) -> CodeType:
        return self._codes[identity]

    def has_seen(self, codes: Iterable[CodeType]) -> bool:
        return self._definitions is None or all(map(self._definitions.knows, codes))

    def forget(self) -> None:
        with self._mutex:
            self._definitions = None
            self._found.clear()


_finder = _Finder()


def _identity(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}:{code.co_qualname}"


def _users_running_code() -> list[CodeType]:
    return [frame.f_code for frame in filter(is_users_frame, callers())]


def _opening_text(prompt: Prompt) -> str:
    """Where an agent that calls tools through plain text lists them."""
    first = prompt.turns[:1]
    is_system = prompt.system or (first and members(first[0]).get("role") in ("system", "developer"))
    return content_text(prompt.system or first)[: _MAX_PROMPT_CHARS if is_system else _MAX_PROMPT_CHARS // 10]


def offer_tools(scope: Scope, prompt: Prompt) -> None:
    """A model is being sent this prompt."""
    scope.gateway.memo.prompts_sent += not scope.parent
    if scope.parent or "tools" not in process.integrations:
        return
    memo = scope.gateway.memo
    opening = prompt.system or next(iter(prompt.turns), None)
    if memo.tool_names.issuperset(prompt.tool_names) if prompt.tool_names else opening == memo.last_opening:
        return
    names = [name for name in prompt.tool_names if name and name not in memo.tool_names]
    text = "" if prompt.tool_names else _opening_text(prompt)
    memo.last_opening = opening if text else memo.last_opening
    question = f"named {names}" if names else f"described in {hash(text)}" if text else ""
    if not question or question in memo.tool_names:
        return
    memo.tool_names.update(names or [question])
    memo.tool_parameters.update(() if process.replays_an_older_run else offered_parameters(prompt.tools))
    with contained("the tools that a model was offered"):
        running = _users_running_code()
        if not _finder.has_seen(running):  # it was typed at a prompt, or compiled, since the search
            _finder.forget()
        found = _finder.tools(question, lambda known: {n: known.named(n) for n in names} or known.described_in(text))
        # What is asking the model is the agent, even if it shares a tool's name.
        asking = set(map(_identity, running))
        memo.offered_tools.update((identity, name) for identity, name in found.items() if identity not in asking)


def note_asked_calls(scope: Scope, calls: Sequence[RequestedCall]) -> None:
    """A model has answered with these calls."""
    if scope.parent or "tools" not in process.integrations or process.replays_an_older_run:
        return
    memo = scope.gateway.memo
    for call in calls:
        with contained("the tools that a model asked for"):
            asked = members(parse(call.arguments.encode("utf-8", "replace")))
            memo.asked_calls.append((call.name, asked))
            memo.asked_statements.extend(v.strip("; \n") for v in asked.values() if type(v) is str and " " in v)
            memo.tool_parameters.setdefault(call.name, set()).update(asked)
            if not _has_a_function_for(memo, call.name):
                _take_over_whatever_could_take(memo, asked)


def _has_a_function_for(memo: Memo, name: str) -> bool:
    """One of that name, whose parameters fit the tool's."""
    wanted = memo.tool_parameters.get(name, set())
    codes = (_finder.code_of(identity) for identity, each in list(memo.offered_tools.items()) if each == name)
    return any(not wanted or takes_any_of(code, wanted) for code in codes)


def _take_over_whatever_could_take(memo: Memo, asked: Mapping[str, Any]) -> None:
    found = _finder.tools(f"taking {sorted(asked)}", lambda known: {"": known.fitting(lambda c: could_take(c, asked))})
    if new := found.keys() - memo.maybe_tools:
        memo.maybe_tools |= new - set(map(_identity, _users_running_code()))


def _claim(memo: Memo, is_its_call: Callable[[str, dict[str, Any]], bool]) -> str | None:
    """The name of the first asked call that this is. It then counts as made."""
    for call in list(memo.asked_calls):
        if is_its_call(*call):
            with suppress(ValueError):  # another thread has just made it
                memo.asked_calls.remove(call)
            return call[0]
    return None


def _tool_name(scope: Scope, code: CodeType, given: Mapping[str, Any]) -> str | None:
    """None if the function is a helper in this call."""
    memo, identity, replay = scope.gateway.memo, _identity(code), scope.gateway.replay
    if name := memo.offered_tools.get(identity):
        wanted = memo.tool_parameters.get(name)
        if _claim(memo, lambda each, asked: each == name and shares_a_value(given, asked)):
            return name
        if not wanted or not given or takes_any_of(code, wanted):
            _claim(memo, lambda each, _: each == name)
            return name
        # Nothing in common but the name. It is the tool, with altered arguments, only if nothing else can be.
        return None if _has_a_function_for(memo, name) else _claim(memo, lambda each, _: each == name)

    def is_its_call(name: str, asked: dict[str, Any]) -> bool:
        is_free = not _has_a_function_for(memo, name) and (replay is None or replay.had_a_tool(name))
        return is_free and is_the_very_call(given, name, asked)

    name = _claim(memo, is_its_call)
    if (
        name
        and takes_any_of(code, memo.tool_parameters[name])
        and not any(value == name for value in given.values() if type(value) is str)
    ):
        memo.offered_tools[identity] = name  # so that it is the tool even when the code alters its arguments
    return name


def declare_tools(specs: Iterable[str]) -> None:
    """Make each MODULE:FUNCTION a tool in every run, from when the program has imported that module."""
    for spec in specs:
        module, _, path = spec.partition(":")
        wrapt.register_post_import_hook(partial(_declare, spec, path), module.removesuffix(".py").replace("/", "."))


def _declare(spec: str, path: str, module: ModuleType) -> None:
    try:
        function = inspect.unwrap(attrgetter(path)(module))
        intercept(function, _enter)
        _finder.named_in_settings[_identity(original_code(function.__code__))] = path.rpartition(".")[2]
    except (AttributeError, ValueError):
        log.warning("the `tools` setting names %s, which is no Python function", spec)


def _is_injected(value: object) -> bool:
    """A framework's context, or a client or connection: something that the model cannot have asked for."""
    package = type(value).__module__.partition(".")[0]
    if package == "builtins" and not callable(value):
        return False
    is_from_a_library = package not in sys.stdlib_module_names and not is_users_class(type(value))
    return (is_from_a_library and type_name(type(value)) not in library_forms()) or encode_value(value).lossy


def _enter(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    code, scope = function.__code__, current()
    identity, start = _identity(code), partial(function, *args, **kwargs)
    if scope is None or scope.parent:
        return start()
    memo, name = scope.gateway.memo, _finder.named_in_settings.get(identity)
    if not (name or identity in memo.offered_tools or identity in memo.maybe_tools):
        return start()
    given = named_arguments(signature_of(function), args, kwargs)
    if (name := name or _tool_name(scope, code, given)) is None:
        return start()
    is_method = code.co_argcount > 0 and code.co_varnames[0] == "self"
    reachable = {**given, "self": args[0]} if is_method else given
    arguments = {name: value for name, value in given.items() if not _is_injected(value)}
    own = inspect.unwrap(function)
    bound = MethodType(own, args[0]) if is_method and args[0] is not None else own
    call = ToolCall(
        name, arguments, version=code_version(code), is_found=True, function=bound, holder=reachable.get("self")
    )
    if code.co_flags & inspect.CO_GENERATOR:
        return boundary.through_generator(scope, call, start)
    if code.co_flags & inspect.CO_ASYNC_GENERATOR:
        return boundary.through_async_generator(scope, call, start)

    def run(ticket: Live) -> Any:
        with watching_state(ticket, call.name, function, reachable):
            return start()

    async def run_async(ticket: Live) -> Any:
        with watching_state(ticket, call.name, function, reachable):
            return await start()

    async def settled(crossing: Awaitable[boundary.Crossed]) -> Any:
        crossed = await crossing
        with contained(f"what {name} changes"):
            apply_changes(crossed.changes, function, reachable)
        return crossed.value

    if code.co_flags & inspect.CO_COROUTINE:
        return settled(boundary.through_async(scope, call, run_async))
    crossed = boundary.through(scope, call, run)
    apply_changes(crossed.changes, function, reachable)
    return settled(crossed.value) if crossed.pending else crossed.value


_FOUND_TOOL: Final = Hook("a tool that was found", _enter)
