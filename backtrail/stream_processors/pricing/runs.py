"""The costs within one run, and their total, which is known only if every one of them is."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.evidence.spans import ancestors, spans_of
from backtrail.providers.traced_usage import span_totals
from backtrail.schemas.bodies import Gap, Handoff, ModelOutput, ModelRequest, Span
from backtrail.schemas.events import Event
from backtrail.stream_processors.pricing.charges import Charges, Exchange, lacks_usage
from backtrail.stream_processors.pricing.cost import Cost, Reason, Source, Unpriced

PriceCall = Callable[[ModelOutput, int], Cost]  # takes the call's time in microseconds
Costs = Mapping[str, Cost]  # by the id of the event that was billed, or that leaves the bill in doubt

MAX_REASONS: Final = 10
_MAX_TIME_US: Final = 9_000_000_000_000_000


def total_usd(costs: Iterable[Cost]) -> float | None:
    """A sum that left out an unknown cost would pass for the whole."""
    amounts = [cost.usd for cost in costs]
    return None if None in amounts else round(math.fsum(filter(None, amounts)), 12)


def reasons_of(costs: Iterable[Cost]) -> list[str]:
    return sorted({cost.unknown for cost in costs if cost.unknown})[:MAX_REASONS]


def costs_in(graph: Lineage, price: PriceCall, *, is_open: bool) -> Costs:
    """The costs of an open run are those of its finished calls. Its `graph` may hold only the newest events."""
    charges, costs = Charges(graph), dict[str, Cost]()
    for event in graph.of(ModelOutput):
        try:
            costs[event.id] = price(charges.billed_call(event), _priced_at(event.time_us))
        except Unpriced as unpriced:
            costs[event.id] = Cost(unknown=str(unpriced), call=event.body)
    for exchange in charges.other_requests():
        if cost := _cost_of_request(exchange, charges, price):
            costs[exchange.action.id] = cost
    if not is_open:
        costs.update(_costs_of_spans(graph, charges, costs))
        if not costs:
            costs.update(_agents_without_calls(graph))
        costs.update(_doubts(graph))
    return costs


def _priced_at(time_us: int) -> int:
    return min(max(time_us, 0), _MAX_TIME_US)


def _cost_of_request(exchange: Exchange, charges: Charges, price: PriceCall) -> Cost | None:
    try:
        calls = charges.calls_of(exchange)
    except Unpriced as unpriced:
        return Cost(unknown=str(unpriced))
    if not calls:
        return None
    costs = [price(call, _priced_at(exchange.action.time_us)) for call in calls]
    all_tokens = dataclasses.replace(
        calls[0],
        input_tokens=sum(call.input_tokens or 0 for call in calls),
        output_tokens=sum(call.output_tokens or 0 for call in calls),
    )
    unknown = next(iter(reasons_of(costs)), "")
    return Cost(total_usd(costs), "" if unknown else costs[0].source, unknown, all_tokens)


def _costs_of_spans(graph: Lineage, charges: Charges, known: Costs) -> dict[str, Cost]:
    """An agent's or a tool's span may report a total. It is charged what the spans within it do not account for."""
    totals = {}
    for span in (span for span in graph.of(Span) if span.body.role != "model"):
        kept = charges.span_attributes(span) if lacks_usage(span) else None
        tokens, usd = span_totals(kept["attributes"]) if kept else (span.body.tokens, span.body.cost_usd)
        if tokens or usd:
            totals[span.span_id] = usd
    if not totals:
        return {}
    spans, found = spans_of(graph.chains), {}
    within: dict[str, list[Cost]] = defaultdict(list)

    def charge_to_ancestors(span: Event[Span], cost: Cost) -> None:
        for above in ancestors(spans, span):
            within[above.span_id].append(cost)

    for call in graph.of(ModelOutput):
        if call.span_id in spans:
            charge_to_ancestors(spans[call.span_id], known[call.id])
    reporting = (spans[span_id] for span_id in totals if span_id in spans)
    for span in sorted(reporting, key=lambda span: -sum(1 for _ in ancestors(spans, span))):  # the innermost first
        if cost := _remainder(totals[span.span_id], within[span.span_id]):
            found[span.id] = cost
            charge_to_ancestors(span, cost)
    return found


def _remainder(stated_usd: float | None, within: Sequence[Cost]) -> Cost | None:
    if stated_usd is None:
        return None if within else Cost(unknown=Reason.NO_USAGE.of("a span reports tokens, and holds no model call"))
    if not 0 < stated_usd < 1e9:
        return Cost(unknown=Reason.UNCLEAR_USAGE.of(f"the stated cost is {stated_usd:g}"))
    accounted = total_usd(within)
    # The user's own rates overrule a tracer's estimate.
    if accounted is None or stated_usd <= accounted or any(cost.source == Source.OWN_PRICE for cost in within):
        return None
    return Cost(round(stated_usd - accounted, 12), Source.TRACED)


def _agents_without_calls(graph: Lineage) -> Iterator[tuple[str, Cost]]:
    """For a trace that has no model call. Its agent most likely called a model that nobody traced."""
    untraced = Cost(unknown=Reason.NO_USAGE.of("the trace has an agent, and no model call"))
    return ((span.id, untraced) for span in graph.of(Span) if span.body.role == "agent")


def _doubts(graph: Lineage) -> Iterator[tuple[str, Cost]]:
    """Signs of model calls whose events are not here."""
    ended = {call.body.request_event for call in graph.of(ModelOutput)}
    for request in graph.of(ModelRequest):
        if request.id not in ended:
            yield request.id, Cost(unknown=Reason.UNFINISHED.of(f"a call of {request.body.name} never ended"))
    lost = Cost(unknown=Reason.NOT_KEPT.of("some of the run's events"))
    yield from ((gap.id, lost) for gap in graph.of(Gap) if gap.body.reason == "lost")
    yield from ((handoff.id, lost) for handoff in graph.of(Handoff) if handoff.body.name not in graph.chains)
    for chain in graph.chains.values():
        if chain[-1].seq >= len(chain):
            yield f"{chain[0].writer}:gap", lost
