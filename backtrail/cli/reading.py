"""`show`, `verify`, `diff` and `export`."""

import dataclasses
import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from backtrail.cli.details import say_details
from backtrail.cli.opening import Opened, deployed, open_run, turns_of, write_output
from backtrail.cli.terminal import clipped, marked, say, say_findings, say_json, say_table, styled
from backtrail.cli.tree import say_tree
from backtrail.deployment.base import Deployment
from backtrail.errors import InputError, MissingExtraError
from backtrail.evidence.steps import steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.alignment import align
from backtrail.forensics.checklist import checklist
from backtrail.forensics.event_models import EventModel
from backtrail.forensics.exports import mermaid, prov_json
from backtrail.forensics.replays import replays_of
from backtrail.forensics.scores import NOTE, ScoreModel, scores_of
from backtrail.forensics.summary import describe_run, summarise
from backtrail.governance.checkpoints import against_checkpoint, read_checkpoints
from backtrail.schemas.findings import Severity, exit_status
from backtrail.schemas.wire import dsse
from backtrail.schemas.wire.bundle import pack
from backtrail.sinks.store.keyring import read_public_key
from backtrail.stream_processors.judgement import is_reportable
from backtrail.wording import counted

_ANSWER_STYLES = {"yes": "green", "partly": "yellow", "no": "red", "n/a": "dim"}


def say_heading(verified: Verification) -> None:
    run = summarise(verified)
    release = f"release {run.release_name} {run.release[:12]}".replace("  ", " ") if run.release else ""
    state = "erased" if run.erased else "open, unsigned" if run.state == "open" else run.state
    about = [
        f"session {run.session}" if run.session else "",
        *(f"{name}={value}" for name, value in run.labels.items()),
    ]
    facts = (state, release, counted(len(verified.graph.events), "event"), *about)
    say(styled(f"run {run.run_id}", "bold"), styled(" · ".join(filter(None, facts)), "dim"))


def show(arguments: Namespace) -> int:
    is_a_session = arguments.session is not None
    if is_a_session == bool(arguments.run) or (is_a_session and (arguments.event or arguments.checklist)):
        raise InputError("give a RUN, such as `latest`, or --session; --event and --checklist are for one RUN")
    described = []
    with deployed(catch_up=False) as deployment:
        references = list(map(str, turns_of(deployment, arguments))) if is_a_session else [arguments.run]
        for turn, reference in enumerate(references, 1):
            verified, is_file = open_run(deployment, reference, arguments, "read", so_far=True)
            scores = [] if is_file else scores_of(deployment, verified.evidence.key, with_comments=True)
            if arguments.event:
                _show_event(verified, arguments.event, arguments.json)
            elif arguments.checklist:
                _show_checklist(verified, arguments.json)
            elif arguments.json:
                detail = describe_run(verified).model_dump(mode="json")
                described.append(detail | {"scores": [score.model_dump() for score in scores]})
            else:
                if is_a_session:
                    say(styled(f"Turn {turn} of {len(references)}", "blue"))
                _say_run(verified, scores)
    if described:
        say_json(described if is_a_session else described[0])
    return 0


def _say_run(verified: Verification, scores: Sequence[ScoreModel]) -> None:
    say_heading(verified)
    say_tree(verified)
    for score in scores:
        where = f" on step {score.step}" if score.step else ""
        comment = styled(clipped(score.comment or "", 400), "dim")
        if score.name == NOTE:
            say(styled("note", "bold"), f"by {score.author}{where}", comment)
        else:
            say(styled("score", "bold"), f"{score.name} = {score.value:g}{where}, by {score.author}", comment)
    serious = (finding for finding in verified.findings if finding.severity is not Severity.NOTICE)
    say_findings([f.describe(verified.evidence.key) for f in serious if is_reportable(f, verified.state)])


def _show_event(verified: Verification, reference: str, as_json: bool) -> None:
    """Programs have always been given JSON here, with or without --json."""
    graph = verified.graph
    step = next((step for step in steps_of(graph) if str(step.number) == reference), None)
    events = {e.id: e for e in ((step.start, step.end) if step else (graph.by_id.get(reference),)) if e}
    if not events:
        raise InputError(f"the run has no event or step {reference}")
    if sys.stdout.isatty() and not as_json:
        say_details(graph, list(events.values()))
        return
    values = [
        {**EventModel.of(e).model_dump(mode="json"), "values": {n: graph.value(e, n) for n in e.refs}}
        for e in events.values()
    ]
    say_json(values)


def _show_checklist(verified: Verification, as_json: bool) -> None:
    answers = checklist(verified)
    if as_json:
        say_json({"run_id": verified.evidence.key.run_id, "checklist": [answer._asdict() for answer in answers]})
        return
    say_heading(verified)
    say_table(
        [],
        (
            [n, a.question, styled(a.answer, _ANSWER_STYLES[a.answer]), styled(a.because, "dim")]
            for n, a in enumerate(answers, 1)
        ),
    )


def verify(arguments: Namespace) -> int:
    with deployed(catch_up=False) as deployment:
        verified = open_run(deployment, arguments.run, arguments).verified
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


def export(arguments: Namespace) -> int:
    with deployed(catch_up=False) as deployment:
        opened = open_run(deployment, arguments.run, arguments, "export")
        verified, data = opened.verified, _exported(deployment, opened, arguments.format)
    if arguments.output == Path("-"):
        sys.stdout.buffer.write(data)
        return 0
    write_output(arguments.output, data)
    if arguments.json:
        say_json({"run_id": verified.evidence.key.run_id, "file": str(arguments.output), "bytes": len(data)})
    else:
        say(f"Wrote {arguments.output} ({len(data):,} bytes).")
    return 0


def _report(deployment: Deployment, opened: Opened) -> str:
    try:
        from backtrail.console.export import report_of
    except ImportError:
        raise MissingExtraError("console", "HTML export") from None
    key = opened.verified.evidence.key
    return report_of(
        opened.verified,
        replays=[] if opened.is_file else replays_of(deployment, key),
        scores=[] if opened.is_file else scores_of(deployment, key, with_comments=True),
        prices=deployment.settings.prices,
    )


def _exported(deployment: Deployment, opened: Opened, form: str) -> bytes:
    verified = opened.verified
    if form == "html":
        return _report(deployment, opened).encode()
    if form == "mermaid":
        return mermaid(verified.graph).encode()
    if form == "prov":
        return json.dumps(prov_json(verified.graph), indent=1).encode()
    if verified.evidence.damage:
        # Packing what could be read would drop the very signs of the damage.
        say_findings([finding.describe(verified.evidence.key) for finding in verified.evidence.damage])
        raise InputError("the run's stored objects are damaged; copy them as they are instead")
    return pack(verified.evidence.bundle())
