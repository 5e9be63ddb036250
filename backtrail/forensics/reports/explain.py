"""Says in words what an event is, and walks back from an outcome to the evidence that it rests on."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from backtrail.evidence.channels import VISITOR
from backtrail.evidence.contents import passages
from backtrail.evidence.integrity import describe_gap
from backtrail.evidence.lineage import Edge, Lineage
from backtrail.providers.reading import read_answer, read_conversation
from backtrail.schemas import bodies as b
from backtrail.schemas.events import EdgeKind, Event
from backtrail.schemas.loose_json import members, text_of

_BOOKKEEPING: Final = (b.Close, b.Piece, b.WorkDone, b.Span, b.Label, b.Alive)
_PREVIEW_CHARS: Final = 400


def drawn(graph: Lineage) -> list[Event[b.Body]]:
    """The events that a person is shown, in reading order. What libraries do for their own housekeeping is left out."""
    hidden = {event.id for event in graph.of(b.Ambient) if event.body.reader}
    hidden |= {call.body.request_event for call in graph.of(b.ModelOutput)}
    for action in graph.of(b.ToolAction):
        if action.body.incidental and not action.body.effect and action.body.name != VISITOR:
            hidden |= {action.id, graph.endings.get(action.id, action).id}
    position = {event.id: number for number, event in enumerate(graph.events)}

    def place(event: Event[b.Body]) -> tuple[bool, bool, int]:
        """A model's call stands where it began, since a stream may be closed long after its answer was acted on.

        A trace through several services has an outcome for each. The run's own comes last.
        """
        began = position.get(getattr(event.body, "request_event", ""), position[event.id])
        return isinstance(event.body, b.Outcome), event is graph.outcome, began

    events = (e for e in graph.events if not isinstance(e.body, _BOOKKEEPING) and e.writer not in graph.shadowed)
    return sorted((e for e in events if e.id not in hidden), key=place)


def nature(event: Event[b.Body]) -> str:
    """Whether an event was seen in the world, concluded by a model or policy, or done to the world."""
    body = event.body
    if isinstance(body, b.SideEffect) or (isinstance(body, b.ToolAction) and body.effect):
        return "effect"
    if isinstance(body, b.ModelRequest | b.ModelOutput | b.Inference | b.PolicyDecision | b.Candidate):
        return "inference"
    observed = b.Observation | b.ToolAction | b.Retrieval | b.Memory | b.Snapshot | b.Ambient | b.VerifierEvidence
    return "observation" if isinstance(body, observed) else "structure"


def headline(event: Event[b.Body]) -> str:
    """From the metadata alone, so it may be shown to those who may not read payloads."""
    body = event.body
    ending = "" if getattr(body, "ending", b.RETURNED) == b.RETURNED else f" ({getattr(body, 'ending', '')})"
    match body:
        case b.ModelOutput():
            status = f" (HTTP {body.status})" if body.status >= 400 else ""
            return f"{body.name or 'model'}{status}{ending}"
        case b.ModelRequest():
            return f"{body.name or 'model'} (no answer)"
        case b.SideEffect():
            return f"{body.name} {body.state}{ending}"
        case b.PolicyDecision():
            return f"{body.name} chose {body.selected}"
        case b.Candidate():
            return f"{body.sha256[:12]} {body.name}".strip()
        case b.VerifierEvidence():
            return f"{body.verdict or 'no clear verdict'} from {body.name} for {body.candidate[:12] or 'no exact candidate'}"
        case b.Outcome():
            selected = f" with {body.candidate[:12] or body.name}" if body.candidate or body.name else ""
            return f"{body.verdict or body.ending}{selected}{ending if body.verdict else ''}"
        case b.Branch():
            scores = "".join(f" {name}={value:g}" for name, value in body.scores.items())
            return f"{body.name} {body.state}{scores}"
        case b.Attempt():
            return f"{body.name} {body.state}" + ("" if body.lease_epoch is None else f", lease {body.lease_epoch}")
        case b.Retrieval():
            return f"{len(body.selected)} of {len(body.documents)} documents from {body.index_snapshot or 'an unnamed index'}"
        case b.Memory():
            return f"{body.access} {body.name}"
        case b.Gap():
            if body.reason == "uncaptured":
                return describe_gap(body)
            return f"{body.name}: " + (f"{body.count} lost" if body.reason == "lost" else "not in the source")
    return f"{body.name}{ending}"


def kind_in_words(event: Event[b.Body]) -> str:
    if isinstance(event.body, b.ToolAction):
        return "Call"
    words = {"MODEL_OUTPUT": "Model call", "AMBIENT": "Read", "GAP": "Missing evidence"}
    return words.get(event.kind) or event.kind.replace("_", " ").capitalize()


def preview(graph: Lineage, event: Event[b.Body]) -> str:
    """The start of an event's main payload, on one line."""
    if isinstance(event.body, b.ModelOutput) and (response := graph.payloads.get(event, "response")):
        answer = read_answer(event.body.api, response)
        calls = map(str, answer.tool_calls)
        return _line(" ".join([answer.text, *calls]).strip() or graph.value(event, "response"))
    if isinstance(event.body, b.ModelRequest):
        turns = read_conversation(event.body.api, graph.value(event, "request"))
        return _line(turns[-1].text) if turns else ""
    if isinstance(event.body, b.ToolAction) and (target := members(graph.value(event, "http"))):
        return _line(f"{target.get('method')} {target.get('url')}")
    names = (
        "error",
        "items",
        "result",
        "response",
        "arguments",
        "task",
        "statement",
        "content",
        "evidence",
        "reason",
        "state",
    )
    name = next((name for name in names if name in event.refs), None)
    if name is None:
        return ""
    return _line(graph.value(event, name)) if graph.payloads.get(event, name) is not None else f"[{name} is missing]"


def _line(value: Any) -> str:
    return " ".join(text_of(value)[: 2 * _PREVIEW_CHARS].split())[:_PREVIEW_CHARS]


class Support(NamedTuple):
    event: Event[b.Body]
    supports: str  # the event that rests on it
    edge: str
    inferred: bool
    depth: int


def _behind_a_stream(graph: Lineage) -> Iterator[Edge]:
    """No piece of a streamed outcome repeats a model's answer, but together they do."""
    outcome = graph.outcome
    whole = " ".join(t for p in passages(graph) if p.event is outcome and p.path == ("joined",) for t in p.value)
    for call in graph.of(b.ModelOutput) if whole and outcome else ():
        text = read_answer(call.body.api, graph.payloads.get(call, "response") or b"").text.strip()
        if outcome and text and text in whole:
            yield Edge(outcome.id, EdgeKind.DERIVED_FROM, call.id, inferred=True)


def supports(graph: Lineage) -> Iterator[Support]:
    """The evidence behind the outcome, nearest first, each once."""
    if graph.outcome is None:
        return
    seen, pending = {graph.outcome.id}, deque([(graph.outcome.id, 1)])
    while pending:
        source, depth = pending.popleft()
        for edge in (*graph.edges.get(source, ()), *(_behind_a_stream(graph) if depth == 1 else ())):
            if edge.target in graph.by_id and edge.target not in seen:
                seen.add(edge.target)
                pending.append((edge.target, depth + 1))
                yield Support(
                    event=graph.by_id[edge.target], supports=source, edge=edge.kind, inferred=edge.inferred, depth=depth
                )


class LostWinner(NamedTuple):
    branch: Event[b.Branch]  # the event that pruned or cancelled it
    evidence: Event[b.VerifierEvidence]
    margin: float | None  # by which the best sibling outscored it


def lost_winners(graph: Lineage) -> Iterator[LostWinner]:
    """Branches that were dropped although a candidate of theirs passed."""
    parent = {event.id: event.branch for event in graph.of(b.Branch) if event.body.state == "opened"}
    score = {e.body.node: sum(e.body.scores.values()) for e in graph.of(b.Branch) if e.body.scores}
    dropped = {event.body.node: event for event in graph.of(b.Branch) if event.body.state in ("pruned", "cancelled")}
    selected = graph.outcome.body.candidate if graph.outcome else ""
    for evidence in graph.of(b.VerifierEvidence):
        if evidence.body.verdict != b.PASS or evidence.body.candidate == selected:
            continue
        made = [e.branch for e in graph.targets(evidence, EdgeKind.DERIVED_FROM) if isinstance(e.body, b.Candidate)]
        node, climbed = next(filter(None, made), evidence.branch), 0
        while node and node not in dropped and (climbed := climbed + 1) <= len(parent):
            node = parent.get(node, "")
        if node in dropped:
            rivals = [
                value for other, value in score.items() if other != node and parent.get(other) == parent.get(node)
            ]
            yield LostWinner(
                dropped.pop(node), evidence, max(rivals) - score[node] if rivals and node in score else None
            )
