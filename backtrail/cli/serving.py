"""`serve`, `mcp` and `sidecar`."""

import threading
from argparse import Namespace
from functools import partial

from backtrail.cli.operating import log_as_a_service
from backtrail.deployment import open_deployment
from backtrail.errors import InputError, MissingExtraError


def serve(arguments: Namespace) -> int:
    try:
        from backtrail.console.server import run_server
    except ImportError:
        raise MissingExtraError("console", "the console") from None
    log_as_a_service()
    host, port = arguments.host, arguments.port
    if arguments.listen:
        named, _, number = arguments.listen.rpartition(":")
        if not number.isdecimal():
            raise InputError("--listen takes [HOST:]PORT, such as 4318 or 127.0.0.1:4318")
        host, port = named.strip("[]") or host, int(number)
    run_server(open_deployment(), host, port, arguments.grpc_port, partial(print, flush=True))
    return 0


def mcp(arguments: Namespace) -> int:
    try:
        from backtrail.assistant.server import serve_on_standard_streams
    except ImportError:
        raise MissingExtraError("mcp", "the MCP server") from None
    serve_on_standard_streams(open_deployment())
    return 0


def sidecar(arguments: Namespace) -> int:
    from backtrail.operations.services import stop_on_signals
    from backtrail.producers.node.sidecar import run_sidecar
    from backtrail.settings import load_settings

    log_as_a_service()
    stop_on_signals(stop := threading.Event())
    run_sidecar(load_settings(), arguments.listen, stop, partial(print, flush=True))
    return 0
