"""One replay, inside its own process: runs the operator's code against the gateway, and gathers what happened."""

import asyncio
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any, Final, NoReturn

import orjson

from backtrail.errors import InputError
from backtrail.evidence.lineage import Lineage
from backtrail.producers.api.knowledge import ranked
from backtrail.producers.api.notes import verdict_of
from backtrail.producers.capture.file_rules import portable
from backtrail.producers.capture.places import record_places
from backtrail.producers.integration import integrations
from backtrail.producers.port.functions import call_with, is_async, source_file
from backtrail.producers.port.gateway import NO_VALUE, RunOptions, Scope, ending_of
from backtrail.producers.port.scope import CURRENT, entered, outside_run, process
from backtrail.producers.port.streams import stream_of
from backtrail.producers.recording.command import program_arguments
from backtrail.producers.recording.redactors import load_hook
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.redaction.rules_v1 import RULES_V1
from backtrail.producers.redaction.secret_formats import RULES
from backtrail.producers.release.manifest import Entry, adopt_agent_package, release_document
from backtrail.producers.values.encoding import encode_value
from backtrail.producers.values.identity import content_sha256
from backtrail.replay.child.checking import judge
from backtrail.replay.child.code_run import functions_entered, users_files
from backtrail.replay.child.edges import Edges
from backtrail.replay.child.gateway import ReplayGateway
from backtrail.replay.child.handed_results import HandedResults
from backtrail.replay.child.late_work import tasks_under_way, threads_under_way
from backtrail.replay.child.module_state import changed_since, module_state
from backtrail.replay.child.openings import reading_for_backtrail
from backtrail.replay.child.rehearsing import RehearsingGateway
from backtrail.replay.child.stage import Stage
from backtrail.replay.child.state import ReplayStopped
from backtrail.replay.matching.comparison import difference
from backtrail.replay.matching.divergences import decision_differences, diverged, tokens_of
from backtrail.replay.matching.effects import recorded_effect
from backtrail.replay.matching.order import Repeated, first_disorder, span_of
from backtrail.replay.matching.substitution import carried_into
from backtrail.replay.plan import Observed, Plan, Trace, Why
from backtrail.schemas import bodies as b
from backtrail.schemas.events import EdgeKind, Event
from backtrail.schemas.keys import is_sha256
from backtrail.schemas.loose_json import members
from backtrail.settings import load_object

_MAX_LISTED_WRITES: Final = 200
_PRINTING_NOT_COMPARED: Final = "what the program printed was not compared; only its calls and exit status were"
_OTHER_TASK: Final = "the task of the program's first run is another; to replay a later run, use --agent"


def _taken(value: Any) -> Any:
    stream = stream_of(value)
    return list(map(encode_value, stream)) if inspect.isgenerator(stream) else value


async def _drained(result: Any) -> Any:
    value = await result if inspect.isawaitable(result) else result
    stream = stream_of(value)
    return [encode_value(item) async for item in stream] if inspect.isasyncgen(stream) else _taken(value)


def complete(
    result: Any,
    begin: Callable[[], None] = lambda: None,
    event_loop: str = "",
    end: Callable[[], None] = lambda: None,
    run: Callable[[Any], Any] = asyncio.run,
) -> Any:
    """Run whatever a function returned to its end: a coroutine, a generator of either kind, or a streamed response.

    `begin` and `end` are called in the event loop, if one is needed.
    """

    async def drain() -> Any:
        begin()
        try:
            return await _drained(result)
        finally:
            end()

    if not (inspect.isawaitable(result) or inspect.isasyncgen(stream_of(result))):
        return _taken(result)
    return importlib.import_module("trio").run(drain) if event_loop == "trio" else run(drain())


def _function_named(spec: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load_object(spec)
    if not callable(function):
        raise InputError(f"{spec} is not a function")
    return function


class Session:
    def __init__(self, graph: Lineage, plan: Plan, give_up: Callable[[], NoReturn], stage: Stage | None = None) -> None:
        """With a `stage`, it is one turn of a rehearsal."""
        hook = load_hook(plan.redact_hook)
        self._graph, self._plan = graph, plan
        rules = RULES if graph.task and b.REDACTION_V2 in graph.task.body.captured else RULES_V1
        self.redactor = Redactor(
            key=plan.fingerprint_key.encode() or os.urandom(32),
            environ=os.environ,
            variables=plan.redact_env,
            fields=plan.redact_fields,
            hook=hook,
            rules=rules,
        )
        self.stage = stage
        self.gateway = (
            RehearsingGateway(graph, plan, self.redactor, give_up, stage)
            if stage
            else ReplayGateway(graph, plan, self.redactor, give_up)
        )
        self.scope = Scope(self.gateway)
        self._observed = self.gateway.observed
        self._outcome: Any = None  # as the agent gave it
        self._task = graph.task.body if graph.task else b.Task()

    def load_code(self) -> tuple[Callable[..., Any], Callable[..., Any] | None]:
        """Import all that the plan names. Returns the function to run, and the check."""
        function = _function_named(self._plan.function)
        self.gateway.live.load_doubles()
        adopt_agent_package(source_file(function))
        self.gateway.account_for(os.path.abspath(source_file(function)))  # the operator named it
        return function, _function_named(self._plan.check) if self._plan.check else None

    def run_function(self) -> None:
        with suppress(ReplayStopped):
            function, check = self.load_code()
            self.redactor.read_environment(os.environ)
            CURRENT.set(self.scope)
            self.gateway.has_begun = self._plan.mode != "logical"
            modes = {"logical": self._run_agent, "policy": self._rerun_policy, "verifier": self._rerun_verifier}
            modes.get(self._plan.mode, self._rerun_retriever)(function)
            if check and self._graph.task:
                with entered(None):
                    judge(check, self._observed, self._outcome, self._graph.value(self._graph.task, "task"))

    def attend_command(self, file: str) -> None:
        """The program is about to start. It is the run itself, or else the first run that it begins is."""
        self.gateway.live.load_doubles()
        self.gateway.account_for(file)  # the operator named it
        if self._task.entry == "command":
            if process.is_the_agent:
                adopt_agent_package(file)
            self._identify(None, file)
            self._supply_arguments()
            self.gateway.has_begun = True
            if process.is_the_agent:
                record_places(self.scope)
                process.begin(self.scope)
                self.gateway.outsiders.begin()
            CURRENT.set(self.scope)
            return

        def first_run(task: Any, options: RunOptions) -> Callable[[str, Any], None]:
            self.gateway.begin_here()
            self._identify(options.release, options.file)
            recorded = self._graph.payloads.json(self._graph.task, "task") if self._graph.task else None
            if found := difference(recorded, orjson.loads(self.gateway.encoded(task))):
                self._observed.differences.append(diverged("changed", _OTHER_TASK, self._graph.task, found))
            return self._ended

        self.gateway.on_run = first_run

    def _supply_arguments(self) -> None:
        """A program's arguments are its task, so one command can replay runs that each had their own."""
        if self._graph.task is None:
            return
        recorded = program_arguments(members(self._graph.value(self._graph.task, "task")).get("argv", ()))
        if given := self.redactor.command(sys.argv[1:]):
            if found := difference(" ".join(recorded), " ".join(given)):
                self.gateway.assume(f"the program was given other arguments than the original: {found.marked()}")
        elif recorded:
            sys.argv += recorded
            sys.orig_argv += recorded
            self.gateway.assume("the program was given no arguments, so it got those of the original")

    def entry(self, file: str) -> Entry:
        return Entry(file, self._task.entry == "command", tuple(self._plan.release_files), process.replays_an_older_run)

    def _identify(self, release: Any, file: str) -> None:
        """Code that declares no release of its own is compared under the recorded release's name."""
        declared, restored = self._task.release_name if release is None else release, self._plan.release
        entry = self.entry(file)
        derive = partial(release_document, declared, entry, self.redactor, restored.original_hashes if restored else {})
        with reading_for_backtrail():
            name, candidate = derive()
            document = candidate if b.RELEASE_V2 in self._task.captured else derive(as_v1=True)[1]
        self._observed.candidate_document = (candidate or b"").decode()
        self._observed.release = sha256(document).hexdigest() if document else name if is_sha256(name) else ""
        self._observed.release_document = (document or b"").decode()

    def _note_what_is_left(self) -> None:
        """A file that the run leaves behind is a side effect, which the original may not have made."""
        with suppress(ReplayStopped):
            self.gateway.memo.end()

    def _ended(self, ending: str, value: Any) -> None:
        if not self.gateway.has_stopped:
            self._note_what_is_left()
        if not self.gateway.has_stopped:
            self._outcome = None if value is NO_VALUE else value
            self._observed.ending, self._observed.has_outcome = ending, value is not NO_VALUE
            self._observed.outcome = None if value is NO_VALUE else orjson.loads(self.gateway.encoded(value))
            if ending == b.RAISED and isinstance(value, BaseException):
                self.note_uncaught(value)

    def note_uncaught(self, error: BaseException) -> None:
        self._observed.uncaught = type(error).__name__
        with suppress(Exception):  # the class's own __str__ may fail
            self._observed.uncaught += f": {self.redactor.label(str(error))}"

    def _task_to_give(self, task: Event[b.Task]) -> Any:
        if self.stage is None:
            return self.gateway.restore(task, "task")
        tree = orjson.loads(self.stage.rehearsal.task or self.gateway.payload(task, "task"))
        data = orjson.dumps(carried_into(tree, self.stage.swaps).tree)
        self._observed.task = data.decode()
        return self.gateway.restore(task, "task", data=data)

    def _run_agent(self, function: Callable[..., Any]) -> None:
        if self._graph.task is None:
            self.gateway.lack("the event that began the run")
        task, inner = self._task_to_give(self._graph.task), []
        run = self.stage.run if self.stage else asyncio.run

        def first_run(_: Any, options: RunOptions) -> Callable[[str, Any], None]:
            if options.name == self._task.name:  # else it may be an agent that this one calls
                self.gateway.begin_here()
            self._identify(options.release if options.release is not None else "", options.file)
            return lambda ending, value: inner.append(value)

        def start() -> Any:
            self.gateway.begin_here()
            if self._task.entry == "function":
                return edges.watching(call_with(function, task))
            return edges.watching(function(task) if inspect.signature(function).parameters else function())

        arguments = task if self._task.entry == "function" else {"task": task}
        # A rehearsal compares no edges, so its arguments need not be encoded.
        edges = outside_run(Edges, function, {} if self.stage else arguments, self.gateway.encoded)
        results = HandedResults(partial(outside_run, self.gateway.encoded))
        if not self.stage:
            self.gateway.on_result = results.note
        self.gateway.on_run, threads_before = first_run, threading.enumerate()
        in_depth = bool(self._plan.fingerprint_key)
        # A rehearsal really carries its state on.
        state_before = {} if self.stage else outside_run(module_state, in_depth=in_depth)
        start_ups = [each for i in integrations() if i.start_ups and self._task.captured for each in i.start_ups()]
        try:
            if start_ups:
                value = run(self._serve(start_ups, start, threads_before, is_async=is_async(function)))
            else:
                value = complete(start(), self.gateway.begin_here, self._task.event_loop, self._note_late_tasks, run)
            self._ended(b.RETURNED, inner[0] if value is None and inner and inner[0] is not NO_VALUE else value)
        except BaseException as error:
            self._ended(ending_of(error), error)
        self._note_late_work(threads_under_way(threads_before))
        self._observed.state_left = outside_run(changed_since, state_before, in_depth=in_depth) if state_before else []
        if not (self.stage or self.gateway.has_stopped):
            with entered(None), reading_for_backtrail():
                self._observed.edges = edges.at_the_end(self._observed.outcome, self._outcome)
                self.gateway.fine_print.of_the_process.of_its_answer = list(edges.fine_print(self._outcome))
                self._observed.changed_results = results.changed()
        if self.gateway.on_run is first_run:
            self._identify(None, source_file(function))

    def _note_late_tasks(self) -> None:
        self._note_late_work(tasks_under_way())

    def _note_late_work(self, names: Sequence[str]) -> None:
        for name in () if self.gateway.has_stopped else names:
            what = f"{name} was still running when the run ended, so what it would go on to do was not compared"
            self.gateway.note_reason(Why.EFFECT_NOT_COMPARED, what)

    async def _serve(
        self,
        start_ups: Sequence[AbstractAsyncContextManager[Any]],
        start: Callable[[], Any],
        threads_before: list[threading.Thread],
        *,
        is_async: bool,
    ) -> Any:
        """Run the agent as its server would: after the application has started, and on a thread unless it is async."""
        async with AsyncExitStack() as running:
            application = running
            if self.stage:  # its application starts once, and lasts for every turn
                start_ups = () if self.stage.application else start_ups
                application = self.stage.application = self.stage.application or AsyncExitStack()
            try:
                for start_up in start_ups:
                    await application.enter_async_context(start_up)
                threads_before += threading.enumerate() if self.stage else ()
            except Exception as error:
                self.gateway.assume(f"the application's start-up raised {type(error).__name__}", degrades=True)
            running.callback(setattr, self.gateway, "has_begun", False)  # shutting down is no part of the run either
            if is_async:
                return await _drained(start())
            return await asyncio.to_thread(lambda: complete(start(), self.gateway.begin_here))

    def _own(self, events: list[Event[Any]], function: Callable[..., Any], what: str) -> list[Event[Any]]:
        """Those recorded under the function's name or, if the run has only one name, all of them."""
        names = sorted({event.body.name for event in events})
        wanted = names[0] if len(names) == 1 else getattr(function, "__name__", "")
        if events and wanted not in names:
            raise InputError(f"the run has several {what}: name the function after one of {', '.join(names)}")
        if not events:
            self.gateway.lack(f"{what}: the run recorded none")
        return [event for event in events if event.body.name == wanted]

    def _rerun(
        self,
        function: Callable[..., Any],
        event: Event[Any],
        arguments: dict[str, Any],
        read: Callable[[Any], Any],
        old: Any,
    ) -> bool:
        """Call the bare function on recorded inputs, and compare what `read` takes from its result."""
        try:
            with self.gateway.live.permitted(self.scope, event.body.name):
                new = read(complete(call_with(inspect.unwrap(function), arguments)))
        except Exception as error:
            new = f"raised {type(error).__name__}: {error}"
        self._observed.compared += 1
        found = difference(old, orjson.loads(self.gateway.encoded(new)))
        if found:
            kind = {"policy": "decision", "verifier": "verdict"}.get(self._plan.mode, "retrieval")
            self._observed.differences.append(
                diverged(kind, f"{event.body.name} gives another {kind} at {event.id}", event, found)
            )
        return found is None

    def _rerun_policy(self, function: Callable[..., Any]) -> None:
        for event in self._own(list(self._graph.of(b.PolicyDecision)), function, "policy decisions"):
            state = self.gateway.restore(event, "state")
            self._rerun(function, event, state, lambda choice: self.redactor.label(str(choice)), event.body.selected)

    def _arguments_behind(self, event: Event[b.Body]) -> dict[str, Any] | None:
        for ending in self._graph.targets(event, EdgeKind.DERIVED_FROM):
            for action in self._graph.targets(ending) if isinstance(ending.body, b.Observation) else ():
                return dict(self.gateway.restore(action, "arguments"))
        return None

    def _rerun_verifier(self, function: Callable[..., Any]) -> None:
        candidates = {event.body.sha256: event for event in self._graph.of(b.Candidate)}
        for event in self._own(list(self._graph.of(b.VerifierEvidence)), function, "verdicts"):
            if event.body.candidate not in candidates:
                self.gateway.lack(f"the candidate that {event.id} judged")
            arguments = self._arguments_behind(event) or {
                "candidate": self.gateway.restore(candidates[event.body.candidate], "content")
            }
            self._observed.verdicts_agreed += self._rerun(function, event, arguments, verdict_of, event.body.verdict)
            self._observed.verdicts += 1

    def _rerun_retriever(self, function: Callable[..., Any]) -> None:
        for event in self._own(list(self._graph.of(b.Retrieval)), function, "retrievals"):
            old = [digest[:12] for digest in event.body.selected]

            def selected(result: Any, old: list[str] = old, at: str = event.id) -> str:
                new = [content_sha256(document.content)[:12] for document in ranked(result) if document.selected]
                self.gateway.assume(
                    f"at {at} the retriever selects {len(set(old) & set(new))} of the original {len(old)} documents"
                )
                return " ".join(new)

            self._rerun(function, event, self._arguments_behind(event) or {}, selected, " ".join(old))

    def finish(self) -> Observed:
        gateway, observed = self.gateway, self._observed
        gateway.live.finish()
        if gateway.workers:
            gateway.workers.gather()
            for number in gateway.workers.claimed():
                gateway.index.waiting.pop(number, None)
        for name in sorted(gateway.restorer.substituted):
            gateway.substituted(f"{name} is not loaded, so a look-alike stood in for it")
        if self._plan.mode == "logical":
            self._note_what_is_left()
            with reading_for_backtrail():  # the source of tools
                if isinstance(gateway, RehearsingGateway):
                    gateway.conclude_the_turn()
                else:
                    self._compare_with_the_recording()
        if gateway.overlay:
            observed.absorbed_writes = list(islice(map(portable, list(gateway.overlay.written)), _MAX_LISTED_WRITES))
            observed.folders_made = dict(gateway.overlay.folders.so_far())
        observed.users_files, observed.functions_entered = users_files(), sorted(functions_entered.copy())
        observed.openings = gateway.witness.so_far()
        observed.finished = True
        return observed

    def _compare_with_the_recording(self) -> None:
        gateway, observed = self.gateway, self._observed
        observed.served += len(gateway.served_bodies)
        gateway.fine_print.finish(gateway.file_changes.made())
        gateway.unseen_effects.note_what_only_another_replay_can_judge()
        if self._task.entry == "command" and not gateway.has_compared_printing:
            gateway.note_reason(Why.NOT_COMPARED, _PRINTING_NOT_COMPARED)
        if gateway.queued_work.is_any_left:
            what = "it put work on a queue that outlives the run, and what becomes of that work was not compared"
            gateway.note_reason(Why.EFFECT_NOT_COMPARED, what)
        if not self._plan.release:
            observed.changed_tools += gateway.reruns.changed_but_not_run(
                gateway.changed_tools.tools_with_other_helpers()
            )
            gateway.changed_tools.note_edited_scripts()
        for write in gateway.reruns.writes_left_out():
            message = f"inside a tool, the original's side effect {write.title} was never made"
            observed.differences += [] if gateway.has_stopped else [diverged("never_made", message, write.start)]
            observed.effects_left_out.append(recorded_effect(self._graph, write))
        observed.differences[:0] = decision_differences(self._graph, gateway.notes, unmade=False)
        owed = [step for step in gateway.own_steps if step.number in gateway.index.waiting]
        # A call that waited for approval had changed nothing yet, but it is what the run had set out to do.
        observed.effects_left_out += [
            recorded_effect(self._graph, s) for s in owed if s.ending == b.PAUSED and not s.effect
        ]
        if owed and not gateway.has_stopped:
            observed.differences = [d for d in observed.differences if d.kind != "skipped" or d.step != owed[0].number]
            more = f", nor were {len(owed) - 1} later calls" if owed[1:] else ""
            observed.differences.append(
                diverged("never_made", f"the recorded call to {owed[0].title} was never made{more}", owed[0])
            )
        if not gateway.has_stopped:
            gateway.left_out.note([*owed, *gateway.incidental.never_made()])
            observed.differences += decision_differences(self._graph, gateway.notes, unmade=True)
        gateway.note_new_files()
        gateway.outsiders.finish()
        self._compare_order([*gateway.file_changes.compare(), *gateway.reruns.repeated, *gateway.player.finish()])
        unread = sum(step.role == "file" and not step.effect for step in gateway.index.waiting.values())
        if elsewhere := len(gateway.index.waiting) - len(owed) - unread:
            gateway.substituted(f"{elsewhere} calls that other processes or late work made were not exercised")
        own = {step.number for step in gateway.own_steps}
        if any(step.effect and step.number not in own for step in gateway.index.waiting.values()):
            what = "side effects that other processes or late work made were not compared"
            gateway.note_reason(Why.EFFECT_NOT_COMPARED, what)
        if gateway.schedule.departed and self._plan.order == "historical":
            gateway.assume("the recorded completion order could not be kept throughout")
        recorded = self._graph.outcome.body if self._graph.outcome else None
        claim = {"verdict": gateway.conclusion.verdict, "candidate": gateway.conclusion.candidate}
        if recorded and self._task.entry != "command" and not gateway.has_stopped and not self._is_redacted():
            found = difference({"verdict": recorded.verdict, "candidate": recorded.candidate}, claim)
            if found:
                observed.differences.append(
                    diverged("outcome", "the run concludes otherwise", self._graph.outcome, found)
                )
        observed.overlapping = bool(gateway.schedule.concurrent)
        observed.trace = Trace(
            route=[f"{body.name}={body.selected}" for body in gateway.notes if isinstance(body, b.PolicyDecision)],
            tools=[name for kind, name in gateway.made if kind not in ("model", "file")],
            verdict=gateway.conclusion.verdict,
            tokens=observed.live_tokens + sum(map(tokens_of, gateway.served_bodies)),
        )

    def _compare_order(self, besides_steps: Sequence[Repeated]) -> None:
        gateway, spans = self.gateway, self.gateway.schedule.spans
        repeated = [
            Repeated(step.title, span_of(step), spans[step.number])
            for step in gateway.own_steps
            if step.effect and step.number in spans
        ]
        found = first_disorder([*repeated, *besides_steps])
        if found is None or self._plan.order != "historical":
            return
        message = f"the original had ended {found.earlier} before it began {found.later}; this run had not"
        if found.is_certain:
            self._observed.reordered = (found.earlier, found.later)
            self._observed.differences.append(diverged("reordered", message))
        else:
            gateway.note_reason(Why.EFFECT_NOT_COMPARED, message)

    def _is_redacted(self) -> bool:
        """A candidate that held a secret comes back with a placeholder, and so with another hash."""
        return any(ref["redacted"] for event in self._graph.of(b.Candidate) for ref in event.refs.values())
