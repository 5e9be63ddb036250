"""What recording costs the agent."""

import shutil
import sys
from statistics import median

from benchmarks.harness import Bench, say, size_of, usage_of
from benchmarks.subjects import READS
from infra.fleet import TestFleet
from infra.native import free_port


def beside_other_recorders(bench: Bench) -> None:
    """In one process, each conversation is played by every subject in turn."""

    def play(url: str) -> dict[str, float]:
        for name in ("vcrpy", "reeltime"):
            shutil.rmtree(bench.folder / name, ignore_errors=True)  # or a peer would first load its last round
        return dict(bench.subject("play", url, "bare", *names))

    names = ("vcrpy", "reeltime", "backtrail", "with-tools")
    with bench.server() as url:
        rounds = [play(url) for _ in range(bench.rounds)]
    say("the bare client, CPU a model call", f"{median(each['bare'] for each in rounds) * 1e6:,.0f} µs")
    for name in names:
        added = [each[name] - each["bare"] for each in rounds]
        ratios = [cost / (each["vcrpy"] - each["bare"]) for cost, each in zip(added, rounds, strict=True)]
        title = "backtrail, recording the tools too" if name == "with-tools" else name
        say(f"added by {title}", f"{median(added) * 1e6:,.0f} µs", median(ratios), "vcrpy")
    for name in ("vcrpy", "reeltime"):
        say(f"stored by {name}", f"{size_of(bench.folder / name) / 1e6:.1f} MB")


def beside_spans(bench: Bench) -> None:
    with bench.server() as url, TestFleet(bench.stack(), bench.folder) as fleet:
        for size in (2000, 40_000):
            names = ("bare", "span", "backtrail", "langfuse")
            rounds = [
                {name: bench.subject("trace", name, size, url, **fleet.environment)[0] for name in names}
                for _ in range(3)
            ]
            added = {name: median(each[name] - each["bare"] for each in rounds) for name in names[1:]}
            for name, cost in added.items():
                say(
                    f"{size // 1000} KB: CPU added a call by {name}",
                    f"{cost * 1e6:,.0f} µs",
                    cost / added["span"],
                    "the span",
                )


def while_kafka_is_down(bench: Bench) -> None:
    with TestFleet(bench.stack(), bench.folder, FLUSH_S="0") as fleet:
        down = {"BACKTRAIL_KAFKA": f"127.0.0.1:{free_port()}", "BACKTRAIL_HOME": str(bench.folder / "down")}
        rounds = [
            [bench.subject("trace", "offline", 2000, "", **fleet.environment | more)[1] for more in ({}, down)]
            for _ in range(3)
        ]
    up_s, down_s = map(median, zip(*rounds, strict=True))
    say("wall time a call, Kafka up", f"{up_s * 1e6:,.0f} µs")
    say("wall time a call, Kafka down", f"{down_s * 1e6:,.0f} µs", down_s / up_s, "Kafka up")


def startup(bench: Bench) -> None:
    (bench.folder / "empty.py").touch()
    commands = {
        "import openai": ("-c", "import openai"),
        "import backtrail": ("-c", "import backtrail"),
        "from backtrail import agent, tool": ("-c", "from backtrail import agent, tool"),
        "the same, and defining an agent": ("-c", "from backtrail import agent, tool; agent(print)"),
        "backtrail --help": ("-m", "backtrail", "--help"),
        "backtrail record, of an empty program": ("-m", "backtrail", "record", "--", sys.executable, "empty.py"),
    }
    rounds = [
        {
            name: usage_of([sys.executable, *words], bench.folder, bench.environment())
            for name, words in commands.items()
        }
        for _ in range(3 * bench.rounds)
    ]
    medians = {name: median(each[name].cpu_s for each in rounds) for name in commands}
    for name, cost in medians.items():
        say(name, f"{cost * 1000:,.0f} ms", cost / medians["import openai"], "import openai")


def sqlite_reads(bench: Bench) -> None:
    def one_round(number: int) -> tuple[float, float, float]:
        home = bench.folder / f"home-{number}"
        recorded_s = bench.subject("read_rows", "recorded", BACKTRAIL_HOME=str(home))
        return bench.subject("read_rows", "bare"), recorded_s, size_of(home / "spool") / READS

    bare_s, recorded_s, size = map(median, zip(*map(one_round, range(2 * bench.rounds - 1)), strict=True))
    say("CPU a bare read of one row, by its key", f"{bare_s * 1e6:.1f} µs")
    say("the same, recorded", f"{recorded_s * 1e6:.1f} µs", recorded_s / bare_s, "bare")
    say("spooled for each read", f"{size:.0f} bytes")
