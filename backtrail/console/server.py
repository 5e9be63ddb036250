"""Runs the console."""

import logging
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn

from backtrail.console.access import is_loopback
from backtrail.console.app import make_app
from backtrail.console.grpc_intake import start_grpc
from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError, InputError
from backtrail.producers.log.shipper import Shipper

_HTTP_PORT, _GRPC_PORT = 4318, 4317  # OTLP's
_DRAIN_S = 5
_SWITCH_S = 0.0005  # a page waits this long after each read or query while another thread verifies a large run
_MAX_CONNECTIONS = 64  # each may hold a request of the full size


def _drain(deployment: Deployment) -> None:
    while True:
        time.sleep(_DRAIN_S)
        try:
            deployment.catch_up()
        except (BacktrailError, OSError) as error:
            logging.getLogger("backtrail").warning("%s", error)


def run_server(
    deployment: Deployment, host: str, port: int, grpc_port: int | None, announce: Callable[[str], object]
) -> None:
    """With no `grpc_port`, a console on the standard port also takes gRPC's standard port, if that is free."""
    if not (is_loopback(host) or deployment.settings.needs_signing_in):
        raise InputError(
            f"serving on {host} needs tokens or the `oidc` setting; make a token with `backtrail keys token`"
        )
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}; choose another with --port") from None
    app, named = make_app(deployment), f"[{host}]" if ":" in host else host
    lines = [f"The console is at http://{named}:{listener.getsockname()[1]}"]
    if grpc_port is not None or port == _HTTP_PORT:
        try:
            address = f"{named}:{_GRPC_PORT if grpc_port is None else grpc_port}"
            app.state.grpc, taken = start_grpc(deployment.settings, app.state.intake, address)
            lines.append(f"OTLP over gRPC is taken at {named}:{taken}")
        except InputError as error:
            if grpc_port is not None:
                raise
            logging.getLogger("backtrail").warning("%s", error)
    if deployment.settings.kafka:
        Shipper(deployment.settings, app.state.intake.spool).start()
    else:
        threading.Thread(target=_drain, args=(deployment,), daemon=True).start()
    sys.setswitchinterval(_SWITCH_S)
    announce("\n".join(lines))
    uvicorn.Server(
        uvicorn.Config(app, log_level="warning", limit_concurrency=_MAX_CONNECTIONS, server_header=False)
    ).run([listener])
