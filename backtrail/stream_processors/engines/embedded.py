"""The embedded engine: drains the spool files through the processor, in whichever command runs next."""

import dataclasses
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from hashlib import sha256
from operator import itemgetter
from typing import Final

import orjson

from backtrail.common.files import write_private
from backtrail.producers.log.spool import SpoolReader, adopted, owners, segments_by_owner
from backtrail.schemas.bodies import Audit, Score
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.topics import Record
from backtrail.schemas.wire.dsse import Signer
from backtrail.settings import Settings
from backtrail.sinks.store.run_store import RunStore
from backtrail.stream_processors.policy import policy_of
from backtrail.stream_processors.processor import DeadLetter, Processor
from backtrail.stream_processors.rows import Judged

# A cache of the bundles, which `rebuild` makes anew. `stale` marks what ClickHouse has not been given yet.
INDEX_SCHEMA: Final = """
CREATE TABLE IF NOT EXISTS streams (
    run_id TEXT, tenant TEXT, is_run INTEGER, state TEXT, started_us INTEGER, ended_us INTEGER, stale INTEGER, row BLOB,
    PRIMARY KEY (run_id, tenant));
CREATE INDEX IF NOT EXISTS newest ON streams (is_run, started_us);
CREATE INDEX IF NOT EXISTS unsettled ON streams (state) WHERE state = 'open';
CREATE INDEX IF NOT EXISTS unprojected ON streams (stale) WHERE stale;
CREATE TABLE IF NOT EXISTS writers (run_id TEXT, tenant TEXT, owner TEXT, PRIMARY KEY (run_id, tenant, owner));
CREATE TABLE IF NOT EXISTS words (run_id TEXT, tenant TEXT, key_id TEXT, hashes BLOB, PRIMARY KEY (run_id, tenant));
CREATE TABLE IF NOT EXISTS _links_received (run_id TEXT, tenant TEXT, link TEXT, depth INTEGER, PRIMARY KEY (run_id, tenant, link));
CREATE TABLE IF NOT EXISTS _links_sent (run_id TEXT, tenant TEXT, link TEXT, step INTEGER, PRIMARY KEY (run_id, tenant, link));
CREATE INDEX IF NOT EXISTS by_link ON _links_sent (link);
CREATE TABLE IF NOT EXISTS scores (
    record_id TEXT, tenant TEXT, run_id TEXT, name TEXT, value REAL, author TEXT, step INTEGER, unscored TEXT,
    time_us INTEGER, PRIMARY KEY (record_id, tenant));
CREATE TABLE IF NOT EXISTS watched (evaluator TEXT PRIMARY KEY, next_row INTEGER);
CREATE TABLE IF NOT EXISTS audits (
    record_id TEXT, tenant TEXT, run_id TEXT, scope TEXT, findings TEXT, time_us INTEGER, PRIMARY KEY (record_id, tenant));
"""
INDEX_VERSION: Final = 6  # an index of another version is made anew

log = logging.getLogger("backtrail")


class IndexOutputs:
    """Manifests are in the bundles, and violations are read with `verify` or SQL, so only rows need a place."""

    def __init__(self, settings: Settings, index: sqlite3.Connection) -> None:
        self._quarantine, self._index = settings.home / "quarantine", index

    def dead_letters(self, letters: Sequence[DeadLetter]) -> None:
        for record, reason in letters:
            path = self._quarantine / f"{sha256(record.value).hexdigest()[:16]}.event"
            write_private(path, record.value)
            log.warning("a spooled event is unusable (%s); it is kept as %s", reason, path)

    def manifests(self, judged: Sequence[Judged]) -> None:
        """Manifests are already in the bundles."""

    def rows(self, judged: Sequence[Judged]) -> None:
        with self._index:
            for item in judged:
                key, run = (item.key.run_id, item.key.tenant), item.run
                times = (run.get("started_us", 0), run.get("ended_us", 0))
                stream = (*key, not item.key.is_record, run["state"], *times, orjson.dumps(run))
                self._index.execute("REPLACE INTO streams VALUES (?, ?, ?, ?, ?, ?, 1, ?)", stream)
                if not item.key.is_record:
                    self._write_links(item)
                if item.key.kind is StreamKind.SCORE:
                    self._write_score(item)
                elif item.key.kind is StreamKind.AUDIT:
                    self._write_audit(item)
                elif run.get("erased"):
                    self._index.execute("DELETE FROM words WHERE run_id = ? AND tenant = ?", key)
                elif not item.key.is_record:
                    self._index.execute("REPLACE INTO words VALUES (?, ?, ?, ?)", (*key, *(item.words or ("", b""))))

    def _write_links(self, item: Judged) -> None:
        key = (item.key.run_id, item.key.tenant)
        received = {link: depth for depth, link in enumerate(item.run.get("called_by", ()), 1)}
        for table, links in (("_links_received", received), ("_links_sent", item.run.get("links", {}))):
            self._index.execute(f"DELETE FROM {table} WHERE run_id = ? AND tenant = ?", key)
            self._index.executemany(
                f"INSERT INTO {table} VALUES (?, ?, ?, ?)", [(*key, *each) for each in links.items()]
            )

    def _write_score(self, item: Judged) -> None:
        key = (item.key.run_id, item.key.tenant)
        self._index.execute("DELETE FROM scores WHERE record_id = ? AND tenant = ?", key)
        for event in sorted((event for event in item.events if event["kind"] == Score.KIND), key=itemgetter("time_us")):
            body = orjson.loads(event["body"])
            fields = [body[name] for name in ("name", "score", "value", "author", "step", "unscored")]
            self._index.execute(
                "REPLACE INTO scores VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (*key, *fields, event["time_us"])
            )

    def _write_audit(self, item: Judged) -> None:
        key = (item.key.run_id, item.key.tenant)
        self._index.execute("DELETE FROM audits WHERE record_id = ? AND tenant = ?", key)
        for event in (event for event in item.events if event["kind"] == Audit.KIND):
            body = orjson.loads(event["body"])
            found = zip(body["finding_ids"], body["codes"], body["severities"], strict=False)
            findings = [{"id": name, "code": code, "severity": severity} for name, code, severity in found]
            fields = (body["name"], body["scope"], orjson.dumps(findings).decode(), event["time_us"])
            self._index.execute("REPLACE INTO audits VALUES (?, ?, ?, ?, ?, ?)", (*key, *fields))

    def violations(self, judged: Sequence[Judged]) -> None:
        """Nobody is on call for a laptop."""


def _is_under_way(row: bytes) -> bool:
    run = orjson.loads(row)
    return run.get("source") == "native" and not run.get("ending")


def drain(
    settings: Settings, store: RunStore, signer: Signer, index: sqlite3.Connection, progress: Callable[[int], object]
) -> None:
    """The caller holds the home's lock. A run is abandoned once every process that wrote to it is gone."""
    policy = policy_of(settings, once=True)
    policy = dataclasses.replace(policy, extras=policy.extras._replace(has_event_rows=False))
    processor = Processor(store, IndexOutputs(settings, index), signer, policy)
    folder, readers, alive = settings.spool_folder, [], set()
    writers: defaultdict[StreamKey, set[str]] = defaultdict(set)
    for run_id, tenant, owner in index.execute("SELECT * FROM writers"):
        writers[StreamKey(tenant, run_id)].add(owner)
    scores: set[StreamKey] = set()
    for owner in (writing_or_gone := owners(folder)):
        with adopted(folder, owner) as orphaned:
            alive |= set() if orphaned else {owner}
    segments = segments_by_owner(folder)  # listed only now, so that those of an owner that is gone are all there
    for owner in writing_or_gone:
        orphaned = owner not in alive
        readers.append(SpoolReader(folder, owner, segments.get(owner) if orphaned else None))
        for frames in readers[-1].batches(orphaned):
            processor.accept(
                Record(partition=owner, offset=0, time_s=0.0, key=key, value=value) for key, value in frames
            )
            processor.flush(sweep=False)
            keys = {StreamKey.parse(frame.key.decode(errors="replace")) for frame in frames}
            scores.update(key for key in keys if key.is_valid and key.kind is StreamKind.SCORE)
            for key in keys.intersection(processor.open_runs):
                writers[key].add(owner)
            progress(len(frames))
    idle_since_us = int((time.time() - settings.idle_s) * 1e6)
    waiting = index.execute("SELECT tenant, run_id, ended_us, row FROM streams WHERE state = 'open'").fetchall()
    # A run that has no outcome yet, and whose process lives, is only quiet.
    idle = {StreamKey(*key): ended_us < idle_since_us and not _is_under_way(row) for *key, ended_us, row in waiting}
    unsettled = idle | dict.fromkeys(processor.open_runs, False)
    for key, is_idle in unsettled.items():
        if is_idle or not writers[key] & alive:
            processor.abandon(key)
    processor.flush(everything=True)
    for key in scores:  # spools are read in no particular order, so a score may have been stored before its run
        store.apply_tier_limit(key)
    with index:
        index.execute("DELETE FROM writers")
        kept = [(key.run_id, key.tenant, owner) for key in unsettled for owner in writers[key] & alive]
        index.executemany("INSERT INTO writers VALUES (?, ?, ?)", kept)
    for reader in readers:
        reader.commit(everything=reader.owner not in alive)
        reader.wipe()
