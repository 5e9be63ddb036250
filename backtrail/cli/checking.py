"""`verify` and `diff`."""

import dataclasses
from argparse import Namespace

from backtrail.cli.opening import deployed, open_run, reading_of
from backtrail.cli.reading import say_heading
from backtrail.cli.terminal import marked, say, say_findings, say_json, say_table, styled
from backtrail.errors import InputError
from backtrail.forensics.reports.alignment import align
from backtrail.forensics.reports.summary import summarise
from backtrail.governance.checkpoints import against_checkpoint, read_checkpoints
from backtrail.schemas.findings import exit_status
from backtrail.schemas.wire import dsse
from backtrail.sinks.store.keyring import read_public_key


def verify(arguments: Namespace) -> int:
    with deployed(catch_up=False) as deployment:
        verified, is_a_file = open_run(deployment, arguments.run, arguments)
        damage = [] if is_a_file else reading_of(deployment, arguments).damage_to_source(verified.graph)
    verified = dataclasses.replace(verified, findings=[*verified.findings, *damage])
    if arguments.checkpoint:
        trust = dsse.trusting(map(read_public_key, arguments.key)) or deployment.keyring.trust()
        checkpoint, key = read_checkpoints([arguments.checkpoint], trust), verified.evidence.key
        if not checkpoint.proves(key):
            raise InputError(f"{arguments.checkpoint} does not cover this run")
        findings = [*against_checkpoint(verified.evidence, checkpoint.entries()[key]), *verified.findings]
        verified = dataclasses.replace(verified, findings=findings)
    run = summarise(verified)
    if arguments.json:
        say_json(run.model_dump(mode="json"))
    else:
        say_heading(verified)
        answers = (("intact", run.intact), ("signed by a key you trust", run.signed), ("complete", run.complete))
        say_table(
            [], ([name, styled("yes" if value else "no", "green" if value else "red")] for name, value in answers), "  "
        )
        say_findings([finding.model_dump() for finding in run.findings])
    return exit_status(verified.findings)


def diff(arguments: Namespace) -> int:
    with deployed(catch_up=False) as deployment:
        left, right = (
            open_run(deployment, run, arguments, "read").verified for run in (arguments.run, arguments.other)
        )
    aligned = align(left.graph, right.graph)
    if arguments.json:
        changes = [
            {**c._asdict(), "difference": c.difference and {"path": c.difference.path, "diff": c.difference.marked()}}
            for c in aligned.changes
        ]
        say_json(
            {"runs": [left.evidence.key.run_id, right.evidence.key.run_id], **aligned._asdict(), "changes": changes}
        )
    else:
        say(
            styled(aligned.verdict, "bold"),
            aligned.summary,
        )
        for change in aligned.changes[:12]:
            say(
                styled(f"{change.cause:>9}", "yellow"),
                change.what,
                styled(change.difference.path if change.difference and change.difference.path != "$" else "", "dim"),
            )
            if change.difference:
                print(" " * 9, marked(change.difference.words))
        if aligned.changes[12:]:
            say(f"… and {'over ' * aligned.has_more}{len(aligned.changes) - 12} more; --json lists them")
    return {None: 0, "unknown": 3}.get(aligned.first, 1)
