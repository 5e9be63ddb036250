"""Restores the source that a run ran, or the worktree that it edited: from git, or else from the store."""

import subprocess
from pathlib import Path
from typing import Any

from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError, InputError
from backtrail.evidence.verification import Verification
from backtrail.producers.release.environment import git
from backtrail.replay.host.packages import build_environment, pins_of
from backtrail.replay.host.released import stored_source, write_source
from backtrail.schemas.bodies import Snapshot
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.manifests import ReleaseManifest, validate
from backtrail.schemas.sources import SourceFiles

_GIT_TIMEOUT_S = 300


def checkout(
    deployment: Deployment, verified: Verification, repository: Path, folder: Path, *, worktree: bool
) -> list[str]:
    """Restore the agent's source, or the worktree that it edited, and return what could not be restored."""
    state = _git_state(verified, worktree)
    commit = text_of(state.get("commit"))
    if folder.exists():
        raise InputError(f"{folder} already exists; name a new folder")
    is_named = commit.isalnum() and commit.isascii()
    is_here = is_named and git(repository, "cat-file", "-e", f"{commit}^{{commit}}") is not None
    if not (is_here or worktree) and verified.graph.task and verified.graph.task.body.source_files:
        redacted = write_source(stored_source(deployment, verified), verified, folder)
        return ["secrets in the source, which read [REDACTED]"] * bool(redacted)
    if not is_named:
        raise EvidenceMissingError("MISSING_ENVIRONMENT_SNAPSHOT: the run records no git state")
    if not is_here:
        raise InputError(
            f"{repository} is no repository that has commit {commit[:12]}; fetch it from {state.get('remote') or 'its origin'}"
        )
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


def install_packages(deployment: Deployment, verified: Verification, folder: Path, *, allow_builds: bool) -> None:
    """A run whose source was not stored still has the versions in its release's manifest."""
    task = verified.graph.task
    if task and task.body.source_files:
        listed: SourceFiles | ReleaseManifest = stored_source(deployment, verified)
    elif task and verified.signed and task.body.release in verified.evidence.documents:
        listed = validate(ReleaseManifest, verified.evidence.documents[task.body.release])
    else:
        raise EvidenceMissingError("MISSING_RELEASE_ARTIFACT: no signed record lists the run's packages")
    build_environment(folder.absolute() / ".venv", listed.python, pins_of(listed.packages), allow_builds=allow_builds)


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
