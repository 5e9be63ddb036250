"""`impact`: what lies downstream of a thing, or who was harmed by the fault at one step."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from backtrail.cli.diagnosing import complaint_in, say_whose_word
from backtrail.cli.opening import deployed, open_run, reading_of, write_output
from backtrail.cli.terminal import clipped, say, say_json, say_table, say_wrapped, styled
from backtrail.cli.why import history_for
from backtrail.errors import InputError
from backtrail.forensics.causes.harm_rules import counts_of
from backtrail.forensics.investigation.complaint import diagnose_stored, fault_at, fault_of
from backtrail.forensics.investigation.harm import effects_to_undo, exposed_runs, may_need_undoing
from backtrail.reading.results import Row
from backtrail.replay.plan import Effect
from backtrail.wording import counted

_MAX_SHOWN: Final = 50
_MAX_NAMED: Final = 20

log = logging.getLogger("backtrail")


def impact_command(arguments: Namespace) -> int:
    if [arguments.thing, arguments.origin, arguments.cause].count(None) != 2:
        raise InputError("give a THING, or --from RUN:STEP, or --cause RUN")
    if arguments.cause is None and (arguments.step, arguments.good, arguments.suspect) != (None, None, None):
        raise InputError("--step, --good and --suspect go with --cause RUN")
    if arguments.thing is None:
        return _of_a_fault(arguments)
    if arguments.value is not None or arguments.csv:
        raise InputError("--value and --csv go with --from RUN:STEP or --cause RUN")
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
    say(styled("Their callers and later turns are not counted; --from RUN:STEP follows a value there.", "dim"))
    return 0


def _of_a_fault(arguments: Namespace) -> int:
    reference, _, step = (arguments.origin or "").partition(":")
    if arguments.cause is None and not (reference and step):
        raise InputError("--from takes RUN:STEP, such as latest:3; `backtrail diagnose` names the step")
    if arguments.json and arguments.csv == "-":
        raise InputError("--json and --csv cannot both be printed; give --csv a file")
    diagnosis, place = None, 0 if arguments.suspect is None else arguments.suspect - 1
    with deployed() as deployment:
        opened = open_run(deployment, reference or arguments.cause, arguments, "read")
        history = history_for(deployment, opened, arguments)
        finder = reading_of(deployment, arguments).finder(history.graph.key.tenant)
        if arguments.cause is None:
            exposure = fault_at(finder, history, step, arguments.value)
        else:
            diagnosis = diagnose_stored(finder, history, opened.verified.findings, complaint_in(arguments))
            exposure = fault_of(diagnosis, place)
        runs = exposed_runs(finder, exposure, history.graph)
    suspect = diagnosis.suspects[place] if diagnosis else None
    if exposure.is_a_guess or (suspect and not suspect.shown):
        log.warning("the cause is only a guess, so these runs are harmed only if it is right")
    if suspect or exposure.is_a_guess:
        runs = [run | {"cause_shown": bool(suspect and suspect.shown)} for run in runs]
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
    if diagnosis and suspect:
        say(f"{diagnosis.label_of(suspect)}: {diagnosis.place_of(suspect)}.")
    say_harm(exposure.title, runs)
    if diagnosis and suspect:
        say_whose_word(diagnosis, suspect)
    if exposure.may_miss:
        say(styled(exposure.may_miss, "dim"))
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
    acted = acted if counts.harmed else "None is seen to have acted on it"
    sessions = {run["session"] for run in runs if run["harmed"] and run["session"]}
    acted += f", in {counted(len(sessions), 'session')}" if sessions else ""
    has_sessions = any(run["session"] for run in runs)

    def place(run: Row) -> list[str]:
        return [run["run_id"][:12], *[clipped(run["session"], 24)] * has_sessions]

    where = ["RUN", *["SESSION"] * has_sessions]
    met = "met, or may have met," if counts.unknown else "met"
    say(f"{counted(len(runs), 'run')} {met} {title}.", styled(acted + (":" if counts.harmed else "."), "bold"))
    harmful = [
        [
            *place(run),
            effect["step"],
            clipped(str(Effect(name=effect["name"], arguments=effect["arguments"])), 60),
            effect["because"],
        ]
        for run in runs
        for effect in run["effects"]
        if effect["harmed"]
    ]
    _say_some([*where, "STEP", "SIDE EFFECT", "BECAUSE"], harmful, shown)
    if callers := sum(bool(run["harmed"]) and not any(each["harmed"] for each in run["effects"]) for run in runs):
        say(f"  and {counted(callers, 'run')} that called those.")
    if counts.unknown:
        say(styled(f"For {counted(counts.unknown, 'run')} it is not known:", "yellow"))
        unknown = [[*place(run), run["reason"], run["because"]] for run in runs if run["harmed"] is None]
        _say_some([*where, "REASON", "BECAUSE"], unknown, shown)
    if counts.cleared:
        cleared = [run for run in runs if run["harmed"] is False]
        in_doubt = {"", *(run["session"] for run in runs if run["harmed"] is None)}
        named = (run["run_id"][:12] if run["session"] in in_doubt else clipped(run["session"], 24) for run in cleared)
        names = list(dict.fromkeys(named))
        listed = ", ".join(names[:_MAX_NAMED]) + ", and more" * (len(names) > _MAX_NAMED)
        say_wrapped(
            f"Read and cleared: {counted(counts.cleared, 'run')}" + ("." if counts.harmed else f", of {listed}."), ""
        )
        if not counts.harmed:
            say(styled("Cleared means that no side effect rests on it. A wrong answer or refusal leaves none.", "dim"))
