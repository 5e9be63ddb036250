"""This checkout beside Backtrail 1.0.0, which is taken from git. Each release works on runs that it recorded itself."""

import resource
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from backtrail.producers.log.spool import Frame
from benchmarks.harness import ROOT, Bench, say
from benchmarks.pipeline import cpu_for, frames_in, metric
from infra.fleet import TestFleet
from infra.native import free_port

RELEASE = "b4591b4"
_BACKTRAIL = (sys.executable, "-m", "backtrail")


def _recorded(bench: Bench, times: int) -> dict[str, dict[str, str]]:
    """The environment of each release, in whose home the conversations are spooled."""
    (folder := bench.folder / "source").mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "backtrail"], cwd=folder, check=True)
    sides = {
        name: {"PYTHONPATH": str(source), "BACKTRAIL_HOME": str(bench.folder / name)}
        for name, source in (("1.0.0", folder), ("now", ROOT))
    }
    for environment in sides.values():
        bench.subject("record_all", times, **environment)
    return sides


def _worker_s(bench: Bench, name: str, engine: str, source: str, frames: Sequence[Frame]) -> float:
    runs, port = len({frame.key for frame in frames if b":" not in frame.key}), free_port()
    with TestFleet(bench.stack(), bench.folder / name, SESSION_TIMEOUT_S="30", FINGERPRINT_KEY="k" * 32) as fleet:
        command = [*_BACKTRAIL, "process", "--engine", engine, "--listen", str(port)]
        worker = fleet.spawn(command, {"PYTHONPATH": source}, cwd=bench.folder)
        return cpu_for(fleet, [worker], frames, lambda: metric(port, "runs_total") >= runs)[0]


def worker(bench: Bench) -> None:
    sides = _recorded(bench, 8)
    frames = {name: frames_in(Path(side["BACKTRAIL_HOME"], "spool")) for name, side in sides.items()}
    for engine in ("confluent", "faust"):
        rounds = [
            {
                name: _worker_s(bench, f"{engine}-{name}-{number}", engine, side["PYTHONPATH"], frames[name])
                for name, side in sides.items()
            }
            for number in range(3)
        ]
        gains = [each["1.0.0"] / each["now"] for each in rounds]
        more_events = len(frames["now"]) / len(frames["1.0.0"])
        rates = {name: len(frames[name]) / median(each[name] for each in rounds) for name in sides}
        say(f"{engine}, 1.0.0: a CPU-second, of {len(frames['1.0.0']):,} events", f"{rates['1.0.0']:,.0f}")
        say(
            f"{engine}, now: a CPU-second, of {len(frames['now']):,} events",
            f"{rates['now']:,.0f}",
            median(gains) * more_events,
            "1.0.0",
        )
        say(
            f"{engine}: runs a CPU-second, in each round",
            ", ".join(f"{gain:.2f}x" for gain in gains),
            median(gains),
            "1.0.0",
        )


def commands(bench: Bench) -> None:
    def cpu_s(side: dict[str, str], words: Sequence[str]) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(
            [*_BACKTRAIL, *words], env=bench.environment(**side), cwd=bench.folder, check=True, capture_output=True
        )
        return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)

    sides = _recorded(bench, 1)
    for words in (["runs"], ["show", "latest"]):
        rounds = [{name: cpu_s(side, words) for name, side in sides.items()} for _ in range(12)][1:]  # the first drains
        say(f"{words[0]}, 1.0.0", f"{median(each['1.0.0'] for each in rounds) * 1000:,.0f} ms")
        ratio = median(each["now"] / each["1.0.0"] for each in rounds)
        say(f"{words[0]}, now", f"{median(each['now'] for each in rounds) * 1000:,.0f} ms", ratio, "1.0.0")
