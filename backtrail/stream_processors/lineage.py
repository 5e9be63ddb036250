"""The lineage graph of one run: the same for a set of events whatever their order, duplicates or batches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

from backtrail.schemas.bodies import Body, Outcome, Task, ToolAction
from backtrail.schemas.events import EdgeKind, Event
from backtrail.schemas.keys import RunKey
from backtrail.schemas.payloads import Absent, PayloadReader
from backtrail.schemas.values import ENCODING, plain
from backtrail.stream_processors.inference import infer_edges
from backtrail.stream_processors.spans import shadowed_writers

B = TypeVar("B", bound=Body)


class Edge(NamedTuple):
    source: str
    kind: str
    target: str
    inferred: bool


class Lineage:
    """`events` is in writing order for each writer, with the writer that began the run first."""

    def __init__(self, key: RunKey, events: Iterable[Event[Body]]) -> None:
        self.key = key
        distinct: dict[bytes, Event[Body]] = {}
        for event in events:
            known = distinct.setdefault(event.hash, event)
            if known is not event and (len(event.payloads), event.raw) > (len(known.payloads), known.raw):
                distinct[event.hash] = event
        chains = defaultdict(list)
        for event in distinct.values():
            chains[event.writer].append(event)
        for chain in chains.values():
            chain.sort(key=lambda event: (event.seq, event.hash))
        # Time only breaks the tie between writers, for display. No judgement depends on it.
        order = sorted(chains, key=lambda w: (not isinstance(chains[w][0].body, Task), chains[w][0].time_us, w))
        self.chains: Mapping[str, Sequence[Event[Body]]] = {writer: chains[writer] for writer in order}
        self.events: Sequence[Event[Body]] = [event for chain in self.chains.values() for event in chain]
        self.by_id: Mapping[str, Event[Body]] = {event.id: event for event in reversed(self.events)}
        self.payloads = PayloadReader(self.by_id)
        self.shadowed = shadowed_writers(self.chains)
        self._by_type: dict[type, list[Event[Body]]] = defaultdict(list)
        for event in self.events:
            if event.writer not in self.shadowed:
                self._by_type[type(event.body)].append(event)

    def of(self, body: type[B]) -> Sequence[Event[B]]:
        """The events with this type of body. A call that several layers traced counts once."""
        return cast(Sequence[Event[B]], self._by_type.get(body, ()))

    @property
    def task(self) -> Event[Task] | None:
        return next(iter(self.of(Task)), None)

    @property
    def outcome(self) -> Event[Outcome] | None:
        return next(iter(self.of(Outcome)), None)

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
        tree = self.payloads.json(event, name)
        if isinstance(tree, Absent):
            return data.decode("utf-8", "replace")
        return plain(tree) if event.refs[name]["encoding"] == ENCODING else tree
