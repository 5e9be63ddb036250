"""Puts back the source and the packages that a run had. That is code from the store, so its signature must be trusted."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path, PurePosixPath

from backtrail.common.files import write_private
from backtrail.deployment.base import Deployment
from backtrail.errors import EvidenceMissingError, FormatError, InputError
from backtrail.evidence.lineage import Lineage
from backtrail.evidence.verification import Verification
from backtrail.producers.recording.late_modules import recorded_modules
from backtrail.producers.release.environment import git
from backtrail.replay.host.packages import cached_python, pins_of
from backtrail.replay.plan import Plan, Restored
from backtrail.schemas.bodies import NODE, ToolAction
from backtrail.schemas.keys import StreamKind
from backtrail.schemas.loose_json import members, parse, text_of
from backtrail.schemas.manifests import validate
from backtrail.schemas.sources import SourceFiles


def stored_source(deployment: Deployment, verified: Verification) -> SourceFiles:
    """The run's signed first event names the document by its hash."""
    if not (verified.intact and verified.signed):
        raise InputError(
            "code is taken from the store only for a run that is intact and signed by a key that you trust"
        )
    task = verified.graph.task
    if task is None or not task.body.source_files:
        raise EvidenceMissingError(
            "MISSING_RELEASE_ARTIFACT: the run's source was not stored, which takes tier 3 and a Backtrail after 1.0; "
            "`backtrail release checkout` can restore it from git"
        )
    document = deployment.reader.document(verified.graph.key.tenant, StreamKind.SOURCE, task.body.source_files)
    if document is None:
        raise EvidenceMissingError(
            f"MISSING_RELEASE_ARTIFACT: the source {task.body.source_files[:12]} is not in the store"
        )
    return validate(SourceFiles, document)


def within(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise FormatError(f"the stored source names {name[:80]!r}, which lies outside its folder")
    return folder / path


def _files_kept_by_hash(graph: Lineage) -> Iterator[tuple[str, str]]:
    """The path and the hash of each file of the release that was read, or imported by name, while the run went on."""
    yield from ((path, digest) for path, digest in recorded_modules(graph).items() if not path.startswith(("/", "~")))
    for action in graph.of(ToolAction):
        if action.body.role == "file" and (ending := graph.endings.get(action.id)):
            path, kept = (
                text_of(members(graph.value(action, "arguments")).get("path")),
                members(graph.value(ending, "result")),
            )
            if "fingerprint" in kept and not path.startswith(("/", "~")):
                yield path, text_of(kept["fingerprint"])


def _copies_of(name: str, verified: Verification) -> Iterator[bytes]:
    """Today's, and then that of the run's commit."""
    if os.path.isfile(name):
        yield Path(name).read_bytes()
    environment = verified.evidence.documents.get(
        verified.graph.task.body.environment if verified.graph.task else "", b""
    )
    commit = text_of(members(members(parse(environment)).get("git")).get("commit"))
    if re.fullmatch("[0-9a-f]{40,64}", commit):
        yield git(Path.cwd(), "cat-file", "blob", f"{commit}:./{name}") or b""


def write_source(source: SourceFiles, verified: Verification, folder: Path) -> dict[str, str]:
    """Returns, for each file from which a secret was taken, its original hash by the one that it has now."""
    original_hashes = {}
    for name, file in source.files.items():
        write_private(within(folder, name), content := file.text.encode("latin-1", "replace"), durable=False)
        if (now := sha256(content).hexdigest()) != file.sha256:
            original_hashes[now] = file.sha256
    for name, digest in _files_kept_by_hash(verified.graph):
        (path := within(folder, name)).parent.mkdir(parents=True, exist_ok=True)  # so today's folder never stands in
        same = (copy for copy in _copies_of(name, verified) if sha256(copy).hexdigest() == digest)
        if not path.exists() and (found := next(same, None)) is not None:
            write_private(path, found, durable=False)
    return original_hashes


def as_released(
    deployment: Deployment, verified: Verification, plan: Plan, scratch: Path, *, allow_builds: bool
) -> Plan:
    """The plan, made to run on the run's own release. Its source is put in a new folder within `scratch`."""
    if not plan.sandbox or sys.platform != "linux":
        raise InputError("--as-released runs code from the store, so it needs the sandbox, which needs Linux")
    if verified.graph.task and NODE in verified.graph.task.body.captured:
        raise InputError("--as-released installs only Python's packages; check out that release of a Node.js program")
    source, folder = stored_source(deployment, verified), Path(tempfile.mkdtemp(dir=scratch)).resolve()
    python = cached_python(deployment.settings.home, source.python, pins_of(source.packages), allow_builds=allow_builds)
    restored = Restored(
        python=str(python),
        folder=str(folder),
        import_path=[str(within(folder, name)) for name in source.import_path],
        original_hashes=write_source(source, verified, folder),
    )
    # Doubles are today's, and are looked for last.
    return plan.model_copy(update={"release": restored, "search_path": [os.getcwd()] if plan.doubles else []})
