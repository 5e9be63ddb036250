"""What is kept of a request or a response that a tool returns or that an error carries, whichever library made it."""

from typing import Any, Final

from backtrail.producers.integration import Fields
from backtrail.producers.port.scope import process

_HEADERS: Final = ("content-type", "retry-after", "location", "link", "etag", "x-request-id")  # none is a credential


def read_request(request: Any) -> Fields:
    return {"method": request.method, "url": str(request.url)} if request else {"method": "GET", "url": ""}


def read_response(response: Any) -> Fields | None:
    content, request = vars(response).get("_content"), vars(response).get("_request") or vars(response).get("request")
    return {**_fields_of(response, content), **read_request(request)} if isinstance(content, bytes) else None


def read_own_response(response: Any, content: object) -> Fields | None:
    """One that a web framework is about to send. Older runs kept only its type."""
    return _fields_of(response, content) if isinstance(content, bytes) and not process.replays_an_older_run else None


def _fields_of(response: Any, content: bytes) -> Fields:
    headers = {name: response.headers[name] for name in _HEADERS if name in response.headers}
    return {"status_code": response.status_code, "headers": headers, "content": content}
