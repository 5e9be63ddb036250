"""`replay`, of one run or of many."""

import os
from argparse import Namespace
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson

from backtrail.cli.opening import deployed, open_run
from backtrail.cli.terminal import counted, marked, say, say_findings, say_json, say_table, styled
from backtrail.deployment.base import Deployment
from backtrail.deployment.progress import progress
from backtrail.errors import EvidenceMissingError, InputError, LoadError
from backtrail.replay.plan import INCOMPLETE, Mode, Plan, Report, parse_contract
from backtrail.replay.runner import replay, store
from backtrail.replay.wording import divergence_lines, report_lines, verdict_line
from backtrail.schemas.keys import RunKey
from backtrail.stream_processors.verification import Verification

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
    if bool(arguments.run) == bool(arguments.where):
        raise InputError("give a RUN, or --where with a condition")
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
        quiet=bool(arguments.where),
    )


def replay_stored(deployment: Deployment, verified: Verification, plan: Plan) -> Report:
    experiment = replay(verified, plan, deployment.settings)
    return experiment.report if verified.evidence.erased else store(deployment, experiment)


def say_report(report: Report, brief: bool = False) -> None:
    style = "red" if report.diverged else "yellow" if report.missing else "green"
    say(styled(report.status, style), styled(f"of {report.run_id[:12]}:", "dim"), verdict_line(report))
    lines = [
        (label, text) for label, text in report_lines(report, marked) if not (brief and label in ("assumed", "release"))
    ]
    say_table([], ([styled(label, "dim"), text] for label, text in lines), "  ")
    if not brief:
        say_findings([f for f in report.findings if f["severity"] != "notice" and f["detail"] not in report.missing])


def replay_command(arguments: Namespace) -> int:
    plan = _plan(arguments)
    with deployed(catch_up=bool(arguments.where)) as deployment:
        if arguments.where:
            return _replay_fleet(deployment, plan, arguments)
        verified, is_file = open_run(deployment, arguments.run, arguments, "replay")
        report = (
            replay(verified, plan, deployment.settings).report if is_file else replay_stored(deployment, verified, plan)
        )
    if arguments.json:
        say_json(report.model_dump(mode="json"))
    else:
        say_report(report)
    return report.exit_status


def _replay_fleet(deployment: Deployment, plan: Plan, arguments: Namespace) -> int:
    with deployment.warehouse() as warehouse:
        sql = f"SELECT tenant, run_id FROM runs WHERE NOT erased AND (\n{arguments.where}\n) ORDER BY started"
        keys = [RunKey(row["tenant"], row["run_id"]) for row in warehouse.users_query(sql, deployment.settings.tenant)]
    if not keys:
        raise InputError("no run meets that condition")
    deployment.log_access(keys, "replay", arguments.purpose)
    results = _replay_all(deployment, plan, keys, arguments.jobs or os.cpu_count() or 1)
    groups: dict[tuple[str, ...], list[Report]] = defaultdict(list)
    for report in (r for r in results.values() if isinstance(r, Report)):
        if found := report.divergence:
            changed = (
                "" if found.kind != "changed" else " ".join(text for change, text in found.words if change != "same")
            )
            groups[found.kind, found.call, found.call_site, changed].append(report)
    ranked = sorted(groups.values(), key=len, reverse=True)
    unknown = {
        key.run_id: result if isinstance(result, str) else (result.missing or ["the evidence was altered"])[0]
        for key, result in results.items()
        if isinstance(result, str) or (result.status == INCOMPLETE and not result.diverged)
    }
    reports = [result for result in results.values() if isinstance(result, Report)]
    diverged = sum(map(len, ranked))
    summary = {
        "runs": len(keys), "same": len(keys) - diverged - len(unknown), "diverged": diverged, "unknown": len(unknown),
        "outcome_unknown": sum(report.calls_unknown for report in reports),
        "coverage": sum(bool(r.ending) and r.run_id not in unknown for r in reports) / len(keys),
    }  # fmt: skip
    if arguments.json:
        listed = [
            {"divergence": g[0].divergence and g[0].divergence.model_dump(), "runs": [r.run_id for r in g]}
            for g in ranked
        ]
        each = [
            r.model_dump(mode="json", include={"run_id", "replay_id", "status", "diverged", "outcome", "exit_status"})
            for r in reports
        ]
        say_json({**summary, "groups": listed, "unknown_runs": unknown, "replays": each})
    else:
        _say_fleet(summary, ranked, unknown)
    return 1 if any(report.exit_status == 1 for report in reports) else 3 if unknown else 0


def _replay_all(deployment: Deployment, plan: Plan, keys: list[RunKey], jobs: int) -> dict[RunKey, Report | str]:
    """Evidence is fetched here, a few runs ahead, and each replay has its own process."""
    results: dict[RunKey, Report | str] = {}
    running: dict[RunKey, Any] = {}

    def collect(keep: int) -> None:
        while len(running) > keep:
            key = next(iter(running))
            try:
                results[key] = running.pop(key).result()
            except InputError as error:
                if isinstance(error, LoadError):  # the same for every run
                    raise
                results[key] = str(error)
            advance(1)

    with progress("replaying", "runs", len(keys)) as advance, ThreadPoolExecutor(jobs) as pool:
        for key in keys:
            try:
                running[key] = pool.submit(replay_stored, deployment, deployment.verify(key), plan)
            except EvidenceMissingError as error:
                results[key] = str(error)
            collect(keep=2 * jobs)
        collect(keep=0)
    return results


def _say_fleet(summary: dict[str, Any], ranked: list[list[Report]], unknown: dict[str, str]) -> None:
    say(
        styled(counted(summary["runs"], "run") + ":", "bold"),
        f"{summary['same']} the same, {summary['diverged']} diverged, {summary['unknown']} unknown.",
        f"Coverage {summary['coverage']:.0%} (runs that reached an outcome).",
    )
    for group in ranked[:10]:
        say(styled(counted(len(group), "run"), "red"), styled(f"such as {group[0].run_id[:12]}", "dim"))
        if group[0].divergence:
            say_table(
                [],
                ([styled(label, "dim"), text] for label, text in divergence_lines(group[0].divergence, marked)),
                "  ",
            )
    for run_id, why in list(unknown.items())[:10]:
        say(styled("unknown", "yellow"), run_id[:12], why)
    if ranked[10:] or len(unknown) > 10:
        say("… and more; --json lists them all")
