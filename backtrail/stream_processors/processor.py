"""The processor: holds open runs within a memory budget, judges them, and fixes the order of effects.

- Delivery is at least once, so every effect is idempotent, and a failed `flush` can simply be repeated.
- The processor never takes evidence out of a run's archive, and reads that archive before it judges. The exception is a whole run
  that the store then confirms it has never had, which is how an ordinary run costs one request. While such a run is
  open it is only listed, for which the store is not asked.
- `floor` is the earliest offset that a successor must read again.

The processor reads no clock: time is the log's, or what the engine says once the log has been read to its end.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress
from typing import Final, NamedTuple, Protocol

from backtrail.errors import FormatError
from backtrail.evidence.assessment import Invariant
from backtrail.evidence.gathering import Evidence, StreamStatus
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import kept_json
from backtrail.schemas.topics import Record
from backtrail.schemas.wire import dsse
from backtrail.schemas.wire.bundle import Bundle
from backtrail.schemas.wire.codec import decode
from backtrail.stream_processors.judgement import Judgement, count_new_events, judge, list_open_run, unjudged_bundle
from backtrail.stream_processors.open_runs import RUN_OVERHEAD_BYTES, OpenRun, decoded_size
from backtrail.stream_processors.rows import NO_EXTRAS, Extras, Judged

_MAX_HELD_BYTES: Final = 32 * 1024**2  # of one run, decoded
_MAX_BATCH_EVENTS: Final = 4000
_MAX_CLOCK_SKEW_S: Final = 60


class DeadLetter(NamedTuple):
    record: Record
    reason: str


class Store(Protocol):
    """The part of `RunStore` that the processor needs. Its methods say what they promise."""

    def status(self, keys: Sequence[StreamKey]) -> list[StreamStatus]: ...

    def load_each(self, keys: Sequence[StreamKey], fits: Callable[[int, int], bool]) -> Iterator[Evidence]: ...

    def append(self, bundles: Sequence[Bundle]) -> None: ...

    def merge(self, key: StreamKey) -> None: ...

    def claim(self, keys: Sequence[StreamKey]) -> None: ...

    @property
    def can_append_first(self) -> bool: ...

    def append_first(self, bundles: Sequence[Bundle]) -> list[bool]: ...


class Outputs(Protocol):
    """Each method returns only once what it was given is durable, or raises ServiceError. A call may be repeated."""

    def dead_letters(self, letters: Sequence[DeadLetter]) -> None:
        """Keep records that are no usable events, with the reason."""

    def manifests(self, judged: Sequence[Judged]) -> None:
        """Publish seals and releases. Their bundles are already in the store."""

    def rows(self, judged: Sequence[Judged]) -> None:
        """Make the runs visible to queries. A row never replaces one of a higher version."""

    def violations(self, judged: Sequence[Judged]) -> None:
        """Raise and resolve alerts. The runs that they name can already be looked up."""


@dataclass(frozen=True)
class Policy:
    memory_bytes: int
    idle_s: float = float("inf")
    archive_after_s: float = float("inf")
    invariants: Sequence[Invariant] = ()
    command_bytes: int = 0  # the memory that a command may take for one run. A worker keeps to its budget
    extras: Extras = NO_EXTRAS
    archived_below: Mapping[Hashable, int] = field(default_factory=dict)  # for a rebuild: the workers' floors
    # Says which of these runs the outputs know to be erased. Without it the store is asked before any run is listed.
    erased_among: Callable[[Sequence[StreamKey]], Collection[StreamKey]] | None = None


class Processor:
    def __init__(self, store: Store, outputs: Outputs, signer: dsse.Signer | None, policy: Policy) -> None:
        """Without a signer nothing is archived: that is a rebuild, which writes only rows."""
        self._store, self._outputs, self._signer, self._policy = store, outputs, signer, policy
        self._open: dict[StreamKey, OpenRun] = {}
        self._urgent_runs: dict[StreamKey, None] = {}
        self._dead_letters: list[DeadLetter] = []
        self._next: dict[Hashable, int] = {}
        self._clock: dict[Hashable, float] = {}
        self._caught_up_s: dict[Hashable, float] = {}  # when each partition was first read to its end
        self._held_bytes = 0
        self._max_held_bytes = min(_MAX_HELD_BYTES, policy.memory_bytes // 4)
        self.totals: Counter[str] = Counter()

    @property
    def open_runs(self) -> Collection[StreamKey]:
        return self._open.keys()

    @property
    def memory_bytes(self) -> int:
        return self._held_bytes + RUN_OVERHEAD_BYTES * len(self._open)

    @property
    def is_full(self) -> bool:
        """The rest of the budget is for the interpreter, for judging, and for what the allocator keeps."""
        return self.memory_bytes > self._policy.memory_bytes * 3 // 8

    @property
    def holds_a_large_run(self) -> bool:
        """Whether some run is so large that it should be archived before more records are read."""
        return self._held_bytes > self._max_held_bytes and any(
            self._open[key].outgrows(self._max_held_bytes) for key in self._urgent_runs
        )

    @property
    def needs_a_flush(self) -> bool:
        return self.is_full or bool(self._urgent_runs or self._dead_letters)

    def accept(self, records: Iterable[Record], admits: Callable[[Record, StreamKey], bool] | None = None) -> None:
        for record in records:
            self._next[record.partition] = record.offset + 1
            now = self._clock[record.partition] = max(record.time_s, self._clock.get(record.partition, 0.0))
            try:
                event = decode(record.value)
                if record.key != str(event.key).encode():
                    raise FormatError("wrong key: it must be the event's tenant, a slash and its run id")
                if admits and not admits(record, event.key):
                    raise FormatError("wrong topic: it is not the one for the event's tenant")
            except FormatError as error:
                self._dead_letters.append(DeadLetter(record, str(error)))
                continue
            run = self._open.get(event.key)
            if run is None:
                run = self._open[event.key] = OpenRun(record.partition, now)
            self._held_bytes += run.add(event, record, now)
            if record.offset < self._policy.archived_below.get(record.partition, 0):
                run.expected_in_store = len(run.held)
            self.totals["events"] += 1
            if run.urgent or run.outgrows(self._max_held_bytes):
                self._urgent_runs[event.key] = None

    def advance(self, partition: Hashable, now_s: float) -> None:
        """The partition has been read to its end, so its time is the present."""
        self._caught_up_s.setdefault(partition, now_s)
        self._clock[partition] = max(now_s, self._clock.get(partition, 0.0))

    def abandon(self, key: StreamKey) -> None:
        """The engine knows that this run's writers are gone."""
        self._open.setdefault(key, OpenRun(None, 0.0)).ended = True
        self._urgent_runs[key] = None

    def floor(self) -> dict[Hashable, int]:
        floors = dict(self._next)
        waiting = [(letter.record.partition, letter.record.offset) for letter in self._dead_letters]
        for partition, offset in [*waiting, *(floor for run in self._open.values() for floor in run.floors.items())]:
            if partition in floors and offset < floors[partition]:
                floors[partition] = offset
        return floors

    def forget(self, partitions: Sequence[Hashable]) -> None:
        """Another worker has these partitions now, and will read them from their floors."""
        for key, run in [item for item in self._open.items() if not item[1].floors.keys().isdisjoint(partitions)]:
            run.floors = {partition: floor for partition, floor in run.floors.items() if partition not in partitions}
            if not run.floors:
                self._held_bytes -= self._open.pop(key).size
                self._urgent_runs.pop(key, None)
            elif run.partition in partitions:
                run.partition, run.last_offset = next(iter(run.floors.items()))
        self._dead_letters = [letter for letter in self._dead_letters if letter.record.partition not in partitions]
        for partition in partitions:
            self._next.pop(partition, None)
            self._clock.pop(partition, None)
            self._caught_up_s.pop(partition, None)

    def flush(self, *, sweep: bool = True, everything: bool = False, in_turns: bool = False) -> None:
        """Judge the runs that are due, the ordinary ones first.

        With `sweep`, look at every open run's age; with `everything`, archive them all. With `in_turns`, only some of the
        costly runs are judged, and the others wait for the next flush, so that the caller can read on meanwhile.
        """
        if self._dead_letters:
            self._outputs.dead_letters(self._dead_letters)
            self.totals["dead_letters"] += len(self._dead_letters)
            self._dead_letters = []
        if self._policy.command_bytes and self._signer:
            self._archive_unfinished_runs()
        keys = self._open if sweep or everything else self._urgent_runs
        costs = {key: self._open[key].extra_cost for key in keys if everything or self._is_due(self._open[key])}
        costly = [key for key, cost in costs.items() if cost]
        turn = self._one_turn(costly, costs) if in_turns and not everything else len(costly)
        self._settle([key for key, cost in costs.items() if not cost], archive=everything)
        self._settle(costly[:turn], archive=everything)
        self._urgent_runs = dict.fromkeys(costly[turn:])
        if self.is_full:
            self._held_bytes -= sum(run.compact() for run in self._open.values())
            self._settle(self._evictions(), archive=True)

    def _one_turn(self, costly: Sequence[StreamKey], costs: Mapping[StreamKey, int]) -> int:
        """How many of these runs to judge now. A turn is about a second's work, or one run that takes longer."""
        return bisect(list(accumulate(costs[key] for key in costly)), self._max_held_bytes) or 1

    def _archive_unfinished_runs(self) -> None:
        """A command raises no alerts, so it can store a long run piece by piece and judge the run once, at its end."""
        for key, run in [(key, self._open[key]) for key in self._urgent_runs]:
            if not (run.closing or run.ended):
                if run.outgrows(self._max_held_bytes):
                    bundle = unjudged_bundle(status := self._store.status([key])[0], run)
                    self._store.claim([key] if status.is_absent and not key.is_record else [])
                    self._store.append([bundle] if bundle else [])
                    self._held_bytes -= run.drop_events()
                del self._urgent_runs[key]

    def _is_due(self, run: OpenRun) -> bool:
        now = self._clock.get(run.partition, 0.0)
        run.ended = run.ended or now - run.last_s >= self._policy.idle_s
        return run.ended or self._is_old(run) or run.is_due_for_judgement(now)

    def _is_old(self, run: OpenRun) -> bool:
        age_s = self._clock.get(run.partition, 0.0) - run.since_s
        return bool(run.held) and (age_s >= self._policy.archive_after_s or run.outgrows(self._max_held_bytes))

    def _evictions(self) -> list[StreamKey]:
        """The runs to archive early, largest first. If the open runs are too many even to remember, also give up on the stalest."""
        budget, chosen = self._policy.memory_bytes, []
        if (surplus := len(self._open) - budget // 4 // RUN_OVERHEAD_BYTES) > 0:
            for run in sorted(self._open.values(), key=lambda run: run.last_s)[:surplus]:
                run.ended = True
        excess = self.memory_bytes - budget * 11 // 32
        for key, run in sorted(self._open.items(), key=lambda item: -item[1].size):
            if (excess > 0 and run.held) or run.ended:
                chosen.append(key)
                excess -= run.size
            elif excess > 0 and run.progress:  # without its progress, the run is just judged whole next time
                freed = run.drop_events()
                self._held_bytes, excess = self._held_bytes - freed, excess - freed
        return chosen

    def _fits(self, events: int, raw_bytes: int) -> bool:
        return decoded_size(events, raw_bytes) <= max(self._policy.memory_bytes, self._policy.command_bytes) // 3

    def _judgements(self, keys: Sequence[StreamKey], archive: bool) -> Iterator[Judgement]:
        invariants, extras = self._policy.invariants, self._policy.extras
        whole = [key for key in keys if self._open[key].needs_a_whole_judgement]
        for marked in self._store.status([key for key in keys if not self._open[key].needs_a_whole_judgement]):
            run = self._open[marked.key]
            if run.progress and not (marked.erased or marked.is_absent or marked.lowered_to is not None):
                yield count_new_events(marked, run, run.progress, extras)
            else:
                whole.append(marked.key)
        for stored in self._store.load_each(whole, self._fits):
            run = self._open[stored.key]
            due = archive or self._is_old(run)
            yield judge(stored, run, archive=due, invariants=invariants, signer=self._signer, extras=extras)
            del stored  # or two large runs would be in memory while the next is read

    def _batches(self, judgements: Iterable[Judgement]) -> Iterator[list[Judgement]]:
        """Each batch is emptied once it has been used, so that two batches are never in memory."""
        batch: list[Judgement] = []
        events = size = 0
        for judgement in judgements:
            batch.append(judgement)
            events, size = (
                events + (len(judgement.judged.events) or judgement.judged.run.get("events", 0)) + 1,
                size + self._open[judgement.judged.key].raw_bytes,
            )
            if events >= _MAX_BATCH_EVENTS or size >= self._max_held_bytes // 2:
                yield batch
                batch.clear()
                events = size = 0
        if batch:
            yield batch

    def _judgements_assuming_new(self, keys: Sequence[StreamKey]) -> Iterator[Judgement]:
        invariants, extras = self._policy.invariants, self._policy.extras
        for key in keys if self._signer and self._store.can_append_first else ():
            if not key.is_record and (run := self._open[key]).may_be_whole:
                empty = Evidence(key=key)
                judgement = judge(empty, run, archive=False, invariants=invariants, signer=self._signer, extras=extras)
                if judgement.judged.run["state"] == "sealed":
                    yield judgement

    def _is_new_and_under_way(self, key: StreamKey) -> bool:
        """A run that a rewind has brought back is not new. It may be erased, and a new ClickHouse would not know."""
        run = self._open[key]
        if key.is_record or run.closing or run.ended or run.raised or run.progress or self._is_old(run):
            return False
        caught_up_s = self._caught_up_s.get(run.partition, float("inf"))
        return (began_s := run.began_s) is not None and began_s > caught_up_s - _MAX_CLOCK_SKEW_S

    def _list_new_runs(self, keys: Sequence[StreamKey]) -> set[StreamKey]:
        """Returns those that need nothing more for now. One that would raise an alert must be archived."""
        policy, listed = self._policy, set()
        new = list(filter(self._is_new_and_under_way, keys)) if self._signer and policy.erased_among else []
        erased = policy.erased_among(new) if new and policy.erased_among else ()
        looks = (list_open_run(k, self._open[k], policy.invariants, policy.extras) for k in new if k not in erased)
        for batch in self._batches(look for look in looks if not look.archived):
            self._publish(batch)
            for look in batch:
                self._held_bytes += self._open[look.judged.key].remember_row(kept_json(look.judged.run))
                listed.add(look.judged.key)
        return listed

    def _settle(self, keys: Sequence[StreamKey], archive: bool) -> None:
        listed = set() if archive else self._list_new_runs(keys)
        keys = [key for key in keys if key not in listed]
        for batch in self._batches(self._judgements_assuming_new(keys)):
            were_new = self._store.append_first([item.bundle for item in batch if item.bundle])
            self._publish(list(compress(batch, were_new)))
        for batch in self._batches(self._judgements([key for key in keys if key in self._open], archive)):
            self._store.claim([item.judged.key for item in batch if item.bundle and item.claims])
            self._store.append([item.bundle for item in batch if item.bundle])
            self._publish(batch)

    def _publish(self, batch: Sequence[Judgement]) -> None:
        """The order of effects. Dead letters and then bundles are already written, and offsets follow.

        Memory is released last: a crash or an outage here repeats work, which the sinks absorb. The other order loses it.
        """
        judged = [item.judged for item in batch]
        self._outputs.manifests(judged)
        self._outputs.rows(judged)
        self._outputs.violations(judged)
        for item in batch:
            self._release(item)
        for item in batch:
            if item.is_in_pieces:
                self._store.merge(item.judged.key)

    def _release(self, item: Judgement) -> None:
        key, run = item.judged.key, self._open[item.judged.key]
        self.totals.update(f"finding:{alert['code']}" for alert in item.judged.alerts if alert["status"] == "firing")
        run.judged_at, run.closing, run.urgent, run.raised = run.seen, False, False, item.raised
        self._urgent_runs.pop(key, None)
        self._held_bytes += run.remember_row(b"")
        if item.archived:
            self._held_bytes -= run.drop_events(item.progress)
        if item.settled:
            del self._open[key]
            self.totals["runs"] += not key.is_record
