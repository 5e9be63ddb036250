import argparse
import os
import platform
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks import console, diagnosis, last_release, pipeline, reading, recording, searching, sessions
from benchmarks.harness import Bench
from infra.stack import temporary_stack

BENCHMARKS = {
    "recorder": recording.beside_other_recorders,
    "shipping": recording.beside_spans,
    "outage": recording.while_kafka_is_down,
    "startup": recording.startup,
    "bytes": pipeline.bytes_stored_and_sent,
    "processor": last_release.worker,
    "requests": pipeline.store_requests,
    "two-workers": pipeline.two_workers,
    "commands": last_release.commands,
    "console": console.long_run_pages,
    "alerts": pipeline.alert_latency,
    "fetch": reading.fetch_and_replay,
    "replay": reading.replay_overhead,
    "long-run": reading.long_run,
    "queries": reading.queries,
    "search": searching.search,
    "diagnosis": diagnosis.accuracy,
    "cohort": reading.cohort,
    "session": sessions.long_session,
    "soak": pipeline.soak,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all")
parser.add_argument(
    "--trajectories", type=Path, help="a JSON list of runs with `traj` or `messages`; default: generated"
)
parser.add_argument("--soak-minutes", type=float, default=20)
options = parser.parse_args()
if unknown := set(options.names) - BENCHMARKS.keys():
    parser.error(f"no benchmark is named {unknown.pop()}")
print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}")
print(f"trajectories: {options.trajectories.name if options.trajectories else 'generated'}")
with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
    stack = cache(lambda: cleanup.enter_context(temporary_stack(Path(folder, "services"))))
    for name in options.names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        (own := Path(folder, name)).mkdir()
        BENCHMARKS[name](
            Bench(own, options.trajectories and options.trajectories.absolute(), stack, options.soak_minutes)
        )
