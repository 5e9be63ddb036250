"""Forms for the library types that tools often return, or that their errors carry. No library is ever imported."""

import sys
from collections.abc import Callable
from typing import Any, Final, NamedTuple

Fields = dict[str, Any]
_HEADERS: Final = ("content-type", "retry-after", "location", "link", "etag", "x-request-id")  # none is a credential
_MAX_ARRAY_BYTES: Final = 64 * 1024**2


class Form(NamedTuple):
    read: Callable[[Any], Fields | None]  # None if the value cannot be read without disturbing it
    make: Callable[[Any, Fields], Any]  # takes the library's top module


def _read_request(request: Any) -> Fields:
    return {"method": request.method, "url": str(request.url)} if request else {"method": "GET", "url": ""}


def _make_httpx_request(httpx: Any, fields: Fields) -> Any:
    return httpx.Request(fields["method"], fields["url"])


def _make_prepared_request(requests: Any, fields: Fields) -> Any:
    request = requests.PreparedRequest()
    request.method, request.url = fields["method"], fields["url"]
    return request


def _read_response(response: Any) -> Fields | None:
    content, request = vars(response).get("_content"), vars(response).get("_request") or vars(response).get("request")
    if not isinstance(content, bytes):
        return None
    headers = {name: response.headers[name] for name in _HEADERS if name in response.headers}
    return {"status_code": response.status_code, "headers": headers, "content": content, **_read_request(request)}


def _make_httpx_response(httpx: Any, fields: Fields) -> Any:
    request = _make_httpx_request(httpx, fields)
    return httpx.Response(fields["status_code"], headers=fields["headers"], content=fields["content"], request=request)


def _make_requests_response(requests: Any, fields: Fields) -> Any:
    response = requests.Response()
    response.status_code, response.url, response._content = fields["status_code"], fields["url"], fields["content"]
    response.headers.update(fields["headers"])
    response.encoding = requests.utils.get_encoding_from_headers(response.headers)
    response.request = _make_prepared_request(requests, fields)
    return response


def _make_process(subprocess: Any, fields: Fields) -> Any:
    return subprocess.CompletedProcess(*(fields[name] for name in ("args", "returncode", "stdout", "stderr")))


def _read_row(row: Any) -> Fields:
    """Each value stands under its column's name, where redaction's field rules look. Names can repeat."""
    return {"columns": [{name: value} for name, value in zip(row.keys(), row, strict=True)]}


def _make_row(sqlite3: Any, fields: Fields) -> Any:
    """A row takes its names from a cursor. They are quoted, and the database is in memory."""
    names, values = zip(*(pair for column in fields["columns"] for pair in column.items()), strict=True)
    columns = ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in names)
    connection = sqlite3.connect(":memory:")
    try:
        return sqlite3.Row(connection.execute(f"SELECT {columns}"), values)
    finally:
        connection.close()


def _read_array(array: Any) -> Fields | None:
    """Numbers only: redaction could not see into an array of text."""
    if array.dtype.kind not in "biufc" or array.nbytes > _MAX_ARRAY_BYTES:
        return None
    return {"dtype": array.dtype.str, "shape": list(array.shape), "data": array.tobytes()}


def _make_array(numpy: Any, fields: Fields) -> Any:
    return numpy.frombuffer(fields["data"], str(fields["dtype"])).reshape(fields["shape"]).copy()


_NUMBER: Final = Form(
    lambda number: {"dtype": number.dtype.str, "value": number.item()},
    lambda numpy, fields: numpy.dtype(str(fields["dtype"])[:3]).type(fields["value"]),
)

FORMS: Final[dict[str, Form]] = {
    **{f"{name}:Response": Form(_read_response, _make_httpx_response) for name in ("httpx2", "httpx")},
    **{f"{name}:Request": Form(_read_request, _make_httpx_request) for name in ("httpx2", "httpx")},
    "requests.models:Response": Form(_read_response, _make_requests_response),
    "requests.models:PreparedRequest": Form(_read_request, _make_prepared_request),
    "subprocess:CompletedProcess": Form(vars, _make_process),
    "sqlite3:Row": Form(_read_row, _make_row),
    "numpy:ndarray": Form(_read_array, _make_array),
    **{f"numpy:{name}": _NUMBER for name in ("bool", "int32", "int64", "float32")},
}
VALIDATION_ERROR: Final = "pydantic_core._pydantic_core:ValidationError"


def make_value(name: str, fields: Fields) -> Any:
    """None if that library is not loaded."""
    module = sys.modules.get(name.partition(":")[0].partition(".")[0])
    return FORMS[name].make(module, fields) if module else None


def make_validation_error(fields: Fields) -> BaseException | None:
    """pydantic's error can be neither subclassed nor given attributes, so it is built from its parts."""
    core: Any = sys.modules.get("pydantic_core")
    if core is None:
        return None
    lines = []
    for line in fields["errors"]:
        try:
            core.PydanticKnownError(line["type"], line.get("ctx"))
        except (KeyError, TypeError):
            line = {**line, "type": core.PydanticCustomError(line["type"], line["msg"])}
        lines.append(line)
    error: BaseException = core.ValidationError.from_exception_data(fields["title"], lines)
    return error
