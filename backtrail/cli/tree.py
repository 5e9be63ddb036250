"""A run's decision graph as a tree: branches and calls hold what happened inside them."""

from collections import defaultdict
from typing import Final

from backtrail.cli.terminal import SEVERITY_STYLES, clipped, columns, joined, say, styled, width_of
from backtrail.evidence.steps import steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.reports.explain import drawn, headline, nature, preview
from backtrail.schemas.bodies import Body
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Severity
from backtrail.stream_processors.judgement import is_reportable

NATURE_STYLES: Final = {"observation": "cyan", "inference": "magenta", "effect": "yellow", "structure": "bold"}
_MAX_INDENT: Final = 12


def say_tree(verified: Verification) -> None:
    graph = verified.graph
    shown = drawn(graph)
    holders = {ending.id: action for action, ending in graph.endings.items()}
    position = {event.id: number for number, event in enumerate(shown)}
    children: dict[str, list[Event[Body]]] = defaultdict(list)
    for number, event in enumerate(shown):
        above = [holders.get(event.id, ""), event.parent, event.branch]
        # Only an earlier event can hold this one, so that damaged evidence cannot make a loop.
        children[
            max((e for e in above if position.get(e, number) < number), key=position.__getitem__, default="")
        ].append(event)
    numbers = {step.start.id: step.number for step in steps_of(graph)}
    flagged = defaultdict(list)
    for finding in verified.findings:
        if finding.events and finding.severity is not Severity.NOTICE and is_reportable(finding, verified.state):
            flagged[finding.events[0]].append(styled(f"◀ {finding.code}", SEVERITY_STYLES[finding.severity]))
    pending = [(event, "", event is children[""][-1]) for event in reversed(children[""])]
    while pending:
        event, indent, last = pending.pop()
        step = styled(f"{numbers[event.id]}." if event.id in numbers else "", "bold")
        line = joined(
            styled(indent + ("└─" if last else "├─"), "dim"),
            step,
            styled(event.kind, NATURE_STYLES[nature(event)]),
            headline(event),
            *flagged[event.id],
        )
        say(line, styled(clipped(preview(graph, event), columns() - width_of(line) - 2), "dim"))
        inner = indent + ("   " if last else "│  ") if len(indent) < 3 * _MAX_INDENT else indent
        pending += [(child, inner, child is children[event.id][-1]) for child in reversed(children[event.id])]
