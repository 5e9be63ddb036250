"""numpy's arrays and scalars."""

from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration

_MAX_ARRAY_BYTES: Final = 64 * 1024**2
_SCALARS: Final = (
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "bool_", "longlong", "ulonglong", "float16", "float32", "float64", "complex64", "complex128"),
    *("str_", "bytes_", "datetime64", "timedelta64"),
)


def _read_array(array: Any) -> Fields | None:
    """Text is kept as text, where redaction can see it."""
    if array.nbytes > _MAX_ARRAY_BYTES or array.dtype.kind not in "biufcmMOSU":
        return None
    content = {"items": array.ravel().tolist()} if array.dtype.kind in "OSU" else {"data": array.tobytes()}
    return {"dtype": array.dtype.str, "shape": list(array.shape), **content}


def _make_array(numpy: Any, fields: Fields) -> Any:
    if "data" in fields:
        return numpy.frombuffer(fields["data"], str(fields["dtype"])).reshape(fields["shape"]).copy()
    array = numpy.empty(len(fields["items"]), str(fields["dtype"]))
    for position, item in enumerate(fields["items"]):
        array[position] = item
    return array.reshape(fields["shape"])


def _read_scalar(scalar: Any) -> Fields:
    return {"dtype": scalar.dtype.str, "value": str(scalar) if scalar.dtype.kind == "M" else _item(scalar)}


def _item(scalar: Any) -> Any:
    return (scalar.astype("int64") if scalar.dtype.kind == "m" else scalar).item()


def _make_scalar(numpy: Any, fields: Fields) -> Any:
    return numpy.array(fields["value"], str(fields["dtype"]))[()]


INTEGRATION: Final = Integration(
    name="numpy",
    versions="numpy 1.24 or later",
    forms={
        "numpy:ndarray": Form(_read_array, _make_array),
        **{f"numpy:{name}": Form(_read_scalar, _make_scalar) for name in _SCALARS},
    },
)
