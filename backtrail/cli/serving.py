"""`serve`."""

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
