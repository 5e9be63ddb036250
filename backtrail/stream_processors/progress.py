"""What a worker remembers of a long run between two judgements, so that new events cost only themselves.

A long run is judged whole when it has doubled, when it may have ended, and when a new event looks like a violation. In
between, its events are archived and counted as they come. So all its judgements together cost a few times the last.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final

import orjson

from backtrail.evidence.assessment import built_in_rules
from backtrail.evidence.gathering import Marked
from backtrail.evidence.integrity import unclosed_writers
from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import Body, Close, Handoff, SideEffect, Task, is_made_up_operation
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code
from backtrail.schemas.loose_json import kept_json
from backtrail.stream_processors import rows
from backtrail.stream_processors.rows import Judged

MIN_EVENTS: Final = 64  # a smaller run is cheap to judge whole every time
MIN_BYTES: Final = 1024**2
_ENTRY_BYTES: Final = 200


def _commit_of(event: Event[Body]) -> tuple[int, int] | None:
    """Hashes of a committed side effect's operation, and of what tells one commit of that operation from another."""
    body = event.body
    if not isinstance(body, SideEffect) or body.state != "committed" or is_made_up_operation(body.operation_id):
        return None
    return hash((body.name, body.operation_id)), hash(body.idempotency_key or body.attempt_id or event.id)


@dataclass(slots=True)
class Progress:
    row: bytes  # the run's latest row, as JSON
    judged: tuple[int, int]  # the events and bytes that the last judgement covered
    size: tuple[int, int]  # the events and bytes that the run has now
    heads: dict[str, tuple[int, bytes]]  # by writer, its last sequence number and hash
    counted: dict[str, int]  # by writer, the last sequence number that `row` counts
    unclosed: set[str]
    has_begun: bool
    commits: dict[int, int]
    paged: set[str]  # the codes of the findings that have raised an alert
    is_due: bool = False

    @classmethod
    def after(cls, graph: Lineage, row: rows.Row, paged: Iterable[str]) -> "Progress | None":
        size = (len(graph.events), sum(len(event.raw) for event in graph.events))
        if size[0] < MIN_EVENTS and size[1] < MIN_BYTES:
            return None
        return cls(
            row=kept_json(row),
            judged=size,
            size=size,
            heads={writer: (chain[-1].seq, chain[-1].hash) for writer, chain in graph.chains.items()},
            counted={writer: chain[-1].seq for writer, chain in graph.chains.items()},
            unclosed=set(unclosed_writers(graph)),
            has_begun=graph.task is not None or graph.key.is_record,
            commits=dict(filter(None, map(_commit_of, graph.events))),
            paged=set(paged),
        )

    @property
    def memory_bytes(self) -> int:
        return len(self.row) + _ENTRY_BYTES * (4 + 2 * len(self.heads) + len(self.commits))

    def follow(self, event: Event[Body], *, may_violate: bool) -> None:
        """Take note of an event, and of whether the run must now be judged whole."""
        seq, head = self.heads.get(event.writer, (-1, b""))
        codes = {Code.HASH_MISMATCH.name} if event.seq == seq + 1 and event.prev != head else set()
        if event.seq > seq:
            self.heads[event.writer] = (event.seq, event.hash)
            self.unclosed.add(event.writer)
        if isinstance(event.body, Handoff) and event.body.name not in self.heads:
            self.unclosed.add(event.body.name)
        elif isinstance(event.body, Close):
            self.unclosed.discard(event.writer)
        if (commit := _commit_of(event)) and self.commits.setdefault(*commit) != commit[1]:
            codes.add(Code.DUPLICATE_COMMIT.name)
        if may_violate:
            alone = Lineage(event.key, [event])
            codes |= {found.code for rule in built_in_rules() for found in rule(alone) or () if found.pages(False)}
        self.has_begun |= isinstance(event.body, Task)
        self.size = (self.size[0] + 1, self.size[1] + len(event.raw))
        self.is_due |= bool(codes - self.paged) or (self.has_begun and not self.unclosed)

    @property
    def has_doubled(self) -> bool:
        return any(now >= 2 * then for now, then in zip(self.size, self.judged, strict=True))

    def advanced(self, marked: Marked, events: Sequence[Event[Body]], extras: rows.Extras) -> tuple["Progress", Judged]:
        """The progress and the rows after these events. An event that may be counted already waits for a judgement."""
        graph = Lineage(marked.key, (event for event in events if event.seq > self.counted.get(event.writer, -1)))
        judged = rows.with_new_events(orjson.loads(self.row), graph, marked, extras)
        counted = self.counted | {writer: chain[-1].seq for writer, chain in graph.chains.items()}
        return dataclasses.replace(self, row=kept_json(judged.run), counted=counted), judged
