"""`gate`."""

import logging
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from backtrail.cli.gate_reports import say_gate
from backtrail.cli.opening import check_output, deployed, reading_of, runs_meeting, write_output
from backtrail.cli.steering import jobs_of, steered
from backtrail.cli.terminal import say, say_json, styled
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, MissingExtraError
from backtrail.forensics.gating.gate import Gate, Terms, run_gate
from backtrail.forensics.gating.records import keep_gate
from backtrail.forensics.gating.reports import as_evidence, as_junit, as_markdown
from backtrail.replay.plan import MODEL, Plan
from backtrail.schemas.keys import StreamKey
from backtrail.wording import counted

if TYPE_CHECKING:
    from backtrail.forensics.gating.rehearsing.scripts import Scripts

log = logging.getLogger("backtrail")
# Any of these makes the gate rehearse. Without them it replays each run strictly, by itself.
_FOR_REHEARSALS: Final = (
    "sessions",
    "ignore",
    "borrow",
    "samples",
    "control",
    "same_prompt",
    "evaluator",
    "model",
    "max_cost",
    "rate",
)
_ALWAYS_SIGNED: Final = (
    "where",
    "expect",
    "expect_error",
    "min_coverage",
    "ignore_outcome",
    "rerun",
    "live",
    "double",
    "trust_tools",
    "trust_timing",
    "trust_library",
)
_JOBS_WITH_A_LIVE_MODEL: Final = 8  # they mostly wait


def _runs_expected(
    deployment: Deployment, given: str, gated: Sequence[StreamKey], *, has_a_store: bool
) -> list[StreamKey]:
    """`given` is a condition, or ids as other commands print them."""
    words = given.lower().replace(",", " ").split()
    are_ids = bool(words) and all(re.fullmatch("[0-9a-f]{8,}", word) for word in words)
    if has_a_store:
        keys = list(map(reading_of(deployment).resolve, words)) if are_ids else reading_of(deployment).runs_where(given)
    elif are_ids or words == ["true"]:
        keys = [key for key in gated if not are_ids or key.run_id.startswith(tuple(words))]
    else:
        raise InputError("with --set there is no SQL, so --expect takes runs' ids, or `true`")
    if set(keys).isdisjoint(gated):
        advice = (
            "if they called these, pick those by `caller_run` or `session`"
            if are_ids
            else "to name runs, give their ids alone"
        )
        log.warning("--expect %r covers none of these runs; %s", given, advice)
    return keys


def _terms(deployment: Deployment, arguments: Namespace, keys: Sequence[StreamKey]) -> Terms:
    expected = (_runs_expected(deployment, each, keys, has_a_store=not arguments.set) for each in arguments.expect)
    return Terms(
        expected={key for each in expected for key in each},
        min_coverage=arguments.min_coverage,
        ignores_outcome=arguments.ignore_outcome,
        expected_errors=arguments.expect_error,
        trusts_tools=arguments.trust_tools,
        trusts_timing=arguments.trust_timing,
        trusted_libraries=arguments.trust_library,
    )


def _scripts(deployment: Deployment, arguments: Namespace) -> "Scripts":
    from backtrail.forensics.gating.rehearsing.scripts import as_a_set, scripts_in_a_set, stored_scripts

    if arguments.set:
        return scripts_in_a_set(arguments.set, deployment)
    keys = runs_meeting(deployment, arguments.where)
    scripts = stored_scripts(deployment, keys, whole_sessions=arguments.sessions, purpose=arguments.purpose)
    if arguments.keep:
        deployment.journal.log_access([key for each in scripts.each for key in each.keys], "export", arguments.purpose)
        write_output(arguments.keep, as_a_set(scripts))
    return scripts


def _rehearsed(deployment: Deployment, arguments: Namespace, plan: Plan) -> Gate:
    try:
        from backtrail.forensics.gating.rehearsing.running import Asked, run_rehearsals
        from backtrail.forensics.gating.rehearsing.sides import functions_in
    except ImportError:
        raise MissingExtraError("local", "a gate with these options") from None
    is_live = MODEL in plan.live or arguments.model
    asked = Asked(
        functions=functions_in("--agent", arguments.agent),
        controls=functions_in("--control", arguments.control),
        may_share_a_prompt=arguments.same_prompt,
        models=functions_in("--model", arguments.model),
        evaluators=arguments.evaluator,
        ignore=list(dict.fromkeys([*deployment.settings.ignore, *arguments.ignore])),
        borrow=arguments.borrow,
        samples=arguments.samples or 1,
        per_minute=arguments.rate,
        max_cost=arguments.max_cost,
        jobs=arguments.jobs or max(jobs_of(arguments), _JOBS_WITH_A_LIVE_MODEL if is_live else 1),
        purpose=arguments.purpose,
        has_a_store=not arguments.set,
    )
    scripts = _scripts(deployment, arguments)
    terms = _terms(deployment, arguments, [key for each in scripts.each for key in each.keys])
    return run_rehearsals(deployment, scripts, plan, terms, asked)


def _gate(deployment: Deployment, arguments: Namespace) -> Gate:
    plan = steered(arguments, mode="logical", command=arguments.command, quiet=True)
    names_agents = any("=" in each for each in arguments.agent)
    is_asked_to = any(getattr(arguments, name) not in (None, False, []) for name in _FOR_REHEARSALS)
    if is_asked_to or names_agents or arguments.set or arguments.keep or deployment.settings.ignore:
        return _rehearsed(deployment, arguments, plan)
    keys = runs_meeting(deployment, arguments.where)
    terms = _terms(deployment, arguments, keys)
    deployment.journal.log_access(keys, "replay", arguments.purpose)
    plan = plan.model_copy(update={"function": arguments.agent[-1] if arguments.agent else ""})
    return run_gate(deployment, keys, plan, terms, jobs=jobs_of(arguments))


def _only_keep(arguments: Namespace) -> int:
    with deployed() as deployment:
        scripts = _scripts(deployment, arguments)
    runs = sum(len(each.turns) for each in scripts.each)
    if arguments.json:
        say_json({"file": str(arguments.keep), "runs": runs})
    else:
        sessions = f" in {counted(len(scripts.each), 'session')}" if arguments.sessions else ""
        say(f"Wrote {arguments.keep}, with {counted(runs, 'run')}{sessions}. It holds their payloads.")
    return 0


def gate_command(arguments: Namespace) -> int:
    if (arguments.where is None) == (arguments.set is None) or (arguments.set and arguments.keep):
        raise InputError("pick the runs: --where SQL, or --set FILE")
    for path in filter(None, (arguments.markdown, arguments.junit, arguments.output, arguments.keep)):
        check_output(path)
    if arguments.keep and not (arguments.agent or arguments.command):
        return _only_keep(arguments)
    if bool(arguments.agent) == bool(arguments.command):
        raise InputError("name the candidate: --agent MODULE:FUNCTION, or -- CMD")
    with deployed(catch_up=not arguments.set) as deployment:
        signer = deployment.keyring.signer if arguments.output else None
        gate = _gate(deployment, arguments)
        records = [] if arguments.set else keep_gate(deployment, gate, arguments.where)
    if arguments.json:
        say_json(gate.describe())
    else:
        say_gate(gate)
        for key in records if deployment.settings.console_url else ():
            say(styled(f"In the console: {str(deployment.settings.console_url).rstrip('/')}/gates/{key}", "dim"))
    if arguments.markdown:
        write_output(arguments.markdown, as_markdown(gate).encode())
    if arguments.junit:
        write_output(arguments.junit, as_junit(gate))
    if signer and (gate.releases or not gate.exit_status):
        given = {name: getattr(arguments, name) for name in (*_ALWAYS_SIGNED, *(_FOR_REHEARSALS if gate.study else ()))}
        write_output(arguments.output, as_evidence(gate, given, signer))
        if not (arguments.json or gate.exit_status):
            promote = f"backtrail release promote {gate.releases[0][:12]} --evidence gate={arguments.output}"
            say("To promote it:", styled(f"{promote} --to STAGE --reason TEXT", "cyan"))
    return gate.exit_status
