"""A lowered run's text stays gone when the command was stopped and the bucket is then lost."""

import json

import pytest

from backtrail.deployment import open_deployment
from backtrail.deployment.fleet import Fleet
from backtrail.governance import retention
from backtrail.operations import rebuild
from backtrail.schemas.keys import StreamKey
from tests.fleet.test_pipeline import send
from tests.fleet.test_store import ended, stored_events_of
from tests.support import cli, eventually

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]


def lose_the_bucket():
    blobs = open_deployment().blobs
    for name in list(blobs.objects("")):
        blobs.delete(name)


def holds_its_text(run_id):
    stored = stored_events_of(run_id)
    assert stored
    return any(b"private" in raw for raw in stored)


def test_a_rebuild_does_not_bring_back_what_a_stopped_retain_had_lowered(fleet, monkeypatch):
    worker = fleet.worker("confluent")
    send(fleet, [raw for name in ("first", "second", "held") for raw in ended(name)])
    eventually(lambda: fleet.count("runs WHERE state = 'sealed'") == 3)
    worker.terminate(), worker.wait()
    assert cli("hold", "held").status == 0
    monkeypatch.setenv("BACKTRAIL_RETENTION", json.dumps([{"after_days": 0, "tier": 0}]))

    def killed_after(*given, sweep=retention.sweep):
        sweep(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as stopped:
        stopped.setattr(retention, "sweep", killed_after)
        assert cli("retain").status == 130
    assert [holds_its_text(name) for name in ("first", "second")] == [False, True]
    assert fleet.count("runs WHERE tier = 0") == 0

    with monkeypatch.context() as another_machine:  # which has not got the stopped command's spool
        another_machine.setattr(Fleet, "deliver", lambda _: None)
        lose_the_bucket()
        assert cli("rebuild", "--store").status == 0
    assert [holds_its_text(name) for name in ("first", "held")] == [False, True]

    with monkeypatch.context() as without_the_log:
        without_the_log.setattr(rebuild, "_logged_markers", lambda *_: ())
        lose_the_bucket()
        assert cli("rebuild", "--store").status == 0
    assert [holds_its_text(name) for name in ("first", "held")] == [False, True]
    assert open_deployment().store.load(StreamKey("default", "first")).lowered_to == 0

    assert cli("erase", "--tenant", "default").out.endswith("3 runs erased.\n")
    assert fleet.count("runs WHERE NOT erased") == 0
