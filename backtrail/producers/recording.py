"""The gateway of a live run: it lets every call through, and writes down what happened."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeVar

from backtrail.producers.calls import RecordedHttp, RecordedTool
from backtrail.producers.gateway import HttpRequest, Live, LiveHttp, Note, RunOptions, ToolCall
from backtrail.producers.handoff import Token
from backtrail.producers.redaction import Redactor
from backtrail.producers.scope import Lane, Scope, current_lane
from backtrail.producers.writer import (
    NOWHERE,
    Content,
    Describe,
    Place,
    Sink,
    Writer,
    WriterUnavailable,
    value_content,
)
from backtrail.schemas.bodies import ABANDONED, RAISED, RETURNED, Ambient, Body, Gap, Handoff, Outcome, WorkDone
from backtrail.schemas.events import EdgeKind, Link, link
from backtrail.schemas.keys import RunKey

T = TypeVar("T")
MAX_AMBIENT_READS: Final = 10_000  # a loop that polls the clock must not fill the disk
MAX_LISTED: Final = 1000  # of each list in a body
NO_VALUE: Final = object()


class Recording:
    replaying = False

    def __init__(
        self,
        key: RunKey,
        sink: Sink,
        redactor: Callable[[], Redactor],
        *,
        tier: int = 3,
        strict: bool = False,
        effects: Sequence[str] = (),
        writer_id: str = "",
    ) -> None:
        self.key, self.strict, self.tier = key, strict, tier
        self.root = Lane(self)
        self.closed = False
        self.candidates: dict[str, str] = {}
        self.open_calls: dict[Live, None] = {}
        self.writer: Writer = Writer(key, sink, redactor(), tier=tier, writer_id=writer_id)
        self._sink, self._redactor, self._effects = sink, redactor, effects
        self._pid = os.getpid()
        self._ambient_reads = 0
        self._uncaptured: set[str] = set()
        self._conclusion: tuple[Outcome, Sequence[Link]] = (Outcome(), ())

    @property
    def redactor(self) -> Redactor:
        return self._redactor()

    def place(self, scope: Scope, lane: Lane | None = None) -> Place:
        return Place((lane or current_lane(scope)).name, scope.branch, scope.parent, *_trace_context())

    def emit(
        self,
        body: Body | Describe,
        contents: Sequence[Content] = (),
        links: Sequence[Link] = (),
        place: Place = NOWHERE,
        *,
        sync: bool = False,
    ) -> str:
        redactor = self._redactor()  # this also picks up secrets that the agent has put in its environment since
        if os.getpid() == self._pid:
            try:
                return self.writer.emit(body, contents, links, place, sync=sync)
            except WriterUnavailable:
                pass
        # Work that outlived the run, or a forked child: neither may extend the chain, so the event gets its own.
        writer = Writer(self.key, self._sink, redactor, tier=self.tier, salt=self.writer.salt)
        event = writer.emit(body, contents, links, place, sync=sync)
        writer.close()
        return event

    def call(self, scope: Scope, call: ToolCall) -> Live:
        return RecordedTool(self, scope, call._replace(effect=True) if call.name in self._effects else call)

    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp:
        return RecordedHttp(self, scope, request)

    def ambient(self, scope: Scope, name: str, read: Callable[[], T]) -> T:
        value = read()
        self._ambient_reads += 1
        if self._ambient_reads > MAX_AMBIENT_READS:
            self.uncaptured(f"clock and random reads past {MAX_AMBIENT_READS}")
        elif not self.closed:
            self.emit(Ambient(name), [value_content("result", value, self.redactor)], (), self.place(scope))
        return value

    def note(self, scope: Scope, note: Note) -> str:
        try:
            contents = [value_content(name, value, self.redactor, note.tier) for name, value in note.values.items()]
            return self.emit(self.labelled(note.body), contents, note.links[:MAX_LISTED], self.place(scope))
        except Exception as error:
            self.writer.lose(error)
            return ""

    def labelled(self, body: Body) -> Body:
        """Make what users supplied fit the body's types, so that one odd argument cannot cost the event."""
        label = self.redactor.label
        fields: dict[str, Any] = {}
        for field in dataclasses.fields(body):
            value = getattr(body, field.name)
            if field.type is str:
                fields[field.name] = label(str(value))
            elif field.type == Sequence[str]:
                fields[field.name] = [label(str(item)) for item in list(value)[:MAX_LISTED]]
            elif isinstance(value, Mapping):
                items = list(value.items())[:MAX_LISTED]
                fields[field.name] = {label(str(k)): label(v) if isinstance(v, str) else v for k, v in items}
        return dataclasses.replace(body, **fields)

    def conclude(self, outcome: Outcome, links: Sequence[Link]) -> None:
        self._conclusion = (outcome, links)

    def work_done(self, lane: Lane) -> None:
        if not self.closed:
            self.emit(WorkDone(last_call=lane.last_call), place=Place(lane.name))

    def uncaptured(self, what: str) -> None:
        if what not in self._uncaptured and not self.closed:
            self._uncaptured.add(what)
            self.emit(Gap(what, "uncaptured"))

    def hand_off(self, scope: Scope, declared: bool = True) -> str:
        if not declared:
            return Token.of(scope, self.tier).encode()
        writer = os.urandom(6).hex()
        event = self.emit(Handoff(writer), (), link(EdgeKind.CAUSED, scope.parent), self.place(scope))
        return Token.of(scope, self.tier, writer, event).encode()

    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        return lambda ending, value: None

    def finish(self, ending: str, value: Any = NO_VALUE) -> None:
        if os.getpid() != self._pid:
            return
        self._end_open_calls()
        outcome, links = self._conclusion
        name = {RETURNED: "result", RAISED: "error"}.get(ending)
        contents = [value_content(name, value, self.redactor)] if name and value is not NO_VALUE else []
        self.emit(self.labelled(dataclasses.replace(outcome, ending=ending)), contents, links)
        self.close()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._end_open_calls()
            self.closed = True
            self.writer.close()

    def _end_open_calls(self) -> None:
        """A response that nobody is reading any more is recorded as far as it was read."""
        for call in list(self.open_calls):
            call.end(ABANDONED)


def _trace_context() -> tuple[str, str]:
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    context = current_span().get_span_context() if current_span else None
    return (f"{context.trace_id:032x}", f"{context.span_id:016x}") if context and context.is_valid else ("", "")
