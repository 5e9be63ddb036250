"""What reading costs, and how that grows."""

import os
import re
import subprocess
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

from backtrail.deployment import open_deployment
from backtrail.producers.log.writer import Writer
from backtrail.queries.filters import RunFilter, Selection
from backtrail.queries.quality import fleet_report
from backtrail.queries.runs import find_runs
from backtrail.replay.host.cohorts import cohort_of, replay_each
from backtrail.replay.host.runner import replay, replay_stored
from backtrail.replay.plan import FULL, Plan
from backtrail.schemas.bodies import Task
from backtrail.schemas.keys import StreamKey
from backtrail.settings import load_settings
from benchmarks.harness import BACKTRAIL, Bench, recorded, say, wall_s


def fetch_and_replay(bench: Bench) -> None:
    """On the embedded store, which is filled up with runs of two events."""
    deployment, costs = recorded(bench), []
    run_ids = [key.run_id for key in deployment.reader.keys()]

    def replay_all() -> None:
        for run_id in run_ids:
            assert (
                replay(
                    deployment.reader.verify(deployment.reader.resolve(run_id)), Plan(), deployment.settings
                ).report.status
                == FULL
            )

    for start, size in ((len(run_ids), 1000), (1000, 100_000)):
        with deployment.journal.spooling() as sink:
            for number in range(start, size):
                (writer := Writer(StreamKey("default", f"filler{number}"), sink, None)).emit(Task())
                writer.close()
        with patch("os.fsync"):  # filling need not be durable
            deployment.catch_up()
        costs.append(wall_s(replay_all, 3) / len(run_ids))
        say(f"one run among {size:,}", f"{costs[-1] * 1000:.1f} ms", costs[-1] / costs[0], "among 1,000")


def replay_overhead(bench: Bench) -> None:
    def time_a_call_s(command: list[str], **more: str) -> float:
        environment = bench.environment(**more)
        done = subprocess.run(command, env=environment, cwd=bench.folder, check=True, capture_output=True, text=True)
        return float(re.findall(r"(?m)^\d[\d.e-]+$", done.stderr)[-1])

    for calls in (50, 5000):
        chat, added = bench.command("subjects", "chat", calls), []
        time_a_call_s(chat)
        for _ in range(bench.rounds):
            bare_s = time_a_call_s(chat, BACKTRAIL_ENABLED="false")
            replay = [*BACKTRAIL, "replay", "latest", "--agent", "benchmarks.subjects:chatter"]
            added.append(time_a_call_s(replay) - bare_s)
        say(
            f"added a call over the bare client, {calls:,} calls",
            f"{median(added) * 1e6:,.0f} µs",
            1 + median(added) / bare_s,
            "the bare client",
        )


def long_run(bench: Bench) -> None:
    def cost(events: int, number: int) -> list[float]:
        home = str(bench.folder / f"{events}-{number}")
        bench.subject("record_long", events, BACKTRAIL_HOME=home)
        return list(bench.subject("judge_long", BACKTRAIL_HOME=home))

    rounds = [{events: cost(events, number) for events in (10_000, 100_000)} for number in range(3)]
    costs = {events: [median(each[events][part] for each in rounds) for part in (0, 1)] for events in rounds[0]}
    for events, (cpu_s, peak) in costs.items():
        say(f"a run of {events:,} events: CPU", f"{cpu_s:.2f} s", cpu_s / costs[10_000][0], "10,000")
        say(f"a run of {events:,} events: peak memory", f"{peak / 1e6:.0f} MB", peak / costs[10_000][1], "10,000")


def queries(bench: Bench) -> None:
    """The recorded runs' rows, copied under other ids and dates. Wall time, since the engine uses every core."""
    deployment, firsts, copies = recorded(bench), dict[str, float](), 1
    run_id = next(deployment.reader.keys()).run_id
    with deployment.warehouse() as warehouse:
        warehouse.command("CREATE TABLE seed_runs ENGINE = Memory AS SELECT * FROM run_rows")
        warehouse.command("CREATE TABLE seed_events ENGINE = Memory AS SELECT * FROM event_rows")
        (seed,) = warehouse.query("SELECT count() AS runs, sum(events) AS events FROM runs")

        def copy(table: str, start: int, end: int, more: str = "") -> None:
            renamed = f"lower(hex(MD5(concat(run_id, toString(number))))) AS run_id{more}"
            warehouse.command(
                f"INSERT INTO {table}_rows SELECT s.* REPLACE ({renamed}) FROM numbers({start}, {end - start}) AS n, seed_{table}s AS s"
            )

        earlier = ", started_us - toInt64(number * 1e9) AS started_us"
        work: dict[str, Callable[[], object]] = {
            "fleet report": lambda: fleet_report(warehouse, None),
            "one run's lineage": lambda: [
                warehouse.query(f"SELECT * FROM {view} WHERE run_id = '{run_id}'") for view in ("events", "edges")
            ],
        }
        for events in (1_000_000, 10_000_000):
            start, copies = copies, -(-events // seed["events"])
            copy("run", start, copies, earlier)
            copy("event", start, copies)
            for name, query in work.items():
                taken = wall_s(query)
                say(
                    f"{name}, {events:,} events",
                    f"{taken * 1000:,.0f} ms",
                    taken / firsts.setdefault(name, taken),
                    "1,000,000",
                )
        copy("run", copies, 1_000_000 // seed["runs"], earlier)
        for name, wanted in (
            ("newest", RunFilter()),
            ("searched", RunFilter(q="ab")),
            ("violations", RunFilter(code="violation")),
        ):
            taken = wall_s(lambda wanted=wanted: find_runs(warehouse, Selection(None, wanted), 50))  # type: ignore[misc]
            say(f"a page of 1,000,000 runs: {name}", f"{taken * 1000:,.0f} ms")


def cohort(bench: Bench) -> None:
    """Wall time on one core, with each replay stored. The forks' time includes their one import."""
    with bench.server() as url:
        environment = bench.environment(OPENAI_BASE_URL=f"{url}/v1")
        subprocess.run(bench.command("support_agent"), env=environment, cwd=bench.folder, check=True)
    deployment, cores = open_deployment(load_settings(environment)), os.sched_getaffinity(0)
    deployment.catch_up()
    keys = list(deployment.reader.keys())
    plan = Plan(mode="logical", function="benchmarks.support_agent:support", quiet=True)

    def forked() -> None:
        assert cohort_of(replay_each(deployment, keys, lambda _: plan, jobs=1)).counts()["same"] == len(keys)

    def in_a_process_each() -> None:
        assert not any(replay_stored(deployment, deployment.reader.verify(key), plan).report.diverged for key in keys)

    os.sched_setaffinity(0, {min(cores)})
    with patch.dict(os.environ, environment):
        forked_s, each_s = wall_s(forked, 1), wall_s(in_a_process_each, 1)
    os.sched_setaffinity(0, cores)
    say(f"{len(keys)} runs, in a process each", f"{each_s:.1f} s")
    say(f"{len(keys)} runs, forked", f"{forked_s:.1f} s", each_s / forked_s, "as fast")
