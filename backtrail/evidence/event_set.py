"""A run's events, without duplicates and in order: the same whatever order or batches they came in."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, TypeVar, cast

from backtrail.evidence.spans import shadowed_writers
from backtrail.providers.base import Answer
from backtrail.providers.reading import read_answer
from backtrail.schemas.bodies import Body, ModelOutput, Outcome, Span, Task
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.payloads import PayloadReader

B = TypeVar("B", bound=Body)
_MAX_KEPT_ANSWERS: Final = 100


def _began_us(chain: Sequence[Event[Body]]) -> int:
    """A model's span is dated by its end, and may enclose the tool calls that it asked for."""
    first = chain[0]
    if isinstance(first.body, ModelOutput) and any(isinstance(event.body, Span) for event in chain[-2:]):
        return first.time_us - first.body.latency_us
    return first.time_us


class EventSet:
    """`events` is in writing order for each writer, with the writer that began the run first."""

    def __init__(self, key: StreamKey, events: Iterable[Event[Body]]) -> None:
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
        order = sorted(chains, key=lambda w: (not isinstance(chains[w][0].body, Task), _began_us(chains[w]), w))
        self.chains: Mapping[str, Sequence[Event[Body]]] = {writer: chains[writer] for writer in order}
        self.events: Sequence[Event[Body]] = [event for chain in self.chains.values() for event in chain]
        self.by_id: Mapping[str, Event[Body]] = {event.id: event for event in reversed(self.events)}
        self.payloads = PayloadReader(self.by_id)
        self.shadowed = shadowed_writers(self.chains)
        self._answers_read: dict[bytes, Answer] = {}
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


def answer_of(graph: EventSet, call: Event[Any]) -> Answer:
    """What the model answered. The edges and the search index both need it, so a short run's are kept."""
    if (answer := graph._answers_read.get(call.hash)) is None:
        answer = read_answer(call.body.api, graph.payloads.get(call, "response") or b"")
        if len(graph._answers_read) < _MAX_KEPT_ANSWERS:
            graph._answers_read[call.hash] = answer
    return answer
