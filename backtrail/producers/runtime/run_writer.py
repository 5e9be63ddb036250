"""Writes one process's part of a run, and goes on doing so across forks and after the run has ended."""

import os
from collections.abc import Callable, Sequence

from backtrail.producers.log.writer import NOWHERE, Content, Describe, Place, Sink, Writer, WriterUnavailable
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.runtime.gateway import Lane, Live, Scope
from backtrail.producers.runtime.scope import current_lane, process
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Link
from backtrail.schemas.keys import StreamKey


class RunWriter:
    def __init__(
        self, key: StreamKey, sink: Sink, redactor: Callable[[], Redactor], *, tier: int, strict: bool, writer_id: str
    ) -> None:
        self.key, self.strict, self.tier = key, strict, tier
        self.open_calls: dict[Live, None] = {}  # responses that may never be read to their end
        self.writer = Writer(key, sink, redactor(), tier=tier, writer_id=writer_id)
        self._sink, self._redactor = sink, redactor
        self._pid = os.getpid()

    @property
    def redactor(self) -> Redactor:
        return self._redactor()

    def place(self, scope: Scope, lane: Lane | None = None) -> Place:
        trace_id, span_id = process.trace_context() if process.trace_context else ("", "")
        return Place(
            lane=(lane or current_lane(scope)).name,
            branch=scope.branch,
            parent=scope.parent,
            trace_id=trace_id,
            span_id=span_id,
        )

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
