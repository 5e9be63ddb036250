"""Breaks everything in mid-stream, under a backlog, and checks that nothing spooled is lost or counted twice.

    python -m infra.chaos [--events 100000] [--brokers 3] [--seed 1] [--engine faust|confluent]

The oracle is a ledger that each producer writes beside its spool, after each append. It shares no code with the
pipeline but the decoder.
"""

import argparse
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from confluent_kafka.admin import AdminClient, NewPartitions

import backtrail
from backtrail.common.kafka import Outgoing, Sender, client_config
from backtrail.deployment import open_deployment
from backtrail.errors import BacktrailError
from backtrail.producers.log.spool import Spool
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.wire.codec import decode
from backtrail.settings import load_settings
from infra.fleet import TestFleet
from infra.stack import Stack, temporary_stack

PRODUCERS = 4
_SETTLE_S = 300
_MIN_CAP_MB = 384


def produce(ledger: Path, seed: int, events: int, pause_s: float, large_bytes: int) -> None:
    """Interleaves several runs at once, until it has spooled `events`."""
    chance, append, written = random.Random(seed), Spool.append, Counter[str]()
    file = os.open(ledger, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def witnessed(spool: Spool, key: bytes, value: bytes, sync: bool = False) -> None:
        append(spool, key, value, sync)
        if not (event := decode(value)).key.is_record:
            os.write(file, f"{event.key.run_id} {event.hash.hex()} {event.kind}\n".encode())
            written["events"] += 1

    Spool.append = witnessed  # type: ignore[method-assign, assignment]
    read = backtrail.tool(lambda size: chance.randbytes(size).hex(), name="read")
    write = backtrail.tool(lambda: "done", name="write", effect=True)

    if large_bytes:
        backtrail.agent(lambda: len(read(large_bytes // 2)))()

    @backtrail.agent
    def agent(steps: int) -> Iterator[object]:
        for _ in range(steps):
            yield write() if chance.random() < 0.05 else len(read(700_000 if chance.random() < 0.0005 else 100))

    running: list[Iterator[object]] = []
    while running or written["events"] < events:
        if len(running) < 8 and written["events"] < events:
            running.append(agent(chance.choice((3, 10, 25, 120))))
        if next(run := chance.choice(running), None) is None:
            running.remove(run)
        time.sleep(pause_s)


def discrepancies(fleet: TestFleet, ledgers: list[Path], killed: int) -> list[str]:
    """A producer that was killed may have spooled one event that its ledger lacks."""
    spooled: dict[str, dict[str, str]] = defaultdict(dict)
    for line in (line for ledger in ledgers for line in ledger.read_text().splitlines()):
        run_id, digest, kind = line.split()
        spooled[run_id][digest] = kind
    deployment, problems, extra = open_deployment(load_settings(fleet.environment)), [], 0
    with deployment.warehouse() as warehouse:
        rows = {
            r["run_id"]: r for r in warehouse.query("SELECT run_id, state, events, tool_calls, violations FROM runs")
        }
        listed = warehouse.query(
            "SELECT run_id, groupArray(hash) AS hashes, countIf(kind = 'TOOL_ACTION') AS calls FROM events GROUP BY run_id"
        )
    if unsettled := [run_id for run_id in spooled if rows.get(run_id, {"state": "open"})["state"] == "open"]:
        return [f"{len(unsettled)} runs are absent or still open, such as {unsettled[0]}"]
    for row in listed:
        run_id, hashes = row["run_id"], row["hashes"]
        expected, run = spooled.get(run_id, {}), rows.get(run_id, {})
        extra += len(set(hashes) - expected.keys())
        if lost := expected.keys() - set(hashes):
            problems.append(f"{run_id}: ClickHouse lacks {len(lost)} events")
        if not len(hashes) == len(set(hashes)) == run.get("events") or run.get("tool_calls") != row["calls"]:
            problems.append(f"{run_id}: events are miscounted")
        if run.get("violations") or ("CLOSE" in expected.values() and run.get("state") != "sealed"):
            problems.append(f"{run_id}: it is judged wrongly")
        try:
            verified = deployment.reader.verify(StreamKey("default", run_id))
            if {event.hash.hex() for event in verified.graph.events} != set(hashes) or not (
                verified.intact and verified.signed
            ):
                problems.append(f"{run_id}: the archive differs")
        except BacktrailError as error:
            problems.append(f"{run_id}: {error}")
    problems += [
        f"{run_id}: ClickHouse has none of its events" for run_id in spooled.keys() - {row["run_id"] for row in listed}
    ]
    return problems + [f"{extra} events were never spooled"] * (extra > killed)


class Chaos:
    def __init__(self, stack: Stack, folder: Path, engine: str, *, seed: int, events: int, memory_mb: int = 24) -> None:
        """A worker that passes `memory_mb` fails the trial, if that leaves room for the interpreter. A container would kill it."""
        self.fleet = TestFleet(stack, folder, IDLE_S="8", ARCHIVE_AFTER_S="4", MEMORY_MB=str(memory_mb), FLUSH_S="30")
        self.ledgers: list[Path] = []
        self.killed = self.peak_mb = 0
        self._stack, self._folder, self._engine, self._events = stack, folder, engine, events
        self._memory_mb, self._is_capped = memory_mb, memory_mb >= _MIN_CAP_MB
        self._brokers: list[str] = getattr(stack, "brokers", ["kafka"])
        self._chance = random.Random(seed)
        self._producers: list[subprocess.Popen[bytes]] = []
        self._workers: list[subprocess.Popen[bytes]] = []

    def _produce(self, events: int, pause_s: float, large_bytes: int = 0, **variables: str) -> subprocess.Popen[bytes]:
        self.ledgers.append(self._folder / f"ledger-{len(self.ledgers)}")
        self.ledgers[-1].touch()
        arguments = (
            f"Path({str(self.ledgers[-1])!r}), {self._chance.randrange(2**32)}, {events}, {pause_s}, {large_bytes}"
        )
        code = f"from infra.chaos import *; produce({arguments})"
        return self.fleet.spawn([sys.executable, "-c", code], variables, cwd=Path(__file__).parents[1])

    def spooled(self) -> int:
        return sum(ledger.read_text().count("\n") for ledger in self.ledgers)

    def kill_worker(self) -> None:
        self._workers.pop(self._chance.randrange(2)).kill()
        self._workers.append(self.fleet.worker(self._engine))

    def freeze_worker(self) -> None:
        """For longer than its session, so that it wakes up stale."""
        worker = self._chance.choice(self._workers)
        worker.send_signal(signal.SIGSTOP)
        time.sleep(7)
        worker.send_signal(signal.SIGCONT)

    def kill_producer(self) -> None:
        self._producers.pop(self._chance.randrange(PRODUCERS)).kill()
        self.killed += 1
        self._producers.append(self._produce(self._events // 10, 0.002))

    def _outage(self, service: str) -> None:
        self._stack.stop(service)
        time.sleep(self._chance.uniform(1, 3))
        self._stack.start(service)

    def restart_broker(self) -> None:
        """The leader of a partition of events."""
        topic = self.fleet.topics.events("default")
        partitions = AdminClient(client_config(self.fleet.settings)).list_topics(timeout=60).topics[topic].partitions
        self._outage(self._brokers[max(self._chance.choice(list(partitions.values())).leader - 1, 0)])

    def add_partitions(self) -> None:
        admin, topic = AdminClient(client_config(self.fleet.settings)), self.fleet.topics.events("default")
        count = len(admin.list_topics(timeout=60).topics[topic].partitions)
        admin.create_partitions([NewPartitions(topic, count + 2)])[topic].result()

    def stop_worker(self) -> None:
        self._workers[0].terminate()

    def stop_container(self) -> None:
        """A producer gets SIGTERM, and its disk is thrown away."""
        home = self._folder / f"container-{len(self.ledgers)}"
        producer = self._produce(10**9, 0.002, BACKTRAIL_HOME=str(home))
        while self.ledgers[-1].stat().st_size < 20_000 and producer.poll() is None:
            time.sleep(0.1)
        producer.terminate()
        producer.wait()
        shutil.rmtree(home)
        self.killed += 1

    def send_large_payloads(self) -> None:
        for producer in [self._produce(1, 0, 10_000_000) for _ in range(3)]:
            producer.wait()

    def stop_minio(self) -> None:
        self._outage("minio")

    def stop_clickhouse(self) -> None:
        self._outage("clickhouse")

    def resend(self) -> None:
        log, topic = self.fleet.log(), self.fleet.topics.events("default")
        for partition in log.partitions(topic):
            low, high = log.bounds(partition)
            start = self._chance.randint(low, high)
            for messages in log.read(partition, start, min(high, start + self._events // 50)):
                Sender(self.fleet.settings).send(Outgoing(topic, m.key(), m.value()) for m in messages)
        log.close()

    def run(self, rounds: int, say: Callable[[str], object] = print) -> list[str]:
        faults = [
            self.kill_worker,
            self.freeze_worker,
            self.kill_producer,
            self.restart_broker,
            self.stop_minio,
            self.stop_clickhouse,
            self.resend,
            self.add_partitions,
            self.stop_worker,
            self.stop_container,
            *[self.send_large_payloads] * self._is_capped,
        ] * rounds
        self._chance.shuffle(faults)
        self._produce(self._events // 4, 0).wait()
        # Paced to last about as long as the faults do.
        pause_s = 5 * len(faults) / (self._events * 0.6 / PRODUCERS / 2)
        self._producers = [self._produce(int(self._events * 0.6) // PRODUCERS, pause_s) for _ in range(PRODUCERS)]
        self._workers = [self.fleet.worker(self._engine) for _ in range(2)]
        for fault in faults:
            self._produce(self._events // 4 // len(faults), 0).wait()  # a burst, so that each fault meets a backlog
            say(f"  {fault.__name__.replace('_', ' ')}, with {self.spooled():,} events spooled")
            self._note_memory()
            fault()
            time.sleep(self._chance.uniform(0, 2))
            self._replace_dead_workers()
        for producer in self._producers:
            producer.wait()
        self.fleet.run("ship")
        deadline = time.monotonic() + _SETTLE_S
        listed = -1
        while listed != (listed := self.fleet.count("event_rows")) and self._events > 50_000:  # the oracle is costly
            self._replace_dead_workers()
            time.sleep(10)
            deadline = time.monotonic() + _SETTLE_S
        while (problems := discrepancies(self.fleet, self.ledgers, self.killed)) and time.monotonic() < deadline:
            self._replace_dead_workers()
            time.sleep(2)
        self._note_memory()
        return problems + [f"a worker took {self.peak_mb} MB"] * (self._is_capped and self.peak_mb > self._memory_mb)

    def _note_memory(self) -> None:
        for worker in self._workers:
            with suppress(OSError, IndexError):
                peak_kb = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[0]
                self.peak_mb = max(self.peak_mb, int(peak_kb) // 1024)

    def _replace_dead_workers(self) -> None:
        """As a supervisor would."""
        self._note_memory()
        self._workers = [w if w.poll() is None else self.fleet.worker(self._engine) for w in self._workers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--brokers", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--engine", choices=("faust", "confluent"), action="append")
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder, temporary_stack(Path(folder, "services"), options.brokers) as stack:
        for engine in options.engine or ("faust", "confluent"):
            print(f"{engine}, seed {options.seed}", flush=True)
            chaos = Chaos(
                stack, Path(folder, engine), engine, seed=options.seed, events=options.events, memory_mb=_MIN_CAP_MB
            )
            with chaos.fleet:
                problems = chaos.run(rounds=2, say=lambda line: print(line, flush=True))
            print(
                f"{engine}: {chaos.spooled():,} events spooled, {len(problems)} discrepancies, a peak of {chaos.peak_mb} MB",
                *problems[:20],
                sep="\n  ",
            )
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
