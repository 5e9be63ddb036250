"""`impact`: what lies downstream of a thing, or who was harmed by the fault at one step."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from backtrail.cli.opening import deployed, open_run, reading_of, write_output
from backtrail.cli.terminal import clipped, say, say_json, say_table, styled
from backtrail.cli.why import history_for
from backtrail.errors import InputError
from backtrail.evidence.steps import step_named
from backtrail.forensics.causes.exposure import exposure_at
from backtrail.forensics.causes.harm_rules import counts_of
from backtrail.forensics.investigation.harm import effects_to_undo, exposed_runs, may_need_undoing
from backtrail.reading.results import Row
from backtrail.replay.plan import Effect
from backtrail.wording import counted

_MAX_SHOWN: Final = 50

log = logging.getLogger("backtrail")


def impact_command(arguments: Namespace) -> int:
    if (arguments.thing is None) == (arguments.origin is None):
        raise InputError("give a THING, or --from RUN:STEP")
    if arguments.origin is not None:
        return _from_a_step(arguments)
    if arguments.value is not None or arguments.csv:
        raise InputError("--value and --csv go with --from RUN:STEP")
    with deployed() as deployment:
        runs = reading_of(deployment).downstream_of(arguments.thing)
    if arguments.json:
        say_json(runs)
        return 0
    say(
        styled(
            f"{counted(len(runs), 'run')} and {counted(sum(len(r['effects']) for r in runs), 'side effect')} are downstream.",
            "bold",
        )
    )
    effects = [", ".join(f"{e['name']} ({e['state']})" for e in run["effects"]) for run in runs]
    say_table(
        ["RUN", "HOPS", "THROUGH", "SIDE EFFECTS"],
        ([r["run_id"][:12], r["hops"], r["through"], e] for r, e in zip(runs, effects, strict=True)),
    )
    return 0


def _from_a_step(arguments: Namespace) -> int:
    reference, _, step = arguments.origin.partition(":")
    if not (reference and step):
        raise InputError("--from takes RUN:STEP, such as latest:3; `backtrail diagnose` names the step")
    if arguments.json and arguments.csv == "-":
        raise InputError("--json and --csv cannot both be printed; give --csv a file")
    with deployed() as deployment:
        opened = open_run(deployment, reference, arguments, "read")
        history = history_for(deployment, opened, arguments)
        exposure = exposure_at(history, step_named(history.graph, step), arguments.value)
        runs = exposed_runs(reading_of(deployment, arguments).finder(history.graph.key.tenant), exposure, history.graph)
    if arguments.csv and (unknown := counts_of(run["harmed"] for run in runs).unknown):
        log.warning("the CSV may be short: for %s, harm is not known; --json says why", counted(unknown, "run"))
    if arguments.csv == "-":
        print(effects_to_undo(runs), end="")
        return 0
    if arguments.csv:
        write_output(Path(arguments.csv), effects_to_undo(runs).encode("utf-8", "replace"))
    if arguments.json:
        say_json(runs)
        return 0
    say_harm(exposure.title, runs)
    if any(may_need_undoing(effect) for run in runs for effect in run["effects"]):
        say(styled(f"Wrote {arguments.csv}." if arguments.csv else "--csv lists the side effects to undo.", "dim"))
        say(styled("These match by value, which may be right for some; a gate on the fix shows which change.", "dim"))
    return 0


def _say_some(header: Sequence[str], rows: Sequence[Sequence[object]], shown: int) -> None:
    say_table(header, rows[:shown], "  ")
    if rows[shown:]:
        say(f"  … and {len(rows) - shown:,} more; --json lists them all")


def say_harm(title: str, runs: Sequence[Row], shown: int = _MAX_SHOWN) -> None:
    counts = counts_of(run["harmed"] for run in runs)
    acted = f"{counts.harmed:,} acted on it" if not counts.unknown else f"At least {counts.harmed:,} acted on it"
    met = "met, or may have met," if counts.unknown else "met"
    say(f"{counted(len(runs), 'run')} {met} {title}.", styled(acted + (":" if counts.harmed else "."), "bold"))
    harmful = [
        [
            run["run_id"][:12],
            effect["step"],
            clipped(str(Effect(name=effect["name"], arguments=effect["arguments"])), 60),
            effect["because"],
        ]
        for run in runs
        for effect in run["effects"]
        if effect["harmed"]
    ]
    _say_some(["RUN", "STEP", "SIDE EFFECT", "BECAUSE"], harmful, shown)
    if counts.unknown:
        say(styled(f"For {counted(counts.unknown, 'run')} it is not known:", "yellow"))
        unknown = [[run["run_id"][:12], run["reason"], run["because"]] for run in runs if run["harmed"] is None]
        _say_some(["RUN", "REASON", "BECAUSE"], unknown, shown)
        say(f"Read and cleared: {counted(counts.cleared, 'run')}.")
