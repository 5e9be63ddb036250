"""`backtrail sidecar`: records the runs of the Node.js services on this machine, or in this pod."""

import logging
import os
import socket
import socketserver
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from backtrail.errors import BacktrailError, FormatError, InputError
from backtrail.producers.capture.own_servers import is_on_loopback
from backtrail.producers.node.protocol import Message, framed, messages_in
from backtrail.producers.node.recording import RecordingBridge
from backtrail.producers.recording.process_recorder import Recorder
from backtrail.settings import Settings

_MAX_CONNECTIONS: Final = 256
_DRAINING_S: Final = 5  # after it is told to stop, for its services to end their runs

log = logging.getLogger("backtrail")


def _reply_to(bridge: RecordingBridge, message: Message) -> list[Message]:
    """One bad message costs only its own run a gap."""
    try:
        return [reply] if "op" in (reply := bridge.take(message)) else []
    except Exception as error:
        why = str(error) if isinstance(error, BacktrailError) else f"a message `{message['op'][:40]}` is malformed"
        log.warning("%s", why)
        if recording := bridge.runs.get(str(message.get("run"))):
            recording.hook_failed(f"the message `{message['op'][:40]}` from Node.js", error)
        is_awaited = message["op"] in ("score", "finish") or message.get("isOver")
        return [{"op": "refused", "why": why}, *[{"op": "stored", "run": message.get("run")}] * bool(is_awaited)]


def _listening(address: str, handler: type[socketserver.BaseRequestHandler]) -> socketserver.ThreadingTCPServer:
    host, _, port = address.rpartition(":")
    place: Any = (host.strip("[]") or "127.0.0.1", int(port)) if port.isdecimal() and "/" not in address else address
    if isinstance(place, tuple) and (place[0] in ("0.0.0.0", "::") or not is_on_loopback(place[0])):
        raise InputError(
            "the sidecar is sent secrets, and asks for no token, so it listens only on loopback or on a socket's file"
        )
    with suppress(OSError, TypeError):
        if stat.S_ISSOCK(os.stat(place).st_mode):  # which an earlier sidecar left
            os.unlink(place)

    class Server(socketserver.ThreadingTCPServer):
        address_family = (
            socket.AF_UNIX if isinstance(place, str) else socket.AF_INET6 if ":" in place[0] else socket.AF_INET
        )
        allow_reuse_address = daemon_threads = True

    try:
        return Server(place, handler)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {address}: {error}") from None


def run_sidecar(settings: Settings, address: str, stop: threading.Event, announce: Callable[[str], object]) -> None:
    recorder, connections, changed = Recorder(settings), set[socket.socket](), threading.Condition()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            bridge = RecordingBridge(recorder)
            with changed:
                if len(connections) >= _MAX_CONNECTIONS:
                    return
                connections.add(self.connection)
            try:
                for message in messages_in(self.rfile):  # type: ignore[arg-type]
                    for reply in _reply_to(bridge, message):
                        with suppress(OSError):  # what it sent before it went is still to be read
                            self.wfile.write(framed(reply))
                    if not bridge.hello:
                        break
            except (OSError, FormatError) as error:
                log.warning("a connection was dropped: %s", error)
            finally:
                for run in list(bridge.runs):
                    bridge.abandon(run)
                with changed:
                    connections.discard(self.connection)
                    changed.notify_all()

    with _listening(address, Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        bound = server.socket.getsockname()
        announce(f"The sidecar listens at {bound if isinstance(bound, str) else f'{bound[0]}:{bound[1]}'}")
        stop.wait()
        server.shutdown()
    with changed:
        changed.wait_for(lambda: not connections, _DRAINING_S)
        for connection in connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
        changed.wait_for(lambda: not connections, _DRAINING_S)
    recorder.leave()
