"""Writes the records that a command makes: accesses, replays, audits, promotions and retention."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from backtrail.common.files import make_home
from backtrail.errors import ServiceError
from backtrail.producers.log.documents import new_record_key
from backtrail.producers.log.spool import Spool
from backtrail.producers.log.writer import Content, Sink, Writer
from backtrail.producers.recording.redactors import make_redactor
from backtrail.producers.redaction.redactor import Redactor
from backtrail.schemas.bodies import Access, Body
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.settings import Settings


class Journal:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @cached_property
    def redactor(self) -> Redactor:
        return make_redactor(self._settings)

    def new_spool(self) -> Spool:
        make_home(self._settings.home)
        return Spool(self._settings.spool_folder, self._settings.max_spool_mb * 1024**2, durable=True)

    @contextmanager
    def shared_spool(self) -> Iterator[Spool]:
        """One for many blocks of `spooling`. Each new spool measures the whole folder, which thousands would make slow."""
        spool = self.new_spool()
        try:
            yield spool
        finally:
            spool.release()

    @contextmanager
    def spooling(self, shared: Spool | None = None) -> Iterator[Sink]:
        """A sink for events that this command makes. They are on disk when the block ends; `Deployment.deliver` sends them on."""
        failures: list[str | None] = []

        def append(key: bytes, value: bytes, sync: bool) -> None:
            try:
                spool.append(key, value, sync)
            except OSError as error:
                failures.append(error.strerror)
                raise

        with nullcontext(shared) if shared else self.shared_spool() as spool:
            yield append
            spool.sync()
        if failures:
            raise ServiceError(f"cannot write to {self._settings.spool_folder}: {failures[0]}")

    def record(
        self, sink: Sink, tenant: str, kind: StreamKind, body: Body, contents: Sequence[Content] = ()
    ) -> StreamKey:
        """Write a record of one event, whose name is the record's subject."""
        writer = Writer(new_record_key(tenant, kind, body.name), sink, self.redactor)
        writer.emit(body, contents)
        writer.close()
        return writer.key

    def log_access(self, keys: Iterable[StreamKey], action: str, purpose: str, actor: str = "") -> None:
        """Called before the access, which does not happen if this fails."""
        label = self.redactor.label
        with self.spooling() as sink:
            for key in keys:
                access = Access(
                    name=key.run_id,
                    action=action,
                    actor=label(actor or self._settings.own_actor),
                    purpose=label(purpose),
                )
                self.record(sink, key.tenant, StreamKind.ACCESS, access)

    def log_listing(self, keys: Sequence[StreamKey], action: str, purpose: str, actor: str = "") -> None:
        """As `log_access`, for a glance at many runs: they share one record. A key with no run id stands for its tenant."""
        label = self.redactor.label
        access = Access(action=action, actor=label(actor or self._settings.own_actor), purpose=label(purpose))
        with self.spooling() as sink:
            for tenant, own in groupby(sorted(keys), attrgetter("tenant")):
                writer = Writer(new_record_key(tenant, StreamKind.ACCESS, action), sink, self.redactor)
                for key in own:
                    writer.emit(dataclasses.replace(access, name=key.run_id))
                writer.close()
