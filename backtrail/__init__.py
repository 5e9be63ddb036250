"""Provenance and replay for AI agents. The names in `__all__` are the public API; each loads when first used."""

import importlib
from typing import TYPE_CHECKING, Any

from backtrail.common.relayed_variables import restore_relayed_variables as _restore_relayed_variables

if TYPE_CHECKING:
    from backtrail.client import Client
    from backtrail.errors import BacktrailError, RecordingError
    from backtrail.forensics.evaluating.definition import evaluator
    from backtrail.forensics.evaluating.judges import judge
    from backtrail.producers.api.agents import agent, current_run_id, handoff, is_replaying, label, resume, run
    from backtrail.producers.api.branches import attempt, branch
    from backtrail.producers.api.knowledge import Document, MemoryItem, memory, remembered, retriever
    from backtrail.producers.api.notes import (
        Ref,
        candidate,
        claim,
        conclude,
        decide,
        infer,
        observe,
        policy,
        verdict,
        verifier,
    )
    from backtrail.producers.api.scores import score
    from backtrail.producers.api.snapshots import BrowserState, DataState, DevOpsState, snapshot
    from backtrail.producers.api.tools import tool
    from backtrail.producers.recording.lifecycle import flush
    from backtrail.producers.release.manifest import Release
    from backtrail.producers.values.identity import Alias

__version__ = "3.0.0"

__all__ = [
    "Alias", "BacktrailError", "BrowserState", "Client", "DataState", "DevOpsState", "Document", "MemoryItem",
    "RecordingError", "Ref", "Release", "agent", "attempt", "branch", "candidate", "claim", "conclude",
    "current_run_id", "decide", "evaluator", "flush", "handoff", "infer", "is_replaying", "judge", "label", "memory",
    "observe", "policy", "remembered", "resume", "retriever", "run", "score", "snapshot", "tool", "verdict", "verifier",
]  # fmt: skip

_HOMES = {
    "client": "Client",
    "errors": "BacktrailError RecordingError",
    "forensics.evaluating.definition": "evaluator",
    "forensics.evaluating.judges": "judge",
    "producers.api.agents": "agent current_run_id handoff is_replaying label resume run",
    "producers.api.branches": "attempt branch",
    "producers.api.knowledge": "Document MemoryItem memory remembered retriever",
    "producers.api.notes": "Ref candidate claim conclude decide infer observe policy verdict verifier",
    "producers.api.scores": "score",
    "producers.api.snapshots": "BrowserState DataState DevOpsState snapshot",
    "producers.api.tools": "tool",
    "producers.release.manifest": "Release",
    "producers.recording.lifecycle": "flush",
    "producers.values.identity": "Alias",
}

_restore_relayed_variables()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"backtrail.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'backtrail' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
