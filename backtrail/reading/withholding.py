"""Removes the payloads from what is handed to an asker who may not read them, so that no page can show one by mistake."""

import dataclasses
from typing import TypeVar, cast

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import Verification
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event
from backtrail.schemas.wire.codec import decode, keep_payloads

B = TypeVar("B", bound=Body)


def stripped(event: Event[B]) -> Event[B]:
    return cast(Event[B], decode(keep_payloads(event, lambda _: False))) if event.payloads else event


def without_payloads(verified: Verification) -> Verification:
    """The findings and the edges stay as they were judged from the whole run."""
    graph = Lineage(verified.graph.key, map(stripped, verified.graph.events))
    graph.edges = verified.graph.edges
    # An environment may hold uncommitted source, so only the names of the documents stay.
    documents = dict.fromkeys(verified.evidence.documents, b"")
    return dataclasses.replace(
        verified,
        evidence=dataclasses.replace(verified.evidence, events=graph.events, documents=documents),
        assessment=dataclasses.replace(verified.assessment, graph=graph),
    )
