"""The gateway of a replay: it answers from the recording, and a miss never goes live.

A miss is raised as a `BaseException` and also latched, because frameworks swallow errors or retry them.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Final, NoReturn, TypeVar

import orjson

from backtrail.errors import FormatError
from backtrail.producers.frames import call_site
from backtrail.producers.gateway import HttpRequest, Live, LiveHttp, Note, RunOptions, Served, ToolCall
from backtrail.producers.redaction import Redactor
from backtrail.producers.scope import Lane, Scope, adopt_lane, current_lane, entered
from backtrail.producers.writer import value_content
from backtrail.replay.answers import Overridden, Recorded
from backtrail.replay.comparison import difference
from backtrail.replay.divergences import describe_miss, diverged
from backtrail.replay.live import LiveCalls
from backtrail.replay.matching import CallIndex, Request, http_request, tool_request
from backtrail.replay.plan import MODEL, Divergence, Observed, Plan
from backtrail.replay.schedule import Schedule
from backtrail.schemas.bodies import Ambient, Body, Outcome
from backtrail.schemas.events import Event, Link
from backtrail.schemas.payloads import Absent
from backtrail.schemas.restoration import Restorer
from backtrail.stream_processors.integrity import artifact_name, is_sealed
from backtrail.stream_processors.lineage import Lineage
from backtrail.stream_processors.steps import Step, steps_of

T = TypeVar("T")
_MAX_STOPS: Final = 100  # an agent that swallows even this would otherwise loop for ever
_STOP_GRACE_S: Final = 3.0  # an agent may be waiting for the very thread that was stopped
_MAX_NOTES: Final = 1_000_000


class ReplayStopped(BaseException):
    """The replay cannot go on. It is no `Exception`, so that retry loops and error handlers let it through."""


class ReplayGateway:
    replaying = True
    closed = False

    def __init__(self, graph: Lineage, plan: Plan, redactor: Redactor, give_up: Callable[[], NoReturn]) -> None:
        self.key, self.graph, self.plan, self.redactor = graph.key, graph, plan, redactor
        self.root = Lane(self)
        self.candidates: dict[str, str] = {}
        self.observed = Observed()
        self.steps = steps_of(graph)
        # Calls from other processes are served if they are asked for, but only the first writer's are owed.
        self.own_steps = [step for step in self.steps if graph.task and step.start.writer == graph.task.writer]
        self.index = CallIndex(graph, self.steps)
        self.schedule = Schedule(graph, self.own_steps, plan.order)
        self.restorer = Restorer(lambda name: self.lack(f"a value of type {name}, which could not be restored"))
        self.live = LiveCalls(self)
        self.notes: list[Body] = []
        self.made: list[tuple[str, str]] = []  # the kind and name of each request
        self.served_bodies: list[Body] = []
        self.conclusion = Outcome()
        self.on_run: Callable[[Any, RunOptions], Callable[[str, Any], None]] | None = None
        self._give_up, self._stops = give_up, 0
        self._mutex = threading.RLock()
        self._in_order = deque(step for step in self.own_steps if not step.start.lane)
        self._reads: defaultdict[tuple[str, str | None], deque[Event[Ambient]]] = defaultdict(deque)
        self._read: set[str] = set()
        for event in graph.of(Ambient):
            for lane in (event.lane, None):
                self._reads[event.body.name, lane].append(event)

    @property
    def has_stopped(self) -> bool:
        return self._stops > 0

    def begin_here(self) -> None:
        """The original's run began in its root lane, whichever thread or task it was called in."""
        if not self.made:
            self.root = Lane(self)
            adopt_lane(self.root)

    def assume(self, assumption: str, *, degrades: bool = False) -> None:
        self.observed.degraded |= degrades
        if assumption not in self.observed.assumptions and len(self.observed.assumptions) < _MAX_STOPS:
            self.observed.assumptions.append(assumption)

    def _stop(self, reason: str) -> NoReturn:
        self._stops += 1
        self.schedule.release_all()
        if self._stops == 1:
            timer = threading.Timer(_STOP_GRACE_S, self._give_up)
            timer.daemon = True
            with entered(None):
                timer.start()
        if self._stops > _MAX_STOPS:
            self._give_up()
        raise ReplayStopped(reason)

    def lack(self, what: str) -> NoReturn:
        if not self.has_stopped:
            self.observed.missing.append(what)
        self._stop(f"REPLAY_INCOMPLETE: {what}")

    def miss(self, divergence: Divergence) -> NoReturn:
        if not self.has_stopped:
            self.observed.stopped = divergence
        self._stop(divergence.message)

    def beyond(self, step: Step, why: str) -> NoReturn:
        self.miss(diverged("unrecorded", why, step, site=call_site()))

    def block(self, what: str) -> NoReturn:
        site = call_site()
        if len(self.observed.blocked) < _MAX_STOPS:
            self.observed.blocked.append(f"{what} at {site}" if site else what)
        self._stop(f"a replay may not {what}")

    def payload(self, event: Event[Body], name: str) -> bytes:
        data = self.graph.payloads.read(event, name)
        if isinstance(data, Absent):
            self.lack(f"{artifact_name(event, name)} of {event.body.name or 'event'} ({event.id})")
        return data

    def restore(self, event: Event[Body], name: str) -> Any:
        try:
            value = self.restorer.restore(orjson.loads(self.payload(event, name)))
        except (FormatError, orjson.JSONDecodeError):
            self.lack(f"{artifact_name(event, name)} ({event.id}), which does not decode")
        if event.refs[name]["lossy"]:
            self.assume(f"part of the {name} of {event.body.name or event.id} was not recorded", degrades=True)
        return value

    def encoded(self, value: Any) -> bytes:
        return self._redacted(value_content("", value, self.redactor).data)

    def _redacted(self, data: bytes) -> bytes:
        try:
            return self.redactor.redact(data)
        except Exception as error:
            self.lack(f"a redacted request: the redaction hook raised {type(error).__name__}")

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
        if call.operation_id is None or recorded.startswith("op-"):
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

    def work_done(self, lane: Lane) -> None:
        if lane.last_call.isdecimal():
            self.schedule.finish(int(lane.last_call), work=True)

    def uncaptured(self, what: str) -> None:
        """The guard decides what may be touched."""

    def hand_off(self, scope: Scope, declared: bool = True) -> str:
        return ""

    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        first, self.on_run = self.on_run, None
        return first(task, options) if first else lambda ending, value: None
