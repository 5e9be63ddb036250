"""What a call or a run ended with. Reports, comparisons and `Client` all take the result of a step from here."""

from typing import Any, Final

import orjson

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event
from backtrail.schemas.wire.payloads import Absent

# A stream that raised has both items and an error, and a stream that ended has both items and a result.
_RESULT_PAYLOADS: Final = ("items", "result", "response")


def _payload_name(end: Event[Body], or_error: bool) -> str | None:
    names = ("error", *_RESULT_PAYLOADS) if or_error else _RESULT_PAYLOADS
    return next((name for name in names if name in end.refs), None)


def result_of(graph: Lineage, end: Event[Body] | None, *, or_error: bool = True) -> Any:
    """The result as ordinary JSON or text, for reading. None if there was no result, or it is not kept.

    `end` is the event that ended a call or a run. With `or_error`, an error takes the place of the result.
    """
    name = end and _payload_name(end, or_error)
    return graph.value(end, name) if end and name else None


def stored_value(graph: Lineage, event: Event[Body], name: str) -> Any:
    """A payload with its types still encoded, for comparing. An `Absent` says why a payload is not kept."""
    data = graph.payloads.read(event, name)
    if isinstance(data, Absent):
        return data
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return data.decode("utf-8", "replace")


def stored_result(graph: Lineage, end: Event[Body] | None) -> Any:
    """The payload that `result_of` reads, as `stored_value` gives it. None if there was no result."""
    name = end and _payload_name(end, or_error=True)
    return stored_value(graph, end, name) if end and name else None
