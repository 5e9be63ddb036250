import argparse
import os
import platform
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from benchmarks import (
    comparing,
    console,
    diagnosis,
    gating,
    growth,
    patterns,
    pipeline,
    reading,
    recording,
    searching,
    sessions,
    sidecar,
    watching,
)
from benchmarks.harness import LAST_RELEASE, Bench
from infra.stack import temporary_stack

BENCHMARKS = {
    "recorder": recording.beside_other_recorders,
    "shipping": recording.beside_spans,
    "outage": recording.while_kafka_is_down,
    "startup": recording.startup,
    "sqlite": recording.sqlite_reads,
    "node": sidecar.cost_to_a_service,
    "bytes": pipeline.bytes_stored_and_sent,
    "processor": comparing.worker,
    "pace": pipeline.real_pace,
    "intake": comparing.intake,
    "agent": comparing.agent,
    "requests": pipeline.store_requests,
    "two-workers": pipeline.two_workers,
    "commands": comparing.commands,
    **{f"growth-{respect}": partial(growth.commands, respect) for respect in growth.SIZES},
    "patterns": patterns.growth,
    "console": console.long_run_pages,
    "alerts": pipeline.alert_latency,
    "fetch": reading.fetch_and_replay,
    "replay": reading.replay_overhead,
    "long-run": reading.long_run,
    "queries": reading.queries,
    "search": searching.search,
    "diagnosis": diagnosis.accuracy,
    "drift": watching.accuracy,
    "drift-speed": watching.on_a_million_runs,
    "watch": watching.scoring,
    "gate": gating.error_rates,
    "cohort": reading.cohort,
    "session": sessions.long_session,
    "soak": pipeline.soak,
}
QUICK = ("agent", "commands", "intake", "processor")  # those that compare with a commit

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all")
parser.add_argument(
    "--trajectories", type=Path, help="a JSON list of runs with `traj` or `messages`; default: generated"
)
parser.add_argument("--soak-minutes", type=float, default=20)
parser.add_argument("--against", default=LAST_RELEASE, metavar="COMMIT", help="to compare with; default: 2.0.0")
parser.add_argument("--quick", action="store_true", help=f"one round of {', '.join(QUICK)}, in five minutes")
options = parser.parse_args()
if unknown := set(options.names) - BENCHMARKS.keys():
    parser.error(f"no benchmark is named {unknown.pop()}")
print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}")
print(f"trajectories: {options.trajectories.name if options.trajectories else 'generated'}")
with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
    stack = cache(lambda: cleanup.enter_context(temporary_stack(Path(folder, "services"))))
    trajectories = options.trajectories and options.trajectories.absolute()
    for name in options.names or (QUICK if options.quick else BENCHMARKS):
        print(f"\n{name}", flush=True)
        (own := Path(folder, name)).mkdir()
        BENCHMARKS[name](
            Bench(own, trajectories, stack, options.soak_minutes, options.against, 1 if options.quick else 3)
        )
