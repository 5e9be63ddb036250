"""A worker's offsets, with a log and a clock that the test controls. `tests/fleet` has the same against Kafka."""

import random
import tracemalloc

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from backtrail.deployment import open_deployment
from backtrail.errors import ServiceError
from backtrail.producers.log.writer import Content
from backtrail.schemas.bodies import Label, Outcome, Task, ToolAction
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.loose_json import kept_json
from backtrail.schemas.topics import Record
from backtrail.stream_processors.processor import Policy, Processor
from backtrail.stream_processors.worker import Stopped, Worker
from tests.support import Chain

PARTITION = ("events", 0)


class World:
    """The log, the clock and the outputs."""

    def __init__(self):
        self.log, self.low, self.floor, self.time_s = [], 0, {}, 1000.0
        self.alerts, self.states, self.failures, self.judged = [], {}, 0, []

    def write(self, run_id, *, closed=True, task=b""):
        chain = Chain(StreamKey("default", run_id))
        chain.emit(Task("agent"), [Content("task", task)] if task else [])
        if closed:
            chain.emit(Outcome())
            chain.close()
        for raw in chain.raw:
            self.log.append(Record(PARTITION, len(self.log), self.time_s, f"default/{run_id}".encode(), raw))

    def worker(self, **policy):
        policy, self.store = Policy(2**30, idle_s=900, archive_after_s=300, **policy), open_deployment().store
        processor = Processor(self.store, self, Ed25519PrivateKey.generate(), policy)
        worker = Worker(processor, log=self, clock=self, alert=self.alerts.extend)
        self.start = worker.assign([PARTITION])[PARTITION]
        return worker

    def run_for(self, worker, seconds):
        for _ in range(seconds):
            self.time_s += 1
            worker.tick()

    def now_s(self):
        return self.time_s

    monotonic_s = now_s

    def wait(self, stopping, seconds):
        self.time_s += seconds
        return stopping.is_set()

    def bounds(self, partition, timeout_s=0):
        return self.low, len(self.log)

    def offset_at(self, partition, time_ms, timeout_s=0):
        return next((record.offset for record in self.log if record.time_s * 1000 >= time_ms), None)

    def records(self, partition, start, end):
        return iter([self.log[start:end]])

    def committed(self, partitions):
        return dict(self.floor)

    def commit(self, offsets, wait=True):
        self.floor |= offsets

    def rows(self, judged):
        if self.failures:
            self.failures -= 1
            raise ServiceError("ClickHouse is down")
        self.judged += judged
        self.states |= {item.key.run_id: item.run["state"] for item in judged}

    def ignore(self, *_):
        pass

    close = dead_letters = manifests = violations = ignore


@pytest.fixture
def world():
    return World()


def test_a_new_run_is_listed_as_it_grows_without_asking_the_store_unless_it_is_erased_or_rewound(world):
    erased = {StreamKey("default", "erased")}
    worker, asked = world.worker(erased_among=erased.intersection), []
    world.run_for(worker, 2)
    list_names = world.store._names
    world.store._names = lambda key: asked.append(key.run_id) or list_names(key)
    chains = {name: Chain(StreamKey("default", name)) for name in ("new", "erased", "rewound")}

    def send(*bodies):
        for name, chain in chains.items():
            for body in bodies:
                chain.emit(body, time_us=int(world.time_s - 600 * (name == "rewound")) * 10**6)
                record = Record(PARTITION, len(world.log), world.time_s, f"default/{name}".encode(), chain.raw[-1])
                world.log.append(record)
                worker.feed([record])
        world.run_for(worker, 4)
        return [item for item in world.judged if item.key.run_id == "new"][-1]

    send(Task("agent"))
    look = send(ToolAction("look"), ToolAction("pay"))
    assert (look.run["events"], look.run["tool_calls"], look.run["agent"]) == (3, 2, "agent")
    assert [row["name"] for row in look.events] == ["look", "pay"]
    assert send(Label(session="chat"), ToolAction("a"), ToolAction("b")).run["session"] == "chat"
    assert set(asked) == {"erased", "rewound"}


def test_the_floor_stays_at_a_run_that_is_not_archived_and_a_successor_starts_there(world):
    world.write("first"), world.write("open", closed=False), world.write("last")
    worker = world.worker()
    worker.feed(world.log)
    world.run_for(worker, 3)
    assert world.states == {"first": "sealed", "open": "open", "last": "sealed"}
    world.worker()
    assert world.start == 3


def test_records_that_the_engine_skips_or_repeats_are_each_taken_once(world):
    world.write("a"), world.write("b")
    worker = world.worker()
    worker.feed([world.log[0], world.log[0], world.log[5], world.log[2]])
    world.run_for(worker, 3)
    assert (world.states, worker.processor.totals["events"]) == ({"a": "sealed", "b": "sealed"}, 6)


def test_a_partition_that_the_engine_never_delivers_is_read_anyway(world):
    world.write("a")
    worker = world.worker()
    world.run_for(worker, 10)
    assert (world.states, world.floor[PARTITION][0]) == ({"a": "sealed"}, 3)


def test_an_outage_is_waited_out_and_nothing_is_committed_past_it(world):
    world.write("a")
    worker, world.failures = world.worker(), 100
    worker.feed(world.log)
    worker.stopping.set()
    with pytest.raises(Stopped):
        world.run_for(worker, 3)
    assert (world.floor, worker.blocked_by) == ({}, "ClickHouse is down")
    worker.stopping.clear()
    world.run_for(worker, 3)
    assert (world.states, world.floor[PARTITION][0], worker.blocked_by) == ({"a": "sealed"}, 3, "")


def test_records_that_retention_deleted_are_reported_as_lost(world):
    world.write("a"), world.write("b")
    world.low = 3
    world.worker()
    assert world.start == 3
    assert [(alert["code"], alert["detail"][:27]) for alert in world.alerts] == [
        ("EVENTS_EXPIRED", "offsets 0 to 2 of events[0]")
    ]


def test_offsets_that_the_broker_gave_to_newer_records_are_read_again(world):
    world.write("a"), world.write("lost")
    worker = world.worker()
    worker.feed(world.log)
    world.run_for(worker, 3)
    del world.log[3:]
    world.write("newer")
    world.run_for(world.worker(), 10)
    assert (world.start, world.states["newer"]) == (3, "sealed")
    assert [alert["detail"] for alert in world.alerts] == ["offsets 3 to 5 of events[0] were lost by the broker"]


def test_costly_runs_take_turns_after_the_ordinary_ones_and_hold_the_floor_until_they_are_stored(world):
    worker = world.worker()
    for name in ("big1", "big2", "big3"):
        world.write(name, task=random.Random(name).randbytes(9 * 1024**2))
    world.write("small1")
    worker.feed(world.log)
    world.time_s += 2
    worker.tick()
    assert [item.key.run_id for item in world.judged] == ["small1", "big1"]
    assert world.floor[PARTITION][0] == next(record.offset for record in world.log if record.key == b"default/big2")
    world.write("small2")
    worker.feed(world.log)
    world.run_for(worker, 4)
    assert [item.key.run_id for item in world.judged] == ["small1", "big1", "small2", "big2", "big3"]
    assert (set(world.states.values()), world.floor[PARTITION][0]) == ({"sealed"}, len(world.log))


def test_a_row_that_is_kept_takes_no_more_memory_than_is_counted():
    tracemalloc.start()
    kept = [kept_json({"run_id": "a" * 900}) for _ in range(1000)]
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(map(len, kept)) < taken < 1.2 * sum(map(len, kept))
