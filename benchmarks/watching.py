"""`drift`: how often it is wrong, and how long it takes. `watch`: how many runs it scores."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial

from backtrail.deployment import open_deployment
from backtrail.deployment.base import Deployment
from backtrail.forensics.drift.changes import Change, drift_in
from backtrail.forensics.drift.finding import find_drift
from backtrail.queries.drift import Sample, sample_of
from backtrail.settings import load_settings
from backtrail.sinks.clickhouse.warehouse import Row
from benchmarks.harness import BACKTRAIL, Bench, recorded, say, usage_of, wall_s
from benchmarks.workload import conversations_in

_SPLITS = 100
_RUNS = 1_000_000
_EVALUATOR = "def calls(run):\n    return len(run.calls)\n"


def _imported(bench: Bench) -> Deployment:
    """Imported, since then each tool has its own name."""
    (bench.folder / "runs.json").write_text(
        json.dumps([{"messages": each} for each in conversations_in(bench.trajectories)])
    )
    subprocess.run(
        [*BACKTRAIL, "import", "runs.json"],
        cwd=bench.folder,
        env=bench.environment(),
        check=True,
        stdout=subprocess.DEVNULL,
    )
    deployment = open_deployment(load_settings(bench.environment()))
    deployment.catch_up()
    return deployment


def _changes_in_a_split(runs: Sequence[Row], seed: int, removed: str = "") -> Sequence[Change]:
    draw, half = random.Random(seed), len(runs) // 2
    shuffled, lacking = draw.sample(runs, len(runs)), set(draw.sample(range(half, len(runs)), half // 2))
    split = [
        run
        | {
            "release": "new" if at >= half else "old",
            "started_us": at,
            "ended_us": at + run["ended_us"] - run["started_us"],
        }
        | {"tools_called": [name for name in run["tools_called"] if name != removed or at not in lacking]}
        for at, run in enumerate(shuffled)
    ]
    return drift_in(Sample(split, [], 0, 0)).changes


def accuracy(bench: Bench) -> None:
    with _imported(bench).warehouse() as warehouse:
        runs = sorted(sample_of(warehouse, None, "", None, time.time_ns() // 1000).runs, key=lambda run: run["run_id"])
    alarms = sum(bool(_changes_in_a_split(runs, seed)) for seed in range(_SPLITS))
    say(f"random splits of {len(runs)} runs with any report", f"{alarms} of {_SPLITS}")
    for tool, count in Counter(name for run in runs for name in run["tools_called"]).most_common(3):
        reports = (_changes_in_a_split(runs, seed, tool) for seed in range(_SPLITS))
        found = sum(any((each.measure, each.name) == ("calls", tool) for each in changes) for changes in reports)
        say(f"{tool} ({count / len(runs):.0%} of runs) halved", f"found in {found} of {_SPLITS}")


def on_a_million_runs(bench: Bench) -> None:
    """Copies of the runs over 20 days, as 10 agents with 4 releases each, and a score on each. Wall time."""
    deployment = _imported(bench)
    subprocess.run(
        [*BACKTRAIL, "score", "latest", "thumbs", "1"],
        cwd=bench.folder,
        env=bench.environment(),
        check=True,
        stdout=subprocess.DEVNULL,
    )
    deployment.catch_up()
    with deployment.warehouse() as warehouse:
        warehouse.command("CREATE TABLE seed_runs ENGINE = Memory AS SELECT * FROM run_rows")
        age = f"toInt64(cityHash64(s.run_id, number) % {20 * 24 * 3600 * 10**6})"
        copied = f"""lower(hex(MD5(concat(s.run_id, toString(number))))) AS run_id, concat('agent', toString(number % 10)) AS agent,
                     toUnixTimestamp64Micro(now64(6)) - {age} AS started_us, toUnixTimestamp64Micro(now64(6)) - {age} + 5000000 AS ended_us,
                     toString(intDiv({age}, {5 * 24 * 3600 * 10**6})) AS release"""
        copies = _RUNS // len(conversations_in(bench.trajectories))
        warehouse.command(
            f"INSERT INTO run_rows SELECT s.* REPLACE ({copied}) FROM numbers({copies}) AS n, seed_runs AS s"
        )
    command = [*BACKTRAIL, "drift"]
    for what in ("", ", each with a score"):
        with deployment.warehouse() as warehouse:
            if what:
                scored = "concat('score:', r.id, ':1') AS run_id, r.id AS name"
                warehouse.command(
                    f"""INSERT INTO record_rows SELECT s.* REPLACE ({scored})
                        FROM (SELECT run_id AS id FROM run_rows) AS r, (SELECT * FROM record_rows WHERE kind = 'SCORE') AS s"""
                )
            taken_s = wall_s(partial(find_drift, warehouse, None), bench.rounds)
        say(f"drift on {_RUNS:,} runs{what}", f"{taken_s:.2f} s")
        run = partial(
            subprocess.run, command, cwd=bench.folder, env=bench.environment(), capture_output=True, check=True
        )
        say("the same as a command, which starts Python and chDB", f"{wall_s(run, 2 * bench.rounds - 1):.2f} s")


def scoring(bench: Bench) -> None:
    """CPU of `watch --once` and its evaluator's process, less that of one with nothing to do. It includes storing the scores."""
    recorded(bench)
    runs = len(conversations_in(bench.trajectories)) + bench.subject("record_all", 4)
    (bench.folder / "checks.py").write_text(_EVALUATOR)
    sealing = usage_of([*BACKTRAIL, "runs"], bench.folder, bench.environment()).cpu_s
    usage_of([*BACKTRAIL, "sql", "SELECT 1"], bench.folder, bench.environment())
    say(
        "sealing runs, for comparison",
        f"{(runs - len(conversations_in(bench.trajectories))) / sealing:,.0f} runs/CPU-s",
    )
    for what, settings in (
        ("the three built-in evaluators", {}),
        (
            "one function of the user's",
            {"BACKTRAIL_BUILT_IN_EVALUATORS": "false", "BACKTRAIL_EVALUATORS": "checks:calls"},
        ),
    ):
        environment = bench.environment(BACKTRAIL_DRIFT_EVERY_S="0", **settings)
        busy, idle = (
            usage_of([sys.executable, "-m", "backtrail", "watch", "--once"], bench.folder, environment)
            for _ in range(2)
        )
        say(what, f"{runs / (busy.cpu_s - idle.cpu_s):,.0f} runs/CPU-s")
