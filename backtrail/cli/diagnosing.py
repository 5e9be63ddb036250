"""`diagnose`."""

import shlex
from argparse import Namespace
from functools import partial
from typing import Final

from backtrail.cli.opening import deployed, open_run, reading_of
from backtrail.cli.reading import say_heading
from backtrail.cli.steering import steered
from backtrail.cli.terminal import say, say_json, say_wrapped, styled
from backtrail.cli.why import history_for
from backtrail.errors import InputError
from backtrail.evidence.steps import step_named
from backtrail.forensics.investigation.context import good_runs
from backtrail.forensics.investigation.diagnosis import Diagnosis, diagnose, with_trial
from backtrail.forensics.investigation.experiment import run_trial
from backtrail.replay.host.runner import replay, replay_stored
from backtrail.replay.plan import MODEL, Plan
from backtrail.wording import counted

_MAX_SHOWN: Final = 3


def _trial_plan(arguments: Namespace) -> Plan | None:
    given = (arguments.agent, arguments.check, MODEL in arguments.live)
    if not any((*given, arguments.live, arguments.rerun, arguments.double, arguments.override)):
        return None
    if not all(given):
        raise InputError("an experiment needs all of --agent MODULE:FUNCTION, --check MODULE:FUNCTION and --live model")
    return steered(arguments, mode="logical", function=arguments.agent, check=arguments.check, quiet=True)


def diagnose_command(arguments: Namespace) -> int:
    plan = _trial_plan(arguments)
    with deployed(catch_up=bool(arguments.good)) as deployment:
        opened = open_run(deployment, arguments.run, arguments, "replay" if plan else "read")
        history, graph = history_for(deployment, opened, arguments), opened.verified.graph
        step = None if arguments.step is None else step_named(graph, arguments.step)
        reading = reading_of(deployment, arguments)
        good = () if arguments.good is None else good_runs(reading.finder(graph.key.tenant), graph, arguments.good)
        diagnosis = diagnose(history, opened.verified.findings, step=step, value=arguments.value, good=good)
        if plan:
            run = (
                partial(replay, settings=deployment.settings) if opened.is_file else partial(replay_stored, deployment)
            )
            diagnosis = with_trial(diagnosis, run_trial(run, opened.verified, plan, arguments.budget))
    if arguments.json:
        say_json(diagnosis.describe())
    else:
        say_heading(opened.verified)
        say_diagnosis(diagnosis)
        _say_what_next(diagnosis, arguments)
    return 0


def say_diagnosis(diagnosis: Diagnosis, shown: int = _MAX_SHOWN) -> None:
    observed = [suspect for suspect in diagnosis.suspects if not suspect.tested]
    if trial := diagnosis.trial:
        found = diagnosis.place_of(diagnosis.suspects[0]) if trial.step else "inconclusive"
        say(styled("Tested:", "bold"), f"{found}.")
        unjudged = f" {counted(trial.unknown, 'fork')} could not be judged." if trial.unknown else ""
        say_wrapped(f"{trial.summary} That took {counted(trial.live_calls, 'live call')}.{unjudged}")
    if not observed:
        say("Inconclusive: the run has no step to suspect." if not trial else "")
    elif diagnosis.is_inconclusive and not trial:
        say(
            styled("Inconclusive:", "bold"),
            "the evidence does not single out a step. These are the places to look:",
        )
    else:
        say(styled("Observed, and not tested:", "bold"))
    for suspect in observed[:shown]:
        label = styled(f"{diagnosis.label_of(suspect)}:", "red" if suspect.shown else "yellow")
        say(" ", label, f"{diagnosis.place_of(suspect)}.")
        say_wrapped(suspect.reason, "    ")


def _say_what_next(diagnosis: Diagnosis, arguments: Namespace) -> None:
    if arguments.good is not None:
        peers = ", ".join(run_id[:12] for run_id in diagnosis.compared_with)
        say(styled(f"Compared with the good runs {peers}." if peers else "No good run is much like this one.", "dim"))
    first = diagnosis.suspects[0] if diagnosis.suspects else None
    if first and first.step and first.cause in ("data", "tool") and not diagnosis.is_inconclusive:
        value = f" --value {shlex.quote(arguments.value)}" if arguments.value and first.cause == "data" else ""
        start = f"{first.run_id[:12]}:{first.step}"
        if value and first.run_id != diagnosis.run_id and first.effect_step:
            start = f"{diagnosis.run_id[:12]}:{first.effect_step}"  # the earlier turn may not hold the value as typed
        say("Who else was harmed:", styled(f"backtrail impact --from {start}{value}", "cyan"))
    elif not diagnosis.trial:
        untried = ["--step and --value, to say what is wrong"] * (arguments.value is None)
        untried += ["--good SCORE, to compare with good runs"] * (arguments.good is None)
        say(styled(f"To learn more, add {'; '.join([*untried, '--agent, --check and --live model, to test'])}.", "dim"))
