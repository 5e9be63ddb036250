"""Writes the golden files of a new format version, once: `python -m tests.golden.make tests/golden/vN`."""

import gzip
import json
import os
import shutil
import sys
import tempfile
from hashlib import sha256
from pathlib import Path
from unittest.mock import patch

from backtrail.deployment import open_deployment
from backtrail.producers.log.spool import SpoolReader, owners
from backtrail.schemas.wire.codec import SCHEMA_FILES, decode, schema_text
from backtrail.schemas.wire.payloads import PayloadReader
from backtrail.sinks.clickhouse.warehouse import TABLES, migrations
from tests.golden.agent import agent
from tests.support import cli, sql

VIEWS = ("runs", "events", "edges", "findings", "replays", "model_calls", "side_effects", "access_log")


def fingerprints():
    texts = {name: schema_text(name) for name in SCHEMA_FILES} | {
        name: "".join(script) for name, script in migrations()
    }
    return {name: sha256(text.encode()).hexdigest() for name, text in texts.items()}


def make(out, home):
    os.environ.clear()
    os.environ.update(BACKTRAIL_HOME=str(home), BACKTRAIL_ACTOR="operator")
    snapshot = {"format": "backtrail.environment.v1", "git": None, "secret_variables": []}
    with (
        patch("socket.gethostname", lambda: "host"),
        patch("backtrail.producers.recording.process_recorder.environment_snapshot", lambda *_, **__: snapshot),
    ):
        outcome = agent("A-1")
        (segment,) = home.glob("spool/*.spool")
        (out / "run.spool.gz").write_bytes(gzip.compress(segment.read_bytes(), mtime=0))
        frames = [
            frame for batch in SpoolReader(segment.parent, owners(segment.parent)[0]).batches(True) for frame in batch
        ]
        runs = {"whole": cli("runs", "--json").json[0]["run_id"]}
        cli("export", "latest", "-o", out / "run.btb")
        cli("gate", "--where", "true", "--keep", out / "set.zip")
        cli("replay", "latest")
        cli("keys", "encrypt")
        for name in ("encrypted", "erased"):
            agent("A-1")
            runs[name] = cli("runs", "--json").json[0]["run_id"]
    cli("checkpoint", "-o", out / "checkpoint.json")
    cli("erase", runs["erased"], "--purpose", "a request")
    cli("keys", "tenant", "default", "-o", out / "keys")
    (out / "keys/row-policies.sql").unlink()
    events = [decode(frame.value) for frame in frames if len(frame.value) < 10_000]
    reader = PayloadReader({event.id: event for event in events if not event.key.is_record})
    vectors = [
        {"key": str(e.key), "value": e.raw.hex(), "id": e.id, "kind": e.kind, "hash": e.hash.hex(),
         "payloads": {name: data.decode() for name in e.refs if (data := reader.get(e, name)) is not None}}
        for e in events
    ]  # fmt: skip
    tables = {name: sql(f"SELECT * FROM {name}") for name in (*TABLES, *VIEWS)}
    (out / "tables.json.gz").write_bytes(gzip.compress(json.dumps(tables).encode(), mtime=0))
    (out / "manifest.json").write_bytes(open_deployment().reader.verify(events[-1].key).evidence.seal.raw)
    shutil.copytree(home / "blobs", out / "blobs")
    for name, value in (
        ("topic-records", vectors),
        ("expected", {"outcome": outcome, "runs": runs, "frozen": fingerprints()}),
    ):
        (out / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (target := Path(sys.argv[1]).absolute()).mkdir()
        make(target, Path(folder, "home"))
