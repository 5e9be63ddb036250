"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from backtrail.deployment import open_deployment
from backtrail.deployment.base import Deployment
from backtrail.settings import load_settings
from infra.stack import Stack

ROOT = Path(__file__).parents[1]


class Bench(NamedTuple):
    folder: Path
    trajectories: Path | None
    stack: Callable[[], Stack]
    soak_minutes: float

    def command(self, module: str, *arguments: object) -> list[str]:
        return [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]

    def environment(self, **more: str) -> dict[str, str]:
        own = {
            "PYTHONPATH": str(ROOT),
            "TRAJECTORIES": str(self.trajectories or ""),
            "BACKTRAIL_HOME": str(self.folder / "home"),
        }
        return {name: value for name, value in os.environ.items() if not name.startswith("BACKTRAIL_")} | own | more

    def subject(self, *arguments: object, **more: str) -> Any:
        """Run a function of `subjects` in a new process, and return its result."""
        command, environment = self.command("subjects", *arguments), self.environment(**more)
        return json.loads(
            subprocess.run(command, env=environment, cwd=self.folder, stdout=subprocess.PIPE, check=True).stdout
        )

    @contextmanager
    def server(self) -> Iterator[str]:
        with subprocess.Popen(
            self.command("workload"), env=self.environment(), stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                assert process.stdout
                yield process.stdout.readline().strip()
            finally:
                process.kill()


def say(what: str, value: str, ratio: float | None = None, against: str = "") -> None:
    print(f"  {what:<52}{value:>22}" + (f"   {ratio:.2f}x {against}" if ratio is not None else ""), flush=True)


def cpu_s(pid: int) -> float:
    return float(sum(psutil.Process(pid).cpu_times()[:2]))


def wait_for(condition: Callable[[], object], timeout_s: float = 600, every_s: float = 0.25) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark's condition never held")
        time.sleep(every_s)


def size_of(folder: Path, pattern: str = "**/*") -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def recorded(bench: Bench) -> Deployment:
    bench.subject("record_all", 1)
    deployment = open_deployment(load_settings(bench.environment()))
    deployment.catch_up()
    return deployment


def wall_s(work: Callable[[], object], times: int = 5) -> float:
    taken = []
    for _ in range(times):
        started = time.perf_counter()
        work()
        taken.append(time.perf_counter() - started)
    return median(taken)
