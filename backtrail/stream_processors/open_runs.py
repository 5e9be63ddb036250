"""What the processor holds of a run that has not ended, what that costs, and when the run is due to be judged."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from backtrail.schemas import bodies
from backtrail.schemas.events import Event
from backtrail.schemas.topics import Record
from backtrail.schemas.wire.codec import decode, is_of_version_1
from backtrail.stream_processors.progress import Progress

# The memory that a run, an undecoded event and a decoded event take beyond their bytes, as measured with tracemalloc.
RUN_OVERHEAD_BYTES: Final = 1150
_RAW_OVERHEAD_BYTES: Final = 120
_DECODED_OVERHEAD_BYTES: Final = 3400

_FIRST_LOOK_S: Final = 2.0  # with the wait for a sweep, an open run is listed within five seconds
_MAX_ORDINARY_BYTES: Final = 2 * 1024**2  # decoded; the fixed name of an ordinary run's bundle hides its size
_CHEAP_EVENTS: Final = 500  # a larger open run is judged again only once it has grown by a quarter


def decoded_size(events: int, raw_bytes: int) -> int:
    return 2 * raw_bytes + events * (_RAW_OVERHEAD_BYTES + _DECODED_OVERHEAD_BYTES)


@dataclass(slots=True)
class OpenRun:
    partition: Hashable  # the partition of the run's latest event, by whose clock the run ages
    since_s: float
    # By partition, the run's first offset that is not archived. Once every event is archived it is the run's last
    # offset, so that a successor learns of the run. A run has several only if partitions were added while it ran.
    floors: dict[Hashable, int] = field(default_factory=dict)
    last_s: float = 0.0
    last_offset: int = 0
    held: dict[bytes, Event[bodies.Body] | None] = field(default_factory=dict)  # None once compacted
    raw_bytes: int = 0
    size: int = 0  # the memory that `held` and `progress` take now
    seen: int = 0
    judged_at: int = 0  # `seen` when it was last judged
    closing: bool = False
    urgent: bool = False
    ended: bool = False
    raised: dict[str, str] | None = None
    progress: Progress | None = None
    # Its row, as JSON, while it has been listed without asking the store. The row counts the first `judged_at` events.
    listed_row: bytes = b""
    expected_in_store: int = 0  # in a rebuild: how many of the first held events the workers claim to have archived

    def add(self, event: Event[bodies.Body], record: Record, now_s: float) -> int:
        """Return the memory that this took."""
        if not self.held:
            self.floors, self.since_s = {}, now_s
        self.floors.setdefault(record.partition, record.offset)
        self.partition, self.last_s, self.last_offset = record.partition, now_s, record.offset
        if event.raw in self.held:
            return 0
        size = decoded_size(1, len(event.raw))
        self.held[event.raw] = event
        self.raw_bytes, self.size, self.seen = self.raw_bytes + len(event.raw), self.size + size, self.seen + 1
        if self.progress:
            self.progress.follow(event, may_violate=_may_violate(event.body))
            self.closing = self.urgent = self.progress.is_due
        else:
            self.closing = self.closing or isinstance(event.body, bodies.Close)
            self.urgent = self.urgent or self.closing or _may_violate(event.body)
        return size

    def events(self, start: int = 0) -> list[Event[bodies.Body]]:
        return [event or decode(raw) for raw, event in islice(self.held.items(), start, None)]

    @property
    def _progress_bytes(self) -> int:
        return self.progress.memory_bytes if self.progress else 0

    def remember_row(self, row: bytes) -> int:
        """Return the memory that this took."""
        taken, self.listed_row = len(row) - len(self.listed_row), row
        self.size += taken
        return taken

    def compact(self) -> int:
        """Keep only the events' bytes, a fraction of their decoded size. Return the memory that this freed."""
        before, self.size = self.size, self.raw_bytes + _RAW_OVERHEAD_BYTES * len(self.held) + self._progress_bytes
        self.listed_row = b""
        if self.size < before:
            self.held = dict.fromkeys(self.held)
        return before - self.size

    def drop_events(self, progress: Progress | None = None) -> int:
        """Call this once the held events are archived. Return the memory that this freed."""
        before, self.held, self.raw_bytes, self.expected_in_store, self.progress = self.size, {}, 0, 0, progress
        self.listed_row = b""
        self.size, self.floors = (
            self._progress_bytes,
            {self.partition: self.last_offset} if self.partition in self.floors else {},
        )
        return before - self.size

    def outgrows(self, limit_bytes: int) -> bool:
        return decoded_size(len(self.held), self.raw_bytes) > limit_bytes

    @property
    def extra_cost(self) -> int:
        """The decoded size of what the next look must read, or 0 if that is no more than an ordinary run's."""
        is_read_whole = self.progress and self.needs_a_whole_judgement
        size = decoded_size(
            *self.progress.size if self.progress and is_read_whole else (len(self.held), self.raw_bytes)
        )
        return size if size > _MAX_ORDINARY_BYTES else 0

    @property
    def began_s(self) -> float | None:
        """By its recorder's clock. None unless the run is small, and is held from its start.

        Version 1 claimed no run that it stored or erased, so a run that version 1 recorded never counts.
        """
        if not self.held or self.outgrows(_MAX_ORDINARY_BYTES):
            return None
        raw, event = next(iter(self.held.items()))
        first = event or decode(raw)
        is_its_start = isinstance(first.body, bodies.Task) and first.body.source == "native"
        return first.time_us / 1e6 if is_its_start and not is_of_version_1(raw) else None

    @property
    def may_be_whole(self) -> bool:
        return self.closing and self.began_s is not None

    @property
    def needs_a_whole_judgement(self) -> bool:
        return self.progress is None or self.ended or self.progress.is_due or self.progress.has_doubled

    def is_due_for_judgement(self, now_s: float) -> bool:
        if self.progress:
            return self.progress.is_due
        grown = self.seen > self.judged_at and (self.seen <= _CHEAP_EVENTS or self.seen >= self.judged_at * 1.25)
        overdue = now_s - self.since_s >= _FIRST_LOOK_S and self.seen >= self.judged_at * 2
        return bool(self.held) and (self.closing or (grown and (self.urgent or overdue)))


def _may_violate(body: bodies.Body) -> bool:
    """Whether this event alone can bring a finding that should not wait for the run to end."""
    if isinstance(body, bodies.SideEffect):
        return not bodies.is_made_up_operation(body.operation_id)
    if isinstance(body, bodies.Observation):
        return not body.source or (body.freshness != "live" and not body.snapshot)
    return isinstance(body, bodies.Attempt | bodies.Memory | bodies.VerifierEvidence)
