"""The lineage graph of one run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import orjson

from backtrail.evidence.event_set import EventSet
from backtrail.evidence.inference import infer_edges
from backtrail.schemas.bodies import Body, ToolAction
from backtrail.schemas.events import EdgeKind, Event
from backtrail.schemas.values import ENCODING, plain


class Edge(NamedTuple):
    source: str
    kind: str
    target: str
    inferred: bool


class Lineage(EventSet):
    """A run's events with the edges between them, declared and inferred. Custom invariants are given one."""

    @cached_property
    def edges(self) -> Mapping[str, Sequence[Edge]]:
        """By source."""
        found: dict[str, list[Edge]] = defaultdict(list)
        for event in self.events:
            if event.links:
                found[event.id] += [Edge(event.id, link["kind"], link["target"], False) for link in event.links]
        for source, kind, target in infer_edges(self):
            if all(edge.target != target or edge.kind != kind for edge in found[source]):
                found[source].append(Edge(source, kind.value, target, True))
        return dict(found)

    def targets(self, event: Event[Body], kind: EdgeKind | None = None) -> list[Event[Body]]:
        """The evidence that `event` rests on."""
        edges = self.edges.get(event.id, ())
        return [self.by_id[e.target] for e in edges if kind in (None, e.kind) and e.target in self.by_id]

    @cached_property
    def endings(self) -> Mapping[str, Event[Body]]:
        """The observation or side effect that ended each call, by the id of its action."""
        found = {}
        for event in self.events:
            if event.links and event.kind in ("OBSERVATION", "SIDE_EFFECT"):
                action = self.by_id.get(event.links[0]["target"])
                if action and isinstance(action.body, ToolAction):
                    found[action.id] = event
        return found

    def value(self, event: Event[Body], name: str) -> Any:
        """A payload as ordinary JSON or text; None if it is absent."""
        data = self.payloads.get(event, name)
        if data is None:
            return None
        try:
            tree = orjson.loads(data)
        except orjson.JSONDecodeError:
            return data.decode("utf-8", "replace")
        return plain(tree) if event.refs[name]["encoding"] == ENCODING else tree
