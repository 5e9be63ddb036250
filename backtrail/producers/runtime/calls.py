"""Records one call, from its intent to its ending."""

import os
import socket
from collections.abc import Sequence
from time import monotonic_ns
from typing import Any

from backtrail.errors import RecordingError
from backtrail.producers.log.writer import Content, value_content
from backtrail.producers.runtime.frames import call_site
from backtrail.producers.runtime.gateway import Live, Scope, ToolCall
from backtrail.producers.runtime.run_writer import RunWriter
from backtrail.producers.runtime.scope import current_lane
from backtrail.schemas.bodies import (
    DECLARED,
    RAISED,
    RETURNED,
    Body,
    Observation,
    SideEffect,
    ToolAction,
    made_up_operation,
)
from backtrail.schemas.events import EdgeKind, link


def worker_id() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class RecordedCall(Live):
    def __init__(self, recording: RunWriter, scope: Scope, call: ToolCall, effect: str) -> None:
        self._recording, self._scope, self._call, self._effect = recording, scope, call, effect
        self._lane = current_lane(scope)
        self._place = recording.place(scope, self._lane)
        self._site = recording.redactor.label(call_site())
        self._tier = 3 if scope.parent else 1
        self._action = self._operation = self._attempt = ""
        self._ended = False
        self._started_ns = monotonic_ns()

    def _begin(self, contents: Sequence[Content]) -> None:
        call, label, lease = self._call, self._recording.redactor.label, self._scope.lease
        if self._effect:
            self._attempt = os.urandom(8).hex()
            if call.operation_id is not None:
                self._operation = label(call.operation_id)
            elif lease and self._effect == DECLARED:
                self._operation, self._attempt = lease.operation_id, lease.attempt_id
            else:
                self._operation = made_up_operation(self._attempt)
        action = ToolAction(
            name=label(call.name),
            role=call.role,
            version=label(call.version),
            effect=self._effect,
            call_id=label(call.call_id),
            site=self._site,
            operation_id=self._operation,
        )
        links = link(EdgeKind.CAUSED, self._scope.parent, lease.event if lease else "")
        self._action = self._recording.emit(action, contents, links, self._place, sync=bool(self._effect))
        if self._effect and not self._action and self._recording.strict:
            raise RecordingError(
                f"{call.name} was not run: its intent could not be recorded. Free space for the spool."
            )
        self._started_ns = monotonic_ns()

    def _latency_us(self) -> int:
        return (monotonic_ns() - self._started_ns) // 1000

    def _finish(self, ending: str, state: str, contents: Sequence[Content]) -> None:
        call, label, lease = self._call, self._recording.redactor.label, self._scope.lease
        body: Body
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
            described = (call.source or call.name, call.snapshot, call.freshness, call.authority, call.scope)
            body = Observation(label(call.name), ending, self._latency_us(), *map(label, described))
        links = link(EdgeKind.CAUSED if self._effect else EdgeKind.OBSERVED_BY, self._action)
        self._ended_as(self._recording.emit(body, contents, links, self._place))

    def _ended_as(self, event: str) -> None:
        self.event = event
        if not self._scope.parent:
            self._lane.last_call = event

    def _value(self, name: str, value: Any) -> Content:
        return value_content(name, value, self._recording.redactor, self._tier)

    def _claim(self) -> bool:
        first, self._ended = not self._ended, True
        self._recording.open_calls.pop(self, None)
        return first


class RecordedTool(RecordedCall):
    def __init__(self, recording: RunWriter, scope: Scope, call: ToolCall) -> None:
        super().__init__(recording, scope, call, DECLARED if call.effect else "")
        self._begin([self._value("arguments", call.arguments)])
        self.inner = scope._replace(parent=self._action or "lost")

    def end(self, ending: str, value: Any = None, items: Sequence[Any] | None = None) -> None:
        if self._claim():
            contents = [] if items is None else [self._value("items", list(items))]
            if self.awaited:
                contents.append(self._value("awaited", True))
            if ending in (RETURNED, RAISED):
                contents.append(self._value("result" if ending == RETURNED else "error", value))
            self._finish(ending, effect_state(ending, value), contents)


def effect_state(ending: str, error: Any) -> str:
    """A timeout or a broken connection leaves it open whether the change was made."""
    if ending == RETURNED:
        return "committed"
    if ending != RAISED or not isinstance(error, Exception):
        return "unknown"
    names = " ".join(cls.__name__ for cls in type(error).__mro__)
    if any(word in names for word in ("Refused", "ConnectError", "ConnectTimeout", "NewConnection")):
        return "failed"
    return "unknown" if any(word in names for word in ("Timeout", "Connection", "Transport", "Protocol")) else "failed"
