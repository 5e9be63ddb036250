"""What a release stored opens whole in every later one, and what it offered goes on working."""

import gzip
import json
import shutil
from contextlib import closing
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import fastavro
import pytest

from backtrail.deployment import open_deployment
from backtrail.schemas.manifests import read_seal
from backtrail.schemas.wire import codec
from backtrail.schemas.wire.payloads import PayloadReader
from backtrail.settings import load_settings
from backtrail.sinks.clickhouse import warehouse
from tests.golden.make import VIEWS, fingerprints
from tests.golden.surface import FLEET_ONLY, LISTED, surface
from tests.support import cli, python

GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture(params=sorted(GOLDEN.glob("v*")), ids=lambda path: path.name)
def golden(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(GOLDEN.parents[1]))
    return request.param


def expected(golden):
    return json.loads((golden / "expected.json").read_text())


def replays(golden, *words):
    for mode in ([], ["--agent", "tests.golden.agent:agent"]):
        done = cli("replay", *words, *mode, "--json")
        assert (done.status, done.json["status"], done.json["outcome"]) == (
            0,
            "FULL_REPLAY",
            expected(golden)["outcome"],
        )


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("v*/set.zip")), ids=lambda path: path.parent.name)
def test_a_set_is_gated_with_no_store(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(GOLDEN.parents[1]))
    result = cli("gate", "--set", path, "--agent", "tests.golden.agent:agent", "--json").json
    assert (result["passed"], result["same"]) == (True, 1), result


def test_a_spool_drains_to_the_same_manifest_and_replays(golden, home):
    (home / "spool").mkdir(parents=True)
    (home / "spool/owner.00000001.spool").write_bytes(gzip.decompress((golden / "run.spool.gz").read_bytes()))
    replays(golden, "latest")
    stored = read_seal((golden / "manifest.json").read_bytes(), open_deployment().reader.resolve("latest"))
    assert cli("verify", "latest", "--json").json["manifest"] == stored.sha256


def test_an_export_verifies_and_replays(golden):
    replays(golden, golden / "run.btb", "--key", next((golden / "keys/trusted").iterdir()))


def test_a_store_opens_with_its_encrypted_and_erased_runs_and_its_checkpoint(golden, home):
    for folder in ("blobs", "keys"):
        shutil.copytree(golden / folder, home / folder)
    runs = expected(golden)["runs"]
    replays(golden, runs["encrypted"])
    assert cli("verify", runs["erased"], "--json").codes == {"RUN_ERASED"}
    done = cli("audit", "--checkpoint", golden / "checkpoint.json", "--json")
    assert (done.status, done.json["checked"]) == (0, 3)


def test_topic_records_decode_and_the_newest_schema_reads_them(golden):
    vectors = json.loads((golden / "topic-records.json").read_text())
    events = [codec.decode(bytes.fromhex(vector["value"])) for vector in vectors]
    reader = PayloadReader({event.id: event for event in events if not event.key.is_record})
    writer, newest = (
        json.loads(codec.schema_text(name)) for name in (f"event.{golden.name}.avsc", codec.SCHEMA_FILES[-1])
    )
    for vector, event in zip(vectors, events, strict=True):
        assert (str(event.key), event.id, event.kind, event.hash.hex()) == tuple(
            vector[n] for n in ("key", "id", "kind", "hash")
        )
        assert {name: reader.get(event, name).decode() for name in vector["payloads"]} == vector["payloads"]
        assert fastavro.schemaless_reader(BytesIO(event.raw[10:]), writer, newest)["seq"] == event.seq


def incompatibilities(old, new):
    """Ways in which a reader with the schema `new` would fail on, or silently drop, what `old` can write."""
    bodies = [
        {body["name"]: {f["name"]: f for f in body["fields"]} for body in s["fields"][-2]["type"]} for s in (old, new)
    ]
    problems = (
        [] if [old["fields"][:-2], old["fields"][-1]] == [new["fields"][:-2], new["fields"][-1]] else ["the envelope"]
    )
    for name, fields in bodies[0].items():
        now = bodies[1].get(name, {})
        problems += [f"{name}.{field}" for field in fields if now.get(field, {}).get("type") != fields[field]["type"]]
        problems += [f"{name}.{field}" for field in now.keys() - fields.keys() if "default" not in now[field]]
    return problems


def test_the_newest_schema_can_read_every_earlier_one_and_the_check_can_fail():
    newest = json.loads(codec.schema_text())
    assert all(incompatibilities(json.loads(codec.schema_text(name)), newest) == [] for name in codec.SCHEMA_FILES)
    changed = json.loads(codec.schema_text())
    changed["fields"][-2]["type"][0]["fields"][1] = {"name": "people", "type": "string"}
    assert incompatibilities(newest, changed) == ["Task.entry", "Task.people"]


def test_released_schemas_and_migrations_are_never_edited(golden):
    assert expected(golden)["frozen"].items() <= fingerprints().items()


def test_tables_migrate_and_give_the_same_views(golden, tmp_path):
    tables = json.loads(gzip.decompress((golden / "tables.json.gz").read_bytes()))
    released = [migration for migration in warehouse.migrations() if migration[0] in expected(golden)["frozen"]]
    with closing(warehouse.Warehouse(load_settings(), tmp_path / "tables")) as database:
        with patch.object(warehouse, "migrations", lambda: released):
            database.migrate()
        for name in tables.keys() & warehouse.TABLES:
            database.insert(name, tables[name])
        database.migrate()
        for view in (view for view in VIEWS if tables[view]):
            rows = database.query(f"SELECT {', '.join(tables[view][0])} FROM {view}")
            assert sorted(map(json.dumps, rows)) == sorted(map(json.dumps, tables[view]))


def test_the_public_surface_is_the_one_that_is_listed():
    """Lines may be added to the list, on purpose. None may be removed."""
    assert surface() == [line for line in LISTED.read_text().splitlines() if not line.startswith(FLEET_ONLY)]


def test_recording_loads_no_server_side_library():
    code = "import backtrail, sys; backtrail.agent(lambda: 1)(); print(*sys.modules)"
    loaded = set(python("-c", code).out.split())
    assert "backtrail.producers.log.spool" in loaded
    assert not loaded & {
        "faust",
        "minio",
        "clickhouse_connect",
        "chdb",
        "fastapi",
        "confluent_kafka",
    }
