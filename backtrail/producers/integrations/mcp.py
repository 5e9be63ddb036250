"""Captures an MCP client's requests. In a replay its transports connect to nothing, and no server is started."""

import importlib
import os
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any, Final
from weakref import WeakKeyDictionary

from backtrail.producers.capture.circumstances import MCP_SERVER
from backtrail.producers.capture.own_variables import variables_given
from backtrail.producers.capture.scripts import hashes_of_scripts, note_scripts
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross_async, tool_scope
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current_replay, entered, outside_run, outside_run_async, process
from backtrail.producers.redaction.secret_names import is_secret_variable
from backtrail.schemas.keys import short_hash

# What a session learns as it opens. A client that is held open asks once, and then relies on the answers in every run.
_HANDSHAKE: Final = (
    "initialize",
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "ping",
)
_learned: "WeakKeyDictionary[Any, dict[str, tuple[ToolCall, Any]]]" = WeakKeyDictionary()  # by session
_servers_scripts: dict[str, str] = {}  # the hashes of those that this process has started, by path
# The local server that this task has just started, and that its next session will speak to.
_starting: ContextVar[Mapping[str, Any]] = ContextVar("backtrail.mcp_server")
_servers: "WeakKeyDictionary[Any, Mapping[str, Any]]" = WeakKeyDictionary()  # by session, as a call's circumstances


def _note_start(arguments: Sequence[str], env: Mapping[str, str] | None) -> None:
    """A path counts by its last part, since the rest differs from one machine to the next."""
    words = [os.path.basename(word) if os.path.isabs(word) else word for word in map(str, arguments)]
    plain = [word for before, word in pairwise(["", *words]) if not any(map(_names_a_secret, (before, word)))]
    with entered(None), replay.comparing() if (replay := current_replay()) else nullcontext():
        variables = variables_given(env or {})
    _starting.set({MCP_SERVER: short_hash(repr((plain, variables.pop("variables", "")))), **variables})


def _names_a_secret(word: str) -> bool:
    return word.startswith("--") and is_secret_variable(word.partition("=")[0].lstrip("-"))


def _call(method: str, params: Any) -> ToolCall:
    given = {name: value for name, value in (params or {}).items() if name != "_meta"}
    if method == "tools/call":
        return ToolCall(str(given.get("name")), given.get("arguments") or {}, role="mcp", is_found=True)
    asked = {} if method == "initialize" else given  # it names the client's version, which is not the agent's doing
    return ToolCall(f"mcp.{method}", asked, role="mcp", version="protocol", incidental=method in _HANDSHAKE)


def _unanswered(call: ToolCall) -> Any:
    if call.name == "mcp.ping":
        return {}
    if replay := current_replay():
        replay.lack(f"the answer to {call.name}: that session was opened before the agent was defined")
    return None


def patch_session(module: Any) -> None:
    process.calls_before_the_run.append(
        lambda: [pair for session in list(_learned.values()) for pair in session.values()]
    )

    @replace(module.ClientSession, "_run_middleware")
    def _(send: Function) -> Function:
        async def captured(self: Any, method: str, params: Any, options: Any, write: Any) -> Any:
            real, scope = partial(send, self, method, params, options, write), tool_scope()
            if self not in _servers:
                _servers[self] = _starting.get({})
                _starting.set({})
            if method.startswith("notifications/") or not (scope or method in _HANDSHAKE):
                return await real()
            call = _call(method, params)
            if scope and not call.incidental:
                call = call._replace(circumstances=partial(dict, _servers[self]))
                note_scripts(scope.gateway, _servers_scripts)
            answer = await (cross_async(scope, call, real, partial(_unanswered, call)) if scope else real())
            if call.incidental and method != "ping":
                _learned.setdefault(self, {})[f"{method} {call.arguments}"] = (call, answer)
            return answer

        return captured

    @replace(module.ClientSession, "__aexit__")
    def _(close: Function) -> Function:
        async def forgetting(self: Any, *args: Any) -> Any:
            _learned.pop(self, None)
            return await close(self, *args)

        return forgetting


@asynccontextmanager
async def _no_transport(on_opening: Callable[[], object] = tuple) -> AsyncIterator[tuple[Any, Any]]:
    on_opening()
    streams = importlib.import_module("anyio").create_memory_object_stream
    (silent, incoming), (outgoing, unread) = streams(0), streams(float("inf"))
    with silent, incoming, outgoing, unread:
        yield incoming, outgoing


def _offline(connect: Function) -> Function:
    return lambda *args, **kwargs: _no_transport() if current_replay() else connect(*args, **kwargs)


def _unrecorded(method: Function) -> Function:
    """The transport's own traffic is the captured request again, one layer down."""

    async def unrecorded(*args: Any, **kwargs: Any) -> Any:
        return await outside_run_async(method, *args, **kwargs)

    return unrecorded


def patch_stdio(module: Any) -> None:
    @replace(module, "stdio_client")
    def _(connect: Function) -> Function:
        def offline(server: Any, *args: Any, **kwargs: Any) -> Any:
            if not current_replay():
                return connect(server, *args, **kwargs)
            return _no_transport(
                partial(_note_start, server.args, module.get_default_environment() | (server.env or {}))
            )

        return offline

    @replace(module, "_create_platform_compatible_process")
    def _(start: Function) -> Function:
        async def unrecorded(*args: Any, **kwargs: Any) -> Any:
            if "command" in kwargs:
                _servers_scripts.update(hashes_of_scripts([kwargs["command"], *kwargs["args"]], kwargs.get("cwd")))
                _note_start(kwargs["args"], kwargs.get("env"))
            return await outside_run_async(start, *args, **kwargs)

        return unrecorded


def patch_http(module: Any) -> None:
    replace(module, "streamable_http_client")(_offline)
    for name in ("post_writer", "handle_get_stream", "terminate_session", "_handle_post_request"):
        replace(module.StreamableHTTPTransport, name)(_unrecorded)


def patch_sse(module: Any) -> None:
    replace(module, "sse_client")(_offline)
    replace(module, "request_within_origin")(_unrecorded)

    @replace(module, "sse_within_origin")
    def _(listen: Function) -> Function:
        @asynccontextmanager
        async def unrecorded(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async with AsyncExitStack() as stack:  # only the opening is unrecorded: the agent runs inside the block
                yield await _unrecorded(stack.enter_async_context)(listen(*args, **kwargs))

        return unrecorded


def _from_version_2_4(patch: Callable[[Any], None], module: Any) -> None:
    """An earlier one is left alone. Its servers are then recorded as any program or HTTP server is."""
    version = outside_run(importlib.import_module("importlib.metadata").version, "mcp")
    if process.replays_an_older_run or not re.match(r"1\.|2\.[0-3](?!\d)", version):
        patch(module)


INTEGRATION: Final = Integration(
    name="mcp",
    versions="mcp 2.4",
    is_in_version_1=True,
    patches={
        "mcp.client.session": partial(_from_version_2_4, patch_session),
        "mcp.client.sse": partial(_from_version_2_4, patch_sse),
        "mcp.client.stdio": partial(_from_version_2_4, patch_stdio),
        "mcp.client.streamable_http": partial(_from_version_2_4, patch_http),
    },
)
