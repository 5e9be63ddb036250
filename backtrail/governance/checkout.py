"""Restores the source that a run ran, or the worktree that it edited, from git."""

import subprocess
from pathlib import Path
from typing import Any

from backtrail.errors import EvidenceMissingError, InputError
from backtrail.evidence.verification import Verification
from backtrail.producers.release.environment import git
from backtrail.schemas.bodies import Snapshot
from backtrail.schemas.loose_json import members, parse, text_of

_GIT_TIMEOUT_S = 300


def checkout(verified: Verification, repository: Path, folder: Path, *, worktree: bool) -> list[str]:
    """Restore the agent's source, or the worktree that it edited, and return what could not be restored."""
    state = _git_state(verified, worktree)
    commit = text_of(state.get("commit"))
    if not (commit.isalnum() and commit.isascii()):
        raise EvidenceMissingError("MISSING_ENVIRONMENT_SNAPSHOT: the run records no git state")
    if git(repository, "cat-file", "-e", f"{commit}^{{commit}}") is None:
        raise InputError(
            f"{repository} is no repository that has commit {commit[:12]}; fetch it from {state.get('remote') or 'its origin'}"
        )
    if folder.exists():
        raise InputError(f"{folder} already exists; name a new folder")
    _git(repository, b"", "worktree", "add", "--detach", "--", str(folder.absolute()), commit)
    gaps = []
    if diff := text_of(state.get("diff")):
        _git(folder, diff.encode("latin-1", "replace"), "apply", "--whitespace=nowarn", "-")
        gaps += ["secrets in the diff, which read [REDACTED]"] * ("[REDACTED:" in diff)
    elif state.get("dirty"):
        gaps.append("the dirty diff, which was not kept at this tier or was too large")
    copies, root = members(state.get("untracked_sources")), folder.resolve()
    for name in members(state.get("untracked")):
        path = (root / name).resolve()
        if (
            name in copies
            and path.is_relative_to(root)
            and ".git" not in path.relative_to(root).parts
            and not path.exists()
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text_of(copies[name]).encode())
        else:
            gaps.append(f"the untracked file {name}, of which only the hash was kept")
    return gaps


def _git_state(verified: Verification, worktree: bool) -> dict[str, Any]:
    graph = verified.graph
    if worktree:
        snapshots = [event for event in graph.of(Snapshot) if event.body.name == "worktree"]
        return members(graph.value(snapshots[0], "state")) if snapshots else {}
    environment = verified.evidence.documents.get(graph.task.body.environment if graph.task else "", b"")
    return members(members(parse(environment)).get("git"))


def _git(folder: Path, given: bytes, *arguments: str) -> None:
    done = subprocess.run(
        ["git", "-C", str(folder), *arguments], input=given, capture_output=True, timeout=_GIT_TIMEOUT_S
    )
    if done.returncode:
        raise InputError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
