"""Takes apart a step that holds many reads, so that each can answer its own query."""

from typing import Any

from backtrail.evidence.steps import Step
from backtrail.schemas.bodies import SHARED_READS
from backtrail.schemas.loose_json import members


def queries_in(step: Step, arguments: Any) -> list[dict[str, Any]]:
    """The arguments that each read would have had as a step of its own. Empty for any other step."""
    reads = members(arguments).get(SHARED_READS) if step.role == "database" else None
    return [
        {"statement": arguments["statements"][shape], **({"parameters": parameters} if parameters else {})}
        for shape, parameters in reads or ()
    ]


def result_of_part(arguments: Any, result: Any, part: int) -> dict[str, Any]:
    return {"rows": result[SHARED_READS][part], **result["tables"][arguments[SHARED_READS][part][0]]}
