"""`replay`, of one run or of many."""

import os
from argparse import Namespace
from typing import Any

import orjson

from backtrail.cli.opening import deployed, open_run, runs_meeting, turns_of
from backtrail.cli.terminal import counted, marked, say, say_findings, say_json, say_table, styled
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError
from backtrail.replay.host.cohorts import Cohort, replay_cohort
from backtrail.replay.host.runner import replay, replay_stored
from backtrail.replay.plan import Mode, Plan, Report, parse_contract
from backtrail.replay.wording import divergence_lines, report_lines, verdict_line

_MODES: dict[str, Mode] = {"agent": "logical", "policy": "policy", "verifier": "verifier", "retriever": "retriever"}


def _pairs(flag: str, items: list[str]) -> dict[str, str]:
    if malformed := [item for item in items if not all(item.partition("="))]:
        raise InputError(f"{flag} takes NAME=VALUE, not {malformed[0]!r}")
    return dict(item.split("=", 1) for item in items)


def _json_value(text: str) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        raise InputError(f"--override needs JSON, and {text[:40]!r} is not; put a string in double quotes") from None


def _plan(arguments: Namespace) -> Plan:
    named = [(mode, getattr(arguments, flag)) for flag, mode in _MODES.items() if getattr(arguments, flag)]
    if len(named) + bool(arguments.command) > 1:
        raise InputError("give only one of --agent, --policy, --verifier, --retriever and -- CMD")
    if sum(given is not None for given in (arguments.run, arguments.where, arguments.session)) != 1:
        raise InputError("give a RUN, or --session, or --where with a condition")
    mode: Mode
    mode, function = named[0] if named else ("logical" if arguments.command else "artifact", "")
    steering = (
        arguments.live,
        arguments.double,
        arguments.override,
        arguments.fork_at,
        arguments.accept,
        arguments.check_schedule,
    )
    if mode == "artifact" and any(steering):
        raise InputError("those options steer code, so name some: --agent MODULE:FUNCTION, or -- CMD")
    return Plan(
        mode=mode,
        function=function,
        command=arguments.command,
        live=arguments.live,
        doubles=_pairs("--double", arguments.double),
        overrides={name: _json_value(text) for name, text in _pairs("--override", arguments.override).items()},
        fork_at=arguments.fork_at,
        accept=parse_contract(arguments.accept),
        check_schedule=arguments.check_schedule,
        partial=arguments.partial,
        sandbox=not arguments.no_sandbox,
        allow_exec=arguments.allow_exec,
        allow_write=arguments.allow_write,
        timeout_s=arguments.timeout,
        quiet=not arguments.run,
    )


def _style_of(report: Report) -> str:
    return "red" if report.diverged else "yellow" if report.missing else "green"


def say_report(report: Report, brief: bool = False) -> None:
    say(styled(report.status, _style_of(report)), styled(f"of {report.run_id[:12]}:", "dim"), verdict_line(report))
    lines = [
        (label, text) for label, text in report_lines(report, marked) if not (brief and label in ("assumed", "release"))
    ]
    say_table([], ([styled(label, "dim"), text] for label, text in lines), "  ")
    if not brief:
        say_findings([f for f in report.findings if f["severity"] != "notice" and f["detail"] not in report.missing])


def replay_command(arguments: Namespace) -> int:
    plan = _plan(arguments)
    with deployed(catch_up=bool(arguments.where)) as deployment:
        if arguments.run is None:
            return _replay_many(deployment, plan, arguments)
        verified, is_file = open_run(deployment, arguments.run, arguments, "replay")
        report = (
            replay(verified, plan, deployment.settings).report if is_file else replay_stored(deployment, verified, plan)
        )
    if arguments.json:
        say_json(report.model_dump(mode="json"))
    else:
        say_report(report)
    return report.exit_status


def _replay_many(deployment: Deployment, plan: Plan, arguments: Namespace) -> int:
    keys = turns_of(deployment, arguments) if arguments.where is None else runs_meeting(deployment, arguments.where)
    deployment.journal.log_access(keys, "replay", arguments.purpose)
    cohort = replay_cohort(deployment, keys, plan, jobs=arguments.jobs or os.cpu_count() or 1)
    if arguments.json:
        say_json(cohort.describe())
        return cohort.exit_status
    for turn, report in enumerate(cohort.reports if arguments.where is None else (), 1):
        say(
            f"Turn {turn}:",
            styled(report.status, _style_of(report)),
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
    for group in cohort.groups[:10]:
        say(styled(counted(len(group.run_ids), "run"), "red"), styled(f"such as {group.run_ids[0][:12]}", "dim"))
        say_table(
            [], ([styled(label, "dim"), text] for label, text in divergence_lines(group.divergence, marked)), "  "
        )
    for run_id, why in list(cohort.unknown.items())[:10]:
        say(styled("unknown", "yellow"), run_id[:12], why)
    if len(cohort.groups) > 10 or len(cohort.unknown) > 10:
        say("… and more; --json lists them all")
