"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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
LAST_RELEASE = "4ba1cf4"  # 2.0.0
BACKTRAIL = (sys.executable, "-m", "backtrail")


class Bench(NamedTuple):
    folder: Path
    trajectories: Path | None
    stack: Callable[[], Stack]
    soak_minutes: float
    against: str = LAST_RELEASE  # the commit to compare with
    rounds: int = 3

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


# A process's peak memory starts at its parent's, so a small parent stands between.
_MEASURE = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, used = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(os.waitstatus_to_exitcode(status), used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


class Usage(NamedTuple):
    cpu_s: float
    peak_mb: float


def usage_of(command: Sequence[str], folder: Path, environment: Mapping[str, str], status: int = 0) -> Usage:
    """Of a command and the processes that it waits for. Raises unless it exits with `status`."""
    measuring = [sys.executable, "-S", "-c", _MEASURE, *command]
    done = subprocess.run(measuring, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    exited, *used = done.stdout.split()
    if int(exited) != status:
        raise RuntimeError(f"{' '.join(command)} exited with {exited}: {done.stderr}")
    return Usage(*map(float, used))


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
