"""The values of requests. Its calls are captured beneath it, in urllib3."""

from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration
from backtrail.producers.values.http_messages import read_request, read_response


def _make_prepared_request(requests: Any, fields: Fields) -> Any:
    request = requests.PreparedRequest()
    request.method, request.url = fields["method"], fields["url"]
    return request


def _make_response(requests: Any, fields: Fields) -> Any:
    response = requests.Response()
    response.status_code, response.url, response._content = fields["status_code"], fields["url"], fields["content"]
    response.headers.update(fields["headers"])
    response.encoding = requests.utils.get_encoding_from_headers(response.headers)
    response.request = _make_prepared_request(requests, fields)
    return response


INTEGRATION: Final = Integration(
    name="requests",
    versions="requests 2",
    forms={
        "requests.models:Response": Form(read_response, _make_response),
        "requests.models:PreparedRequest": Form(read_request, _make_prepared_request),
    },
)
