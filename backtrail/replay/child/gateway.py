"""The gateway of a replay: it answers from the recording, and a miss never goes live."""

import dataclasses
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NoReturn, TypeVar, cast

from backtrail.evidence.integrity import is_sealed
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, incidental_calls
from backtrail.producers.capture.housekeeping import is_for_credentials, is_housekeeping, made_up_reply
from backtrail.producers.capture.own_servers import is_to_itself
from backtrail.producers.port.gateway import (
    FileChange,
    Headers,
    HttpRequest,
    Lane,
    Live,
    LiveHttp,
    Memo,
    Note,
    RunOptions,
    Scope,
    Served,
    ToolCall,
    Unrecorded,
)
from backtrail.producers.port.origins import call_site
from backtrail.producers.port.scope import adopt_lane, current, current_lane, process
from backtrail.producers.port.transactions import COUNT_OF_CHANGES
from backtrail.producers.recording.http_calls import SAFE_METHODS
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.tool_finding.found_tools import note_asked_calls, offer_tools
from backtrail.providers.reading import read_answer, read_prompt, recognise
from backtrail.replay.child.answers import MadeUp, Overridden, Recorded, Unanswered
from backtrail.replay.child.changed_tools import ChangedTools
from backtrail.replay.child.file_changes import FileChanges
from backtrail.replay.child.fine_print import FinePrint
from backtrail.replay.child.left_out import LeftOut
from backtrail.replay.child.library_clock import WALL_CLOCK, LibraryClock
from backtrail.replay.child.library_statements import LibraryStatements
from backtrail.replay.child.live import LiveCalls
from backtrail.replay.child.outsiders import Outsiders
from backtrail.replay.child.played_channel import PlayedChannel
from backtrail.replay.child.player import Player
from backtrail.replay.child.reruns import Reruns
from backtrail.replay.child.schedule import Schedule
from backtrail.replay.child.state import ReplayState
from backtrail.replay.child.unseen_effects import UnseenEffects
from backtrail.replay.child.workers import Workers
from backtrail.replay.matching.comparison import difference
from backtrail.replay.matching.divergences import describe_miss, diverged
from backtrail.replay.matching.effects import effect_of, left_uncommitted_within
from backtrail.replay.matching.moved_clock_reads import later_by
from backtrail.replay.matching.requests import CallIndex, IncidentalCalls, Request, http_request, tool_request
from backtrail.replay.plan import MODEL, Plan, Why
from backtrail.schemas.bodies import (
    BOUNDARY_ROLES,
    CHANGED_A_STORE,
    DECLARED,
    Ambient,
    Body,
    Outcome,
    PolicyDecision,
    is_made_up_operation,
)
from backtrail.schemas.events import Event, Link
from backtrail.schemas.loose_json import parse, text_of

T = TypeVar("T")
_MAX_NOTES: Final = 1_000_000
_MAX_START_UP_WRITES: Final = 1000


class ReplayGateway(ReplayState):
    closed = False

    def __init__(self, graph: Lineage, plan: Plan, redactor: Redactor, give_up: Callable[[], NoReturn]) -> None:
        super().__init__(graph, plan, redactor, give_up)
        self.root = Lane(self)
        self.candidates: dict[str, str] = {}
        self.index = CallIndex(graph, self.steps)
        self.memo = Memo()
        self.incidental = IncidentalCalls(graph, incidental_calls(graph))
        self._roles = {step.role for step in self.steps}
        self.player = Player(self, lambda step: step.number not in self.index.waiting)
        self.is_behind = self.player.is_behind
        self.outsiders = Outsiders(self, self.player)
        self.workers: Workers | None = None
        self.live = LiveCalls(self)
        self.changed_tools, self.left_out = ChangedTools(self, self), LeftOut(self)
        self.library_statements = LibraryStatements(self)
        self.unseen_effects = UnseenEffects(self, self, self.changed_tools, self.left_out)
        self.hand_out = self.unseen_effects.hand_out
        self.fine_print = FinePrint(self)
        self.reruns = Reruns(self, self.live, self.unseen_effects, self.library_statements, self.fine_print)
        self.file_changes = FileChanges(self, self.reruns)
        self.roles_asked: set[str] = set()  # of every call that was opened, whether or not it is a step
        self._effect_names = {step.name for step in self.steps if step.effect and step.role not in BOUNDARY_ROLES}
        self._effect_names |= {*plan.effects, *plan.known_effects}
        self._left_open_by_tools: set[str] = set()  # the kinds of database
        self.notes: list[Body] = []
        self.made: list[tuple[str, str]] = []  # the kind and name of each request
        self.served_bodies: list[Body] = []
        self.conclusion = Outcome()
        self.on_run: Callable[[Any, RunOptions], Callable[[str, Any], None]] | None = None
        self._mutex = threading.RLock()
        self._in_order = deque(step for step in self.own_steps if not step.start.lane)
        self._library_clock = LibraryClock(graph.of(Ambient), graph.task.time_us if graph.task else 0)
        self._reads: defaultdict[tuple[str, str | None], deque[Event[Ambient]]] = defaultdict(deque)
        self._read: set[str] = set()
        for event in graph.of(Ambient):
            for lane in (event.lane, None):
                self._reads[event.body.name + event.body.reader, lane].append(event)

    @property
    def replay(self) -> "ReplayGateway":
        return self

    def begin_here(self) -> None:
        """The original's run began in its root lane, whichever thread or task it was called in."""
        self.has_begun = True
        if not self.made:
            self.root, self.memo = Lane(self), Memo()
            adopt_lane(self.root)
            self.queued_work.begin_the_run()
            if self.overlay:
                self.overlay.opened_early.begin_the_run()

    def call(self, scope: Scope, call: ToolCall) -> Live | Served:
        self.roles_asked.add(call.role)
        self.reruns.saw(call)
        self.fine_print.saw(call)
        if scope.parent and not scope.is_rerun:
            return self.live.nested_call(scope, call)
        request = tool_request(self.redactor.label(call.name), self.encoded(call.arguments), call.role)
        if scope.is_rerun:
            return self.reruns.call(scope, call, request)
        if (call.incidental or call.role in BOUNDARY_ROLES) and (absorbed := self._absorb(scope, call, request)):
            return absorbed
        if self.overlay and call.role in ("tool", "program"):
            self.overlay.folders.note_call()
        is_an_effect = bool(call.effect) or call.name in self._effect_names
        step, served = self._answer(scope, request, call.name, is_an_effect=is_an_effect)
        self.unseen_effects.compare(call, step if isinstance(served, Recorded) else None)
        if step:
            self.fine_print.note_call(call, request, step)
        if step and call.effect == DECLARED:
            self._check_operation(call, step)
        if step and isinstance(served, Recorded) and call.is_found and self._is_better_run(step):
            served.skip_turn()
            self.assume(f"the result of {call.name} could not be recorded, so it was run again; it touches nothing")
            return Unanswered(scope, must_stand_in=False)
        if step and served and (rerun := self._keep_shared_state_in_step(scope, call, step, served)):
            return rerun
        if isinstance(served, Recorded):
            served.answers_call(call.call_id)
        if step and served:
            self._left_open_by_tools |= set(left_uncommitted_within(step, self.calls_inside))
        if served is None and self.reruns.is_wanted(call.name, step):
            return self.reruns.start(scope, call, step)
        return served or self.live.call(scope, call, step)

    def passed_over(self, what: str, place: str, value: Any) -> None:
        self.fine_print.of_the_process.keep(what, place, value)

    def ends_writes_of_a_tool(self, call: ToolCall) -> bool:
        if call.name not in self._left_open_by_tools:
            return False
        request = tool_request(call.name, self.encoded(call.arguments), call.role)
        with self._mutex:
            is_recorded = self.index.holds(request)
            self._left_open_by_tools -= {call.name} if is_recorded else set()
        return is_recorded

    def _keep_shared_state_in_step(self, scope: Scope, call: ToolCall, step: Step, served: Served) -> Live | None:
        """Code outside the tool goes on with the channel or the store that it used, so a tool that was found is run."""
        changed_a_store = step.end is not None and CHANGED_A_STORE in step.end.refs
        if not (changed_a_store or self.player.shares_a_channel(step)):
            return None
        if call.is_found and isinstance(served, Recorded):
            served.skip_turn()
            return self.reruns.start(scope, call, step)
        if changed_a_store:
            self.assume(f"{step.title} was not run, so a native store lacks what it wrote", degrades=True)
        self.player.skip_messages_of(step)
        return None

    def play(self, event: str) -> PlayedChannel:
        return self.player.play(event)

    def visitor_at(self, port: int) -> PlayedChannel | None:
        return self.outsiders.visitor_at(port)

    def took_input(self, number: int) -> None:
        if self.outsiders.keyboard:
            self.outsiders.keyboard.took(number)

    def let_workers_fork(self, workers: Workers) -> None:
        def stop_with_a_worker() -> None:
            if not self.has_stopped and workers.has_any_stopped():
                self._stop("a worker has stopped")

        self.workers, self.index.claim = workers, workers.claim
        self.outsiders.claimed_by_workers = workers.claimed
        workers.install()
        self.player.before_each_round.append(stop_with_a_worker)
        self.player.start()

    def become_a_worker(self) -> None:
        def complete() -> None:
            self.observed.served = len(self.served_bodies)
            self.observed.changed_tools = self.reruns.changed_but_not_run(self.changed_tools.tools_with_other_helpers())
            if self.file_changes.is_any_made:
                self.note_reason(Why.EFFECT_NOT_COMPARED, "what a worker wrote into files was not compared")

        if self.workers:
            # Another thread may have held any of these locks, and that thread is not in this process.
            self._mutex, self.playing = threading.RLock(), threading.RLock()
            self.schedule, self.player = Schedule(self.graph, (), "historical"), Player(self, lambda _: True)
            self.is_behind, self.served_bodies, self.file_changes = (
                self.player.is_behind,
                [],
                FileChanges(self, self.reruns),
            )
            self.workers.become_one(complete)
            self.on_stop = self.workers.report

    def unpriced(self, scope: Scope, kind: str) -> None:
        """The original has its costs already."""

    def _is_better_run(self, step: Step) -> bool:
        """A function that only hands over a live object, such as the next agent, was a tool in name alone."""
        result = step.end.refs.get("result") if step.end else None
        is_pure = not step.effect and all(event.parent != step.start.id for event in self.graph.events)
        return bool(result and result["lossy"] and is_pure and step.role == "tool")

    def _absorb(self, scope: Scope, call: ToolCall, request: Request) -> Live | Served | None:
        """Deal with a call that need not be in the recording. None if it is a step like any other."""
        if self.index.holds(request) and (self.has_begun or call.role not in ("file", "database")):
            return None
        if call.effect and not self.has_begun:
            # A statement's parameters often hold a time or a new id, so they are fine print.
            self.fine_print.of_the_process.note_a_start_up_write(call)
            self.wrote_at_start_up(
                f"{call.name} {text_of(call.arguments.get('statement') or call.arguments.get('path'))}"
            )
        if call.incidental:
            served, is_exact = self._incidental_answer(request, call)
            if self.has_begun:
                self.library_statements.library_wrote(call, as_recorded=served is not None and is_exact)
            if served:
                return served
        if call.role == "program" and self.plan.allow_exec and not call.incidental:
            self.substituted(f"{request.title} is not in the recording, and was really run")
            return Unanswered(None, must_stand_in=False)
        if call.role == "file" and call.effect and self.has_begun and not call.incidental:
            if not self.may_write(call.arguments["path"]):
                self.block(f"write to {call.arguments['path']}", "write")
        elif self.has_begun and not call.incidental and call.role != "file":
            if (
                (call.effect or call.role == "program")
                and call.role not in self._roles
                and call.name not in (*self.plan.overrides, *self.plan.doubles)
            ):
                if call.role == "program":
                    self.block("start a program", "program")
                self.block(f"write to {call.name}", "write")
            return None
        elif call.role == "program" and not call.incidental:
            self.block("start a program", "program")
        return Unanswered(None, must_stand_in=not (call.role == "file" and call.effect))

    def wrote_at_start_up(self, what: str) -> None:
        what, noted = self.redactor.label(" ".join(what.split())), self.observed.start_up_writes
        if not (what.endswith(".log") or what in noted) and len(noted) < _MAX_START_UP_WRITES:
            noted.append(what)

    def file_changed(self, scope: Scope, change: FileChange) -> None:
        if self.has_begun and not self.has_stopped:
            self.file_changes.note(scope, change)
            if not scope.parent:
                with self._mutex:
                    self.unseen_effects.note_file_change(current_lane(scope).name, change)

    def _incidental_answer(self, request: Request, call: ToolCall | None = None) -> tuple[Served | None, bool]:
        """The answer, and whether the recorded call was made with the same values."""
        with self._mutex:
            step, is_exact = self.incidental.take(request, current_lane(current() or Scope(self)).name)
            if step and self.has_begun:
                self.unseen_effects.note_place_of(step)
        if step and call and call.role == "database":
            self.fine_print.note_call(call, request, step)
        if step and not is_exact and request.role == "database":
            what = f"a library ran its own statements on {request.name} with other values, which were not compared"
            self.note_reason(Why.NOT_COMPARED, what)
            self.library_statements.library_asked_otherwise(request, step)
        return Recorded(self, step) if step else None, is_exact

    def _check_operation(self, call: ToolCall, step: Step) -> None:
        """`self` is no argument, so only the declared operation says what a method was called on."""
        recorded = getattr(step.start.body, "operation_id", "")
        if call.operation_id is None or is_made_up_operation(recorded):
            if call.is_method:
                what = f"what {call.name} was called on was not compared; give the tool an `operation`"
                self.note_reason(Why.EFFECT_NOT_COMPARED, what)
        elif found := difference(recorded[:200], self.redactor.label(call.operation_id)[:200]):
            self.observed.effects[-1].step, self.observed.stopped_at_effect = None, True
            self.miss(diverged("changed", f"the operation of {step.title} changed", step, found, call_site()))

    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp | Served:
        if is_to_itself(request):
            return Unrecorded(scope)
        self.roles_asked.add("http")
        if scope.parent and not scope.is_rerun:
            return self.live.nested_http(scope, request)
        for name, value in request.headers:
            self.redactor.header(name, value)
        url = self.redactor.scrub(request.url.encode("utf-8", "replace")).decode()
        asked = http_request(request.method, url, self.redacted(request.body or b""))
        if asked.kind != "model" and not self.index.holds(asked) and is_housekeeping(request):
            if self.plan.live and is_for_credentials(request):  # a call that was opted into needs a real token
                return self.live.credentials(scope, request)
            if is_for_credentials(request):
                self.passed_over("what it asks for as it gets a token", asked.gist.decode(), asked.tree)
            return self._incidental_answer(asked)[0] or MadeUp(made_up_reply(request))
        if scope.is_rerun:
            return self.reruns.http(scope, request, asked)
        if asked.kind == "model":
            api = recognise(request.method, request.url, request.body)
            offer_tools(scope, read_prompt(api.name if api else "", parse(request.body or b"")))
        without_body = http_request(request.method, url, b"")
        if asked.kind != "model" and not self.index.holds(asked) and self.index.holds_withheld(without_body):
            asked = without_body
        name = MODEL if asked.kind == "model" else asked.name
        step, served = self._answer(
            scope, asked, name, is_an_effect=name != MODEL and request.method not in SAFE_METHODS
        )
        if step and isinstance(served, Recorded):
            self.unseen_effects.compare_request(request, step)
            self.fine_print.note_request(request, asked, step)
        if asked.kind == "model" and served and "tools" in process.integrations and not process.replays_an_older_run:
            api = recognise(request.method, request.url, request.body)
            note_asked_calls(scope, read_answer(api.name if api else "", b"".join(served.reply().chunks)).tool_calls)
        return served or self.live.http(scope, request, asked, step)

    def _answer(
        self, scope: Scope, request: Request, name: str, *, is_an_effect: bool
    ) -> tuple[Step | None, Served | None]:
        """The recorded step that this request stands for, and its answer. No answer means that it was opted into."""
        if self.has_stopped:
            self._stop("the replay has already stopped")
        lane, plan = current_lane(scope), self.plan
        with self._mutex:
            step, self.last_asked_s = self.index.take(request, lane.name), time.monotonic()
            forked = plan.fork_at is None or (step.number if step else len(self.made) + 1) >= plan.fork_at
            opted = name in plan.doubles or (name in plan.live and forked)
            opted = opted or self.reruns.is_wanted(name, step)
            if step.effect if step else is_an_effect:
                self.observed.effects.append(effect_of(request, step))
            if step is None and not (opted or name in plan.overrides):
                self.observed.stopped_at_effect = is_an_effect
                self._unanswered(request, lane)
            if step is None and (near := next(self.index.alike(request), None)):
                step = self.index.waiting.pop(near.number)
            self.made.append(("file" if request.role == "file" else request.kind, request.name))
            if step:
                self.unseen_effects.note_place_of(step)
            if step and (step.role != "file" or step.effect):
                lane.last_call = str(step.number)
                self.schedule.begin(step.number, lane.name)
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
            remedy = f"; pass --rerun {step.name} to run it" if step.role == "tool" else ""
            self.assume(
                f"part of the request to {step.title} was not recorded, so it was not compared{remedy}", degrades=True
            )
        served = Recorded(self, step)
        self.unseen_effects.note_order(step)
        if not self.index.parts_left.get(step.number):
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

    def _next_read(self, name: str, lanes: Sequence[str | None]) -> Event[Ambient] | None:
        with self._mutex:
            for queue in (self._reads.get((name, lane)) for lane in lanes):
                while queue:
                    if (event := queue.popleft()).id not in self._read:
                        self._read.add(event.id)
                        return event
        return None

    def ambient(self, scope: Scope, name: str, read: Callable[[], T]) -> T:
        if not self.has_begun:
            self.assume(f"{name} was read as the program started, before the run, and gave today's value")
            return read()
        if event := self._next_read(name, [current_lane(scope).name, None]):
            self.unseen_effects.note_ambient_read(event)
            value, shift_s = self.restore(event, "result"), self.plan.clock_shifts.get(event.id)
            return cast(T, later_by(value, shift_s) if shift_s else value)
        if name == COUNT_OF_CHANGES:  # no fresh value stands in for it, since no write was really made
            self.cannot_compare(f"what follows from {name}, which the original did not read here,")
        self.substituted(f"{name} was read more often than in the original, and gave fresh values")
        return read()

    def library_read(self, scope: Scope, name: str, reader: str, read: Callable[[], T]) -> T:
        event = self._next_read(name + reader, [current_lane(scope).name]) if self.has_begun else None
        value = self.restore(event, "result") if event else read()
        if name.startswith(WALL_CLOCK) and not self.calls_anything_live:  # a live call may be signed with the time
            if event is None:
                return cast(T, self._library_clock.shifted(value))
            self._library_clock.set_to(value)
        return cast(T, value)

    def note(self, scope: Scope, note: Note) -> str:
        if not scope.parent and len(self.notes) < _MAX_NOTES:
            body, label = note.body, self.redactor.label
            if isinstance(body, PolicyDecision):  # as the recorder stores it
                body = dataclasses.replace(body, name=label(body.name), selected=label(body.selected))
            self.notes.append(body)
        return f"replay:{len(self.notes)}"

    def label(self, *, session: Any = None, labels: Mapping[str, Any] | None = None) -> None:
        """The original has its labels already."""

    def conclude(self, outcome: Outcome, links: Sequence[Link]) -> None:
        self.conclusion = outcome

    def work_ending(self, lane: Lane) -> None:
        if lane.last_call.isdecimal():
            self.schedule.wait_to_end_work(int(lane.last_call))

    def work_done(self, lane: Lane) -> None:
        if lane.last_call.isdecimal():
            self.schedule.finish(int(lane.last_call), work=True)

    def uncaptured(self, what: str, remedy: str) -> None:
        """The guard decides what may be touched."""

    def link_headers(self, request: HttpRequest) -> Headers:
        return ()

    def hand_off(self, scope: Scope, *, declared: bool = True) -> str:
        return ""

    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        first, self.on_run = self.on_run, None
        return first(task, options) if first else lambda ending, value: None
