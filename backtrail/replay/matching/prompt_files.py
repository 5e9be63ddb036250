"""Tells a prompt from data, among the files that a run read and whose names say nothing."""

import re
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.providers.reading import content_text, read_prompt
from backtrail.schemas.bodies import ModelOutput
from backtrail.schemas.loose_json import members, parse

_WHAT_AN_AGENT_KEEPS: Final = re.compile(r"(?i)memor|notes?\b|history|profile|summary|journal|scratch|todo")
_MAX_CALLS_READ: Final = 20
_MAX_LINES_TRIED: Final = 200


def _instructions_of(graph: Lineage) -> str:
    told = []
    for call in graph.of(ModelOutput)[:_MAX_CALLS_READ]:
        prompt = read_prompt(call.body.api, parse(graph.payloads.get(call, "request") or b""))
        leading = [turn for turn in prompt.turns[:3] if members(turn).get("role") in ("system", "developer")]
        told.append(content_text([prompt.system, *leading]))
    return "\n".join(told)


def is_a_prompt(graph: Lineage, path: str, content: bytes) -> bool:
    """Most of its lines were in a model's instructions. The rest may have been a template's blanks."""
    if _WHAT_AN_AGENT_KEEPS.search("/".join(path.split("/")[-2:])):
        return False
    lines = [line.strip() for line in content.decode("utf-8", "replace").splitlines() if line.strip()][
        :_MAX_LINES_TRIED
    ]
    instructions = _instructions_of(graph) if lines else ""
    return 2 * sum(len(line) for line in lines if line in instructions) > sum(map(len, lines))
