"""pandas' frames, series, indexes and times. A column stands under its name, where redaction's field rules look."""

from typing import Any, Final

from backtrail.producers.integration import Fields, Form, Integration

_MAX_CELLS: Final = 2_000_000


def _read_values(values: Any) -> Fields:
    """Of a series or an index."""
    if str(values.dtype) == "category":
        kinds = values.array
        return {"codes": kinds.codes.tolist(), "categories": kinds.categories, "ordered": bool(kinds.ordered)}
    is_text = str(values.dtype) in ("str", "string")
    return {"dtype": str(values.dtype), "values": values.to_numpy(object).tolist() if is_text else values.tolist()}


def _make_values(pandas: Any, fields: Fields) -> Any:
    if "codes" in fields:
        return pandas.Categorical.from_codes(fields["codes"], fields["categories"], fields["ordered"])
    return pandas.Series(fields["values"], dtype=str(fields["dtype"])).array


def _make_series_of(pandas: Any, fields: Fields, **options: Any) -> Any:
    values = _make_values(pandas, fields)
    return pandas.Series(values, dtype=fields.get("dtype"), **options)


def _read_frame(frame: Any) -> Fields | None:
    if frame.size > _MAX_CELLS:
        return None
    columns = [_read_values(frame.iloc[:, position]) for position in range(frame.shape[1])]
    data = [{str(name): column.pop("values", None)} for name, column in zip(frame.columns, columns, strict=True)]
    return {"data": data, "types": columns, "columns": frame.columns, "index": frame.index}


def _make_frame(pandas: Any, fields: Fields) -> Any:
    length, columns = len(fields["index"]), {}
    for position, (named, described) in enumerate(zip(fields["data"], fields["types"], strict=True)):
        (values,) = named.values()
        if isinstance(values, str):  # the whole column was redacted
            described, values = {"dtype": "object"}, [values] * length
        columns[position] = _make_series_of(pandas, {**described, "values": values})
    frame = pandas.DataFrame(columns, index=range(length))
    frame.index, frame.columns = fields["index"], fields["columns"]
    return frame


def _read_series(series: Any) -> Fields | None:
    return {**_read_values(series), "index": series.index, "name": series.name} if series.size <= _MAX_CELLS else None


def _make_series(pandas: Any, fields: Fields) -> Any:
    return _make_series_of(pandas, fields, index=fields["index"], name=fields["name"])


def _read_index(index: Any) -> Fields:
    if index.nlevels > 1:
        return {"levels": [index.get_level_values(level) for level in range(index.nlevels)]}
    if type(index).__name__ == "RangeIndex":
        return {"range": range(index.start, index.stop, index.step), "name": index.name}
    return {**_read_values(index), "name": index.name, "frequency": getattr(index, "freqstr", None)}


def _make_index(pandas: Any, fields: Fields) -> Any:
    if "levels" in fields:
        return pandas.MultiIndex.from_arrays(fields["levels"])
    if "range" in fields:
        return pandas.RangeIndex(fields["range"], name=fields["name"])
    index = pandas.Index(
        _make_values(pandas, fields), dtype=fields.get("dtype"), name=fields["name"], tupleize_cols=False
    )
    is_regular = fields["frequency"] and not isinstance(index, pandas.PeriodIndex)
    return type(index)(index, freq=fields["frequency"]) if is_regular else index


def _read_timestamp(moment: Any) -> Fields:
    return {"time": moment.isoformat(), "zone": getattr(moment.tz, "key", None), "unit": moment.unit}


def _make_timestamp(pandas: Any, fields: Fields) -> Any:
    moment = pandas.Timestamp(fields["time"]).as_unit(fields["unit"])
    return moment.tz_convert(fields["zone"]) if fields["zone"] else moment


_INDEX: Final = Form(_read_index, _make_index)
# By class: where pandas 2 says that it is, and its form. pandas 3 names most of them from its top.
_FORMS: Final = {
    "DataFrame": ("core.frame", Form(_read_frame, _make_frame)),
    "Series": ("core.series", Form(_read_series, _make_series)),
    "Index": ("core.indexes.base", _INDEX),
    "RangeIndex": ("core.indexes.range", _INDEX),
    "MultiIndex": ("core.indexes.multi", _INDEX),
    "DatetimeIndex": ("core.indexes.datetimes", _INDEX),
    "TimedeltaIndex": ("core.indexes.timedeltas", _INDEX),
    "PeriodIndex": ("core.indexes.period", _INDEX),
    "CategoricalIndex": ("core.indexes.category", _INDEX),
    "Timestamp": ("_libs.tslibs.timestamps", Form(_read_timestamp, _make_timestamp)),
    "Timedelta": (
        "_libs.tslibs.timedeltas",
        Form(lambda span: {"span": span.to_timedelta64()}, lambda pandas, fields: pandas.Timedelta(fields["span"])),
    ),
    "Period": (
        "_libs.tslibs.period",
        Form(lambda p: {"ordinal": p.ordinal, "freq": p.freqstr}, lambda pandas, fields: pandas.Period(**fields)),
    ),
    "NaTType": ("_libs.tslibs.nattype", Form(lambda _: {"missing": "time"}, lambda pandas, _: pandas.NaT)),
    "NAType": ("_libs.missing", Form(lambda _: {"missing": "value"}, lambda pandas, _: pandas.NA)),
}

INTEGRATION: Final = Integration(
    name="pandas",
    versions="pandas 2 or later",
    forms={
        f"{module}:{name}": form
        for name, (inner, form) in _FORMS.items()
        for module in ("pandas", "pandas.api.typing", f"pandas.{inner}")
    },
)
