"""Records one call, from its intent to its ending."""

import os
import socket
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any, Final, NoReturn

from backtrail.common.interruptions import is_interruption
from backtrail.errors import RecordingError
from backtrail.producers.capture.circumstances import circumstances_of, circumstances_within_a_tool
from backtrail.producers.capture.stores import state_of_stores
from backtrail.producers.hooking.guard import contained, raise_to_agent
from backtrail.producers.log.writer import Content, value_content
from backtrail.producers.port.gateway import Live, Scope, ToolCall
from backtrail.producers.port.origins import call_site
from backtrail.producers.port.scope import current_lane
from backtrail.producers.recording.run_writer import RunWriter
from backtrail.schemas.bodies import (
    ASSUMED,
    BOUNDARY_ROLES,
    CHANGED_A_STORE,
    CIRCUMSTANCES,
    DECLARED,
    MESSAGE,
    PAUSED,
    RAISED,
    RETURNED,
    Body,
    Observation,
    SideEffect,
    ToolAction,
    built,
    made_up_operation,
)
from backtrail.schemas.events import EdgeKind, link

_MAX_CAUSES: Final = 32
# Parts of the names of exceptions' classes, which clients spell much alike.
_NEVER_SENT: Final = ("Refused", "ConnectError", "ConnectTimeout", "NewConnection", "ConnectorError", "gaierror")
_CUT_OFF: Final = ("Timeout", "Connection", "Transport", "Protocol", "Disconnected", "IncompleteRead", "Cancelled")


def worker_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def refuse(side_effect: str) -> NoReturn:
    """In strict mode, a side effect whose intent is not on disk is not run."""
    message = f"{side_effect} was not run: its intent could not be recorded. Free space for the spool."
    raise_to_agent(RecordingError(message))


class RecordedCall(Live):
    def __init__(self, recording: RunWriter, scope: Scope, call: ToolCall) -> None:
        self._recording, self._scope, self._call, self._effect = recording, scope, call, call.effect
        self.gateway = scope.gateway
        self._lane = call.lane or current_lane(scope)
        self._place = recording.place(scope, self._lane)
        self._label = recording.redactor.label
        self._site = self._label(call_site())
        self._tier = 3 if scope.parent and not call.is_for_a_replay else 1
        if self.gateway.memo.unwritten and call.role != MESSAGE:
            self.gateway.memo.catch_up()
        self._action = self._operation = self._attempt = ""
        self._ended = False
        self._started_ns = monotonic_ns()

    def _begin(self, contents: Sequence[Content]) -> None:
        call, label, lease = self._call, self._label, self._scope.lease
        if self._effect:
            self._attempt = os.urandom(8).hex()
            if call.operation_id is not None:
                self._operation = label(call.operation_id)
            elif lease and self._effect == DECLARED:
                self._operation, self._attempt = lease.operation_id, lease.attempt_id
            else:
                self._operation = made_up_operation(self._attempt)
        action = built(
            ToolAction,
            name=label(call.name),
            role=call.role,
            version=label(call.version),
            effect=self._effect,
            call_id=label(call.call_id),
            site=self._site,
            operation_id=self._operation,
            incidental=call.incidental,
            billed_as=call.billed_as,
            links=call.links,
        )
        with contained(f"the circumstances of {call.name}", self.gateway):
            describe = circumstances_within_a_tool if self._scope.parent else circumstances_of
            if found := describe(self._scope.gateway, call):
                contents = [*contents, self._value(CIRCUMSTANCES, found)]
        links = link(EdgeKind.CAUSED, self._scope.parent, lease.event if lease else "")
        self._action = self._recording.emit(action, contents, links, self._place, sync=bool(self._effect))
        if self._effect and not self._action and self._recording.strict:
            refuse(call.name)
        self._started_ns = monotonic_ns()

    def _latency_us(self) -> int:
        return (monotonic_ns() - self._started_ns) // 1000 if self.latency_us is None else self.latency_us

    def _finish(self, ending: str, state: str, contents: Sequence[Content]) -> None:
        call, label, lease = self._call, self._label, self._scope.lease
        body: Body
        written_inside = self._recording.written_inside.pop(self._action, "")
        if self._action in self._scope.gateway.memo.tools_that_sent:
            self._scope.gateway.memo.tools_that_sent.discard(self._action)
            written_inside = written_inside or ASSUMED
        if call.is_found and written_inside and not self._effect:
            self._effect, self._attempt = written_inside, os.urandom(8).hex()
            self._operation = made_up_operation(self._attempt)
        if self._scope.parent and (written := self._effect or written_inside):
            self._recording.saw_write_inside(self._scope.parent, written)
        if self._effect:
            body = SideEffect(
                name=label(call.name),
                ending=ending,
                latency_us=self._latency_us(),
                effect=self._effect,
                state=state,
                operation_id=self._operation,
                attempt_id=self._attempt,
                worker_id=lease.worker_id if lease else worker_id(),
                lease_epoch=lease.epoch if lease else None,
                idempotency_key=label(call.idempotency_key or (lease.idempotency_key if lease else "")),
                precondition=self.precondition,
                postcondition=self.postcondition,
            )
        else:
            body = built(
                Observation,
                name=label(call.name),
                ending=ending,
                latency_us=self._latency_us(),
                source=label(call.source or call.name),
                snapshot=label(call.snapshot),
                freshness=label(call.freshness),
                authority=label(call.authority),
                scope=label(call.scope),
            )
        links = link(EdgeKind.CAUSED if self._effect else EdgeKind.OBSERVED_BY, self._action)
        self._ended_as(self._recording.emit(body, contents, links, self._place))

    def _ended_as(self, event: str) -> None:
        self.event = event
        if not (self._scope.parent or self._call.incidental):
            self._lane.last_call = event

    def _value(self, name: str, value: Any) -> Content:
        return value_content(name, value, self._recording.redactor, self._tier)

    def _claim(self) -> bool:
        if self.gateway and self.gateway.memo.unwritten and self._call.role != MESSAGE:
            self.gateway.memo.catch_up()
        first, self._ended = not self._ended, True
        self._recording.open_calls.pop(self, None)
        return first


class RecordedTool(RecordedCall):
    def __init__(self, recording: RunWriter, scope: Scope, call: ToolCall) -> None:
        super().__init__(recording, scope, call)
        self._begin([self._value("arguments", call.arguments)])
        self.inner = scope._replace(parent=self._action or "lost")
        is_watched = scope.gateway.memo.stores and not scope.parent and call.role not in BOUNDARY_ROLES
        self._stores = state_of_stores(scope.gateway.memo) if is_watched else None

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        if self._claim():
            contents = [] if items is None else [self._value("items", list(items))]
            if self.awaited:
                contents.append(self._value("awaited", True))
            if self._stores is not None and self._stores != state_of_stores(self._scope.gateway.memo):
                contents.append(self._value(CHANGED_A_STORE, True))
            if self.changes:
                contents.append(self._value("changes", self.changes))
            if ending in (RETURNED, RAISED, PAUSED):
                contents.append(self._value("result" if ending == RETURNED else "error", value))
            state = effect_state(ending, value) if self._effect or self._call.is_found else ""
            self._finish(ending, "uncommitted" if state == "committed" and self.is_uncommitted else state, contents)


def _causes(error: BaseException) -> list[BaseException]:
    """The error, and all that it wraps: as its cause, in its arguments, or as a group."""
    found = [error]
    for each in found:
        wrapped = (each.__cause__, each.__context__, *each.args, *vars(each).values())
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for inner in (*wrapped, *members):
            if isinstance(inner, BaseException) and len(found) < _MAX_CAUSES and all(inner is not e for e in found):
                found.append(inner)
    return found


def _is_named(error: BaseException, words: Sequence[str]) -> bool:
    return any(word in cls.__name__ for cls in type(error).__mro__ for word in words)


def _may_have_arrived(error: BaseException) -> bool:
    """A refused connection is often wrapped in a broader error, and a connection's timeout wraps a plain one."""
    related = _causes(error)
    unsent = [each for each in related if _is_named(each, _NEVER_SENT)]
    explained = {id(inner) for each in unsent for inner in _causes(each)}
    return any(
        _is_named(each, _CUT_OFF) and id(each) not in explained and not any(inner in unsent for inner in _causes(each))
        for each in related
    )


def effect_state(ending: str, error: Any) -> str:
    """A timeout or a broken connection, however it is wrapped, leaves it open whether the change was made."""
    if ending in (RETURNED, PAUSED):
        return "committed" if ending == RETURNED else "paused"
    is_certain = ending == RAISED and isinstance(error, Exception) and not is_interruption(error)
    return "failed" if is_certain and not _may_have_arrived(error) else "unknown"
