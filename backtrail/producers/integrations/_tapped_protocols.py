"""Stands between an event loop's transport and its protocol, and shows a `Connection` the bytes, after any TLS."""

import asyncio
from collections.abc import Callable
from typing import Any

from backtrail.producers.capture.connections import Connection
from backtrail.producers.hooking.guard import contained


class TappedTransport:
    def __init__(self, real: Any, tap: "TappedProtocol") -> None:
        self.real, self._tap = real, tap

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def write(self, data: Any) -> None:
        connection = self._tap.connection
        with contained("what was sent on a socket"):
            if connection and data:
                connection.sending(bytes(data))
        if not (connection and connection.is_replayed):
            self.real.write(data)

    def writelines(self, pieces: Any) -> None:
        self.write(b"".join(pieces))

    def get_protocol(self) -> Any:
        return self._tap.inner

    def set_protocol(self, protocol: Any) -> None:
        if isinstance(protocol, asyncio.BufferedProtocol):
            self.real.set_protocol(protocol)
        self._tap.inner = protocol


class TappedProtocol(asyncio.Protocol):
    def __init__(self, inner: Any, connection_for: Callable[[Any], Connection | None]) -> None:
        """`connection_for` is given the real transport."""
        self.inner, self._connection_for = inner, connection_for
        self.connection: Connection | None = None
        self.transport: Any = None

    def tap(self, transport: Any) -> Any:
        self.transport = TappedTransport(transport, self)
        with contained("a connection"):
            self.connection = self._connection_for(transport)
        return self.transport

    def connection_made(self, transport: Any) -> None:
        self.inner.connection_made(self.tap(transport))

    def _received(self, data: bytes) -> None:
        with contained("what was received on a socket"):
            if self.connection:
                self.connection.received(bytes(data))

    def data_received(self, data: bytes) -> None:
        self._received(data)
        self.inner.data_received(data)

    def eof_received(self) -> Any:
        self._received(b"")
        return self.inner.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        with contained("the end of a connection"):
            if self.connection:
                self.connection.failed(error) if error else self.connection.closed()
        self.inner.connection_lost(error)

    def pause_writing(self) -> None:
        self.inner.pause_writing()

    def resume_writing(self) -> None:
        self.inner.resume_writing()
