"""`audit`, `checkpoint`, `retain`, `hold` and `erase`."""

import logging
import time
from argparse import Namespace
from collections.abc import Sequence

from backtrail.cli.opening import deployed, reading_of
from backtrail.cli.terminal import SEVERITY_STYLES, say, say_json, say_table, styled
from backtrail.common.files import write_private
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, ServiceError
from backtrail.governance import retention
from backtrail.governance.audit import audit
from backtrail.governance.checkpoints import make_checkpoint, read_checkpoints
from backtrail.producers.redaction.fingerprints import has_fingerprint_key
from backtrail.schemas.findings import exit_status
from backtrail.wording import counted

_MAX_LINES = 50

log = logging.getLogger("backtrail")


def audit_command(arguments: Namespace) -> int:
    while arguments.every:
        try:
            _audit_once(arguments)
        except ServiceError as error:
            log.warning("%s", error)
        print(end="", flush=True)
        time.sleep(arguments.every)
    return _audit_once(arguments)


def _audit_once(arguments: Namespace) -> int:
    with deployed() as deployment:
        checkpoint = (
            read_checkpoints(arguments.checkpoint, deployment.keyring.trust()) if arguments.checkpoint else None
        )
        audited = audit(deployment, store=not arguments.across_runs, checkpoint=checkpoint)
    rows = [
        {"tenant": key.tenant, "run_id": key.run_id, **f.describe(key)}
        for key, found in audited.findings.items()
        for f in found
    ]
    if arguments.json:
        say_json(
            {"checked": audited.checked, "swept": audited.swept, "across_runs": not audited.skipped, "findings": rows}
        )
    else:
        lines = (
            [r["run_id"][:12], styled(r["code"], SEVERITY_STYLES[r["severity"]]), r["detail"]]
            for r in rows[:_MAX_LINES]
        )
        say_table(["RUN", "FINDING", "DETAIL"], lines)
        checked = "Looked across runs" if arguments.across_runs else f"Checked {counted(audited.checked, 'run')}"
        say(
            f"{checked}: {counted(len(rows), 'finding')}."
            + (f" Swept {counted(audited.swept, 'run')}." if audited.swept else "")
        )
        if audited.skipped:
            say(styled(f"Nothing was checked across runs: {audited.skipped}", "yellow"))
    return exit_status(finding for found in audited.findings.values() for finding in found)


def checkpoint(arguments: Namespace) -> int:
    with deployed() as deployment:
        after = read_checkpoints([arguments.after], deployment.keyring.trust()) if arguments.after else None
        data, made = make_checkpoint(deployment, after)
    write_private(arguments.output, data)
    if arguments.json:
        say_json({"file": str(arguments.output), "size": made.predicate.size, "root": made.root.hex()})
    else:
        say(
            f"Wrote {arguments.output}: {counted(made.predicate.size, 'manifest')} under root {made.root.hex()[:16]}. Keep it elsewhere."
        )
    return 0


def _apply(
    deployment: Deployment, changes: Sequence[retention.Change], purpose: str, arguments: Namespace, done: str
) -> int:
    """Return how many runs a legal hold kept."""
    dry_run = getattr(arguments, "dry_run", False)
    if not dry_run:
        changes = retention.apply(deployment, changes, purpose)
    runs = [change for change in changes if not change.key.is_record]
    _say_changes(runs, dry_run, arguments, done)
    return 0 if dry_run else sum(change.held for change in runs)


def _say_changes(runs: Sequence[retention.Change], dry_run: bool, arguments: Namespace, done: str) -> None:
    if arguments.json:
        say_json(
            [
                {
                    **c.key._asdict(),
                    "action": c.action,
                    "tier": c.tier,
                    "held": c.held,
                    "applied": not (dry_run or c.held),
                }
                for c in runs
            ]
        )
        return
    for change in runs[:_MAX_LINES]:
        tier = f" to tier {change.tier}" if change.action == "lower" else ""
        say(
            change.key.run_id[:12],
            styled("kept: it is on legal hold", "yellow") if change.held else f"{'would be ' * dry_run}{done}{tier}",
        )
    say(f"{counted(sum(not change.held for change in runs), 'run')} {'would be ' * dry_run}{done}.")


def retain(arguments: Namespace) -> int:
    with deployed() as deployment:
        _apply(deployment, list(retention.due_for_lowering(deployment)), "the retention policy", arguments, "lowered")
    return 0


def hold(arguments: Namespace) -> int:
    with deployed() as deployment:
        change = retention.Change(reading_of(deployment).resolve(arguments.run), "unhold" if arguments.lift else "hold")
        _apply(
            deployment,
            [change],
            arguments.purpose,
            arguments,
            "released from hold" if arguments.lift else "put on hold",
        )
    return 0


def erase(arguments: Namespace) -> int:
    if bool(arguments.run) == bool(arguments.subject or arguments.tenant):
        raise InputError("give a RUN, or --subject, or --tenant")
    with deployed() as deployment:
        if arguments.run:
            keys = [reading_of(deployment).resolve(arguments.run)]
        elif arguments.subject:
            if deployment.settings.kafka and not has_fingerprint_key(deployment.settings):
                raise InputError("subjects are found by keyed fingerprint; set `fingerprint_key` as the agents have it")
            keys = [
                key
                for key in retention.runs_of_subject(deployment, arguments.subject)
                if arguments.tenant in (None, key.tenant)
            ]
        else:
            keys = retention.streams_of_tenant(deployment, arguments.tenant)
        held = _apply(deployment, retention.erasures(deployment, keys), arguments.purpose, arguments, "erased")
    if arguments.subject and not keys:
        log.warning("no run matched; if you expected one, check that `fingerprint_key` is the one that the agents have")
    if held:
        raise InputError(f"{counted(held, 'run')} on legal hold stayed; `backtrail hold RUN --lift` lifts a hold")
    return 0
