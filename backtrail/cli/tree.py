"""A run's decision graph as a tree: branches and calls hold what happened inside them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final, NamedTuple

from backtrail.cli.terminal import SEVERITY_STYLES, Styled, clipped, joined, line_width, say, styled, width_of
from backtrail.evidence.steps import steps_of
from backtrail.evidence.verification import Verification
from backtrail.forensics.reports.explain import drawn, headline, nature, preview
from backtrail.forensics.reports.story import Story, folded, is_housekeeping
from backtrail.reading.links import NOT_LINKED, Linked
from backtrail.reading.results import Row
from backtrail.schemas.bodies import RETURNED, Body, Handoff, ToolAction
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Severity
from backtrail.stream_processors.judgement import is_reportable
from backtrail.wording import counted, dollars

NATURE_STYLES: Final = {"observation": "cyan", "inference": "magenta", "effect": "yellow", "structure": "bold"}
DIFF_STYLES: Final = {"+": "green", "-": "red"}
_MAX_INDENT: Final = 12
_MAX_DETAILS: Final = 6  # lines beneath one step


class _Row(NamedTuple):
    events: Sequence[Event[Body]]  # more than one if they are folded
    indent: str
    is_last: bool


def _on_one_line(text: str) -> str:
    return " ".join(text[:2000].split())


def _called(row: Row) -> str:
    cost = "cost not known" if row["cost_usd"] is None else dollars(row["cost_usd"]) if row["cost_usd"] else ""
    return " · ".join(
        filter(None, (f"called the {row['agent']} run {row['run_id'][:12]}", row["ending"] or row["state"], cost))
    )


class _Tree:
    def __init__(self, verified: Verification, linked: Linked, *, is_whole: bool) -> None:
        self._linked = linked
        self._graph, self._story, self._is_whole = verified.graph, Story(verified.graph), is_whole
        self._numbers = {step.start.id: step.number for step in steps_of(self._graph)}
        self._flagged: defaultdict[str, list[Styled]] = defaultdict(list)
        for finding in verified.findings:
            if finding.events and finding.severity is not Severity.NOTICE and is_reportable(finding, verified.state):
                self._flagged[finding.events[0]].append(styled(f"◀ {finding.code}", SEVERITY_STYLES[finding.severity]))
        shown = drawn(self._graph)
        if self._graph.task and self._graph.task.body.entry == "command" and not is_whole:
            # `record` itself writes the outcome, so every program's run begins by handing off to it.
            handoff = next((event for event in shown if isinstance(event.body, Handoff)), None)
            shown = [event for event in shown if event is not handoff or self._flagged[event.id]]
        holders = {ending.id: action for action, ending in self._graph.endings.items()}
        position = {event.id: number for number, event in enumerate(shown)}
        self._children: defaultdict[str, list[Event[Body]]] = defaultdict(list)
        for number, event in enumerate(shown):
            # Only an earlier event can hold this one, so that damaged evidence cannot make a loop.
            above = (
                e for e in (holders.get(event.id, ""), event.parent, event.branch) if position.get(e, number) < number
            )
            self._children[max(above, key=position.__getitem__, default="")].append(event)

    def _ending_beside(self, event: Event[Body]) -> Event[Body] | None:
        """A program, a file or a socket is told in one line, with its ending."""
        is_brief = isinstance(event.body, ToolAction) and event.body.role in ("program", "file", "socket")
        return self._graph.endings.get(event.id) if is_brief and not self._is_whole else None

    def _rows_within(self, holder: str, indent: str, told: Event[Body] | None = None) -> list[_Row]:
        events = [event for event in self._children[holder] if event is not told]
        groups: list[list[Event[Body]]] = []
        for group in folded(events):
            is_flagged = any(self._flagged[event.id] for event in group)
            groups += [[event] for event in group] if self._is_whole or is_flagged else [group]
        return [_Row(group, indent, group is groups[-1]) for group in groups]

    def _stretch(self, events: Sequence[Event[Body]]) -> tuple[list[Styled], str]:
        numbers = [self._numbers[event.id] for event in events if event.id in self._numbers]
        first_to_last = "-".join(map(str, dict.fromkeys((*numbers[:1], *numbers[-1:]))))
        subjects = dict.fromkeys(self._story.subject(event) or event.body.name for event in events[:200])
        return [
            styled(f"{first_to_last}." if numbers else "", "bold"),
            styled(counted(len(events), "read"), "dim"),
        ], ", ".join(subjects)

    def _single(self, event: Event[Body]) -> tuple[list[Styled], str]:
        number = styled(f"{self._numbers[event.id]}." if event.id in self._numbers else "", "bold")
        told = self._ending_beside(event) or event
        flags = [flag for each in dict.fromkeys((event.id, told.id)) for flag in self._flagged[each]]
        start = [number, styled(told.kind, NATURE_STYLES[nature(told)]), styled(headline(told), ""), *flags]
        if told is event:
            return start, preview(self._graph, event)
        has_returned = getattr(told.body, "ending", "") == RETURNED
        result = self._story.output(event) if has_returned else preview(self._graph, told)
        subject = self._story.subject(event)
        if has_returned and subject.startswith(event.body.name) and getattr(event.body, "role", "") == "program":
            del start[2]  # the command says it all
        return start, " → ".join(filter(None, (subject, result)))

    def _details(self, event: Event[Body]) -> list[tuple[str, str]]:
        """Each line, with its style."""
        changed = [(line, DIFF_STYLES[line[0]]) for line in self._story.edit(event) if line[0] in DIFF_STYLES]
        is_quiet = is_housekeeping(event) and not self._is_whole
        lines = changed or [
            (f"> {_on_one_line(each)}", "dim") for each in ([] if is_quiet else self._story.asked(event))
        ]
        if len(lines) > _MAX_DETAILS + 1 and not self._is_whole:
            half = _MAX_DETAILS // 2
            lines = [*lines[:half], (f"… {len(lines) - 2 * half} more", "dim"), *lines[-half:]]
        return lines + [(_called(row), "blue") for row in self._linked.at(self._numbers.get(event.id, -1))]

    def say(self) -> None:
        pending = self._rows_within("", "")[::-1]
        while pending:
            events, indent, is_last = pending.pop()
            start, rest = self._stretch(events) if events[1:] else self._single(events[0])
            line = joined(styled(indent + ("└─" if is_last else "├─"), "dim"), *start)
            say(line, styled(clipped(_on_one_line(rest), line_width() - width_of(line) - 2), "dim"))
            if not events[1:]:
                inner = indent + ("   " if is_last else "│  ") if len(indent) < 3 * _MAX_INDENT else indent
                rows = self._rows_within(events[0].id, inner, self._ending_beside(events[0]))
                margin = inner + ("│ " if rows else "  ")
                for text, style in self._details(events[0]) if isinstance(events[0].body, ToolAction) else ():
                    say(styled(margin, "dim"), styled(clipped(text, line_width() - len(margin) - 2), style))
                pending += rows[::-1]
        for row in self._linked.at(None):
            say(styled(_called(row), "blue"))


def say_tree(verified: Verification, *, is_whole: bool = False, linked: Linked = NOT_LINKED) -> None:
    """With `is_whole`, nothing is folded or cut short."""
    _Tree(verified, linked, is_whole=is_whole).say()
