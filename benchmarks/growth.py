"""Each command's CPU and memory on a store, and on one that is ten times as large in one respect."""

import json
import shlex
import subprocess
from typing import Final, NamedTuple

from benchmarks.harness import BACKTRAIL, Bench, Usage, usage_of


class Size(NamedTuple):
    runs: int = 1  # each in a session of its own
    turns: int = 1  # the runs of one more session
    steps: int = 1  # in each run, of a look-up, a model call and a refund
    kilobytes: int = 1  # of each look-up's result


SIZES: Final = {"runs": 100, "turns": 100, "steps": 100, "kilobytes": 1000}
_AGENT: Final = "--agent benchmarks.refund_agent:desk"
# In order: the first `runs` drains the spool, and the first `sql` loads ClickHouse.
_COMMANDS: Final = (
    "runs",
    "sql 'SELECT count() FROM runs'",
    "runs --limit 20",
    "search 1234.56",
    "show {last}",
    "show --session long",
    "score {last} good 0",
    "why {last}",
    "diagnose {last} --step 3 --value 1234.56",
    "impact --from {last}:1 --value 1234.56",
    "diff {first} {first}",
    "verify {last}",
    "export {last} -o run.btb",
    "export {last} --html -o run.html",
    f"replay {{last}} {_AGENT}",
    f"replay --session long {_AGENT}",
    f"gate --where true {_AGENT}",
    "release list",
    "report",
    "doctor",
    "seal {last}",
    "audit --across-runs",
    "checkpoint -o checkpoint.json",
    "retain --dry-run",
    "hold {first} --purpose dispute",
    "erase {last} --purpose asked",
    "sql 'SELECT count() FROM tool_calls'",
    "rebuild",
    "import chats.json",
)
_NOISE: Final = Usage(cpu_s=0.15, peak_mb=10)  # less than this, added to the smallest store's cost, counts as this


def _usage_at(bench: Bench, size: Size) -> dict[str, Usage]:
    (folder := bench.folder / "-".join(map(str, size))).mkdir()
    environment = bench.environment(
        BACKTRAIL_HOME=str(folder / "home"), BACKTRAIL_RETENTION='[{"after_days": 30, "tier": 0}]'
    )
    used = {"(recording)": usage_of(bench.command("refund_agent", *size), folder, environment)}
    runs: dict[str, str] = {}
    for command in _COMMANDS:
        used[command] = usage_of([*BACKTRAIL, *shlex.split(command.format(**runs))], folder, environment)
        if not runs:
            listed = json.loads(subprocess.check_output([*BACKTRAIL, "runs", "--json"], env=environment, cwd=folder))
            runs = {"last": listed[0]["run_id"], "first": listed[1]["run_id"]}
    return used


def commands(respect: str, bench: Bench) -> None:
    """A ratio is of what each store adds to the smallest one's cost, or start-up would hide the growth. Linear is 10."""
    least = _usage_at(bench, Size())
    count = SIZES[respect]
    small, large = (_usage_at(bench, Size(**{respect: times * count})) for times in (1, 10))
    print(
        f"  {f'{count:,} and {10 * count:,} {respect}':<44}{'CPU seconds':>16}{'ratio':>7}{'peak MB':>16}{'ratio':>7}"
    )
    for command in least:
        cpu, memory = (
            max(ten - base, 0) / max(one - base, noise)
            for base, one, ten, noise in zip(least[command], small[command], large[command], _NOISE, strict=True)
        )
        one, ten = small[command], large[command]
        print(
            f"    {command.removesuffix(_AGENT):<42}{one.cpu_s:>8.2f}{ten.cpu_s:>8.2f}{cpu:>7.1f}"
            f"{one.peak_mb:>8.0f}{ten.peak_mb:>8.0f}{memory:>7.1f}",
            flush=True,
        )
