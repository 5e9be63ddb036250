"""`audit`, `checkpoint`, `retain`, `hold` and `erase`."""

import logging
import time
from argparse import Namespace
from collections.abc import Collection, Sequence

from backtrail.cli.opening import deployed, reading_of
from backtrail.cli.terminal import SEVERITY_STYLES, say, say_json, say_table, styled
from backtrail.common.files import write_private
from backtrail.errors import InputError, ServiceError
from backtrail.evidence.retention_rules import Erasure
from backtrail.governance import erasure, retention
from backtrail.governance.audit import audit
from backtrail.governance.checkpoints import make_checkpoint, read_checkpoints
from backtrail.schemas.findings import exit_status
from backtrail.schemas.keys import StreamKey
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


def _say_changes(
    changes: Sequence[retention.Change], arguments: Namespace, done: str, left: Collection[StreamKey] = ()
) -> None:
    """`done` is the word for what was done. `left` are the runs of which something remains, although it was tried."""
    runs, dry_run = [change for change in changes if not change.key.is_record], getattr(arguments, "dry_run", False)
    made = {change.key for change in runs if not change.held and change.key not in left}
    if arguments.json:
        rows = (
            {"action": run.action, "tier": run.tier, "held": run.held, "applied": run.key in made and not dry_run}
            for run in runs
        )
        say_json([run.key._asdict() | row for run, row in zip(runs, rows, strict=True)])
        return
    done = f"would be {done}" if dry_run else done
    for change in sorted(runs, key=lambda change: change.key in made)[:_MAX_LINES]:
        if change.key in made:
            say(change.key.run_id[:12], f"{done} to tier {change.tier}" if change.action == "lower" else done)
        else:
            kept = "kept: it is on legal hold" if change.held else f"not {done}: something of it is left"
            say(change.key.run_id[:12], styled(kept, "yellow"))
    say(f"{counted(len(made), 'run')} {done}.")


def retain(arguments: Namespace) -> int:
    with deployed() as deployment:
        changes = list(retention.due_for_lowering(deployment))
        if not arguments.dry_run:
            changes = retention.apply(deployment, changes, "the retention policy")
    _say_changes(changes, arguments, "lowered")
    return 0


def hold(arguments: Namespace) -> int:
    with deployed() as deployment:
        change = retention.Change(reading_of(deployment).resolve(arguments.run), "unhold" if arguments.lift else "hold")
        changes = retention.apply(deployment, [change], arguments.purpose)
    _say_changes(changes, arguments, "released from hold" if arguments.lift else "put on hold")
    return 0


def erase(arguments: Namespace) -> int:
    if bool(arguments.run) == bool(arguments.subject or arguments.tenant):
        raise InputError("give a RUN, or --subject, or --tenant")
    outcomes: dict[StreamKey, Erasure] = {}
    with deployed() as deployment:
        run = reading_of(deployment).resolve(arguments.run) if arguments.run else None
        request = erasure.ErasureRequest(run, arguments.subject, arguments.tenant)
        if arguments.dry_run:
            changes = erasure.planned_erasures(deployment, request)
        else:
            outcomes = erasure.erase(deployment, request, arguments.purpose)
            changes = [retention.Change(key, "erase", held=each is Erasure.HELD) for key, each in outcomes.items()]
    left = {key for key, outcome in outcomes.items() if outcome is Erasure.LEFT}
    _say_changes(changes, arguments, "erased", left)
    if arguments.subject and not changes:
        log.warning("no run matched; if you expected one, check that `fingerprint_key` is the one that the agents have")
    if left:
        raise ServiceError(
            f"{counted(len(left), 'run')} can still be listed or read; run the same command again, and if that does "
            "not help, check that this machine's signing key is trusted and that it may delete from the store"
        )
    if held := sum(outcome is Erasure.HELD for outcome in outcomes.values()):
        raise InputError(f"{counted(held, 'run')} on legal hold stayed; `backtrail hold RUN --lift` lifts a hold")
    return 0
