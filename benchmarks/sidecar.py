"""What recording costs a Node.js service, and its sidecar."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import psutil

from benchmarks.harness import BACKTRAIL, ROOT, Bench, say
from benchmarks.workload import conversations_in
from infra import node


def _lay_out(bench: Bench) -> None:
    (modules := bench.folder / "node_modules").mkdir()
    (modules / "openai").symlink_to(node.installed(ROOT / "tests/node") / "node_modules/openai")
    subprocess.run(["tar", "xzf", node.packed()], cwd=modules, check=True)
    (modules / "package").rename(modules / "backtrail")
    shutil.copy(ROOT / "benchmarks/node_agent.mjs", bench.folder)
    (bench.folder / "conversations.json").write_text(json.dumps(conversations_in(bench.trajectories)))


@contextmanager
def _sidecar(bench: Bench) -> Iterator[tuple[psutil.Process, str]]:
    command = [*BACKTRAIL, "sidecar", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, env=bench.environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield psutil.Process(process.pid), process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def _measured(bench: Bench, measure: str, url: str, **variables: str) -> Any:
    command = ["node", "--expose-gc", "node_agent.mjs", measure, url, "conversations.json"]
    environment = bench.environment(**node.environment(), **variables)
    found = json.loads(subprocess.check_output(command, cwd=bench.folder, env=environment))
    if not found["isWhole"]:
        raise RuntimeError("events were lost, so the figure would be too good")
    return found


def cost_to_a_service(bench: Bench) -> None:
    _lay_out(bench)
    with bench.server() as url, _sidecar(bench) as (sidecar, address):
        bare, recorded = list[float](), list[float]()
        for _ in range(bench.rounds):
            bare.append(_measured(bench, "cpu", url, BACKTRAIL_ENABLED="false")["usEachCall"])
            recorded.append(_measured(bench, "cpu", url, BACKTRAIL_SIDECAR=address)["usEachCall"])
        without, added = median(bare), median(recorded) - median(bare)
        say("CPU for a model call, unrecorded", f"{without:.0f} µs")
        say("added by recording it, and the tools", f"{added:.0f} µs", added / without, "the call")
        before_mb = sidecar.memory_info().rss / 2**20
        held = _measured(bench, "memory", url, BACKTRAIL_SIDECAR=address)["megabytes"]
        say("MB held after each 5,000 runs", " ".join(f"{each:.1f}" for each in held), held[-1] / held[0], "the first")
        after_mb = sidecar.memory_info().rss / 2**20
        say("the sidecar's MB after them", f"{after_mb:.0f}", after_mb / before_mb, "before")
