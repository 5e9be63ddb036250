"""A verified run with the indexes that its pages need, and a cache of the large ones."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Final
from weakref import WeakValueDictionary

from cachetools import LRUCache

from backtrail.deployment.base import Deployment
from backtrail.evidence.lineage import Edge
from backtrail.evidence.steps import Step, calls_inside, step_numbers, steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.history import History
from backtrail.forensics.reports import explain
from backtrail.forensics.reports.checklist import Answer, checklist
from backtrail.forensics.reports.conversation import Item, outline
from backtrail.forensics.reports.story import Story
from backtrail.forensics.reports.summary import RunSummary, summarise
from backtrail.forensics.reports.timeline import Timeline, timeline
from backtrail.reading.withholding import without_payloads
from backtrail.schemas.bodies import MESSAGE, Body, SideEffect
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey
from backtrail.settings import Price
from backtrail.stream_processors.judgement import is_reportable
from backtrail.stream_processors.pricing import Pricer
from backtrail.stream_processors.rows import Costs, Extras, Row, costs_of, counts_of

LARGE_RUN_EVENTS: Final = 2000  # a smaller run is verified again for every page
_MAX_HELD_BYTES: Final = 1024**3
_BYTES_AN_EVENT: Final = 3000  # in memory, beyond its stored size
# How long a verification stands while the store lists the same objects. The end of an open run may be only in the log.
_SEALED_FOR_S: Final = 300
_OPEN_FOR_S: Final = 2


class OpenedRun:
    def __init__(self, verified: Verification, prices: Sequence[Price] = ()) -> None:
        self.verified, self.graph, self.key = verified, verified.graph, verified.evidence.key
        self.verified_at = time.time()
        self.history: History | None = None  # set when a reader first follows the run's values
        self._prices = prices

    @property
    def is_large(self) -> bool:
        return len(self.graph.events) > LARGE_RUN_EVENTS

    @cached_property
    def without_payloads(self) -> "OpenedRun":
        """The run as an asker without the role `payloads` is given it."""
        bare = OpenedRun(without_payloads(self.verified))
        bare.verified_at, bare.costs, bare.checklist = self.verified_at, self.costs, self.checklist
        return bare

    @cached_property
    def checklist(self) -> list[Answer]:
        return checklist(self.verified)

    @cached_property
    def summary(self) -> RunSummary:
        """Without the findings that every open run has."""
        summary, state = summarise(self.verified), self.verified.state
        shown = {finding.id(self.key) for finding in self.verified.findings if is_reportable(finding, state)}
        return summary.model_copy(update={"findings": [each for each in summary.findings if each.id in shown]})

    @cached_property
    def outline(self) -> Sequence[Item]:
        return outline(self.graph)

    @cached_property
    def story(self) -> Story:
        return Story(self.graph)

    @cached_property
    def drawn(self) -> Sequence[Event[Body]]:
        return explain.drawn(self.graph)

    @cached_property
    def steps(self) -> Sequence[Step]:
        return steps_of(self.graph)

    @cached_property
    def step_of(self) -> Mapping[str, Step]:
        """By the event that begins or ends it."""
        return {event.id: step for step in self.steps for event in (step.start, step.end) if event}

    @cached_property
    def numbers(self) -> Mapping[str, int]:
        return step_numbers(self.graph)

    @cached_property
    def inside(self) -> Mapping[str, Sequence[Step]]:
        """Without the messages on channels, which the story tells."""
        inside = calls_inside(self.graph).items()
        return {event: kept for event, calls in inside if (kept := [call for call in calls if call.role != MESSAGE])}

    @cached_property
    def effects(self) -> Sequence[Event[Body]]:
        """The end of each side effect or, if it never ended, its start."""
        unended = [step.start for step in self.steps if step.effect and not step.end]
        return [*self.graph.of(SideEffect), *unended]

    @cached_property
    def timeline(self) -> Timeline:
        return timeline(self.graph, self.steps)

    @cached_property
    def edges_to(self) -> Mapping[str, Sequence[Edge]]:
        found = defaultdict(list)
        for edge in (edge for edges in self.graph.edges.values() for edge in edges):
            found[edge.target].append(edge)
        return dict(found)

    @cached_property
    def costs(self) -> Costs:
        return costs_of(self.graph, Extras(price=Pricer(self._prices)), self.verified.state)

    @cached_property
    def totals(self) -> Row:
        began_us = self.graph.task.time_us if self.graph.task else 0
        counts = counts_of(self.graph, self.costs)
        return counts | {"started_us": began_us, "seconds": (counts["ended_us"] - began_us) / 1e6 if began_us else None}

    def index_every_view(self) -> None:
        """Build every view's index with a large run's first page, which is slow anyway, so that later pages are quick."""
        _ = self.outline, self.drawn, self.timeline, self.edges_to, self.step_of

    def reference(self, event: Event[Body]) -> str:
        """How an address names the event: by the number of its step, if it belongs to one."""
        return str(self.step_of[event.id].number) if event.id in self.step_of else event.id


def _bytes_of(held: tuple[Sequence[str], OpenedRun]) -> int:
    return min(sum(len(event.raw) + _BYTES_AN_EVENT for event in held[1].graph.events), _MAX_HELD_BYTES)


class OpenedRuns:
    """Readers of one run take turns, since its payload reader has state. Readers of other runs never wait for them."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._held: LRUCache[StreamKey, tuple[Sequence[str], OpenedRun]] = LRUCache(_MAX_HELD_BYTES, _bytes_of)
        self._turns: WeakValueDictionary[StreamKey, threading.RLock] = WeakValueDictionary()
        self._mutex = threading.Lock()

    @contextmanager
    def open(self, key: StreamKey) -> Iterator[OpenedRun]:
        with self._mutex:
            turn = self._turns.setdefault(key, threading.RLock())
        with turn:
            yield self._current(key)

    def _current(self, key: StreamKey) -> OpenedRun:
        version = self._deployment.store.version_of(key)
        with self._mutex:
            held_version, run = self._held.get(key, ((), None))
            stands_s = _OPEN_FOR_S if run and run.verified.state == "open" else _SEALED_FOR_S
            if run and held_version == version and time.time() - run.verified_at < stands_s:
                return run
            self._held.pop(key, None)
        run = OpenedRun(self._deployment.reader.verify(key, so_far=True), self._deployment.settings.prices)
        if run.is_large:
            if run.verified.state != "open":  # an open run is soon verified again, which drops its indexes
                run.index_every_view()
            with self._mutex:
                self._held[key] = (version, run)
        return run
