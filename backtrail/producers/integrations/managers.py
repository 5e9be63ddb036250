"""Lets a whole program talk to its own `multiprocessing` managers. What passes is no input, and is not recorded.

They listen on Unix sockets. A replay may open none, since one could lead to any server on the machine, so there they
listen on the replay's own loopback network.
"""

import os
from typing import Any, Final

from backtrail.producers.capture import own_servers
from backtrail.producers.hooking.patching import Function, replace
from backtrail.producers.integration import Integration
from backtrail.producers.port.boundary import cross
from backtrail.producers.port.gateway import ToolCall
from backtrail.producers.port.scope import current_replay, default_scope, outside_run, process
from backtrail.schemas.bodies import NEEDS_LOOPBACK

_OWN_HOST: Final = "127.0.0.77"  # tells a manager's address from that of any other server on loopback


def _is_a_managers(address: Any) -> bool:
    """`multiprocessing` keeps the sockets that it names itself in a temporary folder of its own."""
    if isinstance(address, tuple):
        return current_replay() is not None and address[0] == _OWN_HOST
    return isinstance(address, str) and os.path.basename(os.path.dirname(address)).startswith("pymp-")


def _listening(listen: Function) -> Function:
    def captured(self: Any, address: Any = None, family: Any = None, *args: Any, **kwargs: Any) -> Any:
        if address is not None or family is not None or (replay := current_replay()) is None:
            return listen(self, address, family, *args, **kwargs)
        replay.need_loopback()
        return outside_run(listen, self, (_OWN_HOST, 0), None, *args, **kwargs)

    return captured


def _connecting(connect: Function) -> Function:
    def captured(address: Any) -> Any:
        if not ((run := default_scope()) and _is_a_managers(address)):
            return connect(address)
        if run.gateway.replay:
            own_servers.listening[address[1]] = address
        elif not run.gateway.memo.counts[NEEDS_LOOPBACK]:
            run.gateway.memo.counts[NEEDS_LOOPBACK] += 1
            cross(run, ToolCall(NEEDS_LOOPBACK, {"for": "a manager"}, role="socket", incidental=True), lambda: None)
        return outside_run(connect, address)

    return captured


def _patch(module: Any) -> None:
    if process.is_the_agent:
        replace(module, "SocketClient")(_connecting)
        if current_replay():
            replace(module.Listener, "__init__")(_listening)


INTEGRATION: Final = Integration(
    name="managers", versions="the standard library", patches={"multiprocessing.connection": _patch}
)
