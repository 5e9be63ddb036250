"""What each view of a run shows. The console's pages and the exported report share these."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Final, Literal, NamedTuple

from backtrail.console import lineage_drawing
from backtrail.console.rendering import address
from backtrail.evidence.contents import leaves
from backtrail.evidence.results import result_of
from backtrail.forensics.causes.history import History
from backtrail.forensics.causes.origins import MAX_VALUES, Origin, origins_of, origins_of_the_outcome, values_of
from backtrail.forensics.causes.wording import origin_in_words
from backtrail.forensics.investigation.complaint import Complaint
from backtrail.forensics.reports.checklist import Answer
from backtrail.forensics.reports.conversation import Entry, Item, Narrator, answer_parts, request_turns
from backtrail.providers.messages import Turn
from backtrail.reading.links import NOT_LINKED, Linked
from backtrail.reading.opened_runs import OpenedRun
from backtrail.schemas.bodies import Body, ModelOutput, ModelRequest
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members, text_of

View = Literal["conversation", "lineage", "timeline", "effects", "diagnosis", "replay"]
Finding = Mapping[str, Any]

_MAX_LINKED_VALUES, _MAX_LINKED_CHARS = 24, 80
_SEVERITIES: Final = ("violation", "incomplete", "notice")
# An edge as it reads from its source, and from its target.
_EDGE_WORDS: Final = {
    "DERIVED_FROM": ("Was made from", "Went into"),
    "OBSERVED_BY": ("Was observed by", "Observed"),
    "SELECTED_BY": ("Was selected by", "Selected"),
    "CAUSED": ("Was caused by", "Caused"),
    "VERIFIED_BY": ("Was verified by", "Verified"),
    "REPLACED": ("Replaced", "Was replaced by"),
    "CANCELLED": ("Cancelled", "Was cancelled by"),
}


class Relation(NamedTuple):
    words: str
    other: str  # the event's id
    is_inferred: bool


class Traced(NamedTuple):
    origin: Origin
    name: str
    value: str
    words: str


class Origins(NamedTuple):
    rows: Sequence[Traced] = ()
    left_out: int = 0


class RunViews:
    """`exported` holds the events that a report has room for. Without it, links lead to the console's pages."""

    def __init__(
        self,
        run: OpenedRun,
        *,
        has_payloads: bool,
        view: View = "conversation",
        purpose: str = "",
        audited: Sequence[Finding] = (),
        exported: Collection[str] | None = None,
        linked: Linked = NOT_LINKED,
        review: Mapping[str, object] | None = None,
    ) -> None:
        self.run, self.graph, self.has_payloads = run, run.graph, has_payloads
        self.story, self.linked = run.story, linked
        self.view, self.purpose = view, purpose
        self._audited, self._exported = audited, exported
        self._review = review or {}

    def address(self, *parts: str, **query: object) -> str:
        view = query.pop("view", "" if parts else self.view)
        return address(
            "runs",
            *self.run.key,
            *parts,
            view=view != "conversation" and view,
            purpose=self.purpose,
            **self._review,
            **query,
        )

    def first_of(self, event: Event[Body]) -> Event[Body]:
        """The event that stands for its step."""
        return self.run.step_of[event.id].start if event.id in self.run.step_of else event

    def link(self, event: Event[Body], **query: object) -> str:
        first = self.first_of(event)
        if self._exported is not None:
            return f"#d-{first.id}" if first.id in self._exported else "#left-out"
        return f"{self.address(step=self.run.reference(event), **query)}#e-{first.id}"

    def link_into(self, run_id: str, event_id: str) -> str:
        """To an event of this run, or of another."""
        if run_id != self.run.key.run_id:
            return f"{address('runs', self.run.key.tenant, run_id, step=event_id, purpose=self.purpose)}#e-{event_id}"
        return self.link(self.graph.by_id[event_id], view="conversation")

    @cached_property
    def findings(self) -> list[Finding]:
        found = {each["id"]: each for each in (*map(vars, self.run.summary.findings), *self._audited)}
        return sorted(found.values(), key=lambda finding: _SEVERITIES.index(finding["severity"]))

    @cached_property
    def flags(self) -> Mapping[str, Sequence[Finding]]:
        """By the event that stands for the step where each was found."""
        flags = defaultdict(list)
        for finding in self.findings:
            if finding["severity"] != "notice" and (event := self.graph.by_id.get(next(iter(finding["events"]), ""))):
                flags[self.first_of(event).id].append(finding)
        return dict(flags)

    def findings_about(self, events: Sequence[Event[Body]]) -> list[Finding]:
        ids = {event.id for event in events}
        return [finding for finding in self.findings if not ids.isdisjoint(finding["events"])]

    def events_of(self, event: Event[Body]) -> list[Event[Body]]:
        """Its step's start and end, or else itself."""
        step = self.run.step_of.get(event.id)
        ends = (step.start, step.end) if step else (event, self.graph.endings.get(event.id))
        return list({each.id: each for each in ends if each}.values())

    def told(self, items: Sequence[Item], before: Sequence[Item] = (), narrator: Narrator | None = None) -> list[Entry]:
        if not self.has_payloads:
            return [Entry(item) for item in items]
        narrator = narrator or Narrator()
        narrator.skip(self.graph, before)
        return narrator.tell(self.graph, items)

    def exchange(self, event: Event[Body]) -> list[Turn]:
        """All that a model was sent, and then its answer."""
        if not (self.has_payloads and isinstance(event.body, ModelOutput | ModelRequest)):
            return []
        answer = answer_parts(self.graph, event)
        return request_turns(self.graph, event) + [Turn("answer", answer)] * bool(answer)

    def arcs(self, events: Sequence[Event[Body]]) -> list[lineage_drawing.Arc]:
        serious = (finding for finding in self.findings if finding["severity"] != "notice")
        violated = {(each["events"][0], other): each["code"] for each in serious for other in each["events"][1:]}
        return lineage_drawing.arcs(self.graph, events, violated)

    def relations(self, events: Sequence[Event[Body]]) -> list[Relation]:
        own = {event.id for event in events}
        found = [
            Relation(_EDGE_WORDS.get(edge.kind, (edge.kind, edge.kind))[side], other, edge.inferred)
            for side, edges in enumerate((self.graph.edges, self.run.edges_to))
            for event in events
            for edge in edges.get(event.id, ())
            if (other := edge.source if side else edge.target) not in own
        ]
        return list(dict.fromkeys(found))

    def origins(self, history: History, event: Event[Body]) -> Origins:
        if step := self.run.step_of.get(event.id):
            origins, left_out = origins_of(history, step), max(len(values_of(history, step)) - MAX_VALUES, 0)
        else:
            origins, left_out = origins_of_the_outcome(history) if event is self.graph.outcome else [], 0
        rows = [Traced(each, each.name, text_of(each.value), origin_in_words(history, each)) for each in origins]
        return Origins(rows, left_out)

    def values_of_the_result(self, event: Event[Body]) -> list[tuple[str, str]]:
        """The first few that are short enough to be links."""
        step = self.run.step_of.get(event.id)
        result = (
            result_of(self.graph, step.end, or_error=False)
            if step and step.kind != "model" and self.has_payloads
            else None
        )
        values = ((str(path[-1]) if path else "", str(value).strip()) for path, value in leaves(result))
        return list(islice((pair for pair in values if 0 < len(pair[1]) <= _MAX_LINKED_CHARS), _MAX_LINKED_VALUES))

    @property
    def checklist(self) -> list[Answer]:
        return self.run.checklist

    def export_command(self, complaint: Complaint) -> str:
        return shlex.join(
            ["backtrail", "export", str(self.run.key), "--html", *complaint.as_options, "-o", "incident.html"]
        )

    @property
    def replay_command(self) -> str:
        command, task = f"backtrail replay {shlex.quote(str(self.run.key))}", self.graph.task
        if task is None or task.body.source != "native" or task.body.entry == "block":
            return command
        if task.body.entry != "command":
            return f"{command} --agent {shlex.quote(task.body.function or 'MODULE:FUNCTION')}"
        argv = members(self.graph.value(task, "task")).get("argv") if self.has_payloads else None
        return f"{command} -- python {shlex.join(map(str, argv)) if isinstance(argv, list) else 'PROGRAM'}"
