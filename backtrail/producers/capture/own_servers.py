"""Knows the ports on which a whole program itself listens. What it says to itself there is no input, and is not recorded."""

import ipaddress
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

from backtrail.producers.port.gateway import HttpRequest
from backtrail.providers.reading import recognise

listening: dict[int, Any] = {}  # each socket's address, by its port
own_clients: WeakSet[Any] = WeakSet()  # the program's sockets that are connected to one of those


def is_on_loopback(host: object) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host.decode() if isinstance(host, bytes) else str(host))
        return address.is_loopback or address.is_unspecified
    return host in (None, "", "localhost", b"localhost")


def is_own_address(address: Any) -> bool:
    return bool(listening) and isinstance(address, tuple) and address[1] in listening and is_on_loopback(address[0])


def is_to_itself(request: HttpRequest) -> bool:
    """A model call is recorded wherever it goes."""
    if listening:
        with suppress(ValueError):
            url = urlsplit(request.url)
            return is_own_address((url.hostname, url.port)) and not recognise(*request[:2], request.body)
    return False


def is_own_client(peer: Any) -> bool:
    for client in list(own_clients):
        with suppress(OSError):
            if client.getsockname()[1] == peer[1]:
                return True
    return False
