"""The gateway of a replay: it answers from the recording, and a miss never goes live."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Final, NoReturn, TypeVar

from backtrail.evidence.integrity import is_sealed
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.runtime.frames import call_site
from backtrail.producers.runtime.gateway import (
    HttpRequest,
    Lane,
    Live,
    LiveHttp,
    Note,
    RunOptions,
    Scope,
    Served,
    ToolCall,
)
from backtrail.producers.runtime.scope import adopt_lane, current_lane
from backtrail.replay.child.answers import Overridden, Recorded
from backtrail.replay.child.live import LiveCalls
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.comparison import difference
from backtrail.replay.matching.divergences import describe_miss, diverged
from backtrail.replay.matching.requests import CallIndex, Request, http_request, tool_request
from backtrail.replay.plan import MODEL, Plan
from backtrail.schemas.bodies import Ambient, Body, Outcome, is_made_up_operation
from backtrail.schemas.events import Event, Link

T = TypeVar("T")
_MAX_NOTES: Final = 1_000_000


class ReplayGateway(ReplayState):
    replaying = True
    closed = False

    def __init__(self, graph: Lineage, plan: Plan, redactor: Redactor, give_up: Callable[[], NoReturn]) -> None:
        super().__init__(graph, plan, redactor, give_up)
        self.root = Lane(self)
        self.candidates: dict[str, str] = {}
        self.index = CallIndex(graph, self.steps)
        self.live = LiveCalls(self)
        self.notes: list[Body] = []
        self.made: list[tuple[str, str]] = []  # the kind and name of each request
        self.served_bodies: list[Body] = []
        self.conclusion = Outcome()
        self.on_run: Callable[[Any, RunOptions], Callable[[str, Any], None]] | None = None
        self._mutex = threading.RLock()
        self._in_order = deque(step for step in self.own_steps if not step.start.lane)
        self._reads: defaultdict[tuple[str, str | None], deque[Event[Ambient]]] = defaultdict(deque)
        self._read: set[str] = set()
        for event in graph.of(Ambient):
            for lane in (event.lane, None):
                self._reads[event.body.name, lane].append(event)

    def begin_here(self) -> None:
        """The original's run began in its root lane, whichever thread or task it was called in."""
        if not self.made:
            self.root = Lane(self)
            adopt_lane(self.root)

    def call(self, scope: Scope, call: ToolCall) -> Live | Served:
        if scope.parent:
            return self.live.nested_call(scope, call)
        request = tool_request(self.redactor.label(call.name), self.encoded(call.arguments))
        step, served = self._answer(scope, request, call.name)
        if step and call.effect:
            self._check_operation(call, step)
        return served or self.live.call(scope, call, step)

    def _check_operation(self, call: ToolCall, step: Step) -> None:
        """`self` is no argument, so only the declared operation says what a method was called on."""
        recorded = getattr(step.start.body, "operation_id", "")
        if call.operation_id is None or is_made_up_operation(recorded):
            if call.is_method:
                self.assume(f"what {call.name} was called on was not compared; give the tool an `operation`")
        elif found := difference(recorded[:200], self.redactor.label(call.operation_id)[:200]):
            self.miss(diverged("changed", f"the operation of {step.title} changed", step, found, call_site()))

    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp | Served:
        if scope.parent:
            return self.live.nested_http(scope, request)
        for name, value in request.headers:
            self.redactor.header(name, value)
        url = self.redactor.scrub(request.url.encode("utf-8", "replace")).decode()
        asked = http_request(request.method, url, self._redacted(request.body or b""))
        step, served = self._answer(scope, asked, MODEL if asked.kind == "model" else asked.name)
        return served or self.live.http(scope, request, asked, step)

    def _answer(self, scope: Scope, request: Request, name: str) -> tuple[Step | None, Served | None]:
        """The recorded step that this request stands for, and its answer. No answer means that it was opted into."""
        if self.has_stopped:
            self._stop("the replay has already stopped")
        lane, plan = current_lane(scope), self.plan
        with self._mutex:
            step = self.index.take(request, lane.name)
            forked = plan.fork_at is None or (step.number if step else len(self.made) + 1) >= plan.fork_at
            opted = name in plan.doubles or (name in plan.live and forked)
            if step is None and not (opted or name in plan.overrides):
                self._unanswered(request, lane)
            if step is None and (near := next(self.index.alike(request), None)):
                step = self.index.waiting.pop(near.number)
            self.made.append((request.kind, request.name))
            if step:
                lane.last_call = str(step.number)
                self._check_order(step, lane)
        chosen = next((key for key in (str(step.number) if step else "", name) if key in plan.overrides), None)
        if step and (opted or chosen):
            self.schedule.finish(step.number)
        if chosen:
            self.assume(f"the result of {request.title} was overridden ({chosen})")
            return step, Overridden(plan.overrides[chosen])
        if step is None or opted:
            return step, None
        asked = step.start.refs.get("arguments") or step.start.refs.get("request")
        if asked and (asked["lossy"] or asked["withheld"]):
            self.assume(f"part of the request to {step.title} was not recorded, so it was not compared", degrades=True)
        served = Recorded(self, step)
        self.served_bodies.append(step.start.body)
        return step, served

    def _unanswered(self, request: Request, lane: Lane) -> NoReturn:
        alike = list(self.index.alike(request))
        if lost := next((step for step in alike if step.number in self.index.unreadable), None):
            self.lack(f"the request of step {lost.number}, {lost.title} ({lost.start.id})")
        gaps = any(e.kind == "GAP" and getattr(e.body, "reason", "") == "lost" for e in self.graph.events)
        if not alike and (gaps or not is_sealed(self.graph)):
            self.lack(f"what followed step {len(self.made)}: the recording ends or has a gap there")
        self.miss(
            describe_miss(self.graph, request, alike, list(self.index.waiting.values()), lane.name, len(self.made) + 1)
        )

    def _check_order(self, step: Step, lane: Lane) -> None:
        """On the run's own thread of control, a call that overtakes an earlier one has skipped it."""
        while not (lane.name or step.start.lane) and self._in_order and self._in_order[0].number <= step.number:
            earlier = self._in_order.popleft()
            if earlier.number in self.index.waiting and earlier.end and earlier.end.seq < step.began_at:
                message = f"the original called {earlier.title} before {step.title}; this run did not"
                self.observed.differences.append(diverged("skipped", message, earlier, site=call_site()))
                self.schedule.finish(earlier.number)

    def ambient(self, scope: Scope, name: str, read: Callable[[], T]) -> T:
        with self._mutex:
            for queue in (self._reads.get((name, current_lane(scope).name)), self._reads.get((name, None))):
                while queue:
                    if (event := queue.popleft()).id not in self._read:
                        self._read.add(event.id)
                        value: T = self.restore(event, "result")
                        return value
        self.assume(f"{name} was read more often than in the original, and gave fresh values", degrades=True)
        return read()

    def note(self, scope: Scope, note: Note) -> str:
        if not scope.parent and len(self.notes) < _MAX_NOTES:
            self.notes.append(note.body)
        return f"replay:{len(self.notes)}"

    def conclude(self, outcome: Outcome, links: Sequence[Link]) -> None:
        self.conclusion = outcome

    def work_ending(self, lane: Lane) -> None:
        if lane.last_call.isdecimal():
            self.schedule.wait_to_end_work(int(lane.last_call))

    def work_done(self, lane: Lane) -> None:
        if lane.last_call.isdecimal():
            self.schedule.finish(int(lane.last_call), work=True)

    def uncaptured(self, what: str) -> None:
        """The guard decides what may be touched."""

    def hand_off(self, scope: Scope, *, declared: bool = True) -> str:
        return ""

    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        first, self.on_run = self.on_run, None
        return first(task, options) if first else lambda ending, value: None
