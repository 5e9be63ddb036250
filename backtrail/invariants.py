"""What a custom invariant needs: a plain function from a `Lineage` to `Finding`s, named in the `invariants` setting."""

from backtrail.evidence.lineage import Lineage
from backtrail.schemas.bodies import (
    Attempt,
    Branch,
    Candidate,
    Inference,
    Memory,
    ModelOutput,
    Observation,
    Outcome,
    PolicyDecision,
    Retrieval,
    SideEffect,
    Snapshot,
    Task,
    ToolAction,
    VerifierEvidence,
)
from backtrail.schemas.events import EdgeKind
from backtrail.schemas.findings import Finding

__all__ = [
    "Attempt", "Branch", "Candidate", "EdgeKind", "Finding", "Inference", "Lineage", "Memory", "ModelOutput",
    "Observation", "Outcome", "PolicyDecision", "Retrieval", "SideEffect", "Snapshot", "Task", "ToolAction",
    "VerifierEvidence",
]  # fmt: skip
