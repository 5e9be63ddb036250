"""`show`."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence

from backtrail.cli.details import say_details
from backtrail.cli.opening import deployed, open_run, reading_of
from backtrail.cli.terminal import clipped, printable, say, say_findings, say_json, say_table, styled
from backtrail.cli.tree import say_tree
from backtrail.errors import InputError
from backtrail.evidence.steps import steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.reports.checklist import checklist
from backtrail.forensics.reports.summary import summarise
from backtrail.forensics.scores import NOTE, ScoreModel
from backtrail.reading.links import NOT_LINKED, Linked
from backtrail.reading.service import Reading
from backtrail.schemas.findings import Severity
from backtrail.stream_processors.judgement import is_reportable
from backtrail.wording import counted, plain_number

_ANSWER_STYLES = {"yes": "green", "partly": "yellow", "no": "red", "n/a": "dim"}


def say_heading(verified: Verification, linked: Linked = NOT_LINKED) -> None:
    run = summarise(verified)
    if linked.own:
        run = run.model_copy(update={name: linked.own[name] for name in ("session", "labels")})
    release = f"release {run.release_name} {run.release[:12]}".replace("  ", " ") if run.release else ""
    state = "erased" if run.erased else "open, unsigned" if run.state == "open" else run.state
    about = [
        f"session {run.session}" if run.session else "",
        *(f"{name}={value}" for name, value in run.labels.items()),
    ]
    facts = (state, release, counted(len(verified.graph.events), "event"), *about)
    say(styled(f"run {run.run_id}", "bold"), styled(" · ".join(filter(None, facts)), "dim"))
    if linked.own:
        at_step = f", at step {step}" if (step := linked.own["caller_step"]) else ""
        say(styled(f"called by run {linked.own['caller_run'][:12]}{at_step}", "blue"))


def show(arguments: Namespace) -> int:
    is_a_session = arguments.session is not None
    if is_a_session == bool(arguments.run) or (is_a_session and (arguments.event or arguments.checklist)):
        raise InputError("give a RUN, such as `latest`, or --session; --event and --checklist are for one RUN")
    if arguments.transcript and (arguments.event or arguments.checklist):
        raise InputError("--transcript goes with neither --event nor --checklist")
    described = []
    with deployed(catch_up=False) as deployment:
        reading, is_file = reading_of(deployment, arguments), False
        if is_a_session:
            deployment.catch_up()
            count, runs = reading.verified_turns(arguments.session)
        else:
            only, is_file = open_run(deployment, arguments.run, arguments, "read", so_far=True)
            count, runs = 1, iter([only])
        if arguments.transcript:
            _show_transcript(runs, None if is_file else reading, arguments.json)
            return 0
        for turn, verified in enumerate(runs, 1):
            scores = [] if is_file else reading.scores(verified.evidence.key)
            linked = NOT_LINKED if is_file or arguments.event else reading.linked(verified.graph)
            if arguments.event:
                _show_event(verified, arguments.event, arguments.json)
            elif arguments.checklist:
                _show_checklist(verified, arguments.json)
            elif arguments.json:
                from backtrail.forensics.reports.event_models import describe_run  # its many models are slow to build

                detail = describe_run(verified).model_dump(mode="json")
                described.append(detail | {"scores": [score.model_dump() for score in scores]} | linked.describe())
            else:
                if is_a_session:
                    say(styled(f"Turn {turn} of {count}", "blue"))
                _say_run(verified, scores, linked, is_whole=arguments.all)
    if described:
        say_json(described if is_a_session else described[0])
    return 0


def _show_transcript(runs: Iterable[Verification], reading: Reading | None, as_json: bool) -> None:
    """An exported run has no `reading`, and so no scores."""
    from backtrail.forensics.reports.recorded_runs import recorded_run
    from backtrail.forensics.reports.transcripts import transcript_of

    entries = transcript_of(map(reading.recorded if reading else recorded_run, runs))
    if as_json:
        say_json(list(entries))
    for line in (line for entry in entries for line in entry.split("\n")):
        print("\t".join(map(printable, line.split("\t"))))


def _say_run(verified: Verification, scores: Sequence[ScoreModel], linked: Linked, *, is_whole: bool) -> None:
    say_heading(verified, linked)
    say_tree(verified, is_whole=is_whole, linked=linked)
    for score in scores:
        where = f" on step {score.step}" if score.step else ""
        comment = styled(clipped(score.comment or "", 400), "dim")
        if score.name == NOTE:
            say(styled("note", "bold"), f"by {score.author}{where}", comment)
        else:
            say(
                styled("score", "bold"),
                f"{score.name} = {plain_number(score.value)}{where}, by {score.author}",
                comment,
            )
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
    from backtrail.forensics.reports.event_models import EventModel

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
