"""`diagnose`."""

import shlex
from argparse import Namespace
from collections.abc import Collection
from functools import partial
from itertools import takewhile
from typing import Final

from backtrail.cli.opening import Opened, deployed, open_run, reading_of
from backtrail.cli.reading import say_heading
from backtrail.cli.steering import steered
from backtrail.cli.terminal import say, say_json, say_wrapped, styled
from backtrail.cli.why import history_for
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.forensics.causes.exposure import names_a_fault
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.suspects import Link, Suspect
from backtrail.forensics.investigation.complaint import Complaint, diagnose_stored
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


def complaint_in(arguments: Namespace) -> Complaint:
    return Complaint(arguments.step, arguments.value, arguments.good)


def diagnosis_for(deployment: Deployment, opened: Opened, history: History, arguments: Namespace) -> Diagnosis:
    """An exported run is read alone, unless good runs are asked for."""
    complaint, findings = complaint_in(arguments), opened.verified.findings
    if opened.is_file and complaint.good is None:
        return diagnose(history, findings, step=complaint.step_in(history), value=complaint.value)
    return diagnose_stored(
        reading_of(deployment, arguments).finder(history.graph.key.tenant), history, findings, complaint
    )


def diagnose_command(arguments: Namespace) -> int:
    plan = _trial_plan(arguments)
    with deployed(catch_up=bool(arguments.good)) as deployment:
        opened = open_run(deployment, arguments.run, arguments, "replay" if plan else "read")
        history = history_for(deployment, opened, arguments)
        diagnosis = diagnosis_for(deployment, opened, history, arguments)
        if plan:
            run = (
                partial(replay, settings=deployment.settings) if opened.is_file else partial(replay_stored, deployment)
            )
            diagnosis = with_trial(diagnosis, history, run_trial(run, opened.verified, plan, arguments.budget))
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
    already_said: set[Link] = set()
    for suspect in observed[:shown]:
        label = styled(f"{diagnosis.label_of(suspect)}:", "red" if suspect.shown else "yellow")
        say(" ", label, f"{diagnosis.place_of(suspect)}.")
        _say_chain(suspect, already_said)
        already_said.update(suspect.chain)


def _say_chain(suspect: Suspect, already_said: Collection[Link]) -> None:
    """Links that an earlier suspect had too are not repeated."""
    known = len(list(takewhile(already_said.__contains__, suspect.links)))
    if known:
        say(styled(f"    {f'1 to {known}' if known > 1 else 1}. As above.", "dim"))
    for number, link in enumerate(suspect.chain[known:], known + 1):
        say_wrapped(f"{number}. {link.says}" if suspect.links else link.says, "    ")


def say_whose_word(diagnosis: Diagnosis, suspect: Suspect) -> None:
    if suspect.shown and suspect.source and diagnosis.takes_your_word:
        say(styled("This is where the value came from. That it is wrong is your word; --good SCORE checks it.", "dim"))


def _say_what_next(diagnosis: Diagnosis, arguments: Namespace) -> None:
    if arguments.good is not None:
        peers = ", ".join(run_id[:12] for run_id in diagnosis.compared_with)
        say(
            styled(f"The most similar good runs are {peers}." if peers else "No good run is much like this one.", "dim")
        )
    first = diagnosis.suspects[0] if diagnosis.suspects else None
    if first:
        say_whose_word(diagnosis, first)
    if first and names_a_fault(first) and not first.tested:
        command = ["backtrail", "impact", "--cause", diagnosis.run_id[:12], *complaint_in(arguments).as_options]
        say(
            "Who else was harmed:" if first.shown else "Who else met the first guess:",
            styled(shlex.join(command), "cyan"),
        )
    if diagnosis.is_inconclusive and not diagnosis.trial:
        untried = ["--step and --value, to say what is wrong"] * (arguments.value is None)
        untried += ["--good SCORE, to compare with good runs"] * (arguments.good is None)
        say(styled(f"To learn more, add {'; '.join([*untried, '--agent, --check and --live model, to test'])}.", "dim"))
