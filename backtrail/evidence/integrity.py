"""Checks that the evidence is whole and unaltered: chains, payloads and the shape of the graph."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import Body, Close, Gap, Handoff, Piece
from backtrail.schemas.events import Event
from backtrail.schemas.findings import Code, Finding, Severity
from backtrail.schemas.wire.payloads import Absent

_WHY: Final = {
    "lost": "it is not in the store",
    "tier": "the run's retention tier left it out",
    "lowered": "retention has removed it",
    "size": "it was larger than a payload may be",
    "redaction": "redaction failed, so it was withheld",
    "encoding": "it could not be read when it was recorded",
    "limit": "it would expand past the limits",
}
REPLAY_TIER: Final = 1  # a replay needs the payloads of this tier and below


def is_closed(chain: Sequence[Event[Body]]) -> bool:
    last = chain[-1]
    return isinstance(last.body, Close) and len({event.seq for event in chain}) == last.seq + 1


def unclosed_writers(graph: Lineage) -> list[str]:
    declared = {handoff.body.name for handoff in graph.of(Handoff)}
    return sorted(declared - graph.chains.keys()) + [w for w, chain in graph.chains.items() if not is_closed(chain)]


def is_sealed(graph: Lineage) -> bool:
    """Every writer that is known of has closed, the one that began the run among them."""
    return bool(graph.events) and (graph.key.is_record or graph.task is not None) and not unclosed_writers(graph)


def chains_hold(graph: Lineage) -> Iterator[Finding]:
    for writer, chain in graph.chains.items():
        seq_of = {event.hash: event.seq for event in chain}
        previous = None
        for event in chain:
            expected = previous.seq + 1 if previous else 0
            if previous and event.seq == previous.seq:
                yield Finding(Code.CHAIN_FORKED, f"two different events are both {event.id}", at=event)
            elif event.seq != expected:
                detail = f"writer {writer} lacks its events {expected} to {event.seq - 1}"
                yield Finding(Code.CHAIN_GAP, detail, at=event, artifact="events")
            elif seq_of.get(event.prev, event.seq - 1) != event.seq - 1:
                yield Finding(Code.CHAIN_REORDERED, f"{event.id} was not written at this place in its chain", at=event)
            elif (event.prev not in seq_of) if previous else event.prev:
                at = previous or event
                yield Finding(Code.HASH_MISMATCH, f"{at.id} is not the event that its successor followed", at=at)
            elif previous and isinstance(previous.body, Close) and event.prev == previous.hash:
                yield Finding(Code.CHAIN_FORKED, f"{event.id} follows its writer's close", at=event)
            if isinstance(event.body, Close) and (event.body.count, event.body.head) != (event.seq, event.prev.hex()):
                yield Finding(Code.HASH_MISMATCH, f"{event.id} states another count or head", at=event, about="close")
            previous = event


def writers_close(graph: Lineage) -> Iterator[Finding]:
    handoffs = {handoff.body.name: handoff for handoff in graph.of(Handoff)}
    for writer in unclosed_writers(graph):
        chain = graph.chains.get(writer)
        if not chain:
            detail = f"writer {writer} was handed part of the run, and nothing came from it"
            yield Finding(Code.WRITER_NOT_CLOSED, detail, at=handoffs[writer], about=writer, artifact="events")
        elif not isinstance(chain[-1].body, Close):
            detail = f"writer {writer} stopped after {len(chain)} events without closing"
            yield Finding(Code.WRITER_NOT_CLOSED, detail, at=f"{writer}:0", about=writer, artifact="events")
    if graph.events and graph.task is None and not graph.key.is_record:
        yield Finding(Code.CHAIN_GAP, "the event that began the run has not arrived", about="task", artifact="task")


def describe_gap(gap: Gap) -> str:
    places = [f" {word} {place}" for word, place in (("at", gap.site), ("through", gap.library)) if place]
    return f"not captured: {gap.name}{','.join(places)}"


def gaps_are_explicit(graph: Lineage) -> Iterator[Finding]:
    for gap in graph.of(Gap):
        what = gap.body.name
        if gap.body.reason == "uncaptured":
            yield Finding(Code.UNCAPTURED_INPUT, describe_gap(gap.body), at=gap, artifact=what, remedy=gap.body.remedy)
        elif gap.body.reason == "source":
            yield Finding(Code.SOURCE_INCOMPLETE, f"the source cannot supply: {what}", at=gap, artifact=what)
        elif what != "events":
            message = f"Backtrail failed while it recorded {what}" + (f" at {gap.body.site}" if gap.body.site else "")
            yield Finding(Code.EVENTS_LOST, message, at=gap, artifact="events", remedy=gap.body.remedy)
        else:
            yield Finding(Code.EVENTS_LOST, f"{gap.body.count} events could not be written", at=gap, artifact="events")


def artifact_name(event: Event[Body], name: str) -> str:
    return f"{event.kind.lower()}.{name}"


def payloads_hold(graph: Lineage, lowered_to: int | None, counts: Counter[str]) -> Iterator[Finding]:
    """Also counts the payloads, in the same pass, since reading them is most of the cost of judging a run."""
    for event in graph.events:
        for name, ref in event.refs.items():
            data = graph.payloads.read(event, name)
            counted = not isinstance(event.body, Piece)
            counts["payloads"] += counted
            if not isinstance(data, Absent):
                counts["payloads_available"] += counted
                if ref["lossy"] and ref["tier"] <= REPLAY_TIER and name != "arguments":
                    detail = f"the {name} of {event.body.name or event.id} holds a value that has no encoding"
                    yield Finding(Code.VALUE_NOT_RESTORABLE, detail, at=event, about=name, artifact="value")
                continue
            artifact = artifact_name(event, name)
            if data.reason == "mismatch":
                counts["payloads_altered"] += 1
                yield Finding(
                    Code.HASH_MISMATCH, f"{artifact} of {event.id} does not match its digest", at=event, about=name
                )
            elif counted:
                lowered = data.reason == "lost" and lowered_to is not None and ref["tier"] > lowered_to
                reason = "lowered" if lowered else data.reason
                by_choice = reason in ("tier", "lowered") and ref["tier"] > REPLAY_TIER
                yield Finding(
                    Code.MISSING_OBSERVATION,
                    f"{artifact} of {event.body.name or 'event'} ({event.id}) is missing: {_WHY.get(reason, reason)}",
                    at=event,
                    about=name,
                    artifact=artifact,
                    severity=Severity.NOTICE if by_choice else None,
                )
        for name in event.payloads.keys() - event.refs.keys():
            yield Finding(Code.HASH_MISMATCH, f"{event.id} holds a payload that no digest covers", at=event, about=name)


def edges_resolve(graph: Lineage) -> Iterator[Finding]:
    """While events may still be on their way, their absence is reported by the chain checks instead."""
    if is_sealed(graph):
        for event in graph.events:
            for link in event.links:
                if link["target"] not in graph.by_id:
                    detail = f"{event.id} rests on {link['target']}, which is not in this run"
                    yield Finding(Code.DANGLING_EDGE, detail, at=event, about=link["target"])


def graph_is_acyclic(graph: Lineage) -> Iterator[Finding]:
    """Only declared edges count: a wrong inference must not page anyone."""
    targets = {event.id: [link["target"] for link in event.links] for event in graph.events if event.links}
    done: set[str] = set()
    for start in targets:
        path = {} if start in done else {start: iter(targets[start])}
        while path:
            node = next(reversed(path))
            following = next(path[node], None)
            if following is None:
                done.add(path.popitem()[0])
            elif following in path:
                ring = sorted(list(path)[list(path).index(following) :])
                yield Finding(Code.LINEAGE_CYCLE, f"{len(ring)} events rest on each other", at=ring[0], because=ring)
                return
            elif following in targets and following not in done:
                path[following] = iter(targets[following])
