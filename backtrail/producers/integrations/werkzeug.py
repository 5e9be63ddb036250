"""Werkzeug and Flask: a response is recorded, and a run that returns a streaming one lasts until its body ends."""

from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.integrations._own_responses import read_own_response


def _read_response(response: Any) -> Fields | None:
    parts = response.response
    is_whole = type(parts) in (list, tuple) and all(isinstance(part, bytes) for part in parts)
    return read_own_response(response, b"".join(parts) if is_whole else None)


def _make_response(library: Any, fields: Fields) -> Any:
    return library.Response(fields["content"], fields["status_code"], fields["headers"])


INTEGRATION: Final = Integration(
    name="werkzeug",
    versions="any Werkzeug",
    forms={
        f"{module}:Response": Form(_read_response, _make_response)
        for module in ("werkzeug.wrappers.response", "flask.wrappers")
    },
    streamed_bodies={"werkzeug.wrappers.response": "response"},
)
