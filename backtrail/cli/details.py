"""One step or event, whole, for a person at a terminal."""

import json
from collections.abc import Sequence
from typing import Any

from backtrail.cli.terminal import say, styled
from backtrail.cli.tree import DIFF_STYLES
from backtrail.evidence.lineage import Lineage
from backtrail.forensics.reports import explain
from backtrail.forensics.reports.conversation import answer_parts, request_turns
from backtrail.forensics.reports.story import Story
from backtrail.providers.messages import Turn
from backtrail.schemas.bodies import Body, ModelOutput, ModelRequest
from backtrail.schemas.events import Event
from backtrail.schemas.wire.payloads import Absent


def _say_value(title: str, value: Any) -> None:
    say(" ", styled(title, "cyan"))
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=repr)
    for line in text.splitlines():
        say("   ", line)


def _say_exchange(graph: Lineage, event: Event[Body]) -> set[str]:
    """Returns the names of the payloads that it has thereby shown."""
    sent, answer = request_turns(graph, event), answer_parts(graph, event)
    for turn in (*sent, Turn("answer", answer)):
        for part in turn.parts:
            kind = {"call": "calls", "result": "result", "reasoning": "reasoning"}.get(part.kind)
            _say_value(" ".join(filter(None, (turn.role, kind, part.name))), part.value)
    return {name for name, read in (("request", sent), ("response", answer)) if read}


def say_details(graph: Lineage, events: Sequence[Event[Body]]) -> None:
    for event in events:
        say(styled(explain.kind_in_words(event), "bold"), explain.headline(event), styled(f"event {event.id}", "dim"))
        shown = _say_exchange(graph, event) if isinstance(event.body, ModelOutput | ModelRequest) else set()
        for name in (name for name in event.refs if name not in shown):
            data = graph.payloads.read(event, name)
            _say_value(name, f"not kept: {data.reason}" if isinstance(data, Absent) else graph.value(event, name))
    story = Story(graph)
    if transcript := story.transcript(events[0]):
        _say_value("messages", transcript)
    if edit := story.edit(events[0]):
        say(" ", styled("change", "cyan"))
        for line in edit:
            say("   ", styled(line, DIFF_STYLES.get(line[0], "")))
    say(styled("--json gives every field, and the requests as they were sent.", "dim"))
