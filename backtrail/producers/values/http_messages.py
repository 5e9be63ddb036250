"""What is kept of a request or a response that a tool returns or that an error carries, whichever library made it."""

from typing import Any, Final

from backtrail.producers.integration import Fields

_HEADERS: Final = ("content-type", "retry-after", "location", "link", "etag", "x-request-id")  # none is a credential


def read_request(request: Any) -> Fields:
    return {"method": request.method, "url": str(request.url)} if request else {"method": "GET", "url": ""}


def read_response(response: Any) -> Fields | None:
    content, request = vars(response).get("_content"), vars(response).get("_request") or vars(response).get("request")
    return {**fields_of(response, content), **read_request(request)} if isinstance(content, bytes) else None


def fields_of(response: Any, content: bytes) -> Fields:
    headers = {name: response.headers[name] for name in _HEADERS if name in response.headers}
    return {"status_code": response.status_code, "headers": headers, "content": content}
