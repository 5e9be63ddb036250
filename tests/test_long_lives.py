"""Long runs, added partitions, full disks and oversized input, with no service."""

import errno
import gzip
import random
import resource
from pathlib import Path
from unittest.mock import patch

import pytest

import backtrail
from backtrail.errors import ServiceError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import verify
from backtrail.producers.log.spool import Spool
from backtrail.producers.log.writer import Content
from backtrail.producers.recording.lifecycle import get_recorder
from backtrail.schemas.bodies import Observation, Task
from backtrail.schemas.topics import Record
from backtrail.settings import Settings
from backtrail.sinks.store.s3 import S3Blobs
from benchmarks.sessions import KEY, Session, held_for
from tests.support import Chain, cli, codes, http_server, python, shell, verified
from tests.test_worker import World


def test_a_long_session_costs_what_is_new_and_ends_as_if_judged_once(tmp_path):
    short, long = held_for(tmp_path / "short", 1), held_for(tmp_path / "long", 8)
    assert long.kept.written <= 10 * short.kept.written
    assert long.blobs.reads <= 10 * short.blobs.reads
    stored = long.store.load(KEY)
    assert (stored.objects, stored.seal.seal.state, stored.seal.seal.manifest.events) == (1, "sealed", 4803)
    assert verify(stored, {}, require_trust=False).intact
    counted = [(run["events"], run["side_effects"], run["version"]) for run in long.kept.runs]
    assert counted == sorted(counted)
    assert all(effects == (events - 1) // 10 for events, effects, _ in counted)
    assert len(counted) > 80  # its row follows it between judgements


@pytest.mark.parametrize("code", ["DUPLICATE_COMMIT", "OBSERVATION_UNSOURCED"])
def test_a_violation_deep_in_a_long_run_pages_at_once(tmp_path, code):
    session = Session(tmp_path)
    for minute in range(101):
        session.turn(f"payment-{minute}")
    assert session.kept.alerts == []
    session.turn("payment-3") if code == "DUPLICATE_COMMIT" else session.writer.emit(Observation("rumour"))
    session.wait(1)
    assert [alert["code"] for alert in session.kept.alerts] == [code]


def test_a_run_that_spans_two_partitions_holds_the_floor_of_both():
    world, chain = World(), Chain()
    processor = world.worker().processor
    chain.emit(Task("agent")), chain.emit(Observation("a", source="a")), chain.emit(Observation("b", source="b"))
    processor.accept(
        Record(*place, 0, b"default/run1", raw) for place, raw in zip([(0, 7), (1, 3), (1, 4)], chain.raw, strict=True)
    )
    assert processor.floor() == {0: 7, 1: 3}
    processor.forget([1])
    assert processor.floor() == {0: 7}


def test_a_conversation_four_times_as_long_is_spooled_in_about_four_times_the_bytes():
    def spooled(turns):
        chain, said, chance = Chain(), b"", random.Random(0)
        for _ in range(turns):
            said += chance.randbytes(400).hex().encode()
            chain.emit(Observation("turn", source="chat"), [Content("request", b"[" + said + b"]")])
        graph = Lineage(chain.writer.key, chain.events)
        assert graph.payloads.get(graph.events[-1], "request") == b"[" + said + b"]"
        return sum(map(len, chain.raw))

    assert spooled(1000) < 4.3 * spooled(250)


def test_a_quiet_run_whose_process_lives_is_not_abandoned(monkeypatch):
    monkeypatch.setenv("BACKTRAIL_IDLE_S", "0.001")
    with backtrail.run():
        assert [cli("runs", "--json").json[0]["state"] for _ in range(2)] == ["open", "open"]


def test_a_run_that_came_and_went_on_a_full_disk_is_reported_once_there_is_room():
    def full(*_):
        raise OSError(errno.ENOSPC, "the disk is full")

    recorder = get_recorder()  # `backtrail.flush` would also ask those that earlier tests left in this process
    with patch.object(Spool, "append", full):
        with backtrail.run() as lost:
            pass
        assert not recorder.flush(0)
    with backtrail.run():
        pass
    assert "EVENTS_LOST" in codes(verified(lost.id))
    assert [recorder.flush(0), recorder.flush(0)][-1]


def test_a_tenants_key_is_rotated_and_the_old_one_then_reads_nothing(monkeypatch):
    cli("keys", "encrypt")
    with backtrail.run("a task") as run:
        pass
    assert cli("verify", run.id).status == 0
    cli("keys", "tenant", "default", "-o", "old"), cli("keys", "rotate", "--tenant", "default")
    assert cli("verify", run.id).status == 0
    assert [cli("keys", "reencrypt", "default", "--json").json["objects"] > 0 for _ in range(2)] == [True, False]
    assert cli("verify", run.id).status == 0
    monkeypatch.setenv("BACKTRAIL_KEYS", "old")
    assert "under another key" in cli("verify", run.id).err


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 1024**3,) * 2)


def test_an_import_too_large_for_the_memory_at_hand_is_refused_with_the_limit():
    with open("huge.json", "wb") as file:
        file.truncate(3 * 1024**3)
    Path("bomb.json.gz").write_bytes(gzip.compress(b"[" + b"{}," * 20_000_000 + b"{}]", 1))
    for name, limit in (("huge.json", "more than 170 MB"), ("bomb.json.gz", "more than 5,368,709 values")):
        done = shell("import", name, preexec_fn=capped)
        assert (done.status, limit in done.err, "2,048 MB of memory" in done.err) == (2, True, True), done.err


def test_a_small_body_of_countless_empty_spans_is_refused_with_the_limit():
    code = """
import gzip
from fastapi.testclient import TestClient
from google.protobuf.internal.encoder import _VarintBytes
from backtrail.console.app import make_app
from backtrail.deployment import open_deployment
spans = b"\\x12\\x00" * 15_000_000
for tag in (b"\\x12", b"\\x0a"):
    spans = tag + _VarintBytes(len(spans)) + spans
text = b'{"resourceSpans": [{"scopeSpans": [{"spans": [' + b"{}," * 10_000_000 + b"{}]}]}]}"
client = TestClient(make_app(open_deployment()), base_url="http://localhost")
for body, kind in ((spans, "application/x-protobuf"), (text, "application/json")):
    answer = client.post("/v1/traces", content=gzip.compress(body, 1), headers={"Content-Type": kind, "Content-Encoding": "gzip"})
    print(answer.status_code, b"at most 1,000,000 values" in answer.content)
"""
    assert python("-c", code, preexec_fn=capped).out == "413 True\n" * 2


def test_an_aws_address_gives_the_region_and_a_busy_store_is_retried():
    settings = Settings(s3_url="https://s3.eu-west-1.amazonaws.com", s3_access_key="a", s3_secret_key="b")
    assert S3Blobs(settings)._client._base_url.region == "eu-west-1"
    statuses = iter((503, 429, 200, 503, 503, 503))
    with http_server(lambda handler, _: handler.reply(b"", next(statuses))) as (url, seen):
        blobs = S3Blobs(settings.model_copy(update={"s3_url": url}))
        blobs.put("name", b"data")
        assert [body for *_, body in seen] == [b"data"] * 3
        with pytest.raises(ServiceError, match="is busy"):
            blobs.put("name", b"data")
