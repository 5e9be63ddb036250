"""`serve`."""

from argparse import Namespace
from functools import partial

from backtrail.cli.operating import log_as_a_service
from backtrail.deployment import open_deployment
from backtrail.errors import MissingExtraError


def serve(arguments: Namespace) -> int:
    try:
        from backtrail.console.server import run_server
    except ImportError:
        raise MissingExtraError("console", "the console") from None
    log_as_a_service()
    run_server(open_deployment(), arguments.host, arguments.port, arguments.grpc_port, partial(print, flush=True))
    return 0
