"""`why`: where a step's values came from, or what a run's outcome rests on."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, Final

from backtrail.cli.opening import Opened, deployed, open_run, reading_of
from backtrail.cli.reading import say_heading
from backtrail.cli.terminal import clipped, joined, line_width, say, say_findings, say_json, say_table, styled, width_of
from backtrail.cli.tree import NATURE_STYLES
from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import step_named
from backtrail.evidence.verification import Verification
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.origins import MAX_VALUES, Origin, origins_of, origins_of_the_outcome, values_of
from backtrail.forensics.causes.wording import origin_in_words
from backtrail.forensics.investigation.context import (
    check_values_can_be_followed,
    history_with_earlier_turns,
    history_without_earlier_turns,
)
from backtrail.forensics.reports import explain
from backtrail.schemas.bodies import ModelOutput
from backtrail.schemas.findings import Severity

_MAX_SUPPORTS: Final = 40
_MAX_OUTCOME_VALUES: Final = 12
_MAX_EFFECTS: Final = 8
_ORIGIN_STYLES: Final = {"model": "magenta", "code": "yellow", "tool": "red", "unsure": "dim"}


def history_for(deployment: Deployment, opened: Opened, arguments: Namespace) -> History:
    """The history of a run and its earlier turns. An exported run comes without them."""
    graph = opened.verified.graph
    check_values_can_be_followed(opened.verified)
    if opened.is_file:
        return history_without_earlier_turns(graph)
    return history_with_earlier_turns(reading_of(deployment, arguments).finder(graph.key.tenant), graph)


def _say_origins(history: History, origins: Sequence[Origin]) -> None:
    def row(origin: Origin) -> list[object]:
        kind = origin.cause if origin.is_sure else "unsure"
        return [
            clipped(origin.name, 32),
            clipped(str(origin.value), 28),
            styled(kind, _ORIGIN_STYLES.get(kind, "green")),
            origin_in_words(history, origin),
        ]

    say_table(["NAME", "VALUE", "ORIGIN", "FIRST SEEN IN"], map(row, origins), "  ")


def _why_a_step(history: History, verified: Verification, arguments: Namespace) -> int:
    step = step_named(history.graph, arguments.step)
    origins, left_out = origins_of(history, step), max(len(values_of(history, step)) - MAX_VALUES, 0)
    if arguments.json:
        about = {"run_id": history.run_id, "step": step.number, "event": step.start.id, "left_out": left_out}
        say_json(about | {"values": [origin.describe() for origin in origins]})
        return 0
    call = history.call_at.get(step.number)
    say_heading(verified)
    asker = f"asked for by the model at step {call.asker.number}" if call and call.asker else ""
    say(styled(f"Step {step.number}: {call.title if call else step.title}", "bold"), styled(asker, "dim"))
    _say_origins(history, origins)
    if left_out or not origins:
        say(f"… and {left_out:,} more values, which were not followed." if left_out else "It has no values to follow.")
    return 0


def why(arguments: Namespace) -> int:
    with deployed(catch_up=False) as deployment:
        opened = open_run(deployment, arguments.run, arguments, "read")
        try:
            history = history_for(deployment, opened, arguments)
        except EvidenceMissingError:
            if arguments.step is not None:
                raise
            history = History(opened.verified.graph)  # its edges can still be walked
    if arguments.step is not None:
        return _why_a_step(history, opened.verified, arguments)
    return _why_the_outcome(history, opened.verified, arguments.json)


def _dropped_but_passed(graph: Lineage) -> list[dict[str, Any]]:
    return [
        {
            "branch": lost.branch.body.name,
            "state": lost.branch.body.state,
            "depth": lost.branch.body.depth,
            "margin": lost.margin,
            "reason": graph.value(lost.branch, "reason"),
            "candidate": lost.evidence.body.candidate,
            "evidence": lost.evidence.id,
        }
        for lost in explain.lost_winners(graph)
    ]


def _say_supports(graph: Lineage, supports: Sequence[explain.Support]) -> None:
    """Each turn of a chat rests on the one before, so far-off inferred edges would only list the chat backwards."""
    is_a_chat = len(graph.of(ModelOutput)) > 3
    shown = [support for support in supports if not is_a_chat or support.depth <= 3][:_MAX_SUPPORTS]
    for support in shown:
        edge = styled(
            f"  {support.depth:>2} {support.edge.lower().replace('_', ' ') + '?' * support.inferred:<13}", "dim"
        )
        line = joined(
            edge,
            styled(support.event.kind, NATURE_STYLES[explain.nature(support.event)]),
            explain.headline(support.event),
        )
        say(line, styled(clipped(explain.preview(graph, support.event), line_width() - width_of(line) - 2), "dim"))
    more = f"; {len(supports) - len(shown)} more with --json" if len(supports) > len(shown) else ""
    legend = f"Numbers are steps back from the outcome; ? marks an inferred edge{more}."
    say(styled(legend if supports else "No evidence is linked to the outcome.", "dim"))


def _why_the_outcome(history: History, verified: Verification, as_json: bool) -> int:
    graph, key = verified.graph, verified.evidence.key
    supports, dropped, origins = (
        list(explain.supports(graph)),
        _dropped_but_passed(graph),
        origins_of_the_outcome(history),
    )
    findings = [f.describe(key) for f in verified.findings if f.severity is not Severity.NOTICE]
    if as_json:
        evidence = [
            {"id": s.event.id, "kind": s.event.kind, "summary": explain.headline(s.event), **s._asdict()}
            for s in supports
        ]
        say_json(
            {
                "run_id": key.run_id,
                "outcome": graph.outcome and explain.headline(graph.outcome),
                "values": [origin.describe() for origin in origins],
                "findings": findings,
                "evidence": [{name: value for name, value in item.items() if name != "event"} for item in evidence],
                "pruned_branches_that_passed": dropped,
            }
        )
        return 0 if graph.outcome else 3
    say_heading(verified)
    if graph.outcome is None:
        say("The run has no outcome to walk back from; `backtrail show` gives what it did.")
        return 3
    preview = clipped(explain.preview(graph, graph.outcome), line_width() - 50)
    say(styled("OUTCOME", "bold"), explain.headline(graph.outcome), styled(preview, "dim"))
    _say_origins(history, [origin for origin in origins if origin.is_sure][:_MAX_OUTCOME_VALUES])
    _say_supports(graph, supports)
    if effects := [f"{call.title} (--step {call.step.number})" for call in history.calls if call.is_effect]:
        more = f", and {len(effects) - _MAX_EFFECTS} more" if effects[_MAX_EFFECTS:] else ""
        say(f"Ask why of a side effect: {', '.join(effects[:_MAX_EFFECTS])}{more}.")
    for branch in dropped:
        margin = "" if branch["margin"] is None else f", outscored by {branch['margin']:.3g}"
        what = f"{branch['branch']} was {branch['state']} at depth {branch['depth']}{margin} ({branch['reason']})"
        say(styled("A dropped branch passed:", "yellow"), what)
    say_findings(findings)
    return 0
