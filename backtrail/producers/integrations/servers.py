"""Captures a server that a whole program starts: which port it got, and what visitors sent to it.

A replay has a loopback network of its own, in which the server really listens and the recorded visitors come again.
"""

import errno
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from backtrail.producers.capture import own_servers
from backtrail.producers.capture.connections import Connection, by_socket
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross, outermost_scope
from backtrail.producers.port.gateway import Scope, ToolCall
from backtrail.producers.port.origins import origin
from backtrail.producers.port.scope import current, default_scope, outside_run, process
from backtrail.schemas.bodies import NEEDS_LOOPBACK

_INTERNET: Final = (socket.AF_INET, socket.AF_INET6)


def _binding(bind: Function) -> Function:
    def captured(self: Any, address: Any) -> Any:
        scope = outermost_scope()
        if scope is None or self.family not in _INTERNET or not isinstance(address, tuple) or origin().is_housekeeping:
            return bind(self, address)

        def real() -> int:
            bind(self, address)
            return int(self.getsockname()[1])

        call = ToolCall(NEEDS_LOOPBACK, {"host": address[0], "port": address[1]}, role="socket", incidental=True)
        port = cross(scope, call, real, lambda: address[1])
        if replay := scope.gateway.replay:
            replay.need_loopback()
            outside_run(bind, self, (address[0] if own_servers.is_on_loopback(address[0]) else "", port, *address[2:]))
        return None

    return captured


def _listening(listen: Function) -> Function:
    def captured(self: Any, *args: Any) -> Any:
        listen(self, *args)
        _note_listening(self)

    return captured


def _note_listening(listener: Any) -> None:
    if listener.family in _INTERNET and outermost_scope():
        own_servers.listening[listener.getsockname()[1]] = listener.getsockname()


def _visit(port: int, peer: Any) -> Connection | None:
    scope = default_scope()
    if scope is None or port not in own_servers.listening or not isinstance(peer, tuple):
        return None
    if own_servers.is_own_client(peer):
        return Connection.to_itself()
    return Connection.of_a_visitor(scope, port, peer[1])


def _accepting(accept: Function) -> Function:
    def captured(self: Any) -> Any:
        accepted, peer = accept(self)
        if self.family in _INTERNET and (connection := _visit(self.getsockname()[1], peer)):
            by_socket[accepted] = connection
        return accepted, peer

    return captured


def _closing(close: Function) -> Function:
    def captured(self: Any, *args: Any) -> Any:
        if own_servers.listening and self.fileno() >= 0 and self.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            own_servers.listening.pop(self.getsockname()[1], None)
        return close(self, *args)

    return captured


def _probing(connect: Function) -> Function:
    """Programs ask whether a port is in use with `connect_ex`."""

    def captured(self: Any, address: Any) -> Any:
        scope = outermost_scope()
        if own_servers.is_own_address(address):
            own_servers.own_clients.add(self)
        elif scope and self.family in _INTERNET and self.gettimeout() != 0:
            call = ToolCall("probe", {"address": list(address[:2])}, role="socket", incidental=True)
            result = cross(scope, call, partial(outside_run, connect, self, address), lambda: errno.ECONNREFUSED)
            by_socket[self] = Connection.unfollowed(address[:2])
            return result
        return connect(self, address)

    return captured


def _patch_socket(module: Any) -> None:
    hooks: dict[str, Callable[[Function], Function]] = {"bind": _binding, "listen": _listening, "accept": _accepting}
    for name, hook in (hooks | {"close": _closing, "connect_ex": _probing}).items() if process.is_the_agent else ():
        replace(module.socket, name)(hook)


def _creating_a_server(create: Function) -> Function:
    """uvloop listens and accepts in native code."""

    async def captured(loop: Any, make_protocol: Function, *args: Any, **options: Any) -> Any:
        scope: Scope | None = current()
        if scope is None or scope.parent:
            return await create(loop, make_protocol, *args, **options)
        from backtrail.producers.integrations._tapped_protocols import TappedProtocol  # it imports asyncio

        def visit(transport: Any) -> Connection | None:
            return _visit(transport.get_extra_info("sockname")[1], transport.get_extra_info("peername"))

        def tapped() -> Any:
            protocol = make_protocol()
            if hasattr(protocol, "get_buffer") or options.get("ssl"):
                scope.gateway.uncaptured("a visitor whose protocol is not plain HTTP/1", "Put it behind a proxy.")
                return protocol
            return TappedProtocol(protocol, visit)

        server = await create(loop, tapped, *args, **options)
        for listener in server.sockets:
            _note_listening(listener)
        return server

    return captured


def _patch_uvloop(module: Any) -> None:
    if process.is_the_agent:
        replace(module.Loop, "create_server")(_creating_a_server)


INTEGRATION: Final = Integration(
    name="servers",
    versions="the standard library, and any uvloop",
    patches={"socket": _patch_socket, "uvloop": _patch_uvloop},
)
