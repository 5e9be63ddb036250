"""This checkout beside another commit, which is taken from git. Each side works on runs that it recorded itself."""

import json
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import mkdtemp

from backtrail.producers.log.spool import Frame
from benchmarks.harness import BACKTRAIL, ROOT, Bench, cpu_s, say, size_of, usage_of, wait_for
from benchmarks.pipeline import cpu_for, frames_in, metric
from benchmarks.traces import requests_of
from benchmarks.workload import conversations_in
from infra.fleet import TestFleet
from infra.native import free_port

Side = dict[str, str]  # the variables that make a process use one commit's package, and its home
_WARMING = 5  # runs


def _sides(bench: Bench) -> tuple[Side, Side]:
    """The other commit, and this checkout. Both run today's benchmarks."""
    (folder := bench.folder / "source").mkdir()
    archive = subprocess.check_output(["git", "archive", bench.against, "backtrail"], cwd=ROOT)
    subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "backtrail"], cwd=folder, check=True)
    return (
        {"PYTHONPATH": f"{folder}:{ROOT}", "BACKTRAIL_HOME": str(bench.folder / "then")},
        {"PYTHONPATH": str(ROOT), "BACKTRAIL_HOME": str(bench.folder / "now")},
    )


def _compare(bench: Bench, what: str, sides: Sequence[Side], cost_s: Callable[[Side], float], rounds: int) -> float:
    """Measures the sides in turn, and prints the median round's ratio. Returns this checkout's cost."""
    pairs = [[cost_s(side) for side in sides] for _ in range(rounds)]
    then_s, now_s = map(median, zip(*pairs, strict=True))
    figures = f"{now_s * 1000:,.4g} and {then_s * 1000:,.4g} ms"
    say(what, figures, median(now / then for then, now in pairs), bench.against)
    return float(now_s)


def agent(bench: Bench) -> None:
    def shares_of_vcrpy(side: Side) -> list[float]:
        """Measured in the same process, vcrpy cancels out the machine's changing speed."""
        taken_s = bench.subject("play", url, "bare", "vcrpy", "backtrail", "with-tools", **side)
        shutil.rmtree(bench.folder / "vcrpy")
        added_s = {name: each - taken_s["bare"] for name, each in taken_s.items()}
        return [added_s[name] / added_s["vcrpy"] for name in ("backtrail", "with-tools")]

    def recording_s(side: Side) -> float:
        command = [*BACKTRAIL, "record", "--", sys.executable, "empty.py"]
        return usage_of(command, bench.folder, bench.environment(**side)).cpu_s

    sides = _sides(bench)
    (bench.folder / "empty.py").touch()
    with bench.server() as url:
        rounds = [list(map(shares_of_vcrpy, sides)) for _ in range(2 * bench.rounds - 1)]
    for at, what in enumerate(("CPU added to a model call, of vcrpy's", "the same, with the tools")):
        then, now = (median(each[side][at] for each in rounds) for side in (0, 1))
        say(what, f"{now:.2f} and {then:.2f}", now / then, bench.against)
    _compare(bench, "a recorded SQLite read", sides, lambda side: bench.subject("read_rows", "recorded", **side), 3)
    _compare(bench, "record, of an empty program", sides, recording_s, 5)


def _worker_s(bench: Bench, engine: str, frames: dict[str, list[Frame]], side: Side) -> float:
    backlog, port = frames[side["BACKTRAIL_HOME"]], free_port()
    runs, folder = len({frame.key for frame in backlog if b":" not in frame.key}), Path(mkdtemp(dir=bench.folder))
    with TestFleet(bench.stack(), folder, SESSION_TIMEOUT_S="30", FINGERPRINT_KEY="k" * 32) as fleet:
        command = [*BACKTRAIL, "process", "--engine", engine, "--listen", str(port)]
        worker = fleet.spawn(command, {"PYTHONPATH": side["PYTHONPATH"]}, cwd=bench.folder)
        return cpu_for(fleet, [worker], backlog, lambda: metric(port, "runs_total") >= runs)[0] / runs


def worker(bench: Bench) -> None:
    sides = _sides(bench)
    for side in sides:
        bench.subject("record_all", 2 + 2 * bench.rounds, **side)
    frames = {side["BACKTRAIL_HOME"]: frames_in(Path(side["BACKTRAIL_HOME"], "spool")) for side in sides}
    confluent_s, faust_s = (
        _compare(
            bench, f"{engine}: CPU a run, on a backlog", sides, partial(_worker_s, bench, engine, frames), bench.rounds
        )
        for engine in ("confluent", "faust")
    )
    say("Faust, in this checkout", "", faust_s / confluent_s, "confluent")


def _runs_at(url: str) -> int:
    try:
        with urllib.request.urlopen(f"{url}/api/report", timeout=120) as response:
            return int(json.load(response)["fleet"]["runs"])
    except OSError:
        return -1


def intake(bench: Bench) -> None:
    """The conversations as OpenInference spans, from their first request until all can be queried."""
    conversations, stored = conversations_in(bench.trajectories), []
    requests = requests_of(conversations[:_WARMING] + conversations)

    def intake_s(side: Side) -> float:
        home, url = mkdtemp(dir=bench.folder), f"http://127.0.0.1:{(port := free_port())}"
        environment = bench.environment(**side | {"BACKTRAIL_HOME": home})
        command, used_s = [*BACKTRAIL, "serve", "--port", str(port)], []
        with subprocess.Popen(
            command, env=environment, cwd=bench.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                wait_for(lambda: _runs_at(url) == 0)
                for start, end in ((0, _WARMING), (_WARMING, len(requests))):
                    for body in requests[start:end]:
                        kind = {"content-type": "application/x-protobuf"}
                        urllib.request.urlopen(urllib.request.Request(f"{url}/v1/traces", body, kind)).close()
                    wait_for(lambda end=end: _runs_at(url) >= end, every_s=0.5)  # type: ignore[misc]
                    used_s.append(cpu_s(server.pid))
            finally:
                server.terminate()
        stored.append(size_of(Path(home)))
        return (used_s[1] - used_s[0]) / len(conversations)

    _compare(bench, "CPU a run", _sides(bench), intake_s, bench.rounds)
    say("stored", f"{stored[1] / 1e6:.1f} and {stored[0] / 1e6:.1f} MB", stored[1] / stored[0], bench.against)


def commands(bench: Bench) -> None:
    def command_s(words: Sequence[str], side: Side) -> float:
        return usage_of([*BACKTRAIL, *words], bench.folder, bench.environment(**side)).cpu_s

    sides = _sides(bench)
    for side in sides:
        bench.subject("record_all", 1, **side)
        command_s(["runs"], side)  # the first command drains the spool
    for words in (["runs"], ["show", "latest"]):
        _compare(bench, words[0], sides, partial(command_s, words), 2 + 3 * bench.rounds)
