"""The responses of httpx2, httpx and requests as values, since handlers read them off the errors that carry them."""

import sys
from typing import Any, Final

TYPES: Final = ("httpx2:Response", "httpx:Response", "requests.models:Response")
_HEADERS: Final = ("content-type", "retry-after", "location", "link", "etag", "x-request-id")  # none is a credential


def response_fields(response: Any) -> dict[str, Any] | None:
    """None if the body has not been read, which reading it here would disturb."""
    content, request = vars(response).get("_content"), vars(response).get("_request") or vars(response).get("request")
    if not isinstance(content, bytes):
        return None
    headers = {name: response.headers[name] for name in _HEADERS if name in response.headers}
    method, url = (request.method, str(request.url)) if request else ("GET", "")
    return {"status_code": response.status_code, "headers": headers, "content": content, "method": method, "url": url}


def make_response(name: str, fields: dict[str, Any]) -> Any:
    """None if that library is not loaded."""
    module: Any = sys.modules.get(name.partition(":")[0]) if name in TYPES else None
    if module is None:
        return None
    if name.startswith("httpx"):
        request = module.Request(fields["method"], fields["url"])
        return module.Response(
            fields["status_code"], headers=fields["headers"], content=fields["content"], request=request
        )
    response = module.Response()
    response.status_code, response.url, response._content = fields["status_code"], fields["url"], fields["content"]
    response.headers.update(fields["headers"])
    response.encoding = sys.modules["requests.utils"].get_encoding_from_headers(response.headers)
    return response
