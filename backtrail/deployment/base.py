"""What a deployment offers to commands, whether it is embedded or a fleet."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from backtrail.deployment.journal import Journal
from backtrail.deployment.projection import Projector
from backtrail.deployment.reader import RunReader
from backtrail.queries.filters import RunFilter, Selection
from backtrail.queries.runs import Summary
from backtrail.schemas.keys import StreamKey
from backtrail.settings import Settings
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse
from backtrail.sinks.store.blobs import BlobStore
from backtrail.sinks.store.keyring import Keyring
from backtrail.sinks.store.run_store import RunStore


class Deployment(ABC):
    """Holds one part for each job. A part is built when it is first used, so a command connects only to what it needs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keyring = Keyring(settings)
        self.journal = Journal(settings)

    @cached_property
    def blobs(self) -> BlobStore:
        return self._open_blobs()

    @cached_property
    def store(self) -> RunStore:
        return RunStore(self.blobs, self.keyring)

    @cached_property
    def reader(self) -> RunReader:
        return self._open_reader()

    @cached_property
    def projector(self) -> Projector:
        return Projector(self.settings, self.store)

    def _newest(self) -> StreamKey | None:
        rows = self.runs(Selection(self.settings.tenant, RunFilter()), 1)
        return next((StreamKey(row["tenant"], row["run_id"]) for row in rows), None)

    def _gone(self, keys: Sequence[StreamKey]) -> list[StreamKey]:
        return [stream.key for stream in self.store.status(keys) if stream.erased or stream.is_absent]

    @abstractmethod
    def _open_blobs(self) -> BlobStore: ...

    @abstractmethod
    def _open_reader(self) -> RunReader: ...

    @abstractmethod
    def catch_up(self) -> None:
        """Make what has been recorded so far visible to this command, where that is this command's job."""

    @abstractmethod
    def deliver(self) -> bool:
        """Send on the records that this command has spooled. False if some could not be sent, and stay in the spool."""

    @abstractmethod
    def warehouse(self) -> AbstractContextManager[Warehouse]:
        """ClickHouse, for the length of a block. Blocks must not be nested."""

    @abstractmethod
    def runs(self, selection: Selection, limit: int) -> list[Row]:
        """The `LISTED` columns of the selected runs, newest first."""

    @abstractmethod
    def summaries(self) -> Iterator[Summary]:
        """Every run that has been projected and is not erased."""

    @abstractmethod
    def reproject(self, keys: Sequence[StreamKey]) -> None:
        """Bring every copy of these runs in line with the store, after retention or erasure changed it."""

    @abstractmethod
    def alert(self, alerts: Sequence[Mapping[str, Any]]) -> None:
        """Raise or resolve alerts, if this deployment has anyone on call."""

    @abstractmethod
    def seal(self, key: StreamKey) -> None:
        """Judge and sign a run now, whatever its size."""
