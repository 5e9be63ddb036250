"""`replay`, of one run or of many."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Final

from backtrail.cli.opening import deployed, open_run, reading_of, runs_meeting, turns_of
from backtrail.cli.steering import jobs_of, steered
from backtrail.cli.terminal import marked, say, say_findings, say_json, say_table, styled
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.evidence.verification import Verification
from backtrail.queries.filters import RunFilter
from backtrail.replay.host.cohorts import Cohort, cohort_of, replay_each, turns_taken_by
from backtrail.replay.host.released import as_released
from backtrail.replay.host.runner import replay, replay_stored
from backtrail.replay.plan import Mode, Plan, Report, parse_contract
from backtrail.replay.verdicts import short_of_full
from backtrail.replay.wording import divergence_lines, first_words, not_run, report_lines, verdict_line
from backtrail.wording import counted

_MODES: dict[str, Mode] = {"agent": "logical", "policy": "policy", "verifier": "verifier", "retriever": "retriever"}

_MAX_CALLED_RUNS: Final = 100


def _plan(arguments: Namespace) -> Plan:
    named = [(mode, getattr(arguments, flag)) for flag, mode in _MODES.items() if getattr(arguments, flag)]
    if len(named) + bool(arguments.command) > 1:
        raise InputError("give only one of --agent, --policy, --verifier, --retriever and -- CMD")
    if sum(given is not None for given in (arguments.run, arguments.where, arguments.session)) != 1:
        raise InputError("give a RUN, or --session, or --where with a condition")
    mode: Mode
    mode, function = named[0] if named else ("logical" if arguments.command else "artifact", "")
    steering = (
        arguments.as_released,
        arguments.rerun,
        arguments.live,
        arguments.double,
        arguments.override,
        arguments.fork_at,
        arguments.accept,
        arguments.check_schedule,
    )
    if mode == "artifact" and any(steering):
        raise InputError("those options steer code, so name some: --agent MODULE:FUNCTION, or -- CMD")
    return steered(
        arguments,
        mode=mode,
        function=function,
        command=arguments.command,
        fork_at=arguments.fork_at,
        accept=parse_contract(arguments.accept),
        check_schedule=arguments.check_schedule,
        partial=arguments.partial,
        quiet=not arguments.run,
    )


def _style_of(report: Report) -> str:
    return (
        "red"
        if report.diverged
        else "green"
        if report.result == "same" and not short_of_full(report.reasons)
        else "yellow"
    )


def say_report(report: Report, brief: bool = False) -> None:
    say(
        styled(first_words(report), _style_of(report)), styled(f"of {report.run_id[:12]}:", "dim"), verdict_line(report)
    )
    lines = [
        (label, text)
        for label, text in report_lines(report, marked)
        if not (brief and label in ("assumed", "release", "witness"))
    ]
    say_table([], ([styled(label, "dim"), text] for label, text in lines), "  ")
    if not brief:
        say_findings([f for f in report.findings if f["severity"] != "notice" and f["detail"] not in report.missing])


def _run_meant(deployment: Deployment, reference: str, plan: Plan) -> str:
    """The runs that a program's calls start in other services begin after it, and so are later than its own."""
    if reference != "latest" or not plan.command:
        return reference
    deployment.catch_up()
    uncalled = (row for row in reading_of(deployment).runs(RunFilter(), _MAX_CALLED_RUNS) if not row["caller_run"])
    return next((f"{row['tenant']}/{row['run_id']}" for row in uncalled), reference)


def replay_command(arguments: Namespace) -> int:
    plan = _plan(arguments)
    with deployed(catch_up=bool(arguments.where)) as deployment, tempfile.TemporaryDirectory() as scratch:

        def plan_for(verified: Verification) -> Plan:
            if not arguments.as_released:
                return plan
            return as_released(deployment, verified, plan, Path(scratch), allow_builds=arguments.allow_builds)

        if arguments.run is None:
            return _replay_many(deployment, plan_for, arguments)
        verified, is_file = open_run(deployment, _run_meant(deployment, arguments.run, plan), arguments, "replay")
        own = plan_for(verified)
        report = (
            replay(verified, own, deployment.settings) if is_file else replay_stored(deployment, verified, own)
        ).report
    if arguments.json:
        say_json(report.model_dump(mode="json"))
    else:
        say_report(report)
    return report.exit_status


def _replay_many(deployment: Deployment, plan_for: Callable[[Verification], Plan], arguments: Namespace) -> int:
    keys = turns_of(deployment, arguments) if arguments.where is None else runs_meeting(deployment, arguments.where)
    deployment.journal.log_access(keys, "replay", arguments.purpose)
    if arguments.where is None:
        turns, keys = keys, turns_taken_by(deployment, keys, arguments.agent or "")
        if len(keys) < len(turns) and not arguments.json:
            say(styled(f"Left out: {counted(len(turns) - len(keys), 'run')} of other agents in this session.", "dim"))
    cohort = cohort_of(replay_each(deployment, keys, plan_for, jobs=jobs_of(arguments)))
    if arguments.json:
        say_json(cohort.describe())
        return cohort.exit_status
    for turn, report in enumerate(cohort.reports if arguments.where is None else (), 1):
        say(
            f"Turn {turn}:",
            styled(first_words(report), _style_of(report)),
            styled(f"of {report.run_id[:12]}:", "dim"),
            verdict_line(report),
        )
    _say_cohort(cohort)
    return cohort.exit_status


def _say_cohort(cohort: Cohort) -> None:
    counts = cohort.counts()
    say(
        styled(counted(counts["runs"], "run") + ":", "bold"),
        f"{counts['same']} the same, {counts['diverged']} diverged, {counts['unknown']} unknown.",
        f"Coverage {counts['coverage']:.0%} (runs that reached an outcome).",
    )
    if doubted := [report for report in cohort.reports if report.result == "same" and short_of_full(report.reasons)]:
        example = styled(f"such as {doubted[0].run_id[:12]}:", "dim")
        say(
            styled(f"{len(doubted)} the same only in part", "yellow"),
            example,
            short_of_full(doubted[0].reasons)[0].text,
        )
    if cohort.changed_tools:
        say(styled("not run:", "yellow"), not_run(cohort.changed_tools))
    for group in cohort.groups[:10]:
        say(styled(counted(len(group.run_ids), "run"), "red"), styled(f"such as {group.run_ids[0][:12]}", "dim"))
        say_table(
            [], ([styled(label, "dim"), text] for label, text in divergence_lines(group.divergence, marked)), "  "
        )
    for run_id, why in list(cohort.unknown.items())[:10]:
        say(styled("unknown", "yellow"), run_id[:12], why)
    if len(cohort.groups) > 10 or len(cohort.unknown) > 10:
        say("… and more; --json lists them all")
