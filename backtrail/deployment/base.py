"""What both deployments do alike: find, fetch and verify runs, and publish records."""

import dataclasses
import getpass
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

from backtrail.deployment.progress import tracked
from backtrail.errors import EvidenceMissingError, InputError, ServiceError
from backtrail.producers.files import make_home
from backtrail.producers.fingerprints import make_redactor
from backtrail.producers.records import record_key
from backtrail.producers.redaction import Redactor
from backtrail.producers.spool import Spool
from backtrail.producers.writer import Content, Sink, Writer
from backtrail.schemas.bodies import Access, Body, Task
from backtrail.schemas.evidence import Evidence
from backtrail.schemas.keys import RunKey, is_name, is_stream_id
from backtrail.settings import Settings
from backtrail.sinks.archive import Archive
from backtrail.sinks.blobs import BlobStore
from backtrail.sinks.keyring import Keyring
from backtrail.sinks.warehouse import Row, Warehouse
from backtrail.stream_processors.assessment import assess
from backtrail.stream_processors.engines.policy import invariants_of
from backtrail.stream_processors.judgement import Judged, is_reportable, project
from backtrail.stream_processors.rows import erased_row
from backtrail.stream_processors.rules import Invariant
from backtrail.stream_processors.verification import Verification, state_of, verify

_BATCH_ROWS = 20_000
LISTED = (
    "tenant", "run_id", "state", "erased", "agent", "release", "release_name", "started", "events", "ending", "verdict",
    "violations",
)  # fmt: skip


class Summary(NamedTuple):
    key: RunKey
    state: str
    tier: int
    ended_us: int
    subjects: Sequence[str]
    events: int

    @classmethod
    def of(cls, row: Row) -> "Summary":
        key = RunKey(row["tenant"], row["run_id"])
        return cls(
            key, row["state"], row.get("tier", 3), row.get("ended_us", 0), row.get("subjects", ()), row.get("events", 0)
        )


class Deployment(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keyring = Keyring(settings)

    @abstractmethod
    def _blobs(self) -> BlobStore: ...
    @abstractmethod
    def catch_up(self) -> None:
        """Make what has been recorded so far visible to this command, where that is this command's job."""

    @abstractmethod
    def deliver(self) -> None:
        """Send on the records that this command has spooled."""

    @abstractmethod
    def warehouse(self) -> AbstractContextManager[Warehouse]: ...
    @abstractmethod
    def runs(self, limit: int) -> list[Row]:
        """The `LISTED` columns of the newest runs."""

    @abstractmethod
    def summaries(self) -> Iterator[Summary]:
        """Every run that has been projected and is not erased."""

    @abstractmethod
    def reproject(self, keys: Sequence[RunKey]) -> None:
        """Bring every copy of these runs in line with their archive, after retention or erasure changed it."""

    @abstractmethod
    def alert(self, alerts: Sequence[Mapping[str, Any]]) -> None: ...
    @abstractmethod
    def seal(self, key: RunKey) -> None:
        """Judge and sign a run now, whatever its size."""

    @cached_property
    def archive(self) -> Archive:
        return Archive(self._blobs(), self.keyring)

    @cached_property
    def redactor(self) -> Redactor:
        return make_redactor(self.settings)

    @cached_property
    def invariants(self) -> Sequence[Invariant]:
        return invariants_of(self.settings)

    @property
    def actor(self) -> str:
        try:
            return self.settings.actor or getpass.getuser()
        except (KeyError, OSError):
            return f"uid {os.getuid()}"

    def tenants(self) -> list[str]:
        return [self.settings.tenant] if self.settings.tenant else list(filter(is_name, self.archive.blobs.folders("")))

    def keys(self, kind: str = "run", tenant: str | None = None) -> Iterator[RunKey]:
        """The streams of one class, or with `kind=""` of all, that these settings may see."""
        for name in self.tenants():
            if tenant in (None, name):
                yield from self.archive.keys(f"{name}/{kind}/" if kind else f"{name}/")

    def resolve(self, reference: str, kind: str = "run") -> RunKey:
        """`latest`, an id or the start of one, each with an optional `TENANT/` before it."""
        if reference == "latest" and kind == "run":
            for row in self.runs(1):
                return RunKey(row["tenant"], row["run_id"])
            raise InputError("there are no runs yet; record one, or try `backtrail demo`")
        tenant, _, start = reference.rpartition("/")
        tenants = [name for name in self.tenants() if tenant in ("", name)] if is_stream_id(start) else []
        label = "" if kind == "run" else f"{kind}:"
        found = [key for name in tenants if self._exists(key := RunKey(name, label + start))]
        if not found and is_name(start):
            folders = ((name, f) for name in tenants for f in self.archive.blobs.folders(f"{name}/{kind}/{start}"))
            found = [RunKey(name, label + folder) for name, folder in islice(folders, 4)]
        if len(found) > 1:
            raise InputError(f"{reference!r} could be {', '.join(map(str, found))}; give more of the id")
        if not found:
            listing = "backtrail runs" if kind == "run" else f"backtrail {kind} list"
            raise InputError(f"no {kind} matches {reference!r}; `{listing}` lists them")
        return found[0]

    def _exists(self, key: RunKey) -> bool:
        return key.is_valid and bool(self.archive.names(key))

    def _gone(self, keys: Sequence[RunKey]) -> list[RunKey]:
        """Those that are erased, or whose objects were removed."""
        loaded = self.archive.load_each(keys, lambda *_: False)
        return [stored.key for stored in loaded if stored.erased or not (stored.unread or stored.markers)]

    def _stored(self, key: RunKey) -> Evidence:
        return self.archive.load(key)

    def document(self, tenant: str, kind: str, digest: str) -> bytes | None:
        return self.archive.document(tenant, kind, digest)

    def fetch(self, key: RunKey) -> Evidence:
        """A run's evidence, with its release and its environment."""
        if self.settings.tenant not in (None, key.tenant) or not key.is_valid:
            raise InputError(f"no run matches {str(key)!r}")
        evidence = self._stored(key)
        if not (evidence.events or evidence.markers or evidence.damage):
            raise EvidenceMissingError(f"REPLAY_INCOMPLETE: the bundle of run {key.run_id} is not in the store")
        task = next((event.body for event in evidence.events if isinstance(event.body, Task)), Task())
        named = (("release", task.release), ("environment", task.environment))
        found = filter(None, (self.document(key.tenant, kind, digest) for kind, digest in named))
        return dataclasses.replace(evidence, documents={sha256(data).hexdigest(): data for data in found})

    def verify(self, key: RunKey) -> Verification:
        """A reader with no key at all cannot say who signed, which is reported but is no violation."""
        trust = self.keyring.trust()
        return verify(self.fetch(key), trust, require_trust=bool(trust), invariants=self.invariants)

    def judged(self, key: RunKey) -> Judged | None:
        """The rows that the processor made, or would make, of a stream as it is archived."""
        evidence = self.archive.load(key)
        if evidence.erased:
            return Judged(key, erased_row(key))
        if not (evidence.events or evidence.damage):
            return None
        assessment = assess(key, evidence.events, self.invariants, evidence.lowered_to)
        state = state_of(evidence, assessment)
        findings = [f for f in (*evidence.damage, *assessment.findings) if is_reportable(f, state)]
        return project(assessment, evidence, state, findings)

    def project(self, keys: Iterable[RunKey], write: Callable[[Sequence[Judged]], None], what: str) -> int:
        """Judge archived streams again, in batches. Returns how many were runs."""
        batch: list[Judged] = []
        runs = rows = 0
        for judged in filter(None, map(self.judged, tracked(keys, what))):
            batch.append(judged)
            runs, rows = runs + (not judged.key.is_record), rows + len(judged.events) + 1
            if rows >= _BATCH_ROWS:
                write(batch)
                batch, rows = [], 0
        write(batch)
        return runs

    def new_spool(self) -> Spool:
        make_home(self.settings.home)
        return Spool(self.settings.spool_folder, self.settings.max_spool_mb * 1024**2, durable=True)

    @contextmanager
    def spooling(self, shared: Spool | None = None) -> Iterator[Sink]:
        """A sink for events that this command makes. They are on disk when the block ends; `deliver` sends them on."""
        spool, failures = shared or self.new_spool(), []

        def append(key: bytes, value: bytes, sync: bool) -> None:
            try:
                spool.append(key, value, sync)
            except OSError as error:
                failures.append(error.strerror)
                raise

        try:
            yield append
            spool.sync()
        finally:
            if not shared:
                spool.release()
        if failures:
            raise ServiceError(f"cannot write to {self.settings.spool_folder}: {failures[0]}")

    def record(self, sink: Sink, tenant: str, kind: str, body: Body, contents: Sequence[Content] = ()) -> RunKey:
        writer = Writer(record_key(tenant, kind, body.name.replace(":", ".")[:128]), sink, self.redactor)
        writer.emit(body, contents)
        writer.close()
        return writer.key

    def log_access(self, keys: Iterable[RunKey], action: str, purpose: str, actor: str = "") -> None:
        """Called before the access, which does not happen if this fails."""
        label = self.redactor.label
        with self.spooling() as sink:
            for key in keys:
                self.record(
                    sink, key.tenant, "access", Access(key.run_id, action, label(actor or self.actor), label(purpose))
                )
