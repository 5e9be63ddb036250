"""Aligns two runs, and says which kind of thing changed first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import takewhile, zip_longest
from operator import eq
from typing import Any, Final, NamedTuple

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.results import stored_result, stored_value
from backtrail.evidence.steps import Step, steps_of
from backtrail.forensics.reports.release_match import OTHER_INSTRUCTIONS, match_releases
from backtrail.providers.reading import read_answer
from backtrail.replay.matching.comparison import Difference, difference
from backtrail.replay.matching.requests import recorded_request
from backtrail.schemas import bodies as b
from backtrail.schemas.bodies import IN_THE_RELEASE
from backtrail.schemas.events import Event
from backtrail.schemas.loose_json import members
from backtrail.schemas.wire.payloads import Absent

MAX_CHANGES: Final = 200
_NOTES_AS_TASK: Final = ("messages", "atif")
_CAUSE_OF_ROLE: Final = {"retriever": "retrieval", "verifier": "verifier"}


class Change(NamedTuple):
    cause: str  # task, source, retrieval, release, reasoning, citation, verifier, outcome or unknown
    what: str
    left: str  # event ids; one is empty if only the other run has the step
    right: str
    difference: Difference | None


class Alignment(NamedTuple):
    first: str | None  # the cause of the first change; None if the runs are the same
    same_release: bool | None  # None if that is not known
    matched: int
    changes: list[Change]
    has_more: bool = False  # comparing stopped at the last of these changes
    releases: str = ""  # how the releases compare, in words

    @property
    def summary(self) -> str:
        releases = f"; {self.releases}" if self.releases else ""
        return f"{self.matched:,} step{' matches' if self.matched == 1 else 's match'}{releases}."

    @property
    def verdict(self) -> str:
        special = {None: "The runs are the same.", "unknown": "What changed first is not known."}
        return special.get(self.first, f"The {self.first} changed first.")


class _Item(NamedTuple):
    title: str
    event: Event[b.Body]
    step: Step | None = None


def _items(graph: Lineage) -> list[_Item]:
    items = [_Item(step.title if step.kind != "model" else "model", step.start, step) for step in steps_of(graph)]
    noted = (b.Task, b.PolicyDecision, b.VerifierEvidence, b.Inference, b.Outcome)
    observed = [event for event in graph.of(b.Observation) if not event.links]
    for event in (e for e in (*observed, *(e for kind in noted for e in graph.of(kind))) if not e.parent):
        name = "" if isinstance(event.body, b.Task | b.Outcome) else event.body.name
        items.append(_Item(f"{event.kind.lower().replace('_', ' ')} {name}".strip(), event))
    position = {event.id: number for number, event in enumerate(graph.events)}
    return sorted(items, key=lambda item: (isinstance(item.event.body, b.Outcome), position[item.event.id]))


def _exchanges(items: Sequence[_Item]) -> list[list[_Item]]:
    """Cut before each thing that the user said."""
    exchanges: list[list[_Item]] = [[]]
    for item in items:
        if item.title == "observation user":
            exchanges.append([])
        exchanges[-1].append(item)
    return exchanges


def _paired_by_title(ours: Sequence[_Item], theirs: Sequence[_Item]) -> Iterator[tuple[_Item | None, _Item | None]]:
    """What begins alike is paired first: in a run that repeats itself, the longest match may lie anywhere."""
    alike = sum(1 for _ in takewhile(bool, map(eq, (i.title for i in ours), (i.title for i in theirs))))
    yield from zip(ours[:alike], theirs[:alike], strict=True)
    ours, theirs = ours[alike:], theirs[alike:]
    matcher = SequenceMatcher(None, [i.title for i in ours], [i.title for i in theirs], autojunk=len(theirs) > 2000)
    for tag, i, j, k, m in matcher.get_opcodes():
        if tag == "equal":
            yield from zip(ours[i:j], theirs[k:m], strict=True)
        else:
            yield from ((item, None) for item in ours[i:j])
            yield from ((None, item) for item in theirs[k:m])


def _pairs(ours: Sequence[_Item], theirs: Sequence[_Item]) -> Iterator[tuple[_Item | None, _Item | None]]:
    """The user's third message is paired with the third, whatever was done in between."""
    outcomes = [[item for item in items if isinstance(item.event.body, b.Outcome)] for items in (ours, theirs)]
    before = [_exchanges([i for i in items if not isinstance(i.event.body, b.Outcome)]) for items in (ours, theirs)]
    for one, other in (*zip_longest(*before, fillvalue=list[_Item]()), outcomes):
        yield from _paired_by_title(one, other)


def align(left: Lineage, right: Lineage) -> Alignment:
    if not (left.events and right.events):
        what = f"the {'second' if left.events else 'first'} run was erased, or none of it can be read"
        return Alignment("unknown", None, 0, [Change(cause="unknown", what=what, left="", right="", difference=None)])
    match = match_releases(left, right)
    # With the same evidence so far, a different request comes from the code if that changed, else from the agent.
    behaviour = "release" if match.is_same is False else "reasoning"
    ours, theirs = _items(left), _items(right)
    counts = [Counter(item.title for item in items) for items in (ours, theirs)]

    def alone(item: _Item, run: str) -> Change:
        moved = counts[0][item.title] == counts[1][item.title]
        what = f"{item.title} moved: the {run} has it here" if moved else f"only the {run} has {item.title}"
        ids = (item.event.id, "") if run == "first" else ("", item.event.id)
        return Change(cause=behaviour, what=what, left=ids[0], right=ids[1], difference=None)

    changes: list[Change] = []
    matched = 0
    for one, other in _pairs(ours, theirs):
        if len(changes) > MAX_CHANGES:
            break
        if one and other:
            found = _compare(left, right, one, other, behaviour)
            if found and not changes and behaviour == "reasoning" and _has_other_instructions(one, other):
                found[0] = found[0]._replace(cause="unknown")
                match = OTHER_INSTRUCTIONS if match.is_same else match
            changes += found
            matched += not found
        else:
            changes += [alone(item, run) for item, run in ((one, "first"), (other, "second")) if item]
    first = changes[0].cause if changes else None if behaviour == "reasoning" else "release"
    return Alignment(first, match.is_same, matched, changes[:MAX_CHANGES], len(changes) > MAX_CHANGES, match.said)


def _has_other_instructions(one: _Item, other: _Item) -> bool:
    ours, theirs = one.event.body, other.event.body
    if not (isinstance(ours, b.ModelOutput) and isinstance(theirs, b.ModelOutput)):
        return False
    return ours.system_sha256 != theirs.system_sha256


def _compare(left: Lineage, right: Lineage, one: _Item, other: _Item, behaviour: str) -> list[Change]:
    title = f"step {one.step.number}, {one.step.title}" if one.step else one.title
    changes = []
    for (cause, part, old), (_, _, new) in zip(
        _aspects(left, one, behaviour), _aspects(right, other, behaviour), strict=True
    ):
        if isinstance(old, Absent) or isinstance(new, Absent):
            changes.append(
                Change(
                    cause="unknown",
                    what=f"{title}: the {part} is missing",
                    left=one.event.id,
                    right=other.event.id,
                    difference=None,
                )
            )
        elif found := difference(old, new):
            is_the_releases = part == "result" and members(old).get("kept") == IN_THE_RELEASE
            changes.append(
                Change(
                    cause="release" if is_the_releases and behaviour == "release" else cause,
                    what=f"{title}: the {part} differs",
                    left=one.event.id,
                    right=other.event.id,
                    difference=found,
                )
            )
    return changes


def _payload(graph: Lineage, event: Event[b.Body], *names: str) -> Any:
    """The first of these payloads that the event has."""
    return next((stored_value(graph, event, name) for name in names if name in event.refs), None)


def _aspects(graph: Lineage, item: _Item, behaviour: str) -> Iterator[tuple[str, str, Any]]:
    event, body, step = item.event, item.event.body, item.step
    if step:
        request = recorded_request(graph, step)
        yield behaviour, "request", request.tree if request else _payload(graph, event, "request", "arguments")
        if isinstance(body, b.ModelOutput):
            response = graph.payloads.read(event, "response") if "response" in event.refs else b""
            said = response if isinstance(response, Absent) else read_answer(body.api, response)
            calls = [] if isinstance(said, Absent) else [[call.name, call.arguments] for call in said.tool_calls]
            yield "reasoning", "answer", said if isinstance(said, Absent) else {"text": said.text, "tool_calls": calls}
        else:
            cause = _CAUSE_OF_ROLE.get(getattr(body, "role", ""), "source")
            yield cause, "result", stored_result(graph, step.end)
    elif isinstance(body, b.PolicyDecision):
        yield behaviour, "choice", body.selected
    elif isinstance(body, b.VerifierEvidence):
        yield behaviour, "candidate", body.candidate
        yield "verifier", "verdict", {"verdict": body.verdict, "version": body.version}
    elif isinstance(body, b.Inference):
        yield "reasoning", "statement", _payload(graph, event, "statement")
        yield "citation", "sources", list(body.documents)
    elif isinstance(body, b.Task) and body.source in _NOTES_AS_TASK:
        # The rest is what the file says about the run, such as its reward, and the agent never saw it.
        task = _payload(graph, event, "task")
        yield "task", "value", task if isinstance(task, Absent) else {"messages": members(task).get("messages")}
    else:
        cause = {"TASK": "task", "OUTCOME": "outcome"}.get(event.kind, "source")
        yield cause, "value", _payload(graph, event, "task", "result", "error")
