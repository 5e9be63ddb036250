"""Runs a tool's present code, while the calls that it makes are answered from those recorded inside the original.

It also keeps track of tools whose code has changed and was not run, since their recorded results may no longer hold.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from backtrail.evidence.steps import Step, step_numbers
from backtrail.producers.port.gateway import RERUN, HttpRequest, Live, LiveHttp, Scope, Served, ToolCall
from backtrail.producers.port.scope import current_lane
from backtrail.producers.recording.http_calls import SAFE_METHODS
from backtrail.replay.child.answers import Overridden, Recorded, Unanswered
from backtrail.replay.child.fine_print import FinePrint
from backtrail.replay.child.library_statements import LibraryStatements
from backtrail.replay.child.live import LiveCalls
from backtrail.replay.child.state import ReplayState
from backtrail.replay.child.unseen_effects import UnseenEffects
from backtrail.replay.matching.comparison import difference
from backtrail.replay.matching.divergences import describe_miss, diverged
from backtrail.replay.matching.order import Repeated, Span, span_of
from backtrail.replay.matching.requests import CallIndex, Request, recorded_request
from backtrail.replay.plan import MODEL
from backtrail.schemas.bodies import ASSUMED, RAISED, RETURNED, ToolAction
from backtrail.schemas.loose_json import parse
from backtrail.schemas.values import plain


class Rerun(Live):
    def __init__(self, replay: ReplayState, scope: Scope, step: Step | None) -> None:
        self._replay, self._step = replay, step
        self.inner = scope._replace(parent=RERUN + (step.start.id if step else ""))

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        replay, step = self._replay, self._step
        if step is None or step.end is None or step.number < 0 or replay.has_stopped:
            return
        replay.observed.tools_that_failed += [step.number] if ending == RAISED != step.ending else []
        replay.observed.tools_that_returned += [step.number] if ending == RETURNED else []
        name = "items" if items is not None else "result" if step.ending == RETURNED else "error"
        old, new = replay.graph.value(step.end, name), plain(parse(replay.encoded(value if items is None else items)))
        if found := difference(old, new):
            replay.observed.differences.append(
                diverged("observation", f"{step.title} now gives another result", step, found)
            )


class Reruns:
    def __init__(
        self,
        replay: ReplayState,
        live: LiveCalls,
        unseen_effects: UnseenEffects,
        library_statements: LibraryStatements,
        fine_print: FinePrint,
    ) -> None:
        self.repeated: list[Repeated] = []  # the side effects that tools made again
        self._unseen_effects, self._fine_print = unseen_effects, fine_print
        self._library_statements = library_statements
        self._replay, self._live, self._plan = replay, live, replay.plan
        self._indexes: dict[str, CallIndex] = {}
        self._ran: set[str] = set()
        self._names: dict[str, str] = {}  # of the tools that were run, by the event that began the original call
        self._versions: defaultdict[str, set[str]] = defaultdict(set)  # today's, by the tool's name
        self._mutex = threading.RLock()

    def saw(self, call: ToolCall) -> None:
        self._versions[call.name].add(call.version)

    def is_wanted(self, name: str, step: Step | None) -> bool:
        """A tool that another calls can be reached only by running that one too."""
        within = self._replay.calls_inside.get(step.start.id, ()) if step and self._plan.rerun else ()
        return name in self._plan.rerun or any(self.is_wanted(inner.name, inner) for inner in within)

    def start(self, scope: Scope, call: ToolCall, step: Step | None) -> Live:
        is_an_effect = call.effect or call.name in self._plan.effects or (step and step.effect not in ("", ASSUMED))
        if is_an_effect and not self._replay.is_cut_off:
            attempt = f"run the side effect {call.name} while the kernel does not bar the network"
            self._replay.block(attempt, "side effect")
        self.note_run(call.name, step)
        return Rerun(self._replay, scope, step)

    def note_run(self, name: str, step: Step | None) -> None:
        self._ran.add(name)
        self._replay.assume(f"{name} was run again, on its recorded calls and today's clock")
        self._names[step.start.id if step else ""] = name

    def _index_of(self, scope: Scope) -> CallIndex:
        parent = scope.parent.removeprefix(RERUN)
        if parent not in self._indexes:
            self._indexes[parent] = CallIndex(self._replay.graph, self._replay.calls_inside.get(parent, ()))
        return self._indexes[parent]

    @cached_property
    def _reads(self) -> dict[bytes, Step]:
        """A read that the tool did not make here may have been made elsewhere in the run, or earlier in this call."""
        calls = (step for step in chain(self._replay.steps, *self._replay.calls_inside.values()) if not step.effect)
        return {request.key: step for step in calls if (request := recorded_request(self._replay.graph, step))}

    def _recorded(self, scope: Scope, request: Request) -> Step | None:
        with self._mutex:
            step = self._index_of(scope).take(request, "")
            if step and not getattr(step.start.body, "incidental", False):
                self._unseen_effects.note_order(step)
            return step or self._reads.get(request.key)

    def call(self, scope: Scope, call: ToolCall, request: Request) -> Live | Served:
        """Open a call that a tool makes while it is run again."""
        replay, plan = self._replay, self._plan
        if call.role == "program":
            if not plan.allow_exec:
                replay.lack(f"what {request.title} gave inside a tool; pass --allow-exec to run it in the sandbox")
            replay.substituted(f"{request.title} was really run, inside a tool")
            return Unanswered(None, must_stand_in=False)
        step = self._recorded(scope, request)
        if step is None and call.role == "file" and not (call.effect or call.incidental):
            replay.substituted(f"{call.arguments['path']} is not in the recording, so today's was read")
        if step is None and call.incidental:
            self._library_statements.library_wrote(call, as_recorded=False)
        if step is None and (call.incidental or (call.role == "file" and not call.effect)):
            return Unanswered(None, must_stand_in=not (call.role == "file" and call.effect))
        is_an_effect = bool(call.effect) or call.name in plan.effects
        if step is None and is_an_effect:
            replay.propose(request)
        if call.name in plan.overrides:
            return Overridden(plan.overrides[call.name])
        if call.name in plan.doubles or call.name in plan.live:
            return self._live.call(scope._replace(parent=""), call, None)
        if self.is_wanted(call.name, step):
            return self.start(scope, call, step or next(self._index_of(scope).alike(request), None))
        if step:
            self._unseen_effects.compare(call, step)
            self._fine_print.note_call(call, request, step)
        return self._served(scope, request, step, is_an_effect)

    def http(self, scope: Scope, request: HttpRequest, asked: Request) -> LiveHttp | Served:
        name = MODEL if asked.kind == "model" else asked.name
        step, is_an_effect = self._recorded(scope, asked), asked.kind != "model" and request.method not in SAFE_METHODS
        if step is None and is_an_effect:
            self._replay.propose(asked)
        if name in self._plan.overrides:
            return Overridden(self._plan.overrides[name])
        if name in self._plan.live:
            return self._live.http(scope._replace(parent=""), request, asked, None)
        if step:
            self._unseen_effects.compare_request(request, step)
            self._fine_print.note_request(request, asked, step)
        return self._served(scope, asked, step, is_an_effect)

    def _served(self, scope: Scope, request: Request, step: Step | None, is_an_effect: bool) -> Served:
        replay, index = self._replay, self._index_of(scope)
        if step and step.effect:
            moment = next(replay.schedule.moments)
            now = Span(current_lane(scope).name, moment, moment)
            self.repeated.append(Repeated(step.title, span_of(step), now, waits_its_turn=False))
        if step:
            return Recorded(replay, step)
        if index.unreadable:
            replay.lack("the calls inside a tool, which only tier 3 keeps")
        alike = list(index.alike(request))
        miss = describe_miss(replay.graph, request, alike, list(index.waiting.values()), "", 0)
        outer = step_numbers(replay.graph).get(scope.parent.removeprefix(RERUN))
        if not replay.has_stopped:
            replay.observed.stopped_at_effect |= is_an_effect
            replay.observed.stopped_inside = self._names.get(scope.parent.removeprefix(RERUN), "")
        return replay.miss(miss.model_copy(update={"step": outer, "message": f"inside a tool, {miss.message}"}))

    def has_run(self, call: str) -> bool:
        """Whether the tool's code was run again for the recorded call that this event began."""
        return call in self._names

    def writes_left_out(self) -> Iterator[Step]:
        """The side effects inside a tool that its new code did not make."""
        waiting = (
            self._indexes[call].waiting.values() if call in self._indexes else self._replay.calls_inside.get(call, ())
            for call in self._names
        )
        return (step for steps in waiting for step in steps if step.effect and step.role != "program")

    def changed_but_not_run(self, with_other_helpers: set[str]) -> list[str]:
        """A declared tool counts even if the replay never reached it, as when another tool calls it."""
        called = set(self._versions)
        for name, version in (tool for tool in self._replay.declared_tools if tool[0] not in called):
            self._versions[name].add(version())
        replaced = self._ran | {*self._plan.live, *self._plan.doubles, *self._plan.overrides}
        recorded = {(action.body.name, action.body.version) for action in self._replay.graph.of(ToolAction)}
        today = {
            name: set(map(self._replay.redactor.label, filter(None, found))) for name, found in self._versions.items()
        }
        changed = {name for name, version in recorded if version and today.get(name) and version not in today[name]}
        # A changed tool may itself be the helper that differs, so the others are named only once it has been dealt with.
        return sorted(changed - replaced or with_other_helpers - replaced)
