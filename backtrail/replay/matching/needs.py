"""What a replay's sandbox must give it, because the original had it. It gets nothing else."""

from typing import NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import NEEDS_A_TERMINAL, NEEDS_LOOPBACK, NEEDS_WORKERS, ToolAction


class Needs(NamedTuple):
    terminal: bool = False
    loopback: bool = False
    workers: bool = False


def needs_of(graph: Lineage) -> Needs:
    asked = {action.body.name for action in graph.of(ToolAction) if action.body.incidental}
    return Needs(*(name in asked for name in (NEEDS_A_TERMINAL, NEEDS_LOOPBACK, NEEDS_WORKERS)))
