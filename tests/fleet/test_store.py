from unittest.mock import Mock

import pytest
from minio import Minio

from backtrail.deployment import open_deployment
from backtrail.producers.log.writer import Content
from backtrail.schemas.bodies import Outcome, Task
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Record
from backtrail.schemas.wire.bundle import unpack
from backtrail.schemas.wire.codec import decode
from backtrail.sinks.store.run_store import RunStore
from backtrail.sinks.store.s3 import S3Blobs
from backtrail.stream_processors.processor import Policy, Processor
from tests.store_contract import StoreContract, marker
from tests.support import ROOT, Chain, cli, objects_of

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]


class TestMinio(StoreContract):
    @pytest.fixture
    def deployment(self, fleet):
        return open_deployment()


class Counted:
    """A processor on the fleet's bucket, and the requests that it makes."""

    def __init__(self, monkeypatch):
        deployment, self.requests, self.rows = open_deployment(), [], []
        execute = Minio._url_open
        monkeypatch.setattr(
            Minio,
            "_url_open",
            lambda own, method, *a, **k: self.requests.append(method) or execute(own, method, *a, **k),
        )
        outputs = Mock(rows=lambda judged: self.rows.extend(item.run for item in judged))
        self._processor = Processor(deployment.store, outputs, deployment.keyring.signer, Policy(2**28))

    def deliver(self, raws):
        self.requests.clear()
        self._processor.accept(Record(0, 0, 0.0, str(decode(raw).key).encode(), raw) for raw in raws)
        self._processor.flush(everything=True)
        return self.requests


def ended(name):
    chain = Chain(StreamKey("default", name))
    chain.emit(Task("agent"), [Content("task", b"private")])
    chain.emit(Outcome())
    chain.close()
    return chain.raw


def test_an_ordinary_run_costs_one_request_and_still_cannot_return_once_erased_or_lowered(fleet, monkeypatch):
    worker, store = Counted(monkeypatch), open_deployment().store
    runs = {name: ended(name) for name in ("first", "erased", "lowered", "twice", "split", "marked")}
    worker.deliver(runs["first"])
    assert [list(worker.deliver(runs[name])) for name in ("erased", "lowered", "twice")] == [["PUT"]] * 3
    assert cli("verify", "twice", "--json").json["signed"]
    worker.deliver(runs["split"][:1])
    store.append([marker(open_deployment(), StreamKey("default", "marked"), "erase")])
    assert [cli("erase", name).status for name in ("first", "erased")] == [0, 0]
    lowered = StreamKey("default", "lowered")
    store.append([marker(open_deployment(), lowered, "lower", tier=0)])
    store.rewrite(lowered, store.load(lowered).obey_markers)

    worker.rows.clear()
    for raws in runs.values():
        worker.deliver(raws)
    assert [row["run_id"] for row in worker.rows if row.get("erased")] == ["first", "erased", "marked"]
    for name in ("first", "erased", "marked"):
        assert [object_name.rpartition("/")[2][:7] for object_name in objects_of(name)] == ["marker-"]
    assert not any(b"private" in raw for raw in stored_events_of("lowered"))
    assert any(b"private" in raw for raw in stored_events_of("twice"))
    assert [len(store.load(StreamKey("default", name)).seals) for name in ("twice", "split")] == [1, 2]
    assert store.load(StreamKey("default", "split")).seal.seal.previous


def stored_events_of(run_id):
    return [raw for name in objects_of(run_id) for raw in unpack(open_deployment().blobs.get(name, 2**20)).events]


def test_a_run_that_version_1_recorded_and_erased_cannot_return(fleet, monkeypatch):
    worker, deployment = Counted(monkeypatch), open_deployment()
    worker.deliver(ended("first"))
    bundle = unpack((ROOT / "tests/golden/v1/run.btb").read_bytes())
    with monkeypatch.context() as as_version_1:
        as_version_1.setattr(RunStore, "claim", lambda *_: None)
        deployment.store.append([marker(deployment, bundle.key, "erase")])
    worker.deliver(bundle.events)
    assert len(objects_of(bundle.key.run_id, bundle.key.tenant)) == 1


def test_a_store_that_ignores_the_condition_is_always_listed_first(fleet, monkeypatch):
    monkeypatch.setattr(S3Blobs, "put_new", lambda own, name, data: own.put(name, data) or True)
    worker = Counted(monkeypatch)
    worker.deliver(ended("first"))
    assert worker.deliver(ended("second"))[0] == "GET"
