"""Breaks everything in mid-stream, under a backlog, and checks that nothing spooled is lost or counted twice.

    python -m infra.chaos [--events 100000] [--seed 1] [--engine faust|confluent]

The oracle is a ledger that each producer writes beside its spool, after each append. It shares no code with the
pipeline but the decoder.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import backtrail
from backtrail.common.kafka import Outgoing, Sender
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


def produce(ledger: Path, seed: int, events: int, pause_s: float) -> None:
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
    def __init__(self, stack: Stack, folder: Path, engine: str, seed: int, events: int) -> None:
        tuning = {"IDLE_S": "8", "ARCHIVE_AFTER_S": "4", "MEMORY_MB": "24"}
        self.fleet = TestFleet(stack, folder, **tuning)
        self.ledgers: list[Path] = []
        self.killed = 0
        self._stack, self._folder, self._engine, self._events = stack, folder, engine, events
        self._chance = random.Random(seed)
        self._producers: list[subprocess.Popen[bytes]] = []
        self._workers: list[subprocess.Popen[bytes]] = []

    def _produce(self, events: int, pause_s: float) -> subprocess.Popen[bytes]:
        self.ledgers.append(self._folder / f"ledger-{len(self.ledgers)}")
        self.ledgers[-1].touch()
        code = f"from infra.chaos import *; produce(Path({str(self.ledgers[-1])!r}), {self._chance.randrange(2**32)}, {events}, {pause_s})"
        return self.fleet.spawn([sys.executable, "-c", code], cwd=Path(__file__).parents[1])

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
        self._outage("kafka")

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
            fault()
            time.sleep(self._chance.uniform(0, 2))
            self._replace_dead_workers()
        for producer in self._producers:
            producer.wait()
        self.fleet.run("ship")
        deadline = time.monotonic() + _SETTLE_S
        while (problems := discrepancies(self.fleet, self.ledgers, self.killed)) and time.monotonic() < deadline:
            self._replace_dead_workers()
            time.sleep(2)
        return problems

    def _replace_dead_workers(self) -> None:
        """As a supervisor would."""
        self._workers = [w if w.poll() is None else self.fleet.worker(self._engine) for w in self._workers]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--engine", choices=("faust", "confluent"), action="append")
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder, temporary_stack(Path(folder, "services")) as stack:
        for engine in options.engine or ("faust", "confluent"):
            print(f"{engine}, seed {options.seed}", flush=True)
            chaos = Chaos(stack, Path(folder, engine), engine, options.seed, options.events)
            with chaos.fleet:
                problems = chaos.run(rounds=2, say=lambda line: print(line, flush=True))
            print(
                f"{engine}: {chaos.spooled():,} events spooled, {len(problems)} discrepancies",
                *problems[:20],
                sep="\n  ",
            )
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
