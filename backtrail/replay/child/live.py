"""The calls that the operator opted into by name. They are recorded as new evidence, in the replay's own record.

A side effect is never among them: it runs only as the test double that the operator named for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.results import stored_result
from backtrail.evidence.steps import Step
from backtrail.producers.capture.housekeeping import is_for_credentials
from backtrail.producers.port.gateway import HttpRequest, Live, LiveHttp, Scope, ToolCall
from backtrail.producers.port.scope import entered
from backtrail.producers.recording.http_calls import SAFE_METHODS
from backtrail.producers.recording.live_run import Recording
from backtrail.providers.reading import recognise
from backtrail.replay.child.answers import Unanswered
from backtrail.replay.child.state import ReplayState
from backtrail.replay.matching.comparison import difference
from backtrail.replay.matching.divergences import diverged, tokens_of
from backtrail.replay.matching.requests import Request
from backtrail.replay.matching.stored_functions import hidden_write_in
from backtrail.schemas.bodies import ASSUMED, ToolAction
from backtrail.schemas.events import STAND_IN
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.codec import decode
from backtrail.schemas.wire.payloads import Absent
from backtrail.settings import load_object


class LiveCalls:
    def __init__(self, replay: ReplayState) -> None:
        self._replay, self._plan = replay, replay.plan
        self._events: list[bytes] = []
        self._tickets: list[tuple[Live, Step | None]] = []
        self._doubles: dict[str, Callable[..., Any]] = {}
        self._permitted = False
        key = StreamKey(replay.key.tenant, self._plan.record_id or "replay:none")
        self._recording = Recording(key, lambda _, value, __: self._events.append(value), lambda: replay.redactor)

    def load_doubles(self) -> None:
        self._doubles = {name: load_object(spec) for name, spec in self._plan.doubles.items()}

    @property
    def in_flight(self) -> bool:
        """Whether a call that may use the network is under way."""
        return self._permitted or any(not ticket.event for ticket, _ in self._tickets)

    @contextmanager
    def permitted(self, scope: Scope, name: str) -> Iterator[None]:
        """A policy, verifier or retriever that is run on its own is a live call if it was opted into."""
        if name not in self._plan.live:
            yield
            return
        self._replay.observed.live_called, self._permitted = [name], True
        try:
            with entered(scope._replace(parent=self._recording.emit(ToolAction(name)))):
                yield
        finally:
            self._permitted = False

    def call(self, scope: Scope, call: ToolCall, step: Step | None) -> Live:
        ticket = self.nested_call(
            scope, call._replace(effect=call.effect or (step.effect if step and step.effect != ASSUMED else ""))
        )
        if not ticket.double:
            self._opened(call.name, ticket, step)
        return ticket

    def nested_call(self, scope: Scope, call: ToolCall) -> Live:
        double = self._doubles.get(call.name)
        # The sandbox decides about programs and files, as it does outside a live tool.
        if call.role in ("program", "file"):
            return Unanswered(scope, must_stand_in=False)
        if not double and (call.effect or call.name in self._plan.effects):
            self._replay.block(f"run the side effect {call.name}", "side effect")
        statement = call.arguments.get("statement") if call.role == "database" and not double else None
        if isinstance(statement, str) and (what := hidden_write_in(call.name, statement)):
            self._replay.block(f"run {what}", "side effect")
        ticket = self._recording.call(scope, call._replace(effect="", source="test double") if double else call)
        if double:
            self._replay.assume(f"{call.name} ran as the test double {self._plan.doubles[call.name]}")
            ticket.double = double
        return ticket

    def http(self, scope: Scope, request: HttpRequest, asked: Request, step: Step | None) -> LiveHttp:
        if asked.kind != "model" and (request.method not in SAFE_METHODS or asked.name in self._doubles):
            self._replay.block(f"send {request.method} to {asked.name}")
        if asked.kind == "model":
            self._count_model_call()
        ticket = self._send(scope, request)
        self._opened("model" if asked.kind == "model" else asked.name, ticket, None if asked.kind == "model" else step)
        return ticket

    def _count_model_call(self) -> None:
        observed = self._replay.observed
        if observed.live_model_calls == self._plan.max_live_calls:
            self._replay.lack("the model's next answer: the budget of live calls is spent")
        observed.live_model_calls += 1

    def nested_http(self, scope: Scope, request: HttpRequest) -> LiveHttp:
        """Inside a live tool, a request that may change something needs its host opted into as well."""
        host = urlsplit(request.url).hostname
        harmless = (
            is_for_credentials(request)
            or request.method in SAFE_METHODS
            or recognise(request.method, request.url, request.body)
        )
        if not (self.in_flight and (harmless or host in self._plan.live)):
            self._replay.block(f"send {request.method} to {host}")
        return self._send(scope, request)

    def credentials(self, scope: Scope, request: HttpRequest) -> LiveHttp:
        ticket = self._send(scope, request)
        self._tickets.append((ticket, None))
        return ticket

    def _send(self, scope: Scope, request: HttpRequest) -> LiveHttp:
        if stand_in := STAND_IN.search(" ".join([request.url, *(value for _, value in request.headers)])):
            self._replay.lack(f"the value of {stand_in[1]}, which a live call needs; set that variable")
        return self._recording.http(scope, request)

    def _opened(self, name: str, ticket: Live, step: Step | None) -> None:
        self._tickets.append((ticket, step))
        if name not in self._replay.observed.live_called:
            self._replay.observed.live_called.append(name)

    def finish(self) -> None:
        """Hand over the new evidence, and say where it differs from the old."""
        if not (self._events or self._recording.open_calls):
            return
        self._recording.close()
        observed, fresh = self._replay.observed, Lineage(self._recording.key, map(decode, self._events))
        observed.live_events = [event.hex() for event in self._events]
        observed.live_tokens = sum(tokens_of(event.body) for event in fresh.events)
        for ticket, step in self._tickets:
            ends = ((self._replay.graph, step.end if step else None), (fresh, fresh.by_id.get(ticket.event)))
            old, new = (None if isinstance(value := stored_result(*end), Absent) else value for end in ends)
            if step and (found := difference(old, new)):
                observed.differences.append(
                    diverged("observation", f"{step.title} now gives another result", step, found)
                )
