"""numpy's arrays and numbers."""

from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration

_MAX_ARRAY_BYTES: Final = 64 * 1024**2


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


INTEGRATION: Final = Integration(
    name="numpy",
    versions="numpy 2",
    forms={
        "numpy:ndarray": Form(_read_array, _make_array),
        **{f"numpy:{name}": _NUMBER for name in ("bool", "int32", "int64", "float32")},
    },
)
