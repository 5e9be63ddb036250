"""Structure among events that were mapped from OpenTelemetry spans, which only the whole set reveals."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import cast

from backtrail.schemas.bodies import Body, Gap, ModelOutput, Span
from backtrail.schemas.events import Event

Chains = Mapping[str, Sequence[Event[Body]]]
_MAX_ANCESTORS = 200


def spans_of(chains: Chains) -> dict[str, Event[Span]]:
    """By span id. A span is the event before its writer's last."""
    found: dict[str, Event[Span]] = {}
    for chain in chains.values():
        for event in chain[-2:]:
            if isinstance(event.body, Span):
                found.setdefault(event.span_id, cast(Event[Span], event))
    return found


def ancestors(spans: Mapping[str, Event[Span]], span: Event[Span]) -> Iterator[Event[Span]]:
    seen = {span.span_id}
    while len(seen) < _MAX_ANCESTORS and (parent := spans.get(span.body.parent_span_id)) and parent.span_id not in seen:
        seen.add(parent.span_id)
        span = parent
        yield span


def traced_twice_v1(chains: Chains) -> frozenset[str]:
    """Writers whose call another span also traces: a framework's span around an SDK's, or a span sent twice.

    The innermost model span is nearest the wire, and each of its kind is a real attempt. Of tool spans the outermost
    is kept, as the call that the agent made.

    Version 1 manifests were counted by this rule, so it is frozen. Improve `shadowed_writers` instead.
    """
    spans = spans_of(chains)
    if not spans:
        return frozenset()
    kept = {span.writer for span in spans.values()}
    shadowed = {w for w, chain in chains.items() if w not in kept and any(isinstance(e.body, Span) for e in chain[-2:])}
    for span in spans.values():
        above = next((parent for parent in ancestors(spans, span) if parent.body.role), None)
        if above and span.body.role == above.body.role == "model":
            shadowed.add(above.writer)
        elif above and span.body.role == above.body.role == "tool" and span.body.name == above.body.name:
            shadowed.add(span.writer)
    answered: dict[str, Event[ModelOutput]] = {}
    for span in spans.values():
        call = cast(Event[ModelOutput], chains[span.writer][0])
        if isinstance(call.body, ModelOutput) and call.body.response_id and span.writer not in shadowed:
            first = answered.setdefault(call.body.response_id, call)
            if first is not call and call.time_us - call.body.latency_us < first.time_us:
                shadowed.add(span.writer)  # two instrumentors side by side, over one response at one time
    return frozenset(shadowed)


def shadowed_writers(chains: Chains) -> frozenset[str]:
    """The writers that reports, rules and counts leave out.

    As in version 1, but where only the outer of two model spans holds what was said, that one is kept.
    """
    shadowed, spans = set(traced_twice_v1(chains)), spans_of(chains)

    def is_bare(span: Event[Span]) -> bool:
        return any(isinstance(event.body, Gap) and event.body.name == "model content" for event in chains[span.writer])

    inner = defaultdict(list)
    for span in (span for span in spans.values() if span.body.role == "model" and span.writer not in shadowed):
        around = takewhile(lambda above: above.body.role in ("", "model"), ancestors(spans, span))
        if outer := next((above for above in around if above.body.role and not is_bare(above)), None):
            inner[outer.writer].append(span)
    for writer, attempts in inner.items():
        if len(attempts) == 1 and is_bare(attempts[0]):
            shadowed = shadowed - {writer} | {attempts[0].writer}
    return frozenset(shadowed)
