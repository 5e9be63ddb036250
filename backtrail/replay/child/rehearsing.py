"""The gateway of a rehearsal: a replay in which the model may go its own way, through a whole session.

Reads are answered from anywhere in the session. A side effect gets a result that is modelled on a recorded one. The model
and other services are reached through the host, so the sandbox still bars the network. Each call is noted in `made`, and
the host compares those.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import orjson

from backtrail.evidence.lineage import Lineage
from backtrail.producers.capture.housekeeping import is_for_credentials, is_housekeeping
from backtrail.producers.capture.own_servers import is_to_itself
from backtrail.producers.capture.statements import is_a_write
from backtrail.producers.port.gateway import (
    RERUN,
    FileChange,
    HttpReply,
    HttpRequest,
    Live,
    LiveHttp,
    Scope,
    Served,
    ToolCall,
)
from backtrail.producers.port.scope import outside_run
from backtrail.producers.recording.http_calls import SAFE_METHODS
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.tool_finding.found_tools import note_asked_calls, offer_tools
from backtrail.providers.reading import read_answer, read_prompt, recognise
from backtrail.replay.child.answers import MadeUp, Overridden, Recorded, Unanswered
from backtrail.replay.child.gateway import ReplayGateway
from backtrail.replay.child.schedule import Schedule
from backtrail.replay.child.stage import Stage, graph_in
from backtrail.replay.line import Message
from backtrail.replay.matching.divergences import diverged
from backtrail.replay.matching.effects import recorded_effect
from backtrail.replay.matching.free_text import options_to_ignore
from backtrail.replay.matching.requests import Request, http_request, tool_request
from backtrail.replay.matching.session_calls import (
    MATCHED_IN_ITS_TURN,
    Kept,
    SessionCalls,
    may_change_something,
    statement_of,
)
from backtrail.replay.matching.substitution import carried_into, swaps_between
from backtrail.replay.plan import MODEL, Made, Plan, Why
from backtrail.schemas.bodies import ASSUMED, DECLARED, RETURNED, is_made_up_operation
from backtrail.schemas.events import STAND_IN
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.values import plain

_MAX_CALLS = 5000  # of one turn


def _text(data: bytes) -> str:
    return data.decode("latin-1")


def _as_a_new_message(tree: Any) -> Any:
    """A framework takes two messages with one id for the same, and drops the first."""
    if not isinstance(tree, dict):
        return tree
    if "tool_call_id" in tree and isinstance(tree.get("id"), str):
        return tree | {"id": os.urandom(16).hex()}
    return {name: _as_a_new_message(item) for name, item in tree.items()}


class _Noted(Live):
    """A call whose code really runs. `ticket` is that of a live tool or a double."""

    def __init__(
        self, made: Made, encode: Callable[[Any], bytes], inner: Scope | None, ticket: Live | None = None
    ) -> None:
        self._made, self._encode, self._ticket = made, encode, ticket
        self.inner, self.double = inner, ticket.double if ticket else None

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        if self._ticket:
            self._ticket.end(ending, value, items)
            self.event = self._ticket.event
        name = "items" if items is not None else "result" if ending == RETURNED else "error"
        self._made.ending, self._made.answer = (
            ending,
            {name: _text(self._encode(value if items is None else list(items)))},
        )


class RehearsingGateway(ReplayGateway):
    def __init__(
        self, graph: Lineage, plan: Plan, redactor: Redactor, give_up: Callable[[], NoReturn], stage: Stage
    ) -> None:
        super().__init__(graph, plan, redactor, give_up)
        self.stage, self._rehearsal, self._turn, self.last_words = stage, stage.rehearsal, stage.turn, ""
        self.carried = stage.state if stage.rehearsal.carries_state else None
        self.schedule = Schedule(graph, (), "historical")
        for step in self.steps:
            if step.role not in MATCHED_IN_ITS_TURN and (step.role != "checkpoint" or step.name.startswith("store ")):
                self.index.waiting.pop(step.number, None)

    def _assume(self, text: str) -> None:
        if text not in self.observed.assumed:
            self.observed.assumed.append(text)

    def _note(self, scope: Scope, made: Made) -> Made:
        with self._mutex:
            if self.has_stopped:
                self._stop("the rehearsal has already stopped")
            if len(self.observed.made) >= _MAX_CALLS:
                self.block(f"make more than {_MAX_CALLS:,} calls in one turn")
            made.parent = int(scope.parent.removeprefix(RERUN)) if scope.is_rerun else None
            self.made.append((made.role, made.name))
            self.observed.made.append(made)
        return made

    def _ask_the_host(self, message: Message) -> Message:
        if lacks := (answer := self.stage.ask(message)).get("lacks"):
            self.observed.options += answer.get("options", [])
            self.lack(lacks)
        return answer

    def _from(self, kept: Kept, made: Made, request: Request, *, is_modelled: bool = False) -> Recorded:
        """A modelled result has the new arguments wherever the recorded one quoted the old."""
        end, identity = kept.step.end, (kept.graph.key.run_id, kept.step.start.id)
        swaps = list(swaps_between(plain(kept.request.tree), plain(request.tree))) if is_modelled else []
        is_a_repeat = identity in self.stage.served_events
        self.stage.served_events.add(identity)

        def reworked(data: bytes) -> bytes:
            if not (swaps or is_a_repeat) or (tree := parse(data)) is None:
                return data
            return orjson.dumps(_as_a_new_message(carried_into(tree, swaps).tree))

        served = Recorded(self, kept.step, graph=kept.graph, rework=reworked)
        names = (name for name in ("result", "error", "items", "response", "http") if end and name in end.refs)
        stored = {name: kept.graph.payloads.get(end, name) or b"null" for name in names if end}
        made.ending, made.latency_us = kept.step.ending, int(kept.step.latency_s * 1e6)
        made.answer = {name: _text(data if name == "http" else reworked(data)) for name, data in stored.items()}
        asked = kept.step.start.refs.get("arguments")
        if asked and asked["lossy"]:
            self.assume(
                f"part of the request to {request.title} was not recorded, so it was not compared", degrades=True
            )
        return served

    def _borrowed(self, request: Request, *, any_call: bool) -> Kept | None:
        if request.name not in self._rehearsal.borrow:
            return None
        asked = {
            "wants": "loan",
            "name": request.name,
            "key": self.stage.calls.key_of(request).hex(),
            "any_call": any_call,
        }
        if not (bundle := self._ask_the_host(asked | {"turn": self._turn}).get("bundle")):
            return None
        lender = SessionCalls([graph_in(bundle)], self._rehearsal.ignore, (), ())
        return next(iter(lender.equal(request, 0) or (lender.like(request, 0) if any_call else ())), None)

    def _stop_at(self, request: Request, *, is_an_effect: bool) -> NoReturn:
        name, alike = request.name, self.stage.calls.like(request, self._turn)
        if request.kind == "model":
            options = [f"--live {MODEL}"]
        elif is_an_effect:
            options = [f"--override {name}=JSON", f"--borrow {name}"]
        else:
            options = next(filter(None, (options_to_ignore(request, kept.request) for kept in alike)), [])
            options = options or [f"--borrow {name}", f"--{'live' if request.kind == 'http' else 'rerun'} {name}"]
        options = [
            option for option in options if option not in [f"--borrow {each}" for each in self._rehearsal.borrow]
        ]
        if not self.has_stopped:
            self.observed.options += options
            self.observed.stopped_at_effect = is_an_effect
        how = "never made this call to" if alike else "never called"
        self.miss(diverged("unrecorded", f"the recording {how} {request.title}"))

    def _answer_a_read(self, made: Made, request: Request) -> tuple[Recorded, Kept | None]:
        """The answer and, if it is this turn's own, the recorded call."""
        kept, spoiler = self.stage.calls.read(request, self._turn)
        if spoiler:
            self.assume(f"{request.title} may now give another answer, since {spoiler} is not as it was", degrades=True)
        if kept and self.stage.calls.asks_of_another_number(request, kept):
            self.assume(f"{request.title} was asked about another number, in what is ignored", degrades=True)
        if kept is None and (loan := self._borrowed(request, any_call=False)):
            self._assume(f"{request.title} was answered from another run")
            return self._from(loan, made, request), None
        if kept is None:
            self._stop_at(request, is_an_effect=False)
        return self._from(kept, made, request), kept if kept.graph is self.graph else None

    def _answer_an_effect(self, made: Made, request: Request) -> tuple[Recorded, Kept | None]:
        kept, is_this_call = self.stage.calls.effect(request, self._turn, is_a_step=made.parent is None)
        if (kept := kept or self._borrowed(request, any_call=True)) is None:
            self._stop_at(request, is_an_effect=True)
        if not is_this_call:
            self._assume(f"a new call of {request.title} was given a result modelled on a recorded one")
        served = self._from(kept, made, request, is_modelled=True)
        return served, kept if is_this_call and kept.graph is self.graph else None

    def _run_again(self, scope: Scope, call: ToolCall, made: Made, request: Request) -> Live:
        recorded = next(iter(self.stage.calls.like(request, self._turn)), None)
        may_write = call.effect or (recorded and recorded.step.effect not in ("", ASSUMED))
        if (may_write or call.name in self.plan.effects) and not self.is_cut_off:
            self.block(f"run the side effect {call.name} while the kernel does not bar the network", "side effect")
        self.reruns.note_run(call.name, recorded.step if recorded and recorded.graph is self.graph else None)
        made.was_run = True
        number = next(at for at in range(len(self.observed.made) - 1, -1, -1) if self.observed.made[at] is made)
        return _Noted(made, self.encoded, scope._replace(parent=f"{RERUN}{number}"))

    def _is_for_the_scratch_copy(self, call: ToolCall, request: Request) -> bool:
        if call.name != "sqlite" or call.connection is None:
            return False
        if statement_of(request).upper() in ("COMMIT", "ROLLBACK"):
            return True
        may_run = self.carried is not None
        return may_run and bool(outside_run(self.stage.tables.is_for_the_copy, call.connection, statement_of(request)))

    def _file(self, scope: Scope, call: ToolCall) -> Live | Served:
        """What goes into a file is compared when the turn ends."""
        path = text_of(call.arguments.get("path"))
        if call.effect:
            self.stage.written_files.add(path)
        is_recorded = self.index.holds(tool_request(call.name, self.encoded(call.arguments), "file"))
        if path in self.stage.written_files and not (call.effect and is_recorded):
            return Unanswered(None, must_stand_in=not call.effect)
        return super().call(scope, call)

    def file_changed(self, scope: Scope, change: FileChange) -> None:
        if self.has_begun and not scope.parent:
            self.stage.written_files.update(
                text_of(change.arguments[n]) for n in ("path", "to") if n in change.arguments
            )
        super().file_changed(scope, change)

    def call(self, scope: Scope, call: ToolCall) -> Live | Served:
        is_a_checkpoint = call.role == "checkpoint" and not call.name.startswith("store ")
        if not self.has_begun or (scope.parent and not scope.is_rerun) or is_a_checkpoint:
            return super().call(scope, call)
        if call.role in MATCHED_IN_ITS_TURN:
            return self._file(scope, call) if call.role == "file" else super().call(scope, call)
        name, arguments = self.redactor.label(call.name), self.encoded(call.arguments)
        request = tool_request(name, arguments, call.role)
        is_for_scratch = call.role == "database" and self._is_for_the_scratch_copy(call, request)
        if call.incidental:
            return Unanswered(None, must_stand_in=True) if is_for_scratch else super().call(scope, call)
        self.reruns.saw(call)
        made = self._note(
            scope, Made(name=name, role=call.role, call_id=call.call_id, asked={"arguments": _text(arguments)})
        )
        alike = self.stage.calls.like(request, self._turn)
        made.is_effect = bool(call.effect) or may_change_something(call.role, name, self._effect_names)
        if call.role == "database":
            made.is_effect = is_a_write(statement_of(request))
        elif not made.is_effect:
            made.is_effect = any(kept.is_effect for kept in self.stage.calls.equal(request, self._turn) or alike)
        if is_for_scratch:
            made.ending = RETURNED
            return Unanswered(None, must_stand_in=True)
        return self._answer_a_tool(scope, call, made, request, alike)

    def _answer_a_tool(
        self, scope: Scope, call: ToolCall, made: Made, request: Request, alike: Sequence[Kept]
    ) -> Live | Served:
        plan = self.plan
        if call.name in plan.overrides:
            self._assume(f"the result of {request.title} was overridden")
            made.ending, made.answer = RETURNED, {"result": _text(orjson.dumps(plan.overrides[call.name]))}
            return Overridden(plan.overrides[call.name])
        if call.name in (*plan.doubles, *plan.live):
            self._assume(f"{request.title} was {'a test double' if call.name in plan.doubles else 'really called'}")
            ticket = self.live.call(scope._replace(parent=""), call, alike[0].step if alike else None)
            return _Noted(made, self.encoded, ticket.inner, ticket)
        is_a_helper = call.is_found and any(self._is_better_run(k.step) for k in alike if k.graph is self.graph)
        if (
            is_a_helper
            or any(self.stage.calls.must_be_run(kept, plan.rerun) for kept in alike)
            or call.name in plan.rerun
        ):
            return self._run_again(scope, call, made, request)
        served, own = (self._answer_an_effect if made.is_effect else self._answer_a_read)(made, request)
        served.answers_call(call.call_id)
        self.unseen_effects.compare(call, own.step if own else None)
        operation = getattr(own.step.start.body, "operation_id", "") if own else ""
        if call.effect == DECLARED and call.is_method and own:
            is_named = call.operation_id is not None and not is_made_up_operation(operation)
            if not (is_named and self.redactor.label(call.operation_id or "")[:200] == operation[:200]):
                self.note_reason(Why.EFFECT_NOT_COMPARED, f"{call.name} may have been called on another object")
        return served

    def _relayed(self, request: HttpRequest, wants: str) -> tuple[HttpReply, int]:
        """The reply, and how long it took in microseconds."""
        if stand_in := STAND_IN.search(" ".join([request.url, *(value for _, value in request.headers)])):
            self.lack(f"the value of {stand_in[1]}, which a live call needs; set that variable")
        if request.body is None:
            self.lack("the body of a request that is sent in pieces")
        sent = {
            "method": request.method,
            "url": request.url,
            "headers": list(request.headers),
            "body": _text(request.body),
        }
        return self._reply_in(self._ask_the_host({"wants": wants, **sent}))

    def _reply_in(self, answer: Message) -> tuple[HttpReply, int]:
        body = answer["body"].encode("latin-1")
        headers = [*map(tuple, answer["headers"]), ("content-length", str(len(body)))]
        return HttpReply(answer["status"], "", headers, [body] if body else []), answer.get("latency_us", 0)

    def _as_answered(self, made: Made, reply: HttpReply, latency_us: int) -> MadeUp:
        made.ending, made.latency_us = RETURNED, latency_us
        made.answer = {"response": _text(b"".join(reply.chunks)), "http": _text(orjson.dumps({"status": reply.status}))}
        return MadeUp(reply)

    def _model(self, scope: Scope, request: HttpRequest, made: Made, asked: Request) -> Served:
        api = recognise(request.method, request.url, request.body)
        offer_tools(scope, read_prompt(api.name if api else "", parse(request.body or b"")))
        served: Served
        if self._rehearsal.asks_the_model:
            served = self._as_answered(made, *self._relayed(request, "model"))
        else:
            served = self._answer_a_read(made, asked)[0]
        answer = read_answer(api.name if api else "", b"".join(served.reply().chunks))
        note_asked_calls(scope, answer.tool_calls)
        self.last_words = answer.text or self.last_words
        return served

    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp | Served:
        if not self.has_begun or is_to_itself(request) or (scope.parent and not scope.is_rerun):
            return super().http(scope, request)
        for name, value in request.headers:
            self.redactor.header(name, value)
        url, body = (
            self.redactor.scrub(request.url.encode("utf-8", "replace")).decode(),
            self.redacted(request.body or b""),
        )
        asked = http_request(request.method, url, body)
        alike = self.stage.calls.like(asked, self._turn)
        if asked.kind != "model" and not alike and is_housekeeping(request):
            is_needed = self._rehearsal.asks_the_model and is_for_credentials(request)
            return MadeUp(self._relayed(request, "credentials")[0]) if is_needed else super().http(scope, request)
        target = _text(orjson.dumps({"method": request.method, "url": url}))
        role = "model" if asked.kind == "model" else "http"
        made = self._note(scope, Made(name=asked.name, role=role, asked={"http": target, "request": _text(body)}))
        if asked.kind == "model":
            return self._model(scope, request, made, asked)
        calls = self.stage.calls
        if linked := next(filter(calls.calls_a_linked_run, [*calls.equal(asked, self._turn), *alike]), None):
            linked.is_used = True
            wanted = {"wants": "run", "links": list(linked.links), "old": linked.request.tree, "new": asked.tree}
            made.link = (answer := self._ask_the_host(wanted))["link"]
            return self._as_answered(made, *self._reply_in(answer))
        made.is_effect = request.method not in SAFE_METHODS
        if asked.name in self.plan.overrides:
            self._assume(f"the answer of {asked.title} was overridden")
            return self._as_answered(made, Overridden(self.plan.overrides[asked.name]).reply(), 0)
        if asked.name in self.plan.live:
            self._assume(f"{asked.title} was really called")
            return self.live.http(scope._replace(parent=""), request, asked, None)
        served, own = (self._answer_an_effect if made.is_effect else self._answer_a_read)(made, asked)
        if own:
            self.unseen_effects.compare_request(request, own.step)
        return served

    def conclude_the_turn(self) -> None:
        """Leaves in `effects` and `effects_left_out` only what `made` does not show: files, programs and channels."""
        observed, history = self.observed, self.stage.history_files if self.carried is not None else set()
        observed.changed_tools += self.reruns.changed_but_not_run(self.changed_tools.tools_with_other_helpers())
        self.changed_tools.note_edited_scripts()
        self.outsiders.finish()
        self.file_changes.compare()
        self.player.finish()
        owed = (step for step in self.own_steps if step.number in self.index.waiting and step.role != "file")
        observed.effects_left_out += [recorded_effect(self.graph, s) for s in owed if s.effect and not self.has_stopped]
        if self.queued_work.is_any_left:
            self.cannot_compare("what becomes of the work that it put on a queue")
        if any(step.effect and self.graph.task and step.start.writer != self.graph.task.writer for step in self.steps):
            self.cannot_compare("what other processes or late work did")
        observed.effects, observed.effects_left_out = (
            [effect for effect in effects if members(effect.arguments).get("path") not in history]
            for effects in ([each for each in observed.effects if each.proposed], observed.effects_left_out)
        )
        observed.history_tables = self.stage.history_tables()
        for place in (*observed.history_tables, *(["a file"] if history else [])):
            self._assume(f"the conversation that is kept in {place} was carried from turn to turn, and not compared")
