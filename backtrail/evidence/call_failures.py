"""Whether a call failed: by raising, by its HTTP status, or by a result that reads like an error."""

import re
from typing import Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.results import result_of
from backtrail.evidence.steps import Step
from backtrail.schemas.bodies import CANCELLED, RAISED, Body
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import integer, members, parse, text_of

_SAYS_ERROR: Final = re.compile(r"(?i)\W{0,3}(?:\w{0,40}(?:error|exception)\b|traceback \(|failed\b|an error occurred)")


class Failure(NamedTuple):
    event: Event[Body]
    text: str
    was_raised: bool  # False if the call returned a result that only reads like an error


def failure_of(graph: Lineage, step: Step) -> Failure | None:
    if step.end is None:
        return None
    status = getattr(step.end.body, "status", 0) or integer(members(graph.value(step.end, "http")).get("status")) or 0
    if status >= 400:
        return Failure(step.end, f"HTTP {status}", was_raised=True)
    result = None if step.kind == "model" and step.ending != RAISED else result_of(graph, step.end)
    if step.ending in (RAISED, CANCELLED):
        return Failure(step.end, text_of(result) or step.ending, was_raised=True)
    fields = members(parse(result.encode("utf-8", "replace")) if isinstance(result, str) else result)
    if fields.get("error") or fields.get("isError") or fields.get("status") in ("error", "failed"):
        return Failure(step.end, text_of(fields.get("error") or result), was_raised=False)
    return (
        Failure(step.end, result, was_raised=False) if isinstance(result, str) and _SAYS_ERROR.match(result) else None
    )
