"""LangGraph's checkpointers and stores, whatever they keep their data in, and its interrupts.

A read is a call, so a replay gets the conversation as it stood. A checkpoint's write is noted as a write to memory, and
a replay skips it. The ids of checkpoints are recorded too, since those of tasks and interrupts are made from them.

When a whole session is rehearsed, its checkpoints are kept in a saver in memory, so that each turn sees the last one's.
"""

import copy
import importlib
import inspect
import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Final

from backtrail.producers.capture.connection_settings import described as described_options
from backtrail.producers.hooking.guard import for_the_agent, unremembered
from backtrail.producers.hooking.interception import intercept
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.port.boundary import cross, cross_async, outermost_scope
from backtrail.producers.port.functions import is_async, named_arguments, signature_of
from backtrail.producers.port.gateway import Note, ToolCall
from backtrail.producers.port.scope import (
    current,
    current_lane,
    current_replay,
    entered,
    outside_run,
    outside_run_async,
)
from backtrail.schemas.bodies import OBSERVED, PAUSED, Memory
from backtrail.schemas.loose_json import members

_READS: Final = ("get_tuple", "get_transcript", "get_delta_channel_history")
_WRITES: Final = ("put", "put_writes", "setup", "delete_thread", "delete_for_runs", "copy_thread", "prune")
_CARRIED_WRITES: Final = ("put", "put_writes", "delete_thread")
_STORE_READS: Final = ("get", "search", "list_namespaces")
_STORE_WRITES: Final = ("put", "delete")
_TASK_IDS: Final = re.compile(r":[0-9a-f-]{36}")
_last_written: dict[str, Any] = {}  # in a replay, checkpoints by id


def _configurable(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return members(members(args[0] if args else kwargs.get("config")).get("configurable"))


def _read_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ToolCall:
    where = _configurable(args, kwargs)
    arguments = {
        "thread": str(where.get("thread_id")),
        "namespace": _TASK_IDS.sub("", where.get("checkpoint_ns") or ""),
    }
    return ToolCall("read" if name == "get_tuple" else name, arguments, role="checkpoint")


def _storable(value: Any) -> Any:
    """Some savers hand back the config that they were given, with the whole runtime in it."""
    if not hasattr(value, "pending_writes"):
        return value
    kept = ("thread_id", "checkpoint_ns", "checkpoint_id", "checkpoint_map")
    return value._replace(config={"configurable": {n: v for n, v in value.config["configurable"].items() if n in kept}})


def _as_this_replay_wrote_it(value: Any) -> Any:
    """Otherwise a change to the graph's own code would be hidden by the state that the original saved."""
    written = _last_written.get(value.checkpoint["id"]) if hasattr(value, "pending_writes") else None
    return value._replace(checkpoint=written) if written else value


def _carried_saver(saver: Any) -> Any:
    """The one that stands in for this saver, if checkpoints are being carried from turn to turn."""
    replay = current_replay()
    if replay is None or replay.carried is None or getattr(saver, "_stands_in", False):
        return None
    if "langgraph" not in replay.carried:
        memory = outside_run(importlib.import_module, "langgraph.checkpoint.memory").InMemorySaver(serde=saver.serde)
        memory._stands_in, memory._threads = True, set()
        replay.carried["langgraph"] = memory
    return replay.carried["langgraph"]


def _is_known_to(memory: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return memory is not None and str(_configurable(args, kwargs).get("thread_id")) in memory._threads


def _seeded(memory: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], recorded: Any) -> Any:
    """A thread's first read comes from the recording, since the thread may be older than the session."""
    if memory is None or name != "get_tuple":
        return _as_this_replay_wrote_it(recorded)
    memory._threads.add(str(_configurable(args, kwargs).get("thread_id")))
    if recorded is not None:
        place = {"checkpoint_ns": "", **recorded.config["configurable"], "checkpoint_id": None}
        versions = recorded.checkpoint["channel_versions"]
        saved = outside_run(memory.put, {"configurable": place}, recorded.checkpoint, recorded.metadata, versions)
        for task, writes in groupby(recorded.pending_writes or (), itemgetter(0)):
            outside_run(memory.put_writes, saved, [write[1:] for write in writes], task)
    return recorded


def _reading(name: str, method: Function) -> Function:
    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (scope := current()) is None:
            return method(self, *args, **kwargs)
        if _is_known_to(memory := _carried_saver(self), args, kwargs):
            return outside_run(getattr(memory, name), *args, **kwargs)
        values = []

        def real() -> Any:
            values.append(outside_run(method, self, *args, **kwargs))
            return _storable(values[0])

        recorded = cross(scope, _read_call(name, args, kwargs), real, lambda: None)
        return values[0] if values else _seeded(memory, name, args, kwargs, recorded)

    async def captured_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (scope := current()) is None:
            return await method(self, *args, **kwargs)
        if _is_known_to(memory := _carried_saver(self), args, kwargs):
            return outside_run(getattr(memory, name), *args, **kwargs)
        values = []

        async def real() -> Any:
            values.append(await outside_run_async(method, self, *args, **kwargs))
            return _storable(values[0])

        recorded = await cross_async(scope, _read_call(name, args, kwargs), real, lambda: None)
        return values[0] if values else _seeded(memory, name, args, kwargs, recorded)

    return captured_async if is_async(method) else captured


def _listing(method: Function) -> Function:
    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (scope := current()) is None:
            return method(self, *args, **kwargs)
        if _is_known_to(memory := _carried_saver(self), args, kwargs):
            return iter(outside_run(lambda: list(memory.list(*args, **kwargs))))
        call = _read_call("list", args, kwargs)

        def real() -> Any:
            return for_the_agent(list, unremembered(method)(self, *args, **kwargs))

        return iter(cross(scope, call, lambda: outside_run(real), list))

    def captured_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = _read_call("list", args, kwargs)

        async def real() -> list[Any]:
            with entered(None):
                return [item async for item in method(self, *args, **kwargs)]

        async def items() -> AsyncIterator[Any]:
            scope, memory = current(), _carried_saver(self)
            if _is_known_to(memory, args, kwargs):
                listed = outside_run(lambda: list(memory.list(*args, **kwargs)))
            else:
                listed = await (cross_async(scope, call, real, list) if scope else real())
            for item in listed:
                yield item

        return items()

    return captured_async if inspect.isasyncgenfunction(inspect.unwrap(method)) else captured


def _noted(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Note a write, and return what a replay answers in its place."""
    if name != "put":
        return None
    where, checkpoint = _configurable(args, kwargs), args[1] if args[1:] else kwargs["checkpoint"]
    if scope := current():
        scope.gateway.note(scope, Note(Memory(name="checkpoint", access="write", schema_version=str(checkpoint["v"]))))
    if current_replay():
        _last_written[checkpoint["id"]] = copy.deepcopy(checkpoint)
    place = {"thread_id": where.get("thread_id"), "checkpoint_ns": where.get("checkpoint_ns", "")}
    return {"configurable": {**place, "checkpoint_id": checkpoint["id"]}}


def _tell_the_gate(saver: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """A later run goes on from the last checkpoint of each thread, as it does after a pause for approval."""
    if (replay := current_replay()) is None or name == "put_writes":
        return
    if name == "put":
        where, checkpoint = _read_call(name, args, kwargs).arguments, args[1] if args[1:] else kwargs["checkpoint"]
        kept = [
            type(saver).__name__.removeprefix("Async"),
            dict(where),
            _last_written[checkpoint["id"]]["channel_values"],
        ]
        replay.passed_over("the last checkpoint that LangGraph saves", str(where), kept)
    else:
        replay.passed_over("how it sets up or clears LangGraph's tables", f"{name} {args}", [name, *args, dict(kwargs)])


def _in_a_replay(saver: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name not in _CARRIED_WRITES or (memory := _carried_saver(saver)) is None:
        answer = _noted(name, args, kwargs)
        _tell_the_gate(saver, name, args, kwargs)
        return answer
    return outside_run(getattr(memory, name), *args, **kwargs)


def _writing(name: str, method: Function) -> Function:
    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_stands_in", False):
            return method(self, *args, **kwargs)
        if current_replay():
            return _in_a_replay(self, name, args, kwargs)
        result = outside_run(method, self, *args, **kwargs)
        _noted(name, args, kwargs)
        return result

    async def captured_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        if current_replay():
            return _in_a_replay(self, name, args, kwargs)
        result = await outside_run_async(method, self, *args, **kwargs)
        _noted(name, args, kwargs)
        return result

    return captured_async if is_async(method) else captured


def _settings_of(store: Any) -> list[str]:
    options = {name: getattr(store, name, None) for name in ("ttl_config", "index_config")}
    return described_options({"kind": type(store).__name__.removeprefix("Async"), **options})


def _using_the_store(name: str, method: Function) -> Function:
    def described(self: Any, args: Any, kwargs: Any) -> ToolCall:
        arguments = named_arguments(signature_of(method), (self, *args), kwargs)
        effect, settings = OBSERVED if name in _STORE_WRITES else "", partial(_settings_of, self)
        return ToolCall(f"store {name}", arguments, role="checkpoint", effect=effect, settings=settings)

    def captured(self: Any, *args: Any, **kwargs: Any) -> Any:
        real, scope = partial(outside_run, method, self, *args, **kwargs), current()
        return cross(scope, described(self, args, kwargs), real, lambda: None) if scope else real()

    async def captured_async(self: Any, *args: Any, **kwargs: Any) -> Any:
        real, scope = partial(outside_run_async, method, self, *args, **kwargs), current()
        return await (cross_async(scope, described(self, args, kwargs), real, lambda: None) if scope else real())

    return captured_async if is_async(method) else captured


def _patch_family(base: Any, wrappers: Mapping[str, Callable[[Function], Function]]) -> None:
    """Wrap these methods, and their async twins, in a class and in every subclass that it has or will have."""

    def patch(cls: Any) -> None:
        for name, wrap in wrappers.items():
            for spelling in (name, f"a{name}"):
                if inspect.isfunction(vars(cls).get(spelling)):
                    replace(cls, spelling)(wrap)
        for subclass in cls.__subclasses__():
            patch(subclass)

    def on_subclass(cls: Any, /, **options: Any) -> None:
        super(base, cls).__init_subclass__(**options)
        patch(cls)

    patch(base)
    base.__init_subclass__ = classmethod(on_subclass)


def _patch_checkpointers(module: Any) -> None:
    reads, writes = ({n: partial(wrap, n) for n in names} for wrap, names in ((_reading, _READS), (_writing, _WRITES)))
    _patch_family(module.BaseCheckpointSaver, {**reads, **writes, "list": _listing})


def _patch_stores(module: Any) -> None:
    uses = {name: partial(_using_the_store, name) for name in (*_STORE_READS, *_STORE_WRITES)}
    _patch_family(module.BaseStore, {**uses, "setup": partial(_writing, "setup")})


def _patch_ids(module: Any) -> None:
    def drawn(real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Carried checkpoints are told apart by the order of their ids, which recorded and fresh ones would mix up.
        if (scope := outermost_scope()) is None or (scope.gateway.replay and scope.gateway.replay.carried is not None):
            return real(*args, **kwargs)
        slot = f"uuid6 {current_lane(scope).name}"
        scope.gateway.memo.counts[slot] += 1
        name = f"uuid6#{scope.gateway.memo.counts[slot]}"
        return module.UUID(scope.gateway.library_read(scope, name, "langgraph", lambda: str(real(*args, **kwargs))))

    intercept(module.uuid6, drawn)


def _patch_graphs(module: Any) -> None:
    """A thread is a session. Every way of running a graph settles its options here first."""

    def noting_the_thread(defaults: Function) -> Function:
        def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
            if scope := current():
                scope.gateway.label(session=_configurable(args, kwargs).get("thread_id"))
            return defaults(self, *args, **kwargs)

        return noted

    if hasattr(module.Pregel, "_defaults"):  # a replay does not depend on it
        replace(module.Pregel, "_defaults")(noting_the_thread)


def _slotted(module: str, name: str, *slots: str) -> dict[str, Form]:
    def make(_: Any, fields: Fields) -> Any:
        value = object.__new__(getattr(sys.modules[module], name))
        for slot in slots:
            setattr(value, slot, fields.get(slot))
        return value

    return {f"{module}:{name}": Form(lambda value: {slot: getattr(value, slot, None) for slot in slots}, make)}


_ITEM_SLOTS: Final = ("value", "key", "namespace", "created_at", "updated_at")

INTEGRATION: Final = Integration(
    name="langgraph",
    versions="LangGraph 1",
    patches={
        "langgraph.checkpoint.base": _patch_checkpointers,
        "langgraph.checkpoint.base.id": _patch_ids,
        "langgraph.pregel": _patch_graphs,
        "langgraph.store.base": _patch_stores,
    },
    forms={
        **_slotted("langgraph.types", "Send", "node", "arg", "timeout"),
        **_slotted("langgraph.store.base", "Item", *_ITEM_SLOTS),
        **_slotted("langgraph.store.base", "SearchItem", *_ITEM_SLOTS, "score"),
    },
    endings={"langgraph.errors:GraphBubbleUp": PAUSED},
)
