"""The embedded deployment: files under the home folder, and no server."""

import shutil
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson

from backtrail.common.files import locked, make_home, private_folder
from backtrail.common.progress import progress
from backtrail.deployment.base import Deployment
from backtrail.deployment.reader import RunReader
from backtrail.errors import BacktrailError
from backtrail.queries.filters import Selection
from backtrail.queries.local_runs import find_local_runs
from backtrail.queries.runs import Summary
from backtrail.queries.scoring import EndedRun
from backtrail.schemas.keys import StreamKey
from backtrail.sinks.clickhouse.warehouse import Row, Warehouse
from backtrail.sinks.local_database import open_database
from backtrail.sinks.store.blobs import BlobStore, LocalBlobs
from backtrail.stream_processors.engines.embedded import INDEX_SCHEMA, INDEX_VERSION, IndexOutputs, drain
from backtrail.stream_processors.policy import policy_of
from backtrail.stream_processors.processor import Processor
from backtrail.stream_processors.warehouse_outputs import RowsOnly


def _writers_in(index_path: Path) -> list[tuple[str, str, str]]:
    """The processes that write each open run. No bundle says so, and without them those runs would count as abandoned."""
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(index_path)) as index:
        return index.execute("SELECT run_id, tenant, owner FROM writers").fetchall()
    return []


class Embedded(Deployment):
    def _open_blobs(self) -> BlobStore:
        return LocalBlobs(self.settings.home / "blobs")

    def _open_reader(self) -> RunReader:
        return RunReader(self.settings, self.store, self.keyring, newest=self._newest, is_known=self._is_indexed)

    @contextmanager
    def _index(self, *, anew: bool = False) -> Iterator[sqlite3.Connection]:
        """The index, under the home's lock. One that is lost or damaged is made again from the bundles."""
        make_home(self.settings.home)
        path = self.settings.home / "index.db"
        with locked(self.settings.home / "index.lock"):
            try:
                with open_database(path, INDEX_SCHEMA) as index:
                    anew = anew or index.execute("PRAGMA user_version").fetchone()[0] != INDEX_VERSION
            except sqlite3.DatabaseError:
                anew = True
            writers = _writers_in(path) if anew else []
            if anew:
                path.unlink()
            with open_database(path, INDEX_SCHEMA) as index:
                if anew:
                    keys = (key for tenant in self.store.tenants() for key in self.store.keys(tenant))
                    self.projector.project(keys, IndexOutputs(self.settings, index).rows, doing="indexing")
                    with index:
                        index.executemany("INSERT INTO writers VALUES (?, ?, ?)", writers)
                    index.execute(f"PRAGMA user_version = {INDEX_VERSION}")
                yield index

    def catch_up(self) -> None:
        if self.settings.home.exists():
            with self._index() as index, progress("reading the spool", "events") as advance:
                self.keyring.create_signing_key()
                drain(self.settings, self.store, self.keyring.signer, index, advance)

    def deliver(self) -> bool:
        """The next command drains them."""
        return True

    def alert(self, alerts: Sequence[Mapping[str, Any]]) -> None:
        """There is no violations topic; findings are read with `verify` or SQL."""

    def seal(self, key: StreamKey) -> None:
        with self._index() as index:
            outputs = IndexOutputs(self.settings, index)
            processor = Processor(self.store, outputs, self.keyring.signer, policy_of(self.settings, once=True))
            processor.abandon(key)
            processor.flush()

    def _is_indexed(self, key: StreamKey) -> bool:
        with self._index() as index:
            return bool(index.execute("SELECT 1 FROM streams WHERE tenant = ? AND run_id = ?", key).fetchone())

    def runs(self, selection: Selection, limit: int) -> list[Row]:
        if not self.settings.home.exists():
            return []
        with self._index() as index:
            return find_local_runs(index, selection, limit)

    def watched_up_to(self, evaluator: str, since_us: int, *, rewinds: bool) -> int:
        """The row of the index at which an evaluator goes on. A run gets a new, later row each time that it changes."""
        sql = """SELECT coalesce((SELECT min(rowid) FROM streams WHERE is_run = 1 AND (ended_us >= ? OR ended_us <= 0)),
                                 (SELECT max(rowid) + 1 FROM streams), 0)"""
        with self._index() as index, index:
            at_since = index.execute(sql, (since_us,)).fetchone()[0]
            index.execute("INSERT OR IGNORE INTO watched VALUES (?, ?)", (evaluator, at_since))
            stored = index.execute("SELECT next_row FROM watched WHERE evaluator = ?", (evaluator,)).fetchone()[0]
        return int(min(stored, at_since) if rewinds else stored)

    def ended_runs_from(self, row: int, limit: int) -> tuple[list[EndedRun], int, int]:
        """Some runs, the row that follows them, and how many more there are."""
        ended = """FROM streams NOT INDEXED WHERE rowid >= ? AND is_run = 1 AND state != 'open'
                   AND tenant = coalesce(?, tenant)"""
        with self._index() as index:
            sql = f"SELECT rowid, tenant, run_id, row {ended} ORDER BY rowid LIMIT ?"
            rows = index.execute(sql, (row, self.settings.tenant, limit)).fetchall()
            following = rows[-1][0] + 1 if rows else row
            left = index.execute(f"SELECT count() {ended}", (following, self.settings.tenant)).fetchone()[0]
        described = ((StreamKey(tenant, run_id), orjson.loads(fields)) for _, tenant, run_id, fields in rows)
        return [EndedRun(key, run["events"]) for key, run in described if not run.get("erased")], following, left

    def mark_watched(self, evaluator: str, row: int) -> None:
        with self._index() as index, index:
            index.execute("REPLACE INTO watched VALUES (?, ?)", (evaluator, row))

    def summaries(self) -> Iterator[Summary]:
        sql = "SELECT row FROM streams WHERE is_run = 1 AND tenant = coalesce(?, tenant)"
        with self._index() as index:
            rows = (orjson.loads(row) for (row,) in index.execute(sql, (self.settings.tenant,)))
            return iter([Summary.of(row) for row in rows if not row.get("erased")])

    @contextmanager
    def warehouse(self, *, anew: bool = False) -> Iterator[Warehouse]:
        """chDB allows one process a folder, so commands take turns."""
        make_home(self.settings.home)
        folder = self.settings.home / "clickhouse"
        with locked(self.settings.home / "clickhouse.lock"):
            if anew:
                shutil.rmtree(folder, ignore_errors=True)
            with closing(Warehouse(self.settings, private_folder(folder))) as warehouse:
                with self._index(anew=anew) as index:
                    if warehouse.pending_migrations():
                        with index:
                            index.execute("UPDATE streams SET stale = 1")
                        warehouse.migrate()
                    self._project_stale(index, warehouse)
                yield warehouse

    def _project_stale(self, index: sqlite3.Connection, warehouse: Warehouse) -> None:
        stale = [StreamKey(*key) for key in index.execute("SELECT tenant, run_id FROM streams WHERE stale")]
        if stale:
            self.projector.project(stale, RowsOnly(warehouse).rows, doing="loading ClickHouse", with_words=False)
            with index:
                index.execute("UPDATE streams SET stale = 0 WHERE stale")

    def reproject(self, keys: Sequence[StreamKey]) -> None:
        """The index goes last: while it lists a run as it was, an interrupted command takes that run up again."""
        if (gone := self._gone(keys)) and (self.settings.home / "clickhouse").exists():
            with locked(self.settings.home / "clickhouse.lock"):
                try:
                    self._purge(gone)
                except BacktrailError:  # as when chDB is no longer installed
                    self._discard_clickhouse()
        with self._index() as index:
            self.projector.project(keys, IndexOutputs(self.settings, index).rows, doing="indexing")

    def _purge(self, keys: Sequence[StreamKey]) -> None:
        """Rewriting parts leaves the old ones on disk until a cleaner runs, which a short command never lets it do."""
        with closing(Warehouse(self.settings, self.settings.home / "clickhouse")) as warehouse:
            warehouse.purge(keys)
            unused = warehouse.unused_parts()
        for part in unused:
            with suppress(FileNotFoundError):
                shutil.rmtree(part)

    def _discard_clickhouse(self) -> None:
        """The next command that needs it loads it anew. Half a folder must not pass for a database."""
        discarded = self.settings.home / "clickhouse.discarded"
        shutil.rmtree(discarded, ignore_errors=True)
        with suppress(FileNotFoundError):
            (self.settings.home / "clickhouse").rename(discarded)
        shutil.rmtree(discarded, ignore_errors=True)
