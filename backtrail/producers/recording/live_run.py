"""The gateway of a live run: it lets every call through, and writes down what happened."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeVar
from uuid import UUID

from backtrail.evidence.integrity import describe_gap
from backtrail.producers.capture.links import Links
from backtrail.producers.capture.own_servers import is_to_itself
from backtrail.producers.hooking.guard import contained
from backtrail.producers.log.labels import Labeller
from backtrail.producers.log.writer import (
    Place,
    Sink,
    value_content,
)
from backtrail.producers.port.gateway import (
    NO_VALUE,
    ROUNDED_TIME,
    Headers,
    HttpRequest,
    Lane,
    Live,
    LiveHttp,
    Memo,
    Note,
    RunOptions,
    Scope,
    ToolCall,
    Unrecorded,
)
from backtrail.producers.port.handoff import Token
from backtrail.producers.port.origins import call_site, origin
from backtrail.producers.port.scope import process
from backtrail.producers.recording.calls import RecordedTool, refuse
from backtrail.producers.recording.http_calls import SAFE_METHODS, RecordedHttp, host_of
from backtrail.producers.recording.run_writer import Drawn, RunWriter
from backtrail.producers.redaction.redactor import Redactor
from backtrail.schemas.bodies import (
    ABANDONED,
    DECLARED,
    RAISED,
    RETURNED,
    Ambient,
    Body,
    Gap,
    Handoff,
    Outcome,
    WorkDone,
)
from backtrail.schemas.events import EdgeKind, Link, link
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.growing_json import GrowingJson

T = TypeVar("T")
MAX_AMBIENT_READS: Final = 10_000  # a loop that polls the clock must not fill the disk
MAX_LISTED: Final = 1000  # of each list in a body
# Of each function of a whole program. An application may use only a few digits of one, which no search would find.
_IDS_ALWAYS_KEPT: Final = 20
_MAX_GAPS: Final = 50
_REPORT_IT: Final = "This is a fault in Backtrail. The `backtrail` logger shows where, at the DEBUG level."


class Recording(RunWriter):
    replay = None

    def __init__(
        self,
        key: StreamKey,
        sink: Sink,
        redactor: Callable[[], Redactor],
        *,
        tier: int = 3,
        strict: bool = False,
        effects: Sequence[str] = (),
        link_hosts: Sequence[str] = (),
        writer_id: str = "",
    ) -> None:
        super().__init__(key, sink, redactor, tier=tier, strict=strict, writer_id=writer_id)
        self.root = Lane(self)
        self.memo = Memo()
        self.closed = False
        self.candidates: dict[str, str] = {}
        self.labeller = Labeller(key.tenant, redactor())
        self.links = Links(link_hosts)
        self._effects = effects
        self._ambient_reads = 0
        self._number = next(process.run_numbers)
        self._uncaptured: set[str] = set()
        self._failed_hooks: set[str] = set()
        self._conclusion: tuple[Outcome, Sequence[Link]] | None = None

    def call(self, scope: Scope, call: ToolCall) -> Live:
        is_declared = call.name in self._effects
        with contained(f"the call to {call.name}", self):
            return RecordedTool(self, scope, call._replace(effect=DECLARED) if is_declared else call)
        return refuse(call.name) if self.strict and (is_declared or call.effect) else Unrecorded(scope)

    def http(self, scope: Scope, request: HttpRequest) -> LiveHttp:
        with contained("an HTTP request", self):
            if is_to_itself(request):
                return Unrecorded(scope)
            return RecordedHttp(self, scope, request, self.links.sent_with(request))
        return refuse(host_of(request.url)) if self.strict and request.method not in SAFE_METHODS else Unrecorded(scope)

    def link_headers(self, request: HttpRequest) -> Headers:
        return self.links.headers_for(request)

    def ambient(self, scope: Scope, name: str, read: Callable[[], T]) -> T:
        value = read()
        with contained("a read of the clock or of a random source", self):
            self._record_read(scope, name, value)
        return value

    def _record_read(self, scope: Scope, name: str, value: object) -> None:
        self._ambient_reads += 1
        if self._ambient_reads > MAX_AMBIENT_READS:
            self.uncaptured(
                f"clock and random reads past {MAX_AMBIENT_READS}", "Put the loop that reads them in a tool."
            )
        elif not self.closed:
            self.emit(Ambient(name), [value_content("result", value, self.redactor)], (), self.place(scope))

    def library_read(self, scope: Scope, name: str, reader: str, read: Callable[[], T]) -> T:
        value = read()
        with contained("a read of the clock or of a random source", self):
            self._record_library_read(scope, name, reader, value)
        return value

    def _record_library_read(self, scope: Scope, name: str, reader: str, value: object) -> None:
        place = self.place(scope)

        def record() -> None:
            if not self.closed:
                self.emit(Ambient(name, self.redactor.label(reader)), [value_content("result", value, None)], (), place)

        if isinstance(value, UUID) and process.is_the_agent and self.memo.counts[reader] < _IDS_ALWAYS_KEPT:
            self.memo.counts[reader] += 1
            record()
        elif isinstance(value, UUID):
            self.drawn.append(Drawn(value.hex[:8].encode(), record))
        elif name.startswith("time.time") and isinstance(value, int | float):
            rounded = (int(value), int(value * 1000)) if name.startswith(ROUNDED_TIME) else ()
            self.times_read.append(([repr(each).encode() for each in (value, *rounded)], record))
        elif name.startswith("os.urandom") and isinstance(value, bytes):
            self.drawn.append(Drawn(value.hex().encode(), record, may_be_a_key=True))
        else:
            record()

    def note(self, scope: Scope, note: Note) -> str:
        with contained("a note", self):
            contents = [value_content(name, value, self.redactor, note.tier) for name, value in note.values.items()]
            return self.emit(self.labelled(note.body), contents, note.links[:MAX_LISTED], self.place(scope))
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

    def label(
        self, *, session: Any = None, labels: Mapping[str, Any] | None = None, subjects: Sequence[str] = ()
    ) -> None:
        with contained("the run's labels", self):
            if news := self.labeller.news(session=session, labels=labels, subjects=subjects):
                self.emit(news)

    def conclude(self, outcome: Outcome, links: Sequence[Link]) -> None:
        self._conclusion = (outcome, links)

    def work_ending(self, lane: Lane) -> None:
        """Nothing is held up while recording."""

    def work_done(self, lane: Lane) -> None:
        if not self.closed:
            self.emit(WorkDone(last_call=lane.last_call), place=Place(lane.name))

    def uncaptured(self, what: str, remedy: str) -> None:
        label = self.redactor.label
        self._record_gap(
            Gap(label(what), "uncaptured", site=label(call_site()), library=origin().library, remedy=remedy)
        )

    def unpriced(self, scope: Scope, kind: str) -> None:
        self.call(scope, ToolCall(kind, {}, role="socket", incidental=True, billed_as=kind)).end(RETURNED)

    def hook_failed(self, hook: str, error: Exception) -> None:
        self._record_failure(hook, type(error))

    def _record_failure(self, hook: str, error: type[Exception]) -> None:
        """One gap for each hook. If even that cannot be written, the writer counts a lost event, which needs no I/O."""
        if hook in self._failed_hooks or len(self._failed_hooks) >= _MAX_GAPS:
            return
        self._failed_hooks.add(hook)
        try:
            what = self.redactor.label(f"{hook} ({error.__name__})")
            self.note_obstacle(f"Backtrail failed while it recorded {what}")
            self.emit(Gap(what, "lost", site=self.redactor.label(call_site()), remedy=_REPORT_IT))
        except Exception as second_error:
            self.writer.lose(second_error)

    def _record_gap(self, gap: Gap) -> None:
        described = describe_gap(gap)
        if described not in self._uncaptured and len(self._uncaptured) < _MAX_GAPS and not self.closed:
            self._uncaptured.add(described)
            self.note_obstacle(f"{described}. {gap.remedy}")
            self.emit(gap)

    def _record_unsupported(self) -> None:
        """At the end, since a library may be imported at any time in the run."""
        for module, versions in list(process.unsupported.items()):
            self._record_gap(Gap(f"calls through {module}", "uncaptured", remedy=f"Backtrail supports {versions}."))
        for what, last_run in list(process.left_to_others.items()):
            if self._number <= last_run:
                self._record_gap(Gap(what, "uncaptured", remedy="Record the run without that library's patches."))
        for hook, (last_run, error) in list(process.failed_hooks.items()):
            if self._number <= last_run:
                self._record_failure(hook, error)

    def hand_off(self, scope: Scope, *, declared: bool = True) -> str:
        if not declared:
            return Token.of(scope, self.tier).encode()
        writer = os.urandom(6).hex()
        event = self.emit(Handoff(writer), (), link(EdgeKind.CAUSED, scope.parent), self.place(scope))
        return Token.of(scope, self.tier, writer, event).encode()

    def inner_run(self, task: Any, options: RunOptions) -> Callable[[str, Any], None]:
        self.label(session=options.session, labels=options.labels, subjects=options.subjects or ())
        return lambda ending, value: None

    def finish(self, ending: str, value: Any = NO_VALUE) -> None:
        if os.getpid() != self._pid:
            return
        self._settle()
        with contained("the run's outcome", self):
            outcome, links = self._conclusion or (None, ())
            body = self.labelled(dataclasses.replace(outcome, ending=ending)) if outcome else Outcome(ending=ending)
            name = {RETURNED: "result", RAISED: "error"}.get(ending)
            contents = [value_content(name, value, self.redactor)] if name and value is not NO_VALUE else []
            self.emit(body, contents, links)
        self.close()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._settle()
            self.closed, self.requests = True, GrowingJson()
            self.drawn.clear()  # these lead back to the run, and would wait for the collector
            self.times_read.clear()
            self.writer.close()

    def _settle(self) -> None:
        with contained("the end of the run", self):
            self._end_open_calls()
            self._record_unsupported()

    def _end_open_calls(self) -> None:
        """A response that nobody is reading any more is recorded as far as it was read."""
        self.memo.end()
        for call in list(self.open_calls):
            call.end(ABANDONED)
