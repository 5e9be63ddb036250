"""What a run read says where, and when, it came from."""

from collections.abc import Iterator
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import (
    Memory,
    Observation,
)
from backtrail.schemas.findings import Code, Finding

CLOCK_SKEW_US: Final = 5_000_000  # between the agent's host and the memory store


def observations_name_their_source(graph: Lineage) -> Iterator[Finding]:
    """The snapshot of a live reading is the reading itself, at its time. Anything older must name one."""
    for event in graph.of(Observation):
        body = event.body
        if not body.source:
            yield Finding(Code.OBSERVATION_UNSOURCED, f"observation {event.id} names no source", at=event)
        elif body.freshness in ("cached", "snapshot") and not body.snapshot:
            yield Finding(
                Code.OBSERVATION_UNSOURCED, f"{body.source} was not read live, and names no snapshot", at=event
            )


def memory_is_of_its_time(graph: Lineage) -> Iterator[Finding]:
    for event in graph.of(Memory):
        body = event.body
        now, skew = (event.time_us, CLOCK_SKEW_US) if body.as_of_us is None else (body.as_of_us, 0)
        if body.access == "read" and body.written_us is not None and body.written_us > now + skew:
            yield Finding(Code.MEMORY_TEMPORAL_LEAKAGE, f"memory {body.name} was written after the time read", at=event)
        elif body.access == "read" and body.superseded_us is not None and body.superseded_us <= now - skew:
            yield Finding(Code.MEMORY_TEMPORAL_LEAKAGE, f"memory {body.name} had already been superseded", at=event)


RULES: Final = [observations_name_their_source, memory_is_of_its_time]
