"""Runs the console."""

import logging
import socket
import threading
import time
from collections.abc import Callable

import uvicorn

from backtrail.console.access import is_loopback
from backtrail.console.app import make_app
from backtrail.deployment.base import Deployment
from backtrail.errors import BacktrailError, InputError
from backtrail.producers.log.shipper import Shipper

_DRAIN_S = 5
_MAX_CONNECTIONS = 64  # each may hold a request of the full size


def _drain(deployment: Deployment) -> None:
    while True:
        time.sleep(_DRAIN_S)
        try:
            deployment.catch_up()
        except (BacktrailError, OSError) as error:
            logging.getLogger("backtrail").warning("%s", error)


def run_server(deployment: Deployment, host: str, port: int, announce: Callable[[str], object]) -> None:
    if not (is_loopback(host) or deployment.settings.tokens):
        raise InputError(f"serving on {host} needs tokens; make one with `backtrail keys token`")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}; choose another with --port") from None
    app = make_app(deployment)
    if deployment.settings.kafka:
        Shipper(deployment.settings, app.state.intake.spool).start()
    else:
        threading.Thread(target=_drain, args=(deployment,), daemon=True).start()
    announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
    uvicorn.Server(
        uvicorn.Config(app, log_level="warning", limit_concurrency=_MAX_CONNECTIONS, server_header=False)
    ).run([listener])
