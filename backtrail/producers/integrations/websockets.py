"""Captures WebSockets on an event loop: those of the `websockets` package, and of aiohttp.

Those on a blocking socket are seen by `sockets`. Either way `capture/websocket_client.py` follows the bytes.
"""

import socket
from functools import partial
from typing import Any, Final

from backtrail.producers.capture.connections import Connection, socket_call
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross_async
from backtrail.producers.port.gateway import Scope
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import current, current_replay, outside_run_async


def _scope() -> Scope | None:
    """In a replay a tool that is really run has its WebSockets to itself."""
    scope = current()
    return None if scope is None or (scope.parent and current_replay()) else scope


async def _connected(scope: Scope, host: object, connect: Function) -> Any:
    """What `connect` gave, or None in a replay. A failure to connect is replayed too."""
    made = []

    async def really() -> None:
        made.append(await outside_run_async(connect))

    await (really() if scope.parent else cross_async(scope, socket_call("connect", host), really, lambda: None))
    return next(iter(made), None)


def _creating_a_connection(create: Function) -> Function:
    async def captured(loop: Any, make_protocol: Function, host: Any = None, port: Any = None, **options: Any) -> Any:
        if (scope := _scope()) is None or not origin().library.startswith("websockets."):
            return await create(loop, make_protocol, host, port, **options)
        from backtrail.producers.integrations._tapped_protocols import TappedProtocol  # it imports asyncio

        far_end = None

        def tapped() -> TappedProtocol:
            return TappedProtocol(
                make_protocol(), lambda _: Connection((host, port), far_end, is_secure="ssl" in options)
            )

        made = await _connected(scope, host, partial(create, loop, tapped, host, port, **options))
        if made is None:
            near_end, far_end = socket.socketpair()
            made = await outside_run_async(create, loop, tapped, sock=near_end)
        return made[1].transport, made[1].inner

    return captured


def _patch_aiohttp(module: Any) -> None:
    def connecting(connect: Function) -> Function:
        async def captured(self: Any, request: Any, *args: Any, **options: Any) -> Any:
            if (scope := _scope()) is None or request.headers.get("upgrade", "").lower() != "websocket":
                return await connect(self, request, *args, **options)
            from backtrail.producers.integrations._tapped_protocols import TappedProtocol

            url, far_end = request.url, None
            made = await _connected(scope, url.host, partial(connect, self, request, *args, **options))
            if made is None:
                near_end, far_end = socket.socketpair()
                _, protocol = await outside_run_async(self._loop.create_connection, self._factory, sock=near_end)
                made = module.connector.Connection(self, request.connection_key, protocol, self._loop)
            connection = Connection((url.host, url.port), far_end, is_secure=request.is_ssl())
            tap, transport = TappedProtocol(made.protocol, lambda _: connection), made.protocol.transport
            made.protocol.transport = tap.tap(transport)
            transport.set_protocol(tap)
            return made

        return captured

    replace(module.TCPConnector, "connect", on_top=True)(connecting)


INTEGRATION: Final = Integration(
    name="websockets",
    versions="websockets 10 or later, websocket-client, and aiohttp 3.12 or later",
    patches={
        "asyncio.base_events": lambda module: replace(module.BaseEventLoop, "create_connection")(
            _creating_a_connection
        ),
        "uvloop": lambda module: replace(module.Loop, "create_connection")(_creating_a_connection),
        "aiohttp": _patch_aiohttp,
    },
)
