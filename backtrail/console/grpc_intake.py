"""OTLP over gRPC. It shares the limits, the tokens and the spool of the intake over HTTP."""

from concurrent.futures import ThreadPoolExecutor
from typing import Final

import grpc
from fastapi import HTTPException

from backtrail.console.access import authenticate
from backtrail.console.intake import MAX_REQUEST_BYTES, PROTOBUF, Intake
from backtrail.errors import BacktrailError, InputError
from backtrail.reading.asker import NotAllowedError
from backtrail.settings import Settings

_SERVICE: Final = "opentelemetry.proto.collector.trace.v1.TraceService"
_MAX_REQUESTS_AT_ONCE: Final = 4  # each may be of the full size; the others wait unread
_CODES: Final = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def start_grpc(settings: Settings, intake: Intake, address: str) -> tuple[grpc.Server, int]:
    """The server, which stops when it is dropped, and the port that it took."""

    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            authorization = str(dict(context.invocation_metadata()).get("authorization", ""))
            who = authenticate(settings, authorization)
            who.require("ingest")
            return bytes(intake.receive(who.tenant or settings.own_tenant, body, PROTOBUF, "").body)
        except HTTPException as error:
            context.abort(_CODES[error.status_code], error.detail)
        except NotAllowedError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except InputError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except BacktrailError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    server = grpc.server(
        ThreadPoolExecutor(_MAX_REQUESTS_AT_ONCE),
        [grpc.method_handlers_generic_handler(_SERVICE, {"Export": grpc.unary_unary_rpc_method_handler(export)})],
        # By default gRPC shares a port that is taken, and would get only some of the spans sent to it.
        options=[("grpc.max_receive_message_length", MAX_REQUEST_BYTES), ("grpc.so_reuseport", 0)],
    )
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"cannot take OTLP over gRPC on {address}; choose another port with --grpc-port") from None
    server.start()
    return server, port
