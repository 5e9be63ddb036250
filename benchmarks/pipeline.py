"""What the fleet's processes cost."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from statistics import median, quantiles
from unittest.mock import patch

import psutil
from minio import Minio

from backtrail.common.kafka import Outgoing, Sender
from backtrail.deployment import open_deployment
from backtrail.producers.log.spool import Frame, SpoolReader, owners
from backtrail.producers.log.writer import Content, Writer
from backtrail.schemas.bodies import Observation, Outcome, Task
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.topics import Record
from backtrail.stream_processors.policy import policy_of
from backtrail.stream_processors.processor import Processor
from benchmarks.harness import Bench, cpu_s, say, size_of, wait_for
from benchmarks.sessions import Kept
from infra.fleet import TestFleet
from infra.native import NativeStack, free_port

OPEN_RUNS = 50_000
SOAK_EVENTS_A_SECOND = 200


def frames_in(folder: Path) -> list[Frame]:
    return [
        frame for owner in owners(folder) for frames in SpoolReader(folder, owner).batches(True) for frame in frames
    ]


def send(fleet: TestFleet, frames: Sequence[Frame]) -> None:
    Sender(fleet.settings).send(Outgoing(fleet.topics.events("default"), *frame) for frame in frames)


def metric(port: int, name: str) -> float:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
            return float(re.findall(rf"^backtrail_{name} (\S+)", response.read().decode(), re.MULTILINE)[0])
    except OSError:
        return -1


def bytes_stored_and_sent(bench: Bench) -> None:
    with bench.server() as url, TestFleet(stack := bench.stack(), bench.folder) as fleet:
        runs = bench.subject("record_all", 1, url, **fleet.environment)
        fleet.worker()
        wait_for(lambda: fleet.count("runs WHERE state = 'sealed'") == runs)
        blobs, topic = open_deployment(fleet.settings).blobs, fleet.topics.events("default")
        say(
            f"stored for {runs} runs",
            f"{sum(len(blobs.get(name, 2**30) or b'') for name in blobs.objects('')) / 1e6:.2f} MB",
        )
        if isinstance(stack, NativeStack):
            say(
                "sent to Kafka, as the broker logged it",
                f"{size_of(stack.folder, f'kafka/{topic}-*/*.log') / 1e6:.2f} MB",
            )
        say(
            "the same events before compression",
            f"{sum(len(m.value() or b'') for m in fleet.records(topic)) / 1e6:.2f} MB",
        )


def cpu_for(
    fleet: TestFleet, processes: Sequence[subprocess.Popen[bytes]], frames: Sequence[Frame], done: Callable[[], object]
) -> list[float]:
    """The processes are left to start and settle, and are held while the backlog is written."""
    time.sleep(8)
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    send(fleet, frames)
    before = [cpu_s(process.pid) for process in processes]
    for process in processes:
        process.send_signal(signal.SIGCONT)
    wait_for(done)
    return [cpu_s(process.pid) - start for process, start in zip(processes, before, strict=True)]


def two_workers(bench: Bench) -> None:
    bench.subject("record_all", 8)
    frames, ports = frames_in(bench.folder / "home" / "spool"), [free_port(), free_port()]
    runs = len({frame.key for frame in frames if b":" not in frame.key})
    with TestFleet(bench.stack(), bench.folder / "fleet", SESSION_TIMEOUT_S="30", FINGERPRINT_KEY="k" * 32) as fleet:
        workers = [fleet.worker("confluent", "--listen", str(port)) for port in ports]
        used = cpu_for(fleet, workers, frames, lambda: sum(metric(port, "runs_total") for port in ports) >= runs)
        events = [metric(port, "events_total") for port in ports]
    say("their shares of the events", " and ".join(f"{count / sum(events):.0%}" for count in events))
    say("events a CPU-second", f"{len(frames) / sum(used):,.0f}")


def real_pace(bench: Bench, runs: int = 400) -> None:
    """A worker's CPU while agents record, with no wait, and with a second for each model call. Idling counts too."""
    for engine in ("confluent", "faust"):
        with TestFleet(bench.stack(), bench.folder / engine, SESSION_TIMEOUT_S="60") as fleet:
            worker = fleet.worker(engine, "--listen", str(port := free_port()))

            def cost(count: int, wait_s: int, pid: int = worker.pid, port: int = port) -> tuple[float, float]:
                wait_for(lambda: metric(port, "runs_total") >= 0)
                before = cpu_s(pid), metric(port, "runs_total"), metric(port, "events_total")
                bench.subject("record_at_a_pace", count, wait_s, **fleet.environment)
                wait_for(lambda: metric(port, "runs_total") >= before[1] + count, every_s=1)
                return cpu_s(pid) - before[0], metric(port, "events_total") - before[2]

            cost(2, 0)
            (quick_s, _), (paced_s, events) = cost(runs, 0), cost(runs, 1)
        say(f"{engine}: CPU a run, with no wait", f"{quick_s / runs * 1000:.1f} ms")
        say(f"{engine}: at a real pace", f"{paced_s / runs * 1000:.1f} ms", paced_s / quick_s, "no wait")
        say(f"{engine}: events a CPU-second, at a real pace", f"{events / paced_s:,.0f}")


def store_requests(bench: Bench) -> None:
    """Every HTTP request that a processor makes of MinIO, once it has stored its release and a first run."""
    bench.subject("record_all", 2)
    frames = frames_in(bench.folder / "home" / "spool")
    last_of = {frame.key: at for at, frame in enumerate(frames) if b":" not in frame.key}
    half = sorted(last_of.values())[len(last_of) // 2 - 1] + 1
    with TestFleet(bench.stack(), bench.folder / "fleet") as fleet:
        deployment = open_deployment(fleet.settings)
        processor = Processor(deployment.store, Kept(), deployment.keyring.signer, policy_of(fleet.settings))
        for part in (frames[:half], frames[half:]):
            with patch.object(Minio, "_url_open", autospec=True, side_effect=Minio._url_open) as requests:
                processor.accept(Record(0, 0, 0.0, *frame) for frame in part)
                processor.flush()
    say(f"requests a run, over {len(last_of) // 2} runs", f"{requests.call_count / (len(last_of) // 2):.2f}")


_PLANT = """
import backtrail, random, sys, time
for number in range(int(sys.argv[1])):
    with backtrail.run(tenant=f"{sys.argv[2]}{number}"):
        backtrail.verdict("tested", True, verifier="tests")
        backtrail.conclude("shipped", passed=True)
    print(f"{sys.argv[2]}{number}", time.time(), flush=True)
    time.sleep(random.uniform(0, 0.2))
"""


def alert_latency(bench: Bench, count: int = 200) -> None:
    """From the end of the run to the time at which Alertmanager says that it had the alert.

    Each is in its own group.
    """
    (stack := bench.stack()).start("alertmanager")

    def arrivals() -> dict[str, float]:
        with urllib.request.urlopen(f"{stack.url('alertmanager')}/api/v2/alerts") as response:
            return {
                a["labels"]["tenant"]: datetime.fromisoformat(a["updatedAt"]).timestamp() for a in json.load(response)
            }

    routes = json.dumps([{"kind": "alertmanager", "url": stack.url("alertmanager")}])
    for engine in ("faust", "confluent"):
        with TestFleet(stack, bench.folder / engine, ALERTS=routes) as fleet:
            fleet.worker(engine)
            fleet.spawn([sys.executable, "-m", "backtrail", "alerts"])
            time.sleep(8)
            command, environment = [sys.executable, "-c", _PLANT, str(count), engine], os.environ | fleet.environment
            planted = dict(
                map(
                    str.split,
                    subprocess.check_output(command, env=environment, cwd=bench.folder, text=True).splitlines(),
                )
            )
            wait_for(lambda planted=planted: planted.keys() <= arrivals().keys(), 60)  # type: ignore[misc]
            delays = [at - float(planted[tenant]) for tenant, at in arrivals().items() if tenant in planted]
        say(
            f"{engine}: median and p99 of {count} violations",
            f"{median(delays):.2f} s, {quantiles(delays, n=100)[-1]:.2f} s",
        )


def soak(bench: Bench) -> None:
    """Holds 50,000 runs open, adding to them at random and replacing each that ends."""
    chance, port, pending = random.Random(1), free_port(), list[Frame]()

    def start() -> Writer:
        writer = Writer(
            StreamKey("default", chance.randbytes(16).hex()),
            lambda key, value, _: pending.append(Frame(key, value)),
            None,
        )
        writer.emit(Task("soak"), [Content("task", chance.randbytes(200))])
        return writer

    with TestFleet(
        bench.stack(), bench.folder, MEMORY_MB="384", IDLE_S="7200", ARCHIVE_AFTER_S="3600", SESSION_TIMEOUT_S="30"
    ) as fleet:
        worker, sender = psutil.Process(fleet.worker("confluent", "--listen", str(port)).pid), Sender(fleet.settings)
        writers = [start() for _ in range(OPEN_RUNS)]
        send(fleet, pending)
        wait_for(lambda: metric(port, "open_runs") >= OPEN_RUNS and not metric(port, "lag_events"), every_s=1)
        samples, started = [], time.monotonic()
        while (elapsed_s := time.monotonic() - started) < bench.soak_minutes * 60:
            pending.clear()
            for position in chance.choices(range(OPEN_RUNS), k=SOAK_EVENTS_A_SECOND):
                writers[position].emit(
                    Observation("reading", source="sensor"), [Content("result", chance.randbytes(500))]
                )
                if chance.random() < 0.05:
                    writers[position].emit(Outcome())
                    writers[position].close()
                    writers[position] = start()
            sender.send(Outgoing(fleet.topics.events("default"), *frame) for frame in pending)
            samples.append(worker.memory_info().rss / 1024**2)
            time.sleep(max(len(samples) - elapsed_s, 0))
        quarters = [max(samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4]) for n in range(4)]
        say("open runs and lag at the end", f"{metric(port, 'open_runs'):,.0f} and {metric(port, 'lag_events'):,.0f}")
        say(
            f"peak resident MB in each quarter of {bench.soak_minutes:g} minutes",
            ", ".join(f"{mb:.0f}" for mb in quarters),
        )
        say("the peak, against a budget of 384 MB", f"{max(samples):.0f} MB", max(samples) / 384, "the budget")
