"""Version 1 of the replay manifest, from a run's events.

These rules are frozen. Stored seals and checkpoints are checked against them, and a rebuild must arrive at the same
hashes. So nothing here asks the lineage graph, whose heuristics may improve. To say more in a manifest, add a version.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

from backtrail.evidence.integrity import is_closed
from backtrail.evidence.spans import Chains, traced_twice_v1
from backtrail.schemas.bodies import (
    Body,
    Memory,
    Observation,
    PolicyDecision,
    Retrieval,
    SideEffect,
    Task,
    ToolAction,
    VerifierEvidence,
)
from backtrail.schemas.events import Event
from backtrail.schemas.keys import StreamKey
from backtrail.schemas.manifests import MAX_LISTED, ReplayManifest, WriterHead


def events_sha256(events: Iterable[Event[Body]]) -> str:
    return sha256(b"".join(sorted(event.hash for event in events))).hexdigest()


def _listed(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names))[:MAX_LISTED])


def _head_of(writer: str, chain: Sequence[Event[Body]]) -> WriterHead:
    last = chain[-1]
    return WriterHead(
        writer=writer, events=len(chain), last_seq=last.seq, head=last.hash.hex(), closed=is_closed(chain)
    )


def manifest_of(key: StreamKey, chains: Chains) -> ReplayManifest:
    events, traced_twice = [event for chain in chains.values() for event in chain], traced_twice_v1(chains)
    by_type: dict[type, list[Event[Any]]] = defaultdict(list)
    for event in events:
        if event.writer not in traced_twice:
            by_type[type(event.body)].append(event)

    def versions(kind: type) -> tuple[str, ...]:
        return _listed(f"{event.body.name}@{event.body.version}" for event in by_type[kind])

    task = next(iter(by_type[Task]), None)
    return ReplayManifest(
        format="backtrail.manifest.v1",
        canonicalisation="rfc8785",
        tenant=key.tenant,
        run_id=key.run_id,
        events=len(events),
        events_sha256=events_sha256(events),
        writers=tuple(_head_of(writer, chain) for writer, chain in sorted(chains.items())[:MAX_LISTED]),
        release_id=task.body.release if task else "",
        environment_id=task.body.environment if task else "",
        task_digest=task.refs["task"]["digest"].hex() if task and "task" in task.refs else "",
        tool_versions=versions(ToolAction),
        retrieval_snapshots=_listed(event.body.index_snapshot for event in by_type[Retrieval]),
        memory_items=_listed(event.body.sha256 for event in by_type[Memory]),
        policy_versions=versions(PolicyDecision),
        verifier_versions=versions(VerifierEvidence),
        observations=len(by_type[Observation]),
        side_effect_ids=_listed(event.id for event in by_type[SideEffect]),
    )
