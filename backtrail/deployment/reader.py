"""Finds, fetches and verifies the streams that the settings allow to be seen."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice

from backtrail.errors import EvidenceMissingError, InputError
from backtrail.evidence.assessment import Invariant
from backtrail.evidence.gathering import Evidence
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import Verification, altered_document, verify
from backtrail.schemas.bodies import Task
from backtrail.schemas.findings import Finding
from backtrail.schemas.keys import StreamKey, StreamKind, is_name, is_stream_id
from backtrail.settings import Settings
from backtrail.sinks.store.keyring import Keyring
from backtrail.sinks.store.run_store import RunStore
from backtrail.stream_processors.policy import invariants_of


class NoMatchError(InputError):
    """Nothing has that id, as against several things having it."""


class RunReader:
    def __init__(
        self,
        settings: Settings,
        store: RunStore,
        keyring: Keyring,
        *,
        newest: Callable[[], StreamKey | None],
        is_known: Callable[[StreamKey], bool],
    ) -> None:
        """`is_known` says whether a stream was ever stored, so that one whose objects are gone is reported as missing."""
        self._settings, self._store, self._keyring = settings, store, keyring
        self._newest, self._is_known = newest, is_known

    @cached_property
    def invariants(self) -> Sequence[Invariant]:
        return invariants_of(self._settings)

    def is_visible(self, key: StreamKey) -> bool:
        return self._settings.tenant in (None, key.tenant)

    def tenants(self) -> list[str]:
        return [self._settings.tenant] if self._settings.tenant else self._store.tenants()

    def keys(self, kind: StreamKind | None = StreamKind.RUN, tenant: str | None = None) -> Iterator[StreamKey]:
        """With `kind=None`, streams of every kind."""
        for name in self.tenants():
            if tenant in (None, name):
                yield from self._store.keys(name, kind)

    def resolve(self, reference: str, kind: StreamKind = StreamKind.RUN) -> StreamKey:
        """`latest`, an id or the start of one, each with an optional `TENANT/` before it."""
        if reference == "latest" and kind is StreamKind.RUN:
            if newest := self._newest():
                return newest
            raise InputError("there are no runs yet; record one, or try `backtrail demo`")
        tenant, _, start = reference.rpartition("/")
        tenants = [name for name in self.tenants() if tenant in ("", name)] if is_stream_id(start) else []
        exact = (StreamKey.of(name, kind, start) for name in tenants)
        found = [key for key in exact if self._store.holds(key) or self._is_known(key)]
        if not found and is_name(start):
            found = list(
                islice((key for name in tenants for key in self._store.keys_starting_with(name, kind, start)), 4)
            )
        if not found and is_name(start) and kind is StreamKind.RUN:
            found = self._not_yet_stored(tenant, start)
        if len(found) > 1:
            raise InputError(f"{reference!r} could be {', '.join(map(str, found))}; give more of the id")
        if not found:
            listing = "backtrail runs" if kind is StreamKind.RUN else f"backtrail {kind} list"
            raise NoMatchError(f"no {kind} matches {reference!r}; `{listing}` lists them")
        return found[0]

    def _not_yet_stored(self, tenant: str, start: str) -> list[StreamKey]:
        """The open runs whose ids begin so. Only a fleet has any that are not in the store."""
        return []

    def document(self, tenant: str, kind: StreamKind, digest: str) -> bytes | None:
        return self._store.document(tenant, kind, digest)

    def _load(self, key: StreamKey) -> Evidence:
        return self._store.load(key)

    def load_so_far(self, key: StreamKey) -> Evidence:
        """What is stored of a run and, if it is open, what has come since."""
        return self._load(key)

    def fetch(self, key: StreamKey, *, so_far: bool = False) -> Evidence:
        """A run's evidence, with its release and its environment. With `so_far`, also what is not yet archived."""
        return self._fetch(key, self.document, so_far=so_far)

    def _fetch(self, key: StreamKey, document: Callable[..., bytes | None], *, so_far: bool) -> Evidence:
        if not (key.is_valid and self.is_visible(key)):
            raise InputError(f"no run matches {str(key)!r}")
        evidence = self.load_so_far(key) if so_far else self._load(key)
        if not (evidence.events or evidence.markers or evidence.damage):
            hint = (
                "; while a run is open, only `backtrail show` can read it"
                if self._settings.kafka and not so_far
                else ""
            )
            raise EvidenceMissingError(f"REPLAY_INCOMPLETE: the bundle of run {key.run_id} is not in the store{hint}")
        task = next((event.body for event in evidence.events if isinstance(event.body, Task)), Task())
        named = ((StreamKind.RELEASE, task.release), (StreamKind.ENVIRONMENT, task.environment))
        documents, damage = {}, list(evidence.damage)
        for kind, digest in named:
            if data := document(key.tenant, kind, digest):
                documents[digest] = data
            elif self._store.holds_damaged(key.tenant, kind, digest):
                damage.append(altered_document(f"the stored {kind.value}"))
        return dataclasses.replace(evidence, documents=documents, damage=damage)

    def damage_to_source(self, graph: Lineage) -> list[Finding]:
        """Apart from `verify`, since the source may be far larger than the run, and most readers do not need it."""
        digest = graph.task.body.source_files if graph.task else ""
        is_damaged = self._store.holds_damaged(graph.key.tenant, StreamKind.SOURCE, digest)
        return [altered_document("the stored source")] if is_damaged else []

    def verify(self, key: StreamKey, *, so_far: bool = False) -> Verification:
        return next(self.verify_each([key], so_far=so_far))

    def verify_each(self, keys: Iterable[StreamKey], *, so_far: bool = False) -> Iterator[Verification]:
        """A reader with no key at all cannot say who signed, which is reported but is no violation."""
        trust, document = self._keyring.trust(), lru_cache(maxsize=16)(self.document)
        for key in keys:
            evidence = self._fetch(key, document, so_far=so_far)
            yield verify(evidence, trust, require_trust=bool(trust), invariants=self.invariants)
