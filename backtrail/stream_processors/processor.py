"""The processor: holds open runs within a memory budget, judges them, and fixes the order of effects.

- Delivery is at least once, so every effect is idempotent, and a failed `flush` can simply be repeated.
- It only ever adds to a run's archive, and merges that archive before it judges.
- `floor` is the earliest offset that a successor must read again.

It reads no clock: time is the log's, or what the engine says once the log has been read to its end.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol

from backtrail.errors import FormatError
from backtrail.schemas import bodies, dsse
from backtrail.schemas.bundle import Bundle
from backtrail.schemas.codec import decode
from backtrail.schemas.events import Event
from backtrail.schemas.evidence import Evidence, stored_order
from backtrail.schemas.findings import Code, Finding
from backtrail.schemas.keys import RunKey
from backtrail.schemas.manifests import ReplayManifest, Seal, SignedSeal, State, sign_seal
from backtrail.stream_processors import rows
from backtrail.stream_processors.assessment import Assessment, assess
from backtrail.stream_processors.rules import Invariant
from backtrail.stream_processors.verification import state_of

# What a decoded event and an open run take beyond their bytes, as measured with tracemalloc.
EVENT_OVERHEAD_BYTES: Final = 3500
RUN_OVERHEAD_BYTES: Final = 900
_MAX_OBJECT_BYTES: Final = 64 * 1024**2
_MAX_BATCH_EVENTS: Final = 4000
_FIRST_LOOK_S: Final = 5.0
_CHEAP_EVENTS: Final = 500  # a larger open run is judged again only once it has grown by a quarter
_MAX_RAISED: Final = 1000


class Record(NamedTuple):
    partition: Hashable
    offset: int
    time_s: float
    key: bytes
    value: bytes


class DeadLetter(NamedTuple):
    record: Record
    reason: str


class Judged(NamedTuple):
    """What the sinks are told about one run."""

    key: RunKey
    run: rows.Row
    events: Sequence[rows.Row] = ()
    seal: SignedSeal | None = None
    release: bytes | None = None
    alerts: Sequence[dict[str, Any]] = ()


class Store(Protocol):
    def load(self, key: RunKey, fits: Callable[[int, int], bool] | None = None) -> Evidence:
        """Unless `fits(events, bytes)`, only the markers are read, and `unread` counts the events."""

    def add(self, bundle: Bundle) -> object: ...


class Outputs(Protocol):
    def dead_letters(self, letters: Sequence[DeadLetter]) -> None: ...
    def manifests(self, judged: Sequence[Judged]) -> None: ...
    def rows(self, judged: Sequence[Judged]) -> None: ...
    def violations(self, judged: Sequence[Judged]) -> None: ...


@dataclass(frozen=True)
class Policy:
    memory_bytes: int
    idle_s: float = float("inf")
    archive_after_s: float = float("inf")
    invariants: Sequence[Invariant] = ()
    judges_any_size: bool = False  # a command may outgrow the budget for one run; a worker may not


@dataclass(slots=True)
class _Open:
    partition: Hashable
    floor: int  # its first offset that is not archived; once all are, its last, so that a successor learns of the run
    since_s: float
    last_s: float = 0.0
    last_offset: int = 0
    events: dict[bytes, Event[bodies.Body]] = field(default_factory=dict)
    size: int = 0
    seen: int = 0
    judged_at: int = 0  # `seen` when it was last judged
    closing: bool = False
    urgent: bool = False
    ended: bool = False
    raised: dict[str, str] | None = None


class Processor:
    def __init__(self, store: Store, outputs: Outputs, signer: dsse.Signer | None, policy: Policy) -> None:
        """Without a signer nothing is archived: that is a rebuild, which writes only rows."""
        self._store, self._outputs, self._signer, self._policy = store, outputs, signer, policy
        self._open: dict[RunKey, _Open] = {}
        self._pressing: dict[RunKey, None] = {}
        self._dead: list[DeadLetter] = []
        self._next: dict[Hashable, int] = {}
        self._clock: dict[Hashable, float] = {}
        self._held_bytes = 0
        self.totals: Counter[str] = Counter()

    @property
    def open_runs(self) -> Collection[RunKey]:
        return self._open.keys()

    @property
    def memory_bytes(self) -> int:
        return self._held_bytes + RUN_OVERHEAD_BYTES * len(self._open)

    @property
    def is_full(self) -> bool:
        """The other half of the budget is for judging, and for what the allocator keeps."""
        return self.memory_bytes > self._policy.memory_bytes // 2

    @property
    def is_pressed(self) -> bool:
        return self.is_full or bool(self._pressing or self._dead)

    def accept(self, records: Iterable[Record], admits: Callable[[Record, RunKey], bool] | None = None) -> None:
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
                self._dead.append(DeadLetter(record, str(error)))
                continue
            self._hold(event, record, now)

    def _hold(self, event: Event[bodies.Body], record: Record, now: float) -> None:
        run = self._open.get(event.key)
        if run is None:
            run = self._open[event.key] = _Open(record.partition, record.offset, now)
        elif not run.events:
            run.floor, run.since_s = record.offset, now
        run.last_s, run.last_offset = now, record.offset
        self.totals["events"] += 1
        if event.raw in run.events:
            return
        size = 2 * len(event.raw) + EVENT_OVERHEAD_BYTES
        run.events[event.raw] = event
        run.size, run.seen, self._held_bytes = run.size + size, run.seen + 1, self._held_bytes + size
        closing = isinstance(event.body, bodies.Close)
        if closing or _may_violate(event.body) or run.size > _MAX_OBJECT_BYTES:
            run.closing, run.urgent = run.closing or closing, True
            self._pressing[event.key] = None

    def advance(self, partition: Hashable, now_s: float) -> None:
        """The partition has been read to its end, so its time is the present."""
        self._clock[partition] = max(now_s, self._clock.get(partition, 0.0))

    def abandon(self, key: RunKey) -> None:
        """The engine knows that this run's writers are gone."""
        self._open.setdefault(key, _Open(None, 0, 0.0)).ended = True
        self._pressing[key] = None

    def floor(self) -> dict[Hashable, int]:
        floors = dict(self._next)
        waiting = [(letter.record.partition, letter.record.offset) for letter in self._dead]
        for partition, offset in [*waiting, *((run.partition, run.floor) for run in self._open.values())]:
            if partition in floors and offset < floors[partition]:
                floors[partition] = offset
        return floors

    def forget(self, partitions: Sequence[Hashable]) -> None:
        """Another worker has these partitions now, and will read them from their floors."""
        for key in [key for key, run in self._open.items() if run.partition in partitions]:
            self._held_bytes -= self._open.pop(key).size
            self._pressing.pop(key, None)
        self._dead = [letter for letter in self._dead if letter.record.partition not in partitions]
        for partition in partitions:
            self._next.pop(partition, None)
            self._clock.pop(partition, None)

    def flush(self, *, sweep: bool = True, everything: bool = False) -> None:
        """Judge the runs that are due.

        With `sweep`, look at every open run's age; with `everything`, archive them all.
        """
        if self._dead:
            self._outputs.dead_letters(self._dead)
            self.totals["dead_letters"] += len(self._dead)
            self._dead = []
        if self._policy.judges_any_size and self._signer:
            self._put_off_unfinished()
        due = dict.fromkeys(self._open if sweep or everything else self._pressing, everything)
        self._settle((key, archive) for key, archive in due.items() if archive or self._is_due(self._open[key]))
        self._pressing = {}
        if self.is_full:
            self._settle(self._evictions())

    def _put_off_unfinished(self) -> None:
        """A command pages nobody, so it stores a long run piece by piece and judges it once, not after each piece."""
        for key, run in [(key, self._open[key]) for key in self._pressing]:
            if not (run.closing or run.ended):
                if run.size > _MAX_OBJECT_BYTES:
                    self._store_unjudged(self._store.load(key, lambda *_: False), run)
                    self._release(key, run, True, False)
                self._pressing.pop(key, None)

    def _store_unjudged(self, stored: Evidence, run: _Open) -> None:
        if self._signer and run.events and not stored.erased:
            self._store.add(Bundle(stored.key, stored_order(stored.obey_markers(run.events.values()))))

    def _is_due(self, run: _Open) -> bool:
        now = self._clock.get(run.partition, 0.0)
        run.ended = run.ended or now - run.last_s >= self._policy.idle_s
        if run.ended or self._is_old(run):
            return True
        grown = run.seen > run.judged_at and (run.seen <= _CHEAP_EVENTS or run.seen >= run.judged_at * 1.25)
        overdue = now - run.since_s >= _FIRST_LOOK_S and run.seen >= run.judged_at * 2
        return bool(run.events) and (run.closing or (grown and (run.urgent or overdue)))

    def _is_old(self, run: _Open) -> bool:
        age_s = self._clock.get(run.partition, 0.0) - run.since_s
        return bool(run.events) and (age_s >= self._policy.archive_after_s or run.size > _MAX_OBJECT_BYTES)

    def _evictions(self) -> list[tuple[RunKey, bool]]:
        """Archive the largest runs. If the open runs are too many even to remember, give up on the stalest."""
        budget, chosen = self._policy.memory_bytes, []
        surplus = len(self._open) - budget // 4 // RUN_OVERHEAD_BYTES
        for key in sorted(self._open, key=lambda key: self._open[key].last_s)[: max(surplus, 0)]:
            self._open[key].ended = True
        excess = self.memory_bytes - budget * 3 // 8
        for key in sorted(self._open, key=lambda key: -self._open[key].size):
            if (excess > 0 and self._open[key].size) or self._open[key].ended:
                chosen.append((key, True))
                excess -= self._open[key].size
        return chosen

    def _settle(self, due: Iterable[tuple[RunKey, bool]]) -> None:
        batch: list[tuple[Judged, Callable[[], None]]] = []
        events = 0
        for key, archive in list(due):
            batch.append(self._judge(key, self._open[key], archive))
            events += len(batch[-1][0].events) + 1
            if events >= _MAX_BATCH_EVENTS:
                self._publish(batch)
                batch, events = [], 0
        self._publish(batch)

    def _publish(self, batch: Sequence[tuple[Judged, Callable[[], None]]]) -> None:
        """The order of effects. Dead letters and bundles are already written, and offsets follow.

        Memory is released last: a crash or an outage here repeats work, which the sinks absorb. The other order loses it.
        """
        if batch:
            judged = [item for item, _ in batch]
            self._outputs.manifests(judged)
            self._outputs.rows(judged)
            self._outputs.violations(judged)
        for item, release in batch:
            self.totals.update(f"finding:{alert['code']}" for alert in item.alerts if alert["status"] == "firing")
            release()

    def _judge(self, key: RunKey, run: _Open, archive: bool) -> tuple[Judged, Callable[[], None]]:
        budget = float("inf") if self._policy.judges_any_size else self._policy.memory_bytes // 2
        stored = self._store.load(key, lambda events, size: 2 * size + events * EVENT_OVERHEAD_BYTES <= budget)
        if stored.erased:
            return Judged(key, rows.erased_row(key)), lambda: self._release(key, run, True, True)
        if stored.unread:
            return self._pass_over(stored, run)
        known = {event.raw for event in stored.events}
        fresh = [event for event in stored.obey_markers(run.events.values()) if event.raw not in known]
        merged = dataclasses.replace(stored, events=[*stored.events, *fresh])
        assessment = assess(key, merged.events, self._policy.invariants, stored.lowered_to)
        state = state_of(merged, assessment)
        state = "abandoned" if state == "open" and run.ended and self._signer else state
        settled = state != "open" or run.ended
        archive = archive or settled or self._is_old(run)
        findings = [f for f in (*stored.damage, *assessment.findings) if is_reportable(f, state)]
        raised = {f.id(key): f for f in findings if f.pages(state != "open")}
        seal = self._archive(merged, assessment, fresh, state, raised) if archive and merged.events else None
        judged = project(assessment, merged, state, findings)._replace(
            seal=seal, release=_release_in(assessment), alerts=_alerts(assessment, stored, run, raised)
        )

        def release() -> None:
            run.raised = {name: finding.code for name, finding in raised.items()} or None
            self._release(key, run, archive, settled)

        return judged, release

    def _archive(
        self,
        merged: Evidence,
        assessment: Assessment,
        fresh: Sequence[Event[bodies.Body]],
        state: State,
        raised: dict[str, Finding],
    ) -> SignedSeal | None:
        previous = merged.seal
        if self._signer is None:
            return None
        manifest = assessment.manifest
        manifests: list[bytes]
        if previous and previous.seal.manifest == manifest and previous.seal.state == state:
            seal, manifests = previous, []
        elif previous and not _extends(previous.seal.manifest, assessment):
            seal, manifests = previous, []  # evidence was removed or altered, which a new signature must not hide
        else:
            codes = {name: finding.code for name, finding in list(raised.items())[:_MAX_RAISED]}
            described = Seal(manifest=manifest, state=state, previous=previous and previous.sha256, raised=codes)
            seal = sign_seal(described, manifest.sha256(), self._signer)
            manifests = [seal.raw]
        if fresh or manifests:
            self._store.add(Bundle(merged.key, stored_order(fresh), manifests))
        return seal

    def _pass_over(self, stored: Evidence, run: _Open) -> tuple[Judged, Callable[[], None]]:
        """Keep the evidence of a run that is too large to judge here, and say so."""
        key, archived = stored.key, stored.unread + len(run.events)
        self._store_unjudged(stored, run)
        finding = Finding(Code.RUN_TOO_LARGE, "the run does not fit this worker's memory budget", artifact="judgement")
        # Sequence numbers bound the count from below, so a later full judgement still replaces this row.
        at_least = sum({event.writer: event.seq + 1 for event in run.events.values()}.values())
        row = rows.bare_run_row(key, "open", max(rows.version_of(at_least, stored, "open") - 1, 1), [finding])
        return Judged(key, row | {"events": archived}), lambda: self._release(key, run, True, run.ended or run.closing)

    def _release(self, key: RunKey, run: _Open, archived: bool, settled: bool) -> None:
        run.judged_at, run.closing, run.urgent = run.seen, False, False
        self._pressing.pop(key, None)
        if archived:
            self._held_bytes -= run.size
            run.events, run.size, run.floor = {}, 0, run.last_offset
        if settled:
            del self._open[key]
            self.totals["runs"] += not key.is_record


def _extends(earlier: ReplayManifest, assessment: Assessment) -> bool:
    hashes = {event.hash.hex() for event in assessment.graph.events}
    return len(hashes) >= earlier.events and all(writer.head in hashes for writer in earlier.writers)


def _may_violate(body: bodies.Body) -> bool:
    """Whether this event alone can bring a finding that should not wait for the run to end."""
    if isinstance(body, bodies.SideEffect):
        return not body.operation_id.startswith("op-")
    if isinstance(body, bodies.Observation):
        return not body.source or (body.freshness != "live" and not body.snapshot)
    return isinstance(body, bodies.Attempt | bodies.Memory | bodies.VerifierEvidence)


_NORMAL_WHILE_OPEN: Final = (Code.WRITER_NOT_CLOSED.name, Code.EFFECT_OUTCOME_UNKNOWN.name, Code.CHAIN_GAP.name)


def is_reportable(finding: Finding, state: State) -> bool:
    return state != "open" or finding.code not in _NORMAL_WHILE_OPEN


def project(assessment: Assessment, evidence: Evidence, state: State, findings: Sequence[Finding]) -> Judged:
    run = rows.run_row(assessment, evidence, state, findings)
    return Judged(evidence.key, run, list(rows.event_rows(assessment.graph, run["version"])))


def _release_in(assessment: Assessment) -> bytes | None:
    graph = assessment.graph
    documents = graph.of(bodies.Document) if graph.key.run_id.startswith("release:") and assessment.sealed else ()
    return graph.payloads.get(documents[0], "document") if documents else None


def alert_of(key: RunKey, release: str, status: str, finding: dict[str, Any]) -> dict[str, Any]:
    return {"version": 1, "status": status, "tenant": key.tenant, "run_id": key.run_id, "release": release, **finding}


def _alerts(assessment: Assessment, stored: Evidence, run: _Open, raised: dict[str, Finding]) -> list[dict[str, Any]]:
    """A finding is sent again after a redelivery, since the first sending may have failed. Its id is the same."""
    key, task = stored.key, assessment.graph.task
    release = task.body.release if task else ""
    sent = run.raised or {}
    before = {name: code for signed in stored.seals for name, code in signed.seal.raised.items()} | sent
    present = {finding.id(key) for finding in assessment.findings}
    alerts = [alert_of(key, release, "firing", f.describe(key)) for name, f in raised.items() if name not in sent]
    cured = {name: code for name, code in before.items() if name not in present and name not in raised}
    return alerts + [alert_of(key, release, "resolved", {"id": name, "code": code}) for name, code in cured.items()]
