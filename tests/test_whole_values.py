"""Values that a tool returns come back in a replay as they were, or the run says that they did not."""

import collections
import zoneinfo

import numpy
import orjson
import pandas
import pytest

from backtrail.producers.values.encoding import encode_value
from backtrail.producers.values.restoration import Restorer
from tests.replaying import assert_replays_in_full, record_app, spooled

MOMENT = pandas.Timestamp("2026-03-29 02:30:00.000000001", tz=zoneinfo.ZoneInfo("Europe/London"))
FRAME = pandas.DataFrame(
    {
        "cents": pandas.array([1, None], dtype="Int64"),
        "share": [0.5, float("nan")],
        "when": pandas.to_datetime(["2026-01-01", None]),
        "kind": pandas.Categorical(["b", "a"], ["b", "a", "c"], ordered=True),
        "note": ["cut \u00e9", None],
    }
)


def restored(value):
    encoded = encode_value(value)
    assert not encoded.lossy
    return Restorer(pytest.fail).restore(orjson.loads(encoded.data))


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.set_index(["kind", "when"]),
        FRAME.iloc[:0],
        FRAME[["cents", "cents"]],
        FRAME.describe(include="number"),
    ],
)
def test_a_frame_keeps_its_values_types_and_index(frame):
    pandas.testing.assert_frame_equal(restored(frame), frame)


@pytest.mark.parametrize(
    "value",
    [
        MOMENT,
        pandas.Timedelta(1),
        pandas.Period("2026-03"),
        pandas.NaT,
        pandas.Series([1, 2], pandas.date_range("2026-01-01", periods=2), name="n"),
        numpy.float32(0.1),
        numpy.float64(0.1),
        numpy.int8(-3),
        numpy.bool_(True),
        numpy.datetime64("2026-01-01T00:00:00.000000001"),
        numpy.array([["a", "bb"]]),
        {"cut \ud83e": ["\udcff"]},
        collections.deque([1, 2], maxlen=2),
        collections.defaultdict(list, a=[1]),
    ],
    ids=ascii,
)
def test_a_value_comes_back_with_its_type(value):
    again = restored(value)
    assert (type(again), repr(again)) == (type(value), repr(value))


def test_a_factory_that_cannot_be_named_makes_its_value_lossy():
    assert encode_value(collections.defaultdict(lambda: 7)).lossy


def test_a_secret_column_is_redacted_and_the_rest_of_the_frame_replays():
    source = """
    import pandas
    @backtrail.tool
    def users(): return pandas.DataFrame({"name": ["ann", "bo"], "password": ["plum" * 3] * 2})
    @backtrail.agent
    def main(): return users().name.str.title().tolist()
    """
    record_app(source)
    assert b"plumplum" not in spooled()
    assert_replays_in_full(["Ann", "Bo"])
