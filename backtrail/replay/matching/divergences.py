"""Describes how a replay left its recording."""

from collections import Counter
from collections.abc import Iterator, Sequence

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.steps import Step, steps_of
from backtrail.producers.port.origins import call_site
from backtrail.replay.matching.comparison import Difference, changed_words, difference
from backtrail.replay.matching.requests import Request, recorded_request
from backtrail.replay.plan import Divergence, Trace
from backtrail.schemas.bodies import Body, ModelOutput, PolicyDecision
from backtrail.schemas.events import Event
from backtrail.schemas.wire.difference import shared_ends


def diverged(
    kind: str, message: str, at: Step | Event[Body] | None = None, found: Difference | None = None, site: str = ""
) -> Divergence:
    event = at.start if isinstance(at, Step) else at
    return Divergence(
        kind=kind,
        message=message,
        step=at.number if isinstance(at, Step) else None,
        call=at.title if isinstance(at, Step) else event.body.name if event else "",
        event=event.id if event else "",
        path=found.path if found else "",
        words=found.words if found else [],
        diff=found.marked() if found else "",
        later=[(each.path, each.words) for each in found.later] if found else [],
        has_more=bool(found and found.has_more),
        call_site=site or (getattr(event.body, "site", "") if event else ""),
    )


def describe_miss(
    graph: Lineage, request: Request, alike: Sequence[Step], waiting: Sequence[Step], lane: str, position: int
) -> Divergence:
    """Compare with the call that was due in this lane, if it is of the same kind; in another lane, with the nearest."""
    due = next((step for step in waiting if step.start.lane == lane), None)
    candidates = [step for step in alike if due is None or step.number == due.number or lane]
    recorded = [(step, found) for step in candidates if (found := recorded_request(graph, step))]
    if recorded:
        step, nearest = min(recorded, key=lambda pair: _distance(pair[1].text, request.text))
        change = difference(nearest.tree, request.tree)
        return diverged("changed", f"the request to {request.title} changed", step, change, call_site())
    instead = f"the original called {due.title} here" if due else "the original made no further call"
    shown = difference(None, request.tree)
    added = shown._replace(words=[word for word in shown.words if word[0] == "added"]) if shown else None
    described = diverged("unrecorded", f"{request.title} was called, and {instead}", due, added, call_site())
    return described.model_copy(update={"step": due.number if due else position, "call": request.title})


def _distance(recorded: bytes, live: bytes) -> int:
    return max(len(recorded), len(live)) - sum(shared_ends(recorded, live))


def decision_differences(graph: Lineage, notes: Sequence[Body], *, unmade: bool) -> Iterator[Divergence]:
    """The first decision that was made otherwise or, with `unmade`, not at all.

    They are compared as multisets, since concurrent branches decide in no fixed order.
    """
    recorded = [
        event
        for event in graph.of(PolicyDecision)
        if not event.parent and graph.task and event.writer == graph.task.writer
    ]
    made = [(body.name, body.selected[:200]) for body in notes if isinstance(body, PolicyDecision)]
    extra = Counter(made) - Counter((event.body.name, event.body.selected[:200]) for event in recorded)
    unmatched = Counter(made)
    for event in recorded:
        name, selected = event.body.name, event.body.selected[:200]
        unmatched[name, selected] -= 1
        instead = next((choice for policy, choice in extra if policy == name), None)
        if unmatched[name, selected] < 0 and (instead is None) == unmade:
            found = Difference("$", changed_words(selected, instead or ""))
            yield diverged(
                "decision", f"policy {name} chose {instead or 'nothing'} in place of {selected}", event, found
            )
            return


def tokens_of(body: Body) -> int:
    return max((body.input_tokens or 0) + (body.output_tokens or 0), 0) if isinstance(body, ModelOutput) else 0


def trace_of(graph: Lineage) -> Trace:
    steps = steps_of(graph)
    return Trace(
        route=[f"{e.body.name}={e.body.selected}" for e in graph.of(PolicyDecision) if not e.parent],
        tools=[step.name for step in steps if step.role not in ("model", "file")],
        verdict=graph.outcome.body.verdict if graph.outcome else "",
        tokens=sum(tokens_of(step.start.body) for step in steps),
    )


def contract_breaches(accept: dict[str, float], original: Trace, replayed: Trace) -> Iterator[Divergence]:
    sides = {
        "route": (original.route, replayed.route),
        "tools": (sorted(set(original.tools)), sorted(set(replayed.tools))),
        "verdict": (original.verdict, replayed.verdict),
    }
    for term, (old, new) in sides.items():
        if term in accept and (found := difference(old, new)):
            yield diverged("contract", f"the contract asks for the same {term}", found=found)
    if "cost" in accept and replayed.tokens > original.tokens * accept["cost"]:
        yield diverged(
            "contract", f"{replayed.tokens} tokens is over {accept['cost']:g} times the original's {original.tokens}"
        )
