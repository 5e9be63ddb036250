"""State that one run depends on: a worktree that it edits, or a browser's, a database's or a cluster's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from backtrail.producers.api.notes import Ref, note
from backtrail.producers.hooking.guard import records_only
from backtrail.producers.port.gateway import Note
from backtrail.producers.port.scope import current, entered
from backtrail.producers.release.environment import worktree_state
from backtrail.producers.values.identity import content_sha256, marked
from backtrail.schemas.bodies import Snapshot


@dataclass(frozen=True)
class BrowserState:
    """`session` is a cookie or session id; only its keyed fingerprint is kept."""

    url: str
    dom: str = ""
    screenshot: bytes = b""
    page_version: str = ""
    account_scope: str = ""
    locale: str = ""
    session: str = ""
    _KIND: ClassVar[str] = "browser"
    _IDENTITIES: ClassVar[tuple[str, ...]] = ("page_version", "locale")


@dataclass(frozen=True)
class DataState:
    dataset: str
    snapshot: str
    schema_version: str = ""
    engine_version: str = ""
    transaction: str = ""
    query: str = ""
    _KIND: ClassVar[str] = "data"
    _IDENTITIES: ClassVar[tuple[str, ...]] = ("dataset", "snapshot", "schema_version", "engine_version", "transaction")


@dataclass(frozen=True)
class DevOpsState:
    environment: str
    revision: str = ""
    change_request: str = ""
    approver: str = ""
    rollback_target: str = ""
    resource_versions: Mapping[str, str] = field(default_factory=dict)
    _KIND: ClassVar[str] = "devops"
    _IDENTITIES: ClassVar[tuple[str, ...]] = ("environment", "revision", "change_request", "rollback_target")


@records_only(Ref())
def snapshot(state: BrowserState | DataState | DevOpsState | os.PathLike[str] | str) -> Ref:
    """Record typed state, or the git worktree at a path: its commit, dirty diff and untracked files."""
    scope = current()
    if scope is None or scope.gateway.replay:
        return Ref()
    if isinstance(state, str | os.PathLike):
        with entered(None):
            found = worktree_state(Path(state), sources=True)
        if found is None:
            scope.gateway.uncaptured("worktree", "Give `snapshot` a folder of a git repository that has a commit.")
            return Ref()
        kind, values, identities = "worktree", found, {"commit": found["commit"]}
    else:
        kind, values = state._KIND, dict(vars(state))
        identities = {name: marked(values[name]) for name in state._IDENTITIES if values[name]}
        if values.get("session"):
            values["session"] = scope.gateway.redactor.placeholder(str(values["session"]), "session")
    digest = content_sha256(values)
    return note(scope, Note(Snapshot(kind, digest, identities), {"state": values}, tier=3), digest)
