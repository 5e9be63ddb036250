"""Turns a request that a rehearsal makes into the task of the run that serves it, and that run's outcome into a response.

No framework is involved: the recording shows where each value of the request stood in the task, and likewise the outcome's.
"""

import json
from typing import Any
from urllib.parse import parse_qsl, unquote

from backtrail.evidence.lineage import Lineage
from backtrail.replay.line import Message
from backtrail.replay.matching.substitution import carried_into, swaps_between, under_their_keys_in
from backtrail.replay.plan import Observed
from backtrail.schemas.bodies import RAISED, ToolAction
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.values import plain


def _in_parts(request: Any) -> dict[str, Any]:
    path, _, query = text_of(members(request).get("url")).partition("?")
    segments = {f"({at})": unquote(each) for at, each in enumerate(path.split("/")[1:])}
    return {"path": segments, "query": dict(parse_qsl(query)), "body": members(request).get("body")}


def task_for(called: Lineage, old_request: Any, new_request: Any) -> str | None:
    """None if something changed in the request that has no place in the task."""
    recorded = parse(called.payloads.get(called.task, "task") or b"") if called.task else None
    carried = carried_into(
        recorded, under_their_keys_in(recorded, swaps_between(_in_parts(old_request), _in_parts(new_request)))
    )
    return json.dumps(carried.tree) if carried.is_whole and recorded is not None else None


def _joined(outcome: Any) -> Any:
    is_a_stream = isinstance(outcome, list) and outcome and all(isinstance(piece, str) for piece in outcome)
    return "".join(outcome) if is_a_stream else outcome


def response_for(caller: Lineage, link: str, called: Lineage, observed: Observed) -> Message | None:
    """None if something changed in the outcome that has no place in the response."""
    action = next(each for each in caller.of(ToolAction) if link in each.body.links)
    if (end := caller.endings.get(action.id)) is None or called.outcome is None:
        return None
    head, body = members(caller.value(end, "http")), caller.payloads.get(end, "response")
    headers = [pair for pair in head.get("headers", ()) if pair[0] not in ("content-length", "content-encoding")]
    if (observed.ending == RAISED) != (called.outcome.body.ending == RAISED):
        return {"status": 500, "headers": [], "body": "Internal Server Error"} if observed.ending == RAISED else None
    if body is None or not head.get("status"):
        return None
    old, new, tree = called.value(called.outcome, "result"), plain(observed.outcome), parse(body)
    if tree is None:
        carried = carried_into(body.decode("utf-8", "replace"), list(swaps_between(_joined(old), _joined(new))))
    else:
        carried = carried_into(
            tree, [] if observed.ending == RAISED else under_their_keys_in(tree, swaps_between(old, new))
        )
    text = text_of(carried.tree) if tree is None else json.dumps(carried.tree)
    answer = {"status": head["status"], "headers": headers, "body": text.encode("utf-8", "replace").decode("latin-1")}
    return answer if carried.is_whole else None
