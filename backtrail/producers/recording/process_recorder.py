"""What one process shares among its runs: settings, the spool, the redactor, the shipper, releases and environments."""

import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Final

from backtrail.common.interruptions import pass_on_interruption
from backtrail.errors import InputError
from backtrail.producers.capture.file_rules import is_never_recorded, without_secret_settings
from backtrail.producers.capture.links import callers_in
from backtrail.producers.capture.served_requests import served_headers
from backtrail.producers.hooking.guard import contained
from backtrail.producers.integration import added_since_version_1
from backtrail.producers.log.documents import write_document
from backtrail.producers.log.spool import Spool, SyncError
from backtrail.producers.log.writer import value_content
from backtrail.producers.port.gateway import RunOptions, Scope
from backtrail.producers.port.scope import entered, process
from backtrail.producers.recording.heartbeats import Heartbeats, writable_settings
from backtrail.producers.recording.late_modules import LateModules
from backtrail.producers.recording.live_run import Recording
from backtrail.producers.recording.recent_runs import RecentRuns
from backtrail.producers.recording.redactors import make_redactor
from backtrail.producers.redaction.redactor import Redactor
from backtrail.producers.release.environment import environment_snapshot, time_zone
from backtrail.producers.release.manifest import Entry, adopt_agent_package, prompt_stamps, release_document
from backtrail.producers.release.source_files import SourceCopier
from backtrail.schemas.bodies import CAPTURE_V2, REDACTION_V2, RELEASE_V2, RETURNED, Label, Task, built
from backtrail.schemas.keys import StreamKey, StreamKind, is_name
from backtrail.schemas.manifests import canonical
from backtrail.settings import Settings

if TYPE_CHECKING:
    from backtrail.producers.log.shipper import Shipper

_DOCUMENT_RESEND_S: Final = 24 * 3600  # so that a long-lived process restores a document that was lost on the way
_MAX_DOCUMENTS: Final = 10_000
_NO_LABELS: Final = Label()

log = logging.getLogger("backtrail")


_inherited: list[object] = []


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings = writable_settings(settings)
        self._heartbeats = Heartbeats(settings.idle_s)
        try:
            self._redactor = make_redactor(settings)
        except OSError:  # a full or read-only disk: go on, so that each run counts what it loses
            self._redactor = make_redactor(settings, os.urandom(32))
        self._key_is_private = bool(settings.kafka) and not (settings.fingerprint_key or settings.keys)
        self._environment_seen = process.environment_changes
        self._spool = Spool(settings.spool_folder, settings.max_spool_mb * 1024**2)
        self._shipper: Shipper | None = None
        self._mutex = threading.RLock()
        self._sent: dict[object, tuple[float, str, str]] = {}
        self.recent_runs = RecentRuns()
        self._late_modules = LateModules()
        self._sources: dict[tuple[Entry, object], bytes | None] = {}
        self._environments: dict[tuple[Path, bool], bytes] = {}

    def redactor(self) -> Redactor:
        if self._environment_seen != process.environment_changes:
            self._environment_seen = process.environment_changes
            self._redactor.read_environment(os.environ)
        return self._redactor

    def also_hide(self, variables: Mapping[str, str]) -> None:
        """The secrets among another process's variables."""
        with self._mutex:
            self._redactor.read_environment(variables)

    def append(self, key: bytes, value: bytes, sync: bool = False) -> None:
        try:
            self._spool.append(key, value, sync)
        except OSError as error:
            if not isinstance(error, SyncError):
                self._heartbeats.lost(key)
            raise
        if self._heartbeats.unwritten:
            self._heartbeats.unwritten.pop(key, 0)  # its writer has just said so itself
            self._heartbeats.report_losses(self._spool.append)
        if self._shipper is None and self.settings.kafka:
            self._start_shipper()

    def _start_shipper(self) -> None:
        from backtrail.producers.log.shipper import Shipper

        with self._mutex, entered(None):
            if self._shipper is None:
                self._shipper = Shipper(self.settings, self._spool, self._heartbeats.beat)
                self._shipper.start()

    def flush(self, timeout_s: float) -> bool:
        """False, too, if events have been lost since the last time."""
        self._heartbeats.report_losses(self._spool.append)
        has_lost, self._heartbeats.has_lost_events = (
            self._heartbeats.has_lost_events or bool(self._heartbeats.unwritten),
            False,
        )
        return (self._shipper.flush(timeout_s) if self._shipper else True) and not has_lost

    def leave(self, *, for_certain: bool = True) -> None:
        """The process is about to end."""
        self._heartbeats.report_losses(self._spool.append)
        if self._shipper:
            if for_certain:
                self._spool.release()
            if not self._shipper.flush(self.settings.flush_s, leaving=for_certain):
                self._shipper.say_what_is_unsent()

    def after_fork(self) -> None:
        self._spool.forget()
        self._heartbeats = Heartbeats(self.settings.idle_s)
        if self._shipper:
            _inherited.append(self._shipper)  # destroying a parent's Kafka client would wait for ever on its threads
        self._shipper, self._mutex = None, threading.RLock()

    def recording(self, key: StreamKey, tier: int, writer_id: str = "") -> Recording:
        recording = Recording(
            key,
            self.append,
            self.redactor,
            tier=tier,
            strict=self.settings.strict,
            effects=self.settings.effects,
            link_hosts=self.settings.link_hosts,
            writer_id=writer_id,
        )
        self._heartbeats.watch(recording)
        self.recent_runs.add(recording)
        return recording

    def start(self, options: RunOptions, task: Any, run_id: str = "") -> Recording:
        tenant = self.settings.own_tenant if options.tenant is None else options.tenant
        tier = self.settings.tier if options.tier is None else options.tier
        if not (isinstance(tenant, str) and is_name(tenant)) or tier not in (0, 1, 2, 3):
            raise InputError("a tenant is 1 to 128 letters, digits and _.@-, and a tier is 0, 1, 2 or 3")
        recording = self.recording(StreamKey(tenant, run_id or os.urandom(16).hex()), tier)
        redactor = self.redactor()
        with entered(None):
            zone = time_zone()
            adopt_agent_package(options.file)
            entry = Entry(options.file, options.entry == "command", self.settings.release_files)
            stamps = prompt_stamps(entry)
            release, release_name = self._release(tenant, options, entry, stamps)
            source_files = self._source_files(tenant, entry, stamps) if tier == 3 and self.settings.store_source else ""
            environment = self._environment(tenant, options.file, sources=tier == 3)
        news = recording.labeller.news(session=options.session, labels=options.labels, subjects=options.subjects)
        about = news or _NO_LABELS
        if about.subjects and self._key_is_private:
            self._key_is_private = False
            log.warning("`fingerprint_key` is not set, so `backtrail erase --subject` may not find this host's runs")
        with contained("the link to the run's caller", recording):
            recording.links.called_by = callers_in(served_headers())
        body = built(
            Task,
            name=redactor.label(options.name),
            entry=options.entry,
            source="native",
            release=release,
            release_name=redactor.label(release_name),
            environment=environment,
            source_files=source_files,
            function=redactor.label(options.function),
            called_by=recording.links.called_by,
            tier=tier,
            subjects=about.subjects,
            folded_subjects=about.folded_subjects,
            session=about.session,
            labels=about.labels,
            captured=[
                *filter(process.integrations.__contains__, added_since_version_1()),
                CAPTURE_V2,
                REDACTION_V2,
                RELEASE_V2,
            ],
            time_zone=redactor.label(zone),
            event_loop=process.event_loop(),
        )
        recording.emit(body, [value_content("task", task, redactor)], (), recording.place(Scope(recording)))
        self._late_modules.watch(recording, entry)
        for call, answer in (pair for source in process.calls_before_the_run for pair in source()):
            recording.call(Scope(recording), call).end(RETURNED, answer)
        return recording

    def _known(self, slot: object) -> tuple[str, str] | None:
        sent = self._sent.get(slot)
        return sent[1:] if sent and monotonic() - sent[0] < _DOCUMENT_RESEND_S else None

    def _remember(self, slot: object, digest: str, name: str) -> tuple[str, str]:
        if len(self._sent) > _MAX_DOCUMENTS:
            self._sent = {}
        if digest:
            self._sent[slot] = (monotonic(), digest, name)
        return digest, name

    def _release(self, tenant: str, options: RunOptions, entry: Entry, stamps: object) -> tuple[str, str]:
        slot = (tenant, entry, stamps, options.release, type(options.release))
        if known := self._known(slot):
            return known
        name, document = release_document(options.release, entry, self.redactor())
        if document is None:
            return name, ""
        sent = self._known((tenant, document))
        digest = sent[0] if sent else write_document(tenant, StreamKind.RELEASE, document, self.append)
        self._remember((tenant, document), digest, name)
        return self._remember(slot, digest, name)

    def _source_files(self, tenant: str, entry: Entry, stamps: object) -> str:
        def clean(path: str, content: bytes) -> bytes | None:
            return (
                None if is_never_recorded(path) else redactor.redact(without_secret_settings(path, content, redactor))
            )

        version = (entry, stamps)
        slot, redactor = (tenant, version, StreamKind.SOURCE), self.redactor()
        if known := self._known(slot):
            return known[0]
        try:
            with self._mutex:  # read once, since the files may be replaced while the process runs
                if version not in self._sources:
                    self._sources = {known: copy for known, copy in self._sources.items() if known[0] != entry}
                    self._sources[version] = None
                    self._sources[version] = SourceCopier(redactor, clean).document(entry)
        except Exception as error:
            pass_on_interruption(error)
            log.warning("the source was not stored (%s)", type(error).__name__)
        document = self._sources.get(version)
        return (
            self._remember(slot, write_document(tenant, StreamKind.SOURCE, document, self.append), "")[0]
            if document
            else ""
        )

    def _environment(self, tenant: str, file: str, sources: bool) -> str:
        slot = (tenant, file, sources)
        if known := self._known(slot):
            return known[0]
        folder = Path(file).absolute().parent if os.path.isfile(file) else Path.cwd()
        try:
            with self._mutex:
                if (folder, sources) not in self._environments:
                    snapshot = canonical(environment_snapshot(folder, self.redactor(), sources=sources))
                    self._environments[folder, sources] = self.redactor().redact(snapshot)
        except Exception as error:
            pass_on_interruption(error)
            log.warning("the environment was not captured (%s)", type(error).__name__)
            return ""
        digest = write_document(tenant, StreamKind.ENVIRONMENT, self._environments[folder, sources], self.append)
        return self._remember(slot, digest, "")[0]
