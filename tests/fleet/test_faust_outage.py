"""Faust's own tasks can fail while the broker is away. Those races are rare, so a hook brings each one about."""

import sys
from pathlib import Path

import pytest

from infra.native import free_port
from tests.fleet.test_pipeline import get, send, small_run
from tests.support import eventually

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]

HOOKED_WORKER = """
    import asyncio, sys
    from pathlib import Path
    from backtrail.cli.main import main
    from backtrail.stream_processors.engines import faust

    fault, make_app, tasks = sys.argv.pop(1), faust.make_app, []

    async def bring_about_the_fault(app):
        while not Path(fault).exists():
            await asyncio.sleep(0.05)
        if fault == "unset-position":  # as aiokafka does on hearing that an offset is out of range
            assignment = app.consumer._thread._consumer._subscription.subscription.assignment
            for partition in assignment.tps:
                assignment.state_value(partition).await_reset(-2)
            await asyncio.sleep(2)  # the livelock detector looks every half second
        Path(fault).unlink()
        if fault == "crash":  # as Faust does when a seek times out
            await app.crash(TimeoutError())

    def hooked(*arguments):
        app = make_app(*arguments)
        app.conf.broker_commit_interval = 0.2
        tasks.append(asyncio.ensure_future(bring_about_the_fault(app)))
        return app

    faust.make_app = hooked
    main()
"""


def arrives(fleet, name):
    send(fleet, small_run(name).raw)
    return eventually(lambda: fleet.count(f"runs WHERE state = 'sealed' AND run_id = '{name}'"))


@pytest.mark.parametrize("fault", ["unset-position", "crash"])
def test_a_faust_worker_outlasts_a_broker_outage(make_fleet, stack, module, fault):
    fleet, port = make_fleet(PARTITIONS="1"), free_port()
    worker = fleet.spawn([sys.executable, module(HOOKED_WORKER), fault, "process", "--listen", str(port)])
    arrives(fleet, "before")
    stack.stop("kafka")
    eventually(lambda: "Kafka" in get(f"http://127.0.0.1:{port}/readyz")[1])
    Path(fault).touch()
    eventually(lambda: not Path(fault).exists() or worker.poll() is not None)
    stack.start("kafka")
    assert worker.poll() is None
    arrives(fleet, "after")
    log = fleet.folder / "fleet.log"
    if fault == "unset-position":
        assert "Faust stopped" not in log.read_text()
        assert 0 < log.read_text().count("Unable connect to node") < 5
        return
    eventually(lambda: log.read_text().count("with the faust engine") == 2)
    arrives(fleet, "after-starting-again")
    Path(fault).touch()  # with Kafka well, a crash is no outage, and must not be hidden by endless restarts
    assert worker.wait(60) == 4
