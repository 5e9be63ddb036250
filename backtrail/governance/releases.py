"""Releases: their manifests, the evidence on which they were promoted, and the source that a run ran."""

import subprocess
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError, InputError
from backtrail.producers.environment import git
from backtrail.producers.writer import Content
from backtrail.schemas.bodies import Promotion, Snapshot
from backtrail.schemas.events import Event
from backtrail.schemas.keys import RunKey
from backtrail.schemas.manifests import ReleaseManifest, validate
from backtrail.schemas.model_calls import members, parse, text_of
from backtrail.stream_processors.lineage import Lineage
from backtrail.stream_processors.verification import Verification

_GIT_TIMEOUT_S = 300


class Stored(NamedTuple):
    tenant: str
    id: str
    manifest: ReleaseManifest


def load_release(deployment: Deployment, tenant: str, release: str) -> Stored | None:
    document = deployment.document(tenant, "release", release)
    return Stored(tenant, release, validate(ReleaseManifest, document)) if document else None


def releases(deployment: Deployment) -> Iterator[Stored]:
    return filter(
        None, (load_release(deployment, key.tenant, key.run_id.partition(":")[2]) for key in deployment.keys("release"))
    )


def find_release(deployment: Deployment, reference: str) -> Stored:
    """By id or its start, by a run that ran it, or by name."""
    try:
        key = deployment.resolve(reference, "release")
        found = load_release(deployment, key.tenant, key.run_id.partition(":")[2])
    except InputError as unknown:
        named = [
            release
            for release in releases(deployment)
            if reference in (release.manifest.name, f"{release.tenant}/{release.manifest.name}")
        ]
        if len(named) > 1:
            raise InputError(
                f"{len(named)} releases are named {reference!r}; give one of {', '.join(r.id[:12] for r in named[:8])}"
            ) from None
        try:
            found = named[0] if named else _of_run(deployment, deployment.resolve(reference))
        except InputError:
            raise unknown from None
    if found is None:
        raise EvidenceMissingError(f"MISSING_RELEASE_ARTIFACT: {reference} resolves to no release manifest")
    return found


def _of_run(deployment: Deployment, key: RunKey) -> Stored | None:
    task = Lineage(key, deployment.fetch(key).events).task
    return load_release(deployment, key.tenant, task.body.release) if task else None


def promote(deployment: Deployment, release: Stored, stage: str, reason: str, evidence: Mapping[str, bytes]) -> RunKey:
    label = deployment.redactor.label
    hashes = {label(name): sha256(data).hexdigest() for name, data in evidence.items()}
    contents = [Content("reason", reason.encode("utf-8", "replace"), tier=0)]
    contents += [Content(f"evidence:{label(name)}", data, tier=0) for name, data in evidence.items()]
    with deployment.spooling() as sink:
        return deployment.record(
            sink,
            release.tenant,
            "promotion",
            Promotion(release.id, label(stage), label(deployment.actor), hashes),
            contents,
        )


def promotions(deployment: Deployment, release: Stored, *, payloads: bool = True) -> list[dict[str, Any]]:
    """Why the release was considered safe, oldest first."""

    def describe(verified: Verification, event: Event[Promotion]) -> dict[str, Any]:
        def text(name: str) -> str | None:
            data = verified.graph.payloads.get(event, name) if payloads else None
            return None if data is None else data.decode("utf-8", "replace")

        evidence = [
            {"name": n, "sha256": digest, "text": text(f"evidence:{n}")} for n, digest in event.body.evidence.items()
        ]
        trusted = verified.intact and verified.signed
        return {
            "stage": event.body.stage,
            "actor": event.body.actor,
            "time_us": event.time_us,
            "reason": text("reason"),
            "evidence": evidence,
            "verified": trusted,
        }

    records = map(deployment.verify, deployment.archive.keys(f"{release.tenant}/promotion/{release.id}/"))
    found = [describe(verified, event) for verified in records for event in verified.graph.of(Promotion)]
    return sorted(found, key=lambda promotion: promotion["time_us"])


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
