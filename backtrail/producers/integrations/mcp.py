"""Captures an MCP client's requests. In a replay its transports connect to nothing, and no server is started."""

import importlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Final

from backtrail.producers.integration import Integration
from backtrail.producers.runtime.boundary import through_async, tool_scope
from backtrail.producers.runtime.gateway import ToolCall
from backtrail.producers.runtime.patching import Function, replace
from backtrail.producers.runtime.scope import entered, process


def patch_session(module: Any) -> None:
    @replace(module.ClientSession, "_run_middleware")
    def _(send: Function) -> Function:
        async def captured(self: Any, method: str, params: Any, options: Any, write: Any) -> Any:
            scope = tool_scope()
            if scope is None or method.startswith("notifications/"):
                return await send(self, method, params, options, write)
            given = {name: value for name, value in (params or {}).items() if name != "_meta"}
            if method == "tools/call":
                call = ToolCall(str(given.get("name")), given.get("arguments") or {}, "mcp")
            else:  # the handshake names the client's version, which is no part of what the agent asked
                call = ToolCall(f"mcp.{method}", {} if method == "initialize" else given, "mcp", version="protocol")
            return (await through_async(scope, call, lambda _: send(self, method, params, options, write))).value

        return captured


@asynccontextmanager
async def _no_transport() -> AsyncIterator[tuple[Any, Any]]:
    streams = importlib.import_module("anyio").create_memory_object_stream
    (silent, incoming), (outgoing, unread) = streams(0), streams(float("inf"))
    with silent, incoming, outgoing, unread:
        yield incoming, outgoing


def _offline(connect: Function) -> Function:
    return lambda *args, **kwargs: _no_transport() if process.replay else connect(*args, **kwargs)


def _beneath(method: Function) -> Function:
    """The transport's own traffic is the captured request again, one layer down."""

    async def unrecorded(*args: Any, **kwargs: Any) -> Any:
        with entered(None):
            return await method(*args, **kwargs)

    return unrecorded


def patch_stdio(module: Any) -> None:
    replace(module, "stdio_client")(_offline)
    replace(module, "_create_platform_compatible_process")(_beneath)


def patch_http(module: Any) -> None:
    replace(module, "streamable_http_client")(_offline)
    for name in ("post_writer", "handle_get_stream", "terminate_session", "_handle_post_request"):
        replace(module.StreamableHTTPTransport, name)(_beneath)


def patch_sse(module: Any) -> None:
    replace(module, "sse_client")(_offline)
    replace(module, "request_within_origin")(_beneath)

    @replace(module, "sse_within_origin")
    def _(listen: Function) -> Function:
        @asynccontextmanager
        async def unrecorded(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            async with AsyncExitStack() as stack:  # only the opening is beneath: the agent runs inside the block
                yield await _beneath(stack.enter_async_context)(listen(*args, **kwargs))

        return unrecorded


INTEGRATION: Final = Integration(
    name="mcp",
    versions="mcp 2",
    patches={
        "mcp.client.session": patch_session,
        "mcp.client.sse": patch_sse,
        "mcp.client.stdio": patch_stdio,
        "mcp.client.streamable_http": patch_http,
    },
)
